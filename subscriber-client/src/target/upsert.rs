//! Updates that are written as INSERT ... ON CONFLICT DO UPDATE, where that costs less to plan.
//!
//! An UPDATE is planned for every partition that it may touch, and visits each of them for every row. An
//! INSERT has one small plan, and tuple routing takes each row straight to its partition. It can also
//! take a table's few updates and inserts at once, which counts when thousands of tables have changes.
//!
//! The statement says of each row whether it had an old version. If that is not as planned, the
//! transaction is rolled back, as it is after an UPDATE that finds too few rows.

use pgmi_core::model::error::Result;
use pgmi_core::sql::key_range::in_key_order;
use pgmi_core::sql::{RelationMapping, RowSet, is_like_update, upsert_statement};

use super::pipeline::SetKind;
use super::set_sender::{self, Answer};
use super::writer::Writer;

/// Each row costs a little more than in an UPDATE or an INSERT, and has a second record in the WAL.
/// So it takes this many partitions, or at most this many updates and inserts, for that to pay.
const MIN_PARTITIONS: usize = 32;
const MAX_MIXED_ROWS: usize = 32;

/// Whether to write this many updates and inserts by `upsert_set`. It takes only updates that keep
/// their key and have no unchanged cell.
pub fn suits_upsert(
    writer: &Writer,
    mapping: &RelationMapping,
    updates: usize,
    inserts: usize,
) -> bool {
    let pays = match inserts {
        0 => mapping.table.family.len() > MIN_PARTITIONS,
        // Its reply has to be read before the commit, which costs more at a distance than a second statement.
        _ => updates + inserts <= MAX_MIXED_ROWS && writer.distance().is_zero(),
    };
    updates > 0 && pays && writer.capabilities().has_returning_old && is_like_update(mapping)
}

/// Queues one statement for the set, whose first rows are `updates` and whose others are inserts.
pub fn upsert_set(
    writer: &mut Writer,
    mapping: &RelationMapping,
    set: &RowSet,
    updates: usize,
) -> Result<()> {
    let name = &mapping.table.name;
    let inserts = set.rows().len() - updates;
    let rows = if inserts == 0 { in_key_order(mapping, set) } else { set.rows().collect() };
    log::debug!("writing {updates} updates and {inserts} inserts to {name} by ON CONFLICT");
    set_sender::wait_before(writer, rows.len())?;
    let answer = Answer::OldVersions(updates);
    set_sender::send_set(
        writer,
        mapping,
        Some(SetKind::Upsert),
        &upsert_statement(mapping),
        &rows,
        answer,
    )
    .map(drop)
}
