//! Emptying tables: by TRUNCATE, or by DELETE where the server refuses that.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::dialect::{Dialect, IdentityColumns};
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::sql::{Restriction, TargetTable};

use super::code;
use super::dialect::read_dialects;
use super::writer::Writer;
use crate::pg::{Transaction, restricted};

/// How tables were emptied.
#[derive(PartialEq)]
pub enum Emptied {
    Truncated,
    Deleted,
}

/// Empties tables, inside a transaction. TRUNCATE refuses a table that another one refers to.
pub fn empty(
    writer: &mut Writer,
    tables: &[Arc<TargetTable>],
    identity: IdentityColumns,
) -> Result<Emptied> {
    tables.iter().try_for_each(|table| writer.note_written(table))?;
    writer.fix_settings(&[])?;
    writer.finish()?;
    let named: Vec<(String, &Dialect)> =
        tables.iter().map(|table| (table.own_rows(), &table.dialect)).collect();
    // Only a trigger runs code here. Tables that refer to each other must be truncated together, so as one role.
    let restrictions = tables
        .iter()
        .map(|table| if table.observes_order() { table.restriction(|_| true) } else { Ok(None) });
    let restrictions: Vec<Option<Restriction>> = restrictions.collect::<Result<_>>()?;
    let role = restrictions
        .iter()
        .flatten()
        .next()
        .map(|own| Restriction { forced_table: None, ..own.clone() });
    let is_one_role = restrictions
        .iter()
        .flatten()
        .all(|own| Some(own.role) == role.as_ref().map(|first| first.role));
    let truncate = |writer: &mut Writer, statements: Vec<String>| {
        writer.attempt(|writer| {
            statements
                .iter()
                .try_for_each(|statement| execute_under(writer, role.as_ref(), statement))
        })
    };
    let delete = |writer: &mut Writer| {
        tables.iter().zip(&restrictions).try_for_each(|(table, restriction)| {
            execute_under(
                writer,
                restriction.as_ref(),
                &format!("DELETE FROM {}", table.own_rows()),
            )
        })
    };
    truncate_or_delete(
        writer,
        Dialect::truncate(&named, identity).filter(|_| is_one_role),
        truncate,
        delete,
    )
}

/// Empties tables one by one, for a transaction that replays DDL and so has no writer at hand.
pub fn empty_each(tables: &[TargetOid], target: &mut Transaction) -> Result<()> {
    let mut dialects = read_dialects(tables, target)?;
    let names: Vec<(TargetOid, String)> = target.column(bind!(
        "SELECT json_build_array(oid::int8, concat(CASE relkind WHEN 'r' THEN 'ONLY ' END, oid::regclass)) \
         FROM pg_class WHERE oid = ANY ($1)",
        tables
    ))?;
    for (oid, name) in names {
        let dialect = dialects.remove(&oid).unwrap_or_default();
        truncate_or_delete(
            target,
            Dialect::truncate(&[(name.clone(), &dialect)], IdentityColumns::Continue),
            |target, statements| target.attempt(|target| code::execute_on(oid, statements, target)),
            |target| code::execute_on(oid, vec![format!("DELETE FROM {name}")], target),
        )?;
    }
    Ok(())
}

/// The server refuses to truncate a table that another one refers to, or that has trigger events waiting. A table's
/// owner may also lack the right to truncate the other tables of the statement.
fn truncate_or_delete<T>(
    target: &mut T,
    statements: Option<Vec<String>>,
    truncate: impl FnOnce(&mut T, Vec<String>) -> Result<Result<()>>,
    delete: impl FnOnce(&mut T) -> Result<()>,
) -> Result<Emptied> {
    if let Some(statements) = statements {
        match truncate(target, statements)? {
            Err(error)
                if error.is_any_of(&[SqlState::FEATURE_NOT_SUPPORTED, SqlState::OBJECT_IN_USE]) => {
            }
            Err(error) if restricted::lacks_privilege(&error) => {}
            outcome => return outcome.map(|()| Emptied::Truncated),
        }
    }
    delete(target).map(|()| Emptied::Deleted)
}

fn execute_under(
    writer: &mut Writer,
    restriction: Option<&Restriction>,
    statement: &str,
) -> Result<()> {
    match restriction {
        Some(restriction) => writer
            .pipeline()
            .store_plain(restriction, statement)
            .and_then(|()| writer.finish().map(drop)),
        None => writer.execute(statement).map(drop),
    }
}
