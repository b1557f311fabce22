//! Decoded rows, laid out as the tuples of PostgreSQL's binary COPY.

use std::ops::Range;

use crate::column::{ColumnData, NULL, VALUE};

const NULL_LENGTH: i32 = -1;
const UNCHANGED_LENGTH: i32 = -2;
/// Rows are filled a tile at a time, so that a tile stays in the cache across its columns.
const TILE_ROWS: usize = 256;

/// One cell of a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Cell<'a> {
    /// A value in its type's binary form, or in its text form if the relation says so.
    Value(&'a [u8]),
    /// SQL's NULL.
    Null,
    /// As a new cell: a TOASTed value that an update left alone, so the source did not log it. An
    /// insert has one only if it stands for an update that moved the row into a row filter.
    /// As an old key cell: equal to the new one.
    Unchanged,
}

/// One row. [`Operation`](crate::Operation) says which cells it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Row<'a>(pub(crate) &'a [u8]);

impl<'a> Row<'a> {
    #[doc(hidden)]
    pub fn copy_tuple(self) -> &'a [u8] {
        self.0
    }
    /// The cells, in order.
    pub fn cells(self) -> impl Iterator<Item = Cell<'a>> + Clone {
        let mut rest = self.0.get(2..).unwrap_or_default();
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            rest = after;
            Some(match i32::from_be_bytes(*length) {
                NULL_LENGTH => Cell::Null,
                UNCHANGED_LENGTH => Cell::Unchanged,
                length => Cell::Value(rest.split_off(..length as usize)?),
            })
        })
    }
}

/// The decoded rows of a batch.
#[derive(Debug, Clone, Default)]
pub struct Rows {
    data: Vec<u8>,
    ends: Vec<usize>,
    owners: Vec<(u32, Range<usize>)>,
    may_have_unchanged: bool,
}

impl Rows {
    /// The number of rows.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there is no row.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The row at `index`.
    pub fn get(&self, index: usize) -> Option<Row<'_>> {
        let end = *self.ends.get(index)?;
        Some(Row(&self.data[self.start(index)..end]))
    }

    /// The rows, in the order in which the source changed them.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Row<'_>> + Clone {
        (0..self.len()).map(|index| Row(&self.data[self.start(index)..self.ends[index]]))
    }

    /// Whether any cell is [`Cell::Unchanged`].
    pub fn has_unchanged(&self) -> bool {
        self.may_have_unchanged && self.iter().flat_map(Row::cells).any(|c| c == Cell::Unchanged)
    }

    /// All rows as tuples of `COPY (FORMAT binary)`, without its header and trailer. That is valid
    /// COPY input for the inserts of a relation in binary form, unless a cell is unchanged.
    pub fn copy_tuples(&self) -> &[u8] {
        &self.data
    }

    /// The (sub)transactions that made the rows. Outside a streamed block, that is 0.
    pub fn owners(&self) -> impl Iterator<Item = u32> {
        self.owners.iter().map(|(xid, _)| *xid)
    }

    /// Drops the rows of each (sub)transaction for which `keep` is false. Pass it
    /// [`Commit::keeps`](crate::Commit::keeps).
    pub fn retain_owners(&mut self, keep: impl Fn(u32) -> bool) {
        if self.owners().all(&keep) {
            return;
        }
        let mut kept = Self::default();
        for (xid, range) in self.owners.iter().filter(|(xid, _)| keep(*xid)) {
            let first = kept.len();
            range.clone().filter_map(|index| self.get(index)).for_each(|row| kept.push_row(row));
            kept.owners.push((*xid, first..kept.len()));
        }
        *self = kept;
    }

    #[doc(hidden)]
    pub fn push_row(&mut self, row: Row) {
        self.may_have_unchanged = true;
        self.push_copy_tuple(row.0);
    }

    #[doc(hidden)]
    pub fn push_copy_tuple(&mut self, tuple: &[u8]) {
        self.data.extend_from_slice(tuple);
        self.ends.push(self.data.len());
    }

    #[doc(hidden)]
    pub fn push_cells<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) {
        self.may_have_unchanged = true;
        let start = self.data.len();
        self.data.extend([0, 0]);
        let mut count = 0u16;
        for cell in cells {
            append_cell(cell, &mut self.data);
            count += 1;
        }
        self.data[start..start + 2].copy_from_slice(&count.to_be_bytes());
        self.ends.push(self.data.len());
    }

    pub(crate) fn owner_of_each(&self) -> impl Iterator<Item = u32> {
        self.owners.iter().flat_map(|(xid, rows)| std::iter::repeat_n(*xid, rows.len()))
    }

    /// For each number in `order`, the next row of that part.
    pub(crate) fn interleave(parts: &[Self; 3], order: &[u8]) -> Self {
        let mut out = Self {
            data: Vec::with_capacity(parts.iter().map(|part| part.data.len()).sum()),
            ends: Vec::with_capacity(order.len()),
            owners: Vec::new(),
            may_have_unchanged: parts.iter().any(|part| part.may_have_unchanged),
        };
        let mut parts = parts.each_ref().map(|part| part.iter().zip(part.owner_of_each()));
        for (row, owner) in order.iter().filter_map(|&part| parts[usize::from(part)].next()) {
            let index = out.len();
            out.push_copy_tuple(row.0);
            match out.owners.last_mut() {
                Some((xid, rows)) if *xid == owner => rows.end += 1,
                _ => out.owners.push((owner, index..index + 1)),
            }
        }
        out
    }

    fn start(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |previous| self.ends[previous])
    }

    pub(crate) fn transpose(
        columns: &[ColumnData],
        rows: usize,
        owners: Vec<(u32, Range<usize>)>,
    ) -> Self {
        let ends = row_ends(columns, rows);
        let size = ends.last().copied().unwrap_or(0);
        let may_have_unchanged = columns.iter().any(ColumnData::has_unchanged);
        let mut out = Self { data: Vec::with_capacity(size), ends, owners, may_have_unchanged };
        let field_count = (columns.len() as u16).to_be_bytes();
        let mut next_values = vec![0; columns.len()];
        let mut positions = Vec::with_capacity(rows.min(TILE_ROWS));
        for first in (0..rows).step_by(TILE_ROWS) {
            let tile = first..rows.min(first + TILE_ROWS);
            out.data.resize(out.ends[tile.end - 1], 0);
            positions.clear();
            positions.extend(tile.clone().map(|row| out.start(row)));
            for position in &mut positions {
                put(&mut out.data, position, &field_count);
            }
            for (column, next) in columns.iter().zip(&mut next_values) {
                let cells = (&column.states[tile.clone()], positions.as_mut_slice());
                match column.int_width {
                    0 => fill_bytes(column, next, cells, &mut out.data),
                    1 => fill_ints::<1>(column, next, cells, &mut out.data),
                    2 => fill_ints::<2>(column, next, cells, &mut out.data),
                    4 => fill_ints::<4>(column, next, cells, &mut out.data),
                    _ => fill_ints::<8>(column, next, cells, &mut out.data),
                }
            }
        }
        out
    }
}

