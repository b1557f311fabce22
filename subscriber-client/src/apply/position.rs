//! How far the target is: reached, stored, durable, and only then acknowledged.

use std::time::{Duration, Instant};

use pgmi_wire::{Commit, Lsn};

use crate::model::error::Result;
use crate::pg::Connection;
use crate::source::{PluginStream, PublicationMonitor};
use crate::store::{Advance, Subscription};
use crate::target::Writer;
use crate::telemetry::failpoint::crash_point;
use crate::telemetry::{Metrics, Tally};

const BETWEEN_FLUSHES: Duration = Duration::from_secs(1);
/// With nothing to apply, the stored time is still renewed this often, so that status shows no lag.
const BETWEEN_IDLE_STORES: Duration = Duration::from_secs(10);

pub struct Position {
    slot: String,
    monitor: PublicationMonitor,
    metrics: Metrics,
    /// Every commit before this has been received, and is applied or in the open transaction.
    pub received_lsn: Lsn,
    applied_lsn: Lsn,
    flushed_lsn: Lsn,
    flushed_at: Instant,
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
        }
    }

    pub fn advance_received(&mut self, lsn: Lsn) {
        self.received_lsn = self.received_lsn.max(lsn);
    }

    /// Commits the writer's transaction, whose last source transaction is `last`.
    pub fn commit(
        &mut self,
        writer: &mut Writer,
        last: &Commit,
        tally: &Tally,
        prepared: &[String],
    ) -> Result<()> {
        self.store(writer, last.end_lsn, Some(last), tally, prepared)?;
        crash_point("after-commit");
        self.metrics.record(tally);
        Ok(())
    }

    /// Stores what was reached, makes it durable and acknowledges it: at once if `is_urgent`, and
    /// otherwise once a second. No transaction may be open.
    pub fn flush(
        &mut self,
        writer: &mut Writer,
        stream: &PluginStream,
        is_urgent: bool,
    ) -> Result<()> {
        let (waited, is_behind) = (self.flushed_at.elapsed(), self.flushed_lsn < self.received_lsn);
        if !(is_behind && (is_urgent || waited >= BETWEEN_FLUSHES) || waited >= BETWEEN_IDLE_STORES)
        {
            return Ok(());
        }
        if self.applied_lsn < self.received_lsn || !is_behind {
            writer.queue("BEGIN")?;
            self.store(writer, self.received_lsn, None, &Tally::default(), &[])?;
        }
        self.acknowledge_applied(writer.connection()?, stream)
    }

    pub fn acknowledge_applied(
        &mut self,
        target: &mut Connection,
        stream: &PluginStream,
    ) -> Result<()> {
        Subscription::make_durable(target, &self.slot, self.applied_lsn)?;
        (self.flushed_lsn, self.flushed_at) = (self.applied_lsn, Instant::now());
        crash_point("before-acknowledge");
        stream.acknowledge(self.flushed_lsn);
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
            applied: last.map_or(Lsn(0), |commit| commit.end_lsn),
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
