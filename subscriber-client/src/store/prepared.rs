//! The prepared transactions of parallel apply.

use std::hash::{BuildHasher, RandomState};

use pgmi_core::bind;
use pgmi_core::model::error::{Result, Warning};
use pgmi_core::model::sql::literal;

use super::subscription::SubscriptionRow;
use super::subscription_lock::{Holder, SubscriptionLock};
use crate::pg::{Connection, Server, settle_workers};

fn prefix(slot: &str) -> String {
    format!("pgmi:{slot}:")
}

/// How many more transactions the target can prepare now.
pub fn room(target: &mut Connection) -> Result<usize> {
    target.query("SELECT current_setting('max_prepared_transactions')::int - count(*) FROM pg_prepared_xacts")?.get(0)
}

/// Each of `jobs` but the first needs a prepared transaction.
pub fn shortage(target: &mut Connection, jobs: usize) -> Result<Option<Warning>> {
    let room = if jobs > 1 { room(target)? } else { return Ok(None) };
    Ok((room + 1 < jobs).then(|| Warning {
        what: format!(
            "--apply-jobs {jobs} needs {} prepared transaction(s), and the target has room for {room}, so fewer jobs write",
            jobs - 1
        ),
        fix: format!("on the target, raise max_prepared_transactions by {}, and restart it", jobs - 1 - room),
    }))
}

/// For a client that has given the subscription up, perhaps between the two phases of a commit. A prepared transaction
/// would keep its locks, and hold VACUUM back, until the next run.
pub fn settle_at_exit(server: &Server, slot: &str) -> Result<()> {
    let Some(lock) = SubscriptionLock::try_acquire(server, slot, Holder::StandIn)? else {
        return Ok(());
    };
    let (_, mut target) = lock.open_session(server, server.connect()?)?;
    let saved = SubscriptionRow::require(&mut target, slot)?;
    settle(&mut target, slot, &saved.prepared)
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
