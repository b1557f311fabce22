//! Polls the source over an ordinary connection while the stream runs.
//!
//! It notices changes to the published tables, which the stream does not carry, and measures the lag.
//! It also notices a shutdown while the target is blocked and the stream is not being read. Closing
//! the stream then lets the source stop. The same goes for a slot that the source has invalidated.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::activity::Positions;
use pgmi_core::model::error::{Error, ErrorKind, Result, Side};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql::{self, TableName, literal};
use pgmi_wire::Lsn;

use super::ddl_counter::DdlCounter;
use super::description::SourceTable;
use super::info::{IS_INVALID, TAKES_ANY_STANDBY, WAL_END, mark, standby_refusal};
use super::published_tables::{PublishedTables, exception_count, schema_memberships};
use super::publishing::{Needs, statement_to_add};
use super::retention::SlotUse;
use crate::pg::{Connection, Every, Interrupt, Task, lock};
use crate::telemetry::{Metrics, Moment, SourceReading};

const INTERVAL: Duration = Duration::from_secs(1);
/// The columns and types are many more rows than the tables, and are read less often.
const COLUMN_INTERVAL: Duration = Duration::from_secs(5);
const COLUMN_DIGEST: &str = "SELECT sum(xmin::text::int8) FROM (SELECT xmin FROM pg_attribute WHERE attrelid >= 16384 AND attnum > 0 \
    UNION ALL SELECT xmin FROM pg_enum UNION ALL SELECT xmin FROM pg_index) AS facts";

/// Clones share one state.
#[derive(Clone)]
pub struct PublicationMonitor {
    source: Arc<Mutex<Connection>>,
    seen: Arc<Mutex<Seen>>,
    /// Raised when the slot is found to be lost, or with the session's own interrupt.
    slot_loss: Interrupt,
}

struct Seen {
    tables: Arc<PublishedTables>,
    applied_lsn: Lsn,
    /// The end of the source's WAL, and the source's clock then.
    wal_end: Option<(Lsn, i64)>,
    /// The source's clock at a moment up to which the target has everything.
    complete_at: Option<i64>,
    failure: Option<Error>,
}

/// A reading of the published tables, with what places it in the stream.
pub struct CatalogSnapshot {
    pub tables: Arc<PublishedTables>,
    /// It shows no transaction that commits here or later.
    pub lsn: Lsn,
    pub ddl_counter: Option<DdlCounter>,
    /// The first transaction that had not begun before the reading, and those that were running.
    xmax: u64,
    running: Vec<u64>,
}

#[derive(serde::Deserialize)]
pub struct Unpublished {
    /// The table, and all below it.
    pub family: Vec<SourceOid>,
    is_unlogged: bool,
    /// The unlogged tables that its foreign keys lead to, each after those that it refers to itself.
    unlogged_referenced: Vec<String>,
    /// The fix that publishes it.
    #[serde(skip)]
    pub fix: String,
}

impl CatalogSnapshot {
    /// Whether it is sure to show what this transaction did.
    pub fn shows(&self, xid: u64) -> bool {
        xid < self.xmax && !self.running.contains(&xid)
    }
}

impl PublicationMonitor {
    /// It polls until the task is dropped.
    pub fn start(
        source: Connection,
        slot: &str,
        tables: Arc<PublishedTables>,
        applied_lsn: Lsn,
        metrics: &Metrics,
        interrupt: &Interrupt,
    ) -> (Self, Task<()>) {
        let seen = Seen { tables, applied_lsn, wal_end: None, complete_at: None, failure: None };
        let monitor = Self {
            source: Arc::new(Mutex::new(source)),
            seen: Arc::new(Mutex::new(seen)),
            slot_loss: interrupt.child(),
        };
        let shared = monitor.clone();
        let slot = slot.to_owned();
        let metrics = metrics.clone();
        let task = Task::spawn(interrupt, move |interrupt| {
            lock(&shared.source).interrupt_by(&interrupt);
            let failure = shared.poll(&slot, &metrics, &interrupt).err();
            // After a signal, the stream has to stay open for the last acknowledgement.
            lock(&shared.seen).failure = failure.filter(|error| !error.is_interrupted());
            Ok(())
        });
        (monitor, task)
    }

