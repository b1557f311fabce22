//! Undoes an earlier copy of a table, finished or not.

use std::sync::Arc;

use pgmi_core::model::ddl::Stage;
use pgmi_core::model::dialect::IdentityColumns;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::tally::Growth;
use pgmi_core::sql::TargetTable;
use pgmi_core::tables::{CopyMethod, RowFacts, may_replace};

use super::attempt::SyncSetup;
use crate::pg::Connection;
use crate::schema::execute;
use crate::store::{queue, table_sync, tables};
use crate::target::not_valid::NotValid;
use crate::target::{TABLES_PER_STATEMENT, Writer, emptying};

/// For `pgmi resync`: fails unless the tables can be emptied and filled again.
pub fn check_may_resync(
    targets: &[Arc<TargetTable>],
    slot: &str,
    control: &mut Connection,
) -> Result<()> {
    let oids: Vec<TargetOid> = targets.iter().map(|table| table.oid).collect();
    let shared = tables::shared(control, slot, &oids)?;
    for table in targets {
        let facts = RowFacts { is_shared: shared.contains(&table.oid), ..RowFacts::default() };
        may_replace(CopyMethod::Reload, &facts)
            .map_err(|refusal| refusal.stop(CopyMethod::Reload, &[&table.name]))?;
        NotValid::check_reloadable(table, control)?;
    }
    Ok(())
}

pub(super) fn empty(tables: &[Arc<TargetTable>], setup: &SyncSetup) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let mut writer = Writer::connect(&setup.target_session, &setup.encoding)?;
    for some in tables.chunks(TABLES_PER_STATEMENT) {
        writer.execute("BEGIN")?;
        emptying::empty(&mut writer, some, IdentityColumns::Continue)?;
        writer.count_rows(
            setup.slot(),
            &some.iter().map(|table| (table.oid, Growth::to(0))).collect(),
        )?;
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
