//! Writing to a table whose code must not run as pgmi's role.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::{self, ident};
use pgmi_core::sql::{RelationMapping, copy_data};
use pgmi_wire::Rows;

use super::pipeline::Expect;
use super::writer::Writer;

const LOADED: &str = "pg_temp.pgmi_loaded";
/// No mapping has this id.
const COPY_ID: u64 = u64::MAX - 3;

/// Runs statements that write to the mapping's table, and that read these temporary tables.
pub fn execute_on(
    writer: &mut Writer,
    mapping: &RelationMapping,
    statements: &[String],
    read: &[&str],
) -> Result<()> {
    writer.prepare_for(mapping)?;
    let Some(restriction) = mapping.restriction()? else {
        return writer.execute(&statements.join("; ")).map(drop);
    };
    writer.queue_query(
        bind!(format!("GRANT SELECT ON {} TO PUBLIC", sql::list(read))),
        Expect::Anything,
    )?;
    statements
        .iter()
        .try_for_each(|statement| writer.pipeline().store_plain(&restriction, statement))?;
    // The code of a later table may be another role's.
    writer.queue_query(
        bind!(format!("REVOKE SELECT ON {} FROM PUBLIC", sql::list(read))),
        Expect::Anything,
    )?;
    writer.finish().map(drop)
}

/// COPY cannot run inside a function, so the rows wait in a temporary table.
pub(super) fn load_restricted(
    writer: &mut Writer,
    mapping: &RelationMapping,
    rows: &Rows,
) -> Result<()> {
    writer.prepare_for(mapping)?;
    let columns =
        sql::list(mapping.assigned().map(|at| format!("c{at} {}", mapping.staged_type(at))));
    writer.queue_query(
        bind!(format!("CREATE TEMPORARY TABLE {LOADED} ({columns})")),
        Expect::Anything,
    )?;
    let format = if mapping.relation.text { "text" } else { "binary" };
    writer.pipeline().start_copy(
        &format!("COPY {LOADED} FROM STDIN (FORMAT {format})"),
        COPY_ID,
        !mapping.relation.text,
    )?;
    writer.pipeline().write_copy(&copy_data(mapping, rows))?;
    writer.finish()?;
    writer.pipeline().feed().into_iter().for_each(|feed| feed.push_copied(mapping, rows));
    let insert = format!(
        "INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {LOADED}",
        mapping.table.name.quoted(),
        sql::list(mapping.assigned().map(|at| ident(&mapping.column(at).name))),
        sql::list(mapping.assigned().map(|at| mapping.unstaged(at, format!("c{at}"))))
    );
    execute_on(writer, mapping, &[insert], &[LOADED])?;
    writer.queue_query(bind!(format!("DROP TABLE {LOADED}")), Expect::Anything)
}
