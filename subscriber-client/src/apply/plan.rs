//! Planning the writes for one table's changes. This does no I/O.
//!
//! Changes to one key are collapsed into at most a delete and an insert, or one update. They are
//! then written as deletes, updates and inserts, in that order, which is safe because changes to
//! different keys are independent.

use pgmi_wire::{Cell, Operation, Row, Rows};
use rustc_hash::FxHashMap;

/// Smaller sets do not repay their planning.
const MIN_ROWS_IN_SET: usize = 16;
/// What a waiting row and a key's entry cost beside their bytes.
const ROW_OVERHEAD_BYTES: usize = 16;
const KEY_OVERHEAD_BYTES: usize = 64;

/// One change, with its cells laid out as an update's: the new ones, then the old key.
#[derive(Clone, Copy)]
pub struct KeyedChange<'a> {
    pub operation: Operation,
    pub row: Row<'a>,
    pub cells: &'a [Cell<'a>],
    /// The places of the key's columns among the new cells.
    pub keys: &'a [usize],
}

#[derive(Debug, PartialEq)]
pub enum Collapsed {
    Yes,
    /// It was not taken. Write what waits, and offer it again.
    WriteFirst,
    /// It was not taken, because it involves two keys. Write what waits, and then it alone.
    ChangesKey,
}