/// One row from outside a streamed block, built cell by cell.
pub(crate) struct LoneRow {
    data: Vec<u8>,
    has_unchanged: bool,
}

impl LoneRow {
    pub fn new(cells: usize, encoded_bytes: usize) -> Self {
        let mut data = Vec::with_capacity(2 + cells * 12 + encoded_bytes);
        data.extend_from_slice(&(cells as u16).to_be_bytes());
        Self { data, has_unchanged: false }
    }

    #[inline]
    pub fn push(&mut self, cell: Cell) {
        self.has_unchanged |= matches!(cell, Cell::Unchanged);
        append_cell(cell, &mut self.data);
    }

    pub fn finish(self) -> Rows {
        let Self { data, has_unchanged: may_have_unchanged } = self;
        Rows { ends: vec![data.len()], data, owners: vec![(0, 0..1)], may_have_unchanged }
    }
}

#[inline]
fn append_cell(cell: Cell, data: &mut Vec<u8>) {
    let (length, value): (i32, &[u8]) = match cell {
        Cell::Value(value) => (value.len() as i32, value),
        Cell::Null => (NULL_LENGTH, &[]),
        Cell::Unchanged => (UNCHANGED_LENGTH, &[]),
    };
    data.extend_from_slice(&length.to_be_bytes());
    data.extend_from_slice(value);
}

fn row_ends(columns: &[ColumnData], rows: usize) -> Vec<usize> {
    let mut sizes = vec![0; rows];
    let mut in_every_row = 2 + 4 * columns.len();
    for column in columns {
        if column.ints.len() == rows {
            in_every_row += column.int_width;
            continue;
        }
        let with_value = sizes.iter_mut().zip(&column.states).filter(|(_, state)| **state == VALUE);
        if column.int_width > 0 {
            with_value.for_each(|(size, _)| *size += column.int_width);
        } else {
            with_value.zip(column.bytes.lengths()).for_each(|((size, _), length)| *size += length);
        }
    }
    let mut end = 0;
    for size in &mut sizes {
        end += *size + in_every_row;
        *size = end;
    }
    sizes
}

#[inline(always)]
fn put(data: &mut [u8], position: &mut usize, bytes: &[u8]) {
    data[*position..*position + bytes.len()].copy_from_slice(bytes);
    *position += bytes.len();
}

#[inline(always)]
fn fill(
    (states, positions): (&[u8], &mut [usize]),
    data: &mut [u8],
    mut put_value: impl FnMut(&mut [u8], &mut usize),
) {
    for (&state, position) in states.iter().zip(positions) {
        match state {
            VALUE => put_value(data, position),
            NULL => put(data, position, &NULL_LENGTH.to_be_bytes()),
            _ => put(data, position, &UNCHANGED_LENGTH.to_be_bytes()),
        }
    }
}

fn fill_ints<const WIDTH: usize>(
    column: &ColumnData,
    next: &mut usize,
    cells: (&[u8], &mut [usize]),
    data: &mut [u8],
) {
    fill(cells, data, |data, position| {
        let cell = &mut data[*position..*position + 4 + WIDTH];
        cell[..4].copy_from_slice(&(WIDTH as i32).to_be_bytes());
        cell[4..].copy_from_slice(&column.ints[*next].to_be_bytes()[8 - WIDTH..]);
        *position += 4 + WIDTH;
        *next += 1;
    });
}

fn fill_bytes(
    column: &ColumnData,
    next: &mut usize,
    cells: (&[u8], &mut [usize]),
    data: &mut [u8],
) {
    fill(cells, data, |data, position| {
        let value = column.bytes.get(*next);
        put(data, position, &(value.len() as i32).to_be_bytes());
        put(data, position, value);
        *next += 1;
    });
}
