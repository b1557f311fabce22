//! Undoes an earlier copy of a table, finished or not.

use std::sync::Arc;

use crate::model::error::{Error, Result};
use crate::model::oid::TargetOid;
use crate::model::table::TableRecord;
use crate::pg::Connection;
use crate::store::deferred::{self, Stage};
use crate::store::tables;
use crate::target::{
    Catalog, IdentityColumns, NotValid, TABLES_PER_STATEMENT, TargetTable, Writer,
};

/// Fails unless the tables can be emptied and filled again with nothing lost.
pub fn check_may_empty(
    targets: &[Arc<TargetTable>],
    slot: &str,
    control: &mut Connection,
) -> Result<()> {
    let oids: Vec<TargetOid> = targets.iter().map(|table| table.oid).collect();
    let shared = tables::shared(control, slot, &oids)?;
    if let Some(table) = targets.iter().find(|table| shared.contains(&table.oid)) {
        return Err(Error::stop(
            format!(
                "{} cannot be emptied for a new copy: another subscription also fills it",
                table.name
            ),
            "remove this subscription with pgmi drop, delete its rows yourself, and start it again with --no-copy",
        ));
    }
    targets.iter().try_for_each(|table| NotValid::check_reloadable(table, control))
}

/// Empties those of these tables that hold an earlier copy, or a part of one.
pub(super) fn empty<'a>(
    records: impl Iterator<Item = &'a TableRecord>,
    catalog: &mut Catalog,
    slot: &str,
    control: &mut Connection,
    writer: &mut Writer,
) -> Result<()> {
    let oids: Vec<TargetOid> = records
        .filter(|record| record.awaits_emptying())
        .filter_map(|record| record.target)
        .collect();
    if oids.is_empty() {
        return Ok(());
    }
    catalog.load(control, oids.iter().copied())?;
    let targets: Vec<Arc<TargetTable>> =
        oids.iter().filter_map(|&oid| catalog.get(oid).cloned()).collect();
    check_may_empty(&targets, slot, control)?;
    for some in targets.chunks(TABLES_PER_STATEMENT) {
        writer.execute("BEGIN")?;
        writer.empty(some, IdentityColumns::Continue)?;
        writer.commit_copy()?;
    }
    Ok(())
}

/// Gives unfinished tables the indexes back that were dropped for their load. They are emptied first,
/// since their copy starts over anyway.
pub fn restore_indexes(
    catalog: &mut Catalog,
    slot: &str,
    control: &mut Connection,
    writer: &mut Writer,
) -> Result<()> {
    let lacking = deferred::lacking_indexes(control, slot)?;
    if lacking.is_empty() {
        return Ok(());
    }
    let mut records = tables::load(control, slot)?;
    records.retain(|record| lacking.contains(&record.oid()));
    empty(records.iter(), catalog, slot, control, writer)?;
    records.iter().filter_map(|record| record.target).for_each(|oid| catalog.forget(oid));
    lacking
        .into_iter()
        .try_for_each(|table| deferred::run(control, slot, Stage::DroppedIndex(table)).map(drop))
}
