//! What apply waits for and how fast it goes, as `status` and the metrics show it.
//!
//! The types are part of the JSON of `status`. Fields may be added, and none may go.

use std::fmt;
use std::time::Duration;

use indicatif::HumanBytes;
use pgmi_wire::Lsn;
use serde::{Deserialize, Serialize};

use super::error::Side;
use super::sql;

/// Another session of a server. A prepared transaction has a `gid` and no process.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OtherSession {
    pub pid: Option<i32>,
    pub gid: Option<String>,
    pub role: Option<String>,
    pub database: Option<String>,
    /// How long its transaction has been open, if pgmi's role may see that.
    pub open_seconds: Option<u64>,
}

impl fmt::Display for OtherSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.gid, self.pid) {
            (Some(gid), _) => write!(f, "prepared transaction {}", sql::literal(gid))?,
            (_, Some(pid)) => write!(f, "process {pid}")?,
            _ => f.write_str("a prepared transaction")?,
        }
        self.role.iter().try_for_each(|role| write!(f, " of role {}", sql::pretty(role)))?;
        self.database
            .iter()
            .try_for_each(|name| write!(f, " in database {}", sql::pretty(name)))?;
        self.open_seconds.iter().try_for_each(|seconds| write!(f, ", open for {seconds} s"))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Wait {
    Lock { holder: OtherSession, table: Option<String> },
    Ddl { statement: String },
    TargetDisk,
    TargetCpu,
    TargetStandby,
    TargetLink,
    SourceLink,
    SourceDecoding,
    SourceStandby,
    ClientCpu,
    Pause,
    Connection,
}

impl Wait {
    pub const KINDS: [&str; 12] = [
        "lock",
        "ddl",
        "target_disk",
        "target_cpu",
        "target_standby",
        "target_link",
        "source_link",
        "source_decoding",
        "source_standby",
        "client_cpu",
        "pause",
        "connection",
    ];

    /// As in the JSON.
    pub fn kind(&self) -> String {
        serde_json::json!(self)["kind"].as_str().unwrap_or_default().to_owned()
    }

    /// Whether one sample of it is news, however little the target lags.
    fn is_a_halt(&self) -> bool {
        matches!(self, Self::Lock { .. } | Self::Ddl { .. } | Self::Pause | Self::Connection)
    }

    /// The one to report of some recent samples, of which the last is the newest.
    pub fn prevailing(samples: &[Self], is_lagging: bool) -> Option<&Self> {
        let newest = samples.last().filter(|newest| newest.is_a_halt());
        let passing = || samples.iter().filter(|sample| is_lagging && !sample.is_a_halt());
        newest.or_else(|| {
            passing().max_by_key(|&sample| passing().filter(|&other| other == sample).count())
        })
    }

    /// `sender_event` is the wait event of the source's walsender. `backends` are those that the client waits for.
    pub fn of(phase: &ApplyPhase, sender_event: Option<&str>, backends: &[Backend]) -> Self {
        if let Some(Backend { blocker: Some(holder), table, .. }) =
            backends.iter().find(|backend| backend.blocker.is_some())
        {
            return Self::Lock { holder: holder.clone(), table: table.clone() };
        }
        match phase {
            ApplyPhase::Connecting => Self::Connection,
            ApplyPhase::Paused => Self::Pause,
            ApplyPhase::Ddl(statement) => Self::Ddl { statement: statement.clone() },
            // Versions differ in the case of these names.
            ApplyPhase::Receiving => match sender_event.map(str::to_lowercase).as_deref() {
                // One that waits for new WAL has sent all that the client still waits for.
                Some("walsenderwritedata" | "clientwrite" | "walsenderwaitforwal") => {
                    Self::SourceLink
                }
                Some("waitforstandbyconfirmation") => Self::SourceStandby,
                _ => Self::SourceDecoding,
            },
            ApplyPhase::Writing => backends.first().map_or(Self::ClientCpu, Backend::wait),
        }
    }

