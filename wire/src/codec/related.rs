//! A column in terms of an earlier one: integers as differences, bytes as the values that differ.

use super::list::ByteList;
use super::shared::{Reader, Writer, sample_positions};
use super::{bytes, ints};
use crate::Layout;
use crate::column::ColumnData;
use crate::error::Result;

const MIN_VALUES: usize = 32;
const SAMPLE_SIZE: usize = 64;
/// Bounds the search in wide tables.
const MAX_CANDIDATES: usize = 12;
/// The estimate is rough, so a difference must save this many bits per value.
const LEAST_SAVING_BITS: usize = 2;

/// The index of the earlier column to write this one against, if a sample shows that it pays.
pub(crate) fn choose(column: &ColumnData, earlier: &[ColumnData]) -> Option<usize> {
    let count = column.value_count();
    if count < MIN_VALUES {
        return None;
    }
    let positions = sample_positions(count - 1, SAMPLE_SIZE);
    let sampled = positions.clone().count();
    let mut candidates = (earlier.iter().enumerate().rev())
        .filter(|(_, base)| base.int_width == column.int_width && base.value_count() == count)
        .take(MAX_CANDIDATES);
    if column.int_width == 0 {
        let repeats = |base: &ColumnData| {
            let equal = positions.clone().filter(|&at| base.bytes.get(at) == column.bytes.get(at));
            equal.count() * 4 >= sampled * 3
        };
        let first = column.bytes.get(0);
        let varied = positions.clone().filter(|&at| column.bytes.get(at) != first).count() * 2;
        return candidates.find(|(_, base)| varied > sampled && repeats(base)).map(|(at, _)| at);
    }
    let alone = estimate_bits(positions.clone(), |at| column.ints[at]);
    let alone = alone.min(few_distinct_bits(positions.clone().map(|at| column.ints[at])));
    let against = |base: &ColumnData| {
        estimate_bits(positions.clone(), |at| column.ints[at].wrapping_sub(base.ints[at]))
    };
    let (bits, index) = candidates.map(|(index, base)| (against(base), index)).min()?;
    // pco finds structure in floats that a difference of their bits destroys.
    let is_float = matches!(column.layout, Layout::Float32 | Layout::Float64);
    let pays = if is_float { bits * 4 < alone } else { bits + LEAST_SAVING_BITS * sampled < alone };
    pays.then_some(index)
}

/// The bits that the sampled values take, as steps from their neighbours.
fn estimate_bits(positions: impl Iterator<Item = usize>, value: impl Fn(usize) -> i64) -> usize {
    let step = |at: usize| value(at + 1).wrapping_sub(value(at)).unsigned_abs();
    positions.map(|at| (u64::BITS - step(at).leading_zeros()) as usize).sum()
}

/// The bits that the sample takes if it holds few distinct values, however far apart they lie.
fn few_distinct_bits(sample: impl Iterator<Item = i64>) -> usize {
    let mut sample: Vec<i64> = sample.collect();
    let sampled = sample.len();
    sample.sort_unstable();
    sample.dedup();
    if sample.len() * 2 > sampled { usize::MAX } else { sampled * sample.len().ilog2() as usize }
}

pub(crate) fn write(column: &ColumnData, base: &ColumnData, writer: &mut Writer) {
    if column.int_width > 0 {
        let differences = column.ints.iter().zip(&base.ints).map(|(a, b)| a.wrapping_sub(*b));
        return ints::write(&differences.collect::<Vec<_>>(), writer);
    }
    let mut differing = ByteList::default();
    let differs = column.bytes.iter().zip(base.bytes.iter()).map(|(value, base)| {
        let differs = value != base;
        if differs {
            differing.push(value);
        }
        i64::from(differs)
    });
    ints::write(&differs.collect::<Vec<_>>(), writer);
    bytes::write(&differing, column.layout, writer);
}

pub(crate) fn read(column: &mut ColumnData, base: &ColumnData, reader: &mut Reader) -> Result<()> {
    let count = base.value_count();
    if column.int_width > 0 {
        column.ints = reader.codec("difference", |reader| ints::read(count, reader))?;
        column.ints.iter_mut().zip(&base.ints).for_each(|(a, b)| *a = a.wrapping_add(*b));
        return Ok(());
    }
    reader.codec("repeat", |reader| {
        let differs = ints::read_below(count, 2, reader)?;
        let differing = bytes::read(differs.iter().map(|&flag| usize::from(flag)).sum(), reader)?;
        let most = base.bytes.data().len() as u64 + differing.data().len() as u64;
        column.bytes = bytes::allocate(count, most, reader)?;
        let mut differing = differing.iter();
        for (base, differs) in base.bytes.iter().zip(differs) {
            column.bytes.push(if differs == 1 { differing.next().unwrap_or(base) } else { base });
        }
        Ok(())
    })
}
