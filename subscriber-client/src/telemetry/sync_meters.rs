//! The progress of each table that is being synced, and of all of them together.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::progress::{SyncPhase, SyncProgress};
use pgmi_core::model::sql::TableName;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

use super::moment::Moment;
use crate::pg::lock;

/// Rows, and the bytes that they take on the source.
#[derive(Debug, Clone, Copy, Default)]
pub struct Amount {
    pub rows: u64,
    pub bytes: u64,
}

impl Amount {
    fn add(&mut self, other: Self) {
        (self.rows, self.bytes) = (self.rows + other.rows, self.bytes + other.bytes);
    }
}

#[derive(Debug, Default)]
struct MeterState {
    phase: SyncPhase,
    /// Its rows are from the source's statistics.
    total: Amount,
    /// What was there when this attempt began, and that with all that has committed since.
    resumed: Amount,
    committed: Amount,
    uncommitted_rows: u64,
    began: Option<Instant>,
    queue_bytes: u64,
}

/// A state's figures, in a form that can be added up.
#[derive(Debug, Clone, Copy, Default)]
struct Reading {
    done: Amount,
    estimated: Amount,
    resumed: Amount,
    began: Option<Instant>,
    queue_bytes: u64,
}

impl MeterState {
    /// The rows that have been copied tell better than statistics how many the rest of the table has.
    fn reading(&self) -> Reading {
        let Self { total, committed, resumed, began, queue_bytes, .. } = *self;
        let sample = if committed.bytes > 0 { committed } else { total };
        let rows_per_byte = sample.rows as f64 / sample.bytes.max(1) as f64;
        let bytes_left = total.bytes.saturating_sub(committed.bytes);
        let uncommitted = (self.uncommitted_rows as f64 / rows_per_byte) as u64;
        let done = Amount {
            rows: committed.rows + self.uncommitted_rows,
            bytes: total.bytes - bytes_left + uncommitted.min(bytes_left / 100 * 99),
        };
        let rows = done.rows.max(committed.rows + (bytes_left as f64 * rows_per_byte) as u64);
        Reading { done, estimated: Amount { rows, ..total }, resumed, began, queue_bytes }
    }
}

impl Reading {
    fn add(&mut self, other: Self) {
        self.done.add(other.done);
        self.estimated.add(other.estimated);
        self.resumed.add(other.resumed);
        self.began = self.began.into_iter().chain(other.began).min();
        self.queue_bytes += other.queue_bytes;
    }

    fn progress(self, phase: SyncPhase) -> SyncProgress {
        let Self { done, estimated, resumed, began, queue_bytes } = self;
        let new_bytes = done.bytes.saturating_sub(resumed.bytes) as f64;
        let seconds = (began.filter(|_| phase == SyncPhase::Copying && new_bytes > 0.0))
            .map(|began| began.elapsed().as_secs_f64());
        let bytes_left = estimated.bytes.saturating_sub(done.bytes) as f64;
        SyncProgress {
            phase,
            rows: done.rows,
            estimated_rows: estimated.rows,
            bytes: done.bytes,
            estimated_bytes: estimated.bytes,
            rows_per_second: seconds
                .map(|seconds| (done.rows.saturating_sub(resumed.rows) as f64 / seconds) as u64),
            seconds_left: seconds.map(|seconds| (seconds * bytes_left / new_bytes).ceil() as u64),
            queue_bytes,
        }
    }
}

/// One table's. Clones share their values.
#[derive(Debug, Clone, Default)]
pub struct SyncMeter(Arc<Mutex<MeterState>>);

impl SyncMeter {
    pub fn set_phase(&self, phase: SyncPhase) {
        lock(&self.0).phase = phase;
    }

    /// For an attempt that begins with `resumed` already on the target.
    pub fn set_size(&self, total: Amount, resumed: Amount) {
        let mut state = lock(&self.0);
        let phase = state.phase;
        let queue_bytes = state.queue_bytes;
        *state = MeterState {
            phase,
            total,
            resumed,
            committed: resumed,
            queue_bytes,
            ..MeterState::default()
        };
    }

    /// The rate is measured from the first call.
    pub fn request_rows(&self) {
        lock(&self.0).began.get_or_insert_with(Instant::now);
    }

    pub fn load_rows(&self, rows: u64) {
        lock(&self.0).uncommitted_rows += rows;
    }

    /// Ends a transaction that has loaded these rows. It has no `bytes` if it rolled back.
    pub fn end_chunk(&self, rows: u64, bytes: Option<u64>) {
        let mut state = lock(&self.0);
        state.uncommitted_rows = state.uncommitted_rows.saturating_sub(rows);
        bytes.into_iter().for_each(|bytes| state.committed.add(Amount { rows, bytes }));
    }

    pub fn progress(&self) -> SyncProgress {
        let state = lock(&self.0);
        state.reading().progress(state.phase)
    }
}

#[derive(Debug, Default)]
struct Tables {
    meters: BTreeMap<SourceOid, (TableName, SyncMeter)>,
    /// The tables that have finished while others go on, so that the total does not fall back.
    finished: Reading,
    oldest_queued: Option<Moment>,
}

