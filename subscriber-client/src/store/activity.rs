//! The row of `pgmi.activity`, by which a running client tells `pgmi status` what it waits for and how fast it goes.

use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::activity::{Activity, Backend};
use pgmi_core::model::error::Result;
use pgmi_core::model::query::Json;

use super::locks::LockKind;
use crate::pg::{Connection, waits_for_worker};
use crate::telemetry::Metrics;

/// A report is stored no more often than the first, and at least as often as the second.
const BETWEEN_CHANGED_REPORTS: Duration = Duration::from_secs(1);
const BETWEEN_EQUAL_REPORTS: Duration = Duration::from_secs(5);
/// A sample reads all the locks of the server. After it, this many times its duration pass, up to the time between reports.
const REST_FACTOR: u32 = 50;
const MAX_AGE: &str = "15 s";

/// `None` unless the process that holds the subscription has reported.
pub fn load(target: &mut Connection, slot: &str) -> Result<Option<Activity>> {
    let query = format!(
        "SELECT CASE WHEN reported_at > now() - interval '{MAX_AGE}' THEN report END FROM pgmi.activity \
         WHERE slot = $1 AND pid IN ({})",
        LockKind::Subscription.holders()
    );
    let reports: Vec<Option<Activity>> = target.column(bind!(query, slot))?;
    Ok(reports.into_iter().next().map(|report| report.unwrap_or_else(Activity::of_silent_client)))
}

/// When the running client connected. `None` if there is none, or if this role may not see that.
pub fn connected_at(target: &mut Connection, slot: &str) -> Result<Option<String>> {
    let query = format!(
        "SELECT backend_start::text FROM pg_stat_activity WHERE backend_start IS NOT NULL AND pid IN ({})",
        LockKind::Subscription.holders()
    );
    Ok(target.column(bind!(query, slot))?.pop())
}

/// It works on the connection of the heartbeat, which goes on while every other one is blocked.
pub(super) struct ActivityReporter {
    slot: String,
    metrics: Metrics,
    /// The position at the last sample.
    position: u64,
    has_table: bool,
    stored: Option<Activity>,
    stored_at: Instant,
    next_sample: Instant,
}

impl ActivityReporter {
    pub fn new(slot: &str, metrics: &Metrics) -> Self {
        Self {
            slot: slot.to_owned(),
            metrics: metrics.clone(),
            position: 0,
            has_table: false,
            stored: None,
            stored_at: Instant::now(),
            next_sample: Instant::now(),
        }
    }

    /// It fails only if the connection has.
    pub fn take_turn(&mut self, target: &mut Connection) -> Result<()> {
        let began = Instant::now();
        if began < self.next_sample {
            return Ok(());
        }
        let sample = self.sample(target);
        self.next_sample = began + BETWEEN_CHANGED_REPORTS.min(began.elapsed() * REST_FACTOR);
        match sample.and_then(|activity| self.store(activity, target)) {
            Err(error) if error.server().is_some_and(|error| !error.ends_session) => {
                log::debug!("cannot report what apply waits for: {error}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn sample(&mut self, target: &mut Connection) -> Result<Activity> {
        let observations = &self.metrics.observations;
        let position = self.metrics.position.get();
        let has_moved = std::mem::replace(&mut self.position, position) != position;
        let phase = observations.phase();
        let pids = observations.waits.backend_pids();
        // A stream that keeps up costs the target no query.
        let mut backends: Vec<Backend> = Vec::new();
        if !pids.is_empty() && (!has_moved || observations.is_lagging()) {
            let query = include_str!("awaited_backends.sql")
                .replace("WAITS_FOR_WORKER", &waits_for_worker("own.pid", target)?);
            backends = target.select(bind!(query, pids))?;
        }
        Ok(observations.conclude(&phase, &backends))
    }

    fn store(&mut self, activity: Activity, target: &mut Connection) -> Result<()> {
        let is_same = self.stored.as_ref() == Some(&activity);
        if self.stored_at.elapsed()
            < if is_same { BETWEEN_EQUAL_REPORTS } else { BETWEEN_CHANGED_REPORTS }
        {
            return Ok(());
        }
        self.stored_at = Instant::now();
        self.has_table =
            self.has_table || target.holds("to_regclass('pgmi.activity') IS NOT NULL")?;
        if !self.has_table {
            return Ok(());
        }
        let report = self.stored.insert(activity);
        // The heartbeat must wait neither for a lock nor for a standby.
        let settings = "SELECT set_config('lock_timeout', '100ms', true), set_config('synchronous_commit', 'off', true)";
        let statement = bind!(
            "INSERT INTO pgmi.activity SELECT slot, pg_backend_pid(), now(), $2 FROM pgmi.subscription WHERE slot = $1 \
             ON CONFLICT (slot) DO UPDATE SET (pid, reported_at, report) = (excluded.pid, excluded.reported_at, excluded.report)",
            self.slot,
            Json(&*report)
        );
        target.run_all([settings.into(), statement]).map(drop)
    }
}
