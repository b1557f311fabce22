//! What `check` says of the first copy: its size, what it needs, and how long it will take.

use std::cmp::Reverse;
use std::time::Instant;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::forecast::{Forecast, StepSeconds};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::{Plugin, RunOptions};
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::TableRecord;
use pgmi_wire::internal::Compression;

use super::evaluation::StartPlan;
use super::trials::{LinkSpeed, Sample, time_indexing};
use crate::copy::{Measured, TablePlan, default_jobs};
use crate::pg::{Begin, Connection, Endpoints};
use crate::source::SourceInfo;
use crate::telemetry::Amount;

/// The largest tables are sampled, and the others are taken to be like them.
const SAMPLED_TABLES: usize = 3;
/// A sample is as large as the slower link carries in this time, within these limits.
const SAMPLE_SECONDS: f64 = 0.3;
const SAMPLE_BYTES: [u64; 2] = [256 << 10, 4 << 20];

pub struct CopyPlan {
    /// The largest come first.
    pub tables: Vec<(TableName, Amount)>,
    /// These are locked on the source, so they could not be measured.
    pub locked: Vec<TableName>,
    pub index_bytes: u64,
    pub wal: WalRate,
    pub source_link: LinkSpeed,
    pub target_link: LinkSpeed,
    pub jobs: usize,
    pub source_connections: usize,
    pub target_connections: usize,
    /// The error says why a trial could not be made.
    pub timing: Result<Timing>,
}

pub struct Timing {
    pub forecast: Forecast,
    pub wire_bytes: u64,
    pub sampled_bytes: u64,
}

/// In bytes a second.
pub struct WalRate {
    pub now: u64,
    pub measured_seconds: f64,
    /// Since the server's statistics were reset.
    pub average: Option<u64>,
}

impl WalRate {
    /// `earlier` was read at `then`.
    fn read(
        earlier: &SourceInfo,
        then: Instant,
        slot: &str,
        source: &mut Connection,
    ) -> Result<Self> {
        let bytes = SourceInfo::read(source, slot)?.wal_end.0.saturating_sub(earlier.wal_end.0);
        let measured_seconds = then.elapsed().as_secs_f64();
        let average = "SELECT (wal_bytes / greatest(extract(epoch FROM now() - stats_reset), 1))::int8 \
                       FROM pg_stat_wal WHERE stats_reset IS NOT NULL AND NOT pg_is_in_recovery()";
        let now = (bytes as f64 / measured_seconds) as u64;
        Ok(Self { now, measured_seconds, average: source.column(source.spell(average))?.pop() })
    }
}

impl CopyPlan {
    /// `None` if no table has to be copied. The plan's facts were read at `read_at`.
    pub fn make(
        start: StartPlan,
        read_at: Instant,
        endpoints: &Endpoints,
        options: &RunOptions,
    ) -> Result<Option<Self>> {
        let StartPlan { source: checked, target, transition, .. } = start;
        let awaits_copy =
            |oid: SourceOid| transition.tables().get(oid).is_some_and(TableRecord::awaits_copy);
        let listed: Vec<_> =
            checked.published.tables.iter().filter(|table| awaits_copy(table.oid())).collect();
        if listed.is_empty() {
            return Ok(None);
        }
        let mut source = checked.connection;
        let mut target = target.connection;
        target.silence_event_triggers()?;
        let source_link = LinkSpeed::from_source(&mut source)?;
        let target_link = LinkSpeed::to_target(&mut target)?;
        let jobs = options
            .subscription
            .copy_jobs
            .map_or_else(|| default_jobs(&mut source, &mut target), Ok)?;

        let mut reading = source.begin_read_only()?;
        reading.execute("SET LOCAL lock_timeout = '2s'")?;
        let oids: Vec<SourceOid> = listed.iter().map(|table| table.oid()).collect();
        let measured = Measured::read(&oids, &checked.published, &mut reading)?;
        let mut plans = Vec::new();
        let mut locked = Vec::new();
        for table in listed {
            measured
                .plan(table)
                .map_or_else(|_| locked.push(table.name.clone()), |plan| plans.push(plan));
        }
        plans.sort_by_key(|plan| Reverse(plan.total().bytes));
        let members: Vec<SourceOid> =
            plans.iter().flat_map(|plan| plan.table.fingerprint.oids()).collect();
        let of_indexes = "SELECT coalesce(sum(pg_relation_size(indexrelid)), 0) FROM pg_index WHERE indrelid = ANY ($1)";
        let index_bytes = reading.query(bind!(of_indexes, members))?.get(0)?;

        let slower = source_link.bytes_per_second.min(target_link.bytes_per_second);
        let sample_bytes =
            ((slower * SAMPLE_SECONDS) as u64).clamp(SAMPLE_BYTES[0], SAMPLE_BYTES[1]);
        let sampled = plans.iter().filter(|plan| plan.can_be_split).take(SAMPLED_TABLES);
        let samples: Result<Vec<(&TablePlan, Sample)>> = sampled
            .map(|plan| {
                Ok((
                    plan,
                    Sample::read(plan, &measured.types, sample_bytes, (&mut reading, source_link))?,
                ))
            })
            .collect();
        drop(reading);
        let known = samples.as_deref().unwrap_or_default();
        let tables: Vec<(TableName, Amount)> =
            plans.iter().map(|plan| (plan.table.name.clone(), amount_of(plan, known))).collect();
        let is_compressed = checked.info.export_schema.is_some() || endpoints.relay.is_some();
        let trial = CopyTrial {
            plans: &plans,
            index_bytes,
            source_link,
            target_link,
            jobs,
            compression: is_compressed.then_some(options.compression),
            max_rate: options.subscription.max_rate,
        };
        Ok(Some(Self {
            timing: samples.and_then(|samples| trial.time(&samples, &mut target)),
            wal: WalRate::read(&checked.info, read_at, &endpoints.slot, &mut source)?,
            tables,
            locked,
            index_bytes,
            source_link,
            target_link,
            jobs,
            // The stream has two, and one more for pgoutput's types. A copy's snapshot has two.
            source_connections: 4 + usize::from(checked.plugin == Plugin::Pgoutput) + 2 * jobs,
            // The stream has four beside those of its jobs, and a copy has two.
            target_connections: 6 + options.budget.apply_jobs + 3 * jobs,
        }))
    }
}

