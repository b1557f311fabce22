//! The apply loop: takes what the stream brings, and sends each transaction down one of the paths.
//!
//! `run` returns with an outcome whenever the coordinator has something to decide. The worker keeps
//! the stream and all that it has buffered, and the next call goes on from there.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pgmi_core::model::activity::ApplyPhase;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::{RunOptions, StreamOption};
use pgmi_core::model::sql::{self, TableName};
use pgmi_core::model::tally::Tally;
use pgmi_core::plan::Method;
use pgmi_core::tables::TableSet;
use pgmi_wire::{Change, Lsn};

use super::buffer::{Owner, StreamEvent, TransactionBuffer};
use super::catch_up::{CatchUp, PassOutcome};
use super::commit_group::CommitGroup;
use super::control_requests::ControlRequests;
use super::early_apply::EarlyApply;
use super::executor::{Executor, WriteRules};
use super::jobs::Jobs;
use super::position::{Position, Urgency};
use super::relation_map::{RelationMap, Unready};
use super::reports::Reports;
use super::sent_groups::SentGroups;
use super::serial::failure_at;
use super::spool::SpoolDir;
use super::transaction::SourceTransaction;
use crate::pg::{Interrupt, TICK};
use crate::source::{ChangeStream, Event, PublicationMonitor, has_backlog};
use crate::store::{TargetSession, notes};
use crate::target::{Catalog, Expect, Prefetcher, Writer};
use crate::telemetry::{Metrics, crash_point};

/// How long `run` goes on before it yields: between groups, and at the latest.
const TIME_SLICE: Duration = Duration::from_millis(200);
const MAX_TIME_SLICE: Duration = Duration::from_secs(1);
/// A slice is also this many times as long as the coordinator's turns, whose queries take long on a distant target.
const SLICE_FACTOR: u32 = 4;
const LONGEST_TIME_SLICE: Duration = Duration::from_secs(5);
/// How often an idle worker looks whether a table's copy has ended, or a commit has been answered.
const SYNC_WAIT: Duration = Duration::from_millis(4);

/// Why `run` returned. With each, no commit group is open on the target.
pub enum ApplyOutcome {
    /// Every commit before the end of the `Limits` is durable on the target.
    ReachedEnd,
    /// Its time slice is over, or the coordinator has something to do.
    Yielded,
    /// The next transaction changes a table that is not in the table list.
    UnknownTable,
    /// The next transaction can be applied only from a stream that has this option.
    NeedsOption(StreamOption),
    /// The next transaction failed on its own and was rolled back. Another call tries it again.
    Failed(Error),
}

/// Leaves the apply loop.
enum Exit {
    Outcome(ApplyOutcome),
    Error(Error),
}

impl From<Error> for Exit {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<Unready> for Exit {
    fn from(unready: Unready) -> Self {
        Self::Outcome(match unready {
            Unready::UnknownTable => ApplyOutcome::UnknownTable,
            Unready::NeedsOption(option) => ApplyOutcome::NeedsOption(option),
        })
    }
}

type Flow<T = ()> = std::result::Result<T, Exit>;

pub struct ApplySetup<'a> {
    pub options: &'a RunOptions,
    pub target_session: &'a TargetSession,
    pub encoding: &'a str,
    pub spool_dir: &'a SpoolDir,
    pub monitor: &'a PublicationMonitor,
    pub metrics: &'a Metrics,
    pub prefetcher: &'a Prefetcher,
    pub start_lsn: Lsn,
}

/// Where `run` is to end or yield.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// `run` yields once this is applied.
    pub wake_at: Option<Lsn>,
    /// Apply every commit before this, and no other.
    pub lsn: Option<Lsn>,
    /// While it is set, `run` does not end.
    pub awaits_sync: bool,
    /// The same, and a pause may ask for commits past `lsn`.
    pub awaits_comparison: bool,
    /// A copy cannot begin until this stream has ended.
    pub needs_new_stream: bool,
}

impl Limits {
    fn is_reached(self, received_lsn: Lsn) -> bool {
        !self.awaits_sync
            && !self.awaits_comparison
            && self.lsn.is_some_and(|end| received_lsn >= end)
    }
}

