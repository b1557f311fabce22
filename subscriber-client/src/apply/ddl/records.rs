//! What a DDL statement does to the table list.

use pgmi_wire::Lsn;

use super::{Before, DdlTables};
use crate::model::error::Result;
use crate::model::fingerprint::{ColumnVersion, Unlisted};
use crate::model::gap::Gap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql::TableName;
use crate::model::table::{TableRecord, TableState};
use crate::model::tally::Growth;
use crate::pg::{Connection, Transaction};
use crate::schema::replay::columns::Columns;
use crate::schema::replay::{Command, outcome};
use crate::store::row_counts;
use crate::target::read_names;

impl DdlTables<'_> {
    /// The statement may have given these tables' rows other values than the source's.
    pub(super) fn suspect(&mut self, tables: &[TargetOid], gap: Gap) {
        for record in self
            .records
            .iter_mut()
            .filter(|record| record.target.is_some_and(|table| tables.contains(&table)))
        {
            if record.is_published && record.state.is_streaming() {
                self.notes.push((
                    log::Level::Info,
                    format!("{} {gap}, so it is compared with the source", record.name),
                ));
            }
            record.state = record.state.to_compare(gap);
        }
        self.has_suspects = true;
        self.has_changed = true;
        self.mark_unfit();
    }

    /// Has the tables that a change did not fit copied again, so that their later changes are passed over.
    pub(super) fn mark_unfit(&mut self) {
        for record in
            self.records.iter_mut().filter(|record| self.setup.unfit.contains(&record.oid()))
        {
            if record.state.possible_gap().is_some() {
                record.state = record.state.to_copy_again(Gap::RowMissing);
                self.has_changed = true;
            }
        }
    }

    /// Keeps the names of the source's columns in each record, by which the target's own are known.
    pub(super) fn follow_columns(&mut self, command: &Command, before: &Columns, after: &Columns) {
        for record in &mut self.records {
            let described =
                command.facts.tables.iter().filter(|table| table.oid == record.source.oid);
            let (Some(columns), Some(table)) = (&mut record.source.columns, record.target) else {
                continue;
            };
            for gone in before.names_unlike(after, table) {
                columns.retain(|column| column.name != *gone);
            }
            let changed = described.flat_map(|table| &table.columns).map(|column| &column.name);
            for name in after.names_unlike(before, table).chain(changed) {
                if columns.iter().all(|column| column.name != *name) {
                    columns.push(ColumnVersion {
                        number: 0,
                        name: name.clone(),
                        type_version: None,
                    });
                }
            }
        }
    }

    /// These new tables may have been published only now, and have had rows before.
    pub(super) fn doubt(&mut self, is_meant: impl Fn(&TableRecord) -> bool) {
        for record in self
            .records
            .iter_mut()
            .filter(|record| record.source.unlisted.is_some() && is_meant(record))
        {
            record.source.unlisted =
                record.source.unlisted.max(Some(Unlisted::PerhapsPublishedLater));
        }
    }

    /// Gives the table list what the statement has done.
    pub(super) fn follow(
        &mut self,
        command: &Command,
        before: &Before,
        target: &mut Transaction,
    ) -> Result<()> {
        let facts = &command.facts;
        let dropped = command
            .drops
            .objects
            .iter()
            .filter(|object| object.kind == "table")
            .map(|object| object.oid);
        let dropped: Vec<SourceOid> = dropped.collect();
        self.records.retain_mut(|record| {
            let is_dropped = dropped.contains(&record.oid());
            let is_unlogged = record.is_published
                && facts.tables.iter().any(|table| table.oid == record.oid() && !table.is_logged);
            if is_unlogged {
                // Its rows stay for its readers, and are replaced if it is logged again.
                record.source.unlisted = None;
                if record.state != TableState::New {
                    record.state = record.state.to_copy_again(Gap::Republished);
                }
            }
            if is_dropped || is_unlogged {
                record.is_published = false;
                self.has_changed = true;
            }
            // Only a root's record tells that pgmi filled the partitions which were detached from it.
            !is_dropped || !record.source.partitions.is_empty()
        });
        self.restarted.extend(dropped);
        for table in facts.tables.iter().filter(|table| table.is_created && table.is_logged) {
            self.add(table.oid, &table.name, Some(self.lsn), target)?;
        }
        if before.partition.is_some()
            && !(command.has_words("attach partition") && facts.is_attached_empty)
        {
            let moved = outcome::family(before.partition.as_slice(), &[], target)?;
            let parents = facts.tables.iter().map(|table| table.oid).collect::<Vec<_>>();
            let is_moved = |record: &&mut TableRecord| {
                record.target.is_some_and(|table| moved.contains(&table))
            };
            for record in self
                .records
                .iter_mut()
                .filter(is_moved)
                .filter(|record| record.source.unlisted.is_some())
            {
                let is_parent = parents.contains(&record.oid());
                record.source.unlisted =
                    Some(if is_parent { Unlisted::HasOtherPartitions } else { Unlisted::Moved })
                        .max(record.source.unlisted);
            }
        }
        if command.statement.is_none()
            || command.has_words("rename")
            || command.has_words("set schema")
        {
            self.follow_names(target)?;
        }
        // Another table may take a name in a later transaction than the one that freed it.
        for table in &facts.tables {
            let had_name = |record: &&TableRecord| {
                record.is_published
                    && record.oid() != table.oid
                    && record.history.former_name.as_ref() == Some(&table.name)
            };
            let takes_name = table.is_created
                || command.has_words("rename to")
                || command.has_words("set schema");
            for former in self
                .records
                .iter()
                .filter(had_name)
                .filter(|_| takes_name)
                .filter_map(|record| record.target)
            {
                self.check_no_stand_in([Some(&table.name)], former, target)?;
            }
        }
        Ok(())
    }

    fn follow_names(&mut self, target: &mut Transaction) -> Result<()> {
        let tables: Vec<TargetOid> =
            self.records.iter().filter_map(|record| record.target).collect();
        let old =
            std::mem::replace(&mut self.names, read_names(target, std::iter::empty(), &tables)?);
        let (mut moved, mut renamed) = (Vec::new(), Vec::new());
        for record in &mut self.records {
            let Some((table, name)) =
                record.target.and_then(|table| Some((table, self.names.name_of(table)?)))
            else {
                continue;
            };
            if old.name_of(table) != Some(name) {
                moved.extend((name.schema != record.name.schema).then_some(record.oid()));
                renamed.extend(record.is_published.then(|| (table, record.name.clone())));
                record.history.former_name = Some(record.name.clone());
                (record.name, record.common_name) = (name.clone(), name.clone());
            }
        }
        self.doubt(|record| moved.contains(&record.oid()));
        self.has_changed = true;
        renamed
            .iter()
            .try_for_each(|(table, name)| self.check_no_stand_in([Some(name)], *table, target))
    }

    /// `created_at` is `None` for a table that the target had before.
    pub(super) fn add(
        &mut self,
        oid: SourceOid,
        name: &TableName,
        created_at: Option<Lsn>,
        target: &mut Connection,
    ) -> Result<()> {
        let Some(table) = outcome::find(name, target)? else { return Ok(()) };
        if created_at.is_none()
            && self.records.iter().any(|record| record.is_published && record.target == Some(table))
        {
            return Ok(());
        }
        self.records.retain(|record| record.oid() != oid);
        let mut record = TableRecord::unlisted(oid, name.clone(), table, created_at);
        if created_at.is_some() {
            record.source.columns = Some(Vec::new());
            target.execute(row_counts::grow_one(self.setup.slot, table, Growth::to(0)))?;
        }
        self.records.push(record);
        self.names.insert(table, name.clone());
        self.has_changed = true;
        Ok(())
    }
}
