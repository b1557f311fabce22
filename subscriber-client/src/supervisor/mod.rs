//! Running a subscription: sessions, and the retries between them.

mod comparisons;
pub mod cutover;
mod ddl;
mod head_start;
mod inspect;
mod late_publications;
mod loops;
mod map_check;
mod opening;
mod plugin_choice;
mod publication_switch;
mod reconcile;
mod resume;
mod retry;
mod schema_copy;
mod session;
mod slot_claim;
pub mod stand_in;
mod streaming;
mod syncing;
mod table_list;
pub mod verify;

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use humantime::format_duration;
use pgmi_wire::Lsn;
use rustc_hash::FxHashSet;

pub use self::loops::check_no_loop;
pub use self::map_check::check_map;
pub use self::reconcile::Notice;
pub use self::resume::check_continuity;
use self::retry::Decision;
use self::session::{Descriptions, SessionEnd};
pub use self::slot_claim::check_slot_owner;
pub use self::table_list::{TableList, records_to_start_over};
use crate::apply::SpoolDir;
use crate::model::error::{Error, ErrorKind, Result, Warning};
use crate::model::interrupt::{Interrupt, Task};
use crate::model::options::{RunOptions, StreamOptions, Until};
use crate::model::table::TableRecord;
use crate::pg::{Connection, Endpoints};
use crate::relay::RelayCommand;

use crate::store::cutover::Finished;
use crate::store::{Holder, Subscription, SubscriptionLock};
use crate::tablesync::TableSyncs;
use crate::telemetry::Metrics;

const FIRST_DELAY: Duration = Duration::from_millis(100);
pub const MAX_DELAY: Duration = Duration::from_secs(5);
/// A session that lasts this long counts as having worked.
const STEADY: Duration = Duration::from_secs(30);
/// It has to cover a new connection to a distant target.
const RECORD_TIMEOUT: Duration = Duration::from_secs(4);

/// On whose behalf a supervisor replicates.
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

    fn check_may_empty(self, tables: &[TableRecord]) -> Result<()> {
        match tables.iter().find(|table| table.awaits_emptying()) {
            Some(table) if self == Self::StandInForVerify => Err(Error::stop(
                format!("{} needs a new copy, and verify does not empty a table", table.name),
                "start pgmi run, which copies it, then verify again",
            )),
            _ => Ok(()),
        }
    }
}

/// What the present session has achieved.
#[derive(Default)]
struct Progress {
    opened_at: Option<Instant>,
    has_done_work: bool,
}

impl Progress {
    /// Whether a failure now is a new one, and not the last one again.
    fn has_worked(&self) -> bool {
        self.has_done_work || self.opened_at.is_some_and(|opened_at| opened_at.elapsed() > STEADY)
    }
}

/// What lasts from one session to the next.
pub struct Supervisor {
    role: Role,
    endpoints: Endpoints,
    relay: Option<RelayCommand>,
    options: RunOptions,
    metrics: Metrics,
    spool_dir: SpoolDir,
    /// Between sessions. It comes before the lock, so that it ends first.
    syncs: Option<TableSyncs>,
    lock: Option<SubscriptionLock>,
    stream_options: StreamOptions,
    descriptions: Option<Descriptions>,
    progress: Progress,
    end_lsn: Option<Lsn>,
    /// The process that served the last session's stream.
    walsender: Option<i32>,
    /// Failures since the last progress.
    failures: u32,
    has_saved_state: bool,
    warned: FxHashSet<Warning>,
}

impl Supervisor {
    /// Takes the subscription's lock itself, unless it is given one.
    pub fn new(
        role: Role,
        endpoints: Endpoints,
        options: RunOptions,
        metrics: &Metrics,
        lock: Option<SubscriptionLock>,
    ) -> Result<Self> {
        Ok(Self {
            spool_dir: SpoolDir::open(options.spool_dir.as_deref())?,
            end_lsn: if let Some(Until::Lsn(lsn)) = options.until { Some(lsn) } else { None },
            relay: endpoints.relay.as_ref().map(|command| RelayCommand::new(command, metrics)),
            role,
            endpoints,
            options,
            metrics: metrics.clone(),
            syncs: None,
            lock,
            stream_options: StreamOptions::default(),
            descriptions: None,
            progress: Progress::default(),
            walsender: None,
            failures: 0,
            has_saved_state: false,
            warned: FxHashSet::default(),
        })
    }

    /// Returns when `--until` is reached, or when a cutover has finished the subscription.
    pub fn run(mut self) -> Result<()> {
        let outcome = self.run_sessions();
        if self.syncs.take().is_some_and(|syncs| !syncs.is_idle()) {
            log::info!(
                "some tables are partly copied, and may lack indexes; pgmi run goes on with them, \
                 and pgmi drop gives them their indexes back"
            );
        }
        if self.keeps_running() && self.has_saved_state {
            self.tell_target(Subscription::record_exit);
        }
        outcome
    }

    fn keeps_running(&self) -> bool {
        self.role == Role::Client && self.options.until.is_none()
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
            let outcome = self.session();
            self.metrics.healthy.set(0);
            if std::mem::take(&mut self.progress).has_worked() {
                (delays, failing_since, self.failures) = (backoff.build(), None, 0);
            }
            let error = match outcome {
                Ok(SessionEnd::Finished) => return Ok(()),
                Ok(SessionEnd::StreamOptionNeeded(option)) => {
                    log::info!("{option}; starting a new stream");
                    self.stream_options.add(option);
                    continue;
                }
                Err(error) if self.has_saved_state && error.is_caused_by::<Finished>() => {
                    log::info!(
                        "a cutover has finished the subscription, so there is nothing more to replicate"
                    );
                    return Ok(());
                }
                Err(error) => error,
            };
            let delay = delays.next().unwrap_or(MAX_DELAY);
            let delay = self.after_failure(error, delay, &mut failing_since)?;
            self.endpoints.interrupt().sleep(delay)?;
        }
    }

    /// Returns how long to wait before the next session, or the error if there is to be none.
    fn after_failure(
        &mut self,
        error: Error,
        delay: Duration,
        failing_since: &mut Option<Instant>,
    ) -> Result<Duration> {
        let (since, limit) = (failing_since.unwrap_or_else(Instant::now), self.options.retry_for);
        match retry::decide(error.kind(), delay, since.elapsed(), limit) {
            Decision::Stop => {
                if error.is_fatal() {
                    self.record(&error);
                }
                Err(error)
            }
            Decision::GiveUp { limit } => {
                self.record(&error);
                let error = error
                    .into_kind(ErrorKind::Fatal)
                    .context(format!("gave up after {}", format_duration(limit)));
                Err(error.with_hint(
                    "check that the server is up, and the host and port in --source and --target",
                ))
            }
            Decision::ReadAgain { after } => {
                log::info!("{error}; reconnecting");
                Ok(after)
            }
            Decision::Retry { after } => {
                self.record(&error);
                let note =
                    limit.map(|limit| format!(", for up to {} in all", format_duration(limit)));
                log::warn!(
                    "{error}; retrying in {:.1} s{}",
                    after.as_secs_f64(),
                    note.unwrap_or_default()
                );
                self.metrics.retries.inc();
                (self.failures, *failing_since) = (self.failures + 1, Some(since));
                Ok(after)
            }
        }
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
        let endpoints = self.endpoints.clone();
        let task = Task::spawn(&Interrupt::default(), move |interrupt| {
            write(&mut endpoints.target.interrupted_by(&interrupt).connect()?, &endpoints.slot)
        });
        task.ends_within(RECORD_TIMEOUT);
    }
}
