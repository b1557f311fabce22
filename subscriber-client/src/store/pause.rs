//! How a comparison has apply stop at an exact position. The requests are rows of `pgmi.hold`.
//!
//! A request counts only while the session that made it keeps its advisory lock, so a command that
//! dies cannot leave replication paused.

use pgmi_wire::Lsn;

use super::locks::LockKind;
use crate::model::error::Result;
use crate::pg::{Connection, bind};

/// The earlier of two pauses is the smaller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pause {
    /// Apply no further commit.
    Now,
    /// Apply every commit before this position, and no other.
    At(Lsn),
}

impl Pause {
    pub fn allows(self, commit_lsn: Lsn) -> bool {
        matches!(self, Self::At(lsn) if commit_lsn < lsn)
    }

    fn lsn(self) -> Option<Lsn> {
        if let Self::At(lsn) = self { Some(lsn) } else { None }
    }
}

/// Replaces this session's earlier request.
pub fn request(target: &mut Connection, slot: &str, pause: Pause) -> Result<()> {
    let holders = LockKind::Pause.holders();
    let clear = format!(
        "DELETE FROM pgmi.hold WHERE slot = $1 AND (pid = pg_backend_pid() OR pid NOT IN ({holders}))"
    );
    let add = "INSERT INTO pgmi.hold VALUES ($1, pg_backend_pid(), coalesce($2::pg_lsn, '0/0'))";
    target
        .run_all([
            LockKind::Pause.lock_shared(slot),
            bind!(clear, slot),
            bind!(add, slot, pause.lsn()),
        ])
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

pub fn is_requested(target: &mut Connection, slot: &str) -> Result<bool> {
    target.holds(bind!("EXISTS (SELECT FROM pgmi.hold WHERE slot = $1)", slot))
}

/// For apply: the earliest live request, which it must obey from its next commit on.
pub fn take(target: &mut Connection, slot: &str) -> Result<Option<Pause>> {
    let live = format!("slot = $1 AND pid IN ({})", LockKind::Pause.holders());
    let requests: Vec<Option<Lsn>> = target
        .column(bind!(format!("SELECT nullif(lsn, '0/0') FROM pgmi.hold WHERE {live}"), slot))?;
    let Some(earliest) = requests.into_iter().map(|lsn| lsn.map_or(Pause::Now, Pause::At)).min()
    else {
        return Ok(None);
    };
    let mark = format!(
        "UPDATE pgmi.hold SET is_seen = true WHERE NOT is_seen AND lsn >= coalesce($2::pg_lsn, '0/0') AND {live}"
    );
    target.execute(bind!(mark, slot, earliest.lsn()))?;
    Ok(Some(earliest))
}
