//! The steps of a fenced cutover during which nobody can write. None of them reads a table's rows.

use std::time::{Duration, Instant};

use humantime::format_duration;
use pgmi_wire::Lsn;

use super::preparation::{FencedCutover, may_hide_rows};
use super::{lift_with, reverse};
use crate::model::ddl::Stage;
use crate::model::error::{Error, Result};
use crate::model::interrupt::Task;
use crate::schema::{execute, sequences};
use crate::source;
use crate::source::fence::{Fence, Others, Writers};
use crate::store::cutover::{self, Phase};
use crate::store::{Subscription, pause, prepared, tables};
use crate::telemetry::failpoint::crash_point;

/// How long a transaction that has written gets to commit, before its session is ended.
const GRACE: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(2);

pub struct Handover {
    pub pause: Duration,
    pub drained: Lsn,
    pub sequences: sequences::Copied,
}

impl FencedCutover {
    /// After an error, call `undo`.
    pub fn hand_over(&mut self) -> Result<Handover> {
        let fences = Fence::all(&mut self.target)?;
        cutover::set(&mut self.target, &self.endpoints.slot, Some(Phase::Fenced))?;
        let (interrupt, max_pause) = (self.endpoints.interrupt().clone(), self.options.max_pause);
        let (limit, began) = (interrupt.child(), Instant::now());
        let expiry = limit.clone();
        let _timer =
            Task::spawn(&interrupt, move |own| own.sleep(max_pause).map(|()| expiry.raise()));
        self.source.interrupt_by(&limit);
        self.target.interrupt_by(&limit);
        let mut step = String::new();
        match self.run_steps(&fences, &mut step) {
            Ok((drained, sequences)) => Ok(Handover { pause: began.elapsed(), drained, sequences }),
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

    /// `step` says what it is waiting for.
    fn run_steps(
        &mut self,
        fences: &[Fence],
        step: &mut String,
    ) -> Result<(Lsn, sequences::Copied)> {
        let slot = self.endpoints.slot.clone();
        *step = "the fence".into();
        self.fence.raise(&mut self.source)?;
        crash_point("cutover-fenced");
        self.stop_writers(step)?;
        *step = "the target to catch up".into();
        let (drained, _) = self.drain()?;
        self.check_same_tables()?;
        crash_point("cutover-drained");
        *step = "the sequences".into();
        let sequences = self.sequences.copy(&mut self.source, &mut self.target)?;
        *step = "the target to catch up".into();
        if self.drain()?.1 > Some(drained) {
            return Err(Error::stop(
                "a published table changed on the source although the fence was up",
                "stop whatever writes there with session_replication_role = replica, such as another pgmi, or by BEGIN READ WRITE",
            ));
        }
        if self.options.reverse {
            *step = "the reverse subscription".into();
            let start = source::mark(&mut self.target)?;
            cutover::set_reverse_ready(&mut self.source, &reverse::name(&slot), start)?;
        }
        crash_point("cutover-finishing");
        *step = "the last transaction on the target".into();
        lift_with(fences, &mut self.target, |target| {
            execute::run_within(target, &slot, Stage::Cutover)?;
            pause::release(target, &slot)?;
            cutover::set(target, &slot, Some(Phase::Finished))?;
            self.may_have_finished = true;
            Ok(())
        })?;
        crash_point("cutover-finished");
        Ok((drained, sequences))
    }

    /// Returns when no transaction can commit a write to a published table.
    fn stop_writers(&mut self, step: &mut String) -> Result<()> {
        let (mut writers, began) = (Writers::read(&mut self.source, &self.reach)?, Instant::now());
        let starting = Others::starting(&mut self.source)?;
        while !starting.is_empty()
            && Others::starting(&mut self.source)?.iter().any(|pid| starting.contains(pid))
        {
            std::thread::sleep(POLL);
        }
        let others = Others::read(&mut self.source)?;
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
        if is_same && tables::all_stream(&mut self.target, &self.endpoints.slot)? {
            return Ok(());
        }
        Err(Error::stop(
            "a published table was added, removed or rewritten during the cutover, or is being copied",
            "run the command again once DDL has stopped",
        ))
    }
}
