//! What all codecs share: the writer, the reader with its limits, the tags, and sampling.

use super::block::Compressor;
use super::list::ByteList;
use crate::cursor::{Cursor, within};
use crate::error::Result;
use crate::limits::{CODEC_DEPTH, EXPANDED_BYTES, MESSAGE_BYTES};

pub(crate) struct Writer<'a> {
    pub out: &'a mut Vec<u8>,
    pub(super) compressor: &'a mut Compressor,
    /// False for a batch too large for the codecs that a reader has to expand.
    pub typed: bool,
    pub(super) depth: usize,
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut Vec<u8>, compressor: &'a mut Compressor, typed: bool) -> Self {
        Self { out, compressor, typed, depth: 0 }
    }
}

pub(crate) struct Reader<'a> {
    pub input: Cursor<'a>,
    expanded: u64,
    decompressed: u64,
    depth: usize,
    codec_names: Option<String>,
}

impl<'a> Reader<'a> {
    pub fn new(input: &'a [u8], name_codecs: bool) -> Self {
        let codec_names = name_codecs.then(String::new);
        Self { input: Cursor(input), expanded: 0, decompressed: 0, depth: 0, codec_names }
    }

    /// Runs one codec's reader, one level deeper.
    pub fn codec<T>(&mut self, name: &str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth = within("nested codecs", self.depth as u64 + 1, CODEC_DEPTH)?;
        if let Some(names) = &mut self.codec_names {
            if !names.is_empty() && !names.ends_with('(') {
                names.push_str(", ");
            }
            names.extend([name, "("]);
        }
        let value = read(self)?;
        if let Some(names) = &mut self.codec_names {
            if names.ends_with('(') {
                names.pop();
            } else {
                names.push(')');
            }
        }
        self.depth -= 1;
        Ok(value)
    }

    pub fn take_codec_names(&mut self) -> String {
        self.codec_names.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Accounts for memory that the input only declares. Call it before allocating.
    pub(super) fn expand(&mut self, bytes: u64) -> Result<usize> {
        self.expanded = self.expanded.saturating_add(bytes);
        within("bytes of expanded values", self.expanded, EXPANDED_BYTES).map(|_| bytes as usize)
    }

    /// Accounts for a blob, which is allocated only as its blocks prove to hold that much.
    pub(super) fn decompress(&mut self, bytes: u64) -> Result<usize> {
        self.decompressed = self.decompressed.saturating_add(bytes);
        within("bytes in a batch", self.decompressed, MESSAGE_BYTES).map(|_| bytes as usize)
    }
}

/// Up to `wanted` positions below `count`, spread evenly but out of step with periodic data.
pub(super) fn sample_positions(count: usize, wanted: usize) -> impl Iterator<Item = usize> + Clone {
    let taken = wanted.min(count);
    let stride = count / taken.max(1);
    (0..taken).map(move |index| index * stride + (index.wrapping_mul(0x9E37_79B9) >> 7) % stride)
}

pub(super) mod tag {
    pub const PLAIN: u8 = 0;
    pub const CONSTANT: u8 = 1;
    pub const SPLIT: u8 = 2;
    pub const DICTIONARY: u8 = 3;
    pub const NUMERIC: u8 = 4;
    pub const LANES: u8 = 5;
    pub const DECIMAL: u8 = 6;
    pub const HEX: u8 = 7;
    pub const UUID_TEXT: u8 = 8;
    pub const PADDED: u8 = 9;
    pub const AFFIX: u8 = 10;
    pub const FRONT: u8 = 11;
    pub const ARRAY: u8 = 12;
}

/// A codec for values of one form. The values that do not have it are split off.
pub(super) trait Pattern {
    fn fits(&self, value: &[u8]) -> bool;

    /// Writes nothing and gives `None` unless every value fits.
    fn write(&self, values: &ByteList, writer: &mut Writer) -> Option<()>;

    fn fits_most(&self, sample: &[&[u8]]) -> bool {
        sample.iter().filter(|value| self.fits(value)).count() * 4 >= sample.len() * 3
    }
}

pub(super) fn common_affix<'a>(
    a: impl Iterator<Item = &'a u8>,
    b: impl Iterator<Item = &'a u8>,
) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}
