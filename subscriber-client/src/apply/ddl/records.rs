//! What a DDL statement does to the table list.

use pgmi_wire::Lsn;

use super::{Before, DdlTables};
use crate::model::error::Result;
use crate::model::fingerprint::Unlisted;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql::TableName;
use crate::model::table::{Contents, Suspicion, TableRecord, TableState};
use crate::pg::{Connection, Transaction};
use crate::schema::replay::{Command, outcome};
use crate::target::read_names;

impl DdlTables<'_> {
    /// A statement that was run by hand may have given rows other values.
    pub(super) fn suspect(&mut self, tables: &[TargetOid]) {
        for record in self
            .records
            .iter_mut()
            .filter(|record| record.target.is_some_and(|table| tables.contains(&table)))
        {
            if let TableState::Streaming { contents: contents @ Contents::InStep, .. } =
                &mut record.state
            {
                *contents = Contents::ToCompare(Suspicion::Rewritten);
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
        let unlogged = facts.tables.iter().filter(|table| !table.is_logged).map(|table| table.oid);
        let gone: Vec<SourceOid> = dropped.chain(unlogged).collect();
        self.records.retain_mut(|record| {
            let is_gone = gone.contains(&record.oid());
            record.is_published &= !is_gone;
            // Only a root's record tells that pgmi filled the partitions which were detached from it.
            !is_gone || !record.source.partitions.is_empty()
        });
        self.restarted.extend(&gone);
        self.has_changed |= !gone.is_empty();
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
        Ok(())
    }

    fn follow_names(&mut self, target: &mut Connection) -> Result<()> {
        let tables: Vec<TargetOid> =
            self.records.iter().filter_map(|record| record.target).collect();
        let old =
            std::mem::replace(&mut self.names, read_names(target, std::iter::empty(), &tables)?);
        let mut moved = Vec::new();
        for record in &mut self.records {
            let Some((table, name)) =
                record.target.and_then(|table| Some((table, self.names.name_of(table)?)))
            else {
                continue;
            };
            if old.name_of(table) != Some(name) {
                moved.extend((name.schema != record.name.schema).then_some(record.oid()));
                (record.name, record.common_name) = (name.clone(), name.clone());
            }
        }
        self.doubt(|record| moved.contains(&record.oid()));
        self.has_changed = true;
        Ok(())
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
        self.records.push(TableRecord::unlisted(oid, name.clone(), table, created_at));
        self.names.insert(table, name.clone());
        self.has_changed = true;
        Ok(())
    }
}
