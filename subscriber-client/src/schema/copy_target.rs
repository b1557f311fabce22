//! Whether a target table can take a copy.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql;
use pgmi_core::model::types::Types;
use pgmi_core::sql::{RelationMapping, SchemaMismatch, TargetTable};
use pgmi_wire::Relation;

use super::mismatch;
use crate::pg::{Connection, Server};
use crate::source::SourceTable;
use crate::target::find_empty;

/// The mapping for a table's present columns, in text form if the types call for it. `None` if the
/// target lacks one of them.
pub fn find_mapping(
    table: &SourceTable,
    types: &Types,
    target: &Arc<TargetTable>,
) -> Option<RelationMapping> {
    let mut relation: Relation = table.relation(types);
    loop {
        match RelationMapping::new(Arc::new(relation.clone()), target.clone()) {
            Ok(mapping) => return Some(mapping),
            Err(SchemaMismatch::NeedsText) => relation.text = true,
            Err(SchemaMismatch::MissingColumn) => return None,
        }
    }
}

/// As `find_mapping`, but it fails with the statements that add the missing columns.
pub fn mapping_for_copy(
    table: &SourceTable,
    types: &Types,
    target: &Arc<TargetTable>,
    source: &Server,
) -> Result<RelationMapping> {
    target.dialect.check_supported(&target.name)?;
    find_mapping(table, types, target)
        .ok_or_else(|| mismatch::missing_columns(&table.relation(types), target, source))
}

/// Fails, with their names, if any of these tables holds rows. Those that CREATE EXTENSION put there do
/// not count, since the source has its own; the tables that hold only such rows are returned.
pub fn check_empty(
    target: &mut Connection,
    tables: &[Arc<TargetTable>],
) -> Result<Vec<Arc<TargetTable>>> {
    let empty = find_empty(target, tables)?;
    let mut of_extensions = Vec::new();
    let mut filled = Vec::new();
    for table in tables.iter().filter(|table| !empty.contains(&table.oid)) {
        match has_only_rows_of_extension(target, table)? {
            true => of_extensions.push(table.clone()),
            false => filled.push(&table.name),
        }
    }
    if filled.is_empty() {
        return Ok(of_extensions);
    }
    let names = sql::list(filled);
    Err(Error::stop(
        format!("the target already holds rows that pgmi did not put there, in {names}"),
        "a copy needs empty tables, so move those rows elsewhere\n  or keep them, and have pgmi run only stream, with --no-copy",
    ))
}

/// A user's row is one that pg_dump would dump, unless the transaction that made the table wrote it.
fn has_only_rows_of_extension(target: &mut Connection, table: &TargetTable) -> Result<bool> {
    let dumped: Vec<String> = target.column(bind!(
        "SELECT coalesce(extcondition[array_position(extconfig, objid)], 'WHERE false') \
         FROM pg_depend JOIN pg_extension e ON e.oid = refobjid \
         WHERE classid = 'pg_class'::regclass AND objid = $1 AND deptype = 'e'",
        table.oid
    ))?;
    let Some(condition) = dumped.first() else { return Ok(false) };
    target.holds(&format!(
        "NOT EXISTS (SELECT FROM (SELECT xmin FROM {} {condition}\n) AS dumped \
         WHERE xmin <> (SELECT xmin FROM pg_type WHERE typrelid = {}))",
        table.own_rows(),
        table.oid
    ))
}
