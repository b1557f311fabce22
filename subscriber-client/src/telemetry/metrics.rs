//! The counters that the work updates, and that progress and Prometheus read.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pgmi_core::model::tally::Tally;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::moment::Moment;
use super::observations::Observations;
use super::sync_meters::SyncMeters;
use crate::pg::lock;

type PositionGauge = Gauge<u64, AtomicU64>;

/// A lag that has not been measured for this long is taken to grow with the time.
const MAX_LAG_AGE: Duration = Duration::from_secs(3);

/// The last measurement: the seconds for all tables, and for those that stream.
struct Lag {
    at: Instant,
    seconds: Option<[f64; 2]>,
}

impl Default for Lag {
    fn default() -> Self {
        Self { at: Instant::now(), seconds: None }
    }
}

/// Clones share their values.
#[derive(Clone, Default)]
pub struct Metrics {
    pub rows: [Counter; 3],
    pub copied_rows: Counter,
    pub copied_tables: Counter,
    pub received_rows: Counter,
    pub row_bytes: Counter,
    pub wire_bytes: Counter,
    pub transactions: Counter,
    pub conflicts: Counter,
    pub missing_rows: Counter,
    pub ddl_statements: Counter,
    pub retries: Counter,
    pub replays: Counter,
    pub early_applies: Counter,
    pub early_rollbacks: Counter,
    pub shared_commits: Counter,
    pub prefetched_rows: Counter,
    pub prefetch_jobs: Gauge,
    pub schema_differences: Gauge,
    pub healthy: Gauge,
    /// 1 from the moment that every table has had its first copy.
    pub has_copied: Gauge,
    pub lag_bytes: PositionGauge,
    lag_seconds: [Gauge<f64, AtomicU64>; 2],
    lag: Arc<Mutex<Lag>>,
    pub syncs: SyncMeters,
    pub observations: Observations,
    pub position: PositionGauge,
    /// Where the stream is to end, or 0.
    pub end_lsn: PositionGauge,
}

impl Metrics {
    pub fn record(&self, tally: &Tally) {
        for (counter, rows) in self.rows.iter().zip(tally.rows) {
            counter.inc_by(rows);
        }
        self.row_bytes.inc_by(tally.row_bytes);
        self.transactions.inc_by(tally.transactions);
        self.conflicts.inc_by(tally.conflicts);
        self.missing_rows.inc_by(tally.missing_rows);
        self.ddl_statements.inc_by(tally.ddl_statements);
    }

    /// Counts a CopyData message from the source, with the header that libpq strips.
    pub fn count_message(&self, message: &[u8]) {
        const ENVELOPE_BYTES: u64 = 5;
        self.wire_bytes.inc_by(message.len() as u64 + ENVELOPE_BYTES);
    }

    /// `applied` is how far the stream is. A change that waits in the queue counts as not applied.
    pub fn set_lag(&self, now: Moment, applied: Moment) {
        let oldest = self.syncs.oldest_queued().unwrap_or(applied);
        self.lag_bytes.set(now.lsn.0.saturating_sub(applied.lsn.min(oldest.lsn).0));
        let since = [applied.time.min(oldest.time), applied.time];
        let seconds = since.map(|time| now.time.saturating_sub(time).max(0) as f64 / 1e6);
        *lock(&self.lag) = Lag { at: Instant::now(), seconds: Some(seconds) };
    }

    /// Call it before the gauges are read.
    pub(super) fn renew_lag(&self) {
        let Lag { at, seconds } = *lock(&self.lag);
        let is_current = seconds.is_some() && at.elapsed() < MAX_LAG_AGE;
        let unmeasured = if is_current { 0.0 } else { at.elapsed().as_secs_f64() };
        for (gauge, seconds) in self.lag_seconds.iter().zip(seconds.unwrap_or_default()) {
            gauge.set(seconds + unmeasured);
        }
    }

    pub fn applied_rows(&self) -> u64 {
        self.rows.iter().map(Counter::get).sum()
    }

    /// The library escapes the values of labels.
    pub(super) fn registry(&self, slot: &str) -> Registry {
        let labels = [("slot".into(), slot.to_owned().into())];
        let mut registry = Registry::with_prefix_and_labels("pgmi", labels.into_iter());
        let [inserted, updated, deleted] = &self.rows;
        for (name, help, counter) in [
            ("inserted_rows", "Rows inserted from the stream", inserted),
            ("updated_rows", "Rows updated from the stream", updated),
            ("deleted_rows", "Rows deleted from the stream", deleted),
            ("copied_rows", "Rows loaded by table copies", &self.copied_rows),
            ("copied_tables", "Table copies that finished", &self.copied_tables),
            ("row_bytes", "Size of all those rows as binary COPY", &self.row_bytes),
            ("wire_bytes", "Bytes of rows and keepalives from the source", &self.wire_bytes),
            ("transactions", "Source transactions applied", &self.transactions),
            ("conflicts", "Conflicts that --on-conflict resolved", &self.conflicts),
            ("missing_rows", "Updates and deletes that found no row", &self.missing_rows),
            ("ddl_statements", "DDL statements run on the target", &self.ddl_statements),
            ("retries", "Sessions that failed and were retried", &self.retries),
            ("replays", "Commit groups that were retried serially", &self.replays),
            ("early_applies", "Transactions loaded before their commit", &self.early_applies),
            ("early_rollbacks", "Early loads that were rolled back", &self.early_rollbacks),
            ("shared_commits", "Commit groups that --apply-jobs shared", &self.shared_commits),
            (
                "prefetched_rows",
                "Rows whose pages were read ahead of their write",
                &self.prefetched_rows,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register("healthy", "1 while copying or streaming", self.healthy.clone());
        registry.register(
            "prefetch_jobs",
            "Connections that prefetch now",
            self.prefetch_jobs.clone(),
        );
        registry.register(
            "schema_differences",
            "How many differences the last comparison of the schemas found",
            self.schema_differences.clone(),
        );
        registry.register("lag_bytes", "Source WAL not yet applied", self.lag_bytes.clone());
        let [of_all, of_stream] = self.lag_seconds.clone();
        registry.register("lag_seconds", "How far the target is behind", of_all);
        registry.register("stream_lag_seconds", "The same for the streaming tables", of_stream);
        registry.register_collector(Box::new(self.syncs.clone()));
        registry.register_collector(Box::new(self.observations.clone()));
        registry
    }
}
