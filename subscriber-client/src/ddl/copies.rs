//! Which copies a DDL statement makes void, so that they start again.

use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::tables::{TableRecord, TableSet};

use super::before::Before;
use super::command::Command;
use super::outcome;
use crate::pg::{Connection, Transaction};

/// The new tables that are attached under a root which has no record yet. That root's first copy
/// would take their rows for someone else's.
pub(super) fn attached_to_unknown_root(
    tables: &TableSet,
    before: &Before,
    target: &mut Connection,
) -> Result<Vec<SourceOid>> {
    let moved = outcome::family(before.partition.as_slice(), &[], target)?;
    let mut attached = Vec::new();
    for record in tables.records().iter().filter(|record| record.is_published) {
        match record.target.filter(|table| before.concerned.contains(table)) {
            Some(table) if !moved.contains(&table) => return Ok(Vec::new()),
            Some(_) if record.source.unlisted.is_some() => attached.push(record.oid()),
            _ => {}
        }
    }
    Ok(attached)
}

/// For a statement that has failed: the tables with a part of a copy, or rows from before they were unlogged, that
/// it may have read.
pub(super) fn tables_in_the_way(
    tables: &TableSet,
    error: &Error,
    command: &Command,
    named: &[TargetOid],
) -> Vec<SourceOid> {
    let is_about_rows =
        error.sqlstate().is_some_and(|state| state.is_in_class("23") || state.is_in_class("22"));
    // A new partition reads the rows of tables that it does not name.
    let may_read_all = command.kind.is_about_partitions && named.is_empty();
    let is_in_the_way = |record: &&TableRecord| {
        // One that is logged again will have readers, so it is emptied only if `pgmi resync` has asked for that.
        let is_unlogged = !record.is_published
            && command.facts.tables.iter().any(|table| {
                table.oid == record.oid() && (!table.is_logged || record.state().is_to_reload())
            });
        let is_read = may_read_all || record.target.is_some_and(|table| named.contains(&table));
        is_about_rows && (is_unlogged || is_read && record.awaits_emptying())
    };
    tables.records().iter().filter(is_in_the_way).map(TableRecord::oid).collect()
}

/// For the violation of a foreign key: the tables that have it or that the statement names, with their families.
pub(super) fn tables_of_foreign_key(
    error: &Error,
    command: &Command,
    target: &mut Transaction,
) -> Result<Vec<TargetOid>> {
    if error.sqlstate() != Some(SqlState::FOREIGN_KEY_VIOLATION) {
        return Ok(Vec::new());
    }
    let name = error.server().and_then(|error| error.constraint.as_deref());
    let mut tables = outcome::with_foreign_key(name.unwrap_or_default(), target)?;
    for table in &command.facts.tables {
        tables.extend(outcome::find(&table.name, target)?);
    }
    tables.extend(outcome::partition(command, target)?);
    outcome::family(&tables, &[], target)
}
