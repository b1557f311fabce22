//! The apply loop: takes what arrives, and sends each transaction down one of the paths.

use std::time::Duration;

use pgmi_wire::{Change, Lsn};

use super::buffer::{Owner, StreamEvent, TransactionBuffer};
use super::commit_group::CommitGroup;
use super::control_requests::ControlRequests;
use super::early_apply::EarlyApply;
use super::early_load::{EarlyLoad, Loaders};
use super::position::Position;
use super::spool::SpoolDir;
use super::transaction::Transaction;
use super::{RelationMap, serial};
use crate::model::error::{Error, ErrorKind, Result, sqlstate};
use crate::model::interrupt::{Interrupt, TICK};
use crate::model::options::{OnConflict, RunOptions};
use crate::source::{Event, PluginStream, PublicationMonitor};
use crate::store::TargetSession;
use crate::target::Writer;
use crate::telemetry::failpoint::crash_point;
use crate::telemetry::{Metrics, Tally};

pub struct Setup<'a> {
    pub settings: &'a RunOptions,
    pub target_session: &'a TargetSession,
    pub encoding: &'a str,
    pub spool_dir: &'a SpoolDir,
    pub monitor: &'a PublicationMonitor,
    pub metrics: &'a Metrics,
    pub start: Lsn,
    /// Apply every commit before this, then return.
    pub end_lsn: Option<Lsn>,
}

pub struct ApplyWorker<'a> {
    stream: PluginStream,
    buffer: TransactionBuffer,
    relations: RelationMap<'a>,
    writer: Writer,
    position: Position,
    requests: ControlRequests,
    group: Option<CommitGroup>,
    early_apply: EarlyApply,
    interrupt: Interrupt,
    policy: OnConflict,
    end_lsn: Option<Lsn>,
    metrics: Metrics,
}

impl<'a> ApplyWorker<'a> {
    pub fn new(
        setup: &Setup,
        stream: PluginStream,
        relations: RelationMap<'a>,
        writer: Writer,
    ) -> Result<Self> {
        let target_session = setup.target_session;
        let loaders = Loaders {
            target_session: target_session.clone(),
            encoding: setup.encoding.to_owned(),
            jobs: setup.settings.apply_jobs,
            idle: Vec::new(),
        };
        Ok(Self {
            stream,
            buffer: TransactionBuffer::new(setup.spool_dir.clone()),
            requests: ControlRequests::read(target_session, relations.control)?,
            relations,
            writer,
            position: Position::new(
                &target_session.slot,
                setup.start,
                setup.monitor,
                setup.metrics,
            ),
            group: None,
            early_apply: EarlyApply::new(loaders, setup.metrics),
            interrupt: target_session.target.interrupt.clone(),
            policy: setup.settings.subscription.on_conflict,
            end_lsn: setup.end_lsn,
            metrics: setup.metrics.clone(),
        })
    }

