//! The rows of `pgmi.table_state`.
//!
//! Only a command that applies changes migrates the state. The others may run beside a client of an
//! older release, so what they use here works on version 1 too.

use pgmi_wire::Lsn;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::{schema, table_sync};
use crate::model::error::Result;
use crate::model::fingerprint::{Fingerprint, Membership, Partition, RowFilter, Storage};
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql::TableName;
use crate::model::table::{Contents, Suspicion, TableRecord, TableState};
use crate::pg::{Connection, Json, Transaction, bind};

const AS_VERSION_2: &str = "(SELECT *, (source->>'oid')::oid AS source_oid, source->'memberships' <> '[]' AS is_published, \
    NULL::regclass AS target, NULL::jsonb AS common_name, NULL AS to_compare FROM pgmi.table_state)";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StoredState {
    New,
    Copying,
    Stale,
    Ready,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredFingerprint {
    Current(Fingerprint),
    Version1 {
        oid: SourceOid,
        memberships: Vec<String>,
        actions: String,
        filter: Option<String>,
        column_list: Option<Vec<i16>>,
        partitions: Vec<Partition>,
        filenode: u32,
    },
}

#[derive(Serialize, Deserialize)]
struct Row {
    name: TableName,
    state: StoredState,
    copy_lsn: Option<Lsn>,
    source: StoredFingerprint,
    note: Option<String>,
    is_published: bool,
    target: Option<TargetOid>,
    common_name: Option<TableName>,
    to_compare: Option<Suspicion>,
}

impl From<StoredFingerprint> for Fingerprint {
    fn from(stored: StoredFingerprint) -> Self {
        match stored {
            StoredFingerprint::Current(fingerprint) => fingerprint,
            StoredFingerprint::Version1 {
                oid,
                memberships,
                actions,
                filter,
                column_list,
                partitions,
                filenode,
            } => Self {
                oid,
                memberships: memberships
                    .into_iter()
                    .map(|row| Membership { row, attachments: None })
                    .collect(),
                actions,
                row_filter: if filter.is_some() { RowFilter::Unrecorded } else { RowFilter::None },
                column_list,
                partitions,
                storage: Storage { filenode, ..Storage::default() },
                unlisted: None,
            },
        }
    }
}

impl From<Row> for TableRecord {
    fn from(row: Row) -> Self {
        let contents = match (row.note, row.to_compare) {
            (Some(note), _) => Contents::MayDiffer(note),
            (None, Some(suspicion)) => Contents::ToCompare(suspicion),
            (None, None) => Contents::InStep,
        };
        let state = match row.state {
            StoredState::New => TableState::New,
            StoredState::Copying => TableState::Copying { previous_copy: row.copy_lsn },
            StoredState::Stale => TableState::Stale { previous_copy: row.copy_lsn },
            StoredState::Ready => TableState::Streaming { copy_lsn: row.copy_lsn, contents },
        };
        Self {
            common_name: row.common_name.unwrap_or_else(|| row.name.clone()),
            name: row.name,
            source: row.source.into(),
            is_published: row.is_published,
            target: row.target,
            state,
        }
    }
}

impl From<&TableRecord> for Row {
    fn from(record: &TableRecord) -> Self {
        let (state, note) = match &record.state {
            TableState::New => (StoredState::New, None),
            TableState::Copying { .. } => (StoredState::Copying, None),
            TableState::Stale { .. } => (StoredState::Stale, None),
            TableState::Streaming { contents: Contents::MayDiffer(note), .. } => {
                (StoredState::Ready, Some(note.clone()))
            }
            TableState::Streaming { .. } => (StoredState::Ready, None),
        };
        Self {
            name: record.name.clone(),
            state,
            copy_lsn: record.state.copy_lsn(),
            source: StoredFingerprint::Current(record.source.clone()),
            note,
            is_published: record.is_published,
            target: record.target,
            common_name: Some(record.common_name.clone()).filter(|name| *name != record.name),
            to_compare: record.state.suspicion(),
        }
    }
}

fn rows(target: &mut Connection) -> Result<&'static str> {
    Ok(if schema::version(target)? == Some(1) { AS_VERSION_2 } else { "pgmi.table_state" })
}

