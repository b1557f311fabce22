//! The materialized views that the source has refreshed, and the target has yet to.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use pgmi_wire::Lsn;
use serde::Deserialize;

use crate::pg::Connection;

#[derive(Deserialize)]
pub struct DueRefresh {
    pub view: TargetOid,
    /// As SQL writes it, or `None` if the view is gone.
    pub name: Option<String>,
    /// The commit that has last asked for it.
    pub lsn: Lsn,
    pub is_concurrent: bool,
}

/// `view` is a name as SQL writes it.
pub fn request(
    target: &mut Connection,
    slot: &str,
    view: &str,
    lsn: Lsn,
    is_concurrent: bool,
) -> Result<()> {
    let statement = "UPDATE pgmi.subscription SET due_refreshes = due_refreshes \
        || jsonb_build_object(to_regclass($2)::oid, jsonb_build_object('lsn', $3::text, 'is_concurrent', $4::bool)) \
        WHERE slot = $1 AND to_regclass($2) IS NOT NULL";
    target.execute(bind!(statement, slot, view, lsn, is_concurrent)).map(drop)
}

pub fn withdraw(target: &mut Connection, slot: &str, view: &str) -> Result<()> {
    let statement = "UPDATE pgmi.subscription SET due_refreshes = due_refreshes - coalesce(to_regclass($2)::oid::text, '') WHERE slot = $1";
    target.execute(bind!(statement, slot, view)).map(drop)
}

/// In the order in which they were asked for.
pub fn due(target: &mut Connection, slot: &str) -> Result<Vec<DueRefresh>> {
    target.select(bind!(
        "SELECT key::int8 AS view, (SELECT oid::regclass FROM pg_class WHERE oid = key::oid AND relkind = 'm') AS name, \
             value->'lsn' AS lsn, value->'is_concurrent' AS is_concurrent \
         FROM pgmi.subscription, jsonb_each(due_refreshes) WHERE slot = $1 ORDER BY (value->>'lsn')::pg_lsn, key::oid",
        slot
    ))
}

/// A request that has come since this one was read stays.
pub fn finish(target: &mut Connection, slot: &str, refresh: &DueRefresh) -> Result<()> {
    let statement = "UPDATE pgmi.subscription SET due_refreshes = due_refreshes - $2::text WHERE slot = $1 AND due_refreshes->$2::text->>'lsn' = $3";
    target.execute(bind!(statement, slot, refresh.view, refresh.lsn)).map(drop)
}
