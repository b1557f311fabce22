//! How far the target is. A position is received, applied and flushed, and only then acknowledged.

use std::time::{Duration, Instant};

use pgmi_wire::{Commit, Lsn};

use super::RelationMap;
use super::enqueue::enqueue;
use super::transaction::Transaction;
use crate::model::error::Result;
use crate::model::tally::Tally;
use crate::pg::Connection;
use crate::source::{ChangeStream, PublicationMonitor};
use crate::store::{Advance, Subscription};
use crate::target::Writer;
use crate::telemetry::Metrics;
use crate::telemetry::failpoint::crash_point;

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
    pub slot: String,
    monitor: PublicationMonitor,
    metrics: Metrics,
    /// Every commit before this has been received, and is applied or in the open transaction.
    pub received_lsn: Lsn,
    /// Committed on the target.
    pub applied_lsn: Lsn,
    /// Durable on the target.
    flushed_lsn: Lsn,
    flushed_at: Instant,
    between_flushes: Duration,
    pub has_applied_changes: bool,
}

impl Position {
    pub fn new(slot: &str, start: Lsn, monitor: &PublicationMonitor, metrics: &Metrics) -> Self {
        metrics.position.set(start.0);
        Self {
            slot: slot.to_owned(),
            monitor: monitor.clone(),
            metrics: metrics.clone(),
            received_lsn: start,
            applied_lsn: start,
            flushed_lsn: start,
            flushed_at: Instant::now(),
            between_flushes: BETWEEN_FLUSHES,
            has_applied_changes: false,
        }
    }

    pub fn advance_received(&mut self, lsn: Lsn) {
        self.received_lsn = self.received_lsn.max(lsn);
    }

    /// Commits the writer's transaction, which has applied these. It adds their changes to tables that
    /// are being copied to the queue.
    pub fn commit(
        &mut self,
        writer: &mut Writer,
        transactions: &[Transaction],
        relations: &RelationMap,
        tally: &Tally,
        prepared: &[String],
    ) -> Result<()> {
        let Some(Transaction { commit: last, .. }) = transactions.last() else { return Ok(()) };
        enqueue(transactions, relations, &self.slot, writer)?;
        self.store(writer, last.end_lsn, Some(last), tally, prepared)?;
        crash_point("after-commit");
        self.has_applied_changes = true;
        self.metrics.record(tally);
        Ok(())
    }

    /// Stores what was received, makes it durable and acknowledges it. No transaction may be open.
    pub fn flush(
        &mut self,
        writer: &mut Writer,
        stream: &ChangeStream,
        urgency: Urgency,
    ) -> Result<()> {
        let (waited, is_behind) = (self.flushed_at.elapsed(), self.flushed_lsn < self.received_lsn);
        if !(is_behind && (urgency == Urgency::Now || waited >= self.between_flushes)
            || waited >= BETWEEN_IDLE_STORES)
        {
            return Ok(());
        }
        let began = Instant::now();
        if self.applied_lsn < self.received_lsn || !is_behind {
            writer.queue("BEGIN")?;
            self.store(writer, self.received_lsn, None, &Tally::default(), &[])?;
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
        writer.queue("BEGIN")?;
        self.store(writer, self.received_lsn, None, &Tally::default(), &[])
    }

    pub fn acknowledge_applied(
        &mut self,
        target: &mut Connection,
        stream: &ChangeStream,
    ) -> Result<()> {
        Subscription::make_durable(target, &self.slot, self.applied_lsn)?;
        (self.flushed_lsn, self.flushed_at) = (self.applied_lsn, Instant::now());
        crash_point("before-acknowledge");
        stream.feedback.acknowledge(self.flushed_lsn);
        Ok(())
    }

    fn store(
        &mut self,
        writer: &mut Writer,
        to: Lsn,
        last: Option<&Commit>,
        tally: &Tally,
        prepared: &[String],
    ) -> Result<()> {
        writer.commit(&Advance {
            slot: &self.slot,
            from: self.applied_lsn,
            to,
            last_change_lsn: last.map(|commit| commit.end_lsn),
            source_time: self.monitor.record_position(to, last.map(|commit| commit.time)),
            prepared,
            tally,
        })?;
        self.applied_lsn = to;
        self.advance_received(to);
        self.metrics.position.set(to.0);
        Ok(())
    }
}
