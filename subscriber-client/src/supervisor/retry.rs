//! Choosing between another session and a stop, after a session has failed.

use std::time::Duration;

use crate::model::error::ErrorKind;

#[derive(Debug, PartialEq)]
pub enum Decision {
    Stop,
    /// The errors have lasted as long as `--retry-for` allows.
    GiveUp {
        limit: Duration,
    },
    /// Nothing is wrong: what was read is out of date.
    ReadAgain {
        after: Duration,
    },
    Retry {
        after: Duration,
    },
}

/// `delay` is the backoff's next step. `failing_for` is the time since the first of a run of failures.
pub fn decide(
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
    use super::Decision::*;
    use super::ErrorKind::*;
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
