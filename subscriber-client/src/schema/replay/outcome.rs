//! The target's tables around a statement: which it concerns, and whether they end as the source's did.

use serde::Deserialize;

use super::Command;
use crate::model::captured::Table;
use crate::model::error::{Error, Result};
use crate::model::oid::TargetOid;
use crate::model::sql::{self, TableName, ident, pretty};
use crate::pg::{Connection, Transaction, bind};
use crate::target::code;
use crate::target::{Distribution, IdentityColumns, truncate_statements};

#[derive(Deserialize)]
struct Found {
    bound: Option<String>,
    /// Each one's name and type.
    columns: Vec<(String, String)>,
}

pub fn find(name: &TableName, target: &mut Connection) -> Result<Option<TargetOid>> {
    let query = "SELECT c.oid::int8 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
                 WHERE nspname = $1 AND relname = $2 AND relkind IN ('r', 'p')";
    Ok(target.column(bind!(query, name.schema, name.name))?.pop())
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
    let name = command.altered_type().filter(|_| !command.has_words("add value"));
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

/// TRUNCATE refuses a table that another one refers to.
pub fn empty(tables: &[TargetOid], target: &mut Transaction) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let distributions = Distribution::read(tables, target)?;
    let names: Vec<(TargetOid, String)> = target.column(bind!(
        "SELECT json_build_array(oid::int8, concat(CASE relkind WHEN 'r' THEN 'ONLY ' END, oid::regclass)) \
         FROM pg_class WHERE oid = ANY ($1)",
        tables
    ))?;
    for (oid, name) in names {
        let table = (name.clone(), distributions.get(&oid));
        if let Some(statements) = truncate_statements(&[table], IdentityColumns::Continue)
            && target.attempt(|target| code::execute_on(oid, statements, target))?.is_ok()
        {
            continue;
        }
        code::execute_on(oid, vec![format!("DELETE FROM {name}")], target)?;
    }
    Ok(())
}

/// Fails unless the target's table has the source's bound, and each column that the source has changed.
pub fn check(table: &Table, target: &mut Connection) -> Result<()> {
    let name = &table.name;
    let found: Option<Found> = target.select_one(bind!(
        "SELECT pg_get_expr(relpartbound, c.oid) AS bound, ARRAY( \
             SELECT json_build_array(attname, format_type(atttypid, atttypmod)) FROM pg_attribute \
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns \
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1 AND relname = $2",
        name.schema,
        name.name
    ))?;
    let Some(Found { bound, columns }) = found else {
        return Err(Error::fatal(format!("afterwards the target has no table {name}")));
    };
    if bound != table.bound {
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
            let (shown, wanted) = (pretty(&column.name), &column.r#type);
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
        command.facts.checks.iter().filter(|_| command.has_words("detach partition"))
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
