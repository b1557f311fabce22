//! How the cells of a source table's rows map onto a target table, and what to do when they do not.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pgmi_wire::{Cell, Column, Identity, Operation, Relation, Row};

use super::table::{TargetColumn, TargetTable};
use crate::error::{Error, sqlstate};
use crate::sql::{self, TableName, literal, pretty};
use crate::types::share_binary_form;

pub enum Misfit {
    /// The types differ, so the values must come as text.
    NeedsText,
    MissingColumn(Column),
}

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

    /// The statement that would cure this error, if a difference between the tables explains it.
    pub fn fix_for(&self, error: &Error, cells: &[Cell]) -> Option<String> {
        let (name, message) = (&self.table.name, error.to_string());
        let pairs =
            || self.relation.columns.iter().enumerate().map(|(at, c)| (at, c, self.column(at)));
        if error.sqlstate() == sqlstate::NOT_NULL_VIOLATION {
            let is_sent =
                |column: &TargetColumn| pairs().any(|(_, source, _)| source.name == column.name);
            let is_null = |(at, _, _): &(usize, _, _)| cells.get(*at) == Some(&Cell::Null);
            let column = (self.table.columns.iter().find(|c| c.needs_value && !is_sent(c)))
                .or_else(|| {
                    pairs().filter(is_null).map(|(_, _, c)| c).find(|c| message.contains(&c.name))
                })?;
            let drop =
                if is_sent(column) { "" } else { " or drop the column, or give it a default" };
            let column = pretty(&column.name);
            return Some(format!(
                "on the target, run: ALTER TABLE {name} ALTER COLUMN {column} DROP NOT NULL;{drop}"
            ));
        }
        if !error.sqlstate().starts_with("22") {
            return None;
        }
        let labels = pairs().filter(|(_, _, target)| target.type_info.shape == "enum");
        let mut fixes: Vec<String> = labels
            .filter_map(|(at, _, target)| {
                let Cell::Value(label) = cells.get(at)? else { return None };
                let label = String::from_utf8_lossy(label);
                let kind = target.type_info.base.as_ref().unwrap_or(&target.type_name);
                (message.contains(&format!("\"{label}\""))).then(|| {
                    let (label, column) = (literal(label), pretty(&target.name));
                    format!(
                        "ALTER TYPE {kind} ADD VALUE IF NOT EXISTS {label}; (for column {column})"
                    )
                })
            })
            .collect();
        if fixes.is_empty() {
            let differing =
                pairs().filter(|(_, source, target)| source.type_name != target.type_name);
            fixes.extend(differing.map(|(_, Column { name: column, type_name, .. }, _)| {
                let column = pretty(column);
                format!("ALTER TABLE {name} ALTER COLUMN {column} TYPE {type_name} USING {column}::{type_name};")
            }));
        }
        (!fixes.is_empty()).then(|| format!("on the target, run: {}", sql::join(fixes, " ")))
    }
}

impl Misfit {
    pub fn missing_table(relation: &Relation) -> Error {
        let name = TableName::of(relation);
        let columns =
            relation.columns.iter().map(|c| format!("{} {}", pretty(&c.name), c.type_name));
        let key = sql::list(relation.key_columns().map(|column| pretty(&column.name)));
        let key = (relation.identity != Identity::Full && !key.is_empty())
            .then(|| format!("PRIMARY KEY ({key})"));
        Error::stop(
            format!("the target has no table {name}"),
            format!(
                "on the target, run: CREATE TABLE {name} ({}); or add --copy-schema",
                sql::list(columns.chain(key))
            ),
        )
    }

    /// `existing` is how the rows that the source already had got their values: `DEFAULT ...`.
    pub fn missing_column(
        relation: &Relation,
        table: &TargetTable,
        column: &Column,
        existing: &str,
    ) -> Error {
        let (name, added) = (&table.name, pretty(&column.name));
        let is_sent =
            |target: &&TargetColumn| relation.columns.iter().any(|c| c.name == target.name);
        let renamed = (table.columns.iter().filter(|target| !is_sent(target)))
            .find(|target| target.type_name == column.type_name && !target.is_generated)
            .map(|old| {
                let old = pretty(&old.name);
                format!("\n       or, if it was renamed: ALTER TABLE {name} RENAME COLUMN {old} TO {added};")
            });
        Error::stop(
            format!("the target's table {name} has no column {added}"),
            format!(
                "on the target, run: ALTER TABLE {name} ADD COLUMN {added} {}{existing};{}",
                column.type_name,
                renamed.unwrap_or_default()
            ),
        )
    }
}