pub struct Applier {
    stream: ChangeStream,
    buffer: TransactionBuffer,
    relations: RelationMap,
    writer: Writer,
    position: Position,
    requests: ControlRequests,
    early_apply: EarlyApply,
    jobs: Jobs,
    /// Committed transactions, in their order: those to retry serially, the sent groups, the open group, the next one.
    to_retry: VecDeque<SourceTransaction>,
    sent: SentGroups,
    group: Option<CommitGroup>,
    next: Option<SourceTransaction>,
    interrupt: Interrupt,
    rules: WriteRules,
    /// The source's clock when it sent the last frames, and whether their last commit was old then.
    sent_at: i64,
    has_backlog: bool,
    limits: Limits,
    yielded_at: Option<Instant>,
    last_turn: Duration,
    metrics: Metrics,
}

impl Applier {
    pub fn new(
        setup: &ApplySetup,
        stream: ChangeStream,
        mut relations: RelationMap,
        mut writer: Writer,
    ) -> Result<Self> {
        let session = setup.target_session;
        let rules = WriteRules::of(setup.options);
        let waits = &setup.metrics.observations.waits;
        relations.connection().report_waits_to(waits);
        writer.connection()?.report_waits_to(waits);
        Ok(Self {
            stream,
            buffer: TransactionBuffer::new(setup.spool_dir.clone()),
            requests: ControlRequests::read(session, &mut relations)?,
            relations,
            writer: setup.prefetcher.serve(writer)?,
            position: Position::new(
                &session.slot,
                setup.start_lsn,
                &rules.budget,
                setup.monitor,
                setup.metrics,
            ),
            early_apply: EarlyApply::new(setup.metrics),
            jobs: Jobs::new(session, setup.encoding, &rules, setup.prefetcher, waits),
            to_retry: VecDeque::new(),
            sent: SentGroups::default(),
            group: None,
            next: None,
            interrupt: session.target.interrupt.clone(),
            rules,
            sent_at: 0,
            has_backlog: false,
            limits: Limits::default(),
            yielded_at: None,
            last_turn: Duration::ZERO,
            metrics: setup.metrics.clone(),
        })
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
    }

    pub fn catalog(&mut self) -> &mut Catalog {
        self.relations.catalog()
    }

    /// The tables of the last `ApplyOutcome::UnknownTable`.
    pub fn unknown_tables(&self) -> Vec<(SourceOid, TableName)> {
        self.relations.unknown_tables()
    }

    /// Has this table's target looked up again.
    pub fn forget_target_of(&mut self, table: SourceOid) {
        self.relations.forget_target_of(table);
    }

    /// It yields early if `is_wanted`, which is called often.
    pub fn run(&mut self, is_wanted: &dyn Fn() -> bool) -> Result<ApplyOutcome> {
        let exit = match self.apply_stream(is_wanted) {
            Ok(()) => Exit::Outcome(ApplyOutcome::ReachedEnd),
            // If the group fails, that comes first. The other outcome recurs once it is dealt with.
            Err(Exit::Outcome(outcome)) => {
                self.commit_group().err().unwrap_or(Exit::Outcome(outcome))
            }
            Err(exit) => exit,
        };
        self.yielded_at = Some(Instant::now());
        match exit {
            Exit::Outcome(outcome) => Ok(outcome),
            Exit::Error(error) => Err(error),
        }
    }

    pub fn has_applied_changes(&self) -> bool {
        self.position.has_applied_changes()
    }

    pub fn applied_lsn(&self) -> Lsn {
        self.position.applied_lsn()
    }

    pub fn set_tables(&mut self, tables: &Arc<TableSet>) {
        self.relations.set_tables(tables);
        self.early_apply.abort_unless_current(&self.relations);
    }

