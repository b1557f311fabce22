//! The rows of `pgmi.deferred_ddl`: the parts of `--copy-schema` that have not run yet, and indexes that
//! were dropped for a load. Each is removed in the transaction that runs it.

use pgmi_core::bind;
use pgmi_core::model::ddl::{SchemaObject, Script, Stage};
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::query::Json;
use serde::{Deserialize, Serialize};

use super::locks::LockKind;
use super::schema;
use crate::pg::{Connection, Transaction};

const COLUMNS: &str = "id, stage, source_oid::int8 AS table, json_build_object('sql', script, 'object', object, 'is_optional', is_optional) AS script";

/// The names of the stages whose scripts are due at this one. Its own is the last.
fn due(stage: Stage) -> &'static [&'static str] {
    const NAMES: [&str; 6] = ["schema", "index", "table", "copies", "catch_up", "cutover"];
    match stage {
        Stage::BeforeRows => &NAMES[..1],
        Stage::DroppedIndex(_) => &NAMES[1..2],
        Stage::TableCopied(_) => &NAMES[1..3],
        Stage::AllCopied => &NAMES[..4],
        Stage::CaughtUp => &NAMES[..5],
        Stage::Cutover => &NAMES,
    }
}

fn table_of(stage: Stage) -> Option<SourceOid> {
    if let Stage::DroppedIndex(table) | Stage::TableCopied(table) = stage {
        Some(table)
    } else {
        None
    }
}

#[derive(Deserialize)]
pub struct Deferred {
    pub id: i64,
    stage: String,
    pub table: Option<SourceOid>,
    pub script: Script,
}

impl Deferred {
    pub fn is_dropped_index(&self) -> bool {
        self.stage == "index"
    }

    pub fn is_of(&self, stage: Stage) -> bool {
        due(stage).last() == Some(&self.stage.as_str())
    }

    /// Whether replication can go on without it.
    pub fn can_wait(&self) -> bool {
        matches!(self.stage.as_str(), "catch_up" | "cutover")
    }
}

pub fn add(target: &mut Transaction, slot: &str, scripts: &[(Stage, &Script)]) -> Result<()> {
    #[derive(Serialize)]
    struct Row<'a> {
        place: usize,
        stage: Option<&'a &'a str>,
        source_oid: Option<SourceOid>,
        #[serde(flatten)]
        script: &'a Script,
    }
    let row = |(place, &(stage, script))| Row {
        place,
        stage: due(stage).last(),
        source_oid: table_of(stage),
        script,
    };
    let rows: Vec<Row> = scripts.iter().enumerate().map(row).collect();
    let insert = bind!(
        "INSERT INTO pgmi.deferred_ddl (slot, id, stage, source_oid, script, object, is_optional) \
         SELECT $1, place + (SELECT greatest(max(id) + 1, 0) FROM pgmi.deferred_ddl WHERE slot = $1), \
             stage, source_oid, sql, object, is_optional \
         FROM json_to_recordset($2) AS t (place int, stage text, source_oid oid, sql text, object jsonb, is_optional bool)",
        slot,
        Json(rows)
    );
    // Copies that begin side by side would otherwise choose the same id.
    target.run_all([LockKind::DeferredDdl.lock_for_transaction(slot), insert]).map(drop)
}

/// The ids of the scripts that are due, in the order in which they must run.
pub fn pending(target: &mut Connection, slot: &str, stage: Stage) -> Result<Vec<i64>> {
    match table_of(stage) {
        Some(table) => pending_for(target, slot, stage, &[table]),
        None => target.column(bind!(
            format!("SELECT id FROM pgmi.deferred_ddl WHERE slot = $1 AND stage = ANY ($2) ORDER BY stage <> 'index', id"),
            slot,
            due(stage)
        )),
    }
}

/// As `pending` at `TableCopied`, for all these tables.
pub fn pending_for_copied(
    target: &mut Connection,
    slot: &str,
    tables: &[SourceOid],
) -> Result<Vec<i64>> {
    pending_for(target, slot, Stage::TableCopied(SourceOid(0)), tables)
}

