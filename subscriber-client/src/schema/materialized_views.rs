//! Refreshing the target's materialized views, each after those that it reads.
//!
//! The catalog does not say what a function reads. So a view is refreshed again if its locks show that it has
//! read one which is still to come, or if it has failed on one which is not populated yet.

use std::collections::VecDeque;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql::TableName;
use pgmi_core::sql::refusal_of_author;
use serde::Deserialize;

use super::explain::NAME_NOT_FOUND;
use crate::pg::{Begin, Connection, Server, Transaction};

#[derive(Deserialize)]
struct View {
    name: TableName,
    is_populated: bool,
    /// The catalog shows that a populated one reads it.
    is_needed: bool,
}

#[derive(Default)]
pub struct Refreshed {
    pub views: Vec<String>,
    /// Those that the target lacks.
    pub missing: Vec<String>,
}

/// Refreshes those that are populated on the source. One that they read, and that has been emptied there since, is
/// filled for them and then emptied again. A dry run does all in one transaction, and rolls that back.
pub fn refresh_all(
    SubscriptionOptions { map, exclusions, .. }: &SubscriptionOptions,
    is_dry_run: bool,
    source: &mut Connection,
    target: &mut Connection,
    on_refresh: impl Fn(&str),
) -> Result<Refreshed> {
    let found: Vec<View> = source.select(&format!(
        include_str!("materialized_views.sql"),
        name = TableName::as_json("view"),
        is_excluded = exclusions.has_relation("oid")
    ))?;
    let names = |is_wanted: fn(&View) -> bool| -> Vec<String> {
        found
            .iter()
            .filter(|view| is_wanted(view))
            .map(|view| map.apply(&view.name).to_string())
            .collect()
    };
    let mut missing: Vec<String> = target.column(bind!(
        "SELECT view FROM unnest($1::text[]) AS view WHERE to_regclass(view) IS NULL",
        names(|_| true)
    ))?;
    let present = |names: Vec<String>| -> Vec<String> {
        names.into_iter().filter(|view| !missing.contains(view)).collect()
    };
    let views = present(names(|view| view.is_populated));
    let needed = present(names(|view| view.is_needed));
    let spare = present(names(|view| !view.is_needed));
    check_authors(&needed, target)?;
    let report =
        |view: &str| views.iter().filter(|own| *own == view).for_each(|own| on_refresh(own));
    if is_dry_run {
        let mut target = target.begin()?;
        // The locks of earlier refreshes stay, so they tell nothing here. No result is kept, so that does no harm.
        in_order(
            needed,
            spare,
            |view| target.attempt(|target| refresh(view, false, target))?.map(|_| Vec::new()),
            |_| {},
        )?;
    } else {
        let refresh_one = |view: &str| {
            let mut target = target.begin()?;
            let read = refresh(view, false, &mut target)?;
            target.commit().map(|()| read)
        };
        for view in in_order(needed, spare, refresh_one, report)?
            .iter()
            .filter(|view| !views.contains(view))
        {
            let mut target = target.begin()?;
            target.execute_without_event_triggers(&format!(
                "REFRESH MATERIALIZED VIEW {view} WITH NO DATA"
            ))?;
            target.commit()?;
        }
    }
    let populated = names(|view| view.is_populated);
    missing.retain(|view| populated.contains(view));
    Ok(Refreshed { views, missing })
}

/// The views that cannot be read on the target, although they can on the source.
pub fn left_empty(source: &Server, target: &mut Connection) -> Result<Vec<String>> {
    const NAMES: &str = "SELECT oid::regclass FROM pg_class WHERE relkind = 'm' AND relispopulated = $1 ORDER BY oid";
    let mut empty: Vec<String> = target.column(bind!(NAMES, false))?;
    if !empty.is_empty() {
        let filled: Vec<String> = source.connect()?.column(bind!(NAMES, true))?;
        empty.retain(|view| filled.contains(view));
    }
    Ok(empty)
}

/// Refreshes each of these views in a transaction of its own, after those that it reads. The flag asks for CONCURRENTLY.
/// `on_end` gets each one's outcome, and the others go on after a failure that is the view's own.
pub fn refresh_each(
    views: &[(String, bool)],
    target: &mut Connection,
    mut on_end: impl FnMut(&str, Result<()>, &mut Connection) -> Result<()>,
) -> Result<()> {
    let mut waiting: VecDeque<&(String, bool)> = views.iter().collect();
    let mut put_back = 0;
    while let Some(next @ (view, is_concurrent)) = waiting.pop_front() {
        let mut refresh_one = || {
            check_authors(std::slice::from_ref(view), target)?;
            let is_filled = "(SELECT relispopulated FROM pg_class WHERE oid = $1::regclass)";
            let is_concurrent = *is_concurrent && target.holds(bind!(is_filled, view))?;
            let mut target = target.begin()?;
            let read = refresh(view, is_concurrent, &mut target)?;
            target.commit().map(|()| read)
        };
        let outcome = refresh_one();
        let comes_too_early = match &outcome {
            Ok(read) => {
                read.iter().any(|read| waiting.iter().any(|(other, _)| *other == read.to_string()))
            }
            Err(error) => error.sqlstate() == Some(SqlState::NOT_IN_STATE),
        };
        match outcome {
            _ if comes_too_early && put_back < waiting.len() => {
                waiting.push_back(next);
                put_back += 1;
            }
            Err(error)
                if !error.is_fatal() || error.sqlstate() == Some(SqlState::QUERY_CANCELED) =>
            {
                return Err(error);
            }
            outcome => {
                on_end(view, outcome.map(drop), target)?;
                put_back = 0;
            }
        }
    }
    Ok(())
}

