//! Undoes an earlier copy of a table, finished or not.

use super::TABLES_PER_QUERY;
use crate::model::error::{Error, Result};
use crate::model::sql::TableName;
use crate::pg::Connection;
use crate::store::deferred;
use crate::store::tables::{self, State, TableState};
use crate::target::{Catalog, NotValid, Writer};

/// Empties those of these tables that hold an earlier copy, or a part of one.
pub fn empty<'a>(
    waiting: impl Iterator<Item = &'a TableState>,
    catalog: &Catalog,
    slot: &str,
    control: &mut Connection,
    writer: &mut Writer,
) -> Result<()> {
    let used = waiting.filter(|table| table.awaits_copy() && table.state != State::New);
    let names: Vec<TableName> = used.map(|table| table.name.clone()).collect();
    if names.is_empty() {
        return Ok(());
    }
    if let Some(name) = tables::shared(control, slot, &names)?.first() {
        return Err(Error::stop(
            format!(
                "{name} must be emptied for a new copy, but another subscription also fills it"
            ),
            "remove this subscription with pgmi drop, delete its rows yourself, and start it again with --no-copy",
        ));
    }
    let targets: Vec<_> = names.iter().filter_map(|name| catalog.get(name).cloned()).collect();
    targets.iter().try_for_each(|table| NotValid::check_reloadable(table, control))?;
    for chunk in targets.chunks(TABLES_PER_QUERY) {
        writer.execute("BEGIN")?;
        writer.empty(chunk, false)?;
        writer.execute("COMMIT")?;
    }
    Ok(())
}

/// Gives unfinished tables the indexes back that were set aside. They are emptied first, since
/// their copy starts over anyway. Returns whether there were any.
pub fn restore_indexes(
    catalog: &Catalog,
    slot: &str,
    control: &mut Connection,
    writer: &mut Writer,
) -> Result<bool> {
    let lacking = deferred::lacking_indexes(control, slot)?;
    if lacking.is_empty() {
        return Ok(false);
    }
    let states = tables::load(control, slot)?;
    empty(
        states.iter().filter(|table| lacking.contains(&table.source.oid)),
        catalog,
        slot,
        control,
        writer,
    )?;
    for source_oid in lacking {
        deferred::rebuild_indexes(control, slot, source_oid)?;
    }
    Ok(true)
}
