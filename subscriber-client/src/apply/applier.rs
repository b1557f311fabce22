//! The apply loop: takes what arrives, and sends each transaction down one of the paths.

use std::time::Duration;

use pgmi_wire::{Change, Lsn};

use super::assembly::{Arrival, Assembly, Owner};
use super::bet::{Bet, Loaders};
use super::bets::Bets;
use super::group::Group;
use super::orders::Orders;
use super::progress::Progress;
use super::transaction::Transaction;
use super::{Routes, careful};
use crate::error::{Error, Result, Verdict, sqlstate};
use crate::failpoint::crash_point;
use crate::interrupt::{Interrupt, TICK};
use crate::load::Writer;
use crate::settings::{OnConflict, Settings};
use crate::source::{Event, Lookout, Receiver};
use crate::spool::SpoolDir;
use crate::state::Fence;
use crate::watch::{Metrics, Tally};

pub struct Setup<'a> {
    pub settings: &'a Settings,
    pub fence: &'a Fence,
    pub encoding: &'a str,
    pub spool_dir: &'a SpoolDir,
    pub lookout: &'a Lookout,
    pub metrics: &'a Metrics,
    pub start: Lsn,
    /// Apply every commit before this, then return.
    pub goal: Option<Lsn>,
}

pub struct Applier<'a> {
    receiver: Receiver,
    assembly: Assembly,
    routes: Routes<'a>,
    writer: Writer,
    progress: Progress,
    orders: Orders,
    group: Option<Group>,
    bets: Bets,
    interrupt: Interrupt,
    policy: OnConflict,
    goal: Option<Lsn>,
    metrics: Metrics,
}

impl<'a> Applier<'a> {
    pub fn new(
        setup: &Setup,
        receiver: Receiver,
        routes: Routes<'a>,
        writer: Writer,
    ) -> Result<Self> {
        let fence = setup.fence;
        let loaders = Loaders {
            fence: fence.clone(),
            encoding: setup.encoding.to_owned(),
            jobs: setup.settings.apply_jobs,
            idle: Vec::new(),
        };
        Ok(Self {
            receiver,
            assembly: Assembly::new(setup.spool_dir.clone()),
            orders: Orders::read(fence, routes.control)?,
            routes,
            writer,
            progress: Progress::new(&fence.slot, setup.start, setup.lookout, setup.metrics),
            group: None,
            bets: Bets::new(loaders, setup.metrics),
            interrupt: fence.target.interrupt.clone(),
            policy: setup.settings.remembered.on_conflict,
            goal: setup.goal,
            metrics: setup.metrics.clone(),
        })
    }

    /// Returns once the goal is durable on the target.
    pub fn run(mut self) -> Result<()> {
        let outcome = self.apply_stream();
        if outcome.as_ref().is_err_and(|error| error.verdict() == Verdict::Interrupted) {
            // Lets the source free what was applied. If this fails, the next run does it.
            let control = self.routes.control.wind_down(Duration::from_secs(1));
            let _ = self.progress.acknowledge_stored(control, &self.receiver);
        }
        outcome
    }

    fn apply_stream(&mut self) -> Result<()> {
        while self.goal.is_none_or(|goal| self.progress.reached < goal) {
            self.tend()?;
            // Merging never waits: it takes only what has already arrived.
            let patience = if self.group.is_some() { Duration::ZERO } else { TICK };
            match self.receiver.next(patience) {
                Ok(Some(Event::Frames(frames))) => self.on_frames(&frames)?,
                Ok(Some(Event::Position { lsn, wants_reply })) => {
                    self.progress.reach(lsn);
                    if wants_reply {
                        self.flush(true)?;
                    }
                }
                Ok(None) => self.commit_group()?,
                Err(error) => return self.commit_group().and(Err(error)),
            }
        }
        self.flush(true)
    }

    /// What has to happen now and then, whatever arrives.
    fn tend(&mut self) -> Result<()> {
        self.interrupt.check()?;
        if self.orders.refresh(self.routes.control)? {
            self.commit_group()?;
            self.bets.lose();
            self.routes.forget();
        }
        self.receiver.set_eager(self.goal.is_some() || self.orders.hold.is_some());
        self.bets.lose_if_failed();
        if self.group.as_ref().is_some_and(Group::is_overdue) {
            self.commit_group()?;
        }
        if self.group.is_none() { self.flush(self.orders.hold.is_some()) } else { Ok(()) }
    }

    fn flush(&mut self, is_urgent: bool) -> Result<()> {
        self.commit_group()?;
        self.progress.flush(&mut self.writer, &self.receiver, is_urgent)
    }

