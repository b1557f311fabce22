//! The span of a set's keys. Where they lie close together, scanning that span once costs the
//! target much less than looking each key up. Elsewhere, looking them up in their order costs less.

use pgmi_wire::Cell;

use super::mapping::RelationMapping;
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

/// The key's number among the keys, if it is one integer and the set is large and may be written in
/// any order. Under another equality than the usual one, a key could match a row outside the span.
fn integer_key(mapping: &RelationMapping, set: &RowSet) -> Option<usize> {
    let rules = mapping.rules.as_ref()?;
    let &[key_number] = rules.identifying.as_slice() else { return None };
    let fits = set.rows().len() >= MIN_ROWS
        && mapping.table.dialect.keeps_plans()
        && mapping.takes_arrays()
        && mapping.column(mapping.keys[key_number]).is_integer()
        && rules.ordered_by.is_none()
        && !set.is_ordered
        && rules.has_exact_keys(mapping);
    fits.then_some(key_number)
}

/// The set's rows, by their key where that is allowed. Each lookup then passes through index pages
/// that the last one has just read.
pub fn in_key_order<'s, 'a>(mapping: &RelationMapping, set: &'s RowSet<'a>) -> Vec<&'s [Cell<'a>]> {
    let mut rows: Vec<&[Cell]> = set.rows().collect();
    if let Some(key_number) = integer_key(mapping, set) {
        rows.sort_by_cached_key(|row| integer(row[mapping.width() + key_number]));
    }
    rows
}

/// A condition on the table `t`, for a hash join, if the set is dense in its integer key.
pub fn condition_if_dense(mapping: &RelationMapping, set: &RowSet) -> Option<String> {
    let key_number = integer_key(mapping, set)?;
    let rows = set.rows().len();
    let column = mapping.column(mapping.keys[key_number]);
    let mut keys = set.rows().map(|row| integer(row[mapping.width() + key_number]));
    let widen = |(low, high): (i64, i64), key: Option<i64>| Some((low.min(key?), high.max(key?)));
    let (low, high) = keys.try_fold((i64::MAX, i64::MIN), widen)?;
    let name = ident(&column.name);
    (high.abs_diff(low) < MAX_KEYS_PER_ROW * rows as u64)
        .then(|| format!("t.{name} OPERATOR(pg_catalog.>=) '{low}'::int8 AND t.{name} OPERATOR(pg_catalog.<=) '{high}'::int8"))
}

/// Sorts the rows by the first column of the partition key, if neighbours in that order share
/// partitions and the order of the writes is free. Returns that column's number among the keys.
pub fn sort_by_partition(mapping: &RelationMapping, rows: &mut [&[Cell]]) -> Option<usize> {
    let root = mapping.table.family.first().filter(|root| !root.is_hash_partitioned)?;
    let cell = mapping.cell_of(root.partition_key.first()?.as_ref()?)?;
    let key_number =
        mapping.pruning_keys().into_iter().find(|&key_number| mapping.keys[key_number] == cell)?;
    let key = |row: &&[Cell]| integer(row[mapping.width() + key_number]);
    let column = mapping.column(cell);
    let fits = (column.is_integer()
        || column.type_info.is_any_of(&["date", "timestamp", "timestamptz"]))
        && mapping.table.dialect.keeps_plans()
        && mapping.takes_arrays()
        && mapping.rules.as_ref()?.ordered_by.is_none()
        && rows.iter().all(|row| key(row).is_some());
    fits.then(|| rows.sort_by_key(key)).map(|()| key_number)
}
