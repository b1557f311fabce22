//! The prepared transactions of parallel apply.

use std::hash::{BuildHasher, RandomState};

use crate::error::Result;
use crate::pq::Connection;
use crate::sql::{literal, text_array};

fn prefix(slot: &str) -> String {
    format!("pgmi:{slot}:")
}

/// Unique to each attempt, so that a stored name can never mean a later one.
pub fn new_name(slot: &str) -> String {
    let random = || RandomState::new().hash_one(());
    format!("{}{:016x}{:016x}", prefix(slot), random(), random())
}

/// Whether all parts of the last commit are visible.
pub fn are_settled(target: &mut Connection, names: &[String]) -> Result<bool> {
    target.holds(&format!(
        "NOT EXISTS (SELECT FROM pg_prepared_xacts WHERE gid = ANY ({}))",
        text_array(names)
    ))
}

/// Commits the prepared transactions that the stored progress lists, and rolls back the
/// subscription's others. The connections that made them must be gone.
pub fn settle(target: &mut Connection, slot: &str, committed: &[String]) -> Result<()> {
    let names: Vec<String> = target.column(&format!(
        "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, {})",
        literal(prefix(slot))
    ))?;
    for name in names {
        let verb = if committed.contains(&name) { "COMMIT" } else { "ROLLBACK" };
        target.execute(&format!("{verb} PREPARED {}", literal(&name)))?;
    }
    Ok(())
}
