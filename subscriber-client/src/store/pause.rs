//! How a comparison has apply stop at an exact position. The requests are rows of `pgmi.hold`.
//!
//! A request counts only while the session that made it keeps its advisory lock, so a command that
//! dies cannot leave replication paused.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_wire::Lsn;

use super::locks::LockKind;
use crate::pg::Connection;

/// Apply every commit before this position, and no other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pause(pub Lsn);

impl Pause {
    /// It holds nothing back. Like any pause, it has apply store each new position at once.
    pub const NEVER: Self = Self(Lsn(u64::MAX));

    pub fn allows(self, commit_lsn: Lsn) -> bool {
        commit_lsn < self.0
    }
}

/// Replaces this session's earlier request.
pub fn request(target: &mut Connection, slot: &str, pause: Pause) -> Result<()> {
    let holders = LockKind::Pause.holders();
    let clear = format!(
        "DELETE FROM pgmi.hold WHERE slot = $1 AND (pid = pg_backend_pid() OR pid NOT IN ({holders}))"
    );
    let add = "INSERT INTO pgmi.hold VALUES ($1, pg_backend_pid(), $2)";
    target
        .run_all([LockKind::Pause.lock_shared(slot), bind!(clear, slot), bind!(add, slot, pause.0)])
        .map(drop)
}

pub fn is_seen(target: &mut Connection, slot: &str) -> Result<bool> {
    target.holds(bind!(
        "(SELECT is_seen FROM pgmi.hold WHERE slot = $1 AND pid = pg_backend_pid())",
        slot
    ))
}

pub fn release(target: &mut Connection, slot: &str) -> Result<()> {
    target
        .execute(bind!("DELETE FROM pgmi.hold WHERE slot = $1 AND pid = pg_backend_pid()", slot))
        .map(drop)
}

/// For apply: the earliest live request, which it must obey from its next commit on.
pub fn take(target: &mut Connection, slot: &str) -> Result<Option<Pause>> {
    let live = format!("slot = $1 AND pid IN ({})", LockKind::Pause.holders());
    // One statement has one snapshot, so each request that it marks as seen is among those that it returns.
    let statement = format!(
        "WITH live AS (SELECT pid, lsn FROM pgmi.hold WHERE {live}), \
         seen AS (UPDATE pgmi.hold SET is_seen = true WHERE slot = $1 AND NOT is_seen AND (pid, lsn) IN (TABLE live)) \
         SELECT min(lsn) FROM live"
    );
    Ok(target.query(bind!(statement, slot))?.get(0).ok().map(Pause))
}
