//! The format's primitives: varints and length-prefixed bytes.

use crate::error::{Error, Result};

pub(crate) trait Put {
    fn put_uint(&mut self, value: u64);
    fn put_bytes(&mut self, bytes: &[u8]);

    fn put_count(&mut self, count: usize) {
        self.put_uint(count as u64);
    }

    fn put_int(&mut self, value: i64) {
        self.put_uint(((value << 1) ^ (value >> 63)) as u64);
    }
}

impl Put for Vec<u8> {
    fn put_uint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_count(bytes.len());
        self.extend_from_slice(bytes);
    }
}

pub(crate) fn within(what: &'static str, declared: u64, limit: usize) -> Result<usize> {
    match usize::try_from(declared) {
        Ok(count) if count <= limit => Ok(count),
        _ => Err(Error::TooLarge { what, declared, limit: limit as u64 }),
    }
}

pub(crate) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or(Error::Truncated)
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.0.split_off_first().copied().ok_or(Error::Truncated)
    }

    pub fn flag(&mut self) -> Result<bool> {
        match self.byte()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Error::Corrupt("a flag is neither 0 nor 1")),
        }
    }

    pub fn uint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            if shift == 63 && byte > 1 {
                break;
            }
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Error::Corrupt("a varint overflows 64 bits"))
    }

    pub fn int(&mut self) -> Result<i64> {
        let value = self.uint()?;
        Ok((value >> 1) as i64 ^ -((value & 1) as i64))
    }

    pub fn id(&mut self) -> Result<u32> {
        u32::try_from(self.uint()?).map_err(|_| Error::Corrupt("an identifier overflows 32 bits"))
    }

    pub fn count(&mut self, what: &'static str, limit: usize) -> Result<usize> {
        within(what, self.uint()?, limit)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = usize::try_from(self.uint()?).map_err(|_| Error::Truncated)?;
        self.take(length)
    }

    pub fn text(&mut self) -> Result<String> {
        let text = str::from_utf8(self.bytes()?).map_err(|_| Error::Corrupt("a name is not UTF-8"));
        text.map(str::to_owned)
    }

    pub fn end(&self) -> Result<()> {
        match self.0 {
            [] => Ok(()),
            _ => Err(Error::Corrupt("a message has bytes left over")),
        }
    }
}