pub enum Write<'a> {
    /// One statement for all these rows, which have the same unchanged cells.
    Set(Operation, Vec<Row<'a>>),
    /// One statement for each row.
    Each(Operation, Vec<Row<'a>>),
    Insert(Rows),
}

#[derive(Default)]
pub struct PendingChanges {
    rows: Rows,
    /// `None` for a row that a later change has replaced.
    operations: Vec<Option<Operation>>,
    /// The last row for each key.
    latest: FxHashMap<Vec<u8>, usize>,
    key_bytes: usize,
    /// Room for one row's key, kept from row to row.
    key: Vec<u8>,
}

impl PendingChanges {
    /// Measured here and not on the input, since collapsing an update copies the values that it left
    /// unchanged.
    pub fn bytes(&self) -> usize {
        self.rows.copy_tuples().len() + self.rows.len() * ROW_OVERHEAD_BYTES + self.key_bytes
    }

    pub fn key_count(&self) -> usize {
        self.latest.len()
    }

    /// Adds a change that no later one will be collapsed into.
    pub fn push(&mut self, operation: Operation, row: Row) {
        self.rows.push_row(row);
        self.operations.push(Some(operation));
    }

    pub fn collapse(
        &mut self,
        KeyedChange { operation, row, cells, keys }: KeyedChange,
    ) -> Collapsed {
        use Operation::{Delete, Insert, Update};
        let (new, old_key) = cells.split_at(cells.len() - keys.len());
        if keys.iter().zip(old_key).any(|(&at, old)| new[at] != Cell::Unchanged && new[at] != *old)
        {
            return Collapsed::ChangesKey;
        }
        self.key.clear();
        for cell in old_key {
            let value: &[u8] = if let Cell::Value(value) = cell { value } else { &[] };
            self.key.extend((value.len() as u32).to_le_bytes());
            self.key.extend_from_slice(value);
        }
        let earlier = self.latest.get(&self.key).and_then(|&at| Some((at, self.operations[at]?)));
        match (earlier, operation) {
            (None, _) | (Some((_, Delete)), Insert) => self.push(operation, row),
            (Some((at, Update)), Delete) => {
                self.operations[at] = None;
                self.push(Delete, row);
            }
            (Some((at, Insert)), Update) => self.replace(at, Insert, new),
            (Some((at, Update)), Update) => self.replace(at, Update, cells),
            // An insert that is deleted again still runs, so that a conflict in it is not hidden.
            _ => return Collapsed::WriteFirst,
        }
        let last = self.operations.len() - 1;
        if let Some(at) = self.latest.get_mut(&self.key) {
            *at = last;
        } else {
            self.key_bytes += self.key.len() + KEY_OVERHEAD_BYTES;
            self.latest.insert(self.key.clone(), last);
        }
        Collapsed::Yes
    }

    /// Replaces the row at `at`. An unchanged cell keeps the earlier value.
    fn replace(&mut self, at: usize, operation: Operation, cells: &[Cell]) {
        let mut earlier = Rows::default();
        if cells.contains(&Cell::Unchanged)
            && let Some(row) = self.rows.get(at)
        {
            earlier.push_row(row);
        }
        let mut before = earlier.iter().flat_map(Row::cells);
        self.rows.push_cells(cells.iter().map(|&cell| match (cell, before.next()) {
            (Cell::Unchanged, Some(before)) => before,
            _ => cell,
        }));
        self.operations[at] = None;
        self.operations.push(Some(operation));
    }

    /// `width` is the number of a row's new cells, and `takes_sets` whether the table allows sets.
    pub fn plan(&self, width: usize, takes_sets: impl Fn() -> bool) -> Vec<Write<'_>> {
        let rows_of = |wanted: Operation| {
            let rows = self.rows.iter().zip(&self.operations);
            rows.filter(move |(_, operation)| **operation == Some(wanted)).map(|(row, _)| row)
        };
        let mut updates: FxHashMap<Vec<usize>, Vec<Row>> = FxHashMap::default();
        for row in rows_of(Operation::Update) {
            let unchanged =
                row.cells().take(width).enumerate().filter(|(_, cell)| *cell == Cell::Unchanged);
            updates.entry(unchanged.map(|(at, _)| at).collect()).or_default().push(row);
        }
        let deletes = (Operation::Delete, rows_of(Operation::Delete).collect::<Vec<_>>());
        let mut writes = Vec::new();
        for (operation, rows) in
            [deletes].into_iter().chain(updates.into_values().map(|rows| (Operation::Update, rows)))
        {
            if rows.len() >= MIN_ROWS_IN_SET && takes_sets() {
                writes.push(Write::Set(operation, rows));
            } else if !rows.is_empty() {
                writes.push(Write::Each(operation, rows));
            }
        }
        let mut inserts = Rows::default();
        rows_of(Operation::Insert).for_each(|row| inserts.push_row(row));
        if !inserts.is_empty() {
            writes.push(Write::Insert(inserts));
        }
        writes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cell(text: &str) -> Cell<'_> {
        if text == "_" { Cell::Unchanged } else { Cell::Value(text.as_bytes()) }
    }

    /// A change is its operation's letter, the new key, the new value and the old key. `_` is unchanged.
    fn add(pending: &mut PendingChanges, change: &str) -> Collapsed {
        let words: Vec<&str> = change.split(' ').collect();
        let cells: Vec<Cell> = words[1..].iter().map(|word| cell(word)).collect();
        let (operation, stored) = match words[0] {
            "I" => (Operation::Insert, &cells[..2]),
            "U" => (Operation::Update, &cells[..]),
            _ => (Operation::Delete, &cells[2..]),
        };
        let mut rows = Rows::default();
        rows.push_cells(stored.iter().copied());
        pending.collapse(KeyedChange {
            operation,
            row: rows.get(0).unwrap(),
            cells: &cells,
            keys: &[0],
        })
    }

    fn describe(write: &Write) -> String {
        let row = |row: Row| {
            let text = |cell| {
                if let Cell::Value(value) = cell { str::from_utf8(value).unwrap() } else { "_" }
            };
            row.cells().map(text).collect::<Vec<_>>().join(" ")
        };
        match write {
            Write::Set(operation, rows) => format!("{operation:?} set of {}", rows.len()),
            Write::Each(operation, rows) => format!(
                "{operation:?} {}",
                rows.iter().map(|r| row(*r)).collect::<Vec<_>>().join(", ")
            ),
            Write::Insert(rows) => {
                format!("Insert {}", rows.iter().map(row).collect::<Vec<_>>().join(", "))
            }
        }
    }

    #[test]
    fn changes_to_one_key_collapse_only_where_the_result_is_the_same() {
        use Collapsed::*;
        let cases: [(&[&str], Collapsed, &[&str]); 11] = [
            (&["I 1 a 1", "U 1 b 1"], Yes, &["Insert 1 b"]),
            (&["I 1 a 1", "U 1 _ 1"], Yes, &["Insert 1 a"]),
            (&["U 1 a 1", "U 1 _ 1"], Yes, &["Update 1 a 1"]),
            (&["U 1 _ 1", "U 1 _ 1"], Yes, &["Update 1 _ 1"]),
            (&["U 1 a 1", "D _ _ 1"], Yes, &["Delete 1"]),
            (&["D _ _ 1", "I 1 a 1", "U 1 b 1"], Yes, &["Delete 1", "Insert 1 b"]),
            (&["I 3 c 3", "U 2 b 2", "D _ _ 1"], Yes, &["Delete 1", "Update 2 b 2", "Insert 3 c"]),
            (&["I 1 a 1", "D _ _ 1"], WriteFirst, &["Insert 1 a"]),
            (&["I 1 a 1", "I 1 b 1"], WriteFirst, &["Insert 1 a"]),
            (&["D _ _ 1", "U 1 a 1"], WriteFirst, &["Delete 1"]),
            (&["I 1 a 1", "U 2 a 1"], ChangesKey, &["Insert 1 a"]),
        ];
        for (changes, last, writes) in cases {
            let mut pending = PendingChanges::default();
            let results: Vec<Collapsed> =
                changes.iter().map(|change| add(&mut pending, change)).collect();
            assert_eq!(results.last(), Some(&last), "{changes:?}");
            assert_eq!(
                pending.plan(2, || true).iter().map(describe).collect::<Vec<_>>(),
                writes,
                "{changes:?}"
            );
        }
    }

    #[test]
    fn a_set_needs_enough_rows_with_the_same_unchanged_cells_and_a_table_that_takes_sets() {
        for (with_value, unchanged, takes_sets, sets) in
            [(16, 0, true, 1), (15, 15, true, 0), (16, 16, true, 2), (16, 0, false, 0)]
        {
            let mut pending = PendingChanges::default();
            for key in 0..with_value + unchanged {
                add(
                    &mut pending,
                    &format!("U {key} {} {key}", if key < with_value { "a" } else { "_" }),
                );
            }
            let writes = pending.plan(2, || takes_sets);
            assert_eq!(writes.iter().filter(|write| matches!(write, Write::Set(..))).count(), sets);
        }
    }

    #[test]
    fn the_copies_of_an_unchanged_value_are_counted() {
        let mut pending = PendingChanges::default();
        add(&mut pending, &format!("I 1 {} 1", "x".repeat(1000)));
        (0..9).for_each(|_| assert_eq!(add(&mut pending, "U 1 _ 1"), Collapsed::Yes));
        assert!(pending.bytes() >= 10_000);
    }
}
