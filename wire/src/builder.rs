use crate::column::ColumnData;
use crate::error::{Error, Result};
use crate::limits::{BATCH_BYTES, BATCH_ROWS};
use crate::{Cell, Operation, Relation, Row};

/// Collects the rows of one batch, column by column.
pub struct BatchBuilder {
    relation_id: u32,
    operation: Operation,
    pub(crate) columns: Vec<ColumnData>,
    /// Runs of rows by the (sub)transaction that made them.
    pub(crate) owners: Vec<(u32, usize)>,
    rows: usize,
    bytes: usize,
    row_is_open: bool,
}

impl BatchBuilder {
    pub fn new(relation_id: u32, relation: &Relation, operation: Operation) -> Self {
        let columns = operation.cells(relation).map(|column| ColumnData::new(column.layout));
        Self {
            relation_id,
            operation,
            columns: columns.collect(),
            owners: Vec::new(),
            rows: 0,
            bytes: 0,
            row_is_open: false,
        }
    }

    /// Adds the row for which `fill` pushes one cell to each column, and returns its size as
    /// binary COPY. If `fill` unwinds, none of the row is kept. `owner` is 0 outside a streamed block.
    #[inline]
    pub fn push_row(&mut self, owner: u32, fill: impl FnOnce(&mut [ColumnData])) -> usize {
        self.discard_open_row();
        self.row_is_open = true;
        fill(&mut self.columns);
        self.row_is_open = false;
        self.rows += 1;
        match self.owners.last_mut() {
            Some((xid, rows)) if *xid == owner => *rows += 1,
            _ => self.owners.push((owner, 1)),
        }
        let values: usize = self.columns.iter().map(ColumnData::value_bytes).sum();
        let bytes = values + self.rows * (2 + 4 * self.columns.len());
        bytes - std::mem::replace(&mut self.bytes, bytes)
    }

    /// Adds a row of binary COPY, as an insert outside a streamed block.
    pub fn push_copy_tuple(&mut self, tuple: &[u8]) -> Result<()> {
        let cells = Row(tuple).cells();
        let fits = |(cell, column): (Cell, &ColumnData)| match cell {
            Cell::Value(value) => column.int_width == 0 || column.int_width == value.len(),
            other => other == Cell::Null,
        };
        if cells.clone().count() != self.width() || !cells.clone().zip(&self.columns).all(fits) {
            return Err(Error::Corrupt("a row does not fit its relation"));
        }
        self.push_row(0, |columns| {
            columns.iter_mut().zip(cells).for_each(|(column, cell)| column.push_cell(cell))
        });
        Ok(())
    }

    pub fn relation_id(&self) -> u32 {
        self.relation_id
    }

    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The number of cells in a row.
    pub fn width(&self) -> usize {
        self.columns.len()
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The size of the rows as binary COPY.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.rows >= BATCH_ROWS || self.bytes >= BATCH_BYTES
    }

    #[inline]
    pub(crate) fn discard_open_row(&mut self) {
        if std::mem::take(&mut self.row_is_open) {
            self.columns.iter_mut().for_each(|column| column.truncate(self.rows));
        }
    }

    pub(crate) fn clear(&mut self) {
        self.columns.iter_mut().for_each(|column| column.truncate(0));
        self.owners.clear();
        (self.rows, self.bytes) = (0, 0);
    }
}

/// Collects one relation's changes of any operation, in their order.
pub struct MixedBuilder {
    relation_id: u32,
    /// By operation.
    pub(crate) parts: [Option<BatchBuilder>; 3],
    pub(crate) runs: Vec<(Operation, usize)>,
    rows: usize,
    bytes: usize,
}

impl MixedBuilder {
    pub fn new(relation_id: u32) -> Self {
        Self { relation_id, parts: [None, None, None], runs: Vec::new(), rows: 0, bytes: 0 }
    }

    /// As `BatchBuilder::push_row`.
    #[inline]
    pub fn push_row(
        &mut self,
        relation: &Relation,
        operation: Operation,
        owner: u32,
        fill: impl FnOnce(&mut [ColumnData]),
    ) -> usize {
        let new = || BatchBuilder::new(self.relation_id, relation, operation);
        let bytes = self.parts[operation as usize].get_or_insert_with(new).push_row(owner, fill);
        match self.runs.last_mut() {
            Some((last, rows)) if *last == operation => *rows += 1,
            _ => self.runs.push((operation, 1)),
        }
        self.rows += 1;
        self.bytes += bytes;
        bytes
    }

    pub fn relation_id(&self) -> u32 {
        self.relation_id
    }

    /// The operation of the last rows, and how many have had it in a row.
    pub fn last_run(&self) -> Option<(Operation, usize)> {
        self.runs.last().copied()
    }

    /// Whether an operation comes back after another, so that a batch for each would lose the order.
    pub fn is_interleaved(&self) -> bool {
        self.runs.len() > self.parts.iter().flatten().filter(|part| part.rows > 0).count()
    }

    /// For each operation, the number of cells in a row and the size of the rows.
    pub fn part_sizes(&self) -> [(usize, usize); 3] {
        self.parts.each_ref().map(|part| part.as_ref().map_or((0, 0), |p| (p.width(), p.bytes)))
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The size of the rows as binary COPY.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.rows >= BATCH_ROWS || self.bytes >= BATCH_BYTES
    }

    pub(crate) fn clear(&mut self) {
        self.parts.iter_mut().flatten().filter(|part| part.rows > 0).for_each(BatchBuilder::clear);
        self.runs.clear();
        (self.rows, self.bytes) = (0, 0);
    }
}
