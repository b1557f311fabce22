//! Filling in the facts about source tables that an earlier release did not record.
//!
//! That release could not notice a change to them either, so they are taken as the source has them now. A fact that
//! the source no longer has stays unknown. It then equals nothing, and so counts as a change.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::fingerprint::{Fingerprint, Membership, RowFilter};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::query::Json;
use pgmi_core::model::sql::literal;
use rustc_hash::FxHashMap;

use crate::pg::Transaction;
use crate::source::SourceTable;

/// The scripts put this where a text is unknown, and give such a fingerprint the key `is_partial`.
const UNKNOWN: &str = "?";
const UNKNOWN_FILENODE: u32 = u32::MAX;

/// A condition on a table's row, that `complete` has something to do for it.
pub const IS_PARTIAL: &str = "source ? 'is_partial'";

/// `published` has the tables of the publications that the earlier release last ran with.
pub fn complete(
    target: &mut Transaction,
    slot: &str,
    published: &[Arc<SourceTable>],
) -> Result<()> {
    let by_oid: FxHashMap<SourceOid, &SourceTable> =
        published.iter().map(|table| (table.oid(), table.as_ref())).collect();
    let names: Vec<(SourceOid, String)> =
        published.iter().map(|table| (table.oid(), table.name.quoted())).collect();
    target.execute(bind!(
        "SELECT set_config('pgmi.slot', $1, true), set_config('pgmi.names', $2, true)",
        slot,
        Json(names)
    ))?;
    target.execute(&format!("DO {}", literal(include_str!("find_targets.sql"))))?;
    for table in ["table_state", "table_sync"] {
        let mut partial: Vec<Fingerprint> = target.column(bind!(
            format!("SELECT source FROM pgmi.{table} WHERE slot = $1 AND {IS_PARTIAL}"),
            slot
        ))?;
        for recorded in &mut partial {
            if let Some(now) = by_oid.get(&recorded.oid) {
                fill_in(recorded, &now.fingerprint);
            }
        }
        target.execute(bind!(
            format!("UPDATE pgmi.{table} SET source = whole FROM jsonb_array_elements($2) AS whole WHERE slot = $1 AND source_oid = (whole->>'oid')::oid"),
            slot,
            Json(partial)
        ))?;
    }
    Ok(())
}

fn fill_in(recorded: &mut Fingerprint, now: &Fingerprint) {
    // A filter changes only with the catalog row that holds it.
    let has_same_rows = recorded
        .memberships
        .iter()
        .map(|own| &own.row)
        .eq(now.memberships.iter().map(|own| &own.row));
    if recorded.row_filter == RowFilter::Digest(UNKNOWN.into())
        && now.row_filter != RowFilter::None
        && has_same_rows
    {
        recorded.row_filter = now.row_filter.clone();
    }
    for membership in &mut recorded.memberships {
        let is_same = |own: &&Membership| {
            own.row == membership.row
                && [UNKNOWN, &own.attachments].contains(&membership.attachments.as_str())
        };
        if let Some(present) = now.memberships.iter().find(is_same) {
            *membership = present.clone();
        }
    }
    for partition in
        recorded.partitions.iter_mut().filter(|partition| partition.filenode == UNKNOWN_FILENODE)
    {
        if let Some(present) = now.partitions.iter().find(|own| own.oid == partition.oid) {
            partition.filenode = present.filenode;
        }
    }
}
