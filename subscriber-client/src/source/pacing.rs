//! Pauses between the reads of a busy stream, so that its small messages gather.
//!
//! A walsender sends each message by itself. If the reader waits for each, every one costs a packet and
//! a wake-up on both sides, which under pgoutput is most of the source's work. A lone transaction is
//! never delayed.

use std::ops::Range;
use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;

use crate::pg::Connection;

/// Messages that come faster than one per this are a burst.
const BURST_GAP: Duration = Duration::from_micros(200);
const LIVE_PAUSE: Duration = Duration::from_millis(1);
/// In a backlog, a pause is as long as the walsender can go on writing into its socket, within these.
const MIN_PAUSE: Duration = Duration::from_micros(250);
const MAX_PAUSE: Duration = Duration::from_millis(40);
/// The sender's kernel joins messages only while the receiver's window is closed, so that has to be
/// small. It also caps the throughput at this much per round trip, so only a near source gets it.
const SMALL_WINDOW_BYTES: usize = 64 << 10;

pub(super) struct Pacing {
    burst_messages: u32,
    backlog_pause: Duration,
    since: Instant,
    messages: u32,
    /// The end of the last pause in a backlog, by the source's clock, until a message from then is read.
    end_of_pause: Option<Range<i64>>,
    sent_at: i64,
}

impl Pacing {
    /// For `pgmi_output`, whose messages each have one or more transactions.
    pub fn of_frames() -> Self {
        Self {
            burst_messages: 4,
            backlog_pause: LIVE_PAUSE,
            since: Instant::now(),
            messages: 0,
            end_of_pause: None,
            sent_at: 0,
        }
    }

    /// pgoutput has a message for each row.
    pub fn of_pgoutput(connection: &mut Connection) -> Result<Self> {
        if connection.measure_distance()?.is_zero() {
            connection.limit_receive_buffer(SMALL_WINDOW_BYTES);
        }
        Ok(Self { burst_messages: 64, ..Self::of_frames() })
    }

    /// `sent_at` is the source's clock, in microseconds.
    #[inline]
    pub fn count_message(&mut self, sent_at: i64) {
        (self.messages, self.sent_at) = (self.messages.saturating_add(1), sent_at);
        if let Some(end) = self.end_of_pause.take_if(|end| sent_at >= end.start) {
            // If the walsender wrote nothing then, it was waiting for room.
            let factor = if end.contains(&sent_at) { 1.5 } else { 0.7 };
            self.backlog_pause = self.backlog_pause.mul_f32(factor).clamp(MIN_PAUSE, MAX_PAUSE);
        }
    }

    /// Call it when all that has arrived is read. Returns true if there is more to read now.
    pub fn pause(&mut self, connection: &mut Connection, has_backlog: bool) -> Result<bool> {
        if self.messages < self.burst_messages {
            return Ok(false);
        }
        if connection.wait_for(false, Duration::ZERO, None)? {
            return Ok(true);
        }
        std::thread::sleep(self.begin_pause(self.since.elapsed(), has_backlog));
        self.since = Instant::now();
        Ok(false)
    }

    /// `elapsed` is the time since the last one.
    fn begin_pause(&mut self, elapsed: Duration, has_backlog: bool) -> Duration {
        if elapsed >= BURST_GAP * std::mem::take(&mut self.messages) {
            return Duration::ZERO;
        }
        if !has_backlog {
            return LIVE_PAUSE;
        }
        let start = self.sent_at;
        let length = self.backlog_pause.as_micros() as i64;
        self.end_of_pause =
            Some(start.saturating_add(length * 3 / 4)..start.saturating_add(length));
        self.backlog_pause
    }
}

/// A commit that the source sends this long after it happened has a backlog behind it, so waiting a moment for more pays.
pub fn has_backlog(sent_at: i64, committed_at: i64) -> bool {
    const MICROSECONDS: i64 = 100_000;
    sent_at.saturating_sub(committed_at) > MICROSECONDS
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last of many pauses, for a walsender that writes each 10 µs until its socket is full.
    fn settled_pause(room_in_messages: i64, has_backlog: bool) -> Duration {
        let mut pacing = Pacing::of_frames();
        let mut now = 0;
        let mut pause = Duration::ZERO;
        for _ in 0..50 {
            let length = pause.as_micros() as i64;
            let during = (1..=(length / 10).min(room_in_messages)).map(|n| now + 10 * n);
            during
                .chain((1..=10).map(|n| now + length + 10 * n))
                .for_each(|sent_at| pacing.count_message(sent_at));
            now += length + 100;
            pause = pacing.begin_pause(Duration::from_micros(100), has_backlog);
        }
        pause
    }

    #[test]
    fn a_pause_grows_only_in_a_backlog_and_only_while_the_walsender_has_room() {
        let ms = Duration::from_millis;
        for (room, has_backlog, expected) in [
            (1_000_000, true, MAX_PAUSE..=MAX_PAUSE),
            (500, true, ms(3)..=ms(10)),
            (1, true, MIN_PAUSE..=MIN_PAUSE),
            (1_000_000, false, LIVE_PAUSE..=LIVE_PAUSE),
        ] {
            let pause = settled_pause(room, has_backlog);
            assert!(expected.contains(&pause), "{pause:?} with room for {room}");
        }
    }

    #[test]
    fn messages_that_come_slowly_get_no_pause() {
        let mut pacing = Pacing::of_frames();
        (0..4).for_each(|n| pacing.count_message(n));
        assert_eq!(pacing.begin_pause(Duration::from_millis(1), true), Duration::ZERO);
    }
}
