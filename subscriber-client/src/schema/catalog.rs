//! What planning a schema copy needs from the catalogs, beside the dump.

use std::collections::BTreeSet;

use pgmi_core::bind;
use pgmi_core::model::ddl::Address;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::pg::Connection;
use crate::source::own_publication::GIVEN_FULL;

pub const PG_CLASS: u32 = 1259;
pub const PG_CONSTRAINT: u32 = 2606;

/// A row of `objects.sql`.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Object {
    pub catalog: u32,
    pub oid: u32,
    pub identity: Option<String>,
    /// The table of an index, a constraint, a trigger or the like.
    pub table: Option<SourceOid>,
    /// If that is a partition, the tables above it.
    pub ancestors: Vec<u32>,
    pub suspend: Option<String>,
    pub resume: Option<String>,
}

/// A row of `reading_checks.sql`.
#[derive(Deserialize)]
pub struct ReadingCheck {
    pub oid: u32,
    pub table: u32,
    pub name: String,
    pub is_inherited: bool,
    pub is_valid: bool,
    pub drop: String,
    pub add: String,
    pub comment: Option<String>,
}

pub fn objects(
    server: &mut Connection,
    catalogs: &BTreeSet<u32>,
) -> Result<FxHashMap<Address, Object>> {
    let names: Vec<String> = server.column(bind!(
        "SELECT attrelid::regclass FROM pg_attribute WHERE attrelid = ANY ($1) AND attname = 'oid'",
        catalogs.iter().collect::<Vec<_>>()
    ))?;
    // The triggers of foreign keys are many, and are no entries of a dump.
    let rows = names.iter().map(|name| {
        let own =
            if name == "pg_trigger" { " AND (NOT tgisinternal OR tgconstraint = 0)" } else { "" };
        format!("SELECT tableoid, oid FROM {name} WHERE oid >= 2200{own}")
    });
    let rows =
        sql::join(rows.chain(["SELECT 0::oid, 0::oid WHERE false".to_owned()]), " UNION ALL ");
    let found: Vec<Object> = server.select(server.spell(&format!(
        include_str!("objects.sql"),
        rows = rows,
        given_full = GIVEN_FULL
    )))?;
    Ok(found.into_iter().map(|object| ((object.catalog, object.oid), object)).collect())
}

pub fn reading_checks(source: &mut Connection) -> Result<Vec<ReadingCheck>> {
    source.select(source.spell(include_str!("reading_checks.sql")))
}

pub fn usable_tablespaces(target: &mut Connection) -> Result<Vec<String>> {
    target.column("SELECT spcname FROM pg_tablespace WHERE has_tablespace_privilege(oid, 'CREATE')")
}
