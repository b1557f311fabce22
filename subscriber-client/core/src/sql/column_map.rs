//! Which of a target table's columns each column of a relation goes to, and by which index its rows are found.

use std::sync::Arc;

use pgmi_wire::{Column, Identity, Relation};

use super::table::{Index, TargetColumn, TargetTable};

pub struct ColumnMap {
    pub relation: Arc<Relation>,
    pub table: Arc<TargetTable>,
    /// For each of the relation's columns, its index among the target's.
    targets: Vec<usize>,
    /// The indexes of the relation's key columns.
    pub keys: Vec<usize>,
    /// The index, among the table's unique indexes, of the one by which rows are found.
    lookup_index: Option<usize>,
}

impl ColumnMap {
    /// Returns `None` if the table lacks one of the relation's columns.
    pub fn new(relation: Arc<Relation>, table: Arc<TargetTable>) -> Option<Self> {
        let find =
            |column: &Column| table.columns.iter().position(|target| target.name == column.name);
        let targets: Vec<usize> = relation.columns.iter().map(find).collect::<Option<_>>()?;
        let keys: Vec<usize> = (0..targets.len()).filter(|&at| relation.columns[at].key).collect();
        let lookup_index = table.unique_indexes.iter().position(|index| {
            let is_sent = |name: &str| relation.key_columns().any(|key| key.name == name);
            // As in native replication, a whole row is found by the identity or the primary key.
            index.is_immediate
                && (index.is_identity || relation.identity == Identity::Key)
                && index
                    .keys
                    .as_ref()
                    .is_some_and(|keys| keys.iter().all(|key| is_sent(&key.column)))
        });
        Some(Self { relation, table, targets, keys, lookup_index })
    }

    pub fn lookup_index(&self) -> Option<&Index> {
        self.table.unique_indexes.get(self.lookup_index?)
    }

    pub fn width(&self) -> usize {
        self.targets.len()
    }

    /// The target's column for the relation's column at `index`.
    pub fn column(&self, index: usize) -> &TargetColumn {
        &self.table.columns[self.targets[index]]
    }

    /// The target's column for one of the cells that `spread` lays out.
    pub fn column_of_cell(&self, cell: usize) -> &TargetColumn {
        self.column(cell.checked_sub(self.width()).map_or(cell, |key| self.keys[key]))
    }

    /// The relation's columns that the target does not compute itself.
    pub fn assigned(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.width()).filter(|&index| !self.column(index).is_generated)
    }

    /// The cell of the target's column with this name, if the source sends it.
    pub fn cell_of(&self, column: &str) -> Option<usize> {
        (0..self.width()).find(|&at| self.column(at).name == column)
    }

    /// The number of cells that `spread` lays out, after which a set's row has its note.
    pub fn note_cell(&self) -> usize {
        self.width() + self.keys.len()
    }

    /// Whether the target's column may store another value than the one that was sent.
    pub fn may_round(&self, index: usize) -> bool {
        const LOSSLESS: [&str; 6] =
            ["smallint", "integer", "bigint", "numeric", "text", "character varying"];
        let name = self.column(index).type_name.as_str();
        self.relation.columns[index].type_name != name && !LOSSLESS.contains(&name)
    }
}

/// A cast on the way to a type that holds all of the source's value, and that type.
pub fn wider_type(mapping: &ColumnMap, index: usize) -> Option<(&'static str, &'static str)> {
    let source = &mapping.relation.columns[index];
    let target = &mapping.column(index).type_info;
    let [target] = target.parts.as_slice() else { return None };
    if !mapping.relation.text || source.type_shape == *target {
        return None;
    }
    Some(match target.as_str() {
        "float4" | "float8" => ("::text", "numeric"),
        "money" => ("", "numeric"),
        "date" => ("", "timestamp"),
        "name" | "char" => ("", "text"),
        "time" | "timetz" if source.type_shape.starts_with("timest") => ("", "text"),
        "time" if source.type_shape == "timetz" => ("", "text"),
        _ => return None,
    })
}

pub fn is_rounded_by_input(mapping: &ColumnMap, index: usize) -> bool {
    wider_type(mapping, index).is_some()
}
