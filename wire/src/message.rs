//! The messages of a stream, and the bodies of all but relations and batches.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;

use crate::cursor::{Cursor, Put};
use crate::error::{Error, Result};
use crate::{Batch, FORMAT_VERSION, Lsn, MixedBatch, Relation, RowChanges};

pub(crate) mod kind {
    pub const HEADER: u8 = b'H';
    pub const RELATION: u8 = b'R';
    pub const INSERT: u8 = b'I';
    pub const UPDATE: u8 = b'U';
    pub const DELETE: u8 = b'D';
    pub const MIXED: u8 = b'M';
    pub const GROUP: u8 = b'G';
    pub const TRUNCATE: u8 = b'T';
    pub const COMMIT: u8 = b'C';
    pub const STREAM_START: u8 = b'S';
    pub const STREAM_STOP: u8 = b'E';
    pub const STREAM_COMMIT: u8 = b'K';
    pub const STREAM_ABORT: u8 = b'A';
}

/// One message of a stream.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Message {
    /// Opens a stream. Transactions that were open before it will be sent again, whole.
    Header(Header),
    /// Describes a table before its first change.
    Relation(Arc<Relation>),
    /// Belongs to the streamed transaction whose block is open, or else to the next commit.
    Change(Change),
    /// Opens a block of a transaction that is still in progress on the source.
    StreamStart {
        /// The top-level transaction.
        xid: u32,
    },
    /// Closes the open block.
    StreamStop,
    /// A streamed transaction, or one of its subtransactions, rolled back. The server can omit
    /// this for a subtransaction, so only [`Commit::keeps`] settles which rows count.
    StreamAbort {
        /// The top-level transaction.
        xid: u32,
        /// What rolled back; equal to `xid` when the whole transaction did.
        subxid: u32,
    },
    /// A transaction committed.
    Commit(Commit),
}

/// A change to published tables.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Change {
    /// Inserts, updates or deletes on one table.
    Batch(Batch),
    /// A `TRUNCATE`.
    Truncate(Truncate),
    /// Several of those operations on one table, from a decoder that was asked for them.
    Mixed(MixedBatch),
}

impl Change {
    /// The message as it was in the stream, without its frame.
    pub fn encoded(&self) -> &[u8] {
        match self {
            Self::Batch(batch) => &batch.encoded,
            Self::Truncate(truncate) => &truncate.encoded,
            Self::Mixed(batch) => &batch.encoded,
        }
    }

    /// The tables that it changes.
    pub fn relations(&self) -> &[Arc<Relation>] {
        match self {
            Self::Batch(batch) => std::slice::from_ref(batch.relation()),
            Self::Truncate(truncate) => &truncate.relations,
            Self::Mixed(batch) => std::slice::from_ref(batch.relation()),
        }
    }

    /// The number of rows, which is 0 for a `TRUNCATE`.
    pub fn rows(&self) -> usize {
        match self {
            Self::Batch(batch) => batch.rows(),
            Self::Truncate(_) => 0,
            Self::Mixed(batch) => batch.rows(),
        }
    }

    /// Decompresses the rows of either kind of batch. A `TRUNCATE` has none.
    pub fn decode(&self) -> Result<RowChanges> {
        match self {
            Self::Batch(batch) => Ok(RowChanges::of(batch.operation(), batch.decode()?)),
            Self::Truncate(_) => Ok(RowChanges::default()),
            Self::Mixed(batch) => batch.decode(),
        }
    }
}

/// The first message of a stream.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The format version of all that follows.
    pub version: u32,
    /// PostgreSQL's name for the encoding of text inside values. Names are always UTF-8.
    pub encoding: String,
}

const MAGIC: &[u8] = b"PGMI";

impl Header {
    pub(crate) fn write(version: u32, encoding: &str, out: &mut Vec<u8>) {
        out.extend_from_slice(MAGIC);
        out.put_uint(version.into());
        out.put_bytes(encoding.as_bytes());
    }

