//! The fixes that publish a table. Once it is published, UPDATE and DELETE on it fail unless its replica identity is
//! in order, so each fix sees to that first.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::{self, TableName};
use serde::Deserialize;

use super::replica_identity::{HAS_KEY, IS_IDENTITY_INDEX};
use crate::pg::Connection;

/// A condition on a row `c` of `pg_class`, that it has a virtual generated column.
pub const HAS_VIRTUAL_COLUMN: &str = "EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped)";

#[derive(Deserialize)]
struct TableToPublish {
    name: String,
    needs_full: bool,
    /// From 18 on, its identity must not have a generated column that is not published. A virtual one never is.
    has_stored_column: bool,
    has_virtual_column: bool,
}

/// What the source needs before some tables can be published.
pub struct Needs(Vec<TableToPublish>);

impl Needs {
    /// For these tables with their partitions, or for all. With `wants_full`, each is to get REPLICA IDENTITY FULL.
    pub fn read(
        tables: Option<&[String]>,
        wants_full: bool,
        source: &mut Connection,
    ) -> Result<Self> {
        let query = format!(
            "WITH RECURSIVE family (id) AS (SELECT to_regclass(name)::oid FROM unnest($1::text[]) AS name \
                 UNION SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = id) \
             SELECT oid::regclass AS name, is_whole AND relreplident <> 'f' AS needs_full, is_whole AND {HAS_VIRTUAL_COLUMN} AS has_virtual_column, \
                 $3 AND EXISTS ( \
                     SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 's' AND NOT attisdropped AND (is_whole OR EXISTS ( \
                         SELECT FROM pg_index WHERE indrelid = c.oid AND attnum = ANY (indkey) \
                         AND {IS_IDENTITY_INDEX}))) AS has_stored_column \
             FROM pg_class c, LATERAL (SELECT $2 OR NOT {HAS_KEY}) AS own (is_whole) \
             WHERE relkind = 'r' AND oid >= 16384 AND CASE WHEN $1 IS NULL THEN relpersistence = 'p' ELSE oid IN (TABLE family) END ORDER BY 1"
        );
        let mut found: Vec<TableToPublish> = source.select(bind!(
            source.capabilities().spell(&query),
            tables,
            wants_full,
            source.capabilities().publishes_generated_columns
        ))?;
        found.retain(|table| {
            table.needs_full || table.has_stored_column || table.has_virtual_column
        });
        Ok(Self(found))
    }

    pub fn of<'a>(
        tables: impl IntoIterator<Item = &'a TableName>,
        source: &mut Connection,
    ) -> Result<Self> {
        Self::read(
            Some(&tables.into_iter().map(TableName::quoted).collect::<Vec<String>>()),
            false,
            source,
        )
    }

    /// Each table on its own, with its name.
    pub fn each(self) -> impl Iterator<Item = (String, Self)> {
        self.0.into_iter().map(|table| (table.name.clone(), Self(vec![table])))
    }

    pub fn lacks_identity(&self) -> bool {
        self.0.iter().any(|table| table.needs_full)
    }

    /// Whether these publications, by their quoted names, already have all that it needs.
    pub fn are_met_by(&self, publications: &[String], source: &mut Connection) -> Result<bool> {
        Ok(self.statements(publications, source)?.is_some_and(|statements| statements.is_empty()))
    }

    /// `None` if no statement can help.
    fn statements(
        &self,
        publications: &[String],
        source: &mut Connection,
    ) -> Result<Option<Vec<String>>> {
        if self.0.iter().any(|table| table.has_virtual_column) {
            return Ok(None);
        }
        let mut statements: Vec<String> = Vec::new();
        if self.0.iter().any(|table| table.has_stored_column) {
            statements = source.column(bind!(
                "SELECT format('ALTER PUBLICATION %I SET (publish_generated_columns = stored);', pubname) FROM pg_publication \
                 WHERE quote_ident(pubname) = ANY ($1) AND pubgencols <> 's'",
                publications
            ))?;
        }
        let lacking = self.0.iter().filter(|table| table.needs_full);
        statements.extend(
            lacking.map(|table| format!("ALTER TABLE {} REPLICA IDENTITY FULL;", table.name)),
        );
        Ok(Some(statements))
    }

    /// The fix that runs `then` once the tables are ready for these publications.
    pub fn fix(
        &self,
        publications: &[String],
        then: &str,
        source: &mut Connection,
    ) -> Result<String> {
        let Some(statements) = self.statements(publications, source)? else {
            let names = sql::list(
                self.0.iter().filter(|table| table.has_virtual_column).map(|table| &table.name),
            );
            return Ok(format!(
                "first give {names} a primary key as its replica identity, since FULL does not work with a virtual generated column"
            ));
        };
        Ok(format!(
            "on the source, run: {}",
            sql::join(statements.iter().map(String::as_str).chain([then]), " ").trim_end()
        ))
    }

    /// The fix that makes a publication of all tables.
    pub fn fix_with_new(&self, publication: &str, source: &mut Connection) -> Result<String> {
        let has_stored = self.0.iter().any(|table| table.has_stored_column);
        let option = if has_stored { " WITH (publish_generated_columns = stored)" } else { "" };
        self.fix(&[], &format!("CREATE PUBLICATION {publication} FOR ALL TABLES{option};"), source)
    }
}

/// The statement that makes a publication send these tables. `publication` is its quoted name.
pub fn statement_to_add(
    publication: &str,
    tables: &[&TableName],
    source: &mut Connection,
) -> Result<String> {
    let add = format!("ALTER PUBLICATION {publication} ADD TABLE {};", sql::list(tables));
    if !source.capabilities().has_publication_exceptions {
        return Ok(add);
    }
    // A publication of all tables takes no more tables. It can only get a shorter list of exceptions.
    let without_exceptions = "SELECT concat('ALTER PUBLICATION ', $1::text, ' SET ALL TABLES', ( \
        SELECT ' EXCEPT (TABLE ' || string_agg('ONLY ' || prrelid::regclass, ', ') || ')' FROM pg_publication_rel WHERE prpubid = p.oid \
        AND prrelid NOT IN (SELECT coalesce(pg_partition_root(id), id) FROM unnest($2::text[]::regclass[]) AS id)), \
        CASE WHEN puballsequences THEN ', ALL SEQUENCES' END, ';') FROM pg_publication p WHERE puballtables AND quote_ident(pubname) = $1";
    let names: Vec<String> = tables.iter().map(|name| name.quoted()).collect();
    Ok(source.column(bind!(without_exceptions, publication, names))?.pop().unwrap_or(add))
}