    pub fn link_to(side: Side) -> Self {
        if side == Side::Source { Self::SourceLink } else { Self::TargetLink }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lock { holder, table } => {
                let on = table.as_ref().map(|table| format!(" on {table}")).unwrap_or_default();
                return write!(f, "a lock{on} on the target, behind {holder}");
            }
            Self::Ddl { statement } => return write!(f, "DDL on the target: {statement}"),
            Self::TargetDisk => "the target's disk",
            Self::TargetCpu => "the target's processor",
            Self::TargetStandby => "a synchronous standby of the target",
            Self::TargetLink => "the link to the target",
            Self::SourceLink => "the link to the source",
            Self::SourceDecoding => "the source's decoding",
            Self::SourceStandby => "a standby in the source's synchronized_standby_slots",
            Self::ClientCpu => "the client's own processor",
            Self::Pause => "a comparison, which has paused the stream",
            Self::Connection => "its connections to the servers",
        })
    }
}

/// What the thread that applies is doing.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum ApplyPhase {
    #[default]
    Connecting,
    Receiving,
    Writing,
    Paused,
    /// With a few words on the statement. Its text may hold secrets.
    Ddl(String),
}

/// A backend of the target for which the client waits.
#[derive(Debug, Default, Deserialize)]
pub struct Backend {
    pub wait_event_type: Option<String>,
    pub wait_event: Option<String>,
    pub blocker: Option<OtherSession>,
    pub table: Option<String>,
    /// It shows a wait for its client, but waits for a worker of Citus.
    pub waits_for_worker: bool,
}

impl Backend {
    fn wait(&self) -> Wait {
        let event = self.wait_event.as_deref().unwrap_or_default().to_lowercase();
        match (self.wait_event_type.as_deref(), event.as_str()) {
            (Some("Client"), _) if !self.waits_for_worker => Wait::TargetLink,
            (Some("IO"), _) | (_, "bufferio" | "walwrite" | "walbufmapping") => Wait::TargetDisk,
            (_, "syncrep") => Wait::TargetStandby,
            _ => Wait::TargetCpu,
        }
    }
}

/// The end of the source's WAL, and the target's position, at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Positions {
    pub source: Lsn,
    pub applied: Lsn,
}

/// Both rates count the source's WAL.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub written_bytes_per_second: Option<u64>,
    pub applied_bytes_per_second: Option<u64>,
    /// It is 0 if there is nothing to catch up.
    pub seconds_to_catch_up: Option<u64>,
    pub falling_behind: bool,
}

