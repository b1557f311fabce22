//! Running a subscription: sessions, and the retries between them.

mod copying;
mod opening;
mod reconcile;
mod resume;
mod session;
pub mod stand_in;
mod streaming;

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use pgmi_wire::Lsn;
pub use reconcile::reconcile;
pub use resume::check_continuity;
use rustc_hash::FxHashSet;

use crate::apply::SpoolDir;
use crate::apply::StreamOptions;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::interrupt::{Interrupt, TICK, Task};
use crate::model::options::{RunOptions, Until};
use crate::pg::Connection;
use crate::pg::Endpoints;
use crate::schema::warnings::Warning;
use crate::store::tables::{State, TableState};
use crate::store::{Holder, Subscription, SubscriptionLock};
use crate::telemetry::Metrics;

const FIRST_DELAY: Duration = Duration::from_millis(100);
pub const MAX_DELAY: Duration = Duration::from_secs(5);
/// A session that lasts this long counts as having worked.
const STEADY: Duration = Duration::from_secs(30);
const RECORD_TIMEOUT: Duration = Duration::from_secs(2);

/// On whose behalf a runner replicates.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// `pgmi run`.
    Client,
    /// `cutover` or `resync`, while no client runs.
    StandIn,
    /// `verify`, while no client runs. It never empties a table.
    StandInForVerify,
}

impl Role {
    fn holder(self) -> Holder {
        if self == Self::Client { Holder::Client } else { Holder::StandIn }
    }

    fn check_may_empty(self, tables: &[TableState]) -> Result<()> {
        let would_be_emptied =
            |table: &&TableState| table.awaits_copy() && table.state != State::New;
        match tables.iter().find(would_be_emptied) {
            Some(table) if self == Self::StandInForVerify => Err(Error::stop(
                format!("{} needs a new copy, and verify does not empty a table", table.name),
                "start pgmi run, which copies it, then verify again",
            )),
            _ => Ok(()),
        }
    }
}

/// What lasts from one session to the next.
pub struct Supervisor {
    role: Role,
    endpoints: Endpoints,
    settings: RunOptions,
    metrics: Metrics,
    spool_dir: SpoolDir,
    lock: Option<SubscriptionLock>,
    options: StreamOptions,
    end_lsn: Option<Lsn>,
    /// The process that served the last session's stream.
    walsender: Option<i32>,
    /// Failures since the last progress.
    failures: u32,
    has_saved_state: bool,
    warned: FxHashSet<Warning>,
}

impl Supervisor {
    /// Takes the lease itself, unless it is given one.
    pub fn new(
        role: Role,
        endpoints: Endpoints,
        settings: RunOptions,
        metrics: &Metrics,
        lock: Option<SubscriptionLock>,
    ) -> Result<Self> {
        Ok(Self {
            spool_dir: SpoolDir::open(settings.spool_dir.as_deref())?,
            end_lsn: if let Some(Until::Lsn(lsn)) = settings.until { Some(lsn) } else { None },
            role,
            endpoints,
            settings,
            metrics: metrics.clone(),
            lock,
            options: StreamOptions::default(),
            walsender: None,
            failures: 0,
            has_saved_state: false,
            warned: FxHashSet::default(),
        })
    }

    /// Returns when the goal is reached. Without one, it only ever fails or is interrupted.
    pub fn run(mut self) -> Result<()> {
        let outcome = self.run_sessions();
        if self.keeps_running() && self.has_saved_state {
            self.tell_target(Subscription::record_exit);
        }
        outcome
    }

    fn keeps_running(&self) -> bool {
        self.role == Role::Client && self.settings.until.is_none()
    }

    fn warn_once(&mut self, warning: Warning) {
        if self.warned.insert(warning.clone()) {
            log::warn!("{}\n  fix: {}", warning.what, warning.fix);
        }
    }

    fn run_sessions(&mut self) -> Result<()> {
        let backoff =
            ExponentialBuilder::new().with_min_delay(FIRST_DELAY).with_max_delay(MAX_DELAY);
        let backoff = backoff.without_max_times();
        let (mut delays, mut failing_since) = (backoff.build(), None);
        loop {
            let (began, before) = (Instant::now(), self.work_done());
            let outcome = self.session();
            let was_steady = self.metrics.healthy.set(0) == 1 && began.elapsed() > STEADY;
            let Err(error) = outcome else { return Ok(()) };
            if was_steady || self.work_done() != before {
                (delays, failing_since, self.failures) = (backoff.build(), None, 0);
            }
            let delay = delays.next().unwrap_or(MAX_DELAY);
            match error.kind() {
                ErrorKind::Interrupted => return Err(error),
                ErrorKind::Fatal => {
                    self.record(&error);
                    return Err(error);
                }
                ErrorKind::Restart => {
                    log::info!("{error}; reconnecting");
                    self.endpoints.interrupt().sleep(delay / 10)?;
                }
                ErrorKind::Transient => {
                    self.record(&error);
                    let failing_for = failing_since.get_or_insert_with(Instant::now).elapsed();
                    let limit = self.settings.retry_for;
                    let left = limit.map_or(delay, |limit| limit.saturating_sub(failing_for));
                    let note = match limit.map(humantime::format_duration) {
                        Some(limit) if left.is_zero() => {
                            return Err(Error::stop(
                                format!("gave up after {limit}: {error}"),
                                "check that the server is up, and the host and port in --source and --target",
                            ));
                        }
                        Some(limit) => format!(", for up to {limit} in all"),
                        None => String::new(),
                    };
                    log::warn!("{error}; retrying in {:.1} s{note}", delay.min(left).as_secs_f64());
                    self.metrics.retries.inc();
                    self.failures += 1;
                    self.endpoints.interrupt().sleep(delay.min(left))?;
                }
            }
        }
    }

    fn work_done(&self) -> (u64, u64) {
        (self.metrics.transactions.get(), self.metrics.copied_tables.get())
    }

    /// Leaves the error on the target for `pgmi status`, if the target can be reached.
    fn record(&self, error: &Error) {
        if self.lock.as_ref().is_some_and(|lock| !lock.is_lost()) {
            let message = error.to_string();
            self.tell_target(move |target, slot| {
                Subscription::record_error(target, slot, &message)
            });
        }
    }

    /// Writes to the state over a new connection, even after a signal. It gives up soon.
    fn tell_target(
        &self,
        write: impl FnOnce(&mut Connection, &str) -> Result<()> + Send + 'static,
    ) {
        let (endpoints, began) = (self.endpoints.clone(), Instant::now());
        let task = Task::spawn(&Interrupt::default(), move |interrupt| {
            write(&mut endpoints.target.interrupted_by(&interrupt).connect()?, &endpoints.slot)
        });
        while !task.is_finished() && began.elapsed() < RECORD_TIMEOUT {
            std::thread::sleep(TICK / 10);
        }
    }
}
