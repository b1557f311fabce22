//! Sending the statements that write or find one row.

use pgmi_core::model::error::Result;
use pgmi_core::sql::{
    RelationMapping, Restriction, RowStatement, Statement, row_statement, values,
};
use pgmi_wire::Cell;

use super::pipeline::{Expect, StatementKey};
use super::writer::Writer;
use crate::pg::Reply;

/// Queues a statement on one row.
pub fn queue_row(
    writer: &mut Writer,
    mapping: &RelationMapping,
    kind: RowStatement,
    cells: &[Cell],
    expect: Expect,
) -> Result<()> {
    // This one does not name the table, and also runs after a rollback.
    if kind == RowStatement::ShowKey {
        writer.fix_settings(&mapping.fixed_settings)?;
    } else {
        writer.prepare_for(mapping)?;
    }
    let kind = if kind == RowStatement::Update && mapping.may_need_new_row(cells) {
        RowStatement::Replace
    } else {
        kind
    };
    let unchanged = if matches!(kind, RowStatement::Update | RowStatement::Replace) {
        mapping.unchanged_cells(cells)
    } else {
        Vec::new()
    };
    let is_checked_there = expect == Expect::Rows(1) && writer.leaves_counts_to_target(mapping);
    let (kind, expect) = match kind.of_one_row() {
        Some(checked) if is_checked_there => (checked, Expect::Anything),
        _ => (kind, expect),
    };
    // The server tries a generic plan for a statement that is kept, and that locks every partition.
    let key = (!mapping.table.exceeds_lock_table())
        .then_some(StatementKey::Row(mapping.id, kind, unchanged));
    let build = || row_statement(mapping, kind, cells);
    if let Some(restriction) = mapping.restriction()?.filter(|_| kind != RowStatement::ShowKey) {
        queue_restricted(writer, (mapping, &restriction), key, build, cells, expect)?;
    } else {
        let prepared = writer.pipeline().prepare_if_known_by(key, || {
            let statement = build();
            let types = if mapping.is_restricted {
                statement.harmless_types(mapping)
            } else {
                statement.types()
            };
            ((statement.sql, types), statement.parameters)
        })?;
        let values: Vec<_> = values(&prepared.parameters, cells).collect();
        writer.pipeline().send(&prepared.name, &values, !mapping.relation.text, expect)?;
    }
    if let Some((feed, access)) = writer.pipeline().feed().zip(kind.access()) {
        feed.push(mapping, access, std::iter::once(cells));
    }
    Ok(())
}

/// Runs one statement on one row now.
pub fn run(
    writer: &mut Writer,
    mapping: &RelationMapping,
    kind: RowStatement,
    cells: &[Cell],
) -> Result<Reply> {
    queue_row(writer, mapping, kind, cells, Expect::Anything)?;
    writer.finish()
}

/// Deletes the other rows that unique indexes have in the way of this one.
pub fn delete_collisions(
    writer: &mut Writer,
    mapping: &RelationMapping,
    cells: &[Cell],
) -> Result<()> {
    let statement = writer.unique_expressions(mapping)?.statement(mapping, cells);
    writer.prepare_for(mapping)?;
    if let Some(restriction) = mapping.restriction()? {
        return queue_restricted(
            writer,
            (mapping, &restriction),
            None,
            || statement,
            cells,
            Expect::Anything,
        );
    }
    let values: Vec<_> = values(&statement.parameters, cells).collect();
    let prepared = writer.pipeline().prepare_once((statement.sql.clone(), statement.types()))?;
    writer.pipeline().send(&prepared.name, &values, !mapping.relation.text, Expect::Anything)
}

/// With no `key`, the statement is not kept.
pub(super) fn queue_restricted(
    writer: &mut Writer,
    (mapping, restriction): (&RelationMapping, &Restriction),
    key: Option<StatementKey>,
    build: impl FnOnce() -> Statement,
    cells: &[Cell],
    expect: Expect,
) -> Result<()> {
    let build = || {
        let statement = build();
        (statement.stored_for_later(mapping), statement.parameters)
    };
    writer.pipeline().store(restriction, expect, |pipeline, place| {
        let prepared = pipeline.prepare_if_known_by(key, build)?;
        let values: Vec<Option<&[u8]>> = values(&prepared.parameters, cells).chain(place).collect();
        pipeline.send(&prepared.name, &values, !mapping.relation.text, Expect::Anything)?;
        Ok(values.iter().flatten().map(|value| value.len()).sum())
    })
}
