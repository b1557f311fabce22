//! Whether a target table can take a copy.

use std::sync::Arc;

use pgmi_wire::Relation;

use crate::model::error::{Error, Result};
use crate::model::sql;
use crate::pg::Connection;
use crate::pg::types::Types;
use crate::schema::mismatch;
use crate::source::SourceTable;
use crate::target::{RelationMapping, SchemaMismatch, TargetTable, find_empty};

/// The mapping for a table's present columns, in text form if the types call for it.
pub fn mapping_for_copy(
    table: &SourceTable,
    types: &Types,
    target: &Arc<TargetTable>,
) -> Result<RelationMapping> {
    let mut relation: Relation = table.relation(types);
    loop {
        match RelationMapping::new(Arc::new(relation.clone()), target.clone()) {
            Ok(mapping) => return Ok(mapping),
            Err(SchemaMismatch::NeedsText) => relation.text = true,
            Err(SchemaMismatch::MissingColumn(column)) => {
                return Err(mismatch::missing_column(&relation, target, &column, None));
            }
        }
    }
}

/// Fails, with their names, if any of these tables holds rows.
pub fn check_empty(target: &mut Connection, tables: &[Arc<TargetTable>]) -> Result<()> {
    let empty = find_empty(target, tables)?;
    let filled: Vec<_> = tables
        .iter()
        .filter(|table| !empty.contains(&table.oid))
        .map(|table| &table.name)
        .collect();
    if filled.is_empty() {
        return Ok(());
    }
    let names = sql::list(filled);
    Err(Error::stop(
        format!("the target already holds rows that pgmi did not put there, in {names}"),
        format!(
            "on the target, run: TRUNCATE {names};\n  or keep those rows and stream only, with --no-copy"
        ),
    ))
}
