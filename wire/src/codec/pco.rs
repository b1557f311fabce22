//! Numbers through pcodec's wrapped format: a header, one chunk's metadata and one page.

use pco::data_types::Number;
use pco::errors::{PcoError, PcoResult};
use pco::metadata::DeltaEncoding;
use pco::wrapped::{FileCompressor, FileDecompressor};
use pco::{ChunkConfig, PagingSpec};

use crate::Layout;
use crate::cursor::{Cursor, Put};
use crate::error::{Error, Result};

const I32: u8 = 0;
const I64: u8 = 1;
const F32: u8 = 2;
const F64: u8 = 3;

/// pco allocates a dictionary and a lookback window at their declared sizes, so the format
/// forbids the first and bounds the second.
const DICTIONARY_MODE: u8 = 4;
const LARGEST_WINDOW_LOG: u32 = 16;
/// pco's default of 8 costs the walsender a tenth more CPU, and saves at most 1% of the bytes.
const LEVEL: usize = 7;

pub(super) fn write(values: &[i64], layout: Layout, out: &mut Vec<u8>) -> PcoResult<()> {
    fn converted<T>(values: &[i64], convert: impl Fn(i64) -> T) -> Vec<T> {
        values.iter().map(|&value| convert(value)).collect()
    }
    let (number_type, payload) = match layout {
        Layout::Float32 => (F32, compress(&converted(values, |v| f32::from_bits(v as u32)))?),
        Layout::Float64 => (F64, compress(&converted(values, |v| f64::from_bits(v as u64)))?),
        _ if values.iter().all(|&value| i32::try_from(value).is_ok()) => {
            (I32, compress(&converted(values, |value| value as i32))?)
        }
        _ => (I64, compress(values)?),
    };
    out.push(number_type);
    out.put_bytes(&payload);
    Ok(())
}

fn compress<T: Number>(numbers: &[T]) -> PcoResult<Vec<u8>> {
    let config = ChunkConfig::default()
        .with_compression_level(LEVEL)
        .with_paging_spec(PagingSpec::Exact(vec![numbers.len()]));
    let file = FileCompressor::default();
    let mut chunk = file.chunk_compressor(numbers, &config)?;
    let out = Vec::with_capacity(chunk.meta_size_hint() + chunk.page_size_hint(0));
    let out = chunk.write_meta(file.write_header(out)?)?;
    chunk.write_page(0, out)
}

pub(super) fn read(count: usize, input: &mut Cursor) -> Result<Vec<i64>> {
    let (number_type, payload) = (input.byte()?, input.bytes()?);
    let values = match number_type {
        I32 => decompress(payload, count, |number: i32| number.into()),
        I64 => decompress(payload, count, |number: i64| number),
        F32 => decompress(payload, count, |number: f32| (number.to_bits() as i32).into()),
        F64 => decompress(payload, count, |number: f64| number.to_bits() as i64),
        _ => return Err(Error::Corrupt("unknown number type")),
    };
    values.map_err(|_| Error::Corrupt("pco cannot decode a column"))
}

fn decompress<T: Number>(
    payload: &[u8],
    count: usize,
    widen: impl Fn(T) -> i64,
) -> PcoResult<Vec<i64>> {
    let forbidden = || PcoError::from(std::io::Error::from(std::io::ErrorKind::InvalidData));
    let (file, rest) = FileDecompressor::new(payload)?;
    if rest.first().is_some_and(|byte| byte & 0x0f == DICTIONARY_MODE) {
        return Err(forbidden());
    }
    let (mut chunk, rest) = file.chunk_decompressor::<T, _>(rest)?;
    if let DeltaEncoding::Lookback { config, .. } = &chunk.meta().delta_encoding
        && config.window_n_log > LARGEST_WINDOW_LOG
    {
        return Err(forbidden());
    }
    let mut numbers = vec![T::default(); count];
    if chunk.page_decompressor(rest, count)?.read(&mut numbers)?.n_processed != count {
        return Err(forbidden());
    }
    Ok(numbers.into_iter().map(widen).collect())
}
