//! Whether a target table can take a copy, and by which route.

use std::sync::Arc;

use pgmi_wire::Relation;

use super::TABLES_PER_QUERY;
use crate::model::error::{Error, Result, sqlstate};
use crate::model::sql;
use crate::pg::Connection;
use crate::pg::settings::{self, Scope};
use crate::pg::types::Types;
use crate::source::SourceTable;
use crate::target::{RelationMapping, SchemaMismatch, TargetTable};

/// The route for a table's present shape, as text if the types call for it.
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
                return Err(SchemaMismatch::missing_column(&relation, target, &column, ""));
            }
        }
    }
}

/// Fails, with their names, if any of these tables holds rows.
pub fn check_empty(target: &mut Connection, tables: &[&Arc<TargetTable>]) -> Result<()> {
    let mut filled = Vec::new();
    for chunk in tables.chunks(TABLES_PER_QUERY) {
        let probes = (chunk.iter().enumerate()).map(|(at, table)| {
            format!("SELECT {at} WHERE EXISTS (SELECT FROM {})", table.own_rows())
        });
        let fix = format!(
            "on the target, grant SELECT, INSERT, UPDATE, DELETE, TRUNCATE on the table to {}",
            target.user()
        );
        let probe = format!(
            "SELECT {}; SELECT coalesce(pg_catalog.json_agg(place), '[]') FROM ({}) AS filled (place)",
            settings::user_search_path(Scope::Transaction),
            sql::join(probes, " UNION ALL ")
        );
        let found: Vec<usize> = (target.query(&probe).and_then(|reply| reply.json()))
            .map_err(|error| error.fix_for(sqlstate::INSUFFICIENT_PRIVILEGE, fix))?;
        filled.extend(found.into_iter().filter_map(|at| chunk.get(at)).map(|table| &table.name));
    }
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
