//! Lists of integers: the values of number columns, and the lengths and indexes of other codecs.

use super::pco;
use super::shared::{Reader, Writer};
use crate::Layout;
use crate::cursor::{Put, within};
use crate::error::{Error, Result};
use crate::limits::VALUE_BYTES;

const VARINTS: u8 = 0;
const SEQUENCE: u8 = 1;
const PCO: u8 = 2;

/// Shorter lists do not repay pco's tables, or the time to build them.
const SHORTEST_PCO: usize = 96;

pub(crate) fn write(values: &[i64], writer: &mut Writer) {
    write_as(values, Layout::Int64, writer);
}

pub(crate) fn write_as(values: &[i64], layout: Layout, writer: &mut Writer) {
    let out = &mut *writer.out;
    let (first, step) = match *values {
        [] => return,
        [only] => return out.put_int(only),
        [first, second, ..] => (first, second.wrapping_sub(first)),
    };
    if values.array_windows().all(|[a, b]| b.wrapping_sub(*a) == step) {
        out.push(SEQUENCE);
        out.put_int(first);
        return out.put_int(step);
    }
    if values.len() >= SHORTEST_PCO {
        let start = out.len();
        out.push(PCO);
        if pco::write(values, layout, out).is_ok() {
            return;
        }
        out.truncate(start);
    }
    out.push(VARINTS);
    let mut previous = 0;
    for &value in values {
        out.put_int(value.wrapping_sub(previous));
        previous = value;
    }
}

pub(crate) fn read(count: usize, reader: &mut Reader) -> Result<Vec<i64>> {
    match count {
        0 => return Ok(Vec::new()),
        1 => return reader.codec("varint", |reader| Ok(vec![reader.input.int()?])),
        _ => reader.expand(count as u64 * 8)?,
    };
    match reader.input.byte()? {
        VARINTS => reader.codec("varints", |reader| {
            let mut value = 0i64;
            let next = |_| {
                value = value.wrapping_add(reader.input.int()?);
                Ok(value)
            };
            (0..count).map(next).collect()
        }),
        SEQUENCE => {
            let (first, step) = (reader.input.int()?, reader.input.int()?);
            let values =
                (0..count as i64).map(|index| first.wrapping_add(step.wrapping_mul(index)));
            reader.codec(if step == 0 { "constant" } else { "sequence" }, |_| Ok(values.collect()))
        }
        PCO => reader.codec("pco", |reader| pco::read(count, &mut reader.input)),
        _ => Err(Error::Corrupt("unknown integer codec")),
    }
}

/// Reads small choices, such as states or flags, each in `0..bound`.
pub(crate) fn read_below(count: usize, bound: u8, reader: &mut Reader) -> Result<Vec<u8>> {
    let values = read(count, reader)?;
    if values.iter().any(|&value| value as u64 >= bound.into()) {
        return Err(Error::Corrupt("a state or flag is out of range"));
    }
    Ok(values.into_iter().map(|value| value as u8).collect())
}

pub(super) fn write_lengths(lengths: impl Iterator<Item = usize>, writer: &mut Writer) {
    write(&lengths.map(|length| length as i64).collect::<Vec<_>>(), writer);
}

/// Reads lengths of values, and gives their sum too.
pub(super) fn read_lengths(count: usize, reader: &mut Reader) -> Result<(Vec<i64>, u64)> {
    let lengths = read(count, reader)?;
    let longest = lengths.iter().map(|&length| length as u64).max().unwrap_or(0);
    within("bytes in a value", longest, VALUE_BYTES)?;
    let total = lengths.iter().sum::<i64>() as u64;
    Ok((lengths, total))
}
