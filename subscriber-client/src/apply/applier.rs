//! The apply loop.

use std::time::{Duration, Instant};

use pgmi_wire::{Change, Lsn};

use super::Routes;
use super::assembly::{Arrival, Assembly, Owner};
use super::bet::{Bet, IMPATIENT, Loaders, commit_together};
use super::careful::Careful;
use super::merge::Merger;
use super::orders::Orders;
use super::progress::Progress;
use super::transaction::{Step, Transaction};
use crate::error::{Error, Result, Verdict, sqlstate};
use crate::failpoint::crash_point;
use crate::interrupt::{Interrupt, TICK};
use crate::load::Writer;
use crate::settings::{OnConflict, Settings};
use crate::source::{Event, Lookout, Receiver};
use crate::spool::{Spool, SpoolDir};
use crate::state::Fence;
use crate::watch::{Metrics, Tally};

/// A target transaction takes no more source transactions past any of these.
const GROUP_TRANSACTIONS: usize = 10_000;
const GROUP_BYTES: u64 = 8 << 20;
const GROUP_TIME: Duration = Duration::from_millis(250);
/// A transaction that is sent whole is worth a bet from this many rows on.
const FEWEST_BET_ROWS: usize = 8192;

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

/// The source transactions in the open target transaction. They are kept for a replay.
struct Group {
    transactions: Vec<Transaction>,
    merger: Merger,
    tally: Tally,
    bytes: u64,
    began: Instant,
}

