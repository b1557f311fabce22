//! Gathers many small changes by table, and decides when each table's are written.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use pgmi_wire::{Lsn, Operation, RowChanges};
use rustc_hash::FxHashMap;

use super::RelationMap;
use super::mismatched::MismatchedTables;
use super::pending::PendingChanges;
use super::reload::Reloads;
use super::reports::Reports;
use super::table_write::{Lookup, Outcome, TableWrite};
use super::transaction::{Step, Transaction};
use crate::model::error::Result;
use crate::model::oid::TargetOid;
use crate::model::options::OnConflict;
use crate::model::tally::Tally;
use crate::target::{Emptied, OnMissing, RelationMapping, Writer};

/// What waits, over all tables, is written once it takes this much memory.
const MAX_PENDING_BYTES: usize = 16 << 20;
/// A batch above this holds a huge row, and is not copied to wait.
const HUGE_BATCH_BYTES: usize = 16 << 20;
/// This many inserts go straight to COPY.
const BULK_ROWS: usize = 512;

/// Which tables' rows are looked up before they are written, and what may be resolved then.
#[derive(Clone, Default)]
pub struct Approach {
    pub mismatched: MismatchedTables,
    pub looks_up_all: bool,
    /// With `None`, a conflict or a missing row is an error.
    pub policy: Option<OnConflict>,
}

struct Table {
    mapping: Arc<RelationMapping>,
    lookup: Lookup,
    pending: PendingChanges,
}

/// All that it is given goes into one target transaction. Call `finish` before that commits.
pub struct ChangeBatcher {
    approach: Approach,
    tables: FxHashMap<TargetOid, Table>,
    bytes: usize,
    /// The last table, if its triggers or rules can see the order of all changes.
    observer: Option<TargetOid>,
    reloads: Reloads,
    pub reports: Reports,
    /// The writes that could not be collapsed, whatever their keys.
    pub uncollapsed: usize,
    /// A trigger may run at the commit, and must not see the rows of a later transaction then.
    pub has_deferrable_trigger: bool,
}

impl ChangeBatcher {
    pub fn new(approach: Approach) -> Self {
        Self {
            approach,
            tables: FxHashMap::default(),
            bytes: 0,
            observer: None,
            reloads: Reloads::default(),
            reports: Reports::default(),
            uncollapsed: 0,
            has_deferrable_trigger: false,
        }
    }

    /// Takes a transaction's changes, after the first `skip`.
    pub fn add_transaction(
        &mut self,
        transaction: &Transaction,
        skip: usize,
        relations: &mut RelationMap,
        writer: &mut Writer,
        tally: &mut Tally,
    ) -> Result<()> {
        tally.transactions += 1;
        transaction.for_each_step(skip, relations, |step| {
            step.count(tally);
            self.add(&step, transaction.commit.lsn, writer)
        })
    }

    /// `lsn` names the source transaction in reports.
    pub fn add(&mut self, step: &Step, lsn: Lsn, writer: &mut Writer) -> Result<()> {
        let (tables, identity) = match step {
            Step::Rows(mapping, changes) => return self.add_rows(mapping, changes, lsn, writer),
            Step::Truncate { tables, identity } => (tables, *identity),
        };
        self.flush(writer)?;
        if tables.iter().any(|table| table.observes_order()) {
            self.reloads.end_all(writer)?;
        }
        tables.iter().try_for_each(|table| self.reloads.end(table.oid, writer))?;
        if writer.empty(tables, identity)? == Emptied::Truncated {
            for table in tables {
                if !self.lookup_for(table.oid).resolves_conflicts() && !table.observes_order() {
                    self.reloads.begin(table);
                }
            }
        }
        Ok(())
    }

