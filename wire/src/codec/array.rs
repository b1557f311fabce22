//! Arrays in their binary form: their headers, their lengths, and all their elements as a column.

use super::bytes;
use super::ints;
use super::list::ByteList;
use super::shared::{Pattern, Reader, Writer, tag};
use crate::column::{ColumnData, NULL, VALUE};
use crate::error::{Error, Result};
use crate::limits::BATCH_ROWS;
use crate::{Cell, Layout};

/// PostgreSQL's own limit.
const MAX_DIMENSIONS: usize = 6;
/// The number of dimensions, the flag for NULLs and the element type.
const FIXED_HEADER_BYTES: usize = 12;
const NULL_LENGTH: [u8; 4] = [0xff; 4];

pub(super) struct Array;

/// The header, and the bytes of the elements.
fn split(value: &[u8]) -> Option<(&[u8], &[u8])> {
    let &[0, 0, 0, dimensions, 0, 0, 0, 0 | 1] = value.first_chunk()? else { return None };
    let dimensions = Some(usize::from(dimensions)).filter(|&count| count <= MAX_DIMENSIONS)?;
    value.split_at_checked(FIXED_HEADER_BYTES + 8 * dimensions)
}

/// Gives the number of elements, or `None` unless the bytes are whole elements.
fn for_each_element<'a>(mut rest: &'a [u8], mut take: impl FnMut(Cell<'a>)) -> Option<usize> {
    let mut count = 0;
    while !rest.is_empty() {
        let (&length, after) = rest.split_first_chunk()?;
        rest = after;
        take(match length {
            NULL_LENGTH => Cell::Null,
            length => Cell::Value(rest.split_off(..u32::from_be_bytes(length) as usize)?),
        });
        count += 1;
    }
    Some(count)
}

/// By the OID of the element type. Built-in types have the same OID on every server.
fn element_layout(header: &[u8]) -> Layout {
    match header.get(8..).and_then(<[u8]>::first_chunk).map(|oid| u32::from_be_bytes(*oid)) {
        Some(16 | 18) => Layout::Int8,
        Some(21) => Layout::Int16,
        Some(23 | 26 | 1082) => Layout::Int32,
        Some(20 | 790 | 1083 | 1114 | 1184) => Layout::Int64,
        Some(700) => Layout::Float32,
        Some(701) => Layout::Float64,
        Some(1700) => Layout::Numeric,
        Some(2950) => Layout::Uuid,
        Some(1186) => Layout::Interval,
        _ => Layout::Bytes,
    }
}

impl Pattern for Array {
    fn fits(&self, value: &[u8]) -> bool {
        split(value).and_then(|(_, elements)| for_each_element(elements, drop)).is_some()
    }

    fn write(&self, values: &ByteList, writer: &mut Writer) -> Option<()> {
        let arrays: Vec<(&[u8], &[u8])> = values.iter().map(split).collect::<Option<_>>()?;
        let mut layout = element_layout(arrays.first()?.0);
        let mut counts = Vec::with_capacity(arrays.len());
        for (_, elements) in &arrays {
            counts.push(for_each_element(elements, |cell| {
                if let (Cell::Value(value), Some(width)) = (cell, layout.int_width())
                    && value.len() != width
                {
                    layout = Layout::Bytes;
                }
            })?);
        }
        // A list of headers would otherwise pass for one of empty arrays.
        counts.iter().any(|&count| count > 0).then_some(())?;
        writer.out.extend([tag::ARRAY, layout as u8]);
        bytes::write(&arrays.iter().map(|(header, _)| *header).collect(), Layout::Bytes, writer);
        ints::write_lengths(counts.into_iter(), writer);
        let mut piece = ColumnData::new(layout);
        for (_, elements) in &arrays {
            for_each_element(elements, |cell| {
                piece.push_cell(cell);
                if piece.states.len() == BATCH_ROWS {
                    piece.write(&[], writer);
                    piece.truncate(0);
                }
            });
        }
        if !piece.states.is_empty() {
            piece.write(&[], writer);
        }
        Some(())
    }
}

pub(super) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let layout = Layout::read(&mut reader.input)?;
    let headers = bytes::read(count, reader)?;
    let (counts, total) = ints::read_lengths(count, reader)?;
    let total = reader.expand(total * 4)? / 4;
    let mut pieces = Vec::new();
    for first in (0..total).step_by(BATCH_ROWS) {
        let piece = ColumnData::read(layout, BATCH_ROWS.min(total - first), &[], reader)?;
        if piece.has_unchanged() {
            return Err(Error::Corrupt("an element of an array is unchanged"));
        }
        pieces.push(piece);
    }
    let value_bytes = pieces.iter().map(ColumnData::value_bytes).sum::<usize>();
    let bytes = reader.expand((headers.data().len() + value_bytes) as u64)? + total * 4;
    let mut values = ByteList::with_capacity(count, bytes);
    let (mut element, mut value) = (0, 0);
    for (header, count) in headers.iter().zip(counts) {
        values.push_with(|out| {
            out.extend_from_slice(header);
            for _ in 0..count {
                let (piece, place) = (&pieces[element / BATCH_ROWS], element % BATCH_ROWS);
                value = if place == 0 { 0 } else { value };
                put_element(piece, piece.states[place], value, out);
                value += usize::from(piece.states[place] == VALUE);
                element += 1;
            }
        });
    }
    Ok(values)
}

#[inline]
fn put_element(piece: &ColumnData, state: u8, index: usize, out: &mut Vec<u8>) {
    let mut put = |value: &[u8]| {
        out.extend_from_slice(&(value.len() as u32).to_be_bytes());
        out.extend_from_slice(value);
    };
    match (state, piece.int_width) {
        (NULL, _) => out.extend_from_slice(&NULL_LENGTH),
        (_, 0) => put(piece.bytes.get(index)),
        (_, width) => put(&piece.ints[index].to_be_bytes()[8 - width..]),
    }
}
