//! Frames carry whole messages under a checksum. A long run of messages is cut into several.

use bytes::{Buf, Bytes, BytesMut};

use crate::cursor::{Cursor, Put, within};
use crate::error::{Error, Result};
use crate::limits::{FRAME_BYTES, MESSAGE_BYTES};

const LAST: u8 = b'P';
const CONTINUED: u8 = b'+';
const CHECKSUM_BYTES: usize = 4;

/// Cuts whole messages into frames and hands each to `emit`, with whether it is the last.
pub fn write_frames(messages: &[u8], mut emit: impl FnMut(&[u8], bool)) {
    let mut frame = Vec::with_capacity(messages.len().min(FRAME_BYTES) + 8);
    let mut pieces = messages.chunks(FRAME_BYTES).peekable();
    while let Some(piece) = pieces.next() {
        frame.clear();
        let is_last = pieces.peek().is_none();
        frame.push(if is_last { LAST } else { CONTINUED });
        frame.put_bytes(piece);
        let checksum = crc32fast::hash(&frame);
        frame.extend_from_slice(&checksum.to_le_bytes());
        emit(&frame, is_last);
    }
}

#[derive(Debug, Default)]
pub(crate) struct FrameReader {
    input: BytesMut,
    continued: Vec<u8>,
}

impl FrameReader {
    pub fn push(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
    }

    pub fn is_empty(&self) -> bool {
        self.continued.is_empty() && self.input.iter().all(|&byte| byte == b'\n')
    }

    /// The next run of whole messages, or `None` until more bytes are pushed.
    pub fn next_messages(&mut self) -> Result<Option<Bytes>> {
        loop {
            // pg_recvlogical ends each frame with a newline.
            while self.input.first() == Some(&b'\n') {
                self.input.advance(1);
            }
            let (kind, payload, frame_bytes) = match read_frame(&self.input) {
                Err(Error::Truncated) => return Ok(None),
                frame => frame?,
            };
            let total = self.continued.len() as u64 + payload.len() as u64;
            within("bytes in a message", total, MESSAGE_BYTES)?;
            // A copy, so that a small message that is kept does not pin the whole input buffer.
            self.continued.extend_from_slice(payload);
            self.input.advance(frame_bytes);
            if kind == LAST {
                return Ok(Some(std::mem::take(&mut self.continued).into()));
            }
        }
    }
}

fn read_frame(input: &[u8]) -> Result<(u8, &[u8], usize)> {
    let mut cursor = Cursor(input);
    let kind = cursor.byte()?;
    if kind != LAST && kind != CONTINUED {
        return Err(Error::Corrupt("these bytes do not start a pgmi frame"));
    }
    let length = cursor.count("bytes in a frame", FRAME_BYTES)?;
    let payload = cursor.take(length)?;
    let covered = input.len() - cursor.0.len();
    if cursor.take(CHECKSUM_BYTES)? != crc32fast::hash(&input[..covered]).to_le_bytes() {
        return Err(Error::Checksum);
    }
    Ok((kind, payload, covered + CHECKSUM_BYTES))
}
