//! Whether inserted rows go by COPY, or by statements that need no round trips of their own.

use std::time::Duration;

/// What a COPY costs to begin and end, beside its round trips.
const COPY_TIME: Duration = Duration::from_micros(200);
const ROUND_TRIPS_OF_COPY: u32 = 3;
/// What a row costs more than in a COPY.
const ROW_IN_SET: Duration = Duration::from_micros(1);
const ROW_ALONE: Duration = Duration::from_micros(17);
/// Each of this many bytes costs as much as another row in a set.
const BYTES_PER_ROW: usize = 5 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InsertMethod {
    Copy,
    /// One statement takes an array for each column.
    Set,
    EachRow,
}

/// The inserts into one table that have followed each other, up to and with those to write now.
#[derive(Debug, Clone, Copy, Default)]
pub struct InsertRun {
    pub rows: usize,
    pub bytes: usize,
}

impl InsertMethod {
    /// Statements are taken until they have cost as much as a COPY would have. So a long load soon changes to COPY, though
    /// nothing tells its length in advance. `distance` is the time of a round trip.
    pub fn choose(run: InsertRun, takes_sets: bool, distance: Duration) -> Self {
        let (method, each) = if takes_sets && run.rows > 1 {
            (Self::Set, ROW_IN_SET)
        } else {
            (Self::EachRow, ROW_ALONE)
        };
        let times = |time: Duration, count: usize| {
            time.saturating_mul(count.try_into().unwrap_or(u32::MAX))
        };
        let cost = times(each, run.rows) + times(ROW_IN_SET, run.bytes / BYTES_PER_ROW);
        if cost < COPY_TIME + distance * ROUND_TRIPS_OF_COPY { method } else { Self::Copy }
    }
}

#[cfg(test)]
mod tests {
    use super::InsertMethod::{Copy, EachRow, Set};
    use super::*;

    #[test]
    fn the_longer_a_round_trip_the_more_rows_it_takes_to_repay_a_copy() {
        for (rows, bytes, takes_sets, milliseconds, expected) in [
            (1, 100, true, 0, EachRow),
            (150, 15_000, true, 0, Set),
            (200, 20_000, true, 0, Copy),
            (11, 1000, false, 0, EachRow),
            (12, 1000, false, 0, Copy),
            (2, 4 << 20, true, 0, Copy),
            (600, 60_000, true, 2, Set),
            (10_000, 1 << 20, true, 2, Copy),
            (10_000, 1 << 20, true, 20, Set),
            (600, 60_000, false, 20, EachRow),
            (100_000, 1 << 20, true, 20, Copy),
        ] {
            let distance = Duration::from_millis(milliseconds);
            let chosen = InsertMethod::choose(InsertRun { rows, bytes }, takes_sets, distance);
            assert_eq!(chosen, expected, "{rows} rows at {milliseconds} ms");
        }
    }
}
