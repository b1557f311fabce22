//! Statements that wait for the rows: parts of `--copy-schema`, and indexes that were dropped for a
//! load. Each runs exactly once.

use serde::Deserialize;

use super::locks::LockKind;
use crate::model::error::{Result, SqlState};
use crate::model::oid::SourceOid;
use crate::pg::settings::{self, Scope};
use crate::pg::{Connection, Transaction, bind};

/// `pgmi drop` does not migrate the state, since other subscriptions may have older clients. Version 1
/// marked a dropped index by a negative id.
const STAGE: &str = "CASE WHEN id < 0 THEN 'index' ELSE stage END";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Indexes that were dropped for the load of this table. They come before all else.
    DroppedIndex(SourceOid),
    /// Indexes and keys, after this table's rows.
    TableCopied(SourceOid),
    /// Triggers, policies and the like, after all copies.
    AllCopied,
    /// Foreign keys, once the stream has passed every table's snapshot.
    CaughtUp,
}

impl Stage {
    /// The names of the stages whose scripts are due at this one. Its own is the last.
    fn due(self) -> &'static [&'static str] {
        const NAMES: [&str; 4] = ["index", "table", "copies", "catch_up"];
        match self {
            Self::DroppedIndex(_) => &NAMES[..1],
            Self::TableCopied(_) => &NAMES[..2],
            Self::AllCopied => &NAMES[..3],
            Self::CaughtUp => &NAMES,
        }
    }

    fn table(self) -> Option<SourceOid> {
        match self {
            Self::DroppedIndex(table) | Self::TableCopied(table) => Some(table),
            Self::AllCopied | Self::CaughtUp => None,
        }
    }
}

/// The tables whose own scripts are left to their copy, which may be running them now.
pub fn left_to_copies(target: &mut Connection, slot: &str) -> Result<Vec<SourceOid>> {
    let query = "SELECT source_oid::int8 FROM pgmi.table_state WHERE slot = $1 AND state = 'copying' AND is_published";
    Ok([target.column(bind!(query, slot))?, lacking_indexes(target, slot)?].concat())
}

/// Forgets the parts of `--copy-schema` that wait, but for those of these tables.
pub fn clear_schema(target: &mut Transaction, slot: &str, kept: &[SourceOid]) -> Result<()> {
    let statement = "DELETE FROM pgmi.deferred_ddl WHERE slot = $1 AND stage <> 'index' \
                     AND (source_oid = ANY ($2)) IS NOT TRUE";
    target.execute(bind!(statement, slot, kept)).map(drop)
}

/// Runs the scripts of the tables that stream without a copy.
pub fn run_for_streaming(target: &mut Connection, slot: &str) -> Result<()> {
    let tables: Vec<SourceOid> = target.column(bind!(
        "SELECT DISTINCT source_oid::int8 FROM pgmi.deferred_ddl JOIN pgmi.table_state USING (slot, source_oid) \
         WHERE slot = $1 AND state = 'ready'",
        slot
    ))?;
    tables.into_iter().try_for_each(|table| run(target, slot, Stage::TableCopied(table)).map(drop))
}

pub fn add(target: &mut Transaction, slot: &str, stage: Stage, script: &str) -> Result<()> {
    // Copies that begin side by side would otherwise choose the same id.
    target.execute(LockKind::DeferredDdl.lock_for_transaction(slot))?;
    let statement = "INSERT INTO pgmi.deferred_ddl (slot, id, stage, source_oid, script) \
                     SELECT $1, greatest(max(id) + 1, 0), $2, $3, $4 FROM pgmi.deferred_ddl WHERE slot = $1";
    target.execute(bind!(statement, slot, stage.due().last(), stage.table(), script)).map(drop)
}

/// The ids of the scripts that are due, in the order in which they must run.
pub fn pending(target: &mut Connection, slot: &str, stage: Stage) -> Result<Vec<i64>> {
    target.column(bind!(
        format!(
            "SELECT id FROM pgmi.deferred_ddl WHERE slot = $1 AND {STAGE} = ANY ($2) \
             AND ($3::oid IS NULL OR source_oid = $3) ORDER BY {STAGE} <> 'index', id"
        ),
        slot,
        stage.due(),
        stage.table()
    ))
}

