//! What a target transaction did. It counts once the transaction commits.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use pgmi_wire::{Operation, RowChanges};

use super::oid::TargetOid;

#[derive(Debug, Clone, Default)]
pub struct Tally {
    /// By operation.
    pub rows: [u64; 3],
    pub row_bytes: u64,
    pub transactions: u64,
    pub conflicts: u64,
    pub missing_rows: u64,
    pub ddl_statements: u64,
    pub growth: BTreeMap<TargetOid, Growth>,
}

/// How the number of pgmi's rows in one table has changed.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Growth {
    /// If it is set, `rows` counts from the empty table.
    pub was_emptied: bool,
    pub rows: i64,
}

impl Growth {
    pub fn by(rows: i64) -> Self {
        Self { was_emptied: false, rows }
    }

    pub fn to(rows: u64) -> Self {
        Self { was_emptied: true, rows: rows as i64 }
    }
}

impl Tally {
    pub fn add_rows(&mut self, table: TargetOid, changes: &RowChanges) {
        let mut counts = [0; 3];
        match changes.only_operation() {
            Some(operation) => counts[operation as usize] = changes.rows().len() as u64,
            None => changes.iter().for_each(|(operation, _)| counts[operation as usize] += 1),
        }
        self.add_counts(counts);
        self.row_bytes += changes.rows().copy_tuples().len() as u64;
        let inserted = counts[Operation::Insert as usize] as i64;
        self.grow(table, Growth::by(inserted - counts[Operation::Delete as usize] as i64));
    }

    pub fn grow(&mut self, table: TargetOid, growth: Growth) {
        if growth.was_emptied {
            self.growth.insert(table, growth);
        } else if growth.rows != 0 {
            self.growth.entry(table).or_default().rows += growth.rows;
        }
    }

    fn add_counts(&mut self, counts: [u64; 3]) {
        self.rows.iter_mut().zip(counts).for_each(|(sum, rows)| *sum += rows);
    }
}

/// The other tally is of later changes.
impl AddAssign<&Self> for Tally {
    fn add_assign(&mut self, other: &Self) {
        self.add_counts(other.rows);
        self.row_bytes += other.row_bytes;
        self.transactions += other.transactions;
        self.conflicts += other.conflicts;
        self.missing_rows += other.missing_rows;
        self.ddl_statements += other.ddl_statements;
        for (&table, &growth) in &other.growth {
            self.grow(table, growth);
        }
    }
}