pub fn load(target: &mut Connection, slot: &str) -> Result<Vec<TableRecord>> {
    let query = format!(
        "SELECT json_build_object('schema', schema_name, 'name', table_name) AS name, state, copy_lsn, source, note, \
         is_published, target::oid::int8, common_name, to_compare FROM {} t WHERE slot = $1 \
         ORDER BY schema_name, table_name, source_oid",
        rows(target)?
    );
    Ok(target.select::<Row>(bind!(query, slot))?.into_iter().map(TableRecord::from).collect())
}

/// Writes the records that differ. A table that `resync` has marked meanwhile stays marked.
pub fn save(
    target: &mut Transaction,
    slot: &str,
    old: &[TableRecord],
    new: &[TableRecord],
) -> Result<()> {
    let mut before: FxHashMap<SourceOid, &TableRecord> =
        old.iter().map(|record| (record.oid(), record)).collect();
    let changed: Vec<Row> = new
        .iter()
        .filter(|record| before.remove(&record.oid()) != Some(record))
        .map(Row::from)
        .collect();
    let gone: Vec<SourceOid> = before.into_keys().collect();
    if !gone.is_empty() {
        target.execute(bind!(
            "DELETE FROM pgmi.table_state WHERE slot = $1 AND source_oid = ANY ($2)",
            slot,
            gone
        ))?;
    }
    if !changed.is_empty() {
        target.execute(bind!(include_str!("save_tables.sql"), slot, Json(changed)))?;
    }
    Ok(())
}

pub fn mark_stale(target: &mut Transaction, slot: &str, tables: &[SourceOid]) -> Result<()> {
    let statement = "UPDATE pgmi.table_state SET state = 'stale' WHERE slot = $1 AND (source->>'oid')::oid = ANY ($2)";
    target.execute(bind!(statement, slot, tables)).map(drop)
}

/// Whether the stream's commits apply to the table, from `lsn` on.
pub fn streams_at(target: &mut Connection, slot: &str, table: SourceOid, lsn: Lsn) -> Result<bool> {
    let condition = format!(
        "EXISTS (SELECT FROM {} t WHERE slot = $1 AND source_oid = $2 AND state = 'ready' AND is_published \
         AND coalesce(copy_lsn <= $3, true))",
        rows(target)?
    );
    target.holds(bind!(condition, slot, table, lsn))
}

pub fn all_stream(target: &mut Connection, slot: &str) -> Result<bool> {
    target.holds(bind!("NOT EXISTS (SELECT FROM pgmi.table_state WHERE slot = $1 AND is_published AND state <> 'ready')", slot))
}

/// The published tables of which `resync` has asked for a copy.
pub fn stale(target: &mut Connection, slot: &str) -> Result<Vec<SourceOid>> {
    target.column(bind!("SELECT source_oid::int8 FROM pgmi.table_state WHERE slot = $1 AND state = 'stale' AND is_published", slot))
}

/// Their copies begin anew, whatever an earlier one had reached.
pub fn mark_copying(target: &mut Transaction, slot: &str, tables: &[SourceOid]) -> Result<()> {
    let statement = "UPDATE pgmi.table_state SET state = 'copying', note = NULL, to_compare = NULL \
                     WHERE slot = $1 AND source_oid = ANY ($2)";
    target.execute(bind!(statement, slot, tables))?;
    table_sync::forget(target, slot, tables)
}

/// Those of these target tables that another subscription also fills.
pub fn shared(
    target: &mut Connection,
    slot: &str,
    tables: &[TargetOid],
) -> Result<FxHashSet<TargetOid>> {
    let query = format!(
        "SELECT unnest($2::oid[])::int8 INTERSECT \
         SELECT coalesce(target, (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
             WHERE relname = table_name::name AND nspname = schema_name::name \
             AND slot NOT IN (SELECT slot FROM pgmi.subscription WHERE settings ? 'map')))::oid::int8 \
         FROM {} t WHERE slot <> $1",
        rows(target)?
    );
    Ok(target.column(bind!(query, slot, tables))?.into_iter().collect())
}
