//! Runs the scripts that wait in the target's state, each exactly once.

use std::time::{Duration, Instant};

use super::explain::{NAME_NOT_FOUND, explain};
use super::replay::lexer;
use super::replay::run::validate_later;
use crate::model::ddl::{SchemaObject, Script, Stage};
use crate::model::error::{Error, Result, SqlState};
use crate::model::sql::ident;
use crate::pg::Query;
use crate::pg::settings::{self, Scope};
use crate::pg::{Connection, Transaction, bind};
use crate::store::deferred::{self, Deferred};
use crate::telemetry::failpoint::crash_point;

/// A transaction keeps a few locks for each object, and the server has room for some thousands.
const SCRIPTS_PER_TRANSACTION: usize = 200;
/// An object's owner and its grants may follow the last of those.
const COMPLETING_SCRIPTS: usize = 2;
/// After this long a transaction commits, so that an index that took hours is not lost with the next.
const MAX_TRANSACTION_TIME: Duration = Duration::from_secs(2);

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
        match judge(error, &row, target)? {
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
    run_each(target, slot, &ids, run).map(drop)
}

fn run_each(
    target: &mut Connection,
    slot: &str,
    mut ids: &[i64],
    run_script: impl Fn(&mut Transaction, &Script) -> Result<Result<()>>,
) -> Result<bool> {
    let mut have_all_run = true;
    while !ids.is_empty() {
        let (began, mut done) = (Instant::now(), Vec::new());
        let mut target = begin(target)?;
        let mut taken = &ids[..ids.len().min(SCRIPTS_PER_TRANSACTION + COMPLETING_SCRIPTS)];
        let (mut failure, mut rows) =
            (None, deferred::claim(&mut target, slot, taken)?.into_iter().enumerate().peekable());
        let completes_previous = |row: &Deferred| {
            row.script.object.as_ref().is_some_and(SchemaObject::completes_previous)
        };
        while let Some((place, row)) = rows.next() {
            match run_script(&mut target, &row.script)? {
                Ok(()) => done.push(row.id),
                Err(error) => match judge(error, &row, &mut target)? {
                    Failed::GivenUp => done.push(row.id),
                    Failed::Waits => have_all_run = false,
                    Failed::Stops(error) if completes_previous(&row) => return Err(error),
                    Failed::Stops(error) => failure = Some(error),
                },
            }
            let is_enough =
                place + 1 >= SCRIPTS_PER_TRANSACTION || began.elapsed() > MAX_TRANSACTION_TIME;
            if failure.is_some()
                || is_enough && !rows.peek().is_some_and(|(_, next)| completes_previous(next))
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

enum Failed {
    GivenUp,
    /// Its row stays, and cutover tries it again.
    Waits,
    Stops(Error),
}

fn judge(error: Error, row: &Deferred, target: &mut Connection) -> Result<Failed> {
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
        .filter(|object| object.is("CHECK CONSTRAINT"))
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
            let (schema, owner) = (ident(schema), ident(owner));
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
            let (user_path, sql) = (
                settings::user_search_path(Scope::Transaction),
                script.sql.replacen(EMPTY_PATH, "", 1),
            );
            format!("SELECT {user_path}; {DATABASE_PATH}; {sql}\n; SET LOCAL search_path = ''")
        }),
    };
    again.map_or(Ok(Err(error)), |sql| attempt(target, &sql))
}

pub(super) fn attempt(target: &mut Transaction, statements: &str) -> Result<Result<()>> {
    // Citus sends its workers the whole text that a statement came in.
    match target.loads_citus.then(|| lexer::split(statements, true)).flatten() {
        Some(each) => target.attempt(|target| {
            target.run_all(each.iter().map(|one| Query::from(&one.text))).map(drop)
        }),
        None => target.attempt(|target| target.execute(statements).map(drop)),
    }
}
