//! MULTI_INSERT, MULTI_UPDATE and MULTI_DELETE: rows of one relation, stored by column.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::builder::BatchBuilder;
use crate::codec::block::Compressor;
use crate::codec::{self, Reader, Writer, ints};
use crate::column::{ColumnData, NULL, UNCHANGED, VALUE};
use crate::cursor::{Cursor, Put, within};
use crate::error::{Error, Result};
use crate::limits::{BATCH_CELLS, BATCH_ROWS, TYPED_BATCH_BYTES};
use crate::message::kind;
use crate::rows::LoneRow;
use crate::{Cell, Column, Relation, Rows};

/// What a batch does with its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operation {
    /// A row holds a cell for each column.
    Insert,
    /// A row holds the new cell of each column, then the old cell of each key column.
    Update,
    /// A row holds a cell for each key column.
    Delete,
}

impl Operation {
    pub(crate) const ALL: [Self; 3] = [Self::Insert, Self::Update, Self::Delete];

    pub(crate) fn message_kind(self) -> u8 {
        [kind::INSERT, kind::UPDATE, kind::DELETE][self as usize]
    }

    /// The column of each cell in a row.
    pub fn cells(self, relation: &Relation) -> impl Iterator<Item = &Column> + Clone {
        let new = relation.columns.iter().filter(move |_| self != Self::Delete);
        new.chain(relation.key_columns().filter(move |_| self != Self::Insert))
    }
}

/// Rows of one table, still compressed. Cloning is cheap.
#[derive(Debug, Clone)]
pub struct Batch {
    relation: Arc<Relation>,
    operation: Operation,
    rows: usize,
    pub(crate) encoded: Bytes,
    contents_offset: usize,
}

/// How one column of a batch was encoded.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ColumnReport {
    /// The column's name.
    pub name: String,
    /// The codecs, outermost first, for people to read.
    pub codec: String,
    /// The column's size in the stream.
    pub bytes: usize,
}

pub(crate) fn write(builder: &BatchBuilder, compressor: &mut Compressor, out: &mut Vec<u8>) {
    out.put_uint(builder.relation_id().into());
    out.put_count(builder.rows());
    write_contents(
        builder,
        &mut Writer::new(out, compressor, builder.bytes() <= TYPED_BATCH_BYTES),
    );
}

/// The owners and the columns.
pub(crate) fn write_contents(builder: &BatchBuilder, writer: &mut Writer) {
    let owners = match builder.owners.as_slice() {
        [(0, _)] => &[],
        owners => owners,
    };
    writer.out.put_count(owners.len());
    ints::write(&owners.iter().map(|&(xid, _)| xid.into()).collect::<Vec<_>>(), writer);
    ints::write(&owners.iter().map(|&(_, rows)| rows as i64).collect::<Vec<_>>(), writer);
    for (index, column) in builder.columns.iter().enumerate() {
        column.write(&builder.columns[..index], writer);
    }
}

impl Batch {
    pub(crate) fn read(
        operation: Operation,
        input: &mut Cursor,
        encoded: Bytes,
        relation: impl Fn(u32) -> Result<Arc<Relation>>,
    ) -> Result<Self> {
        let relation = relation(input.id()?)?;
        let rows = input.count("rows in a batch", BATCH_ROWS)?;
        within(
            "cells in a batch",
            (rows * operation.cells(&relation).count()) as u64,
            BATCH_CELLS,
        )?;
        let contents_offset = encoded.len() - input.0.len();
        Ok(Self { relation, operation, rows, encoded, contents_offset })
    }

    /// The table, in the shape that these rows have.
    pub fn relation(&self) -> &Arc<Relation> {
        &self.relation
    }

    /// What the batch does with its rows.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Decompresses the rows.
    pub fn decode(&self) -> Result<Rows> {
        self.decode_lone_row().map_or_else(|| self.decode_with(false, |_, _, _| {}), Ok)
    }

    /// Small transactions are mostly batches of one row, for which building columns would take most
    /// of the time. `None` leaves a batch, and any error in it, to the general path.
    fn decode_lone_row(&self) -> Option<Rows> {
        let [0, contents @ ..] = &self.encoded[self.contents_offset..] else { return None };
        if self.rows != 1 {
            return None;
        }
        let reader = &mut Reader::new(contents, false);
        let columns = self.operation.cells(&self.relation);
        let mut row = LoneRow::new(columns.clone().count(), contents.len());
        for column in columns {
            match (reader.input.byte().ok()?, column.layout.int_width()) {
                (NULL, _) => row.push(Cell::Null),
                (UNCHANGED, _) => row.push(Cell::Unchanged),
                (VALUE, Some(width)) => {
                    row.push(Cell::Value(&reader.input.int().ok()?.to_be_bytes()[8 - width..]));
                }
                (VALUE, None) => row.push(Cell::Value(codec::bytes::read(1, reader).ok()?.data())),
                _ => return None,
            }
        }
        reader.input.end().ok().map(|()| row.finish())
    }

    /// The codec and size of each column. This decodes the batch, so it checks it too.
    pub fn report(&self) -> Result<Vec<ColumnReport>> {
        let mut reports = Vec::new();
        self.decode_with(true, |column, codec, bytes| {
            reports.push(ColumnReport { name: column.name.clone(), codec, bytes });
        })?;
        Ok(reports)
    }

    fn decode_with(
        &self,
        name_codecs: bool,
        report: impl FnMut(&Column, String, usize),
    ) -> Result<Rows> {
        let reader = &mut Reader::new(&self.encoded[self.contents_offset..], name_codecs);
        let rows = read_contents(self.operation.cells(&self.relation), self.rows, reader, report)?;
        reader.input.end().map(|()| rows)
    }
}

pub(crate) fn read_contents<'a>(
    described: impl Iterator<Item = &'a Column>,
    rows: usize,
    reader: &mut Reader,
    mut report: impl FnMut(&Column, String, usize),
) -> Result<Rows> {
    let owners = read_owners(rows, reader)?;
    reader.take_codec_names();
    let mut columns: Vec<ColumnData> = Vec::new();
    for column in described {
        let before = reader.input.0.len();
        let data = ColumnData::read(column.layout, rows, &columns, reader)?;
        columns.push(data);
        report(column, reader.take_codec_names(), before - reader.input.0.len());
    }
    Ok(Rows::transpose(&columns, rows, owners))
}

fn read_owners(rows: usize, reader: &mut Reader) -> Result<Vec<(u32, Range<usize>)>> {
    const MISMATCH: Error = Error::Corrupt("a batch's owners do not match its rows");
    let runs = reader.input.count("owners in a batch", rows)?;
    if runs == 0 {
        return Ok(vec![(0, 0..rows)]);
    }
    let (xids, lengths) = (ints::read(runs, reader)?, ints::read(runs, reader)?);
    let mut owners = Vec::with_capacity(runs);
    let mut end = 0;
    for (xid, length) in xids.into_iter().zip(lengths) {
        let start = end;
        end += usize::try_from(length).ok().filter(|&length| length <= rows).ok_or(MISMATCH)?;
        owners.push((u32::try_from(xid).map_err(|_| MISMATCH)?, start..end));
    }
    if end == rows { Ok(owners) } else { Err(MISMATCH) }
}
