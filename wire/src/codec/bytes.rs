//! Lists of byte strings: the choice of a codec from a sample, and the codecs that only route.

use super::list::ByteList;
use super::shared::{Pattern, Reader, Writer, sample_positions, tag};
use super::{affix, array, block, decimal, dictionary, front, hex, ints, lanes, numeric, padded};
use crate::Layout;
use crate::error::{Error, Result};

const SAMPLE_SIZE: usize = 32;
/// With fewer values a sample says little, and a codec's tables cost more than they save.
const MIN_SAMPLED: usize = 16;
/// A few arrays of this size hold enough elements for the codecs.
const LONG_ARRAY_BYTES: usize = 1024;
const DEEPEST_CHOICE: usize = 4;

pub(crate) fn write(values: &ByteList, layout: Layout, writer: &mut Writer) {
    if values.len() == 0 {
        return;
    }
    writer.depth += 1;
    if !writer.typed
        || writer.depth > DEEPEST_CHOICE
        || write_typed(values, layout, writer).is_none()
    {
        writer.out.push(tag::PLAIN);
        ints::write_lengths(values.lengths(), writer);
        block::write(values.data(), writer);
    }
    writer.depth -= 1;
}

/// Tries the codecs from the most to the least specific.
fn write_typed(values: &ByteList, layout: Layout, writer: &mut Writer) -> Option<()> {
    let first = values.get(0);
    if values.len() > 1 && values.iter().all(|value| value == first) {
        writer.out.push(tag::CONSTANT);
        write(&ByteList::from_iter([first]), layout, writer);
        return Some(());
    }
    let sample: Vec<&[u8]> =
        sample_positions(values.len(), SAMPLE_SIZE).map(|index| values.get(index)).collect();
    let patterned = |pattern: &dyn Pattern, writer: &mut Writer| {
        pattern.fits_most(&sample).then(|| write_pattern(pattern, values, writer))?
    };
    if layout == Layout::Numeric && patterned(&numeric::Scaled, writer).is_some() {
        return Some(());
    }
    let arrays = |writer: &mut Writer| {
        (writer.compressor.version >= 2).then(|| patterned(&array::Array, writer))?
    };
    if values.len() < MIN_SAMPLED {
        if values.data().len() >= LONG_ARRAY_BYTES && arrays(writer).is_some() {
            return Some(());
        }
        let long_hex = |writer: &mut Writer| patterned(&hex::Hex { upper: false }, writer);
        return padded::write(values, &sample, writer)
            .or_else(|| (first.len() >= 8).then(|| long_hex(writer))?);
    }
    dictionary::write(values, layout, writer)
        .or_else(|| patterned(&lanes::Lanes::of(layout)?, writer))
        .or_else(|| arrays(writer))
        .or_else(|| patterned(&decimal::Decimal::of(&sample), writer))
        .or_else(|| patterned(&hex::Hex { upper: false }, writer))
        .or_else(|| patterned(&hex::Hex { upper: true }, writer))
        .or_else(|| patterned(&hex::UuidText, writer))
        .or_else(|| padded::write(values, &sample, writer))
        .or_else(|| patterned(&affix::Affix::of(&sample)?, writer))
        .or_else(|| front::write(values, writer))
}

fn write_pattern(pattern: &dyn Pattern, values: &ByteList, writer: &mut Writer) -> Option<()> {
    pattern.write(values, writer).or_else(|| {
        let mut parts = [ByteList::default(), ByteList::default()];
        let mut outliers = Vec::with_capacity(values.len());
        for value in values.iter() {
            let outlier = !pattern.fits(value);
            parts[usize::from(outlier)].push(value);
            outliers.push(outlier.into());
        }
        let start = writer.out.len();
        writer.out.push(tag::SPLIT);
        ints::write(&outliers, writer);
        if pattern.write(&parts[0], writer).is_none() {
            writer.out.truncate(start);
            return None;
        }
        write(&parts[1], Layout::Bytes, writer);
        Some(())
    })
}

pub(crate) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    if count == 0 {
        return Ok(ByteList::default());
    }
    type Read = fn(usize, &mut Reader) -> Result<ByteList>;
    let (name, read): (&str, Read) = match reader.input.byte()? {
        tag::PLAIN => ("plain", read_plain),
        tag::CONSTANT => ("constant", read_constant),
        tag::SPLIT => ("split", read_split),
        tag::DICTIONARY => ("dictionary", dictionary::read),
        tag::NUMERIC => ("numeric", numeric::read),
        tag::LANES => ("lanes", lanes::read),
        tag::DECIMAL => ("decimal", decimal::read),
        tag::HEX => ("hex", hex::read),
        tag::UUID_TEXT => ("uuid-text", hex::read_uuid_text),
        tag::PADDED => ("padded", padded::read),
        tag::AFFIX => ("affix", affix::read),
        tag::FRONT => ("front", front::read),
        tag::ARRAY => ("array", array::read),
        _ => return Err(Error::Corrupt("unknown byte codec")),
    };
    reader.codec(name, |reader| read(count, reader))
}

/// An empty list with room for `bytes`, charged to the batch's limit.
pub(super) fn allocate(count: usize, bytes: u64, reader: &mut Reader) -> Result<ByteList> {
    Ok(ByteList::with_capacity(count, reader.expand(bytes)?))
}

fn read_plain(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let (lengths, total) = ints::read_lengths(count, reader)?;
    Ok(ByteList::from_lengths(block::read(total, reader)?, &lengths))
}

fn read_constant(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let only = read(1, reader)?;
    let mut values = allocate(count, count as u64 * only.data().len() as u64, reader)?;
    (0..count).for_each(|_| values.push(only.data()));
    Ok(values)
}

fn read_split(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let outliers = ints::read_below(count, 2, reader)?;
    let outlier_count = outliers.iter().map(|&flag| usize::from(flag)).sum::<usize>();
    let parts = [read(count - outlier_count, reader)?, read(outlier_count, reader)?];
    let bytes = parts.iter().map(|part| part.data().len() as u64).sum();
    let mut values = allocate(count, bytes, reader)?;
    let mut next = [0, 0];
    for part in outliers.into_iter().map(usize::from) {
        values.push(parts[part].get(next[part]));
        next[part] += 1;
    }
    Ok(values)
}
