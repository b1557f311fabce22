//! Updates that are written as INSERT ... ON CONFLICT DO UPDATE, where that costs less to plan.
//!
//! An UPDATE is planned for every partition that it may touch, and visits each of them for every row. An
//! INSERT has one small plan, and tuple routing takes each row straight to its partition. It can also
//! take a table's few updates and inserts at once, which counts when thousands of tables have changes.
//!
//! The statement says of each row whether it had an old version. If that is not as planned, the
//! transaction is rolled back, as it is after an UPDATE that finds too few rows.

use super::key_range::in_key_order;
use super::row_set::{RowSet, RowsFrom, SetStatement};
use super::set_writer::{Answer, SetKind};
use super::statements::Builder;
use super::{RelationMapping, Writer};
use crate::model::error::Result;
use crate::model::sql;

/// Each row costs a little more than in an UPDATE or an INSERT, and has a second record in the WAL.
/// So it takes this many partitions, or at most this many updates and inserts, for that to pay.
const MIN_PARTITIONS: usize = 32;
const MAX_MIXED_ROWS: usize = 32;
/// The first version with RETURNING old.
const MIN_MAJOR: i32 = 18;

impl Writer {
    /// Whether to write this many updates and inserts by `upsert_set`. It takes only updates that keep
    /// their key and have no unchanged cell.
    pub fn suits_upsert(&self, mapping: &RelationMapping, updates: usize, inserts: usize) -> bool {
        let pays = match inserts {
            0 => mapping.table.family.len() > MIN_PARTITIONS,
            _ => updates + inserts <= MAX_MIXED_ROWS,
        };
        updates > 0 && pays && self.pipeline.major_version() >= MIN_MAJOR && is_like_update(mapping)
    }

    /// Queues one statement for the set, whose first rows are `updates` and whose others are inserts.
    pub fn upsert_set(
        &mut self,
        mapping: &RelationMapping,
        set: &RowSet,
        updates: usize,
    ) -> Result<()> {
        let (name, inserts) = (&mapping.table.name, set.rows().len() - updates);
        let rows = if inserts == 0 { in_key_order(mapping, set) } else { set.rows().collect() };
        log::debug!("writing {updates} updates and {inserts} inserts to {name} by ON CONFLICT");
        self.wait_before(rows.len())?;
        let answer = Answer::OldVersions(updates);
        self.send_set(mapping, Some(SetKind::Upsert), &statement(mapping), &rows, answer).map(drop)
    }
}

/// Whether ON CONFLICT finds the row that an UPDATE would, and does nothing more to it.
fn is_like_update(mapping: &RelationMapping) -> bool {
    let table = &mapping.table;
    let (Some(rules), Some(key)) = (&mapping.rules, mapping.lookup_index()) else { return false };
    // Every unique index on these columns would be an arbiter.
    let arbiters = table.unique_indexes.iter().filter(|index| index.columns == key.columns);
    !table.is_of_citus()
        && mapping.takes_arrays()
        && arbiters.count() == 1
        && key.columns.len() == rules.identifying.len()
        && rules.has_exact_keys(mapping)
        && rules.key_cells().all(|cell| !table.is_computed(&mapping.column(cell).name))
        // The row to insert would run the default of a column that is not sent.
        && rules.sends_whole_rows
        && other_cells(mapping).next().is_some()
        && other_cells(mapping).all(|cell| !table.is_fixed(mapping.column(cell)))
}

fn statement(mapping: &RelationMapping) -> SetStatement {
    let mut builder = Builder::for_set(mapping, &[]);
    let insert = builder.insert_arrays();
    let keys: Vec<String> = key_cells(mapping).map(|cell| builder.name(cell)).collect();
    let assign = |cell: usize| format!("{0} = excluded.{0}", builder.name(cell));
    let sql = format!(
        "{insert} ON CONFLICT ({}) DO UPDATE SET {} RETURNING {}",
        sql::list(&keys),
        sql::list(other_cells(mapping).map(assign)),
        sql::join(keys.iter().map(|key| format!("old.{key} IS NOT NULL")), " AND ")
    );
    builder.finish_set(sql, RowsFrom::Arrays)
}

fn key_cells(mapping: &RelationMapping) -> impl Iterator<Item = usize> {
    mapping.rules.iter().flat_map(|rules| rules.key_cells())
}

/// The assigned cells that are not of the key.
fn other_cells(mapping: &RelationMapping) -> impl Iterator<Item = usize> {
    mapping.assigned().filter(|&cell| key_cells(mapping).all(|key| key != cell))
}
