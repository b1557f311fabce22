//! Both servers, each in a transaction that sees the same source transactions.

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::query::Query;
use pgmi_core::tables::TableRecord;
use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;

use super::pause::{PausedStream, Waiter};
use crate::pg::{Connection, Endpoints};
use crate::source::Snapshot;
use crate::store::row_counts::{self, RowCount};
use crate::store::tables;
use crate::target::begin_on_workers;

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
        let mut source = endpoints.source.connect()?;
        let mut target = endpoints.target.connect()?;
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

    pub fn row_counts(&mut self, tables: &[TargetOid], slot: &str) -> Result<RowCounts> {
        Ok(RowCounts {
            slot: slot.to_owned(),
            seen: row_counts::load(&mut self.target, slot, tables)?,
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

    /// The encodings of the source and of the target.
    pub fn encodings(&self) -> [String; 2] {
        [&self.source, &self.target].map(Connection::database_encoding)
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
    pub fn settle(&self, table: TargetOid, rows: u64) -> Option<Query<'static>> {
        let seen = self.seen.get(&table).copied().unwrap_or_default();
        (seen.written_rows() != Some(rows))
            .then(|| row_counts::settle(&self.slot, table, seen, rows))
    }
}

/// Rolling back to it frees the locks of a table that has been read.
pub(super) const SAVEPOINT: &str = "SAVEPOINT comparison";
