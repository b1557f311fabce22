//! pgoutput's messages, as the PostgreSQL manual has them under "Logical Replication Message Formats".

use super::ColumnType;
use crate::cursor::{Cursor, within};
use crate::error::{Error, Result};
use crate::limits::COLUMNS;
use crate::{Cell, Commit, Lsn, Operation};

pub(super) enum Message<'a> {
    /// With the place and the time of the transaction's commit.
    Begin(Lsn, i64),
    Commit(Commit),
    Relation(Description),
    Row(RowChange<'a>),
    Truncate {
        tables: Vec<u32>,
        restart_identity: bool,
    },
    /// From `pg_logical_emit_message`.
    Logical {
        is_transactional: bool,
        prefix: &'a [u8],
    },
    StreamStart(u32),
    StreamStop,
    StreamCommit(u32, Commit),
    StreamAbort {
        xid: u32,
        subxid: u32,
    },
    /// An origin's or a type's name.
    Unused,
}

/// A table. Its names are in the connection's encoding.
pub(super) struct Description {
    pub oid: u32,
    pub schema: Vec<u8>,
    pub name: Vec<u8>,
    pub is_identity_full: bool,
    pub columns: Vec<DescribedColumn>,
}

pub(super) struct DescribedColumn {
    pub name: Vec<u8>,
    pub kind: ColumnType,
    pub is_key: bool,
}

pub(super) struct RowChange<'a> {
    pub operation: Operation,
    pub table: u32,
    pub old: Option<Tuple<'a>>,
    /// Whether `old` is labelled as the whole row, and not as its key.
    pub is_old_whole: bool,
    pub new: Option<Tuple<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Tuple<'a> {
    pub columns: usize,
    pub has_text: bool,
    pub has_binary: bool,
    bytes: &'a [u8],
}

impl<'a> Message<'a> {
    /// Also gives the (sub)transaction that it belongs to, which is 0 outside a streamed block.
    pub fn parse(bytes: &'a [u8], is_in_block: bool) -> Result<(Self, u32)> {
        let input = &mut Cursor(bytes);
        let kind = input.byte()?;
        let owner = if is_in_block && b"RYIUDTM".contains(&kind) { int32(input)? } else { 0 };
        let message = match kind {
            b'B' => {
                let (lsn, time, _xid) = (int64(input)?, int64(input)?, int32(input)?);
                Self::Begin(Lsn(lsn), time as i64)
            }
            b'C' => Self::Commit(commit(input)?),
            b'R' => Self::Relation(Description::read(input)?),
            b'I' => Self::Row(RowChange::read(Operation::Insert, input)?),
            b'U' => Self::Row(RowChange::read(Operation::Update, input)?),
            b'D' => Self::Row(RowChange::read(Operation::Delete, input)?),
            b'T' => {
                const RESTART_IDENTITY: u8 = 2;
                let (count, options) = (int32(input)?, input.byte()?);
                let tables = (0..count).map(|_| int32(input)).collect::<Result<_>>()?;
                Self::Truncate { tables, restart_identity: options & RESTART_IDENTITY != 0 }
            }
            b'M' => {
                let (flags, _lsn, prefix) = (input.byte()?, int64(input)?, string(input)?);
                counted(input)?;
                Self::Logical { is_transactional: flags & 1 != 0, prefix }
            }
            b'S' => {
                let (xid, _is_first) = (int32(input)?, input.byte()?);
                Self::StreamStart(xid)
            }
            b'E' => Self::StreamStop,
            b'c' => Self::StreamCommit(int32(input)?, commit(input)?),
            b'A' => Self::StreamAbort { xid: int32(input)?, subxid: int32(input)? },
            b'O' | b'Y' => return Ok((Self::Unused, owner)),
            _ => return Err(Error::Corrupt("unknown kind of pgoutput message")),
        };
        input.end().map(|()| (message, owner))
    }
}

