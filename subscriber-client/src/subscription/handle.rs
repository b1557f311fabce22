//! Waiting on the client of a subscription. If none runs, the command stands in for it.

use std::time::{Duration, Instant};

use humantime::format_duration;
use indicatif::MultiProgress;
use pgmi_core::model::budget::Budget;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::{DEFAULT_RETRY, RunOptions};
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::TableRecord;
use pgmi_wire::Lsn;
use pgmi_wire::internal::Compression;
use rustc_hash::FxHashMap;

use super::attempts::Subscription;
use super::setup::Role;
use crate::pg::{Connection, Endpoints, Every, MAX_DELAY, Task, settle_workers};
use crate::source::{self, PublishedTables};
use crate::store::{Holder, SubscriptionLock, SubscriptionRow, tables};
use crate::telemetry::{Metrics, show_progress};
use crate::verify::Waiter;

const POLL: Duration = Duration::from_millis(25);
/// How long a client that lost its connection gets to come back.
const RECONNECT_TIMEOUT: Duration = MAX_DELAY.saturating_add(Duration::from_secs(2));
const BETWEEN_NOTES: Duration = Duration::from_secs(10);

pub struct SubscriptionHandle {
    endpoints: Endpoints,
    target: Connection,
    /// As it was when the command began.
    subscription: SubscriptionRow,
    /// How long to wait for an open transaction, or for a position that does not move. `None` is for good.
    max_wait: Option<Duration>,
    role: Role,
    /// It ends without an error when it gives way to a client.
    stand_in: Option<Task<()>>,
    /// Since when a client that has not said that it ended has been missing.
    missing_since: Option<Instant>,
    metrics: Metrics,
    terminal: MultiProgress,
    _progress: Task<()>,
}

impl SubscriptionHandle {
    pub fn new(role: Role, mut endpoints: Endpoints, terminal: &MultiProgress) -> Result<Self> {
        let mut target = endpoints.target.connect()?;
        let subscription = SubscriptionRow::require_current(&mut target, &endpoints.slot)?;
        endpoints.source.limit_rate(subscription.options.max_rate);
        let metrics = Metrics::default();
        let _progress = show_progress(&metrics, terminal);
        Ok(Self {
            endpoints,
            target,
            subscription,
            max_wait: None,
            role,
            stand_in: None,
            missing_since: None,
            metrics,
            terminal: terminal.clone(),
            _progress,
        })
    }

    pub fn state(&mut self) -> Result<SubscriptionRow> {
        SubscriptionRow::require(&mut self.target, &self.endpoints.slot)
    }

    pub fn tables(&mut self) -> Result<Vec<TableRecord>> {
        tables::load(&mut self.target, &self.endpoints.slot)
    }

    pub fn published(&self, source: &mut Connection) -> Result<PublishedTables> {
        PublishedTables::read(source, &self.subscription.options)
    }

    /// Keeps replication going until `is_done`.
    fn replicate_until(
        &mut self,
        what: &str,
        mut is_done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let mut note = Every::new(BETWEEN_NOTES);
        let mut position = None;
        let mut moved_at = Instant::now();
        while !is_done(self)? {
            match self.stand_in.take_if(|task| task.is_finished()) {
                Some(ended) => ended.join()?,
                None if self.stand_in.is_none() => self.stand_in_if_needed()?,
                None => {}
            }
            let state = self.state()?;
            state.check_may_run()?;
            if position.replace(state.applied_lsn) != Some(state.applied_lsn) {
                moved_at = Instant::now();
            }
            let failure = state
                .last_error
                .map(|error| format!("; its last error: {error}"))
                .unwrap_or_default();
            if let Some(limit) = self.max_wait.filter(|&limit| moved_at.elapsed() > limit) {
                return Err(Error::stop(
                    format!(
                        "the target's position has not moved for {}{failure}",
                        format_duration(limit)
                    ),
                    "keep the client running, and run the command again once pgmi status shows no lag",
                ));
            }
            if note.is_due() {
                log::info!("waiting for the client to {what}{failure}");
            }
            self.endpoints.interrupt().sleep(POLL)?;
        }
        Ok(())
    }

    /// Waits until every published table is copied and all that has committed is applied.
    /// Returns that point.
    pub fn drain(&mut self, source: &mut Connection) -> Result<Lsn> {
        self.drain_tables(source, &|_| true)
    }

