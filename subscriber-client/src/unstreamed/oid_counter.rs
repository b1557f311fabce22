//! Moving the target's counter of OIDs past the source's.
//!
//! A row may still hold the OID of a large object that was deleted. The source will not give that OID out again, and the
//! target must not either, or the row would come to refer to somebody else's data. A running server cannot set its
//! counter, so OIDs are drawn and thrown away.

use pgmi_core::bind;
use pgmi_core::model::error::Result;

use crate::pg::{Begin, Connection};

/// It covers the objects that come and go between the last reading and the pause.
const MARGIN: u64 = 20_000;
const PER_STATEMENT: u64 = 500_000;
const HAS_OBJECTS: &str = "EXISTS (SELECT FROM pg_largeobject_metadata)";
const MAY_DRAW: &str = "current_setting('is_superuser')::bool";

fn next_oid(server: &mut Connection) -> Result<u64> {
    server.begin()?.query("SELECT lo_create(0)")?.get(0)
}

/// Whether `advance` is needed, and can do nothing. Only a superuser can draw OIDs without creating objects.
pub fn may_reuse_oids(source: &mut Connection, target: &mut Connection) -> Result<bool> {
    Ok(source.holds(HAS_OBJECTS)? && !target.holds(MAY_DRAW)?)
}

pub(super) fn advance(source: &mut Connection, target: &mut Connection) -> Result<()> {
    if !source.holds(HAS_OBJECTS)? || !target.holds(MAY_DRAW)? {
        return Ok(());
    }
    let goal = (next_oid(source)? + MARGIN).min(u64::from(u32::MAX) - MARGIN);
    let mut next = next_oid(target)?;
    if goal.saturating_sub(next) > 100 * PER_STATEMENT {
        log::info!(
            "the target's counter of OIDs is advanced by {}, so that no new large object takes one that the source has used",
            goal - next
        );
    }
    while next < goal {
        let draw = "SELECT max(pg_nextoid('pg_transform', 'oid', 'pg_transform_oid_index')::int8) FROM generate_series(1, $1::int8)";
        next = target.query(bind!(draw, (goal - next).min(PER_STATEMENT)))?.get(0)?;
    }
    Ok(())
}
