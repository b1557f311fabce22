//! What the last comparison of the schemas under `--ddl` has found.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;

use super::schema;
use crate::pg::Connection;

/// An index keeps this through REINDEX CONCURRENTLY, which gives it another OID.
pub fn index_key(table: SourceOid, name: &str) -> String {
    format!("{table} {name}")
}

/// `None` until the schemas have been compared.
pub fn load(target: &mut Connection, slot: &str) -> Result<Option<Vec<String>>> {
    let query = "SELECT schema_drift FROM pgmi.subscription WHERE slot = $1";
    Ok(schema::read(target, |target| target.column(bind!(query, slot)))?.pop().flatten())
}

/// The `index_key` of each index that pgmi has seen. `None` until the schemas have been compared.
pub fn known_indexes(target: &mut Connection, slot: &str) -> Result<Option<Vec<String>>> {
    Ok(target
        .column(bind!("SELECT known_indexes FROM pgmi.subscription WHERE slot = $1", slot))?
        .pop()
        .flatten())
}

pub fn save(
    target: &mut Connection,
    slot: &str,
    differences: &[String],
    indexes: &[String],
) -> Result<()> {
    let statement = "UPDATE pgmi.subscription SET schema_drift = $2, known_indexes = $3 \
        WHERE slot = $1 AND (schema_drift, known_indexes) IS DISTINCT FROM ($2::text[], $3::text[])";
    target.execute(bind!(statement, slot, differences, indexes)).map(drop)
}

pub fn add_known_index(target: &mut Connection, slot: &str, key: &str) -> Result<()> {
    let statement = "UPDATE pgmi.subscription SET known_indexes = known_indexes || $2::text WHERE slot = $1 AND known_indexes IS NOT NULL";
    target.execute(bind!(statement, slot, key)).map(drop)
}
