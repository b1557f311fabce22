//! Hexadecimal text, and UUIDs kept as text, packed two digits to a byte.

use faster_hex::{
    CheckCase, hex_check_with_case, hex_decode_with_case, hex_encode, hex_encode_upper,
};

use super::bytes;
use super::list::ByteList;
use super::shared::{Pattern, Reader, Writer, tag};
use super::{block, ints};
use crate::Layout;
use crate::error::{Error, Result};

fn case(upper: bool) -> CheckCase {
    if upper { CheckCase::Upper } else { CheckCase::Lower }
}

/// An odd last digit is followed by a zero.
fn pack(digits: &[u8], upper: bool) -> Option<Vec<u8>> {
    let mut packed = vec![0; digits.len().div_ceil(2)];
    let (pairs, odd) = digits.split_at(digits.len() & !1);
    let (whole, last) = packed.split_at_mut(pairs.len() / 2);
    hex_decode_with_case(pairs, whole, case(upper)).ok()?;
    if let [digit] = odd {
        hex_decode_with_case(&[*digit, b'0'], last, case(upper)).ok()?;
    }
    Some(packed)
}

fn unpack(packed: &[u8], upper: bool, reader: &mut Reader) -> Result<Vec<u8>> {
    let mut digits = vec![0; reader.expand(packed.len() as u64 * 2)?];
    let encode = if upper { hex_encode_upper } else { hex_encode };
    encode(packed, &mut digits).map_err(|_| Error::Corrupt("hexadecimal text overflows"))?;
    Ok(digits)
}

pub(super) struct Hex {
    pub upper: bool,
}

impl Pattern for Hex {
    fn fits(&self, value: &[u8]) -> bool {
        hex_check_with_case(value, case(self.upper))
    }

    fn write(&self, values: &ByteList, writer: &mut Writer) -> Option<()> {
        let packed = pack(values.data(), self.upper)?;
        writer.out.extend([tag::HEX, self.upper.into()]);
        ints::write_lengths(values.lengths(), writer);
        block::write(&packed, writer);
        Some(())
    }
}

pub(super) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let upper = reader.input.flag()?;
    let (lengths, total) = ints::read_lengths(count, reader)?;
    let mut digits = unpack(&block::read(total.div_ceil(2), reader)?, upper, reader)?;
    digits.truncate(total as usize);
    Ok(ByteList::from_lengths(digits, &lengths))
}

pub(super) struct UuidText;

const UUID_BYTES: usize = 16;
const UUID_GROUPS: [usize; 5] = [8, 4, 4, 4, 12];
const UUID_TEXT_BYTES: usize = 36;

fn uuid_digits(value: &[u8]) -> Option<[u8; 2 * UUID_BYTES]> {
    (value.len() == UUID_TEXT_BYTES).then_some(())?;
    let mut digits = [0; 2 * UUID_BYTES];
    let mut taken = 0;
    for (dashes, length) in UUID_GROUPS.into_iter().enumerate() {
        let start = taken + dashes;
        (dashes == 0 || value[start - 1] == b'-').then_some(())?;
        digits[taken..taken + length].copy_from_slice(&value[start..start + length]);
        taken += length;
    }
    Some(digits)
}

impl Pattern for UuidText {
    fn fits(&self, value: &[u8]) -> bool {
        uuid_digits(value).is_some_and(|digits| hex_check_with_case(&digits, CheckCase::Lower))
    }

    fn write(&self, values: &ByteList, writer: &mut Writer) -> Option<()> {
        let digits: Vec<_> = values.iter().map(uuid_digits).collect::<Option<_>>()?;
        let packed = pack(digits.as_flattened(), false)?;
        writer.out.push(tag::UUID_TEXT);
        bytes::write(&packed.chunks(UUID_BYTES).collect(), Layout::Uuid, writer);
        Some(())
    }
}

pub(super) fn read_uuid_text(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let uuids = bytes::read(count, reader)?;
    if uuids.lengths().any(|length| length != UUID_BYTES) {
        return Err(Error::Corrupt("a UUID is not 16 bytes long"));
    }
    let digits = unpack(uuids.data(), false, reader)?;
    let mut values = bytes::allocate(count, (count * UUID_TEXT_BYTES) as u64, reader)?;
    for uuid in digits.chunks(2 * UUID_BYTES) {
        values.push_with(|out| {
            let mut taken = 0;
            for length in UUID_GROUPS {
                out.extend((taken > 0).then_some(b'-'));
                out.extend_from_slice(&uuid[taken..taken + length]);
                taken += length;
            }
        });
    }
    Ok(values)
}
