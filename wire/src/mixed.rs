//! MULTI_CHANGE: inserts, updates and deletes of one relation, in their order.

use std::sync::Arc;

use bytes::Bytes;

use crate::builder::{BatchBuilder, MixedBuilder};
use crate::codec::block::{Compression, Compressor};
use crate::codec::{Reader, Writer, ints};
use crate::cursor::{Cursor, Put, within};
use crate::error::Result;
use crate::limits::{BATCH_CELLS, BATCH_ROWS, TYPED_BATCH_BYTES};
use crate::{Column, ColumnReport, Operation, Relation, Row, Rows, batch};

/// Changes to one table, of more than one operation, still compressed. Cloning is cheap. Only a
/// decoder from [`Decoder::with_mixed_batches`](crate::Decoder::with_mixed_batches) gives these.
#[derive(Debug, Clone)]
pub struct MixedBatch {
    relation_id: u32,
    relation: Arc<Relation>,
    rows: usize,
    pub(crate) encoded: Bytes,
    contents_offset: usize,
}

/// Decoded rows, each with its operation.
#[derive(Debug, Clone, Default)]
pub struct RowChanges {
    rows: Rows,
    /// One for each row, or one for all.
    operations: Vec<Operation>,
}

pub(crate) fn write(builder: &MixedBuilder, compressor: &mut Compressor, out: &mut Vec<u8>) {
    out.put_uint(builder.relation_id().into());
    out.put_count(builder.rows());
    let writer = &mut Writer::new(out, compressor, builder.bytes() <= TYPED_BATCH_BYTES);
    let runs = builder.runs.iter();
    let operations =
        runs.flat_map(|&(operation, rows)| std::iter::repeat_n(operation as i64, rows));
    ints::write(&operations.collect::<Vec<_>>(), writer);
    for part in builder.parts.iter().flatten().filter(|part| part.rows() > 0) {
        batch::write_contents(part, writer);
    }
}

impl MixedBatch {
    pub(crate) fn read(
        input: &mut Cursor,
        encoded: Bytes,
        relation: impl Fn(u32) -> Result<Arc<Relation>>,
    ) -> Result<Self> {
        let relation_id = input.id()?;
        let (relation, rows) =
            (relation(relation_id)?, input.count("rows in a batch", BATCH_ROWS)?);
        let contents_offset = encoded.len() - input.0.len();
        Ok(Self { relation_id, relation, rows, encoded, contents_offset })
    }

    /// The table, with the columns that these rows have.
    pub fn relation(&self) -> &Arc<Relation> {
        &self.relation
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Decompresses the rows.
    pub fn decode(&self) -> Result<RowChanges> {
        self.decode_with(false, |_, _, _| {})
    }

    /// The codec and size of each column: the inserts' first, then the updates' and the deletes'.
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
        mut report: impl FnMut(&Column, String, usize),
    ) -> Result<RowChanges> {
        let reader = &mut Reader::new(&self.encoded[self.contents_offset..], name_codecs);
        let order = ints::read_below(self.rows, Operation::ALL.len() as u8, reader)?;
        let (mut parts, mut cells) = (<[Rows; 3]>::default(), 0);
        for (operation, part) in Operation::ALL.into_iter().zip(&mut parts) {
            let rows = order.iter().filter(|&&code| code == operation as u8).count();
            let columns = operation.cells(&self.relation);
            cells += rows * columns.clone().count();
            within("cells in a batch", cells as u64, BATCH_CELLS)?;
            if rows > 0 {
                *part = batch::read_contents(columns, rows, reader, &mut report)?;
            }
        }
        reader.input.end()?;
        let operations = order.iter().map(|&code| Operation::ALL[usize::from(code)]).collect();
        Ok(RowChanges { rows: Rows::interleave(&parts, &order), operations })
    }

    /// The same changes as messages of version 1: a batch for each run of one operation.
    pub(crate) fn split(&self) -> Result<Bytes> {
        let changes = self.decode()?;
        let mut builders =
            Operation::ALL.map(|op| BatchBuilder::new(self.relation_id, &self.relation, op));
        let mut compressor = Compressor::new(Compression::None, 1);
        let (mut messages, mut body) = (Vec::new(), Vec::new());
        let mut rows = changes.iter().zip(changes.rows.owner_of_each()).peekable();
        while let Some(((operation, row), owner)) = rows.next() {
            let builder = &mut builders[operation as usize];
            builder.push_row(owner, |columns| {
                columns
                    .iter_mut()
                    .zip(row.cells())
                    .for_each(|(column, cell)| column.push_cell(cell));
            });
            if rows.peek().is_none_or(|((next, _), _)| *next != operation) {
                batch::write(builder, &mut compressor, &mut body);
                messages.push(operation.message_kind());
                messages.put_bytes(&body);
                body.clear();
                builder.clear();
            }
        }
        Ok(messages.into())
    }
}

impl RowChanges {
    /// Rows that all have one operation, as those of a [`Batch`](crate::Batch) do.
    pub fn of(operation: Operation, rows: Rows) -> Self {
        Self { rows, operations: vec![operation] }
    }

    /// The rows without their operations.
    pub fn rows(&self) -> &Rows {
        &self.rows
    }

    /// The operation, if all rows have the same one.
    pub fn only_operation(&self) -> Option<Operation> {
        let (first, rest) = self.operations.split_first()?;
        rest.iter().all(|operation| operation == first).then_some(*first)
    }

    /// The change at `index`.
    pub fn get(&self, index: usize) -> Option<(Operation, Row<'_>)> {
        let operation = self.operations.get(index).or(self.operations.first())?;
        Some((*operation, self.rows.get(index)?))
    }

    /// The changes, in the order in which the source made them.
    pub fn iter(&self) -> impl Iterator<Item = (Operation, Row<'_>)> + Clone {
        self.operations.iter().copied().cycle().zip(self.rows.iter())
    }

    /// As [`Rows::retain_owners`].
    pub fn retain_owners(&mut self, keep: impl Fn(u32) -> bool) {
        if self.operations.len() > 1 {
            let mut owners = self.rows.owner_of_each();
            self.operations.retain(|_| owners.next().is_none_or(&keep));
        }
        self.rows.retain_owners(keep);
    }

    #[doc(hidden)]
    pub fn push(&mut self, operation: Operation, row: Row) {
        self.push_operation(operation);
        self.rows.push_row(row);
    }

    #[doc(hidden)]
    pub fn push_cells<'a>(
        &mut self,
        operation: Operation,
        cells: impl IntoIterator<Item = crate::Cell<'a>>,
    ) {
        self.push_operation(operation);
        self.rows.push_cells(cells);
    }

    fn push_operation(&mut self, operation: Operation) {
        let shared = self.operations.first().copied().unwrap_or(operation);
        self.operations.resize(self.rows.len(), shared);
        self.operations.push(operation);
    }
}
