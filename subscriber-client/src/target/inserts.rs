//! Inserted rows: by COPY, or by statements if they are too few to repay its round trips.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::{self, ident};
use pgmi_core::plan::InsertMethod;
use pgmi_core::plan::load_order::in_load_order;
use pgmi_core::sql::{RelationMapping, RowSet, RowStatement, SetWrite, copy_data};
use pgmi_wire::{Cell, Operation, Rows};

use super::pipeline::{Expect, SetKind};
use super::set_sender::{self, Answer};
use super::writer::Writer;
use super::{restricted_writes, rows};

/// Binary COPY buffers 1,000 rows whatever their size, so a statement ends after this much.
const COPY_BYTES: usize = 64 << 20;
/// Making the temporary table for a restricted load costs as much as this many statements.
const MIN_STAGED_ROWS: usize = 200;
/// The rows of a statement wait in memory on both sides, so one takes no more once it has this much.
const STATEMENT_BYTES: usize = 1 << 20;

/// For the stream's rows. An AFTER trigger runs at the end of its statement, and must not see later rows.
pub fn insert(writer: &mut Writer, mapping: &RelationMapping, rows: &Rows) -> Result<()> {
    if let Some(sorted) = in_load_order(mapping, rows) {
        log::debug!(
            "loading {} rows into {} in the order of an index",
            rows.len(),
            mapping.table.name
        );
        return load(writer, mapping, &sorted);
    }
    if !mapping.table.triggers.is_some_and(|triggers| triggers.after_insert) {
        return load(writer, mapping, rows);
    }
    let mut cells = Vec::new();
    for row in rows.iter() {
        if mapping.table.has_rules {
            let mut alone = Rows::default();
            alone.push_row(row);
            load(writer, mapping, &alone)?;
            writer.finish()?;
        } else {
            mapping.spread(Operation::Insert, row, &mut cells);
            rows::queue_row(writer, mapping, RowStatement::Insert, &cells, Expect::Anything)?;
        }
    }
    Ok(())
}

/// With as few statements as it can.
pub fn load(writer: &mut Writer, mapping: &RelationMapping, rows: &Rows) -> Result<()> {
    let bytes = rows.copy_tuples().len();
    let method = match writer.cheapest_insert(mapping, rows) {
        _ if mapping.assigned().next().is_none() => InsertMethod::EachRow,
        _ if mapping.is_restricted
            && (rows.len() >= MIN_STAGED_ROWS || bytes > STATEMENT_BYTES) =>
        {
            return restricted_writes::load_restricted(writer, mapping, rows);
        }
        _ if mapping.is_restricted => InsertMethod::EachRow,
        // COPY, like PostgreSQL's own apply, leaves rules out.
        _ if writer.is_copying(mapping) || mapping.table.has_rules || bytes > COPY_BYTES => {
            InsertMethod::Copy
        }
        cheapest => cheapest,
    };
    if method == InsertMethod::Copy {
        return copy(writer, mapping, rows);
    }
    let mut cells = Vec::new();
    let mut set = RowSet::new(mapping);
    for row in rows.iter() {
        mapping.spread(Operation::Insert, row, &mut cells);
        if method == InsertMethod::Set {
            set.push(cells.iter().copied(), "");
        } else {
            rows::queue_row(writer, mapping, RowStatement::Insert, &cells, Expect::Anything)?;
        }
    }
    let rows: Vec<&[Cell]> = set.rows().collect();
    let Some(&first) = rows.first() else { return Ok(()) };
    let statement = SetWrite::Insert.statement(mapping, first, None);
    let kind = SetKind::Write(SetWrite::Insert);
    rows.chunks(rows.len().div_ceil(1 + bytes / STATEMENT_BYTES)).try_for_each(|piece| {
        set_sender::send_set(
            writer,
            mapping,
            Some(kind.clone()),
            &statement,
            piece,
            Answer::Anything,
        )
        .map(drop)
    })
}

fn copy(writer: &mut Writer, mapping: &RelationMapping, rows: &Rows) -> Result<()> {
    let open = writer.pipeline().open_copy();
    if open.is_none_or(|copy| copy.mapping != mapping.id || copy.bytes > COPY_BYTES) {
        start_copy(writer, mapping)?;
    }
    writer.pipeline().feed().into_iter().for_each(|feed| feed.push_copied(mapping, rows));
    writer.pipeline().write_copy(&copy_data(mapping, rows))
}

fn start_copy(writer: &mut Writer, mapping: &RelationMapping) -> Result<()> {
    writer.prepare_for(mapping)?;
    let is_binary = !mapping.relation.text;
    if is_binary {
        guard_types(writer, mapping)?;
    }
    let statement = format!(
        "COPY {} ({}) FROM STDIN (FORMAT {})",
        mapping.table.name.quoted(),
        sql::list(mapping.assigned().map(|index| ident(&mapping.column(index).name))),
        if is_binary { "binary" } else { "text" }
    );
    writer.pipeline().start_copy(&statement, mapping.id, is_binary)
}

/// Binary COPY would load garbage into a column whose type was changed since it was looked up.
/// The statement's lock keeps the types as they are until the transaction ends.
fn guard_types(writer: &mut Writer, mapping: &RelationMapping) -> Result<()> {
    if !mapping.table.dialect.stores_rows_in_relation() {
        writer.queue_query(
            bind!(format!("SELECT FROM {} WHERE false", mapping.table.own_rows())),
            Expect::Anything,
        )?;
    }
    let types: String = rows::run(writer, mapping, RowStatement::Guard, &[])?.get(0)?;
    if types == sql::join(mapping.assigned().map(|index| mapping.column(index).type_oid), " ") {
        return Ok(());
    }
    Err(mapping.table.changed())
}
