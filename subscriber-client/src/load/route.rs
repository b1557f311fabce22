//! How the cells of a source table's rows map onto a target table.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pgmi_wire::{Cell, Column, Identity, Operation, Relation, Row};

use super::Misfit;
use super::table::{TargetColumn, TargetTable};
use crate::types::share_binary_form;

pub struct Route {
    /// Unique in the process.
    pub id: u64,
    pub relation: Arc<Relation>,
    pub table: Arc<TargetTable>,
    /// For each of the relation's columns, its index among the target's.
    targets: Vec<usize>,
    /// The indexes of the relation's key columns.
    pub keys: Vec<usize>,
    /// Whether changes to different keys are independent, so that they may be collapsed and
    /// reordered: the identity is the table's one unique index, and is immediate.
    pub has_independent_keys: bool,
}

impl Route {
    pub fn new(relation: Arc<Relation>, table: Arc<TargetTable>) -> Result<Self, Misfit> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let find = |column: &Column| {
            let found = table.columns.iter().position(|target| target.name == column.name);
            found.ok_or_else(|| Misfit::MissingColumn(column.clone()))
        };
        let targets: Vec<usize> = relation.columns.iter().map(find).collect::<Result<_, _>>()?;
        let mut pairs = relation.columns.iter().zip(targets.iter().map(|&at| &table.columns[at]));
        if !relation.text
            && !pairs.all(|(a, b)| share_binary_form(&a.type_shape, &b.type_info.shape))
        {
            return Err(Misfit::NeedsText);
        }
        let keys: Vec<usize> = (0..targets.len()).filter(|&at| relation.columns[at].key).collect();
        let is_identity = |columns: &Vec<String>| {
            columns.len() == keys.len()
                && relation.key_columns().all(|key| columns.contains(&key.name))
        };
        let has_independent_keys = relation.identity == Identity::Key
            && !relation.text
            && !table.has_partition_keys
            && matches!(table.unique_indexes.as_slice(), [index]
                if index.is_immediate && !index.is_exclusion && index.columns.as_ref().is_some_and(is_identity));
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Ok(Self { id, relation, table, targets, keys, has_independent_keys })
    }

    pub fn width(&self) -> usize {
        self.targets.len()
    }

    /// The target's column for the relation's column at `index`.
    pub(super) fn column(&self, index: usize) -> &TargetColumn {
        &self.table.columns[self.targets[index]]
    }

    /// The target's column for one of the cells that `spread` lays out.
    pub(super) fn column_of_cell(&self, cell: usize) -> &TargetColumn {
        self.column(cell.checked_sub(self.width()).map_or(cell, |key| self.keys[key]))
    }

    /// The relation's columns that the target does not compute itself.
    pub(super) fn assigned(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.width()).filter(|&index| !self.column(index).is_generated)
    }

    /// Whether updates and deletes can go as arrays.
    pub fn takes_sets(&self) -> bool {
        let fits = |index: usize| {
            let column = self.column(index);
            column.type_info.array_oid != 0
                && (!column.is_always_identity || self.keys.contains(&index))
        };
        self.has_independent_keys && (0..self.width()).all(fits)
    }

    /// Lays any row out as an update's: the new cells, then the key by which to find the row.
    pub fn spread<'a>(&self, operation: Operation, row: Row<'a>, cells: &mut Vec<Cell<'a>>) {
        let width = self.width();
        cells.clear();
        if operation == Operation::Delete {
            cells.resize(width, Cell::Unchanged);
        }
        cells.extend(row.cells());
        cells.resize(width + self.keys.len(), Cell::Unchanged);
        for (place, &key) in self.keys.iter().enumerate() {
            if cells[width + place] == Cell::Unchanged {
                cells[width + place] = cells[key];
            }
        }
    }
}
