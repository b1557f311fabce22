//! Gathers many small changes by table, and decides when each table's are written.

use std::sync::Arc;

use pgmi_core::model::budget::Budget;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::options::OnConflict;
use pgmi_core::model::tally::Tally;
use pgmi_core::plan::load_order::sort_column;
use pgmi_core::plan::{Lookup, TableChanges, WriteSet};
use pgmi_core::sql::{OnMissing, RelationMapping};
use pgmi_wire::{Lsn, Operation, RowChanges};

use super::mismatched::MismatchedTables;
use super::relation_map::RelationMap;
use super::reload::Reloads;
use super::reports::Reports;
use super::table_write::{TableWrite, WriteOutcome};
use super::transaction::{SourceTransaction, Step};
use crate::target::Writer;
use crate::target::emptying::{self, Emptied};

/// A batch above this holds a huge row, and is not copied to wait.
const HUGE_BATCH_BYTES: usize = 16 << 20;
/// Unless they await a sort, this many inserts go straight into their table's open COPY, and four times as many open one.
const BULK_ROWS: usize = 512;
/// Inserts that will be sorted are gathered up to this many.
const SORTED_ROWS: usize = 32_768;

/// Which tables' rows are looked up before they are written, and what may be resolved then.
#[derive(Clone, Default)]
pub struct LookupPolicy {
    pub mismatched: MismatchedTables,
    pub looks_up_all: bool,
    /// With `None`, a conflict or a missing row is an error.
    pub policy: Option<OnConflict>,
}

/// All that it is given goes into one target transaction. Call `finish` before that commits.
pub struct ChangeBatcher {
    lookup_policy: LookupPolicy,
    waiting: WriteSet,
    /// The last table, if its triggers or rules can see the order of all changes.
    observer: Option<TargetOid>,
    reloads: Reloads,
    reports: Reports,
    /// The writes that could not be collapsed, whatever their keys.
    uncollapsed: usize,
    /// How much of the target's lock table its writes to tables with very many partitions may have taken.
    lock_share: f64,
    /// A trigger may run at the commit, and must not see the rows of a later transaction then.
    has_deferrable_trigger: bool,
}

impl ChangeBatcher {
    pub fn new(lookup_policy: LookupPolicy, budget: &Budget) -> Self {
        Self {
            lookup_policy,
            waiting: WriteSet::new(budget.write_set_bytes),
            observer: None,
            reloads: Reloads::default(),
            reports: Reports::default(),
            uncollapsed: 0,
            lock_share: 0.0,
            has_deferrable_trigger: false,
        }
    }

    pub fn reports(&mut self) -> &mut Reports {
        &mut self.reports
    }

    pub fn uncollapsed(&self) -> usize {
        self.uncollapsed
    }

    pub fn lock_share(&self) -> f64 {
        self.lock_share
    }

    pub fn has_deferrable_trigger(&self) -> bool {
        self.has_deferrable_trigger
    }

    /// Runs the deferred triggers now, before the rows of a later transaction are written.
    pub fn run_deferred_triggers(&mut self, writer: &mut Writer) -> Result<()> {
        if !std::mem::take(&mut self.has_deferrable_trigger) {
            return Ok(());
        }
        self.finish(writer)?;
        writer.queue("SET CONSTRAINTS ALL IMMEDIATE")?;
        writer.queue("SET CONSTRAINTS ALL DEFERRED")
    }