/// The server refreshes a view as its owner, which must not lend its rights to another role's function.
fn check_authors(views: &[String], target: &mut Connection) -> Result<()> {
    let found: Vec<(String, String, String, String)> = target.column(bind!(
        "WITH RECURSIVE uses (view, catalog, id) AS ( \
             SELECT view, 'pg_class'::regclass::oid, view::oid FROM unnest($1::text[]::regclass[]) AS view \
             UNION SELECT view, refclassid, refobjid FROM uses JOIN pg_rewrite r ON catalog = 'pg_class'::regclass AND ev_class = id \
             JOIN pg_class c ON c.oid = id AND (c.oid = view OR relkind = 'v') JOIN pg_depend ON classid = r.tableoid AND objid = r.oid) \
         SELECT json_build_array(view, 'function ' || p.oid::regprocedure, proowner::regrole, relowner::regrole) \
         FROM uses JOIN pg_class c ON c.oid = view \
         JOIN pg_proc p ON p.oid = CASE catalog WHEN 'pg_proc'::regclass THEN id \
             WHEN 'pg_operator'::regclass THEN (SELECT oprcode::oid FROM pg_operator WHERE oid = id) END \
         WHERE NOT prosecdef AND NOT pg_has_role(proowner, relowner, 'MEMBER') AND NOT pg_has_role(proowner, current_user, 'MEMBER') LIMIT 1",
        views
    ))?;
    let Some((view, function, author, owner)) = found.first() else { return Ok(()) };
    Err(refusal_of_author(&format!("refreshing {view}"), function, author, owner)
        .extend_hint("Or leave the views out with --no-refresh"))
}

/// Returns those that it has refreshed. It turns to the `spare` ones only if a view cannot be refreshed without.
fn in_order(
    needed: Vec<String>,
    mut spare: Vec<String>,
    mut refresh: impl FnMut(&str) -> Result<Vec<TableName>>,
    on_refresh: impl Fn(&str),
) -> Result<Vec<String>> {
    let mut waiting = VecDeque::from(needed.clone());
    let mut done = Vec::new();
    // Once every view that waits has been put back, they read each other, and no order is better.
    let mut put_back = 0;
    while let Some(view) = waiting.pop_front() {
        let may_wait = put_back < waiting.len();
        match refresh(&view) {
            Ok(read)
                if may_wait && read.iter().any(|other| waiting.contains(&other.to_string())) => {}
            Ok(_) => {
                on_refresh(&view);
                done.push(view);
                put_back = 0;
                continue;
            }
            Err(error)
                if error.sqlstate() == Some(SqlState::NOT_IN_STATE)
                    && (may_wait || !spare.is_empty()) =>
            {
                if !may_wait {
                    waiting.extend(spare.drain(..));
                    put_back = 0;
                }
            }
            Err(error) if error.is_fatal() && !needed.contains(&view) => continue,
            Err(error) => return Err(error),
        }
        waiting.push_back(view);
        put_back += 1;
    }
    Ok(done)
}

/// Returns the materialized views that it has read.
fn refresh(view: &str, is_concurrent: bool, target: &mut Transaction) -> Result<Vec<TableName>> {
    let how = if is_concurrent { "CONCURRENTLY " } else { "" };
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
        "SET LOCAL row_security TO DEFAULT; {}{}; REFRESH MATERIALIZED VIEW {how}{view}; SET LOCAL search_path = ''",
        settings::user_settings(Scope::Transaction),
        of_owner.concat()
    )).map_err(|error| explain(error, view, target))?;
    target.fix_settings()?;
    target.column(&format!(
        "SELECT {} FROM pg_class c WHERE relkind = 'm' AND oid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid())",
        TableName::as_json("c.oid")
    ))
}

fn explain(error: Error, view: &str, target: &Connection) -> Error {
    let error = error.context(format!("cannot refresh {view}"));
    if !target.capabilities().restricts_path_in_maintenance || !error.is_any_of(&NAME_NOT_FOUND) {
        return error;
    }
    error.with_hint(
        "from PostgreSQL 17 on, a refresh has no user's schema on the search_path; on both servers, \
         give its function a path of its own: ALTER FUNCTION ... SET search_path = ...",
    )
}
