//! Front coding, for sorted keys and paths: how much each value shares with the one before it,
//! and the rest.

use super::bytes;
use super::ints;
use super::list::ByteList;
use super::shared::{Reader, Writer, common_affix, sample_positions, tag};
use crate::Layout;
use crate::error::{Error, Result};

const SAMPLED_PAIRS: usize = 32;

fn neighbours_share_most(values: &ByteList) -> bool {
    let (mut common, mut total) = (0, 0);
    for index in sample_positions(values.len() - 1, SAMPLED_PAIRS) {
        common += common_affix(values.get(index).iter(), values.get(index + 1).iter());
        total += values.get(index + 1).len();
    }
    common * 3 > total * 2
}

pub(super) fn write(values: &ByteList, writer: &mut Writer) -> Option<()> {
    neighbours_share_most(values).then(|| {
        let mut previous: &[u8] = &[];
        let mut lengths = Vec::with_capacity(values.len());
        let mut rests = ByteList::default();
        for value in values.iter() {
            let length = common_affix(previous.iter(), value.iter());
            lengths.push(length as i64);
            rests.push(&value[length..]);
            previous = value;
        }
        writer.out.push(tag::FRONT);
        ints::write(&lengths, writer);
        bytes::write(&rests, Layout::Bytes, writer);
    })
}

pub(super) fn read(count: usize, reader: &mut Reader) -> Result<ByteList> {
    let (lengths, total) = ints::read_lengths(count, reader)?;
    let rests = bytes::read(count, reader)?;
    let mut values = bytes::allocate(count, total + rests.data().len() as u64, reader)?;
    let mut previous = 0..0;
    for (rest, length) in rests.iter().zip(lengths.into_iter().map(|length| length as usize)) {
        if length > previous.len() {
            return Err(Error::Corrupt("a value shares more than its neighbour holds"));
        }
        values.push_with(|out| {
            out.extend_from_within(previous.start..previous.start + length);
            out.extend_from_slice(rest);
        });
        previous = previous.end..values.data().len();
    }
    Ok(values)
}
