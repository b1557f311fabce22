//! What to say when a statement of the schema copy fails. `check` and `run` say the same.

use pgmi_core::bind;
use pgmi_core::model::ddl::{SchemaObject, Script};
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::sql;

use super::server::roles;

use crate::pg::Connection;

const MAX_SHOWN_CHARACTERS: usize = 400;

pub struct Explained {
    error: Error,
    pub fix: Fix,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Fix {
    /// Statements for the target, and the flag that does without them.
    Run {
        statements: String,
        or_flag: Option<&'static str>,
    },
    Advice(String),
}

impl Explained {
    pub fn into_error(self) -> Error {
        match self.fix {
            Fix::Run { statements, or_flag } => {
                let alternative =
                    or_flag.map(|flag| format!("\n  or add {flag}")).unwrap_or_default();
                self.error.with_hint(format!("on the target, run: {statements}{alternative}"))
            }
            Fix::Advice(advice) => self.error.with_hint(advice),
        }
    }
}

pub fn explain(error: Error, script: &Script, target: &mut Connection) -> Result<Explained> {
    let Some(object) = &script.object else {
        let error = error.context("could not create an index that was dropped for a load");
        return Ok(Explained { error, fix: Fix::Advice("correct the cause and run again".into()) });
    };
    let lines = script.sql.lines().filter(|line| !line.starts_with("SET LOCAL "));
    let statement = sql::on_one_line(&sql::join(lines, "\n"));
    let fix = match fix_for(&error, object, &statement, target)? {
        Some(fix) => fix,
        // Its options may hold a password.
        None if object.is("USER MAPPING") => Fix::Advice("create it on the target by hand".into()),
        None if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => Fix::Run {
            statements: format!(
                "{statement} -- as its owner or a superuser; pgmi run creates what it needs, and then stops here"
            ),
            or_flag: flag_to_omit(object),
        },
        None => {
            let advice = "correct the cause, or create the object on the target by hand";
            Fix::Advice(format!("{advice}, and run again. {}", quote_statement(&statement)))
        }
    };
    let verb = if object.address.is_some() { "create" } else { "copy" };
    Ok(Explained { error: error.context(format!("could not {verb} {object}")), fix })
}

fn flag_to_omit(object: &SchemaObject) -> Option<&'static str> {
    match object.kind.as_str() {
        SchemaObject::OWNER => Some("--no-owner"),
        "ACL" | "DEFAULT ACL" => Some("--no-acl"),
        _ => None,
    }
}

fn fix_for(
    error: &Error,
    object: &SchemaObject,
    statement: &str,
    target: &mut Connection,
) -> Result<Option<Fix>> {
    let run = |statements: String| Fix::Run { statements, or_flag: flag_to_omit(object) };
    let advice = |text: &str| Some(Fix::Advice(text.to_owned()));
    // Several kinds of missing object share a SQLSTATE, so the words choose the advice.
    let message = error.server().map_or("", |error| &error.message);

    Ok(match error.sqlstate() {
        Some(SqlState::INSUFFICIENT_PRIVILEGE) if object.is("EXTENSION") => {
            let schema = statement
                .rsplit_once(" WITH SCHEMA ")
                .and_then(|(_, schema)| schema.strip_suffix(';'));
            Some(run(format!(
                "{} -- as a superuser",
                create_extension(&object.name, schema, target)?
            )))
        }
        Some(SqlState::INSUFFICIENT_PRIVILEGE) if message.contains("row-level security") => {
            Some(run(format!("ALTER ROLE {} BYPASSRLS;", target.user())))
        }
        Some(SqlState::INSUFFICIENT_PRIVILEGE) => grants_for(object, target)?.map(run),
        _ if let Some(statement) = roles::create_missing(error) => Some(run(statement)),
        Some(SqlState::FEATURE_NOT_SUPPORTED | SqlState::UNDEFINED_FILE)
            if object.is("EXTENSION") =>
        {
            advice("install its package on the target's host")
        }
        _ if object.is("COLLATION") || message.starts_with("collation \"") => advice(
            "install its locale on the target's host, restart that server, and have a superuser run \
             SELECT pg_import_system_collations('pg_catalog') there",
        ),
        _ if is_in_function(error) && error.is_any_of(&NAME_NOT_FOUND) => advice(
            "the function names an object without its schema. On the source, and on the target if it is there \
             already, give it a path of its own: ALTER FUNCTION ... SET search_path = ...",
        ),
        _ => None,
    })
}

