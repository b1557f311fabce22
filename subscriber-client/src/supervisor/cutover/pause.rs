//! The steps of a cutover during which nobody can write. None of them scans a table.

use std::time::{Duration, Instant};

use humantime::format_duration;
use pgmi_wire::Lsn;

use super::preparation::{Cutover, may_hide_rows};
use super::{Hooks, end_read_only_sessions, reverse};
use crate::model::ddl::Stage;
use crate::model::error::{Error, Result};
use crate::model::interrupt::Task;
use crate::pg::Transaction;
use crate::schema::{execute, sequences};
use crate::source;
use crate::source::fence::{Claim, Fence, Others, Writers};
use crate::source::leftovers::Leftovers;
use crate::store::cutover::{self, Phase};
use crate::store::{Subscription, pause, prepared, tables};
use crate::telemetry::failpoint::crash_point;

/// How long a transaction that has written gets to commit, before its session is ended.
const GRACE: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(2);

pub struct Handover {
    pub paused_at: Instant,
    pub drained: Lsn,
    pub sequences: sequences::Copied,
}

impl Cutover {
    /// After an error, call `undo`.
    pub fn hand_over(&mut self, hooks: &mut Hooks) -> Result<Handover> {
        if self.options.is_fenced {
            cutover::set(&mut self.target, &self.endpoints.slot, Some(Phase::Fenced))?;
        }
        let (interrupt, max_pause) = (self.endpoints.interrupt().clone(), self.options.max_pause);
        let (limit, paused_at) = (interrupt.child(), Instant::now());
        let expiry = limit.clone();
        let _timer =
            Task::spawn(&interrupt, move |own| own.sleep(max_pause).map(|()| expiry.raise()));
        self.source.interrupt_by(&limit);
        self.target.interrupt_by(&limit);
        let mut step = String::from("the command of --on-pause");
        match hooks.pause(&limit).and_then(|()| self.run_steps(&mut step)) {
            Ok((drained, sequences)) => Ok(Handover { paused_at, drained, sequences }),
            Err(error) if error.is_interrupted() && interrupt.check().is_ok() => Err(Error::stop(
                format!(
                    "writes were paused for {}, and it was still waiting for {step}",
                    format_duration(max_pause)
                ),
                "remove the cause, or raise --max-pause, and run the command again",
            )),
            Err(error) => Err(error),
        }
    }

    /// How long the pause would take now. It times the same steps, but for those that others would notice.
    pub fn forecast(&mut self) -> Result<Duration> {
        // The first reading of the sequences comes before the pause.
        self.sequences.copy(&mut self.source, &mut self.target)?;
        let began = Instant::now();
        if self.options.is_fenced {
            self.fence.try_raising(&mut self.source)?;
            Writers::read(&mut self.source, &self.reach)?;
            Others::read_with_starting(&mut self.source)?;
            self.fence.unguarded(&mut self.source, &self.reach)?;
        }
        self.drain()?;
        self.check_same_tables()?;
        self.sequences.copy(&mut self.source, &mut self.target)?;
        self.drain()?;
        self.try_finishing()?;
        let took = began.elapsed();
        pause::release(&mut self.target, &self.endpoints.slot).map(|()| took)
    }

    /// `step` says what it is waiting for.
    fn run_steps(&mut self, step: &mut String) -> Result<(Lsn, sequences::Copied)> {
        let slot = self.endpoints.slot.clone();
        crash_point("cutover-paused");
        match self.claim.clone() {
            Some(claim) => self.stop_writers(&claim, step)?,
            None => {
                let writers = Writers::read(&mut self.source, &self.reach)?;
                self.wait_for(writers, step)?;
            }
        }
        *step = "the target to catch up".into();
        let (drained, _) = self.drain()?;
        *step = "the source's catalog".into();
        self.check_same_tables()?;
        crash_point("cutover-drained");
        *step = "the sequences".into();
        let sequences = self.sequences.copy(&mut self.source, &mut self.target)?;
        *step = "the target to catch up".into();
        let last_change = self.drain()?.1;
        self.check_quiet(last_change, drained)?;
        if self.options.reverse {
            *step = "the reverse subscription".into();
            let start = source::mark(&mut self.target)?;
            cutover::set_reverse_ready(&mut self.source, &reverse::name(&slot), start)?;
        }
        crash_point("cutover-finishing");
        *step = "the last transaction on the target".into();
        let mut target = self.target.begin()?;
        let has_fences = open_target(&mut target, &slot)?;
        pause::release(&mut target, &slot)?;
        let quiet_at = (!self.options.is_fenced).then_some(drained);
        cutover::finish(&mut target, &slot, quiet_at, &self.options.leave_behind)?;
        crash_point("cutover-committing");
        self.may_have_finished = true;
        target.commit()?;
        crash_point("cutover-finished");
        if has_fences {
            end_read_only_sessions(&mut self.target)?;
        }
        Ok((drained, sequences))
    }

