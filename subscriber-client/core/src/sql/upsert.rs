//! The statement that writes updates as INSERT ... ON CONFLICT DO UPDATE.

use super::access::Access;
use super::builder::Builder;
use super::mapping::RelationMapping;
use super::row_set::{RowsFrom, SetStatement};
use super::set_statements;
use crate::model::sql;

/// Whether ON CONFLICT finds the row that an UPDATE would, and does nothing more to it.
pub fn is_like_update(mapping: &RelationMapping) -> bool {
    let table = &mapping.table;
    let (Some(rules), Some(key)) = (&mapping.rules, mapping.lookup_index()) else { return false };
    // Every unique index on these columns would be an arbiter.
    let arbiters = table.unique_indexes.iter().filter(|index| index.columns == key.columns);
    table.dialect.keeps_plans()
        && mapping.takes_arrays()
        && arbiters.count() == 1
        && key.columns.len() == rules.identifying.len()
        && rules.has_exact_keys(mapping)
        && rules.key_cells().all(|cell| !table.is_computed(&mapping.column(cell).name))
        // The row to insert would run the default of a column that is not sent.
        && rules.sends_whole_rows
        && other_cells(mapping).next().is_some()
        && other_cells(mapping).all(|cell| !table.is_fixed(mapping.column(cell)))
}

pub fn upsert_statement(mapping: &RelationMapping) -> SetStatement {
    let mut builder = Builder::for_set(mapping, &[]);
    let insert = set_statements::insert_arrays(&mut builder);
    let keys: Vec<String> = key_cells(mapping).map(|cell| builder.name(cell)).collect();
    let assign = |cell: usize| format!("{0} = excluded.{0}", builder.name(cell));
    let sql = format!(
        "{insert} ON CONFLICT ({}) DO UPDATE SET {} RETURNING {}",
        sql::list(&keys),
        sql::list(other_cells(mapping).map(assign)),
        sql::join(keys.iter().map(|key| format!("old.{key} IS NOT NULL")), " AND ")
    );
    builder.finish_set(sql, RowsFrom::Arrays, Some(Access::Update))
}

fn key_cells(mapping: &RelationMapping) -> impl Iterator<Item = usize> {
    mapping.rules.iter().flat_map(|rules| rules.key_cells())
}

/// The assigned cells that are not of the key.
fn other_cells(mapping: &RelationMapping) -> impl Iterator<Item = usize> {
    mapping.assigned().filter(|&cell| key_cells(mapping).all(|key| key != cell))
}
