//! The tables of a subscription at one moment. Nothing outside the registry can change one.

use std::sync::Arc;

use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;

use super::published::Rules;
use super::reconcile::{Reconciled, Rename};
use super::record::{TableRecord, TableState, TargetNames};
use crate::model::name_map::NameMap;
use crate::model::oid::{SourceOid, TargetOid};

#[derive(Debug, Clone, Default)]
pub struct TableSet {
    pub(super) rules: Rules,
    pub(super) map: NameMap,
    pub(super) names: Arc<TargetNames>,
    /// It has the records, and what the last listing has found.
    pub(super) reconciled: Reconciled,
    pub(super) is_listed: bool,
    pub(super) positions: FxHashMap<SourceOid, usize>,
}

impl TableSet {
    pub fn records(&self) -> &[TableRecord] {
        &self.reconciled.records
    }

    pub fn published(&self) -> impl Iterator<Item = &TableRecord> + Clone {
        self.records().iter().filter(|record| record.is_published)
    }

    pub fn get(&self, table: SourceOid) -> Option<&TableRecord> {
        self.records().get(*self.positions.get(&table)?)
    }

    /// The record whose rows go to this table. One that has left the publications gives way to one that has not.
    pub fn of_target(&self, table: TargetOid) -> Option<&TableRecord> {
        self.records()
            .iter()
            .filter(|record| record.target == Some(table))
            .max_by_key(|record| record.is_published)
    }

    pub fn targets(&self) -> Vec<TargetOid> {
        self.records().iter().filter_map(|record| record.target).collect()
    }

    pub fn names(&self) -> &TargetNames {
        &self.names
    }

    pub fn rules(&self) -> Rules {
        self.rules
    }

    pub fn map(&self) -> &NameMap {
        &self.map
    }

    /// Whether the records are those of the last reading of the source's catalog. Under `--ddl`, the stream may be at
    /// another place than that reading.
    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn awaits_copy(&self) -> bool {
        self.records().iter().any(TableRecord::awaits_copy)
    }

    /// The tables that await a copy, and whose changes do not go to the queue yet.
    pub fn copies_to_begin(&self) -> impl Iterator<Item = &TableRecord> {
        self.records().iter().filter(|record| record.awaits_copy() && !record.is_syncing())
    }

    /// Until the stream passes this, the tables show different moments of the source.
    pub fn consistent_lsn(&self) -> Lsn {
        self.records().iter().filter_map(|record| record.state.copy_lsn()).max().unwrap_or_default()
    }

    pub fn lacks_target(&self, record: &TableRecord) -> bool {
        record.target.is_none_or(|target| self.names.name_of(target).is_none())
    }

    /// Whether `--copy-schema` has a table or a partition to create, or a new table to give its indexes.
    pub fn needs_schema(&self) -> bool {
        let needs_objects = |record: &TableRecord| {
            self.lacks_target(record) || record.state == TableState::New && !self.rules.ddl
        };
        self.rules.copy_schema
            && self.is_listed
            && (self.lacks_partition() || self.published().any(needs_objects))
    }

    /// Whether a partition is new under a published root, and the target has no table of its name.
    pub fn lacks_partition(&self) -> bool {
        self.reconciled.lacks_partition
    }

    /// The target tables whose source table has another name.
    pub fn renames(&self) -> &[Rename] {
        &self.reconciled.renames
    }

    /// Whether the table has no target, and its name there belongs to another table's target.
    pub fn is_blocked(&self, table: SourceOid) -> bool {
        self.reconciled.blocked.contains(&table)
    }

    /// The target tables that have taken another's place. What happens to each depends on whether it is empty.
    pub fn new_targets(&self) -> &[TargetOid] {
        &self.reconciled.new_targets
    }

    /// The targets of the tables that have a new column. What happens to each depends on the value that its old rows got.
    pub fn widened(&self) -> &[TargetOid] {
        &self.reconciled.widened
    }

    /// The target of each table that is published on its own since it was detached, and that of its former root.
    pub fn detached(&self) -> &[(TargetOid, TargetOid)] {
        &self.reconciled.detached
    }
}