    /// Takes a transaction's changes, after the first `skip`.
    pub fn add_transaction(
        &mut self,
        transaction: &SourceTransaction,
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
        if emptying::empty(writer, tables, identity)? == Emptied::Truncated {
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
        let oid = mapping.table.oid;
        let rows = changes.rows();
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
            self.lock_share += rows.len() as f64 * mapping.table.lock_share_of_row();
            self.uncollapsed += if mapping.rules.is_none() { rows.len() } else { 0 };
        }
        let mut terms = self.waiting.terms_of(oid);
        if terms.take_if(|(id, _)| *id != mapping.id).is_some() {
            self.write_table(oid, false, writer)?;
            self.waiting.remove(oid);
        }
        let lookup = match terms {
            Some((_, lookup)) => lookup,
            None if mapping.on_missing == OnMissing::CopyAgain => Lookup::None,
            None => self.lookup_for(oid),
        };
        let is_huge = rows.copy_tuples().len() > HUGE_BATCH_BYTES;
        let min_bulk_rows = if writer.is_copying(mapping) { BULK_ROWS } else { 4 * BULK_ROWS };
        let is_bulk = is_insert && rows.len() >= min_bulk_rows && !lookup.resolves_conflicts();
        // Sorting gains the more, the more rows it has.
        let awaits_sort =
            is_insert && rows.len() < SORTED_ROWS && sort_column(mapping, rows).is_some();
        if is_huge || is_bulk && !awaits_sort {
            self.write_table(oid, false, writer)?;
            writer.prefetch_for(mapping);
            let lsns = &[(0, lsn)];
            let reports = &mut self.reports;
            return TableWrite { mapping, changes, lsns, lookup, reports, writer }.run_in_order();
        }
        let mut rest = changes.iter().peekable();
        while rest.peek().is_some() {
            let has_enough = self.waiting.push(mapping, lookup, &mut rest, lsn);
            if awaits_sort && self.waiting.only_inserts(oid).is_some_and(|rows| rows < SORTED_ROWS)
            {
                self.waiting.expect_many(oid);
            } else if has_enough {
                if self.waiting.only_inserts(oid).is_none() && writer.distance().is_zero() {
                    self.write_bulk_inserts(writer)?;
                }
                self.write_table(oid, true, writer)?;
            }
            if self.waiting.is_full() {
                self.write_most(writer)?;
            }
        }
        Ok(())
    }

    /// Writes what waits, but for the last state of rows that change again and again.
    pub fn write_most(&mut self, writer: &mut Writer) -> Result<()> {
        self.write_tables(true, writer)?;
        if self.waiting.is_half_full() { self.flush(writer) } else { Ok(()) }
    }

    pub fn waiting_tables(&self) -> usize {
        self.waiting.tables().len()
    }

    pub fn finish(&mut self, writer: &mut Writer) -> Result<()> {
        self.flush(writer)?;
        self.reloads.end_all(writer)
    }

    fn flush(&mut self, writer: &mut Writer) -> Result<()> {
        self.write_tables(false, writer)?;
        self.waiting.clear();
        Ok(())
    }

    fn lookup_for(&self, table: TargetOid) -> Lookup {
        let LookupPolicy { mismatched, looks_up_all, policy } = &self.lookup_policy;
        if *looks_up_all || mismatched.contains(table) {
            Lookup::First(*policy)
        } else {
            Lookup::None
        }
    }

    /// A COPY cannot begin until the statements before it have run. So it goes ahead of a set of other
    /// changes, which the target can then write while more are decoded.
    fn write_bulk_inserts(&mut self, writer: &mut Writer) -> Result<()> {
        let tables: Vec<TargetOid> = self
            .waiting
            .tables()
            .filter(|&table| self.waiting.only_inserts(table) >= Some(BULK_ROWS))
            .collect();
        tables.into_iter().try_for_each(|table| self.write_table(table, false, writer))
    }

    fn write_tables(&mut self, may_keep: bool, writer: &mut Writer) -> Result<()> {
        let tables: Vec<TargetOid> = self.waiting.tables().collect();
        tables.into_iter().try_for_each(|table| self.write_table(table, may_keep, writer))
    }

    fn write_table(&mut self, oid: TargetOid, may_keep: bool, writer: &mut Writer) -> Result<()> {
        let Some(TableChanges { mapping, lookup, changes, lsns }) = self.waiting.take(oid) else {
            return Ok(());
        };
        writer.prefetch_for(&mapping);
        let mut write = TableWrite {
            mapping: &mapping,
            changes: &changes,
            lsns: &lsns,
            lookup,
            reports: &mut self.reports,
            writer,
        };
        let WriteOutcome { kept, needed_lookup, uncollapsed } = write.run(may_keep)?;
        self.uncollapsed += uncollapsed;
        if needed_lookup {
            self.lookup_policy.mismatched.add(oid);
        }
        if let Some((_, lsn)) = lsns.last() {
            self.waiting.put_back(oid, &kept, *lsn);
        }
        Ok(())
    }
}
