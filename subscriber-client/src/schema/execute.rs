//! Runs the scripts that wait in the target's state, each exactly once.

use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::ddl::{SchemaObject, Script, Stage};
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::lexer;
use pgmi_core::model::query::Query;
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql::{ident, literal, pretty};

use super::explain::{NAME_NOT_FOUND, explain};
use crate::pg::{Begin, Connection, Transaction};
use crate::store::access;
use crate::store::deferred::{self, Deferred};
use crate::telemetry::crash_point;

/// A transaction keeps a few locks for each object, and the server has room for some thousands.
const SCRIPTS_PER_TRANSACTION: usize = 200;
/// An object's owner and its grants may follow the last of those.
const COMPLETING_SCRIPTS: usize = 2;
/// After this long a transaction commits, so that an index that took hours is not lost with the next.
const MAX_TRANSACTION_TIME: Duration = Duration::from_secs(2);

const CHECK_CONSTRAINT: &str = "CHECK CONSTRAINT";

/// Runs what is due, and returns whether all of it ran.
pub fn run(target: &mut Connection, slot: &str, stage: Stage) -> Result<bool> {
    let ids = deferred::pending(target, slot, stage)?;
    run_these(target, slot, &ids)
}

pub fn run_these(target: &mut Connection, slot: &str, ids: &[i64]) -> Result<bool> {
    run_each(target, slot, ids, run_script)
}

/// As `run`, but inside the caller's transaction, where a script that would have to wait is an error.
pub fn run_within(target: &mut Transaction, slot: &str, stage: Stage) -> Result<()> {
    let ids = deferred::pending(target, slot, stage)?;
    if ids.is_empty() {
        return Ok(());
    }
    use_script_settings(target)?;
    for row in deferred::claim(target, slot, &ids)? {
        let Err(error) = run_script(target, &row.script)? else { continue };
        match classify_failure(error, &row, target)? {
            Failed::GivenUp => {}
            Failed::Waits => {
                return Err(Error::fatal("a trigger or a constraint could not be put in place"));
            }
            Failed::Stops(error) => return Err(error),
        }
    }
    deferred::remove(target, slot, &ids)
}

/// Runs what waits for the rows now, because a replayed statement may need it or rename its table. A
/// foreign key to a table that is being copied is validated later.
pub fn run_ahead(target: &mut Connection, slot: &str) -> Result<()> {
    let ids = deferred::pending_named(target, slot)?;
    let run = |target: &mut Transaction, script: &Script| match run_script(target, script)? {
        Err(error) if error.sqlstate() == Some(SqlState::FOREIGN_KEY_VIOLATION) => {
            match attempt(
                target,
                &format!("{} NOT VALID", script.sql.trim_end().trim_end_matches(';')),
            )? {
                Ok(()) => validate_later(&error, slot, target).map(Ok),
                Err(_) => Ok(Err(error)),
            }
        }
        outcome => Ok(outcome),
    };
    run_each(target, slot, &ids, run)?;
    // The database may have another owner now.
    access::adjust(target)
}

fn run_each(
    target: &mut Connection,
    slot: &str,
    mut ids: &[i64],
    run_script: impl Fn(&mut Transaction, &Script) -> Result<Result<()>>,
) -> Result<bool> {
    let mut have_all_run = true;
    while !ids.is_empty() {
        let began = Instant::now();
        let mut done = Vec::new();
        let mut target = begin(target)?;
        let mut taken = &ids[..ids.len().min(SCRIPTS_PER_TRANSACTION + COMPLETING_SCRIPTS)];
        let mut failure = None;
        let rows = deferred::claim(&mut target, slot, taken)?;
        let completes_previous = |row: &Deferred| {
            row.script.object.as_ref().is_some_and(SchemaObject::completes_previous)
        };
        let mut have_run = 0;
        for (index, row) in rows.iter().enumerate() {
            // The script at which they have stopped is run alone, which tells what is wrong with it.
            if index == 0 || have_run < index {
                have_run = index + run_together(&mut target, &rows[index..])?;
            }
            match if index < have_run { Ok(()) } else { run_script(&mut target, &row.script)? } {
                Ok(()) => done.push(row.id),
                Err(error) => match classify_failure(error, row, &mut target)? {
                    Failed::GivenUp => done.push(row.id),
                    Failed::Waits => have_all_run = false,
                    Failed::Stops(error) if completes_previous(row) => return Err(error),
                    Failed::Stops(error) => failure = Some(error),
                },
            }
            let is_enough =
                index + 1 >= SCRIPTS_PER_TRANSACTION || began.elapsed() > MAX_TRANSACTION_TIME;
            if failure.is_some()
                || is_enough
                    && have_run <= index + 1
                    && !rows.get(index + 1).is_some_and(completes_previous)
            {
                taken = taken.split_inclusive(|&id| id == row.id).next().unwrap_or(taken);
                break;
            }
        }
        // What only a superuser can create may need the objects before it.
        if let Some(error) =
            failure.take_if(|error| error.sqlstate() != Some(SqlState::INSUFFICIENT_PRIVILEGE))
        {
            return Err(error);
        }
        deferred::remove(&mut target, slot, &done)?;
        target.commit()?;
        crash_point("after-ddl");
        failure.map_or(Ok(()), Err)?;
        ids = &ids[taken.len()..];
    }
    Ok(have_all_run)
}

