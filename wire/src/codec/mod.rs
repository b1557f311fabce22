//! Column codecs. Each file holds one codec's writer, its reader and the test for whether it pays.

mod affix;
mod array;
pub(crate) mod block;
pub(crate) mod bytes;
mod decimal;
mod dictionary;
mod front;
mod hex;
pub(crate) mod ints;
mod lanes;
pub(crate) mod list;
mod numeric;
mod padded;
mod pco;
pub(crate) mod related;

use crate::cursor::{Cursor, within};
use crate::error::Result;
use crate::limits::{CODEC_DEPTH, EXPANDED_BYTES, MESSAGE_BYTES};
use block::Compressor;

pub(crate) struct Writer<'a> {
    pub out: &'a mut Vec<u8>,
    compressor: &'a mut Compressor,
    /// False for a batch too large for the codecs that a reader has to expand.
    pub typed: bool,
    depth: usize,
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
    fn expand(&mut self, bytes: u64) -> Result<usize> {
        self.expanded = self.expanded.saturating_add(bytes);
        within("bytes of expanded values", self.expanded, EXPANDED_BYTES).map(|_| bytes as usize)
    }

    /// Accounts for a blob, which is allocated only as its blocks prove to hold that much.
    fn decompress(&mut self, bytes: u64) -> Result<usize> {
        self.decompressed = self.decompressed.saturating_add(bytes);
        within("bytes in a batch", self.decompressed, MESSAGE_BYTES).map(|_| bytes as usize)
    }
}

/// Up to `wanted` positions below `count`, spread evenly but out of step with periodic data.
fn sample_positions(count: usize, wanted: usize) -> impl Iterator<Item = usize> + Clone {
    let taken = wanted.min(count);
    let stride = count / taken.max(1);
    (0..taken).map(move |index| index * stride + (index.wrapping_mul(0x9E37_79B9) >> 7) % stride)
}
