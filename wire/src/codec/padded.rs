//! Text that ends in spaces, as `char(n)` does: the full lengths, and the text without them.

use super::bytes;
use super::ints;
use super::list::ByteList;
use super::shared::{Reader, Writer, tag};
use crate::Layout;
use crate::error::{Error, Result};

const MIN_SPACES: usize = 4;

fn trim(value: &[u8]) -> &[u8] {
    &value[..value.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
}

pub(super) fn write(values: &ByteList, sample: &[&[u8]], writer: &mut Writer) -> Option<()> {
    let spaces: usize = sample.iter().map(|value| value.len() - trim(value).len()).sum();
    (spaces >= MIN_SPACES * sample.len()).then(|| {
        writer.out.push(tag::PADDED);
        ints::write_lengths(values.lengths(), writer);
        bytes::write(&values.iter().map(trim).collect(), Layout::Bytes, writer);
    })
}

pub(super) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let (lengths, total) = ints::read_lengths(count, reader)?;
    let mut values = bytes::allocate(count, total, reader)?;
    for (text, length) in bytes::read(count, reader)?.iter().zip(lengths) {
        let spaces = (length as usize).checked_sub(text.len());
        let spaces = spaces.ok_or(Error::Corrupt("a padded value is longer than its length"))?;
        values.push_with(|out| {
            out.extend_from_slice(text);
            out.resize(out.len() + spaces, b' ');
        });
    }
    Ok(values)
}
