//! Triggers and rules that are ALWAYS or REPLICA on the source keep the default state on the target until
//! the cutover, or they would write again what is replicated. A statement may change, rename or drop them.
//! So they have the states that they have on the source while it runs, and the scripts for the cutover are then written anew.

use pgmi_core::model::ddl::{Address, SchemaObject, Script, Stage};
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use serde::Deserialize;

use super::command::Command;
use super::outcome;
use crate::pg::Transaction;
use crate::store::deferred;

#[derive(Deserialize)]
struct Active {
    address: Address,
    table: TargetOid,
    name: String,
    suspend: String,
    resume: String,
}

fn active(target: &mut Transaction) -> Result<Vec<Active>> {
    target.select(
        "SELECT json_build_array(catalog::int8, oid::int8) AS address, relid::int8 AS table, format('%s %s %s', lower(kind), relid::regclass, name) AS name, \
             format('ALTER TABLE ONLY %s %s %s %I;', relid::regclass, CASE state WHEN 'A' THEN 'ENABLE' ELSE 'DISABLE' END, kind, name) AS suspend, \
             format('ALTER TABLE ONLY %s ENABLE %s %s %I;', relid::regclass, CASE state WHEN 'A' THEN 'ALWAYS' ELSE 'REPLICA' END, kind, name) AS resume \
         FROM (SELECT tableoid, oid, 'TRIGGER', tgname, tgrelid, tgenabled FROM pg_trigger UNION ALL \
               SELECT tableoid, oid, 'RULE', rulename, ev_class, ev_enabled FROM pg_rewrite) AS code (catalog, oid, kind, name, relid, state) \
         WHERE state IN ('A', 'R')",
    )
}

/// Returns those that the target has enabled of its own accord, if the statement can concern any.
pub fn enable_as_on_source(
    command: &Command,
    slot: &str,
    target: &mut Transaction,
) -> Result<Option<Vec<Address>>> {
    let makes_partition = command.tag == "CREATE TABLE" && command.kind.creates_partition;
    if !(makes_partition
        || ["ALTER ", "DROP ", "CREATE TRIGGER", "CREATE RULE"]
            .iter()
            .any(|start| command.tag.starts_with(start)))
    {
        return Ok(None);
    }
    let own = active(target)?.into_iter().map(|code| code.address).collect();
    let states = deferred::take_states(target, slot)?;
    if !states.is_empty() {
        target.execute(&states.join("\n"))?;
    }
    Ok(Some(own))
}

pub fn suspend_again(own: &[Address], slot: &str, target: &mut Transaction) -> Result<()> {
    suspend(|code| !own.contains(&code.address), slot, target)
}

/// For the start of a way back, whose target has had them enabled all along.
pub fn suspend_on(tables: &[TargetOid], slot: &str, target: &mut Transaction) -> Result<()> {
    let family = outcome::family(tables, &[], target)?;
    target
        .without_event_triggers(|target| suspend(|code| family.contains(&code.table), slot, target))
}

fn suspend(
    is_wanted: impl Fn(&Active) -> bool,
    slot: &str,
    target: &mut Transaction,
) -> Result<()> {
    for Active { name, suspend, resume, .. } in active(target)?.into_iter().filter(is_wanted) {
        target.execute(&suspend)?;
        let object =
            SchemaObject { kind: SchemaObject::STATE.into(), name, ..SchemaObject::default() };
        deferred::add(
            target,
            slot,
            &[(Stage::Cutover, &Script { sql: resume, object: Some(object), is_optional: false })],
        )?;
    }
    Ok(())
}
