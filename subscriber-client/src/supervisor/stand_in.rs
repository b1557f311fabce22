//! Waiting on the client of a subscription. If none runs, the command stands in for it.

use std::time::{Duration, Instant};

use indicatif::MultiProgress;
use pgmi_wire::Lsn;
use pgmi_wire::internal::Compression;

use crate::model::error::Result;
use crate::model::interrupt::{Every, Task};
use crate::model::options::{DEFAULT_RETRY, RunOptions};
use crate::pg::Connection;
use crate::pg::Endpoints;
use crate::source::{self, PublishedTables};
use crate::store::tables::{self, State, TableState};
use crate::store::{Holder, Subscription, SubscriptionLock};
use crate::supervisor::{MAX_DELAY, Role, Supervisor};
use crate::telemetry::{Metrics, show_progress};

const POLL: Duration = Duration::from_millis(25);
/// How long a client that lost its connection gets to come back.
const RECONNECT_TIMEOUT: Duration = MAX_DELAY.saturating_add(Duration::from_secs(2));
const BETWEEN_NOTES: Duration = Duration::from_secs(10);

pub struct Client {
    pub endpoints: Endpoints,
    pub target: Connection,
    /// As it was when the command began.
    pub subscription: Subscription,
    role: Role,
    /// It ends without an error when it gives way to a client.
    stand_in: Option<Task<()>>,
    /// Since when a client that has not said that it ended has been missing.
    missing_since: Option<Instant>,
    metrics: Metrics,
    pub terminal: MultiProgress,
    _progress: Task<()>,
}

impl Client {
    pub fn new(role: Role, endpoints: Endpoints, terminal: &MultiProgress) -> Result<Self> {
        let mut target = endpoints.target.connect()?;
        let subscription = Subscription::require(&mut target, &endpoints.slot)?;
        let metrics = Metrics::default();
        let _progress = show_progress(&metrics, terminal);
        Ok(Self {
            endpoints,
            target,
            subscription,
            role,
            stand_in: None,
            missing_since: None,
            metrics,
            terminal: terminal.clone(),
            _progress,
        })
    }

    pub fn state(&mut self) -> Result<Subscription> {
        Subscription::require(&mut self.target, &self.endpoints.slot)
    }

    pub fn tables(&mut self) -> Result<Vec<TableState>> {
        tables::load(&mut self.target, &self.endpoints.slot)
    }

    pub fn list(&self, source: &mut Connection) -> Result<PublishedTables> {
        PublishedTables::read(source, &self.subscription.settings.publications)
    }

    /// Keeps replication going until `is_done`.
    pub fn wait_until(
        &mut self,
        what: &str,
        mut is_done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let mut note = Every::new(BETWEEN_NOTES);
        while !is_done(self)? {
            match self.stand_in.take_if(|task| task.is_finished()) {
                Some(ended) => ended.join()?,
                None if self.stand_in.is_none() => self.stand_in_if_needed()?,
                None => {}
            }
            if note.is_due() {
                let failure =
                    self.state()?.last_error.map(|error| format!("; its last error: {error}"));
                log::info!("waiting for the client to {what}{}", failure.unwrap_or_default());
            }
            self.endpoints.interrupt().sleep(POLL)?;
        }
        Ok(())
    }

    /// Waits until every published table is copied and all that has committed is applied.
    /// Returns that point.
    pub fn drain(&mut self, source: &mut Connection) -> Result<Lsn> {
        let mark = source::mark(source)?;
        let (mut published, mut relist) = (self.list(source)?, Every::new(Duration::from_secs(2)));
        self.wait_until("catch up", |client| {
            if relist.is_due() {
                published = client.list(source)?;
            }
            let position = client.state()?.lsn;
            Ok(position >= mark && covers(&client.tables()?, &published, position))
        })?;
        Ok(mark)
    }

    /// Ends the stand-in, if there is one. A later wait starts another.
    pub fn step_down(&mut self) {
        self.stand_in = None;
    }

    fn stand_in_if_needed(&mut self) -> Result<()> {
        let slot = self.endpoints.slot.clone();
        if SubscriptionLock::is_held_by_anyone(&mut self.target, &slot)?
            || SubscriptionLock::is_wanted(&mut self.target, &slot)?
        {
            self.missing_since = None;
            return Ok(());
        }
        if self.state()?.settings.keeps_running {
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
        let settings = RunOptions {
            subscription: self.subscription.settings.clone(),
            until: None,
            retry_for: Some(DEFAULT_RETRY),
            compression: Compression::default(),
            apply_jobs: 1,
            spool_dir: None,
        };
        let (role, endpoints, metrics) = (self.role, self.endpoints.clone(), self.metrics.clone());
        self.stand_in = Some(Task::spawn(self.endpoints.interrupt(), move |interrupt| {
            let mut target = endpoints.target.interrupted_by(&interrupt).connect()?;
            let runner = Task::spawn(&interrupt, move |own| {
                Supervisor::new(
                    role,
                    endpoints.interrupted_by(&own),
                    settings,
                    &metrics,
                    Some(lock),
                )?
                .run()
            });
            while !runner.is_finished() {
                if SubscriptionLock::is_wanted(&mut target, &slot)? {
                    log::info!("a client has started, so it replicates from here on");
                    return Ok(());
                }
                interrupt.sleep(4 * POLL)?;
            }
            runner.join()
        }));
        Ok(())
    }
}

/// Whether the target, at `position`, streams every listed table on its present terms.
pub fn covers(tables: &[TableState], published: &PublishedTables, position: Lsn) -> bool {
    let by_name: rustc_hash::FxHashMap<_, _> =
        tables.iter().map(|table| (&table.name, table)).collect();
    published.tables.iter().all(|listed| {
        by_name.get(&listed.name).is_some_and(|table| {
            table.state == State::Ready
                && table.copy_lsn.is_none_or(|copied| copied <= position)
                && table.source.has_terms_of(&listed.fingerprint)
        })
    })
}