pub struct Applier<'a> {
    receiver: Receiver,
    assembly: Assembly,
    routes: Routes<'a>,
    writer: Writer,
    progress: Progress,
    orders: Orders,
    group: Option<Group>,
    bet: Option<Bet>,
    loaders: Loaders,
    /// Open transactions that get no bet, or no second one.
    no_bets: Vec<Owner>,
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
        Ok(Self {
            receiver,
            assembly: Assembly::new(setup.spool_dir.clone()),
            orders: Orders::read(fence, routes.control)?,
            routes,
            writer,
            progress: Progress::new(&fence.slot, setup.start, setup.lookout, setup.metrics),
            group: None,
            bet: None,
            loaders: Loaders {
                fence: fence.clone(),
                encoding: setup.encoding.to_owned(),
                jobs: setup.settings.apply_jobs,
                idle: Vec::new(),
            },
            no_bets: Vec::new(),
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
            let _ = self.acknowledge_before_leaving();
        }
        outcome
    }

    fn acknowledge_before_leaving(&mut self) -> Result<()> {
        let control = &mut *self.routes.control;
        control.interrupt_by(&Interrupt::default());
        control.give_up_after(Duration::from_secs(1));
        self.progress.acknowledge_stored(control, &self.receiver)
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
        self.loaders.fence.target.interrupt.check()?;
        if self.orders.refresh(self.routes.control)? {
            self.commit_group()?;
            self.lose_bet();
            self.routes.forget();
        }
        self.receiver.set_eager(self.goal.is_some() || self.orders.hold.is_some());
        if self.bet.as_ref().is_some_and(Bet::is_lost) {
            self.lose_bet();
        }
        if self.group.as_ref().is_some_and(|group| group.began.elapsed() >= GROUP_TIME) {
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
        self.assembly.decoder.push(frames);
        while let Some(arrival) = self.assembly.next()? {
            match arrival {
                Arrival::Change(owner, change) => self.on_change(owner, &change)?,
                Arrival::Abort { xid, subxid } => {
                    let is_hit = |bet: &Bet| {
                        bet.owner == Some(xid) && (xid == subxid || bet.has_loaded(subxid))
                    };
                    if self.bet.as_ref().is_some_and(is_hit) {
                        self.lose_bet();
                    }
                    self.no_bets.retain(|&owner| xid != subxid || owner != Some(xid));
                }
                Arrival::Commit(transaction) => {
                    let lsn = transaction.commit.lsn;
                    self.progress.reach(lsn);
                    if self.goal.is_some_and(|goal| lsn >= goal) && !transaction.spool.is_empty() {
                        return Ok(());
                    }
                    let owner = transaction.commit.streamed_xid;
                    self.on_commit(transaction)?;
                    self.no_bets.retain(|&other| other != owner);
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
        if self.bet.as_ref().is_some_and(|bet| bet.owner == owner) {
            self.commit_group()?;
            return self
                .bet
                .as_mut()
                .map_or(Ok(()), |bet| bet.offer(change, &mut self.routes, lsn));
        }
        let is_worth = |spool: &&Spool| owner.is_some() || spool.rows >= FEWEST_BET_ROWS;
        let is_free = self.bet.is_none() && !self.no_bets.contains(&owner);
        let spool = self.assembly.spool(owner).filter(|_| is_free).filter(is_worth);
        let Some(has_only_inserts) = spool.map(|spool| spool.has_only_inserts) else {
            return Ok(());
        };
        self.no_bets.push(owner);
        if Bet::route_for(change, &mut self.routes, lsn)?.is_none() {
            return Ok(());
        }
        self.commit_group()?;
        let bet = self.bet.insert(Bet::place(owner, has_only_inserts, &mut self.loaders));
        for change in
            self.assembly.spool(owner).into_iter().flat_map(|s| s.changes(&self.assembly.decoder))
        {
            bet.offer(&change?, &mut self.routes, lsn)?;
        }
        Ok(())
    }

    fn lose_bet(&mut self) {
        if self.bet.take().is_some() {
            self.metrics.early_rollbacks.inc();
        }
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
            self.loaders.fence.target.interrupt.sleep(TICK)?;
        }
        let has_bet = self.bet.as_ref().is_some_and(|bet| bet.owner == commit.streamed_xid);
        if self.orders.skip == Some(commit.lsn) {
            self.commit_group()?;
            self.lose_bet();
            self.writer.queue("BEGIN")?;
            self.progress.commit(&mut self.writer, commit, &Tally::default(), &[])?;
            log::warn!("skipped the transaction at commit LSN {}, as asked", commit.lsn);
            return Ok(());
        }
        if has_bet {
            self.commit_group()?;
            if self.settle_bet(&transaction)? {
                return Ok(());
            }
        }
        self.add_to_group(transaction)
    }

    /// Commits the early load. Returns false if it was rolled back instead.
    fn settle_bet(&mut self, transaction: &Transaction) -> Result<bool> {
        let Some(bet) = self.bet.take() else { return Ok(false) };
        let (taken, mut tally) = (bet.taken, bet.tally);
        let loaded = bet.collect(&transaction.commit).and_then(|mut writers| {
            let mut merger = Merger::new(self.routes.lessons.ordered);
            if let Some(leader) = writers.first_mut() {
                write(
                    transaction,
                    taken,
                    &self.assembly,
                    &mut self.routes,
                    (&mut merger, leader),
                    &mut tally,
                )?;
                merger.flush(leader)?;
                leader.finish()?;
            }
            Ok(writers)
        });
        let mut writers = match loaded {
            Ok(writers) => writers,
            Err(error) if matches!(error.verdict(), Verdict::Interrupted | Verdict::Restart) => {
                return Err(error);
            }
            Err(error) => {
                log::debug!("replaying from the spool: {error}");
                self.metrics.early_rollbacks.inc();
                return Ok(false);
            }
        };
        let commit = |leader: &mut Writer, prepared: &[String]| {
            self.progress.commit(leader, &transaction.commit, &tally, prepared)
        };
        commit_together(&mut writers, &self.loaders.fence.slot, commit)?;
        self.metrics.early_applies.inc();
        self.loaders.idle = writers;
        Ok(true)
    }

    fn add_to_group(&mut self, transaction: Transaction) -> Result<()> {
        if self.group.is_none() {
            self.writer.queue("BEGIN")?;
            if self.bet.is_some() {
                self.writer.queue(IMPATIENT)?;
            }
        }
        let group = self.group.get_or_insert_with(|| Group {
            transactions: Vec::new(),
            merger: Merger::new(self.routes.lessons.ordered),
            tally: Tally::default(),
            bytes: 0,
            began: Instant::now(),
        });
        let sink = (&mut group.merger, &mut self.writer);
        let written =
            write(&transaction, 0, &self.assembly, &mut self.routes, sink, &mut group.tally);
        self.progress.reach(transaction.commit.end_lsn);
        group.bytes += transaction.spool.bytes();
        group.transactions.push(transaction);
        match written {
            Err(error) => self.replay(error),
            Ok(())
                if group.bytes >= GROUP_BYTES || group.transactions.len() >= GROUP_TRANSACTIONS =>
            {
                self.commit_group()
            }
            Ok(()) => Ok(()),
        }
    }

    fn commit_group(&mut self) -> Result<()> {
        let Some(Group { transactions, merger, tally, .. }) = &mut self.group else {
            return Ok(());
        };
        let committed = merger.flush(&mut self.writer).and_then(|()| match transactions.last() {
            Some(last) => self.progress.commit(&mut self.writer, &last.commit, tally, &[]),
            None => Ok(()),
        });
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
        self.lose_bet();
        self.routes.forget();
        for transaction in self.group.take().into_iter().flat_map(|group| group.transactions) {
            let lsn = transaction.commit.lsn;
            let applied = self.apply_carefully(&transaction);
            applied.map_err(|error| {
                error.while_doing(format!("cannot apply the transaction at commit LSN {lsn}"))
            })?;
        }
        Ok(())
    }

    fn apply_carefully(&mut self, transaction: &Transaction) -> Result<()> {
        self.writer.queue("BEGIN")?;
        let (policy, lsn) = (self.policy, transaction.commit.lsn);
        let (mut tally, mut reports) = (Tally { transactions: 1, ..Tally::default() }, Vec::new());
        let apply = |step: Step, routes: &mut Routes| {
            let (writer, tally, reports) = (&mut self.writer, &mut tally, &mut reports);
            let (catalog, ordered) = (&mut *routes.control, routes.lessons.ordered);
            Careful { writer, catalog, ordered, policy, lsn, tally, reports }.apply(step)
        };
        transaction.for_each_step(0, &self.assembly.decoder, &mut self.routes, apply)?;
        self.progress.commit(&mut self.writer, &transaction.commit, &tally, &[])?;
        reports.iter().for_each(|report| log::warn!("{report}"));
        match (tally.conflicts + tally.missing_rows).saturating_sub(reports.len() as u64) {
            0 => {}
            more => log::warn!("and {more} more such rows at commit LSN {lsn}"),
        }
        Ok(())
    }
}

/// Sends a transaction down the fast path, after its first `skip` changes.
fn write(
    transaction: &Transaction,
    skip: usize,
    assembly: &Assembly,
    routes: &mut Routes,
    (merger, writer): (&mut Merger, &mut Writer),
    tally: &mut Tally,
) -> Result<()> {
    tally.transactions += 1;
    transaction.for_each_step(skip, &assembly.decoder, routes, |step, _| {
        if let Step::Rows(_, operation, rows) = &step {
            tally.add_rows(*operation, rows);
        }
        merger.add(step, writer)
    })
}
