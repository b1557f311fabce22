//! The rows of `pgmi.row_count`: how many rows pgmi has put into each table.

use std::collections::BTreeMap;

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::query::Query;
use pgmi_core::model::tally::Growth;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::pg::Connection;

#[derive(Debug, Clone, Copy, Default, Deserialize)]
pub struct RowCount {
    base: Option<i64>,
    net_inserts: i64,
}

impl RowCount {
    /// `None` unless a copy, a TRUNCATE or a comparison has told it.
    pub fn written_rows(self) -> Option<u64> {
        u64::try_from(self.base? + self.net_inserts).ok()
    }
}

/// Emptying a table moves only its `base`, by which `settle` knows that its comparison is out of date.
pub const GROW: &str = "INSERT INTO pgmi.row_count AS old \
    SELECT $1, target, CASE WHEN was_emptied THEN 0 END, rows \
    FROM ROWS FROM (pg_catalog.unnest($2::oid[]), pg_catalog.unnest($3::bool[]), pg_catalog.unnest($4::int8[])) AS new (target, was_emptied, rows) \
    ON CONFLICT (slot, target) DO UPDATE SET base = coalesce(excluded.base - old.net_inserts, old.base), \
        net_inserts = old.net_inserts + excluded.net_inserts";

/// The statement that must commit with these tables' rows. It is safe under any `search_path`.
pub fn grow(slot: &str, growth: &BTreeMap<TargetOid, Growth>) -> Query<'static> {
    let tables: Vec<&TargetOid> = growth.keys().collect();
    let emptied: Vec<bool> = growth.values().map(|own| own.was_emptied).collect();
    let rows: Vec<i64> = growth.values().map(|own| own.rows).collect();
    bind!(GROW, slot, tables, emptied, rows)
}

/// As `grow`, for one table.
pub fn grow_one(slot: &str, table: TargetOid, growth: Growth) -> Query<'static> {
    grow(slot, &[(table, growth)].into())
}

/// A table is missing if pgmi has never counted a row of it.
pub fn load(
    target: &mut Connection,
    slot: &str,
    tables: &[TargetOid],
) -> Result<FxHashMap<TargetOid, RowCount>> {
    let found: Vec<(TargetOid, RowCount)> = target.column(bind!(
        "SELECT pg_catalog.json_build_array(target::oid::int8, pg_catalog.to_json(c)) FROM pgmi.row_count c \
         WHERE slot = $1 AND target::oid = ANY ($2::oid[])",
        slot,
        tables
    ))?;
    Ok(found.into_iter().collect())
}

pub fn written_rows(target: &mut Connection, slot: &str, table: TargetOid) -> Result<Option<u64>> {
    Ok(load(target, slot, &[table])?.remove(&table).and_then(RowCount::written_rows))
}

/// The statement for a table that had just the source's `rows` in a snapshot in which its count was `seen`.
pub fn settle(slot: &str, table: TargetOid, seen: RowCount, rows: u64) -> Query<'static> {
    bind!(
        "INSERT INTO pgmi.row_count AS old VALUES ($1, $2::oid, $3, 0) \
         ON CONFLICT (slot, target) DO UPDATE SET base = excluded.base WHERE old.base IS NOT DISTINCT FROM $4",
        slot,
        table,
        rows as i64 - seen.net_inserts,
        seen.base
    )
}

/// From here on it is not known how many of these tables' rows are pgmi's.
pub fn forget(target: &mut Connection, slot: &str, tables: &[TargetOid]) -> Result<()> {
    let statement = "INSERT INTO pgmi.row_count SELECT DISTINCT $1, id, NULL::int8, 0 FROM unnest($2::oid[]) AS id \
        ON CONFLICT (slot, target) DO UPDATE SET base = NULL";
    target.execute(bind!(statement, slot, tables)).map(drop)
}

/// The statement that removes the counts of tables which have been dropped.
pub fn removal_of_dropped(slot: &str) -> Query<'static> {
    bind!(
        "DELETE FROM pgmi.row_count WHERE slot = $1 AND NOT EXISTS (SELECT FROM pg_class WHERE oid = target)",
        slot
    )
}
