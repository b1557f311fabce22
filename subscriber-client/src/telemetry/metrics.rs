//! The counters that the work updates, and that progress and Prometheus read.

use std::ops::AddAssign;
use std::sync::atomic::AtomicU64;

use pgmi_wire::RowChanges;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

type Position = Gauge<u64, AtomicU64>;

/// What a target transaction did. It counts once the transaction commits.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    /// By operation.
    pub rows: [u64; 3],
    pub row_bytes: u64,
    pub transactions: u64,
    pub conflicts: u64,
    pub missing_rows: u64,
}

impl Tally {
    pub fn add_rows(&mut self, changes: &RowChanges) {
        let rows = changes.rows();
        match changes.only_operation() {
            Some(operation) => self.rows[operation as usize] += rows.len() as u64,
            None => changes.iter().for_each(|(operation, _)| self.rows[operation as usize] += 1),
        }
        self.row_bytes += rows.copy_tuples().len() as u64;
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.rows.iter_mut().zip(other.rows).for_each(|(sum, rows)| *sum += rows);
        self.row_bytes += other.row_bytes;
        self.transactions += other.transactions;
        self.conflicts += other.conflicts;
        self.missing_rows += other.missing_rows;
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
    pub retries: Counter,
    pub replays: Counter,
    pub early_applies: Counter,
    pub early_rollbacks: Counter,
    pub healthy: Gauge,
    pub lag_bytes: Position,
    pub lag_seconds: Gauge<f64, AtomicU64>,
    /// The value that `copied_rows` should reach, or 0 while no copy runs.
    pub copy_estimate: Position,
    pub position: Position,
    /// Where the stream is to end, or 0.
    pub end_lsn: Position,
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
    }

    /// Counts a CopyData message from the source, with the header that libpq strips.
    pub fn count_message(&self, message: &[u8]) {
        const ENVELOPE_BYTES: u64 = 5;
        self.wire_bytes.inc_by(message.len() as u64 + ENVELOPE_BYTES);
    }

    pub fn expect_copy_of(&self, rows: u64) {
        self.copy_estimate.set(self.copied_rows.get() + rows + 1);
    }

    pub fn end_copy(&self) {
        self.copy_estimate.set(0);
    }

    pub fn applied_rows(&self) -> u64 {
        self.rows.iter().map(Counter::get).sum()
    }

    /// The slot is the only label. Its name holds only letters, digits and underscores.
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
            ("retries", "Sessions that failed and were retried", &self.retries),
            ("replays", "Commit groups that were retried serially", &self.replays),
            ("early_applies", "Transactions loaded before their commit", &self.early_applies),
            ("early_rollbacks", "Early loads that were rolled back", &self.early_rollbacks),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register("healthy", "1 while copying or streaming", self.healthy.clone());
        registry.register("lag_bytes", "Source WAL not yet applied", self.lag_bytes.clone());
        registry.register("lag_seconds", "How far the target is behind", self.lag_seconds.clone());
        registry
    }
}
