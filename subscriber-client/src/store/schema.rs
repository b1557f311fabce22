//! Creating, migrating and removing the state tables.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::sql;
use pgmi_wire::internal::STATE_TABLES;

use super::locks::LockKind;
use super::migration::{self, NEWEST_VERSION};
use super::queue;
use crate::pg::default_privileges::Exchange;
use crate::pg::{Begin, Connection, Transaction};
use crate::source::other_subscribers;

const CREATE: &str = concat!(
    include_str!("create.sql"),
    include_str!("create_syncs.sql"),
    include_str!("create_row_counts.sql"),
    include_str!("create_activity.sql"),
    include_str!("create_moves.sql")
);
/// The version of the target's state tables, if it has any. Fails if a newer release made them.
pub fn version(target: &mut Connection) -> Result<Option<usize>> {
    let is_there = "EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
                    WHERE nspname = 'pgmi' AND relname = 'version')";
    if !target.holds(is_there)? {
        return Ok(None);
    }
    let user = target.user();
    let side = target.side();
    let found = target.query("SELECT max(version) FROM pgmi.version").map_err(|error| {
        let fix = format!(
            "on the {side}, run: GRANT ALL ON SCHEMA pgmi TO {user}; \
             GRANT ALL ON ALL TABLES IN SCHEMA pgmi TO {user};"
        );
        error.hint_for(SqlState::INSUFFICIENT_PRIVILEGE, fix)
    })?;
    let found = found.get(0)?;
    let newest = NEWEST_VERSION;
    if found > newest {
        return Err(Error::stop(
            format!(
                "the target's pgmi schema has version {found}, and this release reads up to version {newest}"
            ),
            "upgrade pgmi",
        ));
    }
    Ok(Some(found))
}

/// Fails, with the fix, unless `create_or_migrate` would be allowed.
pub fn check_may_write(target: &mut Connection) -> Result<()> {
    match version(target)? {
        None => check_may_create(target)?,
        Some(version) if version < NEWEST_VERSION => check_may_migrate(target)?,
        Some(_) => return Ok(()),
    }
    let code = sql::join(
        CREATE.lines().filter_map(|line| line.split("--").next()).flat_map(str::split_whitespace),
        " ",
    );
    let tables = code
        .split_inclusive(';')
        .filter(|statement| statement.trim_start().starts_with("CREATE TABLE"));
    other_subscribers::check(target, "", &format!("CREATE SCHEMA pgmi; {}", sql::join(tables, "")))
}

fn check_may_create(target: &mut Connection) -> Result<()> {
    let reply = target.query(
        "SELECT coalesce(has_schema_privilege(to_regnamespace('pgmi'), 'CREATE'), \
         has_database_privilege(current_database(), 'CREATE'))::text, current_database()",
    )?;
    if reply.get(0)? {
        return Ok(());
    }
    let user = target.user();
    let database = sql::pretty(&reply.get::<String>(1)?);
    let side = target.side();
    Err(Error::stop(
        format!("role {user} lacks the privilege to create pgmi's state tables on the {side}"),
        format!(
            "on the {side}, run: GRANT CREATE ON DATABASE {database} TO {user};\n  \
             or: CREATE SCHEMA pgmi AUTHORIZATION {user};"
        ),
    ))
}

fn check_may_migrate(target: &mut Connection) -> Result<()> {
    let owners: Vec<String> = target.column(
        "SELECT DISTINCT relowner::regrole FROM pg_class WHERE NOT pg_has_role(relowner, 'USAGE') \
         AND oid IN ('pgmi.table_state'::regclass, 'pgmi.subscription'::regclass)",
    )?;
    if owners.is_empty() {
        return check_may_create(target);
    }
    let user = target.user();
    Err(Error::stop(
        format!(
            "pgmi's state tables on the target need a migration, and role {user} does not own them"
        ),
        format!("on the target, run: GRANT {} TO {user};", sql::list(owners)),
    ))
}

/// Several subscriptions may set up or drop at once.
fn lock(target: &mut Transaction) -> Result<()> {
    target.execute(bind!("SELECT pg_advisory_xact_lock($1, 0)", LockKind::Schema as i32)).map(drop)
}

pub fn create_or_migrate(target: &mut Transaction) -> Result<()> {
    lock(target)?;
    if let Some(version) = version(target)? {
        return migration::migrate(target, version);
    }
    let schema =
        if target.holds("to_regnamespace('pgmi') IS NULL")? { "CREATE SCHEMA pgmi;" } else { "" };
    let no_defaults = Exchange::read(None, &[], target)?;
    target.execute(&no_defaults.around(&format!("{schema}{CREATE}"))).map(drop)
}

/// Reads the state in its newest form, and changes nothing. A state of an earlier release is migrated for the
/// reading, and that is rolled back. With no state, the result is empty.
pub fn read<T: Default>(
    target: &mut Connection,
    work: impl FnOnce(&mut Connection) -> Result<T>,
) -> Result<T> {
    match version(target)? {
        None => Ok(T::default()),
        Some(NEWEST_VERSION) => work(target),
        Some(_) => work(&mut *begin_trial(target)?),
    }
}

/// Begins a transaction in which the state has its newest form. It is for the caller to roll back.
pub fn begin_trial(target: &mut Connection) -> Result<Transaction<'_>> {
    if version(target)? < Some(NEWEST_VERSION) {
        check_may_migrate(target)?;
    }
    let mut trial = target.begin()?;
    // A client of the earlier release may be running, and must not queue behind these locks for long.
    trial.execute("SET LOCAL lock_timeout = '2s'")?;
    create_or_migrate(&mut trial)?;
    Ok(trial)
}

/// As `create_or_migrate`, in a transaction of its own.
pub fn migrate(target: &mut Connection) -> Result<()> {
    if version(target)? == Some(NEWEST_VERSION) {
        return Ok(());
    }
    check_may_write(target)?;
    let mut target = target.begin()?;
    create_or_migrate(&mut target)?;
    target.commit()
}

/// Forgets one subscription, or one move. The tables go with the last one, and so does an empty schema.
pub fn remove(target: &mut Connection, slot: &str) -> Result<()> {
    let mut target = target.begin()?;
    lock(&mut target)?;
    let tables = STATE_TABLES;
    for table in tables.iter().filter(|&&table| table != "version") {
        let deleted =
            target.execute(bind!(format!("DELETE FROM pgmi.{table} WHERE slot = $1"), slot));
        deleted.map_err(|error| {
            if *table == "queue" { queue::with_fix_for_damage(error) } else { error }
        })?;
    }
    if target.holds("NOT EXISTS (SELECT FROM pgmi.subscription UNION ALL SELECT FROM pgmi.move)")? {
        target.execute_without_event_triggers(&format!(
            "DROP TABLE {}; {}",
            sql::list(tables.iter().map(|table| format!("pgmi.{table}"))),
            sql::DROP_SCHEMA_IF_EMPTY
        ))?;
    }
    target.commit()
}
