//! Inserted rows: by COPY, or by statements if they are few.

use pgmi_wire::{Operation, Rows};

use super::Writer;
use crate::model::error::Result;
use crate::model::sql::{self, ident};
use crate::pg::bind;
use crate::target::copy_format::copy_data;
use crate::target::{Expect, Kind, RelationMapping, RowSet};

/// Binary COPY buffers 1,000 rows whatever their size, so a statement ends after this much.
const COPY_BYTES: usize = 64 << 20;
/// Fewer rows than this go as statements, which need no round trips of their own.
const MIN_COPIED: usize = 12;
/// Fewer than this go as one statement, if their columns can be arrays.
const MIN_COPIED_OVER_SET: usize = 200;
const MAX_INSERT_SET_BYTES: usize = 1 << 20;

impl Writer {
    /// For the stream's rows. An AFTER trigger runs at the end of its statement, and must not see later rows.
    pub fn insert(&mut self, mapping: &RelationMapping, rows: &Rows) -> Result<()> {
        if !mapping.table.triggers.is_some_and(|triggers| triggers.after_insert) {
            return self.load(mapping, rows);
        }
        let mut cells = Vec::new();
        for row in rows.iter() {
            if mapping.table.has_rules {
                let mut alone = Rows::default();
                alone.push_row(row);
                self.load(mapping, &alone)?;
                self.finish()?;
            } else {
                mapping.spread(Operation::Insert, row, &mut cells);
                self.queue_row(mapping, Kind::Insert, &cells, Expect::Anything)?;
            }
        }
        Ok(())
    }

    /// With as few statements as it can.
    pub fn load(&mut self, mapping: &RelationMapping, rows: &Rows) -> Result<()> {
        let continues_copy =
            self.pipeline.open_copy().is_some_and(|copy| copy.mapping == mapping.id);
        let (bytes, has_columns) = (rows.copy_tuples().len(), mapping.assigned().next().is_some());
        let suits_set = (2..MIN_COPIED_OVER_SET).contains(&rows.len())
            && bytes <= MAX_INSERT_SET_BYTES
            && !continues_copy
            && mapping.rules.is_some()
            && mapping.takes_arrays();
        // COPY, like PostgreSQL's own apply, leaves rules out.
        let suits_copy = rows.len() >= MIN_COPIED
            || bytes > COPY_BYTES
            || continues_copy
            || mapping.table.has_rules;
        // Making the temporary table costs as much as this many statements.
        let is_few = rows.len() < MIN_COPIED_OVER_SET && bytes <= MAX_INSERT_SET_BYTES;
        if has_columns && mapping.is_restricted && !is_few {
            return self.load_restricted(mapping, rows);
        }
        if has_columns && suits_copy && !suits_set && !mapping.is_restricted {
            return self.copy(mapping, rows);
        }
        let (mut cells, mut set) = (Vec::new(), RowSet::new(mapping));
        for row in rows.iter() {
            mapping.spread(Operation::Insert, row, &mut cells);
            if has_columns && suits_set {
                set.push(cells.iter().copied(), "");
            } else {
                self.queue_row(mapping, Kind::Insert, &cells, Expect::Anything)?;
            }
        }
        self.insert_set(mapping, &set)
    }

    fn copy(&mut self, mapping: &RelationMapping, rows: &Rows) -> Result<()> {
        let open = self.pipeline.open_copy();
        if open.is_none_or(|copy| copy.mapping != mapping.id || copy.bytes > COPY_BYTES) {
            self.start_copy(mapping)?;
        }
        self.pipeline.write_copy(&copy_data(mapping, rows))
    }

    fn start_copy(&mut self, mapping: &RelationMapping) -> Result<()> {
        self.turn_to(mapping)?;
        let is_binary = !mapping.relation.text;
        if is_binary {
            self.guard_types(mapping)?;
        }
        let statement = format!(
            "COPY {} ({}) FROM STDIN (FORMAT {})",
            mapping.table.name.quoted(),
            sql::list(mapping.assigned().map(|index| ident(&mapping.column(index).name))),
            if is_binary { "binary" } else { "text" }
        );
        self.pipeline.start_copy(&statement, mapping.id, is_binary)
    }

    /// Binary COPY would load garbage into a column whose type was changed since it was looked up.
    /// The statement's lock keeps the types as they are until the transaction ends.
    fn guard_types(&mut self, mapping: &RelationMapping) -> Result<()> {
        if mapping.table.is_of_citus() {
            self.queue_query(
                bind!(format!("SELECT FROM {} WHERE false", mapping.table.own_rows())),
                Expect::Anything,
            )?;
        }
        let types: String = self.run(mapping, Kind::Guard, &[])?.get(0)?;
        if types == sql::join(mapping.assigned().map(|index| mapping.column(index).type_oid), " ") {
            return Ok(());
        }
        Err(mapping.table.changed())
    }
}