impl Description {
    fn read(input: &mut Cursor) -> Result<Self> {
        let (oid, schema, name) = (int32(input)?, string(input)?, string(input)?);
        let is_identity_full = input.byte()? == b'f';
        let column = |input: &mut Cursor| {
            let (flags, name) = (input.byte()?, string(input)?.to_vec());
            let kind = ColumnType { oid: int32(input)?, modifier: int32(input)? as i32 };
            Ok(DescribedColumn { name, kind, is_key: flags & 1 != 0 })
        };
        let columns = (0..column_count(input)?).map(|_| column(input)).collect::<Result<_>>()?;
        let schema = if schema.is_empty() { b"pg_catalog" } else { schema };
        Ok(Self { oid, schema: schema.into(), name: name.into(), is_identity_full, columns })
    }
}

impl<'a> RowChange<'a> {
    fn read(operation: Operation, input: &mut Cursor<'a>) -> Result<Self> {
        let (table, label) = (int32(input)?, input.byte()?);
        let first = Some(Tuple::read(input)?);
        let (old, new) = match (operation, label) {
            (Operation::Insert | Operation::Update, b'N') => (None, first),
            (Operation::Delete, b'K' | b'O') => (first, None),
            (Operation::Update, b'K' | b'O') if input.byte()? == b'N' => {
                (first, Some(Tuple::read(input)?))
            }
            _ => return Err(Error::Corrupt("a change lacks a row that its operation needs")),
        };
        Ok(Self { operation, table, old, is_old_whole: label == b'O', new })
    }

    pub fn tuples(&self) -> impl Iterator<Item = Tuple<'a>> {
        self.old.into_iter().chain(self.new)
    }
}

impl<'a> Tuple<'a> {
    fn read(input: &mut Cursor<'a>) -> Result<Self> {
        let columns = column_count(input)?;
        let mut tuple = Self { columns, has_text: false, has_binary: false, bytes: input.0 };
        for _ in 0..columns {
            tuple.has_text |= input.0.first() == Some(&b't');
            tuple.has_binary |= input.0.first() == Some(&b'b');
            cell(input)?;
        }
        Ok(tuple)
    }

    pub fn cells(self) -> impl Iterator<Item = Cell<'a>> {
        let mut input = Cursor(self.bytes);
        (0..self.columns).map_while(move |_| cell(&mut input).ok())
    }
}

#[inline]
fn cell<'a>(input: &mut Cursor<'a>) -> Result<Cell<'a>> {
    match input.byte()? {
        b'n' => Ok(Cell::Null),
        b'u' => Ok(Cell::Unchanged),
        b't' | b'b' => counted(input).map(Cell::Value),
        _ => Err(Error::Corrupt("unknown kind of value in a row")),
    }
}

fn commit(input: &mut Cursor) -> Result<Commit> {
    let (_flags, mut commit) = (input.byte()?, Commit::default());
    (commit.lsn, commit.end_lsn) = (Lsn(int64(input)?), Lsn(int64(input)?));
    commit.time = int64(input)? as i64;
    if commit.end_lsn < commit.lsn {
        return Err(Error::Corrupt("a commit ends before it starts"));
    }
    Ok(commit)
}

fn column_count(input: &mut Cursor) -> Result<usize> {
    within("columns", u16::from_be_bytes(array(input)?).into(), COLUMNS)
}

#[inline]
fn array<const N: usize>(input: &mut Cursor) -> Result<[u8; N]> {
    let (first, rest) = input.0.split_first_chunk().ok_or(Error::Truncated)?;
    input.0 = rest;
    Ok(*first)
}

#[inline]
fn int32(input: &mut Cursor) -> Result<u32> {
    array(input).map(u32::from_be_bytes)
}

fn int64(input: &mut Cursor) -> Result<u64> {
    array(input).map(u64::from_be_bytes)
}

#[inline]
fn counted<'a>(input: &mut Cursor<'a>) -> Result<&'a [u8]> {
    let length = int32(input)?;
    input.take(length as usize)
}

fn string<'a>(input: &mut Cursor<'a>) -> Result<&'a [u8]> {
    let length = input.0.iter().position(|&byte| byte == 0).ok_or(Error::Truncated)?;
    input.take(length + 1).map(|terminated| &terminated[..length])
}
