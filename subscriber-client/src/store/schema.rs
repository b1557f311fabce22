//! Creating, recognising and removing the state tables.

use pgmi_wire::internal::STATE_TABLES;

use super::subscription_lock::LockKind;
use crate::model::error::{Error, Result, sqlstate};
use crate::model::sql::{self, literal};
use crate::pg::Connection;

const VERSION: u32 = 1;

/// Whether the target has state tables. Fails if a newer release made them.
pub fn exists(target: &mut Connection) -> Result<bool> {
    let is_there = "EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
                    WHERE nspname = 'pgmi' AND relname = 'version')";
    if !target.holds(is_there)? {
        return Ok(false);
    }
    let user = target.user();
    let found = target.query("SELECT max(version) FROM pgmi.version").map_err(|error| {
        let fix = format!(
            "on the target, run: GRANT ALL ON SCHEMA pgmi TO {user}; \
             GRANT ALL ON ALL TABLES IN SCHEMA pgmi TO {user};"
        );
        error.fix_for(sqlstate::INSUFFICIENT_PRIVILEGE, fix)
    })?;
    match found.get::<u32>(0)? {
        ..=VERSION => Ok(true),
        newer => Err(Error::stop(
            format!(
                "the target's pgmi schema has version {newer}, and this release reads up to version {VERSION}"
            ),
            "upgrade pgmi",
        )),
    }
}

/// Fails, with the fix, unless `create` would be allowed.
pub fn check_may_create(target: &mut Connection) -> Result<()> {
    let reply = target.query(
        "SELECT coalesce(has_schema_privilege(to_regnamespace('pgmi'), 'CREATE'), \
         has_database_privilege(current_database(), 'CREATE'))::text, current_database()",
    )?;
    if reply.get(0)? {
        return Ok(());
    }
    let (user, database) = (target.user(), sql::pretty(&reply.get::<String>(1)?));
    Err(Error::stop(
        format!("role {user} lacks the privilege to create pgmi's state tables on the target"),
        format!(
            "on the target, run: GRANT CREATE ON DATABASE {database} TO {user};\n  \
             or: CREATE SCHEMA pgmi AUTHORIZATION {user};"
        ),
    ))
}

/// Several subscriptions may set up or drop at once. Call it inside a transaction.
fn lock(target: &mut Connection) -> Result<()> {
    target
        .execute(&format!("SELECT pg_advisory_xact_lock({}, 0)", LockKind::Schema as i32))
        .map(drop)
}

/// Call it inside a transaction.
pub fn create(target: &mut Connection) -> Result<()> {
    lock(target)?;
    if exists(target)? {
        return Ok(());
    }
    if target.holds("to_regnamespace('pgmi') IS NULL")? {
        target.execute("CREATE SCHEMA pgmi")?;
    }
    target.execute(include_str!("schema.sql")).map(drop)
}

/// Forgets one subscription. The tables go with the last one, and so does an empty schema.
pub fn remove(target: &mut Connection, slot: &str) -> Result<()> {
    target.execute("BEGIN")?;
    lock(target)?;
    for table in STATE_TABLES.into_iter().filter(|&table| table != "version") {
        target.execute(&format!("DELETE FROM pgmi.{table} WHERE slot = {}", literal(slot)))?;
    }
    if target.holds("NOT EXISTS (SELECT FROM pgmi.subscription)")? {
        target.execute(&format!(
            "DROP TABLE {}; DO $$ BEGIN DROP SCHEMA pgmi; \
             EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege THEN END $$",
            sql::list(STATE_TABLES.map(|table| format!("pgmi.{table}")))
        ))?;
    }
    target.execute("COMMIT").map(drop)
}