    fn on_frames(&mut self, frames: &[u8]) -> Result<()> {
        crash_point("after-receive");
        self.assembly.push(frames);
        while let Some(arrival) = self.assembly.next()? {
            match arrival {
                Arrival::Change(owner, change) => self.on_change(owner, &change)?,
                Arrival::Abort { xid, subxid } => self.bets.on_abort(xid, subxid),
                Arrival::Commit(transaction) => {
                    let lsn = transaction.commit.lsn;
                    self.progress.reach(lsn);
                    if self.goal.is_some_and(|goal| lsn >= goal) && !transaction.spool.is_empty() {
                        return Ok(());
                    }
                    let owner = transaction.commit.streamed_xid;
                    self.on_commit(transaction)?;
                    self.bets.forget(owner);
                }
            }
        }
        Ok(())
    }

    fn on_change(&mut self, owner: Owner, change: &Change) -> Result<()> {
        if let Change::Batch(batch) = change {
            self.metrics.received_rows.inc_by(batch.rows() as u64);
        }
        let lsn = self.progress.reached;
        if self.bets.is_on(owner) {
            self.commit_group()?;
            return self.bets.offer(change, &mut self.routes, lsn);
        }
        if !self.assembly.spool(owner).is_some_and(|spool| self.bets.consider(owner, spool))
            || Bet::route_for(change, &mut self.routes, lsn)?.is_none()
        {
            return Ok(());
        }
        self.commit_group()?;
        let Some(spool) = self.assembly.spool(owner) else { return Ok(()) };
        self.bets.place(owner, spool, &mut self.routes, lsn)
    }

    fn on_commit(&mut self, transaction: Transaction) -> Result<()> {
        let commit = &transaction.commit;
        if transaction.spool.is_empty() {
            self.progress.reach(commit.end_lsn);
            return Ok(());
        }
        while self.orders.hold.is_some_and(|hold| commit.lsn >= hold) {
            self.commit_group()?;
            self.tend()?;
            self.interrupt.sleep(TICK)?;
        }
        if self.orders.skip == Some(commit.lsn) {
            self.commit_group()?;
            self.bets.lose();
            self.writer.queue("BEGIN")?;
            self.progress.commit(&mut self.writer, commit, &Tally::default(), &[])?;
            log::warn!("skipped the transaction at commit LSN {}, as asked", commit.lsn);
            return Ok(());
        }
        if self.bets.is_on(commit.streamed_xid) {
            self.commit_group()?;
            if self.bets.settle(&transaction, &mut self.routes, &mut self.progress)? {
                return Ok(());
            }
        }
        self.add_to_group(transaction)
    }

    fn add_to_group(&mut self, transaction: Transaction) -> Result<()> {
        let ordered = self.routes.lessons.ordered;
        let group = match &mut self.group {
            Some(group) => group,
            none => none.insert(Group::begin(&mut self.writer, ordered, self.bets.is_open())?),
        };
        self.progress.reach(transaction.commit.end_lsn);
        match group.add(transaction, &mut self.routes, &mut self.writer) {
            Err(error) => self.replay(error),
            Ok(()) if group.is_full() => self.commit_group(),
            Ok(()) => Ok(()),
        }
    }

    fn commit_group(&mut self) -> Result<()> {
        let Some(group) = &mut self.group else { return Ok(()) };
        let committed = group.commit(&mut self.writer, &mut self.progress);
        committed.map(|()| self.group = None).or_else(|error| self.replay(error))
    }

    /// Rolls the group back, and applies its transactions one at a time.
    fn replay(&mut self, error: Error) -> Result<()> {
        let may_be_our_lock = error.sqlstate() == sqlstate::LOCK_NOT_AVAILABLE;
        if error.verdict() != Verdict::Stop && !may_be_our_lock {
            return Err(error);
        }
        log::debug!("replaying one transaction at a time: {error}");
        self.metrics.replays.inc();
        self.writer.roll_back()?;
        self.bets.lose();
        self.routes.forget();
        for transaction in self.group.take().into_iter().flat_map(|group| group.transactions) {
            let lsn = transaction.commit.lsn;
            let (routes, writer) = (&mut self.routes, &mut self.writer);
            let applied =
                careful::apply(&transaction, self.policy, routes, writer, &mut self.progress);
            applied.map_err(|error| {
                error.while_doing(format!("cannot apply the transaction at commit LSN {lsn}"))
            })?;
        }
        Ok(())
    }
}
