//! The target's tables around a statement: which it concerns, and whether they end as the source's did.

use serde::Deserialize;

use super::Command;
use crate::model::captured::{OLD_ROWS_VALUE, Table};
use crate::model::error::{Error, Result};
use crate::model::oid::TargetOid;
use crate::model::sql::{self, TableName, ident, pretty};
use crate::pg::settings::{self, Scope};
use crate::pg::{Connection, Query, Transaction, bind};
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
    let Some(name) = command.partition() else { return Ok(None) };
    let path = sql::list(command.session.path.iter().map(|schema| ident(schema)));
    let replies = target.run_all([
        bind!("SELECT set_config('search_path', $1, true)", path),
        bind!("SELECT pg_catalog.to_regclass($1)::pg_catalog.oid", name),
        "SET LOCAL search_path = ''".into(),
    ])?;
    Ok(replies.get(1).and_then(|reply| reply.get(0).ok()).map(TargetOid))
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

pub fn column_names(table: TargetOid, target: &mut Connection) -> Result<Vec<String>> {
    target.column(bind!(
        "SELECT attname FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped",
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
            && target.attempt(|target| target.run_all(statements.iter().map(Query::from)))?.is_ok()
        {
            continue;
        }
        target.execute(&format!("DELETE FROM {name}"))?;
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

/// A default such as `now()` gives the old rows one value, and each server computes its own.
pub fn copy_old_rows_values(
    table: &Table,
    old_columns: &[String],
    target: &mut Connection,
) -> Result<()> {
    for column in table.columns.iter().filter(|column| !old_columns.contains(&column.name)) {
        let differs = bind!(
            format!(
                "(SELECT ({OLD_ROWS_VALUE}) FROM pg_attribute a WHERE attrelid = $1::regclass AND attname = $2) IS DISTINCT FROM $3"
            ),
            table.name.quoted(),
            column.name,
            column.old_rows_value
        );
        if !column.is_generated && target.holds(differs)? {
            let value = sql::nullable(column.old_rows_value.as_ref());
            let user_path = settings::user_search_path(Scope::Transaction);
            target.execute(&format!(
                "SELECT {user_path}; UPDATE {} SET {} = {value}; SET LOCAL search_path = ''",
                table.name.quoted(),
                ident(&column.name)
            ))?;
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