impl Pace {
    pub fn between(first: Positions, last: Positions, elapsed: Duration, is_lagging: bool) -> Self {
        let rate = |from: Lsn, to: Lsn| to.0.saturating_sub(from.0) as f64 / elapsed.as_secs_f64();
        let written = rate(first.source, last.source);
        let applied = rate(first.applied, last.applied);
        let lag = last.source.0.saturating_sub(last.applied.0) as f64;
        let seconds_to_catch_up = match is_lagging {
            true => (applied > written).then(|| (lag / (applied - written)).ceil() as u64),
            false => Some(0),
        };
        Self {
            written_bytes_per_second: Some(written as u64),
            applied_bytes_per_second: Some(applied as u64),
            seconds_to_catch_up,
            falling_behind: seconds_to_catch_up.is_none(),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub waiting_for: Option<Wait>,
    #[serde(flatten)]
    pub pace: Pace,
}

impl Activity {
    /// For a client that has not been heard from. It reports over a connection to the target.
    pub fn of_silent_client() -> Self {
        Self { waiting_for: Some(Wait::TargetLink), pace: Pace::default() }
    }
}

/// The WAL that a slot keeps on the source.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub retained_wal_bytes: Option<u64>,
    /// How much more may be written before the slot is lost. `None` if there is no limit.
    pub safe_wal_bytes: Option<u64>,
    /// An open transaction that keeps WAL which has been applied.
    pub slot_held_by: Option<OtherSession>,
}

impl Retention {
    /// Whether less than a quarter of the limit is left. The shipped alert rules have the same share.
    pub fn is_near_limit(&self) -> bool {
        self.safe_wal_bytes
            .is_some_and(|safe| 3 * safe < self.retained_wal_bytes.unwrap_or(0) || safe == 0)
    }
}

impl fmt::Display for Retention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(retained) = self.retained_wal_bytes else { return f.write_str("unknown") };
        write!(f, "{}", HumanBytes(retained))?;
        match self.safe_wal_bytes {
            Some(safe) => write!(f, "; the slot is lost after {} more", HumanBytes(safe)),
            None => f.write_str("; the slot has no limit"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_names_what_holds_apply_up() {
        use ApplyPhase::{Ddl, Receiving, Writing};
        let backend = |kind: &str, event: &str| Backend {
            wait_event_type: Some(kind.into()),
            wait_event: Some(event.into()),
            ..Backend::default()
        };
        let blocked = || Backend { blocker: Some(OtherSession::default()), ..Backend::default() };
        let of_citus = Backend { waits_for_worker: true, ..backend("Client", "ClientRead") };
        for (phase, sender_event, backends, expected) in [
            (Writing, None, vec![backend("IO", "DataFileRead"), blocked()], "lock"),
            (Ddl(String::new()), None, vec![blocked()], "lock"),
            (Ddl(String::new()), None, vec![backend("IO", "DataFileRead")], "ddl"),
            (Writing, None, vec![backend("IO", "WalSync")], "target_disk"),
            (Writing, None, vec![backend("IPC", "BufferIo")], "target_disk"),
            (Writing, None, vec![backend("IPC", "SyncRep")], "target_standby"),
            (Writing, None, vec![backend("Client", "ClientRead")], "target_link"),
            (Writing, None, vec![of_citus], "target_cpu"),
            (Writing, None, vec![Backend::default()], "target_cpu"),
            (Writing, Some("WalSenderWriteData"), vec![], "client_cpu"),
            (Receiving, Some("WalSenderWriteData"), vec![], "source_link"),
            (Receiving, Some("WalSenderWaitForWAL"), vec![], "source_link"),
            (Receiving, Some("WaitForStandbyConfirmation"), vec![], "source_standby"),
            (Receiving, Some("WalRead"), vec![], "source_decoding"),
            (Receiving, None, vec![], "source_decoding"),
        ] {
            let kind = Wait::of(&phase, sender_event, &backends).kind();
            assert_eq!(kind, expected, "{phase:?} {sender_event:?} {backends:?}");
            assert!(Wait::KINDS.contains(&expected));
        }
    }

    #[test]
    fn a_halt_counts_at_once_and_otherwise_the_commonest_sample_of_a_lagging_target() {
        use Wait::{Pause, TargetCpu, TargetDisk};
        for (samples, is_lagging, expected) in [
            (vec![TargetDisk, TargetDisk, Pause], false, Some(Pause)),
            (vec![Pause, Pause, Pause, TargetDisk, TargetDisk, TargetCpu], true, Some(TargetDisk)),
            (vec![TargetDisk], false, None),
            (vec![], true, None),
        ] {
            assert_eq!(Wait::prevailing(&samples, is_lagging), expected.as_ref(), "{samples:?}");
        }
    }

    #[test]
    fn the_time_to_catch_up_counts_what_the_source_goes_on_writing() {
        let at = |(source, applied)| Positions { source: Lsn(source), applied: Lsn(applied) };
        for (last, is_lagging, expected) in [
            ((1100, 300), true, (10, 30, Some(40))),
            ((1300, 100), true, (30, 10, None)),
            ((1000, 0), true, (0, 0, None)),
            ((1300, 1290), false, (30, 129, Some(0))),
        ] {
            let pace = Pace::between(at((1000, 0)), at(last), Duration::from_secs(10), is_lagging);
            let rates = pace.written_bytes_per_second.zip(pace.applied_bytes_per_second);
            assert_eq!(
                (rates, pace.seconds_to_catch_up),
                (Some((expected.0, expected.1)), expected.2)
            );
            assert_eq!(pace.falling_behind, expected.2.is_none());
        }
    }

    #[test]
    fn a_slot_is_near_its_limit_in_the_last_quarter() {
        for (retained, safe, expected) in
            [(900, None, false), (70, Some(30), false), (80, Some(20), true), (0, Some(0), true)]
        {
            let retention = Retention {
                retained_wal_bytes: Some(retained),
                safe_wal_bytes: safe,
                slot_held_by: None,
            };
            assert_eq!(retention.is_near_limit(), expected, "{retention:?}");
        }
    }
}
