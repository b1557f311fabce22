//! Gathers the rows of many small changes by table, and writes each table with a few statements.

use std::sync::Arc;

use pgmi_wire::{Operation, Row, Rows};
use rustc_hash::FxHashMap;

use super::RelationMap;
use super::plan::{Collapsed, KeyedChange, PendingChanges, Write};
use super::transaction::{Step, Transaction};
use crate::model::error::Result;
use crate::model::oid::TargetOid;
use crate::model::options::Ordering;
use crate::target::{RelationMapping, Writer};
use crate::telemetry::Tally;

/// What waits, over all tables, is written once it takes this much memory.
const MAX_PENDING_BYTES: usize = 8 << 20;
/// A batch above this holds a huge row, and is not copied to wait.
const HUGE_BATCH_BYTES: usize = 16 << 20;
/// This many inserts go straight to COPY.
const BULK_ROWS: usize = 512;
/// Changes to this many keys of a table are sent, so that the target works while more are decoded.
const MAX_PENDING_KEYS: usize = 2048;

struct Pending {
    mapping: Arc<RelationMapping>,
    changes: PendingChanges,
}

pub struct ChangeBatcher {
    ordering: Ordering,
    tables: FxHashMap<TargetOid, Pending>,
    bytes: usize,
}

impl ChangeBatcher {
    pub fn new(ordering: Ordering) -> Self {
        Self { ordering, tables: FxHashMap::default(), bytes: 0 }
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
        transaction.for_each_step(skip, relations, |step| match step {
            Step::Rows(mapping, operation, rows) => {
                tally.add_rows(operation, &rows);
                self.add_rows(&mapping, operation, &rows, writer)
            }
            Step::Truncate { tables, identity } => {
                self.flush(writer)?;
                writer.empty(&tables, identity)
            }
        })
    }

    pub fn add_rows(
        &mut self,
        mapping: &Arc<RelationMapping>,
        operation: Operation,
        rows: &Rows,
        writer: &mut Writer,
    ) -> Result<()> {
        let (oid, is_ordered) = (mapping.table.oid, self.ordering == Ordering::AcrossTables);
        if is_ordered && !self.tables.contains_key(&oid) {
            self.flush(writer)?;
        }
        let collapses = mapping.has_independent_keys && !is_ordered;
        let is_bulk = operation == Operation::Insert && rows.len() >= BULK_ROWS;
        let has_huge_rows = rows.copy_tuples().len() > HUGE_BATCH_BYTES;
        let waits = !is_bulk && !has_huge_rows && (collapses || operation == Operation::Insert);
        if (!waits || self.tables.get(&oid).is_some_and(|pending| pending.mapping.id != mapping.id))
            && let Some(mut pending) = self.tables.remove(&oid)
        {
            self.bytes -= pending.changes.bytes();
            pending.write(writer)?;
        }
        if !waits && operation == Operation::Insert {
            return writer.insert(mapping, rows);
        } else if !waits {
            return write_each(mapping, operation, rows.iter(), writer);
        }
        let new = || Pending { mapping: mapping.clone(), changes: PendingChanges::default() };
        let pending = self.tables.entry(oid).or_insert_with(new);
        let of_others = self.bytes - pending.changes.bytes();
        let mut cells = Vec::new();
        for row in rows.iter() {
            if collapses {
                mapping.spread(operation, row, &mut cells);
                pending.collapse(
                    KeyedChange { operation, row, cells: &cells, keys: &mapping.keys },
                    writer,
                )?;
            } else {
                pending.changes.push(operation, row);
            }
            if pending.changes.bytes() >= MAX_PENDING_BYTES {
                pending.write(writer)?;
            }
        }
        if operation != Operation::Insert && pending.changes.key_count() >= MAX_PENDING_KEYS {
            pending.write(writer)?;
        }
        self.bytes = of_others + pending.changes.bytes();
        if self.bytes >= MAX_PENDING_BYTES { self.flush(writer) } else { Ok(()) }
    }

    pub fn flush(&mut self, writer: &mut Writer) -> Result<()> {
        self.bytes = 0;
        self.tables.drain().try_for_each(|(_, mut pending)| pending.write(writer))
    }
}

fn write_each<'a>(
    mapping: &RelationMapping,
    operation: Operation,
    mut rows: impl Iterator<Item = Row<'a>>,
    writer: &mut Writer,
) -> Result<()> {
    let mut cells = Vec::new();
    rows.try_for_each(|row| {
        mapping.spread(operation, row, &mut cells);
        writer.change(mapping, operation, &cells)
    })
}

impl Pending {
    fn collapse(&mut self, change: KeyedChange, writer: &mut Writer) -> Result<()> {
        loop {
            match self.changes.collapse(change) {
                Collapsed::Yes => return Ok(()),
                Collapsed::WriteFirst => self.write(writer)?,
                Collapsed::ChangesKey => {
                    self.write(writer)?;
                    return writer.change(&self.mapping, change.operation, change.cells);
                }
            }
        }
    }

    fn write(&mut self, writer: &mut Writer) -> Result<()> {
        let (mapping, changes) = (&self.mapping, std::mem::take(&mut self.changes));
        changes.plan(mapping.width(), || mapping.takes_sets()).into_iter().try_for_each(|write| {
            match write {
                Write::Set(operation, rows) => writer.change_set(mapping, operation, &rows),
                Write::Each(operation, rows) => {
                    write_each(mapping, operation, rows.into_iter(), writer)
                }
                Write::Insert(rows) => writer.insert(mapping, &rows),
            }
        })
    }
}