    /// Applies all that the queue has for a table, which the table list must have as streaming. Returns
    /// false if the queue does not fit the table's rows.
    pub fn drain_queue(&mut self, mut catch_up: CatchUp) -> Result<bool> {
        loop {
            match catch_up.apply_next(&mut self.relations, &mut self.writer) {
                Ok(PassOutcome::Applied(pass)) if pass.may_have_more => {}
                Ok(PassOutcome::Applied(_)) => return Ok(true),
                Ok(PassOutcome::NeedsText) => return Ok(false),
                Err(error) if error.is_of_this_transaction() => {
                    log::debug!("the queue does not fit the table's rows: {error}");
                    return self.writer.roll_back().map(|()| false);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Call this before DDL on the target, which would otherwise wait for an early apply's locks.
    pub fn prepare_for_ddl(&mut self) {
        self.early_apply.abort();
        self.relations.forget();
    }

    /// The commit LSN of the next transaction, if that has DDL and all before it is applied. `run` yields
    /// at such a one, and leaves it to `apply_alone`.
    pub fn waiting_ddl(&self) -> Option<Lsn> {
        let SourceTransaction { commit, spool } = self.next.as_ref()?;
        let is_due = self.to_retry.is_empty()
            && self.position.applied_lsn() >= commit.lsn
            && self.may_apply(commit.lsn);
        (is_due
            && !self.requests.skips(commit.lsn)
            && self.relations.has_ddl(spool.relations(), commit.lsn))
        .then_some(commit.lsn)
    }

    /// Has `write` put the next transaction into a target transaction of its own, and commits that. If `write` breaks
    /// off, that is rolled back, and the transaction is still the next.
    pub fn apply_alone<B>(
        &mut self,
        write: impl FnOnce(
            &SourceTransaction,
            &mut RelationMap,
            &mut Writer,
            &mut Reports,
        ) -> Result<ControlFlow<B, Tally>>,
    ) -> Result<ControlFlow<B>> {
        let Some(transaction) = &self.next else { return Ok(ControlFlow::Continue(())) };
        let tables = self.relations.tables().clone();
        let mut reports = Reports::default();
        self.writer.queue("BEGIN")?;
        match write(transaction, &mut self.relations, &mut self.writer, &mut reports)? {
            ControlFlow::Continue(tally) => {
                self.position.commit(
                    &mut self.writer,
                    std::slice::from_ref(transaction),
                    &self.relations,
                    &reports.added_to(&tally),
                    &[],
                )?;
                reports.log();
                self.early_apply.forget(transaction.commit.streamed_xid);
                self.next = None;
                Ok(ControlFlow::Continue(()))
            }
            ControlFlow::Break(reason) => {
                self.writer.roll_back()?;
                self.relations.forget();
                self.relations.set_tables(&tables);
                Ok(ControlFlow::Break(reason))
            }
        }
    }

    /// After a signal: lets the source free what was applied. If this fails, the next run does it.
    pub fn acknowledge_applied(&mut self) {
        let _ = self.sent.confirm_without_waiting(&mut self.writer, &mut self.position);
        let control = self.relations.connection().limit_to(Duration::from_secs(1));
        let _ = self.position.acknowledge_applied(control, &self.stream);
    }

    fn apply_stream(&mut self, is_wanted: &dyn Fn() -> bool) -> Flow {
        let began = Instant::now();
        let turn = self.yielded_at.map_or(Duration::ZERO, |then| began - then);
        // One long turn says nothing of the distance.
        let usual_turn = turn.min(std::mem::replace(&mut self.last_turn, turn));
        let shortest_slice = (usual_turn * SLICE_FACTOR).min(LONGEST_TIME_SLICE);
        self.set_phase(ApplyPhase::Writing);
        self.jobs.recount(self.relations.connection())?;
        self.retry_serially()?;
        loop {
            self.apply_buffered()?;
            if self.limits.is_reached(self.position.received_lsn()) {
                return self.flush(Urgency::Now);
            }
            if self.limits.wake_at.is_some_and(|lsn| self.position.received_lsn() >= lsn) {
                self.flush(Urgency::Now)?;
                return Err(Exit::Outcome(ApplyOutcome::Yielded));
            }
            self.housekeeping()?;
            let slice = if self.group.is_some() {
                MAX_TIME_SLICE
            } else {
                MAX_TIME_SLICE.min(TIME_SLICE * self.rules.budget.rest_factor)
            };
            if self.next.is_some() {
                self.set_phase(ApplyPhase::Paused);
                self.interrupt.sleep(TICK)?;
                self.set_phase(ApplyPhase::Writing);
            } else {
                self.receive()?;
            }
            // Each slice takes something from the stream, however long the steps before that were.
            if began.elapsed() >= slice.max(shortest_slice) || is_wanted() {
                self.apply_buffered()?;
                return Err(Exit::Outcome(ApplyOutcome::Yielded));
            }
        }
    }

    fn receive(&mut self) -> Flow {
        let timeout = match &self.group {
            Some(group) if self.has_backlog => group.backlog_wait(),
            Some(_) => {
                // Waking for each transaction would cost more than applying it, and none is committed any sooner for it.
                if !self.stream.has_event() {
                    std::thread::sleep(self.sent.time_to_gather());
                }
                Duration::ZERO
            }
            None if self.limits.awaits_sync || !self.sent.is_empty() => SYNC_WAIT,
            None => TICK,
        };
        self.set_phase(ApplyPhase::Receiving);
        let event = self.stream.next(timeout);
        self.set_phase(ApplyPhase::Writing);
        match event {
            Ok(Some(Event::Frames { bytes, sent_at })) => {
                crash_point("after-receive");
                self.buffer.push(&bytes);
                self.sent_at = sent_at;
            }
            Ok(Some(Event::Position { lsn, wants_reply })) => {
                self.position.advance_received(lsn);
                if wants_reply {
                    self.flush(Urgency::Now)?;
                }
            }
            Ok(Some(Event::NeedsOption(option))) => {
                return Err(Exit::Outcome(ApplyOutcome::NeedsOption(option)));
            }
            Ok(None) => self.send_group()?,
            Err(error) => {
                return match self.commit_group() {
                    Err(Exit::Outcome(ApplyOutcome::Failed(failure))) => Err(failure.into()),
                    committed => committed.and(Err(error.into())),
                };
            }
        }
        Ok(())
    }

    pub fn set_phase(&self, phase: ApplyPhase) {
        self.metrics.observations.set_phase(phase);
    }

    /// What has to happen now and then, whatever arrives.
    fn housekeeping(&mut self) -> Flow {
        self.interrupt.check()?;
        if self.requests.refresh(&mut self.relations)? {
            self.commit_group()?;
            self.early_apply.abort();
            self.relations.forget();
        }
        let is_paused = self.requests.pause().is_some();
        self.stream
            .feedback()
            .set_eager(self.limits.lsn.is_some() || self.limits.wake_at.is_some() || is_paused);
        self.early_apply.abort_if_failed();
        if self.limits.needs_new_stream {
            self.flush(Urgency::Now)?;
            return Err(Exit::Outcome(ApplyOutcome::NeedsOption(StreamOption::RenewedForCopy)));
        }
        let may_pause = !is_paused && self.limits.lsn.is_none() && self.next.is_none();
        if may_pause && self.buffer.is_due_for_new_stream(self.relations.tables()) {
            self.flush(Urgency::Now)?;
            return Err(Exit::Outcome(ApplyOutcome::NeedsOption(StreamOption::Renewed)));
        }
        if self.group.as_ref().is_some_and(|group| group.is_overdue(self.has_backlog)) {
            self.send_group()?;
        }
        if self.group.is_some() {
            return Ok(());
        }
        // Storing each of several positions that wait would take longer than they take to arrive.
        let is_at_last_event = self.next.is_some() || !self.stream.has_event();
        self.flush(if is_paused && is_at_last_event { Urgency::Now } else { Urgency::Periodic })
    }

    fn flush(&mut self, urgency: Urgency) -> Flow {
        if urgency == Urgency::Now || self.position.is_flush_due(urgency) {
            self.commit_group()?;
        }
        if self.position.is_flush_due(urgency) && self.sent.is_empty() {
            self.position.flush(&mut self.writer, &self.stream)?;
        }
        Ok(())
    }

    /// Applies what has been received, up to a commit that may not be applied yet.
    fn apply_buffered(&mut self) -> Flow {
        loop {
            self.apply_next()?;
            if self.next.is_some() {
                return self.commit_group();
            }
            match self.buffer.next()? {
                Some(StreamEvent::Change(owner, change)) => self.on_change(owner, &change)?,
                Some(StreamEvent::Abort { xid, subxid }) => self.early_apply.on_abort(xid, subxid),
                Some(StreamEvent::Commit(transaction)) => {
                    self.position.advance_received(transaction.commit.lsn);
                    self.has_backlog = has_backlog(self.sent_at, transaction.commit.time);
                    self.next = Some(transaction);
                }
                None => return Ok(()),
            }
        }
    }

    /// The change is already spooled, so this only concerns applying it before its commit.
    fn on_change(&mut self, owner: Owner, change: &Change) -> Flow {
        self.metrics.received_rows.inc_by(change.rows() as u64);
        let lsn = self.position.received_lsn();
        if self.early_apply.is_on(owner) {
            self.commit_group()?;
            return Ok(self.early_apply.apply(change, &mut self.relations, lsn)?);
        }
        let is_large = self.buffer.spool(owner).is_some_and(|spool| {
            self.early_apply.should_begin(owner, spool)
                && !self.relations.has_ddl(spool.relations(), Lsn(u64::MAX))
        });
        if !is_large
            || !change.relations().iter().all(|relation| self.relations.is_streaming(relation, lsn))
        {
            return Ok(());
        }
        // Finding this out now spares receiving the whole transaction twice.
        if let Some(unready) = self.relations.unready(change.relations().iter(), lsn)? {
            return Err(unready.into());
        }
        self.commit_group()?;
        let Some(spool) = self.buffer.spool(owner) else { return Ok(()) };
        Ok(self.early_apply.begin(owner, spool, &mut self.relations, &mut self.jobs, lsn)?)
    }

    fn may_apply(&self, commit_lsn: Lsn) -> bool {
        let is_before_end = self.limits.lsn.is_none_or(|end| commit_lsn < end);
        match self.requests.pause() {
            Some(pause) => {
                pause.allows(commit_lsn) && (is_before_end || self.limits.awaits_comparison)
            }
            None => is_before_end,
        }
    }

    /// Leaves `next` in place if it has to wait, and whenever it exits before the transaction is taken.
    fn apply_next(&mut self) -> Flow {
        let Some(transaction) = &self.next else { return Ok(()) };
        let commit_lsn = transaction.commit.lsn;
        let owner = transaction.commit.streamed_xid;
        let is_empty = transaction.spool.is_empty();
        let is_skipped = self.requests.skips(commit_lsn);
        if !is_empty && !self.may_apply(commit_lsn) {
            return Ok(());
        }
        if !is_skipped && self.relations.has_ddl(transaction.spool.relations(), commit_lsn) {
            self.commit_group()?;
            self.position.store_received(&mut self.writer)?;
            return Err(Exit::Outcome(ApplyOutcome::Yielded));
        }
        if !is_skipped && let Some(unready) = transaction.unready(&mut self.relations)? {
            return Err(unready.into());
        }
        if is_skipped || self.early_apply.is_on(owner) {
            self.commit_group()?;
        }
        let Some(transaction) = self.next.take() else { return Ok(()) };
        self.early_apply.forget(owner);
        if is_empty {
            self.position.advance_received(transaction.commit.end_lsn);
            return Ok(());
        }
        if is_skipped {
            return Ok(self.skip(&transaction)?);
        }
        if self.early_apply.is_on(owner)
            && self.early_apply.commit(
                &transaction,
                &mut self.relations,
                &mut self.jobs,
                &mut self.position,
            )?
        {
            return Ok(());
        }
        self.add_to_group(transaction)
    }

    fn skip(&mut self, transaction: &SourceTransaction) -> Result<()> {
        self.early_apply.abort();
        self.writer.queue("BEGIN")?;
        let lsn = transaction.commit.lsn;
        let streaming = transaction
            .spool
            .relations()
            .filter(|relation| self.relations.is_streaming(relation, lsn));
        let tables: BTreeMap<SourceOid, TableName> =
            streaming.map(|relation| (SourceOid(relation.oid), TableName::of(relation))).collect();
        let oids: Vec<SourceOid> = tables.keys().copied().collect();
        self.writer
            .queue_query(notes::of_skip(self.position.slot(), &oids, lsn), Expect::Anything)?;
        // A copy that resumes must know of its changes, so they are queued, and passed over there.
        let skipped = std::slice::from_ref(transaction);
        let nothing = &Tally::default();
        self.position.commit(&mut self.writer, skipped, &self.relations, nothing, &[])?;
        let changed = if tables.is_empty() {
            String::new()
        } else {
            format!("; it changed {}", sql::list(tables.values()))
        };
        log::warn!("skipped the transaction at commit LSN {lsn}, as asked{changed}");
        Ok(())
    }

    fn add_to_group(&mut self, transaction: SourceTransaction) -> Flow {
        let mut group = match self.group.take() {
            Some(group) => group,
            None => CommitGroup::begin(&mut self.writer, &self.rules, &self.early_apply)?,
        };
        self.position.advance_received(transaction.commit.end_lsn);
        let added = group.add(transaction, &mut self.relations, &mut self.writer);
        let group = self.group.insert(group);
        match added {
            Err(error) => self.abort_group(error),
            Ok(()) if group.is_full() => self.send_group(),
            Ok(()) => Ok(()),
        }
    }

    /// Sends the open group's commit, and goes on without its answer.
    fn send_group(&mut self) -> Flow {
        if self.group.as_ref().is_some_and(CommitGroup::is_worth_sharing) {
            self.confirm_sent()?;
            if let Some(group) = &mut self.group
                && group.commit_shared(
                    &self.relations,
                    &mut self.writer,
                    &mut self.jobs,
                    &mut self.position,
                )?
            {
                self.metrics.shared_commits.inc();
                self.group = None;
            }
        }
        if let Some(group) = &mut self.group
            && let Err(error) =
                group.send_commit(&mut self.relations, &mut self.writer, &mut self.position)
        {
            return self.abort_group(error);
        }
        self.group.take().into_iter().for_each(|group| self.sent.push(group));
        let confirmed = self.sent.confirm_arrived(&mut self.writer, &mut self.position);
        confirmed.or_else(|error| self.abort_group(error))
    }

    /// Returns once all that was taken is applied.
    fn commit_group(&mut self) -> Flow {
        self.send_group()?;
        self.confirm_sent()
    }

    fn confirm_sent(&mut self) -> Flow {
        let confirmed = self.sent.confirm_all(&mut self.writer, &mut self.position);
        confirmed.or_else(|error| self.abort_group(error))
    }

    /// Rolls back every group that has not committed, and applies their transactions again by the next method that may help.
    fn abort_group(&mut self, mut error: Error) -> Flow {
        // The error may be of the open group alone, and those before it may succeed, or fail for a reason of their own.
        if let Err(earlier) = self.sent.confirm_all(&mut self.writer, &mut self.position) {
            error = earlier;
        }
        let mut transactions = self.sent.take_failed(&mut self.position);
        transactions.extend(self.group.take().into_iter().flat_map(CommitGroup::into_transactions));
        let mut method = Method::Sets;
        loop {
            let Some(next) = method.after(&error) else { return Err(error.into()) };
            method = next;
            self.writer.roll_back()?;
            self.early_apply.abort();
            if method == Method::Serial {
                break;
            }
            log::debug!("retrying with a lookup of the rows: {error}");
            match self.write_and_commit(&transactions, method) {
                Ok(()) => return Ok(()),
                Err(again) => error = again,
            }
        }
        log::debug!("retrying one transaction at a time: {error}");
        self.metrics.replays.inc();
        self.relations.forget();
        self.to_retry.extend(transactions);
        self.retry_serially()
    }

    fn write_and_commit(
        &mut self,
        transactions: &[SourceTransaction],
        method: Method,
    ) -> Result<()> {
        let mut executor = Executor::new(method, &self.rules);
        self.writer.queue("BEGIN")?;
        for transaction in transactions {
            executor.add(transaction, &mut self.relations, &mut self.writer)?;
        }
        let tally = executor.finish(&mut self.writer)?;
        let committed =
            self.position.commit(&mut self.writer, transactions, &self.relations, &tally, &[]);
        committed.map_err(|error| match transactions {
            [only] => error.context(failure_at(only.commit.lsn)),
            _ => error,
        })?;
        executor.log_reports();
        Ok(())
    }

    /// `received_lsn` is past these transactions, so nothing may be flushed until all are applied.
    fn retry_serially(&mut self) -> Flow {
        while let Some(transaction) = self.to_retry.front() {
            if let Some(unready) = transaction.unready(&mut self.relations)? {
                return Err(unready.into());
            }
            let Some(transaction) = self.to_retry.pop_front() else { break };
            if let Err(error) =
                self.write_and_commit(std::slice::from_ref(&transaction), Method::Serial)
            {
                self.to_retry.push_front(transaction);
                if error.is_of_this_transaction() && self.writer.roll_back().is_ok() {
                    return Err(Exit::Outcome(ApplyOutcome::Failed(error)));
                }
                return Err(error.into());
            }
        }
        Ok(())
    }
}
