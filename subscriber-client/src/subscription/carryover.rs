//! What one attempt leaves to the next. All else is read from the target again.

use std::time::{Duration, Instant};

use pgmi_core::model::captured::{CAPTURE_SCHEMA, LOG_TABLE};
use pgmi_core::model::error::{Result, Warning};
use pgmi_core::model::options::{PublicationLimit, RunOptions, StreamOption, StreamOptions, Until};
use pgmi_core::model::sql::TableName;
use pgmi_wire::Lsn;
use rustc_hash::FxHashSet;

use super::setup::Setup;
use crate::copy::TableSyncs;
use crate::pg::{Connection, Endpoints, Task};
use crate::preflight::Inspection;
use crate::source::exclusions;
use crate::store::{SubscriptionLock, SubscriptionRow, TargetSession};

/// An attempt that lasts this long counts as having worked.
const STEADY: Duration = Duration::from_secs(30);

pub(super) struct Carryover {
    options: RunOptions,
    stream_options: StreamOptions,
    end_lsn: Option<Lsn>,
    /// The copies go on between attempts. They come before the lock, so that they end first.
    syncs: Option<TableSyncs>,
    lock: Option<SubscriptionLock>,
    /// The process that served the last attempt's stream.
    walsender: Option<i32>,
    has_saved_state: bool,
    started_at: Option<Instant>,
    has_done_work: bool,
    warned: FxHashSet<Warning>,
}

impl Carryover {
    pub fn new(options: RunOptions, lock: Option<SubscriptionLock>) -> Self {
        Self {
            end_lsn: if let Some(Until::Lsn(lsn)) = options.until { Some(lsn) } else { None },
            options,
            stream_options: StreamOptions::default(),
            syncs: None,
            lock,
            walsender: None,
            has_saved_state: false,
            started_at: None,
            has_done_work: false,
            warned: FxHashSet::default(),
        }
    }

    pub fn options(&self) -> &RunOptions {
        &self.options
    }

    /// Takes over the choices that the stored subscription remembers.
    pub fn inherit(&mut self, saved: Option<&SubscriptionRow>) -> Result<()> {
        self.options.subscription.inherit(saved.map(|saved| &saved.options))?;
        if self.options.subscription.ddl {
            self.stream_options.add(StreamOption::Ordered(TableName {
                schema: CAPTURE_SCHEMA.into(),
                name: LOG_TABLE.into(),
            }));
        }
        Ok(())
    }

    pub fn resolve_exclusions(&mut self, source: &mut Connection) -> Result<()> {
        exclusions::resolve(&mut self.options.subscription, source)
    }

    /// Sets the publications that the stream names only up to a point.
    pub fn set_former_publications(&mut self, former: Vec<PublicationLimit>) {
        self.options.subscription.former_publications = former;
    }

    /// Sets the publications that the stream names only from a point on.
    pub fn set_late_publications(&mut self, late: Vec<PublicationLimit>) {
        self.options.subscription.late_publications = late;
    }

    pub fn stream_options(&self) -> &StreamOptions {
        &self.stream_options
    }

    pub fn add_stream_option(&mut self, option: StreamOption) {
        self.stream_options.add(option);
    }

    /// Takes in what the inspection of new tables has found. It counts from the next stream on.
    pub fn learn_from(&mut self, inspection: &mut Inspection) {
        for option in inspection.take_needed_options() {
            self.stream_options.add(option);
        }
        if let Some(error) =
            inspection.take_objection_to_jobs().filter(|_| self.options.budget.apply_jobs > 1)
        {
            log::warn!("going on with one job: {error}");
            self.options.budget.apply_jobs = 1;
        }
    }

    /// Where `--until` ends the run. For `now`, that is known only once the source has been read.
    pub fn end_lsn(&self) -> Option<Lsn> {
        self.end_lsn
    }

    pub fn set_end_lsn(&mut self, lsn: Lsn) {
        self.end_lsn = Some(lsn);
    }

    /// Takes the subscription's lock unless this process still has it, and makes `control` a connection under that lock.
    pub fn open_session(
        &mut self,
        setup: &Setup,
        control: Task<Connection>,
    ) -> Result<(TargetSession, Connection)> {
        let Endpoints { target, slot, .. } = &setup.endpoints;
        let lock = match self.lock.take().filter(|lock| !lock.is_lost()) {
            Some(lock) => lock,
            None => {
                self.syncs = None;
                SubscriptionLock::acquire(target, slot, setup.role.holder())?
            }
        };
        lock.report(&setup.metrics);
        let mut control = control.join()?;
        control.report_waits_to(&setup.metrics.observations.waits);
        control.interrupt_by(setup.endpoints.interrupt());
        // A lock that a new connection does not find is gone, whatever its own connection says.
        let (session, mut control) = lock.open_session(target, control)?;
        self.lock = Some(lock);
        if self.syncs.is_none() {
            session.end_sync_connections(&mut control)?;
        }
        Ok((session, control))
    }

    /// Ends the copies, and gives the subscription up.
    pub fn release_lock(&mut self) {
        self.syncs = None;
        self.lock = None;
    }

    pub fn holds_lock(&self) -> bool {
        self.lock.as_ref().is_some_and(|lock| !lock.is_lost())
    }

    pub fn take_syncs(&mut self) -> Option<TableSyncs> {
        self.syncs.take()
    }

    pub fn keep_syncs(&mut self, syncs: TableSyncs) {
        self.syncs = Some(syncs);
    }

    pub fn set_walsender(&mut self, pid: i32) {
        self.walsender = Some(pid);
    }

    pub fn take_walsender(&mut self) -> Option<i32> {
        self.walsender.take()
    }

    pub fn has_saved_state(&self) -> bool {
        self.has_saved_state
    }

    pub fn note_saved_state(&mut self) {
        self.has_saved_state = true;
        self.started_at = Some(Instant::now());
    }

    pub fn note_work(&mut self) {
        self.has_done_work = true;
    }

    /// Whether the attempt that has ended got so far that its failure is a new one, and not the last one again.
    pub fn take_has_worked(&mut self) -> bool {
        let was_steady =
            self.started_at.take().is_some_and(|started_at| started_at.elapsed() > STEADY);
        std::mem::take(&mut self.has_done_work) || was_steady
    }

    pub fn warn_once(&mut self, warning: Warning) {
        if self.warned.insert(warning.clone()) {
            log::warn!("{}\n  fix: {}", warning.what, warning.fix);
        }
    }
}
