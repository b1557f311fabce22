//! `numeric` values as a display scale and a scaled integer.

use super::bytes;
use super::ints;
use super::list::ByteList;
use super::shared::{Pattern, Reader, Writer, tag};
use crate::error::{Error, Result};

const BASE: u64 = 10_000;
const NEGATIVE: u16 = 0x4000;
const LARGEST_SCALE: u8 = 18;
/// A header and the five base-10,000 digits of a u64.
const MAX_VALUE_BYTES: usize = 18;

pub(super) struct Scaled;

/// The base-10,000 digits after the point, and the factor that fills the last of them.
fn fraction(scale: u8) -> (i32, u64) {
    (i32::from(scale.div_ceil(4)), [1, 1000, 100, 10][usize::from(scale % 4)])
}

/// `None` unless `unscale` gives back exactly these bytes.
fn scale(value: &[u8]) -> Option<(u8, i64)> {
    let ([count, weight, sign, scale, digits @ ..], []) = value.as_chunks::<2>() else {
        return None;
    };
    let (weight, sign) = (i32::from(i16::from_be_bytes(*weight)), u16::from_be_bytes(*sign));
    let scale = u8::try_from(u16::from_be_bytes(*scale)).ok().filter(|&s| s <= LARGEST_SCALE)?;
    if usize::from(u16::from_be_bytes(*count)) != digits.len() || sign & !NEGATIVE != 0 {
        return None;
    }
    let (Some(first), Some(last)) = (digits.first(), digits.last()) else {
        return (weight == 0 && sign == 0).then_some((scale, 0));
    };
    if *first == [0, 0] || *last == [0, 0] {
        return None;
    }
    let mut magnitude = 0u64;
    for digit in digits {
        let digit = Some(u16::from_be_bytes(*digit).into()).filter(|&digit| digit < BASE)?;
        magnitude = magnitude.checked_mul(BASE)?.checked_add(digit)?;
    }
    let (places, filler) = fraction(scale);
    let zeros = u32::try_from(weight + places + 1 - digits.len() as i32).ok()?;
    let magnitude = magnitude.checked_mul(BASE.checked_pow(zeros)?)?;
    let scaled = i64::try_from(magnitude / filler).ok().filter(|_| magnitude % filler == 0)?;
    Some((scale, if sign == NEGATIVE { -scaled } else { scaled }))
}

fn unscale(scale: u8, scaled: i64, values: &mut ByteList) -> Option<()> {
    let (places, filler) = fraction(scale);
    let mut magnitude = scaled.unsigned_abs().checked_mul(filler)?;
    let mut words = [[0; 2]; MAX_VALUE_BYTES / 2];
    let (mut start, mut end) = (words.len(), words.len());
    while magnitude > 0 {
        let digit = (magnitude % BASE) as u16;
        magnitude /= BASE;
        // Zeros at the end are left out.
        end -= usize::from(digit == 0 && start == end);
        start -= 1;
        words[start] = digit.to_be_bytes();
    }
    let weight = if scaled == 0 { 0 } else { (words.len() - start) as i32 - 1 - places };
    let sign = if scaled < 0 { NEGATIVE } else { 0 };
    let header = [(end - start) as u16, weight as u16, sign, scale.into()];
    words[start - 4..start].copy_from_slice(&header.map(u16::to_be_bytes));
    values.push(words[start - 4..end].as_flattened());
    Some(())
}

impl Pattern for Scaled {
    fn fits(&self, value: &[u8]) -> bool {
        scale(value).is_some()
    }

    fn write(&self, values: &ByteList, writer: &mut Writer) -> Option<()> {
        let mut scales = Vec::with_capacity(values.len());
        let mut numbers = Vec::with_capacity(values.len());
        for value in values.iter() {
            let (scale, number) = scale(value)?;
            scales.push(scale.into());
            numbers.push(number);
        }
        writer.out.push(tag::NUMERIC);
        ints::write(&scales, writer);
        ints::write(&numbers, writer);
        Some(())
    }
}

pub(super) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let scales = ints::read_below(count, LARGEST_SCALE + 1, reader)?;
    let numbers = ints::read(count, reader)?;
    let mut values = bytes::allocate(count, (count * MAX_VALUE_BYTES) as u64, reader)?;
    for (scale, number) in scales.into_iter().zip(numbers) {
        unscale(scale, number, &mut values).ok_or(Error::Corrupt("a numeric overflows"))?;
    }
    Ok(values)
}
