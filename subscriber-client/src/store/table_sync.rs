//! The rows of `pgmi.table_sync` and `pgmi.copied_range`: how far each copy is.

use pgmi_core::bind;
use pgmi_core::model::blocks::{self, BlockRange};
use pgmi_core::model::error::Result;
use pgmi_core::model::fingerprint::Fingerprint;
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::progress::SyncProgress;
use pgmi_core::model::query::{Json, Query};
use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::queue;
use crate::pg::{Connection, Transaction};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TableSync {
    pub target: TargetOid,
    /// The copied ranges show the source as it was here. The queue has every commit since.
    pub snapshot_lsn: Lsn,
    /// These two are as at that snapshot.
    pub source: Fingerprint,
    pub blocks: Vec<BlockRange>,
    pub copied: Vec<BlockRange>,
    pub progress: SyncProgress,
}

impl TableSync {
    pub fn blocks_left(&self) -> Vec<BlockRange> {
        blocks::without(&self.blocks, &self.copied)
    }
}

pub fn load(
    target: &mut Connection,
    slot: &str,
    tables: &[SourceOid],
) -> Result<FxHashMap<SourceOid, TableSync>> {
    let found: Vec<TableSync> = target.select(bind!(
        "SELECT target::oid::int8, snapshot_lsn, source, blocks, coalesce(progress, '{}') AS progress, \
         ARRAY(SELECT json_build_object('relation', relation::int8, 'first', first_block, 'end', end_block) \
               FROM pgmi.copied_range r WHERE r.slot = $1 AND r.source_oid = s.source_oid) AS copied \
         FROM pgmi.table_sync s WHERE slot = $1 AND source_oid = ANY ($2)",
        slot,
        tables
    ))?;
    let merged = |sync: TableSync| TableSync { copied: blocks::merged(sync.copied), ..sync };
    Ok(found.into_iter().map(|sync| (sync.source.oid, merged(sync))).collect())
}

/// Records copies that begin.
pub fn begin(target: &mut Transaction, slot: &str, syncs: &[TableSync]) -> Result<()> {
    let tables: Vec<SourceOid> = syncs.iter().map(|sync| sync.source.oid).collect();
    let insert = bind!(
        "INSERT INTO pgmi.table_sync SELECT $1, (source->>'oid')::oid, target, snapshot_lsn, source, blocks, progress \
         FROM json_to_recordset($2) AS t (target oid, snapshot_lsn pg_lsn, source jsonb, blocks jsonb, progress jsonb)",
        slot,
        Json(syncs)
    );

    target.run_all(removals(slot, &tables).into_iter().chain([insert])).map(drop)
}

/// The statement that records a range. It must commit with the range's rows.
pub fn range_record(slot: &str, table: SourceOid, range: BlockRange) -> Query<'static> {
    let statement = "INSERT INTO pgmi.copied_range VALUES ($1, $2, $3, $4, $5)";
    bind!(statement, slot, table, range.relation, range.first, range.end)
}

/// The statement that moves a copy to another snapshot, or changes the blocks that it needs. It is
/// safe under any `search_path` and in any encoding.
pub fn update(slot: &str, sync: &TableSync) -> Query<'static> {
    let mut source = sync.source.clone();
    source.partitions.iter_mut().for_each(|partition| partition.name = None);
    bind!(
        "UPDATE pgmi.table_sync SET snapshot_lsn = $3, source = $4, blocks = $5 WHERE slot = $1 AND source_oid = $2",
        slot,
        sync.source.oid,
        sync.snapshot_lsn,
        Json(source),
        Json(&sync.blocks)
    )
}

fn removals(slot: &str, tables: &[SourceOid]) -> [Query<'static>; 2] {
    ["table_sync", "copied_range"].map(|table| {
        bind!(
            format!("DELETE FROM pgmi.{table} WHERE slot = $1 AND source_oid = ANY ($2)"),
            slot,
            tables
        )
    })
}

/// Forgets how far these copies are, so that they would begin again. Their changes stay queued.
pub fn forget(target: &mut Connection, slot: &str, tables: &[SourceOid]) -> Result<()> {
    target.run_all(removals(slot, tables)).map(drop)
}

/// Removes all that is kept for the copies of tables which no longer need one.
pub fn discard(target: &mut Connection, slot: &str, tables: &[SourceOid]) -> Result<()> {
    let queued = queue::removal_before(slot, tables, Lsn(u64::MAX));
    target.run_all(removals(slot, tables).into_iter().chain([queued])).map(drop)
}

/// The tables for which anything is kept: a copy, changes, or an index to build.
pub fn tables(target: &mut Connection, slot: &str) -> Result<Vec<SourceOid>> {
    // This steps from one table's rows in the queue to the next's, so its length does not matter.
    target.column(bind!(
        "WITH RECURSIVE queued (oid) AS (SELECT 0::oid UNION ALL SELECT next.source_oid FROM queued, \
             LATERAL (SELECT source_oid FROM pgmi.queue WHERE slot = $1 AND source_oid > queued.oid ORDER BY 1 LIMIT 1) AS next) \
         SELECT oid::int8 FROM queued WHERE oid <> 0 \
         UNION SELECT source_oid::int8 FROM pgmi.table_sync WHERE slot = $1 \
         UNION SELECT source_oid::int8 FROM pgmi.copied_range WHERE slot = $1 \
         UNION SELECT source_oid::int8 FROM pgmi.deferred_ddl WHERE slot = $1 AND stage = 'index'",
        slot
    ))
}

/// After a failover: forgets the copies whose snapshot may be of a history that the source has lost.
pub fn forget_after(target: &mut Transaction, slot: &str, lsn: Lsn) -> Result<()> {
    let statement = "DELETE FROM pgmi.table_sync WHERE slot = $1 AND snapshot_lsn > $2";
    target.execute(bind!(statement, slot, lsn)).map(drop)
}

/// Returns the tables that it wrote, in order. It never waits for a row, so it cannot deadlock with a
/// statement that takes several.
pub fn store_progress(
    target: &mut Connection,
    slot: &str,
    progress: &[(SourceOid, SyncProgress)],
) -> Result<Vec<SourceOid>> {
    let statement = "WITH new AS (SELECT (pair->>0)::oid, pair->1 AS progress FROM jsonb_array_elements($2) AS pair), \
         written AS (UPDATE pgmi.table_sync SET progress = new.progress FROM new WHERE slot = $1 AND source_oid = new.oid \
         AND source_oid = ANY (ARRAY(SELECT source_oid FROM pgmi.table_sync \
             WHERE slot = $1 AND source_oid IN (SELECT oid FROM new) FOR UPDATE SKIP LOCKED)) \
         RETURNING source_oid) SELECT coalesce(json_agg(source_oid::int8 ORDER BY source_oid), '[]') FROM written";
    target.query(bind!(statement, slot, Json(progress)))?.json()
}

/// As the client last stored it, for each copy that has begun.
pub fn progress(target: &mut Connection, slot: &str) -> Result<FxHashMap<SourceOid, SyncProgress>> {
    let found: Vec<(SourceOid, SyncProgress)> = target.column(bind!(
        "SELECT jsonb_build_array(source_oid::int8, coalesce(progress, '{}')) FROM pgmi.table_sync WHERE slot = $1",
        slot
    ))?;
    Ok(found.into_iter().collect())
}
