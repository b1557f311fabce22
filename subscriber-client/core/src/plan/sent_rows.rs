//! The rows that a writer has sent and the target has not written yet. Prefetch takes its work from the front.
//!
//! The target works through them in the same order. So it follows close behind prefetch, and waits for the same reads
//! where it catches up. They are kept while prefetch is off too, since one statement can take a minute on a slow disk.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pgmi_wire::{Cell, Rows};

use crate::sql::{Access, RelationMapping};

/// COPY counts a row up to this many rows before it writes its index entries.
const COPY_BUFFER_ROWS: u64 = 1000;
/// Pages that are read much further ahead of a COPY may leave the cache before it needs them.
const LEAD_ROWS: u64 = 1536;
/// A target that takes rows at this pace is not waiting for its disk, so keeping them for prefetch only costs time. That
/// shows once it has taken more than the sockets can hold.
const FAST_ROW: Duration = Duration::from_micros(10);
const FAST_BYTES: usize = 24 << 20;
/// A longer value is taken for NULL. No index can have it as a key.
const MAX_VALUE_BYTES: usize = 8 << 10;
/// A batch takes no more single rows past this, so that its memory is freed soon.
const BATCH_ROWS: usize = 1024;

/// Some rows of one table, with cells as `RelationMapping::spread` lays them out. Those of a COPY lack the old key.
pub struct RowsToPrefetch {
    pub mapping: Arc<RelationMapping>,
    pub access: Access,
    pub rows: Rows,
}

struct Batch {
    sent: RowsToPrefetch,
    /// The first row that has not been taken.
    next: usize,
    /// How many rows its COPY had before it.
    copy_offset: Option<u64>,
}

pub struct SentRows {
    batches: VecDeque<Batch>,
    bytes: usize,
    max_bytes: usize,
    /// How many COPYs have ended, how many rows the open one was sent, and how many it has last been seen to have read.
    copy_number: u64,
    copy_rows: u64,
    copy_progress: Option<u64>,
    /// When the last rows of a COPY would be through at a fast pace, and how many bytes have kept that pace in a row.
    fast_until: Option<Instant>,
    fast_bytes: usize,
}

fn is_short(cell: &Cell) -> bool {
    !matches!(cell, Cell::Value(value) if value.len() > MAX_VALUE_BYTES)
}

impl RowsToPrefetch {
    /// All rows' cells, each row with as many as `spread` lays out.
    pub fn cells(&self) -> Vec<Cell<'_>> {
        let width = self.mapping.note_cell();
        let rows = self
            .rows
            .iter()
            .map(|row| row.cells().map(|cell| if is_short(&cell) { cell } else { Cell::Null }));
        rows.flat_map(|cells| cells.chain(std::iter::repeat(Cell::Null)).take(width)).collect()
    }
}

impl SentRows {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            batches: VecDeque::new(),
            bytes: 0,
            max_bytes,
            copy_number: 0,
            copy_rows: 0,
            copy_progress: None,
            fast_until: None,
            fast_bytes: 0,
        }
    }

    pub fn waiting(&self) -> usize {
        self.batches.iter().map(|batch| batch.sent.rows.len() - batch.next).sum()
    }

    /// For the rows of a statement. It keeps only the cells that an index can need.
    pub fn push<'a>(
        &mut self,
        mapping: &Arc<RelationMapping>,
        access: Access,
        rows: impl Iterator<Item = &'a [Cell<'a>]>,
    ) {
        let can_join = |batch: &mut Batch| {
            let RowsToPrefetch { mapping: own, access: own_access, rows } = &batch.sent;
            own.id == mapping.id
                && *own_access == access
                && batch.copy_offset.is_none()
                && rows.len() < BATCH_ROWS
        };
        let mut batch = self.batches.pop_back_if(can_join).unwrap_or_else(|| Batch {
            sent: RowsToPrefetch { mapping: mapping.clone(), access, rows: Rows::default() },
            next: 0,
            copy_offset: None,
        });
        self.bytes -= if batch.sent.rows.is_empty() { 0 } else { batch.bytes() };
        let is_indexed = |at: usize| {
            let cell =
                at.checked_sub(mapping.width()).map_or(at, |key_number| mapping.keys[key_number]);
            mapping.indexed_cells.binary_search(&cell).is_ok()
        };
        for row in rows {
            let cells = row.iter().take(mapping.note_cell()).enumerate();
            batch.sent.rows.push_cells(cells.map(|(at, cell)| {
                if is_indexed(at) && is_short(cell) { *cell } else { Cell::Null }
            }));
        }
        self.add(batch);
    }

    /// For the next rows of the open COPY.
    pub fn push_copied(&mut self, mapping: &Arc<RelationMapping>, rows: &Rows, now: Instant) {
        let has_kept_pace =
            self.fast_until.replace(now + FAST_ROW.mul_f64(rows.len() as f64)) >= Some(now);
        let fast_bytes = if has_kept_pace { self.fast_bytes } else { 0 };
        self.fast_bytes = fast_bytes + rows.copy_tuples().len();
        let copy_offset = Some(self.copy_rows);
        self.copy_rows += rows.len() as u64;
        if fast_bytes < FAST_BYTES && rows.copy_tuples().len() <= self.max_bytes {
            let sent = RowsToPrefetch {
                mapping: mapping.clone(),
                access: Access::NewEntries,
                rows: rows.clone(),
            };
            self.add(Batch { sent, next: 0, copy_offset });
        }
    }

    fn add(&mut self, batch: Batch) {
        if batch.sent.rows.is_empty() {
            return;
        }
        // The newest does not count, since the target may still be at the one before it.
        while self.bytes > self.max_bytes {
            self.drop_first();
        }
        self.bytes += batch.bytes();
        self.batches.push_back(batch);
    }

    fn drop_first(&mut self) {
        self.bytes -= self.batches.pop_front().map_or(self.bytes, |batch| batch.bytes());
    }

    /// Call it once the target has written all that it was sent.
    pub fn clear(&mut self) {
        self.batches.clear();
        self.bytes = 0;
        self.copy_number += 1;
        self.copy_rows = 0;
        self.copy_progress = None;
    }

    /// Read this before asking the target for `set_copy_progress`.
    pub fn copy_number(&self) -> u64 {
        self.copy_number
    }

    pub fn set_copy_progress(&mut self, copy_number: u64, rows: Option<u64>) {
        if copy_number == self.copy_number {
            self.copy_progress = rows;
        }
    }

    /// Up to this many of the first rows that the target has not reached.
    pub fn take(&mut self, most: usize) -> Option<RowsToPrefetch> {
        loop {
            let batch = self.batches.front_mut()?;
            let count = batch.sent.rows.len();
            let mut end = count;
            if let Some((offset, progress)) = batch.copy_offset.zip(self.copy_progress) {
                let in_batch = |row: u64| row.saturating_sub(offset).min(count as u64) as usize;
                batch.next = batch.next.max(in_batch(progress.saturating_sub(COPY_BUFFER_ROWS)));
                end = in_batch(progress + LEAD_ROWS);
            }
            if batch.next == count {
                self.drop_first();
                continue;
            }
            let mut rows = Rows::default();
            (batch.next..end)
                .take(most)
                .filter_map(|at| batch.sent.rows.get(at))
                .for_each(|row| rows.push_row(row));
            batch.next += rows.len();
            let RowsToPrefetch { mapping, access, .. } = &batch.sent;
            return (!rows.is_empty()).then(|| RowsToPrefetch {
                mapping: mapping.clone(),
                access: *access,
                rows,
            });
        }
    }
}

