use std::sync::Arc;

use bytes::Bytes;

use crate::cursor::Cursor;
use crate::error::{Error, Result};
use crate::frame::FrameReader;
use crate::message::kind;
use crate::{Batch, Change, Commit, Header, Message, Operation, Relation, Truncate};

/// Turns a stream's bytes, in pieces of any size, into messages.
#[derive(Debug, Default)]
pub struct Decoder {
    frames: FrameReader,
    messages: Bytes,
    /// Indexed by relation id. `None` until the header.
    relations: Option<Arc<Vec<Arc<Relation>>>>,
}

impl Decoder {
    /// A decoder for the start of a stream.
    pub fn new() -> Self {
        Self::default()
    }

    /// A decoder with no input that knows the same relations, to read changes that were put aside.
    #[doc(hidden)]
    pub fn fork(&self) -> Self {
        Self { relations: self.relations.clone(), ..Self::default() }
    }

    /// Adds the next bytes of the stream.
    pub fn push(&mut self, bytes: &[u8]) {
        self.frames.push(bytes);
    }

    /// The next message, or `None` until more bytes are pushed. After an error, start again with
    /// a new decoder.
    pub fn next_message(&mut self) -> Result<Option<Message>> {
        while self.messages.is_empty() {
            match self.frames.next_messages()? {
                Some(messages) => self.messages = messages,
                None => return Ok(None),
            }
        }
        let mut cursor = Cursor(&self.messages);
        let (kind, body_bytes) = (cursor.byte()?, cursor.bytes()?.len());
        let encoded = self.messages.split_to(self.messages.len() - cursor.0.len());
        self.read(kind, &encoded[encoded.len() - body_bytes..], &encoded).map(Some)
    }

    /// Call this at the end of the input, once `next_message` gave `None`. It fails if the input
    /// stopped inside a frame.
    pub fn finish(&self) -> Result<()> {
        let complete = self.messages.is_empty() && self.frames.is_empty();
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
