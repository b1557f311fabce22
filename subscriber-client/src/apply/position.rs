//! How far the target is. A position is received, applied and flushed, and only then acknowledged.

use std::time::{Duration, Instant};

use pgmi_core::model::budget::Budget;
use pgmi_core::model::error::Result;
use pgmi_core::model::tally::Tally;
use pgmi_wire::{Commit, Lsn};

use super::enqueue::enqueue;
use super::relation_map::RelationMap;
use super::transaction::SourceTransaction;
use crate::pg::Connection;
use crate::source::{ChangeStream, PublicationMonitor};
use crate::store::{Advance, SubscriptionRow};
use crate::target::Writer;
use crate::telemetry::{Metrics, crash_point};

const BETWEEN_FLUSHES: Duration = Duration::from_secs(1);
/// On a distant target, the flushes are also this many times as far apart as one takes.
const REST_FACTOR: u32 = 8;
/// With nothing to apply, the stored time is still renewed this often, so that status shows no lag.
const BETWEEN_IDLE_STORES: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Now,
    /// At most once a second.
    Periodic,
}

pub struct Position {
    slot: String,
    queue_bytes: usize,
    monitor: PublicationMonitor,
    metrics: Metrics,
    /// Every commit before this has been received, and is applied or in the open transaction.
    received_lsn: Lsn,
    /// Its COMMIT has been sent.
    sent_lsn: Lsn,
    /// Committed on the target.
    applied_lsn: Lsn,
    /// Durable on the target.
    flushed_lsn: Lsn,
    flushed_at: Instant,
    between_flushes: Duration,
    has_applied_changes: bool,
}

impl Position {
    pub fn new(
        slot: &str,
        start: Lsn,
        budget: &Budget,
        monitor: &PublicationMonitor,
        metrics: &Metrics,
    ) -> Self {
        metrics.position.set(start.0);
        Self {
            slot: slot.to_owned(),
            queue_bytes: budget.queue_bytes,
            monitor: monitor.clone(),
            metrics: metrics.clone(),
            received_lsn: start,
            sent_lsn: start,
            applied_lsn: start,
            flushed_lsn: start,
            flushed_at: Instant::now(),
            between_flushes: BETWEEN_FLUSHES,
            has_applied_changes: false,
        }
    }

    pub fn slot(&self) -> &str {
        &self.slot
    }

    pub fn received_lsn(&self) -> Lsn {
        self.received_lsn
    }

    pub fn applied_lsn(&self) -> Lsn {
        self.applied_lsn
    }

    pub fn has_applied_changes(&self) -> bool {
        self.has_applied_changes
    }

    pub fn advance_received(&mut self, lsn: Lsn) {
        self.received_lsn = self.received_lsn.max(lsn);
    }

    /// As `send_commit`, and waits for the outcome. No other commit may be under way.
    pub fn commit(
        &mut self,
        writer: &mut Writer,
        transactions: &[SourceTransaction],
        relations: &RelationMap,
        tally: &Tally,
        prepared: &[String],
    ) -> Result<()> {
        self.send_commit(writer, transactions, relations, tally, prepared)?;
        self.await_commit(writer)?;
        self.confirm(transactions, tally);
        Ok(())
    }

    /// Commits the writer's transaction, which has applied these. It adds their changes to tables that
    /// are being copied to the queue. Call `confirm` once that has succeeded, or else `forget_sent`.
    pub fn send_commit(
        &mut self,
        writer: &mut Writer,
        transactions: &[SourceTransaction],
        relations: &RelationMap,
        tally: &Tally,
        prepared: &[String],
    ) -> Result<()> {
        let Some(SourceTransaction { commit: last, .. }) = transactions.last() else {
            return Ok(());
        };
        enqueue(transactions, relations, &self.slot, self.queue_bytes, writer)?;
        self.send(writer, last.end_lsn, Some(last), tally, prepared)
    }

    pub fn confirm(&mut self, transactions: &[SourceTransaction], tally: &Tally) {
        let Some(last) = transactions.last() else { return };
        self.set_applied(last.commit.end_lsn, Some(last.commit.time));
        crash_point("after-commit");
        self.has_applied_changes = true;
        self.metrics.record(tally);
    }

    /// For when every commit that is not confirmed has failed.
    pub fn forget_sent(&mut self) {
        self.sent_lsn = self.applied_lsn;
    }

    pub fn is_flush_due(&self, urgency: Urgency) -> bool {
        let waited = self.flushed_at.elapsed();
        self.flushed_lsn < self.received_lsn
            && (urgency == Urgency::Now || waited >= self.between_flushes)
            || waited >= BETWEEN_IDLE_STORES
    }

    /// Stores what was received, makes it durable and acknowledges it. No transaction may be open.
    pub fn flush(&mut self, writer: &mut Writer, stream: &ChangeStream) -> Result<()> {
        let is_behind = self.flushed_lsn < self.received_lsn;
        let began = Instant::now();
        if self.applied_lsn < self.received_lsn || !is_behind {
            self.store(writer)?;
        }
        self.acknowledge_applied(writer.connection()?, stream)?;
        self.between_flushes = BETWEEN_FLUSHES.max(began.elapsed() * REST_FACTOR);
        Ok(())
    }

    /// Makes the applied position the received one. No transaction may be open.
    pub fn store_received(&mut self, writer: &mut Writer) -> Result<()> {
        if self.applied_lsn >= self.received_lsn {
            return Ok(());
        }
        self.store(writer)
    }

    pub fn acknowledge_applied(
        &mut self,
        target: &mut Connection,
        stream: &ChangeStream,
    ) -> Result<()> {
        SubscriptionRow::make_durable(target, &self.slot, self.applied_lsn)?;
        (self.flushed_lsn, self.flushed_at) = (self.applied_lsn, Instant::now());
        crash_point("before-acknowledge");
        stream.feedback().acknowledge(self.flushed_lsn);
        Ok(())
    }

    /// Moves the position to what was received, in a transaction that has no rows.
    fn store(&mut self, writer: &mut Writer) -> Result<()> {
        writer.queue("BEGIN")?;
        self.send(writer, self.received_lsn, None, &Tally::default(), &[])?;
        self.await_commit(writer)?;
        self.set_applied(self.sent_lsn, None);
        Ok(())
    }

    fn await_commit(&mut self, writer: &mut Writer) -> Result<()> {
        writer.await_commit().inspect_err(|_| self.forget_sent())
    }

    fn set_applied(&mut self, lsn: Lsn, commit_time: Option<i64>) {
        self.monitor.record_position(lsn, commit_time);
        self.applied_lsn = lsn;
        self.advance_received(lsn);
        self.metrics.position.set(lsn.0);
    }

    fn send(
        &mut self,
        writer: &mut Writer,
        to: Lsn,
        last: Option<&Commit>,
        tally: &Tally,
        prepared: &[String],
    ) -> Result<()> {
        writer.send_commit(&Advance {
            slot: &self.slot,
            from: self.sent_lsn,
            to,
            last_change_lsn: last.map(|commit| commit.end_lsn),
            source_time: self.monitor.complete_at(to, last.map(|commit| commit.time)),
            prepared,
            tally,
        })?;
        self.sent_lsn = to;
        Ok(())
    }
}
