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
    /// Its first blocks, up to `count`.
    pub fn head(self, count: u32) -> Self {
        Self { end: self.end.min(self.first.saturating_add(count)), ..self }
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

/// Cuts a table into ranges of about `piece_bytes`. Each range means the same blocks of every relation, which are given
/// by their blocks and the bytes of one block. Returns the first block and the bytes of each range; the last has no end.
pub fn pieces(relations: &[(u32, u64)], piece_bytes: u64) -> Vec<(u32, u64)> {
    let mut pieces = Vec::new();
    let mut first = 0;
    loop {
        let longer = || relations.iter().filter(|&&(blocks, _)| blocks > first);
        let bytes_per_block: u64 = longer().map(|&(_, bytes)| bytes).sum();
        let Some(next_end) = longer().map(|&(blocks, _)| blocks).min() else { return pieces };
        let count = (piece_bytes / bytes_per_block.max(1)).clamp(1, (next_end - first).into());
        pieces.push((first, count * bytes_per_block));
        first += count as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(list: &[(u32, u32, u32)]) -> Vec<BlockRange> {
        let range = |&(oid, first, end)| BlockRange { relation: SourceOid(oid), first, end };
        list.iter().map(range).collect()
    }

    #[test]
    fn pieces_are_shorter_where_more_partitions_have_blocks() {
        assert_eq!(pieces(&[(4, 10), (9, 10)], 40), [(0, 40), (2, 40), (4, 40), (8, 10)]);
        assert_eq!(pieces(&[(2, 100)], 40), [(0, 100), (1, 100)]);
        assert_eq!(pieces(&[(0, 100)], 40), []);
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
