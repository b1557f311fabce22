//! What the catalog says of a fence, and changing that without a race.
//!
//! A fence is a function. Its body says whether it is up and which attempt owns it. Its comment has the database's
//! setting from before it went up, and stays until the sessions that it made read-only have been ended.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::sql::{ident, literal};
use serde::Deserialize;

use crate::pg::Connection;

pub const SETTING: &str = "default_transaction_read_only";
/// A copy of the database has the fence's function too, and another value of this.
const THIS_DATABASE: &str = "(SELECT pg_catalog.concat(system_identifier, '/', oid) \
    FROM pg_catalog.pg_control_system(), pg_catalog.pg_database WHERE datname = pg_catalog.current_database())";
pub const FUNCTIONS: &str =
    "pg_proc WHERE pronamespace = to_regnamespace('pgmi') AND proname ~ '^fence_'";
const ATTEMPTS: usize = 3;

/// All fences of a database.
#[derive(Deserialize)]
pub struct Fences {
    pub all: Vec<FenceState>,
    /// Its name, quoted.
    pub database: String,
    identity: String,
    /// The database's own value of `SETTING`, as `name=value`.
    setting: Option<String>,
    digest: String,
}

#[derive(Deserialize)]
pub struct FenceState {
    pub function: String,
    body: String,
    comment: Option<String>,
}

fn digest() -> String {
    format!(
        "(SELECT coalesce(string_agg(concat(oid, ' ', xmin), ' ' ORDER BY oid), '') FROM {FUNCTIONS})"
    )
}

impl Fences {
    pub fn read(server: &mut Connection) -> Result<Self> {
        let query = format!(
            "SELECT ARRAY(SELECT json_build_object('function', proname, 'body', prosrc, 'comment', obj_description(oid, 'pg_proc')) \
                 FROM {FUNCTIONS} ORDER BY proname) AS all, \
             quote_ident(current_database()) AS database, {THIS_DATABASE} AS identity, {} AS digest, \
             (SELECT setting FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) AS setting \
              WHERE datname = current_database() AND setrole = 0 AND strpos(setting, $1) = 1) AS setting",
            digest()
        );
        server
            .select_one(bind!(query, format!("{SETTING}=")))?
            .ok_or_else(|| Error::unexpected("no row"))
    }

    /// Runs the statements that `decide` gives for the fences as they are, unless it gives none. They go in one
    /// message that fails if a fence has changed meanwhile, so a command that is suspended holds no lock, and
    /// does no harm when it wakes.
    pub fn change(
        server: &mut Connection,
        decide: impl Fn(&Self) -> Option<String>,
    ) -> Result<bool> {
        let mut attempts = 1;
        loop {
            let fences = Self::read(server)?;
            let Some(statements) = decide(&fences) else { return Ok(false) };
            let guard = format!(
                "BEGIN PERFORM pg_advisory_xact_lock(hashtext('pgmi fence')); IF {} <> {} THEN \
                 RAISE serialization_failure USING MESSAGE = 'another command has changed the fence'; END IF; END",
                digest(),
                literal(&fences.digest)
            );
            match server.execute(&format!(
                "SET LOCAL pgmi.is_fencing = on; DO {}; {statements}",
                literal(guard)
            )) {
                Err(error)
                    if attempts < ATTEMPTS
                        && error.sqlstate() == Some(SqlState::SERIALIZATION_FAILURE) =>
                {
                    attempts += 1
                }
                outcome => return outcome.map(|_| true),
            }
        }
    }

    pub fn find(&self, function: &str) -> Option<&FenceState> {
        self.all.iter().find(|state| state.function == function)
    }

    /// A fence of release 0.2 does not name its database. `pg_dump --create` copies the setting along with the function.
    pub fn is_up(&self, state: &FenceState) -> bool {
        state.body.contains("RAISE")
            && (!state.body.contains("system_identifier")
                || state.body.contains(&literal(&self.identity))
                || self.setting == Some(format!("{SETTING}=on")))
    }

    pub fn up(&self) -> impl Iterator<Item = &FenceState> {
        self.all.iter().filter(|state| self.is_up(state))
    }

    /// What `SETTING` was before any fence went up, as `name=value`.
    pub fn setting_before(&self) -> String {
        let before = self.up().next().map_or(&self.setting, |state| &state.comment);
        before.clone().unwrap_or(format!("{SETTING}=default"))
    }

    /// The statement that gives a fence this state.
    pub fn define(&self, function: &str, is_up: bool, owner: Option<&str>) -> String {
        // The user's event triggers may write to a published table during pgmi's own statements.
        let refusal = format!(
            "IF pg_catalog.current_setting('pgmi.is_fencing', true) IS DISTINCT FROM 'on' AND {THIS_DATABASE} = {} THEN \
             RAISE read_only_sql_transaction USING MESSAGE = 'this database has moved to another server, and pgmi has made it read-only'; END IF;",
            literal(&self.identity)
        );
        let owner = owner.map(|owner| format!("/* {owner} */ ")).unwrap_or_default();
        let body = format!("{owner}BEGIN {} RETURN NULL; END", if is_up { &refusal } else { "" });
        format!(
            "CREATE OR REPLACE FUNCTION {} RETURNS trigger LANGUAGE plpgsql AS {};",
            signature(function),
            literal(body)
        )
    }
}

impl FenceState {
    pub fn owner(&self) -> Option<&str> {
        Some(self.body.strip_prefix("/* ")?.split_once(" */")?.0)
    }

    /// Whether it is down, and sessions that began while it was up may still be there.
    pub fn is_just_lifted(&self) -> bool {
        !self.body.contains("RAISE") && self.comment.is_some()
    }
}

pub fn signature(function: &str) -> String {
    format!("pgmi.{}()", ident(function))
}
