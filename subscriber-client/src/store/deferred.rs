//! Statements that wait for the data: parts of `--copy-schema`, and indexes that were set aside
//! for a copy. Each runs exactly once.

use crate::model::error::{Error, ErrorKind, Result, sqlstate};
use crate::model::sql::literal;
use crate::pg::Connection;
use crate::pg::settings::{self, Scope};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Indexes and keys, after the rows of the source table with this OID.
    TableCopied(u32),
    /// Triggers, policies and the like, after all copies.
    AllCopied,
    /// Foreign keys, once the stream has passed every table's copy point.
    CaughtUp,
}

impl Stage {
    fn columns(self) -> (&'static str, String) {
        match self {
            Self::TableCopied(oid) => ("table", oid.to_string()),
            Self::AllCopied => ("copies", "NULL".into()),
            Self::CaughtUp => ("catch_up", "NULL".into()),
        }
    }

    /// The scripts that are due at this stage.
    fn due(self) -> String {
        match self {
            Self::TableCopied(oid) => format!("source_oid = {oid}"),
            Self::AllCopied => "stage <> 'catch_up'".into(),
            Self::CaughtUp => "true".into(),
        }
    }
}

/// Replaces all that waits. Call it inside a transaction.
pub fn replace(target: &mut Connection, slot: &str, scripts: &[(Stage, String)]) -> Result<()> {
    let slot = literal(slot);
    target.execute(&format!("DELETE FROM pgmi.deferred_ddl WHERE slot = {slot}"))?;
    for (id, (stage, script)) in scripts.iter().enumerate() {
        let (stage, oid) = stage.columns();
        target.execute(&format!(
            "INSERT INTO pgmi.deferred_ddl (slot, id, stage, source_oid, script) \
             VALUES ({slot}, {id}, '{stage}', {oid}, {})",
            literal(script)
        ))?;
    }
    Ok(())
}

pub fn pending(target: &mut Connection, slot: &str, stage: Stage) -> Result<Vec<i64>> {
    let (slot, due) = (literal(slot), stage.due());
    target.column(&format!(
        "SELECT id FROM pgmi.deferred_ddl WHERE slot = {slot} AND {due} ORDER BY id"
    ))
}

/// Records how to build an index again. Call it inside the transaction that drops the index.
/// Its id is negative, so that it is built before all else that waits for the table.
pub fn drop_for_load(
    target: &mut Connection,
    slot: &str,
    source_oid: u32,
    script: &str,
) -> Result<()> {
    let (slot, script) = (literal(slot), literal(script));
    let (stage, oid) = Stage::TableCopied(source_oid).columns();
    let statement = format!(
        "INSERT INTO pgmi.deferred_ddl (slot, id, stage, source_oid, script) \
         SELECT {slot}, least(min(id), 0) - 1, '{stage}', {oid}, {script} \
         FROM pgmi.deferred_ddl WHERE slot = {slot}"
    );
    target.execute(&statement).map(drop)
}

/// The source OIDs of the tables that have an index set aside.
pub fn lacking_indexes(target: &mut Connection, slot: &str) -> Result<Vec<u32>> {
    target.column(&format!(
        "SELECT DISTINCT source_oid::int8 FROM pgmi.deferred_ddl WHERE slot = {} AND id < 0",
        literal(slot)
    ))
}

/// Builds the indexes that were set aside for this table.
pub fn rebuild_indexes(target: &mut Connection, slot: &str, source_oid: u32) -> Result<()> {
    let ids = pending(target, slot, Stage::TableCopied(source_oid))?;
    ids.into_iter().filter(|&id| id < 0).try_for_each(|id| run_one(target, slot, id).map(drop))
}

/// Runs what is due, and returns whether all of it ran.
pub fn run(target: &mut Connection, slot: &str, stage: Stage) -> Result<bool> {
    let mut all_ran = true;
    for id in pending(target, slot, stage)? {
        all_ran &= run_one(target, slot, id)?;
    }
    Ok(all_ran)
}

/// Runs DDL inside a transaction, with the target's own settings for the functions that it calls.
///
/// pg_dump empties the `search_path`, under which an index function that relies on the path cannot
/// be inlined or run. Only a script that fails for want of a name runs under the user's path.
pub fn run_script(target: &mut Connection, script: &str) -> Result<()> {
    const EMPTY_PATH: &str = "SELECT pg_catalog.set_config('search_path', '', false);";
    const NAME_NOT_FOUND: [&str; 3] =
        [sqlstate::UNDEFINED_FUNCTION, sqlstate::UNDEFINED_OBJECT, sqlstate::UNDEFINED_TABLE];
    target.execute(&format!(
        "{}; SAVEPOINT script",
        settings::value_settings(&[], Scope::Transaction)
    ))?;
    match target.execute(script) {
        Err(error) if NAME_NOT_FOUND.contains(&error.sqlstate()) => {
            let user_path = format!("SELECT {};", settings::user_search_path(Scope::Transaction));
            target.execute("ROLLBACK TO script")?;
            target.execute(&script.replacen(EMPTY_PATH, &user_path, 1)).map(drop)
        }
        outcome => outcome.map(drop),
    }
}

/// A foreign key that the rows break stays pending, since replication does not need it.
fn run_one(target: &mut Connection, slot: &str, id: i64) -> Result<bool> {
    let claimed = target.query(&format!(
        "BEGIN; DELETE FROM pgmi.deferred_ddl WHERE slot = {} AND id = {id} RETURNING script, stage",
        literal(slot)
    ))?;
    let [script, stage]: [String; 2] = [0, 1].map(|column| claimed.get(column).unwrap_or_default());
    match run_script(target, &script).and_then(|()| target.execute("COMMIT")) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() != ErrorKind::Fatal => Err(error),
        Err(error) if stage == Stage::CaughtUp.columns().0 => {
            log::warn!(
                "a foreign key was not created; it waits in pgmi.deferred_ddl, row {id}: {error}"
            );
            target.execute("ROLLBACK").map(|_| false)
        }
        Err(error) if id < 0 && error.sqlstate() == sqlstate::UNIQUE_VIOLATION => Err(error),
        Err(error) => Err(Error::stop(
            format!("cannot run row {id} of pgmi.deferred_ddl: {error}"),
            "mend the cause and run again, or delete that row to do without it",
        )),
    }
}
