//! Moving what no stream carries: large objects, unlogged tables, and the few other tables that cannot be published.
//!
//! There is one step, which brings the target in step with the source as it is now. Both servers sum up their data in
//! buckets, and only the buckets that differ are copied. A move takes that step from time to time while the application
//! writes, and a cutover takes it once more behind the fence, when little is left to do.
//!
//! Only the connection that holds `MoveLock::Unstreamed` writes. A cutover keeps that lock until it has finished.

mod large_objects;
mod oid_counter;
mod tables;

use std::time::Duration;

use pgmi_core::model::error::Result;
use pgmi_core::model::options::{LeftBehind, SubscriptionOptions};

pub use self::large_objects::{
    count_wrong as count_wrong_large_objects, is_behind as are_large_objects_behind,
};
pub use self::oid_counter::may_reuse_oids;
pub use self::tables::time_to_compare;

use crate::pg::Connection;
use crate::source::leftovers;
use crate::store::cutover;
use crate::store::moves::MoveLock;

const BETWEEN_TRIES: Duration = Duration::from_millis(20);

/// When a step is taken.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// While the application writes. It keeps to `--max-rate`.
    Ahead,
    /// The same, and it compares the contents of every large object.
    Verification,
    Pause,
}

/// What a step has written.
#[derive(Default)]
pub struct Written {
    pub large_objects: usize,
    pub rows: u64,
}

pub fn wait_for_lock(target: &mut Connection, slot: &str) -> Result<()> {
    let interrupt = target.interrupt().clone();
    interrupt.wait_until(BETWEEN_TRIES, || MoveLock::Unstreamed.try_lock(target, slot))
}

/// `target` holds the lock, and acts as a replica. After an error, neither connection can be used.
pub fn bring_in_step(
    (slot, options): (&str, &SubscriptionOptions),
    occasion: Occasion,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Written> {
    let mut written = Written::default();
    if options.part_of.is_none() || cutover::has_finished(target, slot)? {
        return Ok(written);
    }
    let is_throttled = occasion != Occasion::Pause;
    if options.moves(LeftBehind::LargeObjects) {
        let copier = large_objects::ObjectCopier { slot, options, is_throttled };
        written.large_objects = copier
            .bring_in_step(occasion == Occasion::Verification, source, target)
            .map_err(|error| error.context("cannot copy the large objects"))?;
        if occasion != Occasion::Pause {
            oid_counter::advance(source, target)?;
        }
    }
    for table in leftovers::unstreamed_tables(source, options)? {
        let copier = tables::RowCopier { slot, options, table: &table, is_throttled };
        written.rows += copier
            .bring_in_step(source, target)
            .map_err(|error| error.context(format!("cannot copy {}", table.name)))?;
    }
    Ok(written)
}
