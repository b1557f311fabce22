//! Values made of big-endian integers, such as intervals and UUIDs, as one list per field.

use super::ints;
use super::list::ByteList;
use super::shared::{Pattern, Reader, Writer, tag};
use crate::Layout;
use crate::cursor::Put;
use crate::error::{Error, Result};

const MAX_LANES: usize = 8;

pub(super) struct Lanes(&'static [u8]);

impl Lanes {
    pub fn of(layout: Layout) -> Option<Self> {
        match layout {
            // The first six bytes are the time in a version 7 UUID, and the next two hold the version.
            Layout::Uuid => Some(Self(&[6, 2, 8])),
            Layout::Interval => Some(Self(&[8, 4, 4])),
            _ => None,
        }
    }
}

fn total_width(widths: &[u8]) -> usize {
    widths.iter().map(|&width| usize::from(width)).sum()
}

impl Pattern for Lanes {
    fn fits(&self, value: &[u8]) -> bool {
        value.len() == total_width(self.0)
    }

    fn write(&self, values: &ByteList, writer: &mut Writer) -> Option<()> {
        let size = total_width(self.0);
        values.lengths().all(|length| length == size).then_some(())?;
        writer.out.push(tag::LANES);
        writer.out.put_bytes(self.0);
        let mut offset = 0;
        for width in self.0.iter().map(|&width| usize::from(width)) {
            let field = |value: &[u8]| {
                let mut bytes = [0; 8];
                bytes[..width].copy_from_slice(&value[offset..offset + width]);
                i64::from_be_bytes(bytes) >> (64 - 8 * width)
            };
            ints::write(&values.iter().map(field).collect::<Vec<_>>(), writer);
            offset += width;
        }
        Some(())
    }
}

pub(super) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let widths = reader.input.bytes()?;
    if widths.len() > MAX_LANES || widths.iter().any(|width| !(1..=8).contains(width)) {
        return Err(Error::Corrupt("a lane's width is out of range"));
    }
    let size = total_width(widths);
    let mut data = vec![0; reader.expand((count * size) as u64)?];
    let mut offset = 0;
    for width in widths.iter().map(|&width| usize::from(width)) {
        for (value, field) in data.chunks_exact_mut(size).zip(ints::read(count, reader)?) {
            value[offset..offset + width].copy_from_slice(&field.to_be_bytes()[8 - width..]);
        }
        offset += width;
    }
    Ok(ByteList::from_lengths(data, &vec![size as i64; count]))
}
