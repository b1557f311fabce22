//! Undoes an earlier copy of a table, finished or not.

use std::sync::Arc;

use super::SyncSetup;
use crate::model::ddl::Stage;
use crate::model::error::{Error, Result};
use crate::model::oid::{SourceOid, TargetOid};
use crate::pg::Connection;
use crate::schema::execute;
use crate::store::{queue, table_sync, tables};
use crate::target::{
    IdentityColumns, NotValid, TABLES_PER_STATEMENT, TargetTable, Writer, find_empty,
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
pub(super) fn empty(
    tables: &[Arc<TargetTable>],
    setup: &SyncSetup,
    control: &mut Connection,
) -> Result<()> {
    let empty = find_empty(control, tables)?;
    let filled: Vec<Arc<TargetTable>> =
        tables.iter().filter(|table| !empty.contains(&table.oid)).cloned().collect();
    if filled.is_empty() {
        return Ok(());
    }
    check_may_empty(&filled, setup.slot(), control)?;
    let mut writer = Writer::connect(&setup.target_session, &setup.encoding)?;
    for some in filled.chunks(TABLES_PER_STATEMENT) {
        writer.execute("BEGIN")?;
        writer.empty(some, IdentityColumns::Continue)?;
        writer.commit_copy()?;
    }
    Ok(())
}

/// For tables that have left the publications during their copy. Their rows stay, and get their indexes.
pub(super) fn discard(tables: &[SourceOid], setup: &SyncSetup) -> Result<()> {
    let mut control = setup.target_session.connect()?;
    table_sync::discard(&mut control, setup.slot(), tables)?;
    queue::vacuum(&mut control)?;
    (tables.iter()).try_for_each(|&table| {
        execute::run(&mut control, setup.slot(), Stage::DroppedIndex(table)).map(drop)
    })
}
