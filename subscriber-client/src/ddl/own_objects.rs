//! Stops a statement that would drop or replace an object which only the target has.
//!
//! No list of causes is kept. The statement is tried out, and what it dropped is compared with what the source did.

use pgmi_core::bind;
use pgmi_core::model::captured::GUARDED_KINDS;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::query::Json;
use pgmi_core::model::sql;
use rustc_hash::FxHashSet;

use super::run::Runner;
use crate::pg::Transaction;
use crate::target::is_shard_condition;

const MAX_NAMED: usize = 10;
/// Version 1 of the capture cannot tell whether the source had the others, and none of those holds data.
const RELATION_KINDS: usize = 5;

/// An object's catalog, its OID, and the number of its column or 0.
type ObjectAddress = (u32, u32, i32);

/// `replicated` has the subscription's tables, whose partitions may be the target's own choice.
pub fn check(
    runner: &Runner,
    sql: &str,
    replicated: &[TargetOid],
    target: &mut Transaction,
) -> Result<()> {
    let command = runner.command;
    if let Some(view) = command.facts.new_view.as_ref().filter(|_| command.kind.may_replace)
        && target.holds(bind!(
            "EXISTS (SELECT FROM pg_type WHERE typrelid = to_regclass($1) AND age(xmin) > 0)",
            view
        ))?
    {
        return Err(Error::stop(
            format!("it would replace the view {view}, which only the target had"),
            "on the target, give that view another name, and run again",
        ));
    }
    if !command.may_drop() {
        return Ok(());
    }
    let dropped = runner.try_out(sql, target, |target| {
        target.column::<ObjectAddress>(include_str!("dropped_objects.sql"))
    })?;
    let Some(dropped) = dropped.filter(|dropped| !dropped.is_empty()) else { return Ok(()) };
    let kinds = if command.drops.is_complete {
        &GUARDED_KINDS[..]
    } else {
        &GUARDED_KINDS[..RELATION_KINDS]
    };
    let is_shard = is_shard_condition(target)?;
    let described: Vec<(String, String)> = target.column(bind!(
        format!(include_str!("guarded_objects.sql"), is_shard = is_shard),
        Json(dropped),
        kinds,
        replicated
    ))?;
    let on_source: FxHashSet<(&str, &str)> = command
        .drops
        .objects
        .iter()
        .map(|object| (object.kind.as_str(), object.identity.as_str()))
        .collect();
    let own: Vec<String> = described
        .iter()
        .filter(|(kind, identity)| !on_source.contains(&(kind, identity)))
        .map(|(kind, identity)| format!("{kind} {identity}"))
        .collect();
    if own.is_empty() {
        return Ok(());
    }
    let more = if own.len() > MAX_NAMED { " and others" } else { "" };
    Err(refusal(&format!(
        "{}{more}, which the source did not drop",
        sql::list(own.iter().take(MAX_NAMED))
    )))
}

pub fn refusal(what: &str) -> Error {
    Error::stop(
        format!("on the target it would also drop {what}"),
        "on the target, move that out of the statement's way, or make it independent of what is dropped. Then run again",
    )
}