    pub fn slot_loss(&self) -> &Interrupt {
        &self.slot_loss
    }

    /// Fails if the polling has, since the stream must then end.
    pub fn check(&self) -> Result<()> {
        lock(&self.seen).failure.take().map_or(Ok(()), Err)
    }

    /// The tables at the last poll. It is the same allocation for as long as they do not change.
    pub fn tables(&self) -> Arc<PublishedTables> {
        lock(&self.seen).tables.clone()
    }

    /// The tables as they are now.
    pub fn refresh(&self) -> Result<Arc<PublishedTables>> {
        let mut source = lock(&self.source);
        if let Some(updated) = self.tables().updated(&mut source, &[])? {
            lock(&self.seen).tables = Arc::new(updated);
        }
        Ok(self.tables())
    }

    /// Lends its connection to the source.
    pub fn with_source<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        work(&mut lock(&self.source))
    }

    /// The table that the source now has under this name, if none of its rows are published.
    pub fn find_unpublished(&self, name: &TableName) -> Result<Option<Unpublished>> {
        let found: Option<Unpublished> = lock(&self.source).select_one(bind!(
            "SELECT relpersistence = 'u' AS is_unlogged, ARRAY(WITH RECURSIVE family (oid) AS ( \
                 SELECT c.oid UNION ALL SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid) \
                 SELECT oid::int8 FROM family) AS family, \
                 ARRAY(WITH RECURSIVE referenced (id, path) AS (SELECT c.oid, ARRAY[c.oid] UNION ALL \
                     SELECT confrelid, path || confrelid FROM referenced JOIN pg_constraint ON conrelid = id JOIN pg_class r ON r.oid = confrelid \
                     WHERE r.relpersistence = 'u' AND confrelid <> ALL (path)) \
                 SELECT id::regclass FROM referenced WHERE id <> c.oid GROUP BY id ORDER BY max(cardinality(path)) DESC) AS unlogged_referenced \
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1 AND relname = $2 AND relkind IN ('r', 'p')",
            name.schema,
            name.name
        ))?;
        let Some(mut found) = found else { return Ok(None) };
        let is_in_family = |table: &Arc<SourceTable>| {
            table.fingerprint.oids().any(|oid| found.family.contains(&oid))
        };
        let published = self.refresh()?;
        if published.tables.iter().any(is_in_family) {
            return Ok(None);
        }
        let publications = published.arguments();
        let source = &mut lock(&self.source);
        let statement = match publications.first().filter(|_| !found.is_unlogged) {
            Some(publication) => statement_to_add(publication, &[name], source)?,
            None => {
                let tables = found.unlogged_referenced.iter().cloned().chain([name.to_string()]);
                sql::join(tables.map(|table| format!("ALTER TABLE {table} SET LOGGED;")), " ")
            }
        };
        found.fix = Needs::of([name], source)?.fix(&publications, &statement, source)?;
        Ok(Some(found))
    }

    /// As `refresh`, for a source that captures its DDL.
    pub fn snapshot(&self) -> Result<CatalogSnapshot> {
        let ddl_counter = DdlCounter::read(&mut lock(&self.source))?;
        let snapshot = lock(&self.source).query(
            "SELECT (SELECT coalesce(json_agg(xid), '[]') FROM txid_snapshot_xip(s) AS xid), txid_snapshot_xmax(s) \
             FROM txid_current_snapshot() AS s",
        )?;
        let tables = self.refresh()?;
        let lsn = mark(&mut lock(&self.source))?;
        Ok(CatalogSnapshot {
            tables,
            lsn,
            ddl_counter,
            xmax: snapshot.get(1)?,
            running: snapshot.json()?,
        })
    }

    /// The source's clock at a moment up to which a target at this position has everything. `commit_time` is that of the
    /// last commit before it.
    pub fn complete_at(&self, lsn: Lsn, commit_time: Option<i64>) -> Option<i64> {
        lock(&self.seen).complete_at(lsn, commit_time)
    }

    /// Call it only once the target has committed, since a commit that has been sent may wait for long.
    pub fn record_position(&self, applied_lsn: Lsn, commit_time: Option<i64>) {
        let mut seen = lock(&self.seen);
        seen.applied_lsn = applied_lsn;
        seen.complete_at = seen.complete_at(applied_lsn, commit_time);
    }

    fn poll(&self, slot: &str, metrics: &Metrics, interrupt: &Interrupt) -> Result<()> {
        interrupt.sleep(INTERVAL)?;
        // This digest is cheap, and changes with any table. Only then are the published ones compared.
        let capabilities = lock(&self.source).capabilities();
        let schemas = schema_memberships(capabilities);
        let exceptions = exception_count(capabilities);
        lock(&self.source).execute(&capabilities.spell(&format!(
            "PREPARE poll AS SELECT {WAL_END}, \
             (extract(epoch FROM clock_timestamp() - '2000-01-01 00:00+00') * 1e6)::int8, \
             (SELECT sum(hashtextextended(fact, 0)) FROM ( \
                SELECT concat(oid, ' ', xmin) FROM pg_publication UNION ALL \
                SELECT oid::text FROM pg_publication_rel UNION ALL SELECT {exceptions}::text UNION ALL \
                SELECT oid::text FROM {schemas} s UNION ALL \
                SELECT concat(oid, nspname) FROM pg_namespace UNION ALL \
                SELECT concat(inhrelid, ' ', xmin) FROM pg_inherits UNION ALL \
                SELECT concat(oid, ' ', xmin) FROM pg_class \
                WHERE oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence = 'p') AS facts (fact)), \
             EXISTS (SELECT FROM pg_replication_slots s WHERE slot_name = {} AND NOT {IS_INVALID})::text, ({TAKES_ANY_STANDBY})::text, ({})",
            literal(slot),
            SlotUse::query(slot))))?;
        let (mut last_digest, mut started_at): (Option<(String, String)>, _) = (None, None);
        let mut of_columns = String::new();
        let mut column_poll = Every::new(COLUMN_INTERVAL);
        loop {
            let reply = lock(&self.source).query("EXECUTE poll")?;
            if !reply.get::<bool>(3)? {
                self.slot_loss.raise();
                return Ok(());
            }
            if reply.get(4)? {
                return Err(standby_refusal(Side::Source).into_kind(ErrorKind::Transient));
            }
            let now = Moment { lsn: reply.get(0)?, time: reply.get(1)? };
            let started_at = *started_at.get_or_insert(now.time - INTERVAL.as_micros() as i64);
            let slot_use: Vec<SlotUse> =
                serde_json::from_str(&reply.get::<String>(5)?).map_err(Error::unexpected)?;
            self.measure_lag(
                now,
                started_at,
                slot_use.into_iter().next().unwrap_or_default(),
                metrics,
            );
            if column_poll.is_due() {
                of_columns = lock(&self.source).query(COLUMN_DIGEST)?.get(0)?;
            }
            let digest = Some((reply.get(2)?, of_columns.clone()));
            if digest != last_digest {
                self.refresh()?;
                last_digest = digest;
            }
            interrupt.sleep(INTERVAL)?;
        }
    }

    /// Until a commit or an idle moment tells more, the target is behind since `started_at` at least.
    fn measure_lag(&self, now: Moment, started_at: i64, slot_use: SlotUse, metrics: &Metrics) {
        let mut seen = lock(&self.seen);
        seen.wal_end = Some((now.lsn, now.time));
        seen.complete_at = seen.complete_at(seen.applied_lsn, None);
        let time = seen.complete_at.unwrap_or(started_at);
        metrics.set_lag(now, Moment { lsn: seen.applied_lsn, time });
        metrics.observations.add_reading(SourceReading {
            positions: Positions { source: now.lsn, applied: seen.applied_lsn },
            stream_lag_seconds: now.time.saturating_sub(time) as f64 / 1e6,
            sender_event: slot_use.sender_event,
            retention: slot_use.retention,
        });
    }
}

impl Seen {
    fn complete_at(&self, lsn: Lsn, commit_time: Option<i64>) -> Option<i64> {
        let idle_at = self.wal_end.filter(|&(wal_end, _)| wal_end <= lsn).map(|(_, time)| time);
        self.complete_at.max(commit_time).max(idle_at)
    }
}