/// The tables that lack an index which was dropped for their load.
pub fn lacking_indexes(target: &mut Connection, slot: &str) -> Result<Vec<SourceOid>> {
    target.column(bind!(format!("SELECT DISTINCT source_oid::int8 FROM pgmi.deferred_ddl WHERE slot = $1 AND {STAGE} = 'index'"), slot))
}

/// Runs what is due, and returns whether all of it ran.
pub fn run(target: &mut Connection, slot: &str, stage: Stage) -> Result<bool> {
    let mut all_ran = true;
    for id in pending(target, slot, stage)? {
        all_ran &= run_one(target, slot, id)?;
    }
    Ok(all_ran)
}

/// Runs DDL with the target's own settings for the functions that it calls.
///
/// pg_dump empties the `search_path`, under which an index function that relies on the path cannot
/// be inlined or run. Only a script that fails for want of a name runs under the user's path.
pub fn run_script(target: &mut Transaction, script: &str) -> Result<()> {
    const EMPTY_PATH: &str = "SELECT pg_catalog.set_config('search_path', '', false);";
    const NAME_NOT_FOUND: [SqlState; 3] =
        [SqlState::UNDEFINED_FUNCTION, SqlState::UNDEFINED_OBJECT, SqlState::UNDEFINED_TABLE];
    target.execute(&format!(
        "{}; SAVEPOINT script",
        settings::value_settings(&[], Scope::Transaction)
    ))?;
    match target.execute(script) {
        Err(error) if error.is_any_of(&NAME_NOT_FOUND) => {
            let user_path = format!("SELECT {};", settings::user_search_path(Scope::Transaction));
            target.execute("ROLLBACK TO script")?;
            target.execute(&script.replacen(EMPTY_PATH, &user_path, 1)).map(drop)
        }
        outcome => outcome.map(drop),
    }
}

/// A foreign key that the rows break stays pending, since replication does not need it.
fn run_one(target: &mut Connection, slot: &str, id: i64) -> Result<bool> {
    #[derive(Deserialize)]
    struct Claimed {
        script: String,
        stage: String,
    }
    let mut target = target.begin()?;
    let claimed: Vec<Claimed> = target
        .query(bind!(
            format!(
                "WITH claimed AS (DELETE FROM pgmi.deferred_ddl WHERE slot = $1 AND id = $2 RETURNING script, {STAGE} AS stage) \
                 SELECT coalesce(json_agg(claimed), '[]') FROM claimed"
            ),
            slot,
            id
        ))?
        .json()?;
    // Another command has run it meanwhile.
    let Some(Claimed { script, stage }) = claimed.first() else { return Ok(true) };
    let error = match run_script(&mut target, script) {
        Ok(()) => return target.commit().map(|()| true),
        Err(error) if error.is_fatal() => error,
        Err(error) => return Err(error),
    };
    match stage.as_str() {
        "catch_up" => {
            log::warn!("a foreign key was not created; it waits in pgmi.deferred_ddl, row {id}: {error}");
            Ok(false)
        }
        "index" if error.sqlstate() == Some(SqlState::UNIQUE_VIOLATION) => Err(error),
        _ => Err(error.context(format!("could not create {}", objects_in(script))).with_hint(format!(
            "correct the cause and run again. The statements are in row {id} of pgmi.deferred_ddl; \
             delete that row to do without them"
        ))),
    }
}

/// The objects that pg_restore's comments name, such as "index by_day".
fn objects_in(script: &str) -> String {
    let object = |line: &str| {
        let (name, rest) = line.strip_prefix("-- Name: ")?.split_once("; Type: ")?;
        Some(format!("{} {name}", rest.split(';').next()?.to_lowercase()))
    };
    let objects: Vec<String> = script.lines().filter_map(object).collect();
    match objects.as_slice() {
        [] => "an index that was dropped for a load".to_owned(),
        [one] => one.clone(),
        several => format!("one of {}", several.join(", ")),
    }
}
