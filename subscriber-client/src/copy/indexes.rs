//! Drops the indexes of an empty table, to build them after its rows.
//!
//! Building an index costs less than adding each row to it, and leaves its pages full. An index is missing
//! only while its table is unfinished, and the transaction that drops it records how to build it again.

use pgmi_core::model::ddl::{Script, Stage};
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::sql::RelationMapping;

use crate::pg::{Begin, Connection};
use crate::store::{deferred, tables};
use crate::target::RebuildableIndex;

/// The indexes stay in place if the role may not do this, or the table is in use.
pub fn drop_for_load(mapping: &RelationMapping, slot: &str, target: &mut Connection) -> Result<()> {
    if mapping.table.observes_order()
        || mapping.table.indexes().next().is_none()
        || !tables::shared(target, slot, &[mapping.table.oid])?.is_empty()
    {
        return Ok(());
    }
    let name = &mapping.table.name;
    let indexes = RebuildableIndex::of(&mapping.table, target)?;
    if indexes.is_empty() {
        return Ok(());
    }
    let mut target = target.begin()?;
    target.execute("SET LOCAL lock_timeout = '250ms'")?;
    let dropped = indexes.iter().try_for_each(|index| {
        index.drop(&mut target)?;
        let script = Script { sql: index.build.clone(), ..Script::default() };
        let stage = Stage::DroppedIndex(SourceOid(mapping.relation.oid));
        deferred::add(&mut target, slot, &[(stage, &script)])
    });
    match dropped {
        Ok(()) => {
            target.commit()?;
            log::info!(
                "dropped {} index(es) of {name} for the load, to build them after its rows",
                indexes.len()
            );
            Ok(())
        }
        Err(error)
            if error.is_fatal() || error.sqlstate() == Some(SqlState::LOCK_NOT_AVAILABLE) =>
        {
            log::debug!("{name} is copied with its indexes in place: {error}");
            Ok(())
        }
        Err(error) => Err(error),
    }
}
