//! The published tables beside their records, and what keeps their rows from the target's tables.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, Warning};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::sql;
use pgmi_core::sql::TargetTable;
use pgmi_core::tables::{Rename, TableRecord, TableSet, TableState};

use crate::pg::{Connection, Server};
use crate::schema::refusals::TablePair;
use crate::schema::{mismatch, renames};
use crate::source::{PublishedTables, SourceTable};
use crate::target::Catalog;

#[derive(Clone, Copy)]
pub struct ListedTables<'a> {
    pub published: &'a PublishedTables,
    pub set: &'a TableSet,
}

impl<'a> ListedTables<'a> {
    /// `None` if the records are as of another place in the stream than `published`, which can be so under `--ddl`.
    pub fn of(published: &'a PublishedTables, set: &'a TableSet) -> Option<Self> {
        set.is_listed().then_some(Self { published, set })
    }

    /// Each published table, with its record.
    pub fn iter(self) -> impl Iterator<Item = (&'a SourceTable, &'a TableRecord)> + Clone {
        self.published
            .tables
            .iter()
            .filter_map(move |table| Some((table.as_ref(), self.set.get(table.oid())?)))
    }

    /// The error for a table that has no target table.
    pub fn missing_target(
        self,
        table: &SourceTable,
        source: &Server,
        target: &mut Connection,
    ) -> Error {
        mismatch::missing_table(
            &table.relation(&self.published.types),
            self.set.map(),
            source,
            target,
        )
    }

    /// Fails if the target's names keep a table from getting its rows. With `promises_schema`, each name must match.
    pub fn check_names(self, promises_schema: bool, source: &Server) -> Result<()> {
        self.check_not_blocked(source)?;
        let needs_names =
            promises_schema && self.set.rules().copy_schema || self.set.needs_schema();
        if needs_names { self.check_names_match() } else { Ok(()) }
    }

    /// The targets of the tables that are to get their first copy. They have to be empty.
    pub fn new_targets(
        self,
        catalog: &mut Catalog,
        target: &mut Connection,
    ) -> Result<Vec<Arc<TargetTable>>> {
        let new = self.iter().filter(|(_, record)| *record.state() == TableState::New);
        let oids: Vec<TargetOid> = new.filter_map(|(_, record)| record.target).collect();
        catalog.load(target, oids.iter().copied())?;
        Ok(oids.iter().filter_map(|&oid| catalog.get(oid).cloned()).collect())
    }

    /// The published tables whose target the catalog has loaded.
    pub fn pairs(self, catalog: &'a Catalog) -> impl Iterator<Item = TablePair<'a>> {
        self.iter().filter_map(move |(source, record)| {
            Some(TablePair { source, target: catalog.get(record.target?)? })
        })
    }

    fn rename_statements(self) -> String {
        renames::statements(self.set.renames(), self.set.names())
    }

    /// Says which tables have another name on the target, if any has.
    pub fn rename_warning(self) -> Option<Warning> {
        let renames = self.set.renames();
        if renames.is_empty() {
            return None;
        }
        let pairs = renames.iter().map(|Rename { from, to, .. }| match self.set.map().is_empty() {
            true => format!("the source's {to} is the target's {from}"),
            false => format!("the target's {from} should be {to}"),
        });
        Some(Warning {
            what: format!("{}, after a rename on one side", sql::list(pairs)),
            fix: format!("on the target, run: {}", self.rename_statements()),
        })
    }

    /// Fails if a table's name on the target belongs to another table's rows.
    pub fn check_not_blocked(self, source: &Server) -> Result<()> {
        let blocked: Vec<&SourceTable> = self
            .iter()
            .map(|(table, _)| table)
            .filter(|table| self.set.is_blocked(table.oid()))
            .collect();
        if blocked.is_empty() {
            return Ok(());
        }
        let mut statements = vec![self.rename_statements()];
        if !self.set.rules().copy_schema {
            statements.extend(blocked.iter().map(|table| {
                mismatch::create_table(
                    &table.relation(&self.published.types),
                    self.set.map(),
                    source,
                )
            }));
        }
        Err(Error::stop(
            format!(
                "the target has no table for the source's {}: the one of that name holds the rows of a table that was renamed",
                sql::list(blocked.iter().map(|table| &table.name))
            ),
            format!("on the target, run: {}", statements.join(" ")),
        ))
    }

    /// Fails if a table has another name on the target, where a schema copy would create it again.
    pub fn check_names_match(self) -> Result<()> {
        match self.rename_warning() {
            Some(Warning { what, fix }) => {
                Err(Error::stop(format!("{what}, and --copy-schema does not rename tables"), fix))
            }
            None => Ok(()),
        }
    }

    /// Fails if a partition that the source has detached is still attached on the target, where both it and its root would get its rows.
    pub fn check_detached(self, target: &mut Connection) -> Result<()> {
        if self.set.detached().is_empty() {
            return Ok(());
        }
        let (partitions, roots): (Vec<TargetOid>, Vec<TargetOid>) =
            self.set.detached().iter().copied().unzip();
        let statements: Vec<String> = target.column(bind!(
        "SELECT format('ALTER TABLE %s DETACH PARTITION %s;', inhparent::regclass, inhrelid::regclass) \
         FROM unnest($1::oid[], $2::oid[]) AS t (partition, root) JOIN pg_inherits ON inhrelid = partition \
         WHERE root IN (SELECT relid FROM pg_partition_ancestors(partition)) AND inhparent <> ALL ($1::oid[])",
        partitions,
        roots
    ))?;
        if statements.is_empty() {
            return Ok(());
        }
        Err(Error::stop(
            "the source has detached a partition and publishes it on its own, and the target still has it attached",
            format!("on the target, run: {}", statements.join(" ")),
        ))
    }
}
