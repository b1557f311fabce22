//! A server's databases: listing them, and creating one as another server has it.

use pgmi_core::bind;
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::server_move::DatabaseEntry;
use pgmi_core::model::sql::{ident, pretty};

use crate::pg::Connection;
use crate::schema::locale::CREATION;

/// It leaves out template0, which no one can change, and a database whose DROP was cut short.
pub(super) fn list(server: &mut Connection) -> Result<Vec<DatabaseEntry>> {
    server.select(&format!(
        "SELECT d.oid::int8, datname AS name, datistemplate AS is_template, datallowconn AS allows_connections, \
             ({CREATION}) AS creation, spcname AS tablespace \
         FROM pg_database d JOIN pg_tablespace t ON t.oid = dattablespace WHERE datname <> 'template0' AND datconnlimit <> -2 ORDER BY datname"
    ))
}

/// Zero if the role may not ask.
pub(super) fn bytes(database: u32, server: &mut Connection) -> Result<u64> {
    let query = "SELECT coalesce(CASE WHEN has_database_privilege($1::oid, 'CONNECT') THEN pg_database_size($1::oid) END, 0)";
    server.query(bind!(query, database))?.get(0)
}

pub(super) fn has_tablespace(name: &str, target: &mut Connection) -> Result<bool> {
    let condition = "$1 = 'pg_default' OR EXISTS (SELECT FROM pg_tablespace WHERE spcname = $1 AND has_tablespace_privilege(oid, 'CREATE'))";
    target.holds(bind!(condition, name))
}

/// Its owner, grants and settings come with its schema.
pub(super) fn create(name: &str, original: &DatabaseEntry, target: &mut Connection) -> Result<()> {
    let mut statement = format!("CREATE DATABASE {} {}", ident(name), original.creation);
    // The target's template may have another provider.
    if target.capabilities().has_locale_providers
        && !original.creation.contains(" LOCALE_PROVIDER ")
    {
        statement += " LOCALE_PROVIDER libc";
    }
    if original.tablespace != "pg_default" && has_tablespace(&original.tablespace, target)? {
        statement += &format!(" TABLESPACE {}", ident(&original.tablespace));
    }
    target.execute(&statement).map(drop).map_err(|error| {
        let by_hand = format!(
            "create the empty database {} on the target yourself, with a locale that it has",
            pretty(&original.name)
        );
        (error.context("cannot create the database"))
            .hint_for(
                SqlState::INSUFFICIENT_PRIVILEGE,
                format!("on the target, run: ALTER ROLE {} CREATEDB;", target.user()),
            )
            .with_hint(format!(
                "install the locale on the target's host and restart the server, or {by_hand}"
            ))
    })
}

/// The name of the empty database in which a plan tries the schemas.
pub(super) fn for_trial(slot: &str) -> String {
    crate::source::object_name("pgmi_trial", slot)
}

/// A plan that was killed may have left it.
pub(super) fn drop_trial(slot: &str, target: &mut Connection) -> Result<()> {
    let name = for_trial(slot);
    if target.holds(bind!("$1 IN (SELECT datname FROM pg_database)", name))? {
        target.execute(&format!("DROP DATABASE {} WITH (FORCE)", ident(&name)))?;
    }
    Ok(())
}
