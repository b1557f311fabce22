//! How far the target is: reached, stored, durable, and only then acknowledged.

use std::time::{Duration, Instant};

use pgmi_wire::{Commit, Lsn};

use crate::error::Result;
use crate::failpoint::crash_point;
use crate::load::Writer;
use crate::pq::Connection;
use crate::source::{Lookout, Receiver};
use crate::state::{Advance, Subscription};
use crate::watch::{Metrics, Tally};

const BETWEEN_FLUSHES: Duration = Duration::from_secs(1);
/// With nothing to apply, the stored time is still renewed this often, so that status shows no lag.
const BETWEEN_IDLE_STORES: Duration = Duration::from_secs(10);

pub struct Progress {
    slot: String,
    lookout: Lookout,
    metrics: Metrics,
    /// Every commit before this has been received, and is applied or in the open transaction.
    pub reached: Lsn,
    stored: Lsn,
    durable: Lsn,
    flushed_at: Instant,
}

impl Progress {
    pub fn new(slot: &str, start: Lsn, lookout: &Lookout, metrics: &Metrics) -> Self {
        metrics.position.set(start.0);
        Self {
            slot: slot.to_owned(),
            lookout: lookout.clone(),
            metrics: metrics.clone(),
            reached: start,
            stored: start,
            durable: start,
            flushed_at: Instant::now(),
        }
    }

    pub fn reach(&mut self, lsn: Lsn) {
        self.reached = self.reached.max(lsn);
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
        receiver: &Receiver,
        is_urgent: bool,
    ) -> Result<()> {
        let (waited, is_behind) = (self.flushed_at.elapsed(), self.durable < self.reached);
        if !(is_behind && (is_urgent || waited >= BETWEEN_FLUSHES) || waited >= BETWEEN_IDLE_STORES)
        {
            return Ok(());
        }
        if self.stored < self.reached || !is_behind {
            writer.queue("BEGIN")?;
            self.store(writer, self.reached, None, &Tally::default(), &[])?;
        }
        self.acknowledge_stored(writer.connection()?, receiver)
    }

    pub fn acknowledge_stored(
        &mut self,
        target: &mut Connection,
        receiver: &Receiver,
    ) -> Result<()> {
        Subscription::make_durable(target, &self.slot, self.stored)?;
        (self.durable, self.flushed_at) = (self.stored, Instant::now());
        crash_point("before-acknowledge");
        receiver.acknowledge(self.durable);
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
            from: self.stored,
            to,
            applied: last.map_or(Lsn(0), |commit| commit.end_lsn),
            source_time: self.lookout.reached(to, last.map(|commit| commit.time)),
            prepared,
            tally,
        })?;
        self.stored = to;
        self.reach(to);
        self.metrics.position.set(to.0);
        Ok(())
    }
}
