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

fn next_oid(server: &mut Connection) -> Result<u64> {
    server.begin()?.query("SELECT lo_create(0)")?.get(0)
}

/// Only a superuser can draw OIDs without creating objects.
pub(super) fn advance(source: &mut Connection, target: &mut Connection) -> Result<()> {
    if !source.holds("EXISTS (SELECT FROM pg_largeobject_metadata)")?
        || !target.holds("current_setting('is_superuser')::bool")?
    {
        return Ok(());
    }
    let goal = (next_oid(source)? + MARGIN).min(u64::from(u32::MAX) - MARGIN);
    let mut next = next_oid(target)?;
    if goal.saturating_sub(next) > 100 * PER_STATEMENT {
        log::info!(
            "the target draws {} OIDs, so that no new large object takes one that the source has used",
            goal - next
        );
    }
    while next < goal {
        let draw = "SELECT max(pg_nextoid('pg_transform', 'oid', 'pg_transform_oid_index')::int8) FROM generate_series(1, $1::int8)";
        next = target.query(bind!(draw, (goal - next).min(PER_STATEMENT)))?.get(0)?;
    }
    Ok(())
}
