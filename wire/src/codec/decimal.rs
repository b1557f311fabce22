//! Text that is a whole number, perhaps padded with zeros to a fixed width.

use super::bytes;
use super::ints;
use super::list::ByteList;
use super::shared::{Pattern, Reader, Writer, tag};
use crate::error::{Error, Result};

const MAX_DIGITS: usize = 18;

pub(super) struct Decimal {
    width: usize,
}

impl Decimal {
    pub fn of(sample: &[&[u8]]) -> Self {
        let padded = sample.iter().filter(|value| value.starts_with(b"0"));
        let width = padded.map(|value| value.len()).filter(|&width| width <= MAX_DIGITS).max();
        Self { width: width.unwrap_or(1) }
    }

    fn parse(&self, value: &[u8]) -> Option<i64> {
        let prints_the_same = value.len() == self.width
            || (value.len() > self.width && value.len() <= MAX_DIGITS && value[0] != b'0');
        prints_the_same.then_some(())?;
        value.iter().try_fold(0, |number, digit| {
            digit.is_ascii_digit().then(|| number * 10 + i64::from(digit - b'0'))
        })
    }
}

impl Pattern for Decimal {
    fn fits(&self, value: &[u8]) -> bool {
        self.parse(value).is_some()
    }

    fn write(&self, values: &ByteList, writer: &mut Writer) -> Option<()> {
        let numbers: Vec<i64> =
            values.iter().map(|value| self.parse(value)).collect::<Option<_>>()?;
        writer.out.extend([tag::DECIMAL, self.width as u8]);
        ints::write(&numbers, writer);
        Some(())
    }
}

pub(super) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    const OUT_OF_RANGE: Error = Error::Corrupt("a decimal is out of range");
    let width = usize::from(reader.input.byte()?);
    if !(1..=MAX_DIGITS).contains(&width) {
        return Err(OUT_OF_RANGE);
    }
    let numbers = ints::read(count, reader)?;
    let mut values = bytes::allocate(count, (count * MAX_DIGITS) as u64, reader)?;
    for number in numbers {
        let mut rest = number as u64;
        if rest >= 10u64.pow(MAX_DIGITS as u32) {
            return Err(OUT_OF_RANGE);
        }
        let mut digits = [b'0'; MAX_DIGITS];
        let mut start = MAX_DIGITS;
        while rest > 0 {
            start -= 1;
            digits[start] = b'0' + (rest % 10) as u8;
            rest /= 10;
        }
        values.push(&digits[start.min(MAX_DIGITS - width)..]);
    }
    Ok(values)
}
