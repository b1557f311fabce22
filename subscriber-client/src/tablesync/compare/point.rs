//! Both servers, each in a transaction that sees the same source transactions.

use std::collections::BTreeSet;

use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;

use super::ComparedPair;
use super::pair::SAVEPOINT;
use super::pause::{PausedStream, Waiter};
use crate::model::error::Result;
use crate::model::oid::TargetOid;
use crate::model::table::TableRecord;
use crate::pg::{Connection, Endpoints, Query};
use crate::pg::{citus, settings};
use crate::source::Snapshot;
use crate::store::row_counts::{self, RowCount};
use crate::store::tables;

pub struct ConsistentPoint {
    pub lsn: Lsn,
    pub source: Connection,
    pub target: Connection,
    /// As they were at the point.
    pub records: Vec<TableRecord>,
    /// Whether the target is a Citus cluster, whose snapshots no other connection can share.
    pub has_workers: bool,
    /// The target database's own.
    pub time_zone: String,
    /// The source's and the target's.
    exported: [Snapshot; 2],
}

impl ConsistentPoint {
    /// `None` if apply went past the source's snapshot, as it does after a copy.
    pub fn make(endpoints: &Endpoints, waiter: &mut dyn Waiter) -> Result<Option<Self>> {
        let (mut source, mut target) = (endpoints.source.connect()?, endpoints.target.connect()?);
        let paused = PausedStream::at_new_snapshot(endpoints, &mut source, waiter)?;
        let lsn = paused.snapshot.lsn;
        let export = |server: &mut Connection, begin: &str| -> Result<Snapshot> {
            let name = server.query(&format!("{begin}; SELECT pg_export_snapshot()"));
            Ok(Snapshot { name: name.map_err(Snapshot::explain)?.get(0)?, lsn })
        };
        let of_target = export(&mut target, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")?;
        let has_workers = begin_on_workers(&mut target)?;
        // A worker's snapshot is later than this transaction's, so the position is read anew.
        if !paused.is_at(&mut target)?
            || has_workers && !paused.is_at(&mut endpoints.target.connect()?)?
        {
            return Ok(None);
        }
        waiter.before_release();
        let (snapshot, _exporter) = paused.release();
        let of_source = export(&mut source, &snapshot.begin_statements().join("; "))?;
        source.execute(SAVEPOINT)?;
        target.execute(SAVEPOINT)?;
        let records = tables::load(&mut target, &endpoints.slot)?;
        let time_zone =
            target.query("SELECT reset_val FROM pg_settings WHERE name = 'TimeZone'")?.get(0)?;
        Ok(Some(Self {
            time_zone,
            lsn,
            source,
            target,
            records,
            has_workers,
            exported: [of_source, of_target],
        }))
    }

    pub fn row_counts(&mut self, pairs: &[ComparedPair], slot: &str) -> Result<RowCounts> {
        let tables: Vec<TargetOid> = pairs.iter().map(|pair| pair.copy.oid).collect();
        Ok(RowCounts {
            slot: slot.to_owned(),
            seen: row_counts::load(&mut self.target, slot, &tables)?,
        })
    }

    /// Further connections to the source and the target, at the same point.
    pub(super) fn join(&self, endpoints: &Endpoints) -> Result<[Connection; 2]> {
        let mut servers = [endpoints.source.connect()?, endpoints.target.connect()?];
        for (server, snapshot) in servers.iter_mut().zip(&self.exported) {
            snapshot.import(server)?;
            server.execute(SAVEPOINT)?;
        }
        Ok(servers)
    }
}

/// How many rows pgmi had counted in each table, at a point.
pub struct RowCounts {
    slot: String,
    seen: FxHashMap<TargetOid, RowCount>,
}

impl RowCounts {
    /// The statement for a table that was equal at the point, so that all its rows are as good as pgmi's. `None` if its
    /// count was right.
    pub fn settle(&self, pair: &ComparedPair, rows: u64) -> Option<Query<'static>> {
        let seen = self.seen.get(&pair.copy.oid).copied().unwrap_or_default();
        (seen.written_rows() != Some(rows))
            .then(|| row_counts::settle(&self.slot, pair.copy.oid, seen, rows))
    }
}

/// Citus has no snapshot of a whole cluster. So this reads on each worker, whose transaction then keeps its own.
fn begin_on_workers(target: &mut Connection) -> Result<bool> {
    if !target.has_citus()? {
        return Ok(false);
    }

    target.run_all(citus::set_everywhere(settings::for_workers().chain([("search_path", "")])))?;
    let tables: Vec<String> = target.column(
"SELECT DISTINCT ON (repmodel = 't', groupid) logicalrelid::text FROM pg_dist_partition JOIN pg_dist_shard USING (logicalrelid) \
         JOIN pg_dist_placement USING (shardid) WHERE logicalrelid IN (SELECT target FROM pgmi.table_state) \
         AND has_table_privilege(logicalrelid, 'SELECT') ORDER BY repmodel = 't', groupid, logicalrelid")?;
    for table in BTreeSet::from_iter(tables) {
        target.execute(&format!("SELECT 1 FROM {table} WHERE ctid = '(0,0)'"))?;
    }
    Ok(true)
}
