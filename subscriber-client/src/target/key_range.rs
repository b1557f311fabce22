//! The span of a set's keys. Where they lie close together, scanning that span once costs the
//! target much less than looking each key up.

use pgmi_wire::Cell;

use super::RelationMapping;
use super::row_set::RowSet;
use crate::model::sql::ident;

/// The span may hold this many possible keys for each one in the set, which bounds the scan.
const MAX_KEYS_PER_ROW: u64 = 4;
const MIN_ROWS: usize = 256;

/// The value of a cell of an integer type, in its binary form.
pub fn integer(cell: Cell) -> Option<i64> {
    let Cell::Value([first, rest @ ..]) = cell else { return None };
    Some(rest.iter().fold(i64::from(*first as i8), |key, &byte| key << 8 | i64::from(byte)))
}

/// A condition on the table `t`, if the key is one integer and the set is dense in it.
pub(super) fn condition_if_dense(mapping: &RelationMapping, set: &RowSet) -> Option<String> {
    // A hash join writes the rows in an order of its own. Under another equality than the usual one,
    // a key could match a row outside the span.
    let rules = mapping.rules.as_ref()?;
    let (&[place], rows) = (rules.identifying.as_slice(), set.rows().len()) else { return None };
    let column = mapping.column(mapping.keys[place]);
    let fits = rows >= MIN_ROWS
        && mapping.takes_arrays()
        && column.is_integer()
        && rules.ordered_by.is_none()
        && !set.is_ordered
        && rules.has_exact_keys(mapping);
    let mut keys = set.rows().map(|row| integer(row[mapping.width() + place]));
    let widen = |(low, high): (i64, i64), key: Option<i64>| Some((low.min(key?), high.max(key?)));
    let (low, high) = fits.then(|| keys.try_fold((i64::MAX, i64::MIN), widen))??;
    let name = ident(&column.name);
    (high.abs_diff(low) < MAX_KEYS_PER_ROW * rows as u64)
        .then(|| format!("t.{name} OPERATOR(pg_catalog.>=) '{low}'::int8 AND t.{name} OPERATOR(pg_catalog.<=) '{high}'::int8"))
}

/// Sorts the rows by the first column of the partition key, if neighbours in that order share
/// partitions and the order of the writes is free. Returns that column's place among the keys.
pub(super) fn sort_by_partition(mapping: &RelationMapping, rows: &mut [&[Cell]]) -> Option<usize> {
    let root = mapping.table.family.first().filter(|root| !root.is_hash_partitioned)?;
    let cell = mapping.cell_of(root.partition_key.first()?.as_ref()?)?;
    let place = mapping.pruning_keys().into_iter().find(|&place| mapping.keys[place] == cell)?;
    let key = |row: &&[Cell]| integer(row[mapping.width() + place]);
    let column = mapping.column(cell);
    let fits = (column.is_integer()
        || column.type_info.is_any_of(&["date", "timestamp", "timestamptz"]))
        && mapping.takes_arrays()
        && mapping.rules.as_ref()?.ordered_by.is_none()
        && rows.iter().all(|row| key(row).is_some());
    fits.then(|| rows.sort_by_key(key)).map(|()| place)
}
