//! What the connection that holds the `SubscriptionLock` does: it sends heartbeats, and more often
//! during a bulk load. It also reports what apply waits for.
//!
//! Left alone, the target's WAL writer wakes five times a second, so a loading backend fills the WAL
//! buffers and waits for the disk itself. A commit with an XID wakes the WAL writer to do that.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;

use super::activity::ActivityReporter;
use crate::pg::{Connection, Every, Interrupt, TICK, lock};

const BETWEEN_BEATS: Duration = Duration::from_millis(200);
/// Smaller writes belong to transactions that commit soon enough themselves.
const BULK_BYTES: usize = 256 << 10;
/// The target is taken to be busy with a bulk write for this long.
const BULK_TIME: Duration = Duration::from_millis(400);
const WAKE_WAL_WRITER: &str =
    "SELECT 'pgmi is loading', set_config('synchronous_commit', 'off', true), pg_current_xact_id()";

/// Writers tell the heartbeat through this what they send.
#[derive(Clone, Default)]
pub struct BulkWrites(Arc<AtomicBool>);

impl BulkWrites {
    pub fn report(&self, bytes: usize) {
        self.0.fetch_or(bytes >= BULK_BYTES, Relaxed);
    }
}

/// Ends only with an error.
pub(super) fn beat(
    mut target: Connection,
    bulk_writes: &BulkWrites,
    reporter: &Mutex<Option<ActivityReporter>>,
    interrupt: &Interrupt,
) -> Result<()> {
    target.interrupt_by(interrupt);
    let mut beats = Every::new(BETWEEN_BEATS);
    let mut busy_until = Instant::now();
    loop {
        interrupt.sleep(TICK)?;
        if bulk_writes.0.swap(false, Relaxed) {
            busy_until = Instant::now() + BULK_TIME;
        }
        let is_due = beats.is_due();
        if Instant::now() < busy_until {
            target.execute(WAKE_WAL_WRITER)?;
        } else if is_due {
            target.execute("SELECT 'pgmi is alive'")?;
        }
        // The lock is not held during the turn, which a dead link can make long.
        let taken = if is_due { lock(reporter).take() } else { None };
        if let Some(mut own) = taken {
            own.take_turn(&mut target)?;
            *lock(reporter) = Some(own);
        }
    }
}
