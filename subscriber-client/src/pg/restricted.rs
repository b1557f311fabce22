//! Running statements as another role, in a way that the code which they call cannot undo.
//!
//! SET ROLE is no barrier, since a function can reset it. A SECURITY DEFINER function forbids that, but its owner can
//! alter it, and can leave a prepared statement or a deferred trigger behind for pgmi's role to run. The server's own
//! answer is the security-restricted operation, in which native replication applies changes too. SQL can enter one
//! through ANALYZE, which evaluates an index's predicate as the table's owner. So each role gets a temporary table with
//! one row, and the predicate of its index runs the statements. They get there in settings.

use std::sync::LazyLock;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, SqlState};
use pgmi_core::model::oid::RoleOid;
use pgmi_core::model::query::Query;
use pgmi_core::model::sql::literal;

/// The statement that gives the session its functions, unless it has them. A rollback can take them away again.
pub static SET_UP: LazyLock<String> =
    LazyLock::new(|| format!("DO {}", literal(include_str!("restricted.sql"))));

/// The setting for the call with this number, from 1.
pub fn setting(number: usize) -> String {
    format!("pgmi.call_{number}")
}

/// The statement that runs the calls. It returns the last one's count of rows, or -1 if one had a wrong count.
pub fn entry(role: RoleOid, calls: usize) -> String {
    format!(
        "SELECT pg_temp.pgmi_run_as({}, {calls}, pg_catalog.current_setting('search_path'))",
        role.0
    )
}

/// The statements that run these as `role`, in one transaction.
pub fn queries(role: RoleOid, statements: &[String]) -> Vec<Query<'static>> {
    let store = |(index, statement): (usize, &String)| {
        let setting = literal(setting(index + 1));
        let call = literal(format!(":{statement}"));
        bind!(format!("SELECT FROM pg_catalog.set_config({setting}, {call}, true)"))
    };
    statements
        .iter()
        .enumerate()
        .map(store)
        .chain([bind!(SET_UP.clone()), bind!(entry(role, statements.len()))])
        .collect()
}

/// Takes pgmi's own frames off an error's context. They would repeat the statement, with any value or password in it.
pub fn without_own_frames(context: String) -> Option<String> {
    if !context.contains(".pgmi_restricted()") {
        return Some(context);
    }
    let is_of_user = |line: &&str| {
        line.contains("function ") && !line.contains('\'') && !line.contains(".pgmi_restricted()")
    };
    let frames: Vec<&str> = context.lines().take_while(is_of_user).collect();
    (!frames.is_empty()).then(|| frames.join("\n"))
}

/// Whether the statement itself failed. A function that it calls could raise any SQLSTATE on purpose.
pub fn is_of_statement(error: &Error) -> bool {
    error.server().is_some_and(|error| error.is_of_restricted_statement)
}

pub fn lacks_privilege(error: &Error) -> bool {
    is_of_statement(error) && error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE)
}

/// Whether no function of the user's is in the context. Its frames are the function that runs the statement, the
/// predicate, ANALYZE and the function that runs that. The statement has one too, unless its error has a position.
pub fn is_raised_by_statement(context: &str) -> bool {
    let starts_frame = |line: &&str| line.starts_with("PL/") || line.starts_with("SQL ");
    let frames = context.lines().filter(starts_frame).count();
    let is_first = |words: &str| context.lines().next().is_some_and(|line| line.starts_with(words));
    context.contains(".pgmi_restricted()")
        && (frames == 5 && is_first("SQL statement") || frames == 4 && is_first("PL/"))
}
