//! One table's changes, with a number for each distinct key and each distinct entry of a unique index.

use pgmi_wire::{Cell, Operation, Row};
use rustc_hash::FxHashMap;

use crate::sql::{FindBy, SetRules, spread};

pub type ChangeId = usize;
pub type KeyId = usize;
/// Of the cells that decide an entry of another unique index.
pub type ValueId = usize;

#[derive(Clone, Copy, PartialEq)]
enum RowSide {
    Old,
    New,
}

#[derive(Clone, Copy)]
pub struct Change {
    pub operation: Operation,
    pub old_key: Option<KeyId>,
    pub new_key: Option<KeyId>,
}

pub struct Changes<'a> {
    pub rules: &'a SetRules,
    pub list: Vec<Change>,
    /// For each change, the new cells and then the old key.
    cells: Vec<Cell<'a>>,
    stride: usize,
    /// For each change, one for each other unique index.
    values: Vec<Option<ValueId>>,
    /// Where each key first occurs.
    keys: Vec<(ChangeId, RowSide)>,
    /// For each value, its number in `rules.uniques` and the change in which it first occurs.
    pub first_uses: Vec<(usize, ChangeId)>,
}

/// Numbers distinct lists of cells, from 0.
#[derive(Default)]
struct Numbering {
    numbers: FxHashMap<Box<[u8]>, usize>,
    bytes: Vec<u8>,
}

impl Numbering {
    /// Lists of different kinds are never equal. `None` if a cell is unchanged, and so not known.
    fn number<'a>(&mut self, kind: usize, cells: impl Iterator<Item = Cell<'a>>) -> Option<usize> {
        self.bytes.clear();
        self.bytes.extend((kind as u32).to_le_bytes());
        for cell in cells {
            match cell {
                Cell::Unchanged => return None,
                Cell::Null => self.bytes.extend(u32::MAX.to_le_bytes()),
                Cell::Value(value) => {
                    self.bytes.extend((value.len() as u32).to_le_bytes());
                    self.bytes.extend_from_slice(value);
                }
            }
        }
        let next = self.numbers.len();
        let known = self.numbers.get(self.bytes.as_slice()).copied();
        Some(
            known.unwrap_or_else(|| {
                *self.numbers.entry(self.bytes.as_slice().into()).or_insert(next)
            }),
        )
    }
}

impl<'a> Changes<'a> {
    /// `None` if the source did not log a value that an index needs.
    pub fn new(
        rules: &'a SetRules,
        rows: impl Iterator<Item = (Operation, Row<'a>)>,
    ) -> Option<Self> {
        let mut changes = Self {
            rules,
            list: Vec::new(),
            cells: Vec::new(),
            stride: rules.width + rules.keys.len(),
            values: Vec::new(),
            keys: Vec::new(),
            first_uses: Vec::new(),
        };
        let mut keys = Numbering::default();
        let mut values = Numbering::default();
        let mut cells = Vec::new();
        for (id, (operation, row)) in rows.enumerate() {
            spread(rules.width, &rules.keys, operation, row, &mut cells);
            changes.cells.extend_from_slice(&cells);
            let mut change = Change { operation, old_key: None, new_key: None };
            if operation != Operation::Insert {
                change.old_key = Some(changes.number_key(id, RowSide::Old, &mut keys)?);
            }
            if operation != Operation::Delete && rules.find_by != FindBy::Nothing {
                let is_same = |&key_number: &usize| {
                    changes.key_cell(id, RowSide::New, key_number)
                        == changes.key_cell(id, RowSide::Old, key_number)
                };
                change.new_key =
                    match change.old_key.filter(|_| rules.identifying.iter().all(is_same)) {
                        Some(same) => Some(same),
                        None => Some(changes.number_key(id, RowSide::New, &mut keys)?),
                    };
            }
            for (at, unique) in rules.uniques.iter().enumerate() {
                let entry = unique.cells.iter().map(|&cell| cells[cell]);
                if operation == Operation::Delete
                    || (unique.is_plain && entry.clone().any(|cell| cell == Cell::Null))
                {
                    changes.values.push(None);
                    continue;
                }
                let value = values.number(at, entry)?;
                if value == changes.first_uses.len() {
                    changes.first_uses.push((at, id));
                }
                changes.values.push(Some(value));
            }
            changes.list.push(change);
        }
        Some(changes)
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// As `RelationMapping::spread` lays them out.
    pub fn cells(&self, change: ChangeId) -> &[Cell<'a>] {
        &self.cells[change * self.stride..][..self.stride]
    }

    pub fn new_cells(&self, change: ChangeId) -> &[Cell<'a>] {
        &self.cells(change)[..self.rules.width]
    }

    /// The key, as the cells that follow a row's new ones.
    pub fn key_cells(&self, key: KeyId) -> impl Iterator<Item = Cell<'a>> {
        let (change, side) = self.keys[key];
        (0..self.rules.keys.len()).map(move |key_number| self.key_cell(change, side, key_number))
    }

    /// The entries that the change's new row has.
    pub fn values(&self, change: ChangeId) -> impl Iterator<Item = ValueId> + Clone {
        let count = self.rules.uniques.len();
        self.values[change * count..][..count].iter().flatten().copied()
    }

    /// Gives the change's unchanged cells the values that an earlier change wrote.
    pub(super) fn inherit(&mut self, change: ChangeId, earlier: ChangeId) {
        for cell in 0..self.rules.width {
            if self.cells[change * self.stride + cell] == Cell::Unchanged {
                self.cells[change * self.stride + cell] = self.cells[earlier * self.stride + cell];
            }
        }
    }

    fn key_cell(&self, change: ChangeId, side: RowSide, key_number: usize) -> Cell<'a> {
        let cells = self.cells(change);
        match cells[self.rules.keys[key_number]] {
            new if side == RowSide::New && new != Cell::Unchanged => new,
            _ => cells[self.rules.width + key_number],
        }
    }

    fn number_key(
        &mut self,
        change: ChangeId,
        side: RowSide,
        numbering: &mut Numbering,
    ) -> Option<KeyId> {
        let cells = || {
            self.rules.identifying.iter().map(|&key_number| self.key_cell(change, side, key_number))
        };
        // No lookup by key finds a NULL, and no unique index refuses a second one.
        if self.rules.find_by != FindBy::WholeRow && cells().any(|cell| cell == Cell::Null) {
            return None;
        }
        let key = numbering.number(0, cells())?;
        if key == self.keys.len() {
            self.keys.push((change, side));
        }
        Some(key)
    }
}
