//! The rows of `pgmi.large_object`: which large objects pgmi has written, and in which version.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::literal;

use crate::pg::{Connection, Transaction};

/// A query for the `id` and the `version` of each.
pub fn versions(slot: &str) -> String {
    format!("SELECT id, version FROM pgmi.large_object WHERE slot = {}", literal(slot))
}

/// Takes all objects of the database for pgmi's own, unless some are recorded.
pub fn adopt_all(target: &mut Connection, slot: &str) -> Result<()> {
    let statement = "INSERT INTO pgmi.large_object SELECT $1, oid, 0 FROM pg_largeobject_metadata \
        WHERE NOT EXISTS (SELECT FROM pgmi.large_object WHERE slot = $1)";
    target.execute(bind!(statement, slot)).map(drop)
}

/// Of the objects in `ids`, those in `present` now have these versions, and the others are gone.
pub fn record(
    target: &mut Transaction,
    slot: &str,
    ids: &[u32],
    present: &[(u32, i64)],
) -> Result<()> {
    let (kept, versions): (Vec<u32>, Vec<i64>) = present.iter().copied().unzip();
    target
        .run_all([
            bind!("DELETE FROM pgmi.large_object WHERE slot = $1 AND id = ANY ($2)", slot, ids),
            bind!(
                "INSERT INTO pgmi.large_object SELECT $1, * FROM unnest($2::oid[], $3::int8[])",
                slot,
                kept,
                versions
            ),
        ])
        .map(drop)
}
