//! Refreshing the target's materialized views, each after those that it reads.
//!
//! The catalog does not say what a function reads. So a view is refreshed again if its locks show that it has
//! read one which is still to come, or if it has failed on one which is not populated yet.

use std::collections::VecDeque;

use super::explain::NAME_NOT_FOUND;
use crate::model::error::{Error, Result, SqlState};
use crate::model::name_map::NameMap;
use crate::model::sql::TableName;
use crate::pg::settings::{self, Scope};
use crate::pg::{Connection, bind};

/// Refreshes those that are populated on the source. Returns those that the target lacks.
pub fn refresh_all(
    map: &NameMap,
    source: &mut Connection,
    target: &mut Connection,
    on_refresh: impl Fn(&str),
) -> Result<Vec<String>> {
    let views: Vec<TableName> = source.column(&format!( "WITH RECURSIVE reads (view, relation) AS ( \
            SELECT oid, oid FROM pg_class WHERE relkind = 'm' AND relispopulated \
            UNION SELECT view, refobjid FROM reads JOIN pg_rewrite r ON ev_class = relation \
            JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass) \
         SELECT {} FROM reads GROUP BY view ORDER BY count(*), view::regclass::text", TableName::as_json("view")))?;
    let views: Vec<String> = views.iter().map(|view| map.apply(view).to_string()).collect();
    let missing: Vec<String> = target.column(bind!(
        "SELECT view FROM unnest($1::text[]) AS view WHERE to_regclass(view) IS NULL",
        views
    ))?;
    let mut waiting: VecDeque<String> =
        views.into_iter().filter(|view| !missing.contains(view)).collect();
    // Once every view that waits has been put back, they read each other, and no order is better.
    let mut put_back = 0;
    while let Some(view) = waiting.pop_front() {
        let is_too_early = match refresh(&view, target) {
            Ok(read) => {
                put_back < waiting.len()
                    && read.iter().any(|other| waiting.contains(&other.to_string()))
            }
            Err(error)
                if put_back < waiting.len() && error.sqlstate() == Some(SqlState::NOT_IN_STATE) =>
            {
                true
            }
            Err(error) => return Err(explain(error, &view, target)),
        };
        if is_too_early {
            waiting.push_back(view);
            put_back += 1;
        } else {
            on_refresh(&view);
            put_back = 0;
        }
    }
    Ok(missing)
}

/// Returns the materialized views that it has read.
fn refresh(view: &str, target: &mut Connection) -> Result<Vec<TableName>> {
    let mut target = target.begin()?;
    // The view's query may depend on the settings that its users have, and above all its owner.
    let of_owner: Vec<String> = target.column(bind!(
        "SELECT format(', pg_catalog.set_config(%L, %L, true)', key, substr(setting, length(key) + 2)) \
         FROM pg_db_role_setting, unnest(setconfig) AS setting, split_part(setting, '=', 1) AS key \
         WHERE setrole = (SELECT relowner FROM pg_class WHERE oid = $1::regclass) \
         AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database())) \
         AND key !~* 'timeout|transaction|^(role|session_authorization|client_encoding|standard_conforming_strings)$' \
         AND NOT EXISTS (SELECT FROM pg_settings WHERE name = key AND context <> 'user') ORDER BY setdatabase",
        view
    ))?;
    target.execute_without_event_triggers(&format!(
        "SET LOCAL row_security TO DEFAULT; {}{}; REFRESH MATERIALIZED VIEW {view}; SET LOCAL search_path = ''",
        settings::user_settings(Scope::Transaction),
        of_owner.concat()
    ))?;
    target.fix_settings()?;
    let read = target.column(
        &format!("SELECT {} FROM pg_class c WHERE relkind = 'm' AND oid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid())", TableName::as_json("c.oid")),
    )?;
    target.commit().map(|()| read)
}

fn explain(error: Error, view: &str, target: &Connection) -> Error {
    let error = error.context(format!("cannot refresh {view}"));
    if target.major_version() < 17 || !error.is_any_of(&NAME_NOT_FOUND) {
        return error;
    }
    error.with_hint(
        "from PostgreSQL 17 on, a refresh has no user's schema on the search_path; on both servers, \
         give its function a path of its own: ALTER FUNCTION ... SET search_path = ...",
    )
}
