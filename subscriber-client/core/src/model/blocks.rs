//! Ranges of a source table's blocks, by which a copy is divided and recorded.

use serde::{Deserialize, Serialize};

use super::oid::SourceOid;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BlockRange {
    /// A table or a partition. For a partitioned table, it means these blocks of every partition.
    pub relation: SourceOid,
    pub first: u32,
    /// The first block after the range.
    pub end: u32,
}

impl BlockRange {
    pub fn count(self) -> u32 {
        self.end.saturating_sub(self.first)
    }

    /// The condition for the rows in it.
    pub fn condition(self) -> String {
        format!("ctid >= '({},0)' AND ctid < '({},0)'", self.first, self.end)
    }
}

/// The same blocks in order, with ranges that touch joined.
pub fn merged(mut ranges: Vec<BlockRange>) -> Vec<BlockRange> {
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let touches = next.relation == kept.relation && next.first <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}

/// The blocks of `all` that are not in `done`, which must be `merged`.
pub fn without(all: &[BlockRange], done: &[BlockRange]) -> Vec<BlockRange> {
    let mut left = Vec::new();
    for &(mut rest) in all {
        let own = &done[done.partition_point(|range| range.relation < rest.relation)..];
        for range in own.iter().take_while(move |range| range.relation == rest.relation) {
            left.push(BlockRange { end: range.first.min(rest.end), ..rest });
            rest.first = rest.first.max(range.end);
        }
        left.push(rest);
    }
    left.retain(|range| range.count() > 0);
    left
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(list: &[(u32, u32, u32)]) -> Vec<BlockRange> {
        let range = |&(oid, first, end)| BlockRange { relation: SourceOid(oid), first, end };
        list.iter().map(range).collect()
    }

    #[test]
    fn what_is_left_has_each_block_that_was_not_copied_once() {
        let all = ranges(&[(2, 0, 10), (1, 0, 5)]);
        for (done, left) in [
            (vec![], vec![(2, 0, 10), (1, 0, 5)]),
            (vec![(1, 2, 5), (2, 0, 10), (1, 0, 2)], vec![]),
            (vec![(2, 6, 8), (2, 0, 2), (2, 2, 3)], vec![(2, 3, 6), (2, 8, 10), (1, 0, 5)]),
            // VACUUM has cut the table short, and a partition is gone.
            (vec![(1, 3, 9), (1, 12, 20), (3, 0, 4)], vec![(2, 0, 10), (1, 0, 3)]),
        ] {
            assert_eq!(without(&all, &merged(ranges(&done))), ranges(&left), "{done:?}");
        }
    }
}
