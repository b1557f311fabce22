//! The prepared transactions of parallel apply.

use std::hash::{BuildHasher, RandomState};

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql::literal;

use crate::pg::{Connection, settle_workers};

fn prefix(slot: &str) -> String {
    format!("pgmi:{slot}:")
}

/// Fails unless the target can prepare as many transactions as `--apply-jobs` needs.
pub fn check_room(target: &mut Connection, jobs: usize) -> Result<()> {
    let needed = jobs.saturating_sub(1);
    if needed == 0
        || target.holds(bind!("current_setting('max_prepared_transactions')::int >= $1", needed))?
    {
        return Ok(());
    }
    Err(Error::stop(
        format!(
            "--apply-jobs {jobs} needs max_prepared_transactions of at least {needed} on the target"
        ),
        format!(
            "on the target, run ALTER SYSTEM SET max_prepared_transactions = {jobs}; and restart it"
        ),
    ))
}

/// Unique to each attempt, so that a stored name can never mean a later one.
pub fn new_name(slot: &str) -> String {
    let random = || RandomState::new().hash_one(());
    format!("{}{:016x}{:016x}", prefix(slot), random(), random())
}

/// Whether all parts of the last commit are visible. It waits for those on Citus workers.
pub fn are_settled(target: &mut Connection, names: &[String]) -> Result<bool> {
    settle_workers(target)?;
    target.holds(bind!("NOT EXISTS (SELECT FROM pg_prepared_xacts WHERE gid = ANY ($1))", names))
}

/// Commits the prepared transactions that the stored position lists, and rolls back the
/// subscription's others. The connections that made them must be gone.
pub fn settle(target: &mut Connection, slot: &str, committed: &[String]) -> Result<()> {
    let names: Vec<String> = target.column(bind!(
        "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, $1)",
        prefix(slot)
    ))?;
    for name in names {
        let verb = if committed.contains(&name) { "COMMIT" } else { "ROLLBACK" };
        target.execute(&format!("{verb} PREPARED {}", literal(&name)))?;
    }
    Ok(())
}
