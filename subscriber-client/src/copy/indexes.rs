//! Takes the indexes off an empty table that is to be filled in parts.
//!
//! Parts that load side by side insert into the middle of every index, which is slow and leaves its
//! pages half empty. An index is away only while its table is unfinished, and the transaction that
//! drops it records how to build it again.

use serde::Deserialize;

use crate::error::{Result, Verdict, sqlstate};
use crate::load::Route;
use crate::pq::Connection;
use crate::state::deferred;

#[derive(Deserialize)]
struct Index {
    drop: String,
    build: String,
}

/// Returns whether it did. The indexes stay in place if the role may not do this, or the table is in use.
pub fn set_aside(route: &Route, slot: &str, target: &mut Connection) -> Result<bool> {
    if route.table.observes_order() {
        return Ok(false);
    }
    let name = &route.table.name;
    let indexes: Vec<Index> =
        target.select(&format!(include_str!("indexes.sql"), table = route.table.oid))?;
    if indexes.is_empty() {
        return Ok(false);
    }
    target.execute("BEGIN; SET LOCAL lock_timeout = '250ms'")?;
    // Building each one now, on no rows, proves that it can be built later.
    let dropped = indexes.iter().try_for_each(|Index { drop, build }| {
        target.execute(&format!("{drop}; {build}; {drop}"))?;
        deferred::set_aside(target, slot, route.relation.oid, build)
    });
    match dropped {
        Ok(()) => {
            target.execute("COMMIT")?;
            log::info!(
                "set {} index(es) of {name} aside, to build them after its rows",
                indexes.len()
            );
            Ok(true)
        }
        Err(error)
            if error.verdict() == Verdict::Stop
                || error.sqlstate() == sqlstate::LOCK_NOT_AVAILABLE =>
        {
            log::debug!("{name} is copied with its indexes in place: {error}");
            target.execute("ROLLBACK").map(|_| false)
        }
        Err(error) => Err(error),
    }
}
