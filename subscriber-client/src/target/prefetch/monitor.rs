//! The thread that samples what the target's backends wait for, and starts and ends the jobs.

use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pgmi_core::model::budget::share_of_connections;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql;
use pgmi_core::plan::prefetch_depth::{Backends, PrefetchDepth, Sample};
use serde::Deserialize;

use super::job::{self, JobSetup};
use crate::pg::{Connection, Every, Interrupt, Task, free_connections};
use crate::telemetry::is_forced;

/// A writer whose statements are answered sooner than this has nothing to gain, and is not worth a sample.
const SLOW_WRITE: Duration = Duration::from_millis(20);
const BETWEEN_SAMPLES: Duration = Duration::from_millis(40);
const BETWEEN_ALERT_SAMPLES: Duration = Duration::from_millis(4);
const BETWEEN_COUNTS_OF_ROOM: Duration = Duration::from_secs(1);
const CONNECTION_KEPT_FOR: Duration = Duration::from_secs(10);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// Any role sees this of its own backends. One that waits for a page which another is reading counts as reading it.
const SAMPLE: &str = "PREPARE sample (int4[]) AS SELECT pid, tuples_processed AS copied_rows, \
        coalesce(lower(wait_event) IN ('datafileread', 'bufferio', 'aioiocompletion', 'aioiouringexecution'), false) AS is_reading \
    FROM pg_stat_get_activity(NULL) LEFT JOIN pg_stat_progress_copy USING (pid) \
    WHERE pid = ANY ($1) AND wait_event_type IS DISTINCT FROM 'Client'";

#[derive(Deserialize)]
struct BusyBackend {
    pid: i32,
    is_reading: bool,
    copied_rows: Option<u64>,
}

struct RunningJob {
    /// It is 0 until the job has a connection.
    pid: Arc<AtomicI32>,
    task: Task<()>,
}

struct Monitor<'a> {
    setup: &'a JobSetup,
    interrupt: &'a Interrupt,
    connection: Connection,
    jobs: Vec<RunningJob>,
}

/// Ends only when it is interrupted. It has a connection only while some writer is slow, and for a while after that.
pub(super) fn run(setup: &JobSetup, most_jobs: usize, interrupt: &Interrupt) -> Result<()> {
    loop {
        interrupt.wait_until(SLOW_WRITE, || {
            Ok(is_forced("prefetch") || !setup.feeds.busy_writers(SLOW_WRITE).is_empty())
        })?;
        let connection = setup.target.interrupted_by(interrupt).connect();
        let outcome = connection.and_then(|connection| {
            Monitor { setup, interrupt, connection, jobs: Vec::new() }.watch(most_jobs)
        });
        setup.metrics.prefetch_jobs.set(0);
        if let Err(error) = outcome {
            interrupt.check()?;
            log::debug!("prefetch rests: {error}");
            interrupt.sleep(REST_AFTER_FAILURE)?;
        }
    }
}

impl Monitor<'_> {
    fn watch(&mut self, most_jobs: usize) -> Result<()> {
        self.connection.execute(SAMPLE)?;
        let mut room = self.room_for_jobs()?;
        let mut counts_of_room = Every::new(BETWEEN_COUNTS_OF_ROOM);
        let mut depth = PrefetchDepth::default();
        let mut sampled_at = Instant::now();
        let mut needed_at = sampled_at;
        let mut rows = self.setup.metrics.prefetched_rows.get();
        while depth.jobs() > 0 || needed_at.elapsed() < CONNECTION_KEPT_FOR {
            if counts_of_room.is_due() {
                room = self.room_for_jobs()?;
            }
            let writers = self.setup.feeds.busy_writers(if depth.is_alert() {
                Duration::ZERO
            } else {
                SLOW_WRITE
            });
            let mut sample = self.sample(&writers)?;
            let now = Instant::now();
            sample.elapsed = now - std::mem::replace(&mut sampled_at, now);
            let rows_before =
                std::mem::replace(&mut rows, self.setup.metrics.prefetched_rows.get());
            sample.rows = rows - rows_before;
            if !writers.is_empty() {
                needed_at = now;
            }
            depth.observe(sample, room.min(most_jobs));
            self.keep_running(if is_forced("prefetch") { 2 } else { depth.jobs() })?;
            let is_alert = depth.is_alert() && needed_at.elapsed() < BETWEEN_SAMPLES;
            self.interrupt.sleep(if is_alert { BETWEEN_ALERT_SAMPLES } else { BETWEEN_SAMPLES })?;
        }
        Ok(())
    }

    /// It fails if there is none, so that this connection is given up too.
    fn room_for_jobs(&mut self) -> Result<usize> {
        let free = free_connections(&mut self.connection)?;
        match share_of_connections(free + 1 + self.job_pids().len()) {
            0 | 1 => Err(Error::transient("the target has too few connections to spare")),
            room => Ok(room - 1),
        }
    }

    fn job_pids(&self) -> Vec<i32> {
        self.jobs.iter().map(|job| job.pid.load(Relaxed)).filter(|&pid| pid != 0).collect()
    }

    fn sample(&mut self, writers: &[(i32, u64)]) -> Result<Sample> {
        let jobs = self.job_pids();
        let mut sample = Sample { connected: jobs.len(), ..Sample::default() };
        if writers.is_empty() {
            return Ok(sample);
        }
        let pids = sql::list(writers.iter().map(|(pid, _)| pid).chain(&jobs));
        for backend in self
            .connection
            .query(&format!("EXECUTE sample(ARRAY[{pids}])"))?
            .records::<BusyBackend>()?
        {
            let writer = writers.iter().find(|(pid, _)| *pid == backend.pid);
            writer.into_iter().for_each(|&writer| {
                self.setup.feeds.set_copy_progress(writer, backend.copied_rows)
            });
            let Backends { busy, reading } =
                if writer.is_some() { &mut sample.writers } else { &mut sample.jobs };
            *busy += 1;
            *reading += u32::from(backend.is_reading);
        }
        Ok(sample)
    }

    /// It fails if a job has lost its connection, or could not get one.
    fn keep_running(&mut self, wanted: usize) -> Result<()> {
        if let Some(ended) = self.jobs.extract_if(.., |job| job.task.is_finished()).next() {
            ended.task.join()?;
        }
        if wanted != self.jobs.len() {
            log::debug!("prefetching over {wanted} connection(s)");
            self.setup.metrics.prefetch_jobs.set(wanted as i64);
        }
        self.end_jobs_after(wanted);
        self.jobs.resize_with(wanted, || {
            let pid = Arc::new(AtomicI32::new(0));
            let own_pid = pid.clone();
            let setup = self.setup.clone();
            RunningJob {
                pid,
                task: Task::spawn(self.interrupt, move |own| job::run(&setup, &own_pid, &own)),
            }
        });
        Ok(())
    }

    /// All are interrupted before any is waited for.
    fn end_jobs_after(&mut self, kept: usize) {
        if self.jobs.len() > kept {
            self.jobs[kept..].iter().for_each(|job| job.task.interrupt());
            self.setup.feeds.wake_jobs();
            self.jobs.truncate(kept);
        }
    }
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        self.end_jobs_after(0);
    }
}
