//! The notes in `pgmi.table_state`. Each says that the user has given up changes to its table, and lasts
//! until a copy or a comparison shows the table to be right again.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::query::Query;
use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;

use crate::pg::Connection;

pub fn load(target: &mut Connection, slot: &str) -> Result<FxHashMap<SourceOid, String>> {
    let found: Vec<(SourceOid, String)> = target.column(bind!(
        "SELECT json_build_array((source->>'oid')::int8, note) FROM pgmi.table_state WHERE slot = $1 AND note IS NOT NULL",
        slot
    ))?;
    Ok(found.into_iter().collect())
}

/// The statement that gives these tables a note. It is safe under any `search_path`.
pub fn set(slot: &str, tables: &[SourceOid], note: &str) -> Query<'static> {
    bind!(
        "UPDATE pgmi.table_state SET note = $3 WHERE slot = $1 AND source_oid = ANY ($2::oid[])",
        slot,
        tables,
        note
    )
}

/// As `set`, for the tables of a transaction that is passed over.
pub fn of_skip(slot: &str, tables: &[SourceOid], lsn: Lsn) -> Query<'static> {
    set(slot, tables, &format!("lacks the changes of the skipped transaction at commit LSN {lsn}"))
}

/// The statement that removes a note, unless a later one has taken its place.
pub fn removal(slot: &str, table: SourceOid, note: &str) -> Query<'static> {
    bind!(
        "UPDATE pgmi.table_state SET note = NULL WHERE slot = $1 AND source_oid = $2 AND note = $3",
        slot,
        table,
        note
    )
}