/// A sentence for a hint, with the start of a statement that has failed.
pub fn quote_statement(statement: &str) -> String {
    let shown: String = statement.chars().take(MAX_SHOWN_CHARACTERS).collect();
    let more = if shown.len() < statement.len() { " ..." } else { "" };
    format!("The statement is: {}{more}", sql::on_one_line(&shown))
}

pub const NAME_NOT_FOUND: [SqlState; 3] =
    [SqlState::UNDEFINED_FUNCTION, SqlState::UNDEFINED_OBJECT, SqlState::UNDEFINED_TABLE];

/// Whether it arose in the body of a function that the statement uses.
pub fn is_in_function(error: &Error) -> bool {
    error.server().is_some_and(|error| error.notes.iter().any(|note| note.contains("SQL function")))
}

/// With the extensions that it requires, which so far exist only in this transaction.
fn create_extension(name: &str, schema: Option<&str>, target: &mut Connection) -> Result<String> {
    let statements: Vec<String> = target.column(bind!(
        "SELECT concat(CASE WHEN schema NOT IN ('pg_catalog', 'public') THEN format('CREATE SCHEMA IF NOT EXISTS %s; ', schema) END, \
             format('CREATE EXTENSION IF NOT EXISTS %I', name), ' SCHEMA ' || schema, ' CASCADE;') \
         FROM (SELECT extname::text, extnamespace::regnamespace::text, oid FROM pg_extension \
               WHERE extname IN (SELECT unnest(requires) FROM pg_available_extension_versions WHERE name = $1::text) \
               UNION ALL SELECT $1, $2::text, NULL) AS e (name, schema, oid) ORDER BY oid",
        name,
        schema
    ))?;
    Ok(statements.join(" "))
}

/// The privileges that creating the object takes, and that are lacking.
fn grants_for(object: &SchemaObject, target: &mut Connection) -> Result<Option<String>> {
    let gives_away = object.is(SchemaObject::OWNER);
    let acts_as_owner = gives_away || object.address.is_none() || object.is("DEFAULT ACL");
    let membership = if target.capabilities().has_set_role_option { "SET" } else { "MEMBER" };
    let grants: Vec<String> = target.column(bind!(
        "SELECT format('GRANT %I TO %I;', rolname, current_user) FROM pg_roles \
         WHERE rolname = $1 AND NOT (pg_has_role(oid, $2) AND pg_has_role(oid, 'USAGE')) \
         UNION ALL SELECT format('GRANT USAGE, CREATE ON SCHEMA %I TO %I;', nspname, rolname) FROM pg_namespace n, pg_roles r \
         WHERE nspname = $3 AND rolname = coalesce($4, current_user) AND NOT has_schema_privilege(r.oid, n.oid, 'CREATE') \
             AND NOT pg_has_role(nspowner, 'USAGE') \
         UNION ALL SELECT format('GRANT CREATE ON DATABASE %I TO %I;', current_database(), current_user) \
         WHERE $5 AND NOT has_database_privilege(current_database(), 'CREATE')",
        object.owner.as_ref().filter(|_| acts_as_owner),
        membership,
        object.schema.as_ref().filter(|_| gives_away || object.address.is_some()),
        object.owner.as_ref().filter(|_| gives_away),
        object.is("SCHEMA"),
    ))?;
    Ok((!grants.is_empty()).then(|| grants.join(" ")))
}
