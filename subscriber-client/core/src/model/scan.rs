//! Cutting one scan of a table into ranges of blocks, for a source that cannot read a range on its own.
//!
//! The rows come in the order of their blocks, each with its `ctid` as a last cell. So a range is complete once a row of a
//! later block arrives, and can commit on the target while the scan goes on.

use pgmi_wire::{Row, Rows};

use super::blocks::BlockRange;
use super::error::{Error, Result};

/// The cell has its length, the block's number and the row's place in the block.
const CTID_CELL_BYTES: usize = 4 + 4 + 2;

pub enum Cut {
    /// They are of the current range, and no longer have their `ctid`.
    Rows(Rows),
    /// The current range is complete, and this one follows it.
    Next(BlockRange),
}

pub struct Scan {
    current: BlockRange,
    end: u32,
    blocks_per_range: u32,
}

impl Scan {
    pub fn new(whole: BlockRange, blocks_per_range: u32) -> Self {
        Self { current: whole.head(blocks_per_range), end: whole.end, blocks_per_range }
    }

    pub fn current(&self) -> BlockRange {
        self.current
    }

    /// The blocks after the current range. Once the scan has ended, they are known to have no rows.
    pub fn rest(&self) -> BlockRange {
        BlockRange { first: self.current.end, end: self.end, ..self.current }
    }

    pub fn cut(&mut self, batch: &Rows) -> Result<Vec<Cut>> {
        let mut cuts = Vec::new();
        let mut rows = Rows::default();
        let mut tuple = Vec::new();
        for row in batch.iter() {
            let block = take_ctid(row, &mut tuple)
                .filter(|block| (self.current.first..self.end).contains(block))
                .ok_or_else(|| {
                    Error::unexpected("a row is out of the order of its table's blocks")
                })?;
            if block >= self.current.end {
                let empty_blocks = block - self.current.end;
                self.current = self.rest().head(empty_blocks.saturating_add(self.blocks_per_range));
                cuts.extend([Cut::Rows(std::mem::take(&mut rows)), Cut::Next(self.current)]);
            }
            rows.push_copy_tuple(&tuple);
        }
        cuts.push(Cut::Rows(rows));
        cuts.retain(|cut| !matches!(cut, Cut::Rows(rows) if rows.is_empty()));
        Ok(cuts)
    }
}

/// Returns the row's block, and leaves the row without its last cell in `tuple`.
fn take_ctid(row: Row, tuple: &mut Vec<u8>) -> Option<u32> {
    let (count, cells) = row.copy_tuple().split_first_chunk()?;
    let (cells, ctid) = cells.split_last_chunk::<CTID_CELL_BYTES>()?;
    tuple.clear();
    tuple.extend_from_slice(&u16::from_be_bytes(*count).checked_sub(1)?.to_be_bytes());
    tuple.extend_from_slice(cells);
    Some(u32::from_be_bytes(*ctid[4..].first_chunk()?))
}

#[cfg(test)]
mod tests {
    use pgmi_wire::Cell;

    use super::*;
    use crate::model::oid::SourceOid;

    /// Each row has its block as its one value.
    fn cuts(blocks: &[u8]) -> Result<String> {
        let mut rows = Rows::default();
        blocks.iter().for_each(|&block| {
            rows.push_cells([Cell::Value(&[block]), Cell::Value(&[0, 0, 0, block, 0, 1])])
        });
        let mut scan = Scan::new(BlockRange { relation: SourceOid(1), first: 2, end: 20 }, 4);
        let range = |range: BlockRange| format!("{}..{}", range.first, range.end);
        let mut shown = vec![range(scan.current())];
        for cut in scan.cut(&rows)? {
            shown.push(match cut {
                Cut::Next(next) => range(next),
                Cut::Rows(rows) => {
                    let tuples = rows.copy_tuples().chunks(7);
                    assert!(tuples.clone().all(|tuple| tuple[..6] == [0, 1, 0, 0, 0, 1]));
                    format!("{:?}", tuples.map(|tuple| tuple[6]).collect::<Vec<u8>>())
                }
            });
        }
        Ok(format!("{}, then {}", shown.join(" "), range(scan.rest())))
    }

    #[test]
    fn the_ranges_leave_no_block_out_and_each_has_its_own_rows() {
        for (blocks, expected) in [
            (&[][..], "2..6, then 6..20"),
            (&[2, 2, 5, 6, 9, 10], "2..6 [2, 2, 5] 6..10 [6, 9] 10..14 [10], then 14..20"),
            (&[13, 19], "2..6 6..17 [13] 17..20 [19], then 20..20"),
        ] {
            assert_eq!(cuts(blocks).unwrap(), expected);
        }
    }

    #[test]
    fn a_row_of_a_range_that_has_ended_is_an_error() {
        for blocks in [&[1][..], &[20], &[7, 5]] {
            assert!(cuts(blocks).is_err(), "{blocks:?}");
        }
    }
}
