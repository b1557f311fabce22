//! The fast path: gathers the rows of many small changes by table, collapses changes to one key,
//! and writes each table with a few statements.

use std::sync::Arc;

use pgmi_wire::{Cell, Operation, Row, Rows};
use rustc_hash::FxHashMap;

use super::RelationMap;
use super::transaction::{Step, Transaction};
use crate::model::error::Result;
use crate::target::{RelationMapping, Writer};
use crate::telemetry::Tally;

/// What waits, over all tables, is written once it takes this much memory.
const PENDING_BYTES: usize = 8 << 20;
/// A batch above this holds a huge row, and is not copied to wait.
const HUGE_BATCH_BYTES: usize = 16 << 20;
/// What a waiting row and a key's entry cost beside their bytes.
const ROW_OVERHEAD_BYTES: usize = 16;
const KEY_OVERHEAD_BYTES: usize = 64;
/// This many inserts go straight to COPY.
const BULK_ROWS: usize = 512;
/// Changes to this many keys of a table go ahead, so that the target works while more are decoded.
const KEYS_SENT_AHEAD: usize = 2048;
/// Smaller sets do not repay their planning.
const MIN_IN_SET: usize = 16;

/// The changes to one table that wait. Deletes are written first, then updates, then inserts.
struct Pending {
    mapping: Arc<RelationMapping>,
    rows: Rows,
    /// `None` for a row that a later change has replaced.
    operations: Vec<Option<Operation>>,
    /// The last row for each key.
    latest: FxHashMap<Vec<u8>, usize>,
    key_bytes: usize,
}

pub struct ChangeBatcher {
    ordered: bool,
    /// By the target table's OID.
    tables: FxHashMap<u32, Pending>,
    bytes: usize,
    /// Room for one row's key, kept from row to row.
    key: Vec<u8>,
}

impl ChangeBatcher {
    pub fn new(ordered: bool) -> Self {
        Self { ordered, tables: FxHashMap::default(), bytes: 0, key: Vec::new() }
    }

