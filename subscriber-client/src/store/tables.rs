//! The rows of `pgmi.table_state`.
//!
//! Only a command that writes migrates the state, so what the others use here works on older versions too.

use pgmi_wire::Lsn;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::{cutover, schema, table_sync};
use crate::model::error::Result;
use crate::model::fingerprint::{Fingerprint, Membership, Partition, RowFilter, Storage};
use crate::model::gap::Gap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql::TableName;
use crate::model::table::{Contents, CopyMethod, History, TableRecord, TableState};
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

    is_published: bool,
    target: Option<TargetOid>,
    common_name: Option<TableName>,
    to_compare: Option<Gap>,
    history: Option<History>,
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
                    .map(|row| Membership { row, ..Membership::default() })
                    .collect(),
                actions,
                row_filter: if filter.is_some() { RowFilter::Unrecorded } else { RowFilter::None },
                column_list,
                partitions,
                storage: Storage { filenode, ..Storage::default() },
                columns: None,
                unlisted: None,
            },
        }
    }
}

impl From<Row> for TableRecord {
    fn from(row: Row) -> Self {
        let contents = row.to_compare.map_or(Contents::InStep, Contents::ToCompare);
        let method = method_of(row.to_compare);
        let state = match row.state {
            StoredState::New => TableState::New,
            StoredState::Copying => TableState::Copying { previous_copy: row.copy_lsn, method },
            StoredState::Stale => TableState::Stale { previous_copy: row.copy_lsn, method },
            StoredState::Ready => TableState::Streaming { copy_lsn: row.copy_lsn, contents },
        };
        Self {
            common_name: row.common_name.unwrap_or_else(|| row.name.clone()),
            name: row.name,
            source: row.source.into(),
            is_published: row.is_published,
            target: row.target,
            history: row.history.unwrap_or_default(),
            state,
        }
    }
}

impl From<&TableRecord> for Row {
    fn from(record: &TableRecord) -> Self {
        let state = match &record.state {
            TableState::New => StoredState::New,
            TableState::Copying { .. } => StoredState::Copying,
            TableState::Stale { .. } => StoredState::Stale,
            TableState::Streaming { .. } => StoredState::Ready,
        };
        Self {
            name: record.name.clone(),
            state,
            copy_lsn: record.state.copy_lsn(),
            source: StoredFingerprint::Current(record.source.clone()),
            is_published: record.is_published,
            target: record.target,
            common_name: Some(record.common_name.clone()).filter(|name| *name != record.name),
            to_compare: record
                .state
                .copy_method()
                .map_or(record.state.possible_gap(), CopyMethod::gap),
            history: Some(record.history.clone()).filter(|history| *history != History::default()),
        }
    }
}

fn method_of(gap: Option<Gap>) -> CopyMethod {
    gap.map_or(CopyMethod::Reload, CopyMethod::InPlace)
}

fn rows(target: &mut Connection) -> Result<&'static str> {
    Ok(if schema::version(target)? == Some(1) { AS_VERSION_2 } else { "pgmi.table_state" })
}

pub fn load(target: &mut Connection, slot: &str) -> Result<Vec<TableRecord>> {
    let query = format!(
        "SELECT json_build_object('schema', schema_name, 'name', table_name) AS name, state, copy_lsn, source, \
             is_published, target::oid::int8, common_name, to_compare, to_jsonb(t)->'history' AS history FROM {} t WHERE slot = $1 \
         ORDER BY schema_name, table_name, source_oid",
        rows(target)?
    );
    Ok(target.select::<Row>(bind!(query, slot))?.into_iter().map(TableRecord::from).collect())
}

/// Writes the records that differ. A table that `mark_stale` has marked meanwhile stays marked.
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
        cutover::check_unfinished(target, slot)?;
    }
    Ok(())
}

/// Asks the client for a new copy. A request that is waiting gives way only to one of `pgmi resync`.
pub fn mark_stale(
    target: &mut Connection,
    slot: &str,
    tables: &[SourceOid],
    method: CopyMethod,
) -> Result<()> {
    let statement = "UPDATE pgmi.table_state SET state = 'stale', to_compare = $3::json #>> '{}' \
        WHERE slot = $1 AND source_oid = ANY ($2) AND (state <> 'stale' OR $3::json #>> '{}' IS NULL)";
    target.execute(bind!(statement, slot, tables, Json(method.gap()))).map(drop)
}

/// For a client that is about to stop. It leaves the tables that do not stream, or have a gap already.
pub fn mark_to_compare(
    target: &mut Connection,
    slot: &str,
    tables: &[SourceOid],
    gap: Gap,
) -> Result<()> {
    let statement = "UPDATE pgmi.table_state SET to_compare = $3::json #>> '{}' \
        WHERE slot = $1 AND source_oid = ANY ($2) AND state = 'ready' AND coalesce(to_compare, 'rewritten') = 'rewritten'";
    target.execute(bind!(statement, slot, tables, Json(gap))).map(drop)
}

/// Has a table stream on, whatever gap it has. No client may be running.
pub fn mark_streaming(target: &mut Transaction, slot: &str, table: SourceOid) -> Result<()> {
    let statement = "UPDATE pgmi.table_state SET state = 'ready', to_compare = NULL WHERE slot = $1 AND source_oid = $2";
    target.execute(bind!(statement, slot, table)).map(drop)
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

/// Whether no table waits for a copy or a comparison. That holds until the transaction ends, and whoever then asks
/// for one sees whether it has finished the subscription.
pub fn all_stream(target: &mut Transaction, slot: &str) -> Result<bool> {
    target.execute("LOCK pgmi.table_state IN SHARE MODE")?;
    target.holds(bind!("NOT EXISTS (SELECT FROM pgmi.table_state WHERE slot = $1 AND is_published AND (state <> 'ready' OR to_compare IS NOT NULL))", slot))
}

/// The published tables of which a new copy has been asked.
pub fn stale(target: &mut Connection, slot: &str) -> Result<FxHashMap<SourceOid, CopyMethod>> {
    let found: Vec<(SourceOid, Option<Gap>)> = target.column(bind!(
        "SELECT json_build_array(source_oid::int8, to_compare) FROM pgmi.table_state WHERE slot = $1 AND state = 'stale' AND is_published",
        slot
    ))?;
    Ok(found.into_iter().map(|(table, gap)| (table, method_of(gap))).collect())
}

/// Their copies begin anew, whatever an earlier one had reached.
pub fn mark_copying(target: &mut Transaction, slot: &str, tables: &[SourceOid]) -> Result<()> {
    let statement = "UPDATE pgmi.table_state SET state = 'copying', note = NULL \
                     WHERE slot = $1 AND source_oid = ANY ($2)";
    target.execute(bind!(statement, slot, tables))?;
    cutover::check_unfinished(target, slot)?;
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