    pub fn add_rows(
        &mut self,
        mapping: &Arc<RelationMapping>,
        changes: &RowChanges,
        lsn: Lsn,
        writer: &mut Writer,
    ) -> Result<()> {
        let (oid, rows) = (mapping.table.oid, changes.rows());
        self.has_deferrable_trigger |=
            mapping.table.triggers.is_some_and(|triggers| triggers.deferrable);
        let observer = mapping.table.observes_order().then_some(oid);
        if std::mem::replace(&mut self.observer, observer) != observer {
            self.finish(writer)?;
        }
        let is_insert = changes.only_operation() == Some(Operation::Insert);
        if is_insert {
            self.reloads.before_inserts(&mapping.table, rows.len(), writer)?;
        } else {
            self.reloads.end(oid, writer)?;
            self.uncollapsed += if mapping.rules.is_none() { rows.len() } else { 0 };
        }
        if self.tables.get(&oid).is_some_and(|table| table.mapping.id != mapping.id) {
            self.write_table(oid, false, writer)?;
            self.tables.remove(&oid);
        }
        let lookup = match self.tables.get(&oid) {
            Some(table) => table.lookup,
            None if mapping.on_missing == OnMissing::CopyAgain => Lookup::None,
            None => self.lookup_for(oid),
        };
        let is_huge = rows.copy_tuples().len() > HUGE_BATCH_BYTES;
        if is_huge || (is_insert && rows.len() >= BULK_ROWS && !lookup.resolves_conflicts()) {
            self.write_table(oid, false, writer)?;
            let (lsns, reports) = (&[(0, lsn)], &mut self.reports);
            return TableWrite { mapping, changes, lsns, lookup, reports, writer }.run_in_order();
        }
        let mut rest = changes.iter().peekable();
        while rest.peek().is_some() {
            let table = match self.tables.entry(oid) {
                Entry::Occupied(table) => table.into_mut(),
                Entry::Vacant(none) => none.insert(Table {
                    mapping: mapping.clone(),
                    lookup,
                    pending: PendingChanges::new(mapping),
                }),
            };
            self.bytes += table.pending.take_from(
                &mut rest,
                lsn,
                MAX_PENDING_BYTES - self.bytes.min(MAX_PENDING_BYTES),
            );
            if table.pending.is_full() {
                if table.pending.only_inserts().is_none() {
                    self.write_bulk_inserts(writer)?;
                }
                self.write_table(oid, true, writer)?;
            }
            if self.bytes >= MAX_PENDING_BYTES {
                self.write_most(writer)?;
            }
        }
        Ok(())
    }

    /// Writes what waits, but for the last state of rows that change again and again.
    pub fn write_most(&mut self, writer: &mut Writer) -> Result<()> {
        self.write_tables(true, writer)?;
        if self.bytes >= MAX_PENDING_BYTES / 2 { self.flush(writer) } else { Ok(()) }
    }

    pub fn waiting_tables(&self) -> usize {
        self.tables.len()
    }

    pub fn finish(&mut self, writer: &mut Writer) -> Result<()> {
        self.flush(writer)?;
        self.reloads.end_all(writer)
    }

    fn flush(&mut self, writer: &mut Writer) -> Result<()> {
        self.write_tables(false, writer)?;
        self.tables.clear();
        Ok(())
    }

    fn lookup_for(&self, table: TargetOid) -> Lookup {
        let Approach { mismatched, looks_up_all, policy } = &self.approach;
        if *looks_up_all || mismatched.contains(table) {
            Lookup::First(*policy)
        } else {
            Lookup::None
        }
    }

    /// A COPY cannot begin until the statements before it have run. So it goes ahead of a set of other
    /// changes, which the target can then write while more are decoded.
    fn write_bulk_inserts(&mut self, writer: &mut Writer) -> Result<()> {
        let tables: Vec<TargetOid> = (self.tables.iter())
            .filter(|(_, table)| table.pending.only_inserts() >= Some(BULK_ROWS))
            .map(|(&oid, _)| oid)
            .collect();
        tables.into_iter().try_for_each(|table| self.write_table(table, false, writer))
    }

    fn write_tables(&mut self, may_keep: bool, writer: &mut Writer) -> Result<()> {
        let tables: Vec<TargetOid> = self.tables.keys().copied().collect();
        tables.into_iter().try_for_each(|table| self.write_table(table, may_keep, writer))
    }

    fn write_table(&mut self, oid: TargetOid, may_keep: bool, writer: &mut Writer) -> Result<()> {
        let Some(Table { mapping, lookup, pending }) = self.tables.get_mut(&oid) else {
            return Ok(());
        };
        self.bytes -= pending.bytes();
        let (changes, lsns) = pending.take();
        let (lookup, reports) = (*lookup, &mut self.reports);
        let mut write =
            TableWrite { mapping, changes: &changes, lsns: &lsns, lookup, reports, writer };
        let Outcome { kept, needed_lookup, uncollapsed } = write.run(may_keep)?;
        self.uncollapsed += uncollapsed;
        if needed_lookup {
            self.approach.mismatched.add(oid);
        }
        if let Some((_, lsn)) = lsns.last() {
            self.bytes += pending.take_from(&mut kept.iter(), *lsn, usize::MAX);
        }
        Ok(())
    }
}
