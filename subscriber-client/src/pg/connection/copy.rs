//! The data of a COPY, in both directions.

use pgmi_core::model::error::Result;

use super::{Connection, CopyRead};
use crate::pg::reply::Reply;

/// libpq moves its whole buffer after each partial write, so it gets COPY data in small pieces.
const COPY_PIECE: usize = 128 << 10;

impl Connection {
    pub fn write_copy(&mut self, data: &[u8]) -> Result<()> {
        self.sent_bytes += data.len();
        for piece in data.chunks(COPY_PIECE) {
            self.attempt(|raw| raw.put_copy_data(piece))?;
            self.flush()?;
        }
        Ok(())
    }

    /// Ends our half of a COPY. With `abandon`, the server fails it.
    pub fn end_copy(&mut self, abandon: bool) -> Result<Vec<Reply>> {
        self.attempt(|raw| raw.put_copy_end(abandon.then_some(c"pgmi rolled this load back")))?;
        self.replies()
    }

    /// Hands the next message of a COPY to `take`, if it has already been received.
    pub fn read_copy(&mut self, take: impl FnOnce(&[u8])) -> Result<CopyRead> {
        match self.raw.get_copy_data(take) {
            1.. => Ok(CopyRead::Message),
            0 => Ok(CopyRead::Nothing),
            -1 => Ok(CopyRead::End),
            _ => Err(self.lost()),
        }
    }

    /// Hands each row of a binary COPY TO that has begun to `take`, up to the end of its data.
    pub fn read_copy_rows(&mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        const HEADER_BYTES: usize = 19;
        let mut skip = HEADER_BYTES;
        loop {
            let mut taken = Ok(());
            let read = self.read_copy(|message| {
                match message.get(std::mem::take(&mut skip)..).unwrap_or_default() {
                    [] | [0xff, 0xff] => {}
                    row => taken = take(row),
                }
            })?;
            taken?;
            match read {
                CopyRead::Message => {}
                CopyRead::Nothing => self.wait(false)?,
                CopyRead::End => return Ok(()),
            }
        }
    }
}