/// Runs the first of these scripts in one round trip, if the target is distant, and returns how many have run. It stops
/// before one that fails, and once the transaction has lasted long enough.
fn run_together(target: &mut Transaction, rows: &[Deferred]) -> Result<usize> {
    let needs_own_role = |row: &Deferred| {
        row.script.object.as_ref().is_some_and(|object| object.is(CHECK_CONSTRAINT))
    };
    let plain = rows.iter().take(SCRIPTS_PER_TRANSACTION).take_while(|row| !needs_own_role(row));
    if target.distance().is_zero()
        || !target.dialect().takes_several_statements()
        || plain.clone().nth(1).is_none()
    {
        return Ok(0);
    }
    let check_time = format!(
        "SELECT pg_catalog.concat('pgmi pauses to commit after ', taken)::pg_catalog.int4 \
         FROM pg_catalog.age(pg_catalog.clock_timestamp(), pg_catalog.now()) AS taken WHERE taken > '{} ms'",
        MAX_TRANSACTION_TIME.as_millis()
    );
    let each = plain.zip(1..).map(|(row, number)| {
        let check_time = if number > 1 { check_time.as_str() } else { "" };
        format!("{check_time}; {}\n; SET LOCAL pgmi.scripts_run = {number}; RELEASE script; SAVEPOINT script;", row.script.sql)
    });
    target.execute("SET LOCAL pgmi.scripts_run = 0; SAVEPOINT script")?;
    match target.execute(&each.collect::<String>()) {
        Err(error) if !error.is_undone_by_savepoint() => Err(error),
        _ => target.query("ROLLBACK TO script; RELEASE script; SHOW pgmi.scripts_run")?.get(0),
    }
}

enum Failed {
    GivenUp,
    /// Its row stays, and cutover tries it again.
    Waits,
    Stops(Error),
}

fn classify_failure(error: Error, row: &Deferred, target: &mut Connection) -> Result<Failed> {
    if row.is_dropped_index() && error.sqlstate() == Some(SqlState::UNIQUE_VIOLATION) {
        return Ok(Failed::Stops(error));
    }
    let error = explain(error, &row.script, target)?.into_error();
    if row.script.is_optional {
        log::warn!("going on without it: {error}");
        return Ok(Failed::GivenUp);
    }
    // Each new plan would bring it back.
    if row.is_of(Stage::BeforeRows) {
        return Ok(Failed::Stops(error));
    }
    let id = row.id;
    let error = error.extend_hint(format!(
        "It waits in row {id} of pgmi.deferred_ddl; delete that row to do without it"
    ));
    if !row.can_wait() {
        return Ok(Failed::Stops(error));
    }
    log::warn!("{error}");
    Ok(Failed::Waits)
}

/// DDL runs with the target's own settings for the functions that it calls, and else as under pg_restore.
pub(super) fn begin(target: &mut Connection) -> Result<Transaction<'_>> {
    let mut target = target.begin()?;
    use_script_settings(&mut target).map(|()| target)
}

fn use_script_settings(target: &mut Transaction) -> Result<()> {
    target.execute(&format!(
        "{}; SET LOCAL check_function_bodies = off; SET LOCAL xmloption = content; SET LOCAL array_nulls = on",
        settings::value_settings(&[], Scope::Transaction)
    )).map(drop)
}

