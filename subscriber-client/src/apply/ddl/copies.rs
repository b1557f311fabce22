//! Which tables a DDL statement makes void, so that they are emptied and copied again.

use super::{Before, DdlTables, Need};
use crate::model::error::{Error, Result, SqlState};
use crate::model::oid::SourceOid;
use crate::model::table::{Contents, TableRecord, TableState, may_differ};
use crate::pg::{Connection, Transaction};
use crate::schema::replay::{Command, outcome};
use crate::store::tables;

impl DdlTables<'_> {
    /// Empties the tables that need a new copy after the statement, and those that hold part of one.
    pub(super) fn make_room(
        &mut self,
        command: &Command,
        before: &Before,
        is_skipped: bool,
        target: &mut Transaction,
    ) -> Result<Option<Need>> {
        let concerned = |keep: &dyn Fn(&TableRecord) -> bool| -> Vec<SourceOid> {
            let is_concerned = |record: &&TableRecord| {
                record.target.is_some_and(|table| before.concerned.contains(&table))
            };
            self.records
                .iter()
                .filter(is_concerned)
                .filter(|record| record.is_published && keep(record))
                .map(TableRecord::oid)
                .collect()
        };
        let (unfinished, streaming) = (
            concerned(&TableRecord::awaits_emptying),
            concerned(&|record| record.state.is_streaming()),
        );
        if let Some(need) =
            self.copy_again(&unfinished, "was changed by DDL before its copy had ended", target)?
        {
            return Ok(Some(need));
        }
        let attaches_rows =
            command.has_words("attach partition") && !command.facts.is_attached_empty;
        if attaches_rows && self.setup.may_empty && !self.takes_unlisted() {
            let attached = self.attached_to_unknown_root(before, target)?;
            if let Some(need) = self.copy_again(&attached, "", target)? {
                return Ok(Some(need));
            }
        }
        let adds_column = command.facts.tables.iter().any(|table| {
            let is_new = |name: &String| {
                is_skipped || before.columns.get(&table.oid).is_none_or(|old| !old.contains(name))
            };
            table.columns.iter().any(|column| !column.is_generated && is_new(&column.name))
        });
        if !command.computes_values(adds_column) {
            return Ok(None);
        }
        // Of a table that had no rows, the stream brings all, unless it was unlogged until now.
        let is_unlogged = command.facts.tables.iter().any(|table| !table.is_logged);
        if command.rewrites.iter().all(|rewrite| rewrite.is_empty) && !is_unlogged {
            return Ok(None);
        }
        let mut allowed = Vec::new();
        for oid in streaming {
            if self.may_copy_again(oid, target)? {
                allowed.push(oid);
            } else if let Some(TableRecord {
                name,
                state: TableState::Streaming { contents, .. },
                ..
            }) = self.records.iter_mut().find(|r| r.oid() == oid)
            {
                let note = may_differ(name, "was rewritten by DDL that computes values");
                self.notes.push((log::Level::Warn, format!("{name} {note}")));
                *contents = Contents::MayDiffer(note);
            }
        }
        self.copy_again(
            &allowed,
            if is_unlogged { "" } else { "was rewritten by DDL that computes values" },
            target,
        )
    }

    /// The new tables that are attached under a root which has no record yet. That root's first copy
    /// would take their rows for someone else's.
    fn attached_to_unknown_root(
        &self,
        before: &Before,
        target: &mut Connection,
    ) -> Result<Vec<SourceOid>> {
        let moved = outcome::family(before.partition.as_slice(), &[], target)?;
        let mut attached = Vec::new();
        for record in self.records.iter().filter(|record| record.is_published) {
            match record.target.filter(|table| before.concerned.contains(table)) {
                Some(table) if !moved.contains(&table) => return Ok(Vec::new()),
                Some(_) if record.source.unlisted.is_some() => attached.push(record.oid()),
                _ => {}
            }
        }
        Ok(attached)
    }

    /// Emptying a table is safe only if all its rows came from the source and should mirror it.
    fn may_copy_again(&self, oid: SourceOid, target: &mut Connection) -> Result<bool> {
        let own = self.records.iter().find(|record| record.oid() == oid);
        match own
            .filter(|record| {
                record.state.copy_lsn().is_some() && record.source.publishes_all_actions()
            })
            .and_then(|record| record.target)
        {
            Some(table) => Ok(tables::shared(target, self.setup.slot, &[table])?.is_empty()),
            None => Ok(false),
        }
    }

    /// Tables whose rows are not yet as the source's were, or refer to one such, and that can be emptied.
    pub(super) fn tables_in_the_way(
        &self,
        error: &Error,
        command: &Command,
        target: &mut Connection,
    ) -> Result<Vec<SourceOid>> {
        let is_foreign_key = error.sqlstate() == Some(SqlState::FOREIGN_KEY_VIOLATION);
        let mut tables = Vec::new();
        if is_foreign_key {
            let name = error.server().and_then(|error| error.constraint.as_deref());
            tables = outcome::with_foreign_key(name.unwrap_or_default(), target)?;
            for table in &command.facts.tables {
                tables.extend(outcome::find(&table.name, target)?);
            }
            tables = outcome::family(&tables, &[], target)?;
        }
        let is_about_rows = error.sqlstate().is_some_and(|state| state.is_in_class("23"));
        let mut found = Vec::new();
        for record in self
            .records
            .iter()
            .filter(|record| record.is_published && !self.restarted.contains(&record.oid()))
        {
            let is_named = record.target.is_some_and(|table| tables.contains(&table));
            // A new partition or a domain's constraint reads the rows of tables that it does not name.
            let may_be_read = is_about_rows
                && !is_foreign_key
                && command.has_words("partition")
                && record.awaits_emptying();
            if may_be_read
                || is_named
                    && (record.awaits_emptying() || self.may_copy_again(record.oid(), target)?)
            {
                found.push(record.oid());
            }
        }
        Ok(found)
    }

    pub(super) fn copy_again(
        &mut self,
        oids: &[SourceOid],
        why: &str,
        target: &mut Transaction,
    ) -> Result<Option<Need>> {
        let is_wanted = |record: &TableRecord| {
            oids.contains(&record.oid()) && !self.restarted.contains(&record.oid())
        };
        let wanted: Vec<&TableRecord> =
            self.records.iter().filter(|record| is_wanted(record)).collect();
        // A copy may still be running for a table that `resync` has marked since.
        let running =
            wanted.iter().filter(|record| record.awaits_copy()).map(|record| record.oid());
        let running: Vec<SourceOid> =
            running.filter(|oid| !self.setup.stopped_copies.contains(oid)).collect();
        if !running.is_empty() {
            return Ok(Some(Need::StoppedCopies(running)));
        }
        if let Some(record) = wanted.first().filter(|_| !self.setup.may_empty) {
            return Err(Error::stop(
                format!("{} needs a new copy, and verify does not empty a table", record.name),
                "start pgmi run, which copies it, then verify again",
            ));
        }
        outcome::empty(
            &wanted.iter().filter_map(|record| record.target).collect::<Vec<_>>(),
            target,
        )?;
        let wanted: Vec<SourceOid> = wanted.into_iter().map(TableRecord::oid).collect();
        for record in self.records.iter_mut().filter(|record| wanted.contains(&record.oid())) {
            if !why.is_empty() && !matches!(record.state, TableState::Stale { .. }) {
                self.notes.push((
                    log::Level::Info,
                    format!("{} {why}, so it is copied again", record.name),
                ));
            }
            record.state = TableState::Stale { previous_copy: record.state.copy_lsn() };
            self.has_changed = true;
        }
        self.restarted.extend(wanted);
        Ok(None)
    }
}
