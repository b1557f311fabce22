//! Whether each published table has a target table that its rows can be copied into.

use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::sql::RelationMapping;
use pgmi_core::tables::TableRecord;

use super::findings::Findings;
use super::listed_tables::ListedTables;
use crate::pg::{Connection, Server};
use crate::schema::{check_empty, mapping_for_copy};
use crate::target::Catalog;

/// A table that awaits a copy is always checked. One that is only streamed may be missing or different until a
/// transaction needs it, so that all earlier ones are still applied.
#[derive(Clone, Copy, Default)]
pub struct PairScope {
    pub needs_all_targets: bool,
    pub maps_all: bool,
}

/// Returns the mappings that it has made.
pub fn check(
    listed: ListedTables,
    scope: PairScope,
    source: &Server,
    catalog: &mut Catalog,
    target: &mut Connection,
    findings: &mut Findings,
) -> Result<Vec<RelationMapping>> {
    let is_mapped = |record: &TableRecord| scope.maps_all || record.awaits_copy();
    catalog.load(
        target,
        listed
            .iter()
            .filter(|(_, record)| is_mapped(record))
            .filter_map(|(_, record)| record.target),
    )?;
    let mut mappings = Vec::new();
    for (table, record) in listed.iter() {
        if listed.set.lacks_target(record) {
            let is_needed = scope.needs_all_targets || record.awaits_copy();
            // `check_names` reports a table whose name is taken.
            if is_needed && !listed.set.rules().copy_schema && !listed.set.is_blocked(table.oid()) {
                findings.require::<()>(Err(listed.missing_target(table, source, target)))?;
            }
        } else if let Some(found) =
            record.target.filter(|_| is_mapped(record)).and_then(|oid| catalog.get(oid))
        {
            mappings.extend(findings.require(mapping_for_copy(
                table,
                &listed.published.types,
                found,
                source,
            ))?);
        }
    }
    let new = listed.new_targets(catalog, target)?;
    // One query does for a run, since that needs only the first table which has rows.
    for tables in new.chunks(if findings.is_check() { 1 } else { usize::MAX }) {
        match check_empty(target, tables) {
            // A probe names the missing privilege, with its fix.
            Err(error)
                if findings.is_check()
                    && error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => {}
            outcome => drop(findings.require(outcome)?),
        }
    }
    Ok(mappings)
}