/// The inner error is the script's own, and leaves the transaction as it was.
pub(super) fn run_script(target: &mut Transaction, script: &Script) -> Result<Result<()>> {
    const EMPTY_PATH: &str = "SELECT pg_catalog.set_config('search_path', '', false);";
    // The database's own path may be newer than this session.
    const DATABASE_PATH: &str = "SELECT pg_catalog.set_config('search_path', pg_catalog.substr(setting, 13), true) \
        FROM pg_catalog.pg_db_role_setting JOIN pg_catalog.pg_database d ON d.oid = setdatabase, pg_catalog.unnest(setconfig) AS setting \
        WHERE datname = pg_catalog.current_database() AND setrole = 0::pg_catalog.oid AND setting LIKE 'search_path=%'";
    let object = script.object.as_ref();
    // Validating a constraint runs its code as whoever adds it.
    let owner = object
        .filter(|object| object.is(CHECK_CONSTRAINT))
        .and_then(|object| object.owner.as_ref());
    let role = owner.map(|owner| target.find_untrusted(owner)).transpose()?.flatten();
    let attempt = |target: &mut Transaction, statements: &str| match role {
        Some(role) => target
            .attempt(|target| target.execute_restricted(role, &[statements.to_owned()]).map(drop)),
        None => attempt(target, statements),
    };
    let Err(error) = attempt(target, &script.sql)? else { return Ok(Ok(())) };
    // Someone has created it by hand, or it is an index that was missing only for a load.
    let is_second_key = object.is_some_and(|object| object.is("CONSTRAINT"))
        && error.sqlstate() == Some(SqlState::INVALID_TABLE_DEFINITION);
    if is_second_key || object.is_some() && error.sqlstate().is_some_and(SqlState::means_duplicate)
    {
        return Ok(Ok(()));
    }
    let again = match object.filter(|object| object.is(SchemaObject::OWNER)) {
        // Unless a superuser gives it away, an object's new owner must be allowed to create it.
        Some(SchemaObject { schema: Some(schema), owner: Some(owner), .. }) => {
            let lacks_create = bind!(
                "EXISTS (SELECT FROM pg_roles WHERE rolname = $1 AND NOT has_schema_privilege(oid, $2, 'CREATE'))",
                owner,
                schema
            );
            let schema = ident(schema);
            let owner = ident(owner);
            target.holds(lacks_create)?.then(|| {
                format!(
                    "SET LOCAL client_min_messages = error; GRANT CREATE ON SCHEMA {schema} TO {owner}; {}\n\
                     REVOKE CREATE ON SCHEMA {schema} FROM {owner}; SET LOCAL client_min_messages = warning",
                    script.sql
                )
            })
        }
        // Under the empty path, an index function that relies on the path cannot be inlined or run.
        _ => error.is_any_of(&NAME_NOT_FOUND).then(|| {
            let user_path = settings::user_search_path(Scope::Transaction);
            let sql = script.sql.replacen(EMPTY_PATH, "", 1);
            format!("SELECT {user_path}; {DATABASE_PATH}; {sql}\n; SET LOCAL search_path = ''")
        }),
    };
    again.map_or(Ok(Err(error)), |sql| attempt(target, &sql))
}

pub(super) fn attempt(target: &mut Transaction, statements: &str) -> Result<Result<()>> {
    match (!target.dialect().takes_several_statements())
        .then(|| lexer::split(statements, true))
        .flatten()
    {
        Some(each) => target.attempt(|target| {
            target.run_all(each.iter().map(|one| Query::from(&one.text))).map(drop)
        }),
        None => target.attempt(|target| target.execute(statements).map(drop)),
    }
}

/// For a foreign key that is now NOT VALID, because the table that it refers to lacks rows. The script
/// finds the key by its OID, which a rename keeps, or by its name, which a change of type keeps.
pub fn validate_later(error: &Error, slot: &str, target: &mut Transaction) -> Result<()> {
    let name = error.server().and_then(|error| error.constraint.clone()).unwrap_or_default();
    log::warn!(
        "foreign key {} is NOT VALID on the target, since the table that it refers to is filtered, not published \
         or being copied; it is validated once the copies are done, if its rows allow that",
        pretty(&name)
    );
    let keys = "SELECT json_build_array(oid::int8, conrelid::int8, confrelid::int8) FROM pg_constraint WHERE conname = $1 AND contype = 'f' AND NOT convalidated \
                AND conparentid = 0 ORDER BY age(xmin) LIMIT 1";
    for (oid, table, referenced) in target.column::<(u32, u32, u32)>(bind!(keys, name))? {
        // A partition that is detached meanwhile keeps a key of its own, which was made after this one.
        let block = format!(
            "BEGIN EXECUTE coalesce((SELECT string_agg(format('ALTER TABLE %s VALIDATE CONSTRAINT %I;', conrelid::regclass, conname), ' ') \
             FROM pg_constraint WHERE contype = 'f' AND conparentid = 0 \
             AND (oid = {oid} OR conname = {} AND (conrelid = {table} OR confrelid = {referenced} AND oid > {oid}))), ''); END",
            literal(&name)
        );
        let object = SchemaObject {
            kind: SchemaObject::VALIDATION.into(),
            name: name.clone(),
            ..SchemaObject::default()
        };
        let script = Script {
            sql: format!("DO {};", literal(block)),
            object: Some(object),
            is_optional: true,
        };
        deferred::add(target, slot, &[(Stage::CaughtUp, &script)])?;
    }
    Ok(())
}
