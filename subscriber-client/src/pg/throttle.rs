//! Holding the reading of the source's tables to `--max-rate`.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;

use super::interrupt::{Interrupt, lock};

/// One read takes no more than the rate allows in this time, so that the load is even.
const PIECE_TIME: Duration = Duration::from_millis(100);
/// A reader that comes late may make up for this much.
const MAX_ARREARS: Duration = Duration::from_millis(200);

/// Clones share one allowance. The default one has no limit.
#[derive(Clone, Default)]
pub struct Throttle(Option<Arc<Allowance>>);

struct Allowance {
    bytes_per_second: u64,
    /// When all that has been read is paid for.
    paid_until: Mutex<Option<Instant>>,
}

impl Throttle {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        let allowance = |rate: u64| {
            Arc::new(Allowance { bytes_per_second: rate.max(1), paid_until: Mutex::default() })
        };
        Self(bytes_per_second.map(allowance))
    }

    /// The most bytes to read at once, if there is a limit.
    pub fn piece_bytes(&self) -> Option<u64> {
        Some((self.0.as_ref()?.bytes_per_second as f64 * PIECE_TIME.as_secs_f64()) as u64)
    }

    /// Whether `take` would return at once.
    pub fn is_ready(&self) -> bool {
        self.0.iter().all(|own| lock(&own.paid_until).is_none_or(|until| until <= Instant::now()))
    }

    /// Waits until these bytes may be read.
    pub fn take(&self, bytes: u64, interrupt: &Interrupt) -> Result<()> {
        let Some(own) = &self.0 else { return Ok(()) };
        let now = Instant::now();
        let earliest = now.checked_sub(MAX_ARREARS).unwrap_or(now);
        let mut paid_until = lock(&own.paid_until);
        let turn = paid_until.map_or(now, |until| until.max(earliest));
        *paid_until =
            Some(turn + Duration::from_secs_f64(bytes as f64 / own.bytes_per_second as f64));
        drop(paid_until);
        interrupt.sleep(turn.saturating_duration_since(now))
    }
}
