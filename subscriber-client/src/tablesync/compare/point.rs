//! Both servers, each in a transaction that sees the same source transactions.

use std::collections::BTreeSet;

use pgmi_wire::Lsn;

use super::pair::SAVEPOINT;
use super::pause::{PausedStream, Waiter};
use crate::model::error::Result;
use crate::model::table::TableRecord;
use crate::pg::{Connection, Endpoints};
use crate::pg::{citus, settings};
use crate::source::Snapshot;
use crate::store::tables;

pub struct ConsistentPoint {
    pub lsn: Lsn,
    pub source: Connection,
    pub target: Connection,
    /// As they were at the point.
    pub records: Vec<TableRecord>,
    /// Whether the target is a Citus cluster, whose snapshots no other connection can share.
    pub has_workers: bool,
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
        Ok(Some(Self {
            lsn,
            source,
            target,
            records,
            has_workers,
            exported: [of_source, of_target],
        }))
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
