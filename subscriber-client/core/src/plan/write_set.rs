//! The decoded changes that wait to be written, by table.
//!
//! It is a value with no connection, so whoever holds it can read it ahead of the writer, or divide it.

use std::sync::Arc;

use pgmi_wire::{Lsn, Operation, Row, RowChanges};
use rustc_hash::FxHashMap;

use super::pending::PendingChanges;
use crate::model::oid::TargetOid;
use crate::model::options::OnConflict;
use crate::sql::RelationMapping;

/// Whether a table's rows are looked up on the target before they are written.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lookup {
    /// The target's rows are taken to be what the changes imply. If they are not, the write fails.
    None,
    /// With a policy, conflicts and missing rows are then resolved.
    First(Option<OnConflict>),
}

impl Lookup {
    pub fn policy(self) -> Option<OnConflict> {
        if let Self::First(policy) = self { policy } else { None }
    }

    pub fn resolves_conflicts(self) -> bool {
        self.policy().is_some_and(|policy| policy != OnConflict::Stop)
    }
}

struct WaitingTable {
    mapping: Arc<RelationMapping>,
    lookup: Lookup,
    pending: PendingChanges,
}

/// One table's changes, taken out of the set to be written.
pub struct TableChanges {
    pub mapping: Arc<RelationMapping>,
    pub lookup: Lookup,
    pub changes: RowChanges,
    /// The first change of each source transaction, with its commit LSN.
    pub lsns: Vec<(usize, Lsn)>,
}

pub struct WriteSet {
    tables: FxHashMap<TargetOid, WaitingTable>,
    bytes: usize,
    max_bytes: usize,
}

impl WriteSet {
    pub fn new(max_bytes: usize) -> Self {
        Self { tables: FxHashMap::default(), bytes: 0, max_bytes }
    }

    /// Each table that has had changes since the last `clear`.
    pub fn tables(&self) -> impl ExactSizeIterator<Item = TargetOid> {
        self.tables.keys().copied()
    }

    /// The id of the mapping that the table's changes came with, and their lookup.
    #[inline]
    pub fn terms_of(&self, table: TargetOid) -> Option<(u64, Lookup)> {
        self.tables.get(&table).map(|table| (table.mapping.id, table.lookup))
    }

    /// How many of the table's changes wait, if all are inserts.
    pub fn only_inserts(&self, table: TargetOid) -> Option<usize> {
        self.tables.get(&table)?.pending.only_inserts()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= self.max_bytes
    }

    pub fn is_half_full(&self) -> bool {
        self.bytes >= self.max_bytes / 2
    }

    /// Takes changes until the table has enough for one write, or the set is full. Returns whether the table has.
    pub fn push<'a>(
        &mut self,
        mapping: &Arc<RelationMapping>,
        lookup: Lookup,
        changes: &mut impl Iterator<Item = (Operation, Row<'a>)>,
        lsn: Lsn,
    ) -> bool {
        let new = || WaitingTable {
            mapping: mapping.clone(),
            lookup,
            pending: PendingChanges::new(mapping),
        };
        let table = self.tables.entry(mapping.table.oid).or_insert_with(new);
        self.bytes +=
            table.pending.take_from(changes, lsn, self.max_bytes.saturating_sub(self.bytes));
        table.pending.is_full()
    }

    /// For a table whose changes cost less the more of them are written at once.
    pub fn expect_many(&mut self, table: TargetOid) {
        self.tables.entry(table).and_modify(|table| table.pending.expect_many());
    }

    pub fn take(&mut self, table: TargetOid) -> Option<TableChanges> {
        let WaitingTable { mapping, lookup, pending } = self.tables.get_mut(&table)?;
        self.bytes -= pending.bytes();
        let (changes, lsns) = pending.take();
        Some(TableChanges { mapping: mapping.clone(), lookup: *lookup, changes, lsns })
    }

    /// Takes back fewer changes that have the same effect as those which were just taken out.
    pub fn put_back(&mut self, table: TargetOid, changes: &RowChanges, lsn: Lsn) {
        if let Some(table) = self.tables.get_mut(&table) {
            self.bytes += table.pending.take_from(&mut changes.iter(), lsn, usize::MAX);
        }
    }

    /// Forgets a table, so that its next changes may come with another mapping.
    pub fn remove(&mut self, table: TargetOid) {
        self.bytes -= self.tables.remove(&table).map_or(0, |table| table.pending.bytes());
    }

    pub fn clear(&mut self) {
        self.tables.clear();
        self.bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::fixtures;

    #[test]
    fn it_takes_changes_in_their_order_until_its_budget_is_used() {
        let mapping = Arc::new(fixtures::mapping(fixtures::table()));
        let table = mapping.table.oid;
        let mut sent = RowChanges::default();
        for id in 0..100u32 {
            sent.push_cells(
                Operation::Insert,
                [pgmi_wire::Cell::Value(&id.to_be_bytes()), pgmi_wire::Cell::Null],
            );
        }
        let mut rest = sent.iter();
        let mut set = WriteSet::new(2000);
        let mut received = Vec::new();
        for lsn in 1.. {
            assert!(!set.push(&mapping, Lookup::None, &mut rest, Lsn(lsn)));
            let was_full = set.is_full();
            let taken = set.take(table).unwrap();
            assert!(taken.changes.rows().len() < 20 && !set.is_half_full());
            assert!(taken.lsns.iter().all(|&first| first == (0, Lsn(lsn))));
            received.extend_from_slice(taken.changes.rows().copy_tuples());
            if !was_full {
                break;
            }
        }
        assert_eq!(received, sent.rows().copy_tuples());
    }
}