    /// As `drain`, but only these tables have to be copied.
    pub fn drain_tables(
        &mut self,
        source: &mut Connection,
        is_wanted: &dyn Fn(&TableName) -> bool,
    ) -> Result<Lsn> {
        self.subscription.check_may_run()?;
        let mark = source::mark(source)?;
        let mut published = self.published(source)?;
        let mut reread = Every::new(Duration::from_secs(2));
        self.replicate_until("catch up", |client| {
            if reread.is_due() {
                published = client.published(source)?;
            }
            published.tables.retain(|table| is_wanted(&table.name));
            published.check_no_pending_detach()?;
            let position = client.state()?.applied_lsn;
            Ok(position >= mark && covers(&client.tables()?, &published, position))
        })?;
        settle_workers(&mut self.target).map(|()| mark)
    }

    fn stand_in_if_needed(&mut self) -> Result<()> {
        let slot = self.endpoints.slot.clone();
        if SubscriptionLock::is_held_by_anyone(&mut self.target, &slot)?
            || SubscriptionLock::is_wanted(&mut self.target, &slot)?
        {
            self.missing_since = None;
            return Ok(());
        }
        if self.state()?.options.keeps_running {
            let since = self.missing_since.get_or_insert_with(|| {
                log::info!(
                    "the last pgmi run may be waiting to reconnect, so it gets a few seconds"
                );
                Instant::now()
            });
            if since.elapsed() < RECONNECT_TIMEOUT {
                return Ok(());
            }
        }
        let Some(lock) =
            SubscriptionLock::try_acquire(&self.endpoints.target, &slot, Holder::StandIn)?
        else {
            return Ok(());
        };
        log::info!("no client is running, so this command replicates until it is done");
        let options = RunOptions {
            subscription: self.subscription.options.clone(),
            until: None,
            retry_for: Some(DEFAULT_RETRY),
            compression: Compression::default(),
            budget: Budget::default(),
            spool_dir: None,
        };
        let role = self.role;
        let endpoints = self.endpoints.clone();
        let metrics = self.metrics.clone();
        self.stand_in = Some(Task::spawn(self.endpoints.interrupt(), move |interrupt| {
            let mut target = endpoints.target.interrupted_by(&interrupt).connect()?;
            let subscription = Task::spawn(&interrupt, move |own| {
                Subscription::new(
                    role,
                    endpoints.interrupted_by(&own),
                    options,
                    &metrics,
                    Some(lock),
                )?
                .run()
            });
            while !subscription.is_finished() {
                if SubscriptionLock::is_wanted(&mut target, &slot)? {
                    log::info!("a client has started, so it replicates from here on");
                    return Ok(());
                }
                interrupt.sleep(4 * POLL)?;
            }
            subscription.join()
        }));
        Ok(())
    }

    pub fn endpoints(&self) -> &Endpoints {
        &self.endpoints
    }

    pub fn target(&mut self) -> &mut Connection {
        &mut self.target
    }

    /// The subscription as it was when the command began.
    pub fn saved(&self) -> &SubscriptionRow {
        &self.subscription
    }

    pub fn terminal(&self) -> &MultiProgress {
        &self.terminal
    }

    pub fn limit_waits(&mut self, limit: Duration) {
        self.max_wait = Some(limit);
    }
}

impl Waiter for SubscriptionHandle {
    fn wait_until(&mut self, what: &str, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        self.replicate_until(what, |_| is_done())
    }

    fn max_wait(&self) -> Option<Duration> {
        self.max_wait
    }

    /// `verify` replicates no further than it has to. A later wait starts another stand-in.
    fn before_release(&mut self) {
        if self.role == Role::StandInForVerify {
            self.stand_in = None;
        }
    }
}

/// Whether the target, at `position`, streams every published table on its present terms, with no gap left open.
pub fn covers(records: &[TableRecord], published: &PublishedTables, position: Lsn) -> bool {
    let by_oid: FxHashMap<SourceOid, &TableRecord> =
        records.iter().map(|record| (record.oid(), record)).collect();
    published.tables.iter().all(|table| {
        by_oid.get(&table.oid()).is_some_and(|record| {
            record.is_published
                && record.state().applies_at(position)
                && !record.awaits_comparison()
                && table.fingerprint.has_terms_of(&record.source)
        })
    })
}
