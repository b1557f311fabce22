//! Trying again after a failure: whether to, and how soon. Attempts of the subscription, copies, chunks and comparisons
//! all use this.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use pgmi_core::model::error::{Error, ErrorKind, Result};

use super::interrupt::Interrupt;

/// The longest delay before a command tries to reach a server again.
pub const MAX_DELAY: Duration = Duration::from_secs(5);

/// What follows a failure.
#[derive(Debug, PartialEq)]
pub enum Decision {
    Stop,
    /// The errors have lasted as long as `--retry-for` allows.
    GiveUp {
        limit: Duration,
    },
    /// Nothing is wrong. What was read is out of date.
    ReadAgain {
        after: Duration,
    },
    Retry {
        after: Duration,
    },
}

/// The delays between the attempts at one piece of work. Each is twice the last.
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
    max_delay: Duration,
    failures: u32,
    failing_since: Option<Instant>,
}

impl Backoff {
    pub const FIRST_DELAY: Duration = Duration::from_millis(100);

    pub fn new(first_delay: Duration, max_delay: Duration) -> Self {
        let builder = ExponentialBuilder::new()
            .with_min_delay(first_delay)
            .with_max_delay(max_delay)
            .without_max_times();
        Self { builder, delays: builder.build(), max_delay, failures: 0, failing_since: None }
    }

    /// The delay after this many failures in a row, for a caller that counts them itself.
    pub fn delay_after(failures: u32, max_delay: Duration) -> Duration {
        Self::new(Self::FIRST_DELAY, max_delay)
            .delays
            .nth(failures.min(32) as usize)
            .unwrap_or(max_delay)
    }

    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().unwrap_or(self.max_delay)
    }

    /// How often `decide` has chosen to retry since the last `reset`.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Makes the next failure count as a first one.
    pub fn reset(&mut self) {
        self.delays = self.builder.build();
        self.failures = 0;
        self.note_progress();
    }

    /// Has the limit count from the next failure on, while the delays go on growing.
    pub fn note_progress(&mut self) {
        self.failing_since = None;
    }

    /// `limit` is how long errors that time may cure are allowed to last.
    pub fn decide(&mut self, kind: ErrorKind, limit: Option<Duration>) -> Decision {
        let since = self.failing_since.unwrap_or_else(Instant::now);
        let decision = decide(kind, self.next_delay(), since.elapsed(), limit);
        if let Decision::Retry { .. } = decision {
            self.failures += 1;
            self.failing_since = Some(since);
        }
        decision
    }
}

/// For work that can simply be done again. It outlasts the errors that time may cure, for as long as `limit` allows.
pub fn retrying<T>(
    interrupt: &Interrupt,
    limit: Option<Duration>,
    mut work: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut backoff = Backoff::new(Backoff::FIRST_DELAY, MAX_DELAY);
    loop {
        let error = match work() {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        match backoff.decide(error.kind(), limit) {
            Decision::Stop => return Err(error),
            Decision::GiveUp { limit } => return Err(given_up(error, limit)),
            Decision::ReadAgain { after } => interrupt.sleep(after)?,
            Decision::Retry { after } => {
                log::warn!("{error}; retrying in {:.1} s", after.as_secs_f64());
                interrupt.sleep(after)?;
            }
        }
    }
}

/// The error with which to stop after `Decision::GiveUp`.
pub fn given_up(error: Error, limit: Duration) -> Error {
    error
        .into_kind(ErrorKind::Fatal)
        .context(format!("gave up after {}", humantime::format_duration(limit)))
}

/// `delay` is the backoff's next step. `failing_for` is the time since the first of a run of failures.
fn decide(
    kind: ErrorKind,
    delay: Duration,
    failing_for: Duration,
    limit: Option<Duration>,
) -> Decision {
    match (kind, limit) {
        (ErrorKind::Fatal | ErrorKind::Interrupted, _) => Decision::Stop,
        (ErrorKind::ConcurrentDdl, _) => Decision::ReadAgain { after: delay / 10 },
        (ErrorKind::Transient, Some(limit)) if failing_for >= limit => Decision::GiveUp { limit },
        (ErrorKind::Transient, Some(limit)) => {
            Decision::Retry { after: delay.min(limit - failing_for) }
        }
        (ErrorKind::Transient, None) => Decision::Retry { after: delay },
    }
}

#[cfg(test)]
mod tests {
    use Decision::*;
    use ErrorKind::*;

    use super::*;

    #[test]
    fn only_a_transient_error_counts_against_the_limit() {
        let s = Duration::from_secs;
        for (kind, failing_for, limit, expected) in [
            (Fatal, 0, None, Stop),
            (Interrupted, 0, Some(30), Stop),
            (Transient, 9_999, None, Retry { after: s(10) }),
            (Transient, 0, Some(30), Retry { after: s(10) }),
            (Transient, 27, Some(30), Retry { after: s(3) }),
            (Transient, 30, Some(30), GiveUp { limit: s(30) }),
            (Transient, 0, Some(0), GiveUp { limit: s(0) }),
            (ConcurrentDdl, 99, Some(0), ReadAgain { after: s(1) }),
        ] {
            assert_eq!(
                decide(kind, s(10), s(failing_for), limit.map(s)),
                expected,
                "{kind:?} for {failing_for} s"
            );
        }
    }
}
