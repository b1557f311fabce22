//! Running a subscription: its attempts, and the retries between them.

use std::time::Duration;

use humantime::format_duration;
use pgmi_core::model::activity::ApplyPhase;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::RunOptions;

use super::carryover::Carryover;
use super::coordinator::{AttemptEnd, Coordinator};
use super::setup::{Role, Setup};
use super::start;
use crate::apply::SpoolDir;
use crate::pg::{
    Backoff, Connection, Decision, Endpoints, Interrupt, MAX_DELAY, Server, Task, given_up,
};
use crate::relay::RelayCommand;
use crate::schema::server::roles;
use crate::store::{SubscriptionLock, SubscriptionRow, prepared, queue};
use crate::telemetry::Metrics;

/// It has to cover a new connection to a distant target.
const RECORD_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Subscription {
    setup: Setup,
    carryover: Carryover,
    backoff: Backoff,
}

impl Subscription {
    /// Takes the subscription's lock itself, unless it is given one.
    pub fn new(
        role: Role,
        mut endpoints: Endpoints,
        options: RunOptions,
        metrics: &Metrics,
        lock: Option<SubscriptionLock>,
    ) -> Result<Self> {
        endpoints.source.limit_rate(options.subscription.max_rate);
        let setup = Setup {
            spool_dir: SpoolDir::open(options.spool_dir.as_deref())?,
            relay: endpoints.relay.as_ref().map(|command| RelayCommand::new(command, metrics)),
            role,
            endpoints,
            until: options.until,
            metrics: metrics.clone(),
        };
        Ok(Self {
            setup,
            carryover: Carryover::new(options, lock),
            backoff: Backoff::new(Backoff::FIRST_DELAY, MAX_DELAY),
        })
    }

    /// Returns when `--until` is reached, or when a cutover has finished the subscription.
    pub fn run(mut self) -> Result<()> {
        let outcome = self.run_attempts();
        if self.carryover.take_syncs().is_some_and(|syncs| !syncs.is_idle()) {
            log::info!(
                "some tables are partly copied, and may lack indexes; pgmi run goes on with them, \
                 and pgmi drop gives them their indexes back"
            );
        }
        if self.setup.keeps_running() && self.carryover.has_saved_state() {
            self.tell_target(SubscriptionRow::record_exit);
        }
        if outcome.is_err()
            && self.carryover.options().budget.apply_jobs > 1
            && self.carryover.has_saved_state()
        {
            self.carryover.release_lock();
            self.with_target(prepared::settle_at_exit);
        }
        outcome
    }

    fn run_attempts(&mut self) -> Result<()> {
        loop {
            let outcome = self.attempt();
            self.setup.metrics.healthy.set(0);
            self.setup.metrics.observations.set_phase(ApplyPhase::Connecting);
            if self.carryover.take_has_worked() {
                self.backoff.reset();
            }
            match outcome {
                Ok(AttemptEnd::ReachedEnd) => return Ok(()),
                Ok(AttemptEnd::CutOver) => {
                    log::info!(
                        "a cutover has finished the subscription, so there is nothing more to replicate"
                    );
                    return Ok(());
                }
                Ok(AttemptEnd::NeedsOption(option)) => {
                    log::info!("{option}; starting a new stream");
                    self.carryover.add_stream_option(option);
                }
                Err(error) => {
                    let error = queue::explain_damage(error, &self.setup.endpoints.target);
                    let error = roles::with_attributes(error, &self.setup.endpoints.source);
                    let delay = self.after_failure(error)?;
                    self.setup.endpoints.interrupt().sleep(delay)?;
                }
            }
        }
    }

    fn attempt(&mut self) -> Result<AttemptEnd> {
        let Some(started) = start::start(&self.setup, &mut self.carryover)? else {
            return Ok(AttemptEnd::CutOver);
        };
        Coordinator::run(&self.setup, &mut self.carryover, started, self.backoff.failures())
    }

    /// Returns how long to wait before the next attempt, or the error if there is to be none.
    fn after_failure(&mut self, error: Error) -> Result<Duration> {
        let limit = self.carryover.options().retry_for;
        match self.backoff.decide(error.kind(), limit) {
            Decision::Stop => {
                if error.is_fatal() {
                    self.record(&error);
                }
                Err(error)
            }
            Decision::GiveUp { limit } => {
                self.record(&error);
                Err(given_up(error, limit).with_hint(
                    "remove that cause, and run the same command again; nothing is lost",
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
                self.setup.metrics.retries.inc();
                Ok(after)
            }
        }
    }

    /// Leaves the error on the target for `pgmi status`, if the target can be reached.
    fn record(&self, error: &Error) {
        if self.carryover.holds_lock() {
            let message = error.to_string();
            self.tell_target(move |target, slot| {
                SubscriptionRow::record_error(target, slot, &message)
            });
        }
    }

    /// Writes to the state over a new connection, even after a signal. It gives up soon.
    fn tell_target(
        &self,
        write: impl FnOnce(&mut Connection, &str) -> Result<()> + Send + 'static,
    ) {
        self.with_target(|target, slot| write(&mut target.connect()?, slot));
    }

    fn with_target(&self, work: impl FnOnce(&Server, &str) -> Result<()> + Send + 'static) {
        let endpoints = self.setup.endpoints.clone();
        let task = Task::spawn(&Interrupt::default(), move |interrupt| {
            work(&endpoints.target.interrupted_by(&interrupt), &endpoints.slot)
        });
        task.ends_within(RECORD_TIMEOUT);
    }
}
