//! Blobs: bytes of a known length, in blocks that each go through zstd, lz4 or nothing.

use std::cell::RefCell;
use std::str::FromStr;

use zstd::zstd_safe::{CCtx, DCtx};

use super::shared::{Reader, Writer};
use crate::cursor::Put;
use crate::error::{Error, Result};
use crate::limits::BLOCK_BYTES;

/// Below this a compressor's own header eats what it saves.
const SMALLEST_COMPRESSED: usize = 64;
const ZSTD_LEVEL: i32 = 3;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Compression {
    None = 0,
    Lz4 = 1,
    #[default]
    Zstd = 2,
}

impl Compression {
    const ALL: [Self; 3] = [Self::None, Self::Lz4, Self::Zstd];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        }
    }
}

impl FromStr for Compression {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|method| name.eq_ignore_ascii_case(method.name()));
        found.ok_or("use zstd, lz4 or none")
    }
}

pub(crate) struct Compressor {
    pub method: Compression,
    /// The format version, which says which codecs may be used.
    pub version: u32,
    zstd: Option<CCtx<'static>>,
    scratch: Vec<u8>,
}

impl Compressor {
    pub fn new(method: Compression, version: u32) -> Self {
        Self { method, version, zstd: None, scratch: Vec::new() }
    }

    /// `None` if the block is better stored as it is.
    fn compress(&mut self, block: &[u8]) -> Option<&[u8]> {
        if block.len() < SMALLEST_COMPRESSED || self.method == Compression::None {
            return None;
        }
        let room = lz4_flex::block::get_maximum_output_size(block.len()) + SMALLEST_COMPRESSED;
        if self.scratch.len() < room {
            self.scratch.resize(room, 0);
        }
        let scratch = self.scratch.as_mut_slice();
        let size = if self.method == Compression::Lz4 {
            lz4_flex::block::compress_into(block, scratch).ok()?
        } else {
            self.zstd.get_or_insert_with(CCtx::create).compress(scratch, block, ZSTD_LEVEL).ok()?
        };
        (size + 3 < block.len()).then(|| &self.scratch[..size])
    }
}

pub(crate) fn write(blob: &[u8], writer: &mut Writer) {
    for block in blob.chunks(BLOCK_BYTES) {
        let method = writer.compressor.method;
        if let Some(compressed) = writer.compressor.compress(block) {
            writer.out.push(method as u8);
            writer.out.put_bytes(compressed);
        } else {
            writer.out.push(Compression::None as u8);
            writer.out.extend_from_slice(block);
        }
    }
}

thread_local! {
    static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

pub(crate) fn read(length: u64, reader: &mut Reader) -> Result<Vec<u8>> {
    let length = reader.decompress(length)?;
    let mut blob = Vec::new();
    let mut methods = [false; Compression::ALL.len()];
    while blob.len() < length {
        let start = blob.len();
        let size = BLOCK_BYTES.min(length - start);
        let method = *Compression::ALL
            .get(usize::from(reader.input.byte()?))
            .ok_or(Error::Corrupt("unknown compression method"))?;
        methods[method as usize] = true;
        if method == Compression::None {
            blob.extend_from_slice(reader.input.take(size)?);
            continue;
        }
        let compressed = reader.input.bytes()?;
        blob.resize(start + size, 0);
        let block = &mut blob[start..];
        let written = if method == Compression::Lz4 {
            lz4_flex::block::decompress_into(compressed, block).ok()
        } else {
            ZSTD.with_borrow_mut(|zstd| zstd.decompress(block, compressed).ok())
        };
        if written != Some(size) {
            return Err(Error::Corrupt("a compressed block does not hold what it declares"));
        }
    }
    for method in Compression::ALL.into_iter().filter(|&method| methods[method as usize]) {
        reader
            .codec(if method == Compression::None { "raw" } else { method.name() }, |_| Ok(()))?;
    }
    Ok(blob)
}
