//! Which copies a DDL statement makes void, so that they start again.

use super::{Before, DdlTables, Need};
use crate::model::error::{Error, Result, SqlState};
use crate::model::gap::Gap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::table::{CopyMethod, TableRecord, TableState};
use crate::model::tally::Growth;
use crate::pg::{Connection, Transaction};
use crate::schema::replay::{Command, outcome};
use crate::store::row_counts;
use crate::target::replacement;

impl DdlTables<'_> {
    /// Call it before the statement runs. It ends the copies of the tables that the statement concerns.
    pub(super) fn end_copies(
        &mut self,
        command: &Command,
        before: &Before,
        target: &mut Transaction,
    ) -> Result<Option<Need>> {
        let is_unfinished = |record: &&TableRecord| {
            record.awaits_copy()
                && record.state != TableState::New
                && record.target.is_some_and(|table| before.concerned.contains(&table))
        };
        let unfinished: Vec<SourceOid> =
            self.records.iter().filter(is_unfinished).map(TableRecord::oid).collect();
        if let Some(need) =
            self.start_again(&unfinished, "was changed by DDL before its copy had ended", target)?
        {
            return Ok(Some(need));
        }
        let attaches_rows =
            command.has_words("attach partition") && !command.facts.is_attached_empty;
        if !attaches_rows || !self.setup.may_empty || self.takes_unlisted() {
            return Ok(None);
        }
        let attached = self.attached_to_unknown_root(before, target)?;
        self.start_again(&attached, "", target)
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

    /// For a statement that has failed: the tables with a part of a copy, or rows from before they were unlogged, that
    /// it may have read.
    pub(super) fn tables_in_the_way(
        &self,
        error: &Error,
        command: &Command,
        named: &[TargetOid],
    ) -> Vec<SourceOid> {
        let is_about_rows = error
            .sqlstate()
            .is_some_and(|state| state.is_in_class("23") || state.is_in_class("22"));
        // A new partition reads the rows of tables that it does not name.
        let may_read_all = command.has_words("partition") && named.is_empty();
        let is_in_the_way = |record: &&TableRecord| {
            // One that is logged again will have readers, so it is emptied only if `pgmi resync` has asked for that.
            let is_unlogged = !record.is_published
                && command.facts.tables.iter().any(|table| {
                    table.oid == record.oid() && (!table.is_logged || record.state.is_to_reload())
                });
            let is_read = may_read_all || record.target.is_some_and(|table| named.contains(&table));
            is_about_rows
                && !self.restarted.contains(&record.oid())
                && (is_unlogged || is_read && record.awaits_emptying())
        };
        self.records.iter().filter(is_in_the_way).map(TableRecord::oid).collect()
    }

    /// For the violation of a foreign key: the tables that have it or that the statement names, with their families.
    pub(super) fn tables_of_foreign_key(
        error: &Error,
        command: &Command,
        target: &mut Transaction,
    ) -> Result<Vec<TargetOid>> {
        if error.sqlstate() != Some(SqlState::FOREIGN_KEY_VIOLATION) {
            return Ok(Vec::new());
        }
        let name = error.server().and_then(|error| error.constraint.as_deref());
        let mut tables = outcome::with_foreign_key(name.unwrap_or_default(), target)?;
        for table in &command.facts.tables {
            tables.extend(outcome::find(&table.name, target)?);
        }
        tables.extend(outcome::partition(command, target)?);
        outcome::family(&tables, &[], target)
    }

    /// Has these tables copied anew. Those that have no readers yet are emptied, so that their rows fail no statement.
    pub(super) fn start_again(
        &mut self,
        oids: &[SourceOid],
        why: &str,
        target: &mut Transaction,
    ) -> Result<Option<Need>> {
        let is_wanted = |record: &&TableRecord| {
            oids.contains(&record.oid()) && !self.restarted.contains(&record.oid())
        };
        let wanted: Vec<TableRecord> = self.records.iter().filter(is_wanted).cloned().collect();
        // A copy may still be running for a table that `resync` has marked since.
        let running = wanted.iter().filter(|record| record.awaits_copy()).map(TableRecord::oid);
        let running: Vec<SourceOid> =
            running.filter(|oid| !self.setup.stopped_copies.contains(oid)).collect();
        if !running.is_empty() {
            return Ok(Some(Need::StoppedCopies(running)));
        }
        for old in wanted {
            let method = match old.state.copy_method().filter(|_| old.is_published) {
                Some(method @ CopyMethod::InPlace(_)) => method,
                _ => self.empty(&old, target)?,
            };
            if !why.is_empty() && old.is_syncing() {
                self.notes
                    .push((log::Level::Info, format!("{} {why}, so it is copied again", old.name)));
            }
            for record in self.records.iter_mut().filter(|record| record.oid() == old.oid()) {
                record.state = TableState::Stale { previous_copy: old.state.copy_lsn(), method };
            }
            self.has_changed = true;
            self.restarted.push(old.oid());
        }
        Ok(None)
    }

    /// Empties the table if pgmi may, and returns how it is to be copied.
    fn empty(&self, record: &TableRecord, target: &mut Transaction) -> Result<CopyMethod> {
        let slot = self.setup.slot;
        let Some(table) =
            record.target.map(|oid| self.describe(oid, target)).transpose()?.flatten()
        else {
            return Ok(CopyMethod::Reload);
        };
        // An unknown count stands for a request of the user only in a table that waits to be reloaded.
        let may_ask = record.state.is_to_reload()
            || row_counts::written_rows(target, slot, table.oid)?.is_some();
        if !may_ask || !replacement::may_empty(record, &table, slot, target)? {
            return Ok(CopyMethod::InPlace(Gap::CopyRestarted));
        }
        if !self.setup.may_empty {
            return Err(Error::stop(
                format!("{} needs a new copy, and verify does not empty a table", record.name),
                "start pgmi run, which copies it, then verify again",
            ));
        }
        outcome::empty(&[table.oid], target)?;
        target.execute(row_counts::grow_one(slot, table.oid, Growth::to(0)))?;
        Ok(CopyMethod::Reload)
    }
}
