//! How another command has the running client stop at an exact position.
//!
//! A hold counts only while the session that posted it keeps its advisory lock, so a command that
//! dies cannot leave replication paused.

use pgmi_wire::Lsn;

use super::subscription_lock::LockKind;
use crate::model::error::Result;
use crate::model::sql::literal;
use crate::pg::Connection;

/// Asks the client to apply no commit at or after `lsn`. At `0/0`, it stays where it is.
pub fn post(target: &mut Connection, slot: &str, lsn: Lsn) -> Result<()> {
    target
        .execute(&format!(
            "SELECT pg_advisory_lock_shared({keys}); \
             DELETE FROM pgmi.hold WHERE slot = {slot} AND (pid = pg_backend_pid() OR pid NOT IN ({holders})); \
             INSERT INTO pgmi.hold VALUES ({slot}, pg_backend_pid(), '{lsn}')",
            keys = LockKind::Pause.keys(slot),
            holders = LockKind::Pause.holders(slot),
            slot = literal(slot),
        ))
        .map(drop)
}

fn own(slot: &str) -> String {
    format!("FROM pgmi.hold WHERE slot = {} AND pid = pg_backend_pid()", literal(slot))
}

pub fn is_seen(target: &mut Connection, slot: &str) -> Result<bool> {
    target.holds(&format!("(SELECT is_seen {})", own(slot)))
}

pub fn release(target: &mut Connection, slot: &str) -> Result<()> {
    target.execute(&format!("DELETE {}", own(slot))).map(drop)
}

/// For the client: the earliest live hold. It must obey it from its next commit on.
pub fn take(target: &mut Connection, slot: &str) -> Result<Option<Lsn>> {
    let holders = LockKind::Pause.holders(slot);
    let live = format!("slot = {} AND pid IN ({holders})", literal(slot));
    let holds: Vec<Lsn> = target.column(&format!("SELECT lsn FROM pgmi.hold WHERE {live}"))?;
    let Some(earliest) = holds.into_iter().min() else { return Ok(None) };
    target.execute(&format!(
        "UPDATE pgmi.hold SET is_seen = true WHERE NOT is_seen AND lsn >= '{earliest}' AND {live}"
    ))?;
    Ok(Some(earliest))
}