    /// Takes a transaction's changes, after the first `skip`.
    pub fn add_transaction(
        &mut self,
        (transaction, skip): (&Transaction, usize),
        relations: &mut RelationMap,
        writer: &mut Writer,
        tally: &mut Tally,
    ) -> Result<()> {
        tally.transactions += 1;
        transaction.for_each_step(skip, relations, |step, _| match step {
            Step::Rows(mapping, operation, rows) => {
                tally.add_rows(operation, &rows);
                self.add_rows(&mapping, operation, &rows, writer)
            }
            Step::Truncate { tables, restart_identity } => {
                self.flush(writer)?;
                writer.empty(&tables, restart_identity)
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
        let (oid, bytes) = (mapping.table.oid, rows.copy_tuples().len());
        if self.ordered && !self.tables.contains_key(&oid) {
            self.flush(writer)?;
        }
        let collapses = mapping.has_independent_keys && !self.ordered;
        let is_bulk = operation == Operation::Insert && rows.len() >= BULK_ROWS;
        let has_huge_rows = bytes > HUGE_BATCH_BYTES;
        let waits = !is_bulk && !has_huge_rows && (collapses || operation == Operation::Insert);
        if (!waits || self.tables.get(&oid).is_some_and(|pending| pending.mapping.id != mapping.id))
            && let Some(mut pending) = self.tables.remove(&oid)
        {
            self.bytes -= pending.bytes();
            pending.write(writer)?;
        }
        if !waits {
            return write_singly(mapping, operation, rows, writer);
        }
        let pending = self.tables.entry(oid).or_insert_with(|| Pending::new(mapping));
        let of_others = self.bytes - pending.bytes();
        let mut cells = Vec::new();
        for row in rows.iter() {
            if collapses {
                mapping.spread(operation, row, &mut cells);
                pending.collapse(operation, row, &cells, &mut self.key, writer)?;
            } else {
                pending.push(operation, row);
            }
            if pending.bytes() >= PENDING_BYTES {
                pending.write(writer)?;
            }
        }
        if operation != Operation::Insert && pending.latest.len() >= KEYS_SENT_AHEAD {
            pending.write(writer)?;
        }
        self.bytes = of_others + pending.bytes();
        if self.bytes >= PENDING_BYTES { self.flush(writer) } else { Ok(()) }
    }

    pub fn flush(&mut self, writer: &mut Writer) -> Result<()> {
        self.bytes = 0;
        self.tables.drain().try_for_each(|(_, mut pending)| pending.write(writer))
    }
}

fn write_singly(
    mapping: &RelationMapping,
    operation: Operation,
    rows: &Rows,
    writer: &mut Writer,
) -> Result<()> {
    if operation == Operation::Insert {
        return writer.insert(mapping, rows);
    }
    write_each(mapping, operation, rows.iter(), writer)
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
    fn new(mapping: &Arc<RelationMapping>) -> Self {
        Self {
            mapping: mapping.clone(),
            rows: Rows::default(),
            operations: Vec::new(),
            latest: FxHashMap::default(),
            key_bytes: 0,
        }
    }

    /// Measured here and not on the input, since folding an update copies the values that it left
    /// unchanged.
    fn bytes(&self) -> usize {
        self.rows.copy_tuples().len() + self.rows.len() * ROW_OVERHEAD_BYTES + self.key_bytes
    }

    fn push(&mut self, operation: Operation, row: Row) {
        self.rows.push_row(row);
        self.operations.push(Some(operation));
    }

    fn collapse(
        &mut self,
        operation: Operation,
        row: Row,
        cells: &[Cell],
        key: &mut Vec<u8>,
        writer: &mut Writer,
    ) -> Result<()> {
        use Operation::{Delete, Insert, Update};
        let (new, old_key) = cells.split_at(self.mapping.width());
        let moves = |(&at, old): (&usize, &Cell)| new[at] != Cell::Unchanged && new[at] != *old;
        if self.mapping.keys.iter().zip(old_key).any(moves) {
            self.write(writer)?;
            return writer.change(&self.mapping, operation, cells);
        }
        key.clear();
        for cell in old_key {
            let value: &[u8] = if let Cell::Value(value) = cell { value } else { &[] };
            key.extend((value.len() as u32).to_le_bytes());
            key.extend_from_slice(value);
        }
        let earlier = self.latest.get(key).and_then(|&at| Some((at, self.operations[at]?)));
        match (earlier, operation) {
            (None, _) | (Some((_, Delete)), Insert) => self.push(operation, row),
            (Some((at, Update)), Delete) => {
                self.operations[at] = None;
                self.push(Delete, row);
            }
            (Some((at, first @ (Insert | Update))), Update) => {
                self.replace(at, first, cells);
            }
            // An insert that is deleted again still runs, so that a conflict in it is not hidden.
            _ => {
                self.write(writer)?;
                self.push(operation, row);
            }
        }
        let last = self.operations.len() - 1;
        match self.latest.get_mut(key) {
            Some(at) => *at = last,
            None => {
                self.key_bytes += key.len() + KEY_OVERHEAD_BYTES;
                self.latest.insert(key.clone(), last);
            }
        }
        Ok(())
    }

    /// Folds an update into the row at `at`. An unchanged cell keeps the earlier value.
    fn replace(&mut self, at: usize, first: Operation, cells: &[Cell]) {
        let cells = if first == Operation::Insert { &cells[..self.mapping.width()] } else { cells };
        let mut earlier = Rows::default();
        if cells.contains(&Cell::Unchanged) {
            self.rows.get(at).into_iter().for_each(|row| earlier.push_row(row));
        }
        let mut before = earlier.iter().flat_map(Row::cells);
        self.rows.push_cells(cells.iter().map(|&cell| match (cell, before.next()) {
            (Cell::Unchanged, Some(before)) => before,
            _ => cell,
        }));
        self.operations[at] = None;
        self.operations.push(Some(first));
    }

    fn write(&mut self, writer: &mut Writer) -> Result<()> {
        let Self { mapping, rows, operations, .. } =
            std::mem::replace(self, Self::new(&self.mapping));
        let of = |wanted: Operation| {
            rows.iter()
                .zip(&operations)
                .filter(move |(_, op)| **op == Some(wanted))
                .map(|(row, _)| row)
        };
        let mut sets: FxHashMap<Vec<usize>, Vec<Row>> = FxHashMap::default();
        for row in of(Operation::Update) {
            let unchanged = row
                .cells()
                .take(mapping.width())
                .enumerate()
                .filter(|(_, c)| *c == Cell::Unchanged);
            sets.entry(unchanged.map(|(at, _)| at).collect()).or_default().push(row);
        }
        let deletes = (Operation::Delete, of(Operation::Delete).collect::<Vec<_>>());
        for (operation, set) in
            [deletes].into_iter().chain(sets.into_values().map(|set| (Operation::Update, set)))
        {
            if set.len() >= MIN_IN_SET && mapping.takes_sets() {
                writer.change_set(&mapping, operation, &set)?;
            } else {
                write_each(&mapping, operation, set.into_iter(), writer)?;
            }
        }
        let mut inserts = Rows::default();
        of(Operation::Insert).for_each(|row| inserts.push_row(row));
        if inserts.is_empty() { Ok(()) } else { writer.insert(&mapping, &inserts) }
    }
}