fn pending_for(
    target: &mut Connection,
    slot: &str,
    stage: Stage,
    tables: &[SourceOid],
) -> Result<Vec<i64>> {
    target.column(bind!(
        format!(
            "SELECT id FROM pgmi.deferred_ddl WHERE slot = $1 AND source_oid = ANY ($3) AND stage = ANY ($2) \
             ORDER BY stage <> 'index', id"
        ),
        slot,
        due(stage),
        tables
    ))
}

/// The ids of the scripts of the tables that stream.
pub fn pending_for_streaming(target: &mut Connection, slot: &str) -> Result<Vec<i64>> {
    target.column(bind!(
        "SELECT id FROM pgmi.deferred_ddl WHERE slot = $1 \
         AND source_oid IN (SELECT source_oid FROM pgmi.table_state WHERE slot = $1 AND state = 'ready') ORDER BY id",
        slot
    ))
}

/// Those of these scripts that no other command has run meanwhile, in the same order, and locked.
pub fn claim(target: &mut Transaction, slot: &str, ids: &[i64]) -> Result<Vec<Deferred>> {
    target.select(bind!(
        format!(
            "SELECT claimed.* FROM unnest($2::int[]) WITH ORDINALITY AS wanted (number, place), LATERAL ( \
                 SELECT {COLUMNS} FROM pgmi.deferred_ddl d WHERE slot = $1 AND id = number FOR UPDATE \
             ) AS claimed ORDER BY place"
        ),
        slot,
        ids
    ))
}

pub fn remove(target: &mut Transaction, slot: &str, ids: &[i64]) -> Result<()> {
    target
        .execute(bind!(
            "DELETE FROM pgmi.deferred_ddl WHERE slot = $1 AND id = ANY ($2)",
            slot,
            ids
        ))
        .map(drop)
}

/// The parts of `--copy-schema` that wait, but for those of the database itself.
pub fn of_schema(target: &mut Connection, slot: &str) -> Result<Vec<Deferred>> {
    let query = format!(
        "SELECT {COLUMNS} FROM pgmi.deferred_ddl d WHERE slot = $1 AND stage <> 'index' ORDER BY id"
    );
    let mut found: Vec<Deferred> =
        schema::read(target, |target| target.select(bind!(query, slot)))?;
    found.retain(|row| {
        !row.script.object.as_ref().is_some_and(|object| object.is(SchemaObject::DATABASE))
    });
    Ok(found)
}

/// The tables that lack an index which was dropped for their load.
pub fn lacking_indexes(target: &mut Connection, slot: &str) -> Result<Vec<SourceOid>> {
    target.column(bind!(format!("SELECT DISTINCT source_oid::int8 FROM pgmi.deferred_ddl WHERE slot = $1 AND stage = 'index'"), slot))
}

/// The ids of the scripts that wait for the rows, and that DDL must not overtake. It could change a table that they name,
/// and its role may need the rights of the database's owner.
pub fn pending_named(target: &mut Connection, slot: &str) -> Result<Vec<i64>> {
    target.column(bind!(
        "SELECT id FROM pgmi.deferred_ddl WHERE slot = $1 AND stage <> 'cutover' \
         AND coalesce(object->>'kind', '') <> $2 ORDER BY stage <> 'index', id",
        slot,
        SchemaObject::VALIDATION
    ))
}

/// Removes the scripts that give triggers and rules the states that they have on the source, and returns them.
pub fn take_states(target: &mut Transaction, slot: &str) -> Result<Vec<String>> {
    let statement = "WITH taken AS (DELETE FROM pgmi.deferred_ddl WHERE slot = $1 AND stage = 'cutover' AND object->>'kind' = $2 \
                     AND script LIKE 'ALTER TABLE %' RETURNING *) SELECT coalesce(json_agg(script ORDER BY id), '[]') FROM taken";
    target.query(bind!(statement, slot, SchemaObject::STATE))?.json()
}