    pub(crate) fn read(input: &mut Cursor) -> Result<Self> {
        if input.take(MAGIC.len())? != MAGIC {
            return Err(Error::Corrupt("the header does not say PGMI"));
        }
        match input.uint()? {
            0 => Err(Error::Corrupt("there is no format version 0")),
            version if version > FORMAT_VERSION.into() => Err(Error::VersionTooNew(version)),
            version => Ok(Self { version: version as u32, encoding: input.text()? }),
        }
    }
}

/// Tables that one statement emptied.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Truncate {
    /// The (sub)transaction that ran the statement, or 0 outside a streamed block.
    pub xid: u32,
    /// Whether the statement said `RESTART IDENTITY`.
    pub restart_identity: bool,
    /// The tables.
    pub relations: Vec<Arc<Relation>>,
    encoded: Bytes,
}

impl Truncate {
    pub(crate) fn write(xid: u32, restart_identity: bool, ids: &[u32], out: &mut Vec<u8>) {
        out.put_uint(xid.into());
        out.push(restart_identity.into());
        out.put_count(ids.len());
        ids.iter().for_each(|&id| out.put_uint(id.into()));
    }

    pub(crate) fn read(
        input: &mut Cursor,
        encoded: Bytes,
        relation: impl Fn(u32) -> Result<Arc<Relation>>,
    ) -> Result<Self> {
        let (xid, restart_identity) = (input.id()?, input.flag()?);
        let relations = (0..input.uint()?).map(|_| relation(input.id()?)).collect::<Result<_>>()?;
        Ok(Self { xid, restart_identity, relations, encoded })
    }
}

/// The end of a committed transaction.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Commit {
    /// Where the commit record starts. This names the transaction.
    pub lsn: Lsn,
    /// Where the commit record ends. Acknowledge this, and restart from it.
    pub end_lsn: Lsn,
    /// The source's clock at the commit, in microseconds since 2000-01-01 UTC.
    pub time: i64,
    /// The transaction, if it was streamed.
    pub streamed_xid: Option<u32>,
    surviving: Vec<RangeInclusive<u32>>,
}

impl Commit {
    /// Whether changes made by this (sub)transaction are part of the commit.
    pub fn keeps(&self, xid: u32) -> bool {
        let index = self.surviving.partition_point(|range| *range.end() < xid);
        self.streamed_xid.is_none_or(|top| top == xid)
            || self.surviving.get(index).is_some_and(|range| range.contains(&xid))
    }

    /// Marks the transaction as streamed, with the subtransactions that did not roll back.
    #[doc(hidden)]
    pub fn set_streamed(&mut self, xid: u32, mut subxids: Vec<u32>) {
        subxids.sort_unstable();
        subxids.dedup();
        self.streamed_xid = Some(xid);
        self.surviving =
            subxids.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..=run[run.len() - 1]).collect();
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.put_uint(self.lsn.0);
        out.put_uint(self.end_lsn.0.wrapping_sub(self.lsn.0));
        out.put_int(self.time);
        let Some(xid) = self.streamed_xid else { return };
        out.put_uint(xid.into());
        out.put_count(self.surviving.len());
        let mut previous = 0;
        for range in &self.surviving {
            out.put_uint((range.start() - previous).into());
            out.put_uint((range.end() - range.start()).into());
            previous = *range.end();
        }
    }

    pub(crate) fn read(input: &mut Cursor, streamed: bool) -> Result<Self> {
        const OVERFLOW: Error = Error::Corrupt("a commit's positions overflow");
        let lsn = Lsn(input.uint()?);
        let end_lsn = Lsn(lsn.0.checked_add(input.uint()?).ok_or(OVERFLOW)?);
        let mut commit = Self { lsn, end_lsn, time: input.int()?, ..Self::default() };
        if streamed {
            commit.streamed_xid = Some(input.id()?);
            let mut last = 0u32;
            for _ in 0..input.uint()? {
                let first = last.checked_add(input.id()?).ok_or(OVERFLOW)?;
                last = first.checked_add(input.id()?).ok_or(OVERFLOW)?;
                commit.surviving.push(first..=last);
            }
        }
        Ok(commit)
    }
}
