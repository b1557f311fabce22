//! Each table's state: whether it is copied, and from what.

use pgmi_wire::Lsn;
use serde::{Deserialize, Serialize};

use crate::model::error::Result;
use crate::model::fingerprint::Fingerprint;
use crate::model::sql::{self, TableName, literal};
use crate::pg::Connection;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// To be copied. Any rows that it holds are not pgmi's.
    New,
    /// A copy began, so the next one empties it first.
    Copying,
    /// To be emptied and copied again.
    Stale,
    /// The stream applies to it.
    Ready,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableState {
    pub name: TableName,
    pub state: State,
    pub copy_lsn: Option<Lsn>,
    pub source: Fingerprint,
    /// Why the table may differ from the source's, until it is copied again.
    pub note: Option<String>,
}

impl TableState {
    pub fn is_published(&self) -> bool {
        !self.source.memberships.is_empty()
    }

    pub fn awaits_copy(&self) -> bool {
        self.is_published() && self.state != State::Ready
    }
}

fn matching<'a>(slot: &str, names: impl IntoIterator<Item = &'a TableName>) -> String {
    format!(
        "slot = {} AND (schema_name, table_name) IN \
         (SELECT * FROM jsonb_to_recordset({}) AS t (schema text, name text))",
        literal(slot),
        sql::json(&names.into_iter().collect::<Vec<_>>())
    )
}

pub fn load(target: &mut Connection, slot: &str) -> Result<Vec<TableState>> {
    target.select(&format!(
        "SELECT json_build_object('schema', schema_name, 'name', table_name) AS name, state, \
         copy_lsn, source, note FROM pgmi.table_state WHERE slot = {} ORDER BY schema_name, table_name",
        literal(slot)
    ))
}

/// Writes the rows that differ. A table that `resync` marked meanwhile stays marked.
pub fn save(
    target: &mut Connection,
    slot: &str,
    old: &[TableState],
    new: &[TableState],
) -> Result<()> {
    let by_name = |tables: &[TableState]| -> rustc_hash::FxHashMap<TableName, TableState> {
        tables.iter().map(|table| (table.name.clone(), table.clone())).collect()
    };
    let (before, after) = (by_name(old), by_name(new));
    let gone: Vec<&TableName> = before.keys().filter(|name| !after.contains_key(name)).collect();
    if !gone.is_empty() {
        target.execute(&format!("DELETE FROM pgmi.table_state WHERE {}", matching(slot, gone)))?;
    }
    let changed: Vec<&TableState> = new.iter().filter(|t| before.get(&t.name) != Some(t)).collect();
    if !changed.is_empty() {
        target.execute(&format!(
            "INSERT INTO pgmi.table_state AS old \
             SELECT {}, name->>'schema', name->>'name', state, copy_lsn, source, note \
             FROM jsonb_to_recordset({}) AS t (name jsonb, state text, copy_lsn pg_lsn, source jsonb, note text) \
             ON CONFLICT (slot, schema_name, table_name) DO UPDATE SET \
             state = CASE old.state WHEN 'stale' THEN 'stale' ELSE excluded.state END, \
             copy_lsn = excluded.copy_lsn, source = excluded.source, note = excluded.note",
            literal(slot),
            sql::json(&changed)
        ))?;
    }
    Ok(())
}

fn update<'a>(
    target: &mut Connection,
    slot: &str,
    names: impl IntoIterator<Item = &'a TableName>,
    assignments: &str,
) -> Result<()> {
    let rows = matching(slot, names);
    target.execute(&format!("UPDATE pgmi.table_state SET {assignments} WHERE {rows}")).map(drop)
}

pub fn mark_stale(target: &mut Connection, slot: &str, names: &[TableName]) -> Result<()> {
    update(target, slot, names, "state = 'stale'")
}

pub fn mark_copying<'a>(
    target: &mut Connection,
    slot: &str,
    names: impl IntoIterator<Item = &'a TableName>,
) -> Result<()> {
    update(target, slot, names, "state = 'copying'")
}

/// A table that `resync` marked during its copy stays marked.
pub fn mark_copied(target: &mut Connection, slot: &str, name: &TableName, lsn: Lsn) -> Result<()> {
    let state = "CASE state WHEN 'copying' THEN 'ready' ELSE state END";
    update(target, slot, [name], &format!("state = {state}, copy_lsn = '{lsn}', note = NULL"))
}

/// Those of these tables that another subscription also fills.
pub fn shared(target: &mut Connection, slot: &str, names: &[TableName]) -> Result<Vec<TableName>> {
    target.select(&format!(
        "SELECT schema, name FROM jsonb_to_recordset({}) AS t (schema text, name text) \
         WHERE EXISTS (SELECT FROM pgmi.table_state \
             WHERE slot <> {} AND schema_name = t.schema AND table_name = t.name)",
        sql::json(&names),
        literal(slot)
    ))
}
