//! Takes the indexes off an empty table that is to be filled in parts.
//!
//! Parts that load side by side insert into the middle of every index, which is slow and leaves its
//! pages half empty. An index is away only while its table is unfinished, and the transaction that
//! drops it records how to build it again.

use serde::Deserialize;

use crate::model::error::{ErrorKind, Result, sqlstate};
use crate::pg::Connection;
use crate::store::deferred;
use crate::target::RelationMapping;

#[derive(Deserialize)]
struct Index {
    drop: String,
    build: String,
}

/// Returns whether it did. The indexes stay in place if the role may not do this, or the table is in use.
pub fn drop_for_load(
    mapping: &RelationMapping,
    slot: &str,
    target: &mut Connection,
) -> Result<bool> {
    if mapping.table.observes_order() {
        return Ok(false);
    }
    let name = &mapping.table.name;
    let indexes: Vec<Index> =
        target.select(&format!(include_str!("indexes.sql"), table = mapping.table.oid))?;
    if indexes.is_empty() {
        return Ok(false);
    }
    target.execute("BEGIN; SET LOCAL lock_timeout = '250ms'")?;
    // Building each one now, on no rows, proves that it can be built later.
    let dropped = indexes.iter().try_for_each(|Index { drop, build }| {
        target.execute(&format!("{drop}; {build}; {drop}"))?;
        deferred::drop_for_load(target, slot, mapping.relation.oid, build)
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
            if error.kind() == ErrorKind::Fatal
                || error.sqlstate() == sqlstate::LOCK_NOT_AVAILABLE =>
        {
            log::debug!("{name} is copied with its indexes in place: {error}");
            target.execute("ROLLBACK").map(|_| false)
        }
        Err(error) => Err(error),
    }
}