/// A sample tells the number of rows better than a guess does, but not better than ANALYZE.
fn amount_of(plan: &TablePlan, samples: &[(&TablePlan, Sample)]) -> Amount {
    let total = plan.total();
    let own =
        samples.iter().find(|(own, _)| own.table.oid() == plan.table.oid() && !plan.has_statistics);
    let rows = own.map(|(_, sample)| {
        sample.rows.len() as f64 * total.bytes as f64 / sample.table_bytes as f64
    });
    Amount { rows: rows.map_or(total.rows, |rows| rows as u64), ..total }
}

struct CopyTrial<'a> {
    plans: &'a [TablePlan],
    index_bytes: u64,
    source_link: LinkSpeed,
    target_link: LinkSpeed,
    jobs: usize,
    /// `None` if the rows cross the link as they are.
    compression: Option<Compression>,
    max_rate: Option<u64>,
}

impl CopyTrial<'_> {
    fn time(&self, samples: &[(&TablePlan, Sample)], target: &mut Connection) -> Result<Timing> {
        if samples.is_empty() {
            return Err(Error::fatal("no table can be read in parts"));
        }
        let total_bytes: u64 = self.plans.iter().map(|plan| plan.total().bytes).sum();
        let bytes_of_sampled: u64 = samples.iter().map(|(plan, _)| plan.total().bytes).sum();
        let mut steps = StepSeconds {
            indexing: self.index_bytes as f64 * time_indexing(target, self.target_link)?,
            pacing: self.max_rate.map_or(0.0, |rate| total_bytes as f64 / rate as f64),
            ..StepSeconds::default()
        };
        let mut wire_bytes = 0.0;
        for (plan, sample) in samples {
            let scale = plan.total().bytes as f64 / sample.table_bytes as f64 * total_bytes as f64
                / bytes_of_sampled as f64;
            let plain_bytes = sample.rows.copy_tuples().len();
            let (sent_bytes, compressing) = self
                .compression
                .map_or(Ok((plain_bytes, 0.0)), |compression| sample.compress(compression))?;
            wire_bytes += scale * sent_bytes as f64;
            steps.reading += scale * (sample.reading_seconds + compressing);
            steps.target_link += scale * plain_bytes as f64 / self.target_link.bytes_per_second;
            steps.loading += scale * sample.time_loading(target, self.target_link)?;
        }
        steps.source_link = wire_bytes / self.source_link.bytes_per_second;
        log::debug!("the copy's steps: {steps:?}");
        let round_trips = (self.source_link.round_trip + self.target_link.round_trip).as_secs_f64();
        Ok(Timing {
            forecast: Forecast::of(steps, self.plans.len(), self.jobs, round_trips),
            wire_bytes: wire_bytes as u64,
            sampled_bytes: samples.iter().map(|(_, sample)| sample.table_bytes).sum(),
        })
    }
}