impl Batch {
    fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.sent.rows.copy_tuples().len()
            + self.sent.rows.len() * size_of::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::fixtures;

    fn numbered(range: std::ops::Range<u32>) -> Rows {
        let mut rows = Rows::default();
        range.for_each(|n| rows.push_cells([Cell::Value(&n.to_be_bytes()), Cell::Null]));
        rows
    }

    fn first_and_count(taken: Option<RowsToPrefetch>) -> Option<(u32, usize)> {
        let taken = taken?;
        let Cell::Value(first) = taken.cells()[0] else { panic!() };
        Some((u32::from_be_bytes(first.try_into().unwrap()), taken.rows.len()))
    }

    #[test]
    fn prefetch_skips_what_a_copy_has_written_and_stays_near_it() {
        let mapping = Arc::new(fixtures::mapping(fixtures::table()));
        let mut sent = SentRows::new(1 << 20);
        sent.push_copied(&mapping, &numbered(0..5000), Instant::now());
        sent.push_copied(&mapping, &numbered(5000..20_000), Instant::now());
        assert_eq!(first_and_count(sent.take(10)), Some((0, 10)));
        sent.set_copy_progress(sent.copy_number() + 1, Some(9000));
        assert_eq!(first_and_count(sent.take(10)), Some((10, 10)));
        sent.set_copy_progress(sent.copy_number(), Some(9000));
        assert_eq!(first_and_count(sent.take(100_000)), Some((8000, 2536)));
        assert!(sent.take(10).is_none() && sent.waiting() > 0);
        sent.clear();
        assert_eq!(sent.waiting(), 0);
    }

    #[test]
    fn the_rows_of_a_copy_are_kept_unless_the_target_has_long_been_fast() {
        let mapping = Arc::new(fixtures::mapping(fixtures::table()));
        let mut rows = Rows::default();
        (0..1000).for_each(|_| rows.push_cells([Cell::Value(&[0; 4000]), Cell::Null]));
        let mut sent = SentRows::new(8 << 20);
        let mut now = Instant::now();
        let are_kept = [0, 5, 5, 5, 5, 5, 5, 5, 5, 50, 5].map(|milliseconds| {
            now += Duration::from_millis(milliseconds);
            sent.clear();
            sent.push_copied(&mapping, &rows, now);
            u8::from(sent.waiting() > 0)
        });
        assert_eq!(are_kept, [1, 1, 1, 1, 1, 1, 1, 0, 0, 1, 1]);
    }

    #[test]
    fn it_keeps_only_indexed_cells_and_the_newest_rows_that_fit() {
        let mapping = Arc::new(fixtures::mapping(fixtures::table()));
        let mut sent = SentRows::new(100_000);
        for n in 0..50_000u32 {
            let id = n.to_be_bytes();
            let row = [Cell::Value(&id), Cell::Value(&[0; 500]), Cell::Value(&id)];
            sent.push(&mapping, Access::Update, [&row[..]].into_iter());
        }
        let waiting = sent.waiting();
        assert!((2000..5000).contains(&waiting), "{waiting}");
        let taken = sent.take(1);
        assert_eq!(taken.as_ref().unwrap().cells()[1], Cell::Null);
        assert_eq!(first_and_count(taken), Some((50_000 - waiting as u32, 1)));
    }
}
