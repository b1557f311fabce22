use std::sync::Arc;

use bytes::Bytes;

use crate::codec::{Reader, block};
use crate::cursor::Cursor;
use crate::error::{Error, Result};
use crate::frame::FrameReader;
use crate::limits::GROUP_BYTES;
use crate::message::kind;
use crate::{Batch, Change, Commit, Header, Message, MixedBatch, Operation, Relation, Truncate};

/// Turns a stream's bytes, in pieces of any size, into messages.
#[derive(Debug, Default)]
pub struct Decoder {
    frames: FrameReader,
    /// What is left of a run of frames, of the group in it, and of the split batch in that.
    messages: Bytes,
    grouped: Bytes,
    split: Bytes,
    keeps_mixed: bool,
    /// Indexed by relation id. `None` until the header.
    relations: Option<Arc<Vec<Arc<Relation>>>>,
}

impl Decoder {
    /// A decoder for the start of a stream. It gives a batch of mixed operations as one
    /// [`Change::Batch`] for each run of an operation, so every version reads like version 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// As `new`, but such a batch stays one [`Change::Mixed`], which is much faster.
    pub fn with_mixed_batches() -> Self {
        Self { keeps_mixed: true, ..Self::default() }
    }

    /// A decoder with no input that knows the same relations, to read changes that were put aside.
    #[doc(hidden)]
    pub fn fork(&self) -> Self {
        Self { relations: self.relations.clone(), keeps_mixed: self.keeps_mixed, ..Self::default() }
    }

    /// Adds the next bytes of the stream.
    pub fn push(&mut self, bytes: &[u8]) {
        self.frames.push(bytes);
    }

    /// The next message, or `None` until more bytes are pushed. After an error, start again with
    /// a new decoder.
    pub fn next_message(&mut self) -> Result<Option<Message>> {
        loop {
            let is_grouped = !self.grouped.is_empty();
            let unread = [&mut self.split, &mut self.grouped, &mut self.messages];
            let Some(messages) = unread.into_iter().find(|messages| !messages.is_empty()) else {
                let Some(messages) = self.frames.next_messages()? else { return Ok(None) };
                self.messages = messages;
                continue;
            };
            let mut cursor = Cursor(messages);
            let (kind, body_bytes) = (cursor.byte()?, cursor.bytes()?.len());
            let encoded = messages.split_to(messages.len() - cursor.0.len());
            let body = &encoded[encoded.len() - body_bytes..];
            if kind == kind::GROUP && !is_grouped {
                self.grouped = read_group(body)?;
                continue;
            }
            match self.read(kind, body, &encoded)? {
                Message::Change(Change::Mixed(batch)) if !self.keeps_mixed => {
                    self.split = batch.split()?;
                }
                message => return Ok(Some(message)),
            }
        }
    }

    /// Call this at the end of the input, once `next_message` gave `None`. It fails if the input
    /// stopped inside a frame.
    pub fn finish(&self) -> Result<()> {
        let unread = [&self.split, &self.grouped, &self.messages];
        let complete = unread.iter().all(|messages| messages.is_empty()) && self.frames.is_empty();
        if complete { Ok(()) } else { Err(Error::Truncated) }
    }

    fn read(&mut self, kind: u8, body: &[u8], encoded: &Bytes) -> Result<Message> {
        let input = &mut Cursor(body);
        if kind == kind::HEADER {
            let header = Header::read(input)?;
            self.relations = Some(Arc::default());
            return input.end().map(|()| Message::Header(header));
        }
        let relations =
            self.relations.as_mut().ok_or(Error::Corrupt("it does not open with a header"))?;
        let relation = |id: u32| {
            let known = relations.get(id as usize).cloned();
            known.ok_or(Error::Corrupt("a change names a relation that was not described"))
        };
        let mut batch = |operation: Operation| {
            let batch = Batch::read(operation, input, encoded.clone(), relation)?;
            Ok(Message::Change(Change::Batch(batch)))
        };
        let message = match kind {
            kind::INSERT => return batch(Operation::Insert),
            kind::UPDATE => return batch(Operation::Update),
            kind::DELETE => return batch(Operation::Delete),
            kind::MIXED => {
                let batch = MixedBatch::read(input, encoded.clone(), relation)?;
                return Ok(Message::Change(Change::Mixed(batch)));
            }
            kind::GROUP => return Err(Error::Corrupt("a group holds another group")),
            kind::TRUNCATE => {
                Message::Change(Change::Truncate(Truncate::read(input, encoded.clone(), relation)?))
            }
            kind::RELATION => {
                if input.id()? as usize != relations.len() {
                    return Err(Error::Corrupt("relation ids are out of order"));
                }
                let relation = Arc::new(Relation::read(input)?);
                Arc::make_mut(relations).push(relation.clone());
                Message::Relation(relation)
            }
            kind::COMMIT => Message::Commit(Commit::read(input, false)?),
            kind::STREAM_COMMIT => Message::Commit(Commit::read(input, true)?),
            kind::STREAM_START => Message::StreamStart { xid: input.id()? },
            kind::STREAM_STOP => Message::StreamStop,
            kind::STREAM_ABORT => Message::StreamAbort { xid: input.id()?, subxid: input.id()? },
            _ => return Err(Error::Corrupt("unknown message kind")),
        };
        input.end().map(|()| message)
    }
}

fn read_group(body: &[u8]) -> Result<Bytes> {
    let reader = &mut Reader::new(body, false);
    let length = reader.input.count("bytes in a group", GROUP_BYTES)?;
    let messages = block::read(length as u64, reader)?;
    reader.input.end().map(|()| messages.into())
}
