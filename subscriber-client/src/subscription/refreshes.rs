//! Keeps the target's materialized views filled, beside the stream.
//!
//! One connection refreshes. Another watches it, and cancels it as soon as any of pgmi's connections waits for one of its
//! locks. The request then stays, and is taken up again.

use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::error::{Result, SqlState};
use pgmi_wire::Lsn;

use crate::pg::{Connection, Server, Task};
use crate::schema::materialized_views;
use crate::store::{TargetSession, refreshes};

const BETWEEN_LOOKS: Duration = Duration::from_millis(20);
const REST_AFTER_GIVING_WAY: Duration = Duration::from_secs(1);

const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);

const GIVE_WAY: &str = "SELECT pg_cancel_backend($1) WHERE EXISTS ( \
    SELECT FROM pg_stat_get_activity(NULL) WHERE wait_event_type = 'Lock' AND application_name = current_setting('application_name') \
        AND $1 = ANY (pg_blocking_pids(pid)))";

pub(super) struct Refreshes {
    /// It returns false if it has had to give way.
    running: Option<Task<bool>>,
    /// Whether a request may be stored.
    may_be_due: bool,
    /// Whether the target may have a view that was never filled.
    may_be_empty: bool,
    not_before: Instant,
}

impl Refreshes {
    pub fn new(keeps_schema: bool) -> Self {
        Self {
            running: None,
            may_be_due: keeps_schema,
            may_be_empty: keeps_schema,
            not_before: Instant::now(),
        }
    }

    pub fn note_request(&mut self) {
        self.may_be_due = true;
    }

    pub fn note_schema_copy(&mut self) {
        self.may_be_due = true;
        self.may_be_empty = true;
    }

    fn try_again_after(&mut self, rest: Duration) {
        self.may_be_due = true;
        self.not_before = Instant::now() + rest;
    }

    /// Begins what is due. Call it only while every table has its rows. Returns whether any work is worth waiting for.
    pub fn poll(
        &mut self,
        source: &Server,
        session: &TargetSession,
        control: &mut Connection,
    ) -> Result<bool> {
        match self.running.take_if(|task| task.is_finished()).map(Task::join) {
            None | Some(Ok(true)) => {}
            Some(Ok(false)) => self.try_again_after(REST_AFTER_GIVING_WAY),
            Some(Err(error)) if error.is_interrupted() => return Err(error),
            Some(Err(error)) => {
                log::warn!("cannot refresh the materialized views now: {error}");
                self.try_again_after(REST_AFTER_FAILURE);
                return Ok(false);
            }
        }
        if std::mem::take(&mut self.may_be_empty) {
            for view in materialized_views::left_empty(source, control)? {
                refreshes::request(control, &session.slot, &view, Lsn::default(), false)?;
            }
        }
        if self.running.is_none()
            && Instant::now() >= self.not_before
            && std::mem::take(&mut self.may_be_due)
            && !refreshes::due(control, &session.slot)?.is_empty()
        {
            let session = session.clone();
            self.running = Some(Task::spawn(&session.target.interrupt.clone(), move |own| {
                watch(&session.interrupted_by(&own))
            }));
        }
        Ok(self.running.is_some() || self.may_be_due)
    }
}

fn watch(session: &TargetSession) -> Result<bool> {
    let mut watcher = session.connect()?;
    let mut target = session.connect()?;
    let pid = target.backend_pid();
    let slot = session.slot.clone();
    let work = Task::spawn(&session.target.interrupt, move |own| {
        target.interrupt_by(&own);
        refresh_due(&slot, &mut target).inspect_err(|_| target.cancel())
    });
    while !work.ends_within(BETWEEN_LOOKS) {
        watcher.execute(bind!(GIVE_WAY, pid))?;
    }
    match work.join() {
        Err(error) if error.sqlstate() == Some(SqlState::QUERY_CANCELED) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// A view that cannot be refreshed stops nothing here. The cutover meets it again.
fn refresh_due(slot: &str, target: &mut Connection) -> Result<()> {
    let due = refreshes::due(target, slot)?;
    let views: Vec<(String, bool)> =
        due.iter().filter_map(|own| Some((own.name.clone()?, own.is_concurrent))).collect();
    materialized_views::refresh_each(&views, target, |view, outcome, target| {
        match outcome {
            Ok(()) => log::info!("refreshed materialized view {view}"),
            Err(error) => log::warn!("{error}"),
        }
        due.iter()
            .filter(|own| own.name.as_deref() == Some(view))
            .try_for_each(|own| refreshes::finish(target, slot, own))
    })?;
    due.iter()
        .filter(|own| own.name.is_none())
        .try_for_each(|own| refreshes::finish(target, slot, own))
}