    fn check_quiet(&self, last_change: Option<Lsn>, drained: Lsn) -> Result<()> {
        match last_change.filter(|&lsn| lsn > self.quiet_since.unwrap_or(drained)) {
            None => Ok(()),
            Some(_) if self.options.is_fenced => Err(Error::stop(
                "a published table changed on the source although the fence was up",
                "stop whatever writes there with session_replication_role = replica, such as another pgmi, or by BEGIN READ WRITE",
            )),
            Some(lsn) => Err(Error::stop(
                format!("a published table changed on the source at {lsn}, after the drain point"),
                "stop all writes there and run the command again, or let --fence stop them",
            )),
        }
    }

    /// Returns when no transaction can commit a write to a published table.
    fn stop_writers(&mut self, claim: &Claim, step: &mut String) -> Result<()> {
        *step = "the fence".into();
        claim.raise(&mut self.source)?;
        crash_point("cutover-fenced");
        let (mut writers, began) = (Writers::read(&mut self.source, &self.reach)?, Instant::now());
        let others = Others::read_with_starting(&mut self.source)?;
        self.check_may_last(&others)?;
        while began.elapsed() < GRACE && writers.any_left(&mut self.source)?.is_some() {
            std::thread::sleep(POLL);
        }
        others.end(&mut self.source)?;
        *step = "the source's sessions to end".into();
        while !others.have_ended(&mut self.source)? {
            std::thread::sleep(POLL);
        }
        self.wait_for(writers, step)?;
        *step = "the lock of a table on the source".into();
        while !self.fence.guard(&mut self.source, &self.reach)? {
            std::thread::sleep(POLL);
        }
        // Only now can no further transaction be prepared.
        let prepared = Writers::read(&mut self.source, &self.reach)?.only_prepared();
        self.wait_for(prepared, step)
    }

    fn wait_for(&mut self, mut writers: Writers, step: &mut String) -> Result<()> {
        while let Some(left) = writers.any_left(&mut self.source)? {
            *step = format!("{left} on the source");
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    /// Returns the point, and the end of the last commit that had changes.
    fn drain(&mut self) -> Result<(Lsn, Option<Lsn>)> {
        let mark = source::mark(&mut self.source)?;
        loop {
            let state = Subscription::require(&mut self.target, &self.endpoints.slot)?;
            if state.applied_lsn >= mark
                && prepared::are_settled(&mut self.target, &state.prepared)?
            {
                return Ok((mark, state.last_change_lsn));
            }
            std::thread::sleep(POLL);
        }
    }

    /// The triggers, the reverse publication and the comparison were for the tables as they were listed.
    fn check_same_tables(&mut self) -> Result<()> {
        let before = self.published.by_oid();
        let is_same = self.published.updated(&mut self.source, &[])?.is_none_or(|now| {
            now.tables.len() == before.len()
                && now.tables.iter().all(|table| {
                    before.get(&table.oid()).is_some_and(|before| {
                        table.fingerprint.partitions.len() == before.fingerprint.partitions.len()
                            && !may_hide_rows(&table.fingerprint, &before.fingerprint)
                    })
                })
        });
        if !is_same {
            return Err(tables_changed());
        }
        let leftovers = Leftovers::find(&mut self.source, &self.published, &self.subscription)?;
        leftovers.check_accepted(&self.options.leave_behind)
    }
}

/// The statements of the last transaction that can fail. Returns whether the target has fences of an earlier cutover.
pub(super) fn open_target(target: &mut Transaction, slot: &str) -> Result<bool> {
    if !tables::all_stream(target, slot)? {
        return Err(tables_changed());
    }
    let fences = Fence::all(target)?;
    // The way back starts before this transaction, and must not replay its DDL.
    target.without_event_triggers(|target| {
        for fence in &fences {
            fence
                .lift_for_handover(target)
                .map_err(|error| error.context("cannot lift the fence on the target"))?;
        }
        execute::run_within(target, slot, Stage::Cutover)
    })?;
    Ok(!fences.is_empty())
}

fn tables_changed() -> Error {
    Error::stop(
        "a published table was added, removed or rewritten during the cutover, or is being copied",
        "run the command again once DDL has stopped",
    )
}
