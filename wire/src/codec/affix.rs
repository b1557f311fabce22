//! A prefix and a suffix that all values share, and what lies between them.

use super::bytes;
use super::list::ByteList;
use super::shared::{Pattern, Reader, Writer, common_affix, tag};
use crate::Layout;
use crate::cursor::Put;
use crate::error::Result;

/// Longer affixes are left to the block compressor, since these are stored as they are.
const MAX_AFFIX: usize = 255;

pub(super) struct Affix<'a> {
    prefix: &'a [u8],
    suffix: &'a [u8],
}

/// The length that nearly all of the sample reaches, so that one outlier does not decide it.
fn common_length(sample: &[&[u8]], length: impl Fn(&[u8]) -> usize) -> usize {
    let mut lengths: Vec<usize> = sample.iter().map(|value| length(value)).collect();
    lengths.sort_unstable();
    lengths[lengths.len() / 16].min(MAX_AFFIX)
}

impl<'a> Affix<'a> {
    pub fn of(sample: &[&'a [u8]]) -> Option<Self> {
        let like = |model: &'a [u8]| {
            let prefix = common_length(sample, |value| common_affix(model.iter(), value.iter()));
            // Digits are left with the rest of their number, which `Decimal` takes whole.
            let digits = model[..prefix].iter().rev().take_while(|byte| byte.is_ascii_digit());
            let (prefix, rest) = model.split_at(prefix - digits.count());
            let suffix = common_length(sample, |v| common_affix(rest.iter().rev(), v.iter().rev()));
            Self { prefix, suffix: &rest[rest.len() - suffix..] }
        };
        // Two models, since one of them may be the outlier.
        let best = [sample.first()?, sample.last()?].map(|model| like(model));
        best.into_iter().max_by_key(Self::len).filter(|affix| affix.len() > 0)
    }

    fn len(&self) -> usize {
        self.prefix.len() + self.suffix.len()
    }

    fn middle<'v>(&self, value: &'v [u8]) -> Option<&'v [u8]> {
        value.strip_prefix(self.prefix)?.strip_suffix(self.suffix)
    }
}

impl Pattern for Affix<'_> {
    fn fits(&self, value: &[u8]) -> bool {
        self.middle(value).is_some()
    }

    fn write(&self, values: &ByteList, writer: &mut Writer) -> Option<()> {
        let middles: ByteList = values.iter().map(|v| self.middle(v)).collect::<Option<_>>()?;
        writer.out.push(tag::AFFIX);
        writer.out.put_bytes(self.prefix);
        writer.out.put_bytes(self.suffix);
        bytes::write(&middles, Layout::Bytes, writer);
        Some(())
    }
}

pub(super) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let affix = Affix { prefix: reader.input.bytes()?, suffix: reader.input.bytes()? };
    let middles = bytes::read(count, reader)?;
    let total = middles.data().len() as u64 + count as u64 * affix.len() as u64;
    let mut values = bytes::allocate(count, total, reader)?;
    for middle in middles.iter() {
        values.push_with(|out| {
            [affix.prefix, middle, affix.suffix]
                .iter()
                .for_each(|part| out.extend_from_slice(part));
        });
    }
    Ok(values)
}
