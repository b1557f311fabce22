//! Loading a batch of inserts in the order of an index's key.
//!
//! With random keys, each row goes to another page of the index. In their order, the rows of one page follow each other,
//! and the pages above it stay in the processor's cache. The rows then lie in that order on disk too. So a table is
//! left alone if anything may depend on the order that the source has.

use std::cmp::Ordering;

use pgmi_wire::{Cell, Row, Rows};

use crate::sql::RelationMapping;

/// In a smaller batch, few rows share a page.
const MIN_ROWS: usize = 4096;
/// This many rows are enough to tell whether a column is in order.
pub const SAMPLE_ROWS: usize = 256;

/// How a column's values follow each other in a batch.
#[derive(Debug, PartialEq)]
enum Trend {
    /// They rise or fall, but for a few.
    Ordered,
    /// Nearly all are different, and in no order.
    Random,
    Repeating,
}

/// The rows in the order to load them in, or `None` for the one that they have.
pub fn in_load_order(mapping: &RelationMapping, rows: &Rows) -> Option<Rows> {
    let cell = sort_column(mapping, rows).filter(|_| rows.len() >= MIN_ROWS)?;
    let key_of = SortKey::reader(mapping, cell);
    let mut keyed: Vec<(SortKey, Row)> = rows.iter().map(|row| (key_of(row), row)).collect();
    keyed.sort_unstable_by_key(|(key, _)| *key);
    let mut sorted = Rows::default();
    keyed.into_iter().for_each(|(_, row)| sorted.push_row(row));
    Some(sorted)
}

/// The cell by which a large batch of inserts like these would be sorted.
pub fn sort_column(mapping: &RelationMapping, rows: &Rows) -> Option<usize> {
    let table = &mapping.table;
    // The default of a column that only the target has may count the rows.
    let is_order_unseen = mapping.rules.as_ref().is_some_and(|rules| rules.sends_whole_rows);
    if !is_order_unseen || table.relies_on_row_order || rows.len() < SAMPLE_ROWS {
        return None;
    }
    let sample: Vec<Row> =
        (0..SAMPLE_ROWS).filter_map(|at| rows.get(at * rows.len() / SAMPLE_ROWS)).collect();
    let mut random = Vec::new();
    for &cell in &mapping.indexed_cells {
        let keys: Vec<SortKey> =
            sample.iter().copied().map(SortKey::reader(mapping, cell)).collect();
        match trend(&keys) {
            Trend::Ordered => return None,
            Trend::Random => random.push(cell),
            Trend::Repeating => {}
        }
    }
    let leads_an_index = |cell: &usize| {
        let mut leading = table.indexes().filter_map(|index| index.keys.as_ref()?.first());
        leading.any(|key| key.column == mapping.column(*cell).name && key.equality.has_order())
    };
    // The widest key has the largest index.
    let bytes = |cell: &usize| {
        sample.iter().map(|row| value(*row, *cell).map_or(0, <[u8]>::len)).sum::<usize>()
    };
    random.into_iter().filter(leads_an_index).rev().max_by_key(bytes)
}

fn trend(keys: &[SortKey]) -> Trend {
    let steps =
        |wanted: Ordering| keys.windows(2).filter(|pair| pair[0].cmp(&pair[1]) == wanted).count();
    let rising = steps(Ordering::Less);
    let falling = steps(Ordering::Greater);
    if rising + falling > 0 && rising.min(falling) * 4 <= rising.max(falling) {
        return Trend::Ordered;
    }
    let mut distinct = keys.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    if distinct.len() * 10 >= keys.len() * 9 { Trend::Random } else { Trend::Repeating }
}

fn value(row: Row<'_>, cell: usize) -> Option<&[u8]> {
    if let Cell::Value(value) = row.cells().nth(cell)? { Some(value) } else { None }
}

/// It sorts nearly as its value does in an index. A collation may differ in detail, which costs only a little time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey<'a>(u64, &'a [u8]);