    /// Returns once the goal is durable on the target.
    pub fn run(mut self) -> Result<()> {
        let outcome = self.apply_stream();
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            // Lets the source free what was applied. If this fails, the next run does it.
            let control = self.relations.control.limit_to(Duration::from_secs(1));
            let _ = self.position.acknowledge_applied(control, &self.stream);
        }
        outcome
    }

    fn apply_stream(&mut self) -> Result<()> {
        while self.end_lsn.is_none_or(|end_lsn| self.position.received_lsn < end_lsn) {
            self.housekeeping()?;
            // Merging never waits: it takes only what has already arrived.
            let timeout = if self.group.is_some() { Duration::ZERO } else { TICK };
            match self.stream.next(timeout) {
                Ok(Some(Event::Frames(frames))) => self.on_frames(&frames)?,
                Ok(Some(Event::Position { lsn, wants_reply })) => {
                    self.position.advance_received(lsn);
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
    fn housekeeping(&mut self) -> Result<()> {
        self.interrupt.check()?;
        if self.requests.refresh(self.relations.control)? {
            self.commit_group()?;
            self.early_apply.abort();
            self.relations.forget();
        }
        self.stream.set_eager(self.end_lsn.is_some() || self.requests.pause.is_some());
        self.early_apply.abort_if_failed();
        if self.group.as_ref().is_some_and(CommitGroup::is_overdue) {
            self.commit_group()?;
        }
        if self.group.is_none() { self.flush(self.requests.pause.is_some()) } else { Ok(()) }
    }

    fn flush(&mut self, is_urgent: bool) -> Result<()> {
        self.commit_group()?;
        self.position.flush(&mut self.writer, &self.stream, is_urgent)
    }

    fn on_frames(&mut self, frames: &[u8]) -> Result<()> {
        crash_point("after-receive");
        self.buffer.push(frames);
        while let Some(event) = self.buffer.next()? {
            match event {
                StreamEvent::Change(owner, change) => self.on_change(owner, &change)?,
                StreamEvent::Abort { xid, subxid } => self.early_apply.on_abort(xid, subxid),
                StreamEvent::Commit(transaction) => {
                    let lsn = transaction.commit.lsn;
                    self.position.advance_received(lsn);
                    if self.end_lsn.is_some_and(|end_lsn| lsn >= end_lsn)
                        && !transaction.spool.is_empty()
                    {
                        return Ok(());
                    }
                    let owner = transaction.commit.streamed_xid;
                    self.on_commit(transaction)?;
                    self.early_apply.forget(owner);
                }
            }
        }
        Ok(())
    }

    fn on_change(&mut self, owner: Owner, change: &Change) -> Result<()> {
        if let Change::Batch(batch) = change {
            self.metrics.received_rows.inc_by(batch.rows() as u64);
        }
        let lsn = self.position.received_lsn;
        if self.early_apply.is_on(owner) {
            self.commit_group()?;
            return self.early_apply.apply(change, &mut self.relations, lsn);
        }
        if !self
            .buffer
            .spool(owner)
            .is_some_and(|spool| self.early_apply.should_begin(owner, spool))
            || EarlyLoad::mapping_for(change, &mut self.relations, lsn)?.is_none()
        {
            return Ok(());
        }
        self.commit_group()?;
        let Some(spool) = self.buffer.spool(owner) else { return Ok(()) };
        self.early_apply.begin(owner, spool, &mut self.relations, lsn)
    }

    fn on_commit(&mut self, transaction: Transaction) -> Result<()> {
        let commit = &transaction.commit;
        if transaction.spool.is_empty() {
            self.position.advance_received(commit.end_lsn);
            return Ok(());
        }
        while self.requests.pause.is_some_and(|pause| commit.lsn >= pause) {
            self.commit_group()?;
            self.housekeeping()?;
            self.interrupt.sleep(TICK)?;
        }
        if self.requests.skip == Some(commit.lsn) {
            self.commit_group()?;
            self.early_apply.abort();
            self.writer.queue("BEGIN")?;
            self.position.commit(&mut self.writer, commit, &Tally::default(), &[])?;
            log::warn!("skipped the transaction at commit LSN {}, as asked", commit.lsn);
            return Ok(());
        }
        if self.early_apply.is_on(commit.streamed_xid) {
            self.commit_group()?;
            if self.early_apply.commit(&transaction, &mut self.relations, &mut self.position)? {
                return Ok(());
            }
        }
        self.add_to_group(transaction)
    }

    fn add_to_group(&mut self, transaction: Transaction) -> Result<()> {
        let ordered = self.relations.options.ordered;
        let group = match &mut self.group {
            Some(group) => group,
            none => none.insert(CommitGroup::begin(
                &mut self.writer,
                ordered,
                self.early_apply.is_open(),
            )?),
        };
        self.position.advance_received(transaction.commit.end_lsn);
        match group.add(transaction, &mut self.relations, &mut self.writer) {
            Err(error) => self.retry_serially(error),
            Ok(()) if group.is_full() => self.commit_group(),
            Ok(()) => Ok(()),
        }
    }

    fn commit_group(&mut self) -> Result<()> {
        let Some(group) = &mut self.group else { return Ok(()) };
        let committed = group.commit(&mut self.writer, &mut self.position);
        committed.map(|()| self.group = None).or_else(|error| self.retry_serially(error))
    }

    /// Rolls the group back, and applies its transactions one at a time.
    fn retry_serially(&mut self, error: Error) -> Result<()> {
        let may_be_our_lock = error.sqlstate() == sqlstate::LOCK_NOT_AVAILABLE;
        if error.kind() != ErrorKind::Fatal && !may_be_our_lock {
            return Err(error);
        }
        log::debug!("replaying one transaction at a time: {error}");
        self.metrics.replays.inc();
        self.writer.roll_back()?;
        self.early_apply.abort();
        self.relations.forget();
        for transaction in self.group.take().into_iter().flat_map(|group| group.transactions) {
            let lsn = transaction.commit.lsn;
            let (relations, writer) = (&mut self.relations, &mut self.writer);
            let applied =
                serial::apply(&transaction, self.policy, relations, writer, &mut self.position);
            applied.map_err(|error| {
                error.while_doing(format!("cannot apply the transaction at commit LSN {lsn}"))
            })?;
        }
        Ok(())
    }
}