/// Clones share their values.
#[derive(Debug, Clone, Default)]
pub struct SyncMeters(Arc<Mutex<Tables>>);

impl SyncMeters {
    /// The table's meter, which is made if it has none.
    pub fn meter(&self, table: SourceOid, name: &TableName) -> SyncMeter {
        let mut tables = lock(&self.0);
        let entry =
            tables.meters.entry(table).or_insert_with(|| (name.clone(), SyncMeter::default()));
        entry.0.clone_from(name);
        entry.1.clone()
    }

    pub fn remove(&self, table: SourceOid) {
        let mut tables = lock(&self.0);
        if let Some((_, meter)) = tables.meters.remove(&table) {
            let reading = lock(&meter.0).reading();
            tables.finished.add(Reading { estimated: reading.done, queue_bytes: 0, ..reading });
        }
        if tables.meters.is_empty() {
            *tables = Tables::default();
        }
    }

    pub fn set_queue(&self, oldest: Option<Moment>, bytes_of: impl Fn(SourceOid) -> u64) {
        let mut tables = lock(&self.0);
        tables.oldest_queued = oldest.filter(|_| !tables.meters.is_empty());
        for (&table, (_, meter)) in &tables.meters {
            lock(&meter.0).queue_bytes = bytes_of(table);
        }
    }

    pub(super) fn oldest_queued(&self) -> Option<Moment> {
        lock(&self.0).oldest_queued
    }

    pub fn each(&self) -> Vec<(SourceOid, TableName, SyncProgress)> {
        let tables = lock(&self.0);
        (tables.meters.iter())
            .map(|(&oid, (name, meter))| (oid, name.clone(), meter.progress()))
            .collect()
    }

    /// How many tables are being synced, and their progress together. `None` if there is none.
    pub(super) fn total(&self) -> Option<(usize, SyncProgress)> {
        let tables = lock(&self.0);
        let mut total = tables.finished;
        let mut phases = Vec::new();
        for (_, meter) in tables.meters.values() {
            let state = lock(&meter.0);
            total.add(state.reading());
            phases.push(state.phase);
        }
        let phase = SyncPhase::ALL.into_iter().find(|phase| phases.contains(phase))?;
        Some((phases.len(), total.progress(phase)))
    }
}

type Figure = fn(&SyncProgress) -> Option<u64>;

const GAUGES: [(&str, &str, Figure); 7] = [
    ("sync_rows", "Rows of the table that are copied", |p| Some(p.rows)),
    ("sync_estimated_rows", "Rows that the table is expected to have", |p| Some(p.estimated_rows)),
    ("sync_bytes", "How much of the source's table is copied", |p| Some(p.bytes)),
    ("sync_estimated_bytes", "Size of the source's table", |p| Some(p.estimated_bytes)),
    ("sync_rows_per_second", "Rate of the copy", |p| p.rows_per_second),
    ("sync_seconds_left", "Time until the rows are copied", |p| p.seconds_left),
    ("sync_queue_bytes", "Size of the changes that wait for the table", |p| Some(p.queue_bytes)),
];

impl Collector for SyncMeters {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let tables = self.each();
        let labels =
            |name: &TableName| vec![("schema", name.schema.clone()), ("table", name.name.clone())];
        let help = "1 for the phase that the table's sync is in";
        let mut family = encoder.encode_descriptor("sync_phase", help, None, MetricType::Gauge)?;
        for (_, name, progress) in &tables {
            let labels = [labels(name), vec![("phase", progress.phase.name().to_owned())]].concat();
            ConstGauge::new(1).encode(family.encode_family(&labels)?)?;
        }
        for (metric, help, figure) in GAUGES {
            let mut family = encoder.encode_descriptor(metric, help, None, MetricType::Gauge)?;
            for (_, name, progress) in &tables {
                if let Some(value) = figure(progress) {
                    ConstGauge::new(value).encode(family.encode_family(&labels(name))?)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_follows_the_rows_and_nothing_reads_as_done_before_it_commits() {
        let amount = |(rows, bytes)| Amount { rows, bytes };
        // The statistics, what has committed, the rows in flight; then rows, their estimate, and bytes.
        for (total, committed, uncommitted_rows, expected) in [
            ((100, 1000), (0, 0), 0, (0, 100, 0)),
            ((100, 1000), (0, 0), 50, (50, 100, 500)),
            ((100, 1000), (0, 0), 900, (900, 900, 990)),
            ((100, 1000), (400, 500), 0, (400, 800, 500)),
            ((0, 1000), (0, 500), 0, (0, 0, 500)),
            ((100, 1000), (70, 1000), 0, (70, 70, 1000)),
        ] {
            let total = amount(total);
            let committed = amount(committed);
            let reading =
                MeterState { total, committed, uncommitted_rows, ..MeterState::default() }
                    .reading();
            assert_eq!((reading.done.rows, reading.estimated.rows, reading.done.bytes), expected);
        }
    }
}
