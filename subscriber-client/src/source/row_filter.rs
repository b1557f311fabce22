//! Row filters, as SQL for a query that runs under the user's `search_path`.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql;
use rustc_hash::FxHashMap;

use super::description::SourceTable;
use crate::pg::Connection;

/// By the OID of the row of `pg_publication_rel`. Such a row is never updated.
pub struct RowFilters(FxHashMap<u32, String>);

impl RowFilters {
    /// Call it inside a transaction. It locks the tables that have a filter.
    pub fn read(tables: &[&SourceTable], source: &mut Connection) -> Result<Self> {
        let rows: Vec<u32> =
            tables.iter().flat_map(|table| table.filter_rows.iter().copied()).collect();
        if rows.is_empty() {
            return Ok(Self(FxHashMap::default()));
        }
        let found: Vec<FilterRow> = source.select_deparsed(bind!(
            "SELECT oid::int8, pg_get_expr(prqual, prrelid) AS filter FROM pg_publication_rel WHERE oid = ANY ($1)",
            rows
        ))?;
        Ok(Self(found.into_iter().filter_map(|row| Some((row.oid, row.filter?))).collect()))
    }

    /// The condition for the table's published rows.
    pub fn condition(&self, table: &SourceTable) -> Result<String> {
        if table.filter_rows.is_empty() {
            return Ok("true".to_owned());
        }
        let filters: Option<Vec<String>> = table
            .filter_rows
            .iter()
            .map(|row| self.0.get(row).map(|filter| format!("({filter})")))
            .collect();
        let changed = || Error::concurrent_ddl(format!("the row filter of {} changed", table.name));
        Ok(format!("({})", sql::join(filters.ok_or_else(changed)?, " OR ")))
    }
}

#[derive(serde::Deserialize)]
struct FilterRow {
    oid: u32,
    filter: Option<String>,
}
