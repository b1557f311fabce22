//! The target's tables around a statement: which it concerns, and whether they end as the source's did.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::captured::CapturedTable;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::older_definitions::as_newer_versions_print;
use pgmi_core::model::sql::{self, TableName, ident, pretty};
use pgmi_core::sql::TargetTable;
use serde::Deserialize;

use super::command::Command;
use super::grants::name_of;
use crate::pg::{Connection, Transaction};
use crate::target::Catalog;

#[derive(Deserialize)]
struct FoundTable {
    bound: Option<String>,
    /// Each one's name and type.
    columns: Vec<(String, String)>,
}

pub fn find(name: &TableName, target: &mut Connection) -> Result<Option<TargetOid>> {
    let query = "SELECT c.oid::int8 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
                 WHERE nspname = $1 AND relname = $2 AND relkind IN ('r', 'p')";
    Ok(target.column(bind!(query, name.schema, name.name))?.pop())
}

/// One of the schemas of a statement's objects, if the target has none of them. Such a statement is not for the target.
pub fn absent_schema(command: &Command, target: &mut Connection) -> Result<Option<String>> {
    let touched = command.facts.outcome.objects.iter().map(|object| object.schema.as_deref());
    let dropped = command.drops.objects.iter().map(|object| object.schema.as_deref());
    let schemas: Option<Vec<&str>> = touched.chain(dropped).collect();
    let former = command
        .statement
        .as_ref()
        .filter(|_| command.tag == "ALTER SCHEMA")
        .map(|own| name_of(own.token(2)));
    let schemas: Vec<&str> =
        former.as_deref().map(|name| vec![name]).or(schemas).unwrap_or_default();
    // With the schema that it moves an object to, a statement does not say where that object was.
    if schemas.is_empty() || command.tag == "CREATE SCHEMA" || command.kind.sets_schema {
        return Ok(None);
    }
    let has_any = target.holds(bind!(
        "EXISTS (SELECT FROM pg_namespace WHERE nspname = ANY ($1::text[]::name[]))",
        schemas
    ))?;
    Ok(schemas.first().filter(|_| !has_any).map(|schema| (*schema).to_owned()))
}

/// The partition that a statement attaches or detaches.
pub fn partition(command: &Command, target: &mut Transaction) -> Result<Option<TargetOid>> {
    Ok(resolve("to_regclass", command.partition(), command, target)?.map(TargetOid))
}

/// The OID that one of the `to_reg` functions gives for a name, under the statement's `search_path`.
fn resolve(
    function: &str,
    name: Option<&str>,
    command: &Command,
    target: &mut Transaction,
) -> Result<Option<u32>> {
    let Some(name) = name else { return Ok(None) };
    let path = sql::list(command.session.path.iter().map(|schema| ident(schema)));
    let replies = target.run_all([
        bind!("SELECT set_config('search_path', $1, true)", path),
        bind!(format!("SELECT pg_catalog.{function}($1)::pg_catalog.oid"), name),
        "SET LOCAL search_path = ''".into(),
    ])?;
    Ok(replies.get(1).and_then(|reply| reply.get(0).ok()))
}

/// The tables that store a value of the type which a statement alters, or a row of one of `tables`, at any depth.
pub fn users_of_types(
    command: &Command,
    tables: &[TargetOid],
    target: &mut Transaction,
) -> Result<Vec<TargetOid>> {
    // A new label does not concern the rows that are on their way.
    let name = command.altered_type().filter(|_| !command.kind.adds_enum_value);
    let altered = resolve("to_regtype", name, command, target)?;
    if altered.is_none() && tables.is_empty() {
        return Ok(Vec::new());
    }
    target.column(bind!(include_str!("users_of_types.sql"), altered, tables))
}

/// `trees` with all tables below and above them, and `single` with all above them.
pub fn family(
    trees: &[TargetOid],
    single: &[TargetOid],
    target: &mut Connection,
) -> Result<Vec<TargetOid>> {
    if trees.is_empty() && single.is_empty() {
        return Ok(Vec::new());
    }
    target.column(bind!(
        "WITH RECURSIVE below (oid) AS (SELECT unnest($1::oid[]) UNION SELECT inhrelid FROM below JOIN pg_inherits ON inhparent = below.oid) \
         SELECT oid::int8 FROM below UNION SELECT id::int8 FROM unnest($2::oid[]) AS id \
         UNION SELECT relid::oid::int8 FROM unnest($1::oid[] || $2::oid[]) AS id, pg_partition_ancestors(id)",
        trees,
        single
    ))
}

/// The tables that have a foreign key of this name.
pub fn with_foreign_key(name: &str, target: &mut Connection) -> Result<Vec<TargetOid>> {
    target.column(bind!(
        "SELECT conrelid::int8 FROM pg_constraint WHERE conname = $1 AND contype = 'f'",
        name
    ))
}

/// The partitioned tables above this one.
pub fn ancestors(table: TargetOid, target: &mut Connection) -> Result<Vec<TargetOid>> {
    target.column(bind!(
        "SELECT relid::oid::int8 FROM pg_partition_ancestors($1::oid) WHERE relid <> $1::oid",
        table
    ))
}

/// Fails unless the target's table has the source's bound, and each column that the source has changed.
pub fn check(table: &CapturedTable, target: &mut Connection) -> Result<()> {
    let name = &table.name;
    let found: Option<FoundTable> = target.select_one(bind!(
        "SELECT pg_get_expr(relpartbound, c.oid) AS bound, ARRAY( \
             SELECT json_build_array(attname, format_type(atttypid, atttypmod)) FROM pg_attribute \
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns \
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1 AND relname = $2",
        name.schema,
        name.name
    ))?;
    let Some(FoundTable { bound, columns }) = found else {
        return Err(Error::fatal(format!("afterwards the target has no table {name}")));
    };
    let [here, there] = [&bound, &table.bound]
        .map(|bound| bound.as_ref().map(|own| as_newer_versions_print("table", own)));
    if here != there {
        let [there, here] =
            [&table.bound, &bound].map(|bound| bound.as_deref().unwrap_or("no partition"));
        return Err(Error::fatal(format!(
            "afterwards {name} is {there} on the source, and {here} on the target"
        )));
    }
    for column in &table.columns {
        let own =
            columns.iter().find(|(name, _)| *name == column.name).map_or("missing", |(_, own)| own);
        if own != column.r#type {
            let shown = pretty(&column.name);
            let wanted = &column.r#type;
            return Err(Error::fatal(format!(
                "afterwards {name}.{shown} is {wanted} on the source, and {own} on the target"
            )));
        }
    }
    Ok(())
}

/// DETACH CONCURRENTLY may leave a CHECK on the partition, which a plain DETACH does not.
pub fn add_checks(command: &Command, target: &mut Connection) -> Result<()> {
    for (table, name, definition) in
        command.facts.checks.iter().filter(|_| command.kind.detaches_partition)
    {
        if target.holds(bind!(
            "NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = $1::regclass AND conname = $2)",
            table,
            name
        ))? {
            target.run_all([bind!(format!(
                "ALTER TABLE {table} ADD CONSTRAINT {} {definition}",
                ident(name)
            ))])?;
        }
    }
    Ok(())
}

/// The table as this transaction has left it so far.
pub(super) fn describe(
    table: TargetOid,
    target: &mut Connection,
) -> Result<Option<Arc<TargetTable>>> {
    let described = Catalog::new(target.capabilities()).find(target, table)?;
    // Reading the catalog has turned scans off.
    target.execute("SET LOCAL enable_seqscan = on").map(|_| described)
}
