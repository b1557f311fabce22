//! Each distinct value once, and a code per row: 0 for the next new value, else 1 + its index.

use rustc_hash::{FxHashMap, FxHashSet};

use super::bytes;
use super::ints;
use super::list::ByteList;
use super::shared::{Reader, Writer, sample_positions, tag};
use crate::Layout;
use crate::cursor::Put;
use crate::error::{Error, Result};

/// Neighbours are sampled together, so that sorted duplicates show as well as scattered ones.
const SAMPLE_SPOTS: usize = 128;
const SPOT_LENGTH: usize = 4;

fn sample_repeats_enough(values: &ByteList) -> bool {
    let mut seen = FxHashSet::default();
    let mut taken = 0;
    for spot in sample_positions(values.len() / SPOT_LENGTH, SAMPLE_SPOTS) {
        seen.extend((0..SPOT_LENGTH).map(|offset| values.get(spot * SPOT_LENGTH + offset)));
        taken += SPOT_LENGTH;
    }
    // By the birthday bound, this many repeats mean that about half the values are distinct.
    let repeats = taken - seen.len();
    repeats * 2 >= taken || repeats * values.len() > taken * taken
}

pub(super) fn write(values: &ByteList, layout: Layout, writer: &mut Writer) -> Option<()> {
    if !sample_repeats_enough(values) {
        return None;
    }
    let mut indexes: FxHashMap<&[u8], i64> = FxHashMap::default();
    let mut entries = ByteList::default();
    let mut codes = Vec::with_capacity(values.len());
    for value in values.iter() {
        if let Some(&code) = indexes.get(value) {
            codes.push(code);
        } else if entries.len() * 3 > values.len() * 2 {
            return None;
        } else {
            entries.push(value);
            indexes.insert(value, entries.len() as i64);
            codes.push(0);
        }
    }
    writer.out.push(tag::DICTIONARY);
    writer.out.put_count(entries.len());
    bytes::write(&entries, layout, writer);
    ints::write(&codes, writer);
    Some(())
}

pub(super) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let entries = bytes::read(reader.input.count("dictionary entries", count)?, reader)?;
    let entries: Vec<&[u8]> = entries.iter().collect();
    let mut indexes = ints::read(count, reader)?;
    let (mut introduced, mut total) = (0, 0);
    for index in &mut indexes {
        introduced += i64::from(*index == 0);
        *index = if *index == 0 { introduced } else { *index }.wrapping_sub(1);
        let entry =
            entries.get(*index as usize).ok_or(Error::Corrupt("unknown dictionary code"))?;
        total += entry.len() as u64;
    }
    let mut values = bytes::allocate(count, total, reader)?;
    indexes.into_iter().for_each(|index| values.push(entries[index as usize]));
    Ok(values)
}