impl<'a> SortKey<'a> {
    fn reader(mapping: &RelationMapping, cell: usize) -> impl Fn(Row<'a>) -> Self + use<'a> {
        const SIGNED: [&str; 7] =
            ["int2", "int4", "int8", "date", "time", "timestamp", "timestamptz"];
        const NUMBERS: [&str; 6] = ["int2", "int4", "int8", "numeric", "float4", "float8"];
        let kind = &mapping.column(cell).type_info;
        let read = match () {
            () if mapping.relation.text && kind.is_any_of(&NUMBERS) => Self::of_printed_number,
            () if mapping.relation.text => Self::of_bytes,
            () if kind.is_any_of(&SIGNED) => Self::of_signed,
            () if kind.is_any_of(&["numeric"]) => Self::of_numeric,
            () => Self::of_bytes,
        };
        move |row| value(row, cell).map_or(Self(u64::MAX, &[]), read)
    }

    fn of_bytes(bytes: &'a [u8]) -> Self {
        let (head, rest) = bytes.split_at(bytes.len().min(8));
        let mut first = [0; 8];
        first[..head.len()].copy_from_slice(head);
        Self(u64::from_be_bytes(first), rest)
    }

    fn of_signed(bytes: &'a [u8]) -> Self {
        Self(Self::of_bytes(bytes).0 ^ 1 << 63, &[])
    }

    fn of_printed_number(bytes: &'a [u8]) -> Self {
        let number = str::from_utf8(bytes).ok().and_then(|text| text.parse::<f64>().ok());
        let bits = number.unwrap_or(f64::NAN).to_bits();
        Self(if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }, bytes)
    }

    /// Its binary form has the number of digits, the weight, the sign and the scale in two bytes each, and then the digits.
    fn of_numeric(bytes: &'a [u8]) -> Self {
        let part = |range: std::ops::Range<usize>| bytes.get(range).unwrap_or_default();
        Self(Self::of_signed(part(2..4)).0, part(8..bytes.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::{Index, IndexKey, TargetTable, Triggers, fixtures};

    fn scrambled(n: i32) -> i32 {
        (n.wrapping_mul(n) ^ 0x5bd1).wrapping_mul(-1_640_531_535)
    }

    fn rows(count: i32, id: fn(i32) -> i32, v: fn(i32) -> i32) -> Rows {
        let mut rows = Rows::default();
        for n in 0..count {
            rows.push_cells([
                Cell::Value(&id(n).to_be_bytes()),
                Cell::Value(format!("{:012}", v(n) as u32).as_bytes()),
            ]);
        }
        rows
    }

    fn with_second_index() -> TargetTable {
        let mut table = fixtures::table();
        let equality = table.unique_indexes[0].keys.as_ref().unwrap()[0].equality.clone();
        table.other_indexes.push(Index {
            name: Some("t_v".into()),
            is_unique: false,
            is_immediate: true,
            is_identity: false,
            can_be_searched: true,
            columns: vec![Some("v".into())],
            keys: Some(vec![IndexKey { column: "v".into(), class: 0, collation: None, equality }]),
        });
        table
    }

    #[test]
    fn the_widest_random_key_is_taken_unless_an_indexed_column_is_in_order() {
        type Values = fn(i32) -> i32;
        let cases: [(Values, Values, Option<usize>); 7] = [
            (scrambled, scrambled, Some(1)),
            (scrambled, |_| 7, Some(0)),
            (scrambled, |n| scrambled(n) >> 29, Some(0)),
            (|n| n - 2000, scrambled, None),
            (|n| -n, scrambled, None),
            (scrambled, |n| n / 2000, None),
            (scrambled, |n| 100 + n + scrambled(n) % 10, None),
        ];
        let mapping = fixtures::mapping(with_second_index());
        for (at, (id, v, expected)) in cases.into_iter().enumerate() {
            assert_eq!(sort_column(&mapping, &rows(5000, id, v)), expected, "case {at}");
        }
    }

    #[test]
    fn a_sorted_batch_has_the_same_rows_and_negative_keys_come_first() {
        let sent = rows(5000, scrambled, |n| n);
        let sorted = in_load_order(&fixtures::mapping(fixtures::table()), &sent).unwrap();
        let mut expected: Vec<Row> = sent.iter().collect();
        expected.sort_by_key(|row| i32::from_be_bytes(value(*row, 0).unwrap().try_into().unwrap()));
        assert!(sorted.iter().eq(expected));
    }

    #[test]
    fn numbers_in_text_form_sort_by_their_values() {
        let printed = ["-20", "-3", "0", "9", "10", "10.5", "9007199254740992", "9007199254740993"];
        assert!(
            printed
                .map(|text| SortKey::of_printed_number(text.as_bytes()))
                .is_sorted_by(|a, b| a < b)
        );
    }

    #[test]
    fn the_order_stays_where_something_can_depend_on_it_or_the_batch_is_small() {
        let sorts = |table: TargetTable, count: i32| {
            in_load_order(&fixtures::mapping(table), &rows(count, scrambled, |n| n)).is_some()
        };
        assert!(sorts(fixtures::table(), 5000));
        assert!(!sorts(fixtures::table(), 1000));
        assert!(!sorts(TargetTable { relies_on_row_order: true, ..fixtures::table() }, 5000));
        assert!(!sorts(
            TargetTable { triggers: Some(Triggers::default()), ..fixtures::table() },
            5000
        ));
    }
}
