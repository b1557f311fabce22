//! Pauses between the reads of a busy stream, so that its small messages gather.
//!
//! A walsender sends each message by itself. If the reader waits for each, every one costs a packet and
//! a wake-up on both sides, which under pgoutput is most of the source's work. A lone transaction is
//! never delayed.

use std::time::{Duration, Instant};

use crate::model::error::Result;
use crate::pg::Connection;

/// Messages that come faster than one per this are a burst.
const BURST_GAP: Duration = Duration::from_micros(200);
/// The sender's kernel joins messages only while the receiver's window is closed, so that has to be
/// small. It also caps the throughput at this much per round trip, so only a near source gets it.
const SMALL_WINDOW_BYTES: usize = 128 << 10;
const NEAR: Duration = Duration::from_millis(1);
/// A round trip that took longer was not just held up by a busy machine.
const FAR: Duration = Duration::from_millis(20);

pub(super) struct Pacing {
    burst_messages: u32,
    delay: Duration,
    since: Instant,
    messages: u32,
}

impl Pacing {
    /// For `pgmi_output`, whose messages each have one or more transactions.
    pub fn of_frames() -> Self {
        Self {
            burst_messages: 4,
            delay: Duration::from_millis(1),
            since: Instant::now(),
            messages: 0,
        }
    }

    /// pgoutput has a message for each row.
    pub fn of_pgoutput(connection: &mut Connection) -> Result<Self> {
        for _ in 0..3 {
            let began = Instant::now();
            connection.execute("IDENTIFY_SYSTEM")?;
            let round_trip = began.elapsed();
            if round_trip < NEAR {
                connection.limit_receive_buffer(SMALL_WINDOW_BYTES);
            }
            if !(NEAR..FAR).contains(&round_trip) {
                break;
            }
        }
        Ok(Self { burst_messages: 64, delay: Duration::from_millis(4), ..Self::of_frames() })
    }

    #[inline]
    pub fn count_message(&mut self) {
        self.messages = self.messages.saturating_add(1);
    }

    /// Call it when all that has arrived is read. Returns true if there may be more to read now.
    pub fn pause(&mut self, connection: &mut Connection) -> Result<bool> {
        if self.messages < self.burst_messages {
            return Ok(false);
        }
        if connection.wait_for(false, Duration::ZERO, None)? {
            return Ok(true);
        }
        if is_burst(self.messages, self.since.elapsed()) {
            std::thread::sleep(self.delay);
        }
        (self.since, self.messages) = (Instant::now(), 0);
        Ok(false)
    }
}

fn is_burst(messages: u32, elapsed: Duration) -> bool {
    elapsed < BURST_GAP * messages
}
