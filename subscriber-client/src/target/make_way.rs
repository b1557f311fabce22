//! For `--on-conflict overwrite`: deleting the rows that unique indexes have in a new row's way.

use pgmi_wire::{Cell, Identity};
use serde::Deserialize;

use super::equality::Equality;
use super::row_lookup::Precision;
use super::statements::{Builder, Statement};
use super::{RelationMapping, TargetTable};
use crate::model::error::{Error, Result};
use crate::model::sql::{self, ident};
use crate::pg::{Connection, bind};

/// A table's unique indexes and columns, with their expressions as the catalog prints them.
#[derive(Deserialize)]
pub struct UniqueExpressions {
    indexes: Vec<Index>,
    columns: Vec<Column>,
}

#[derive(Deserialize)]
struct Index {
    keys: Vec<Key>,
    predicate: String,
    nulls_collide: bool,
}

#[derive(Deserialize)]
struct Key {
    expression: String,
    equality: Equality,
}

#[derive(Deserialize)]
struct Column {
    name: String,
    collation: Option<String>,
    generation: Option<String>,
}

impl UniqueExpressions {
    /// Printing an expression locks its table, so this must run on the connection that writes.
    pub fn read(table: &TargetTable, writer: &mut Connection) -> Result<Self> {
        let query = format!(
            include_str!("make_way.sql"),
            index_equality = include_str!("index_equality.sql")
        );
        writer
            .select_deparsed(bind!(query, table.oid))?
            .pop()
            .ok_or_else(|| Error::unexpected("no row"))
    }

    /// Deletes the rows, other than the one with this key, that collide with this row's new values.
    pub fn statement(&self, mapping: &RelationMapping, row: &[Cell]) -> Statement {
        let mut builder = Builder::for_row(mapping, row);
        let table = mapping.table.own_rows();
        let has_key = mapping.relation.identity != Identity::Nothing;
        let own = if has_key { builder.find_row(Precision::AsSent) } else { "false".to_owned() };
        let (mut stored, mut generated) = (Vec::new(), Vec::new());
        for Column { name, collation, generation } in &self.columns {
            let Some(column) = mapping.table.column(name) else { continue };
            let sent = (0..mapping.width()).find(|&at| mapping.column(at).name == *name);
            let name = ident(name);
            let value = match (generation, sent.filter(|&at| row[at] != Cell::Unchanged)) {
                (Some(expression), _) => expression.clone(),
                (None, Some(at)) => builder.value(at),
                (None, None) => format!("SELECT {name} FROM {table} t WHERE {own} LIMIT 1"),
            };
            let collate =
                collation.as_ref().map(|name| format!("COLLATE {name}")).unwrap_or_default();
            let list = if generation.is_some() { &mut generated } else { &mut stored };
            list.push(format!("({value})::{} {collate} AS {name}", column.stored_type()));
        }
        let collisions = self.indexes.iter().map(|Index { keys, predicate, nulls_collide }| {
            let same = keys.iter().map(|Key { expression, equality }| {
                let column = (mapping.table.columns.iter())
                    .find(|column| [ident(&column.name), column.name.clone()].contains(expression));
                let base_type = column.map(|column| column.type_info.base.name.as_str());
                let new = format!("(SELECT {expression} FROM new_row)");
                format!(
                    "({} OR {nulls_collide} AND ({expression}) IS NOT DISTINCT FROM NULL \
                     AND {new} IS NOT DISTINCT FROM NULL)",
                    equality.compare(expression, &new, base_type)
                )
            });
            format!(
                "({} AND ({predicate}) AND (SELECT {predicate} FROM new_row))",
                sql::join(same, " AND ")
            )
        });
        builder.finish(format!(
            "WITH new_row AS (SELECT {} FROM (SELECT {}) AS stored) \
             DELETE FROM {table} t WHERE ({}) AND ({own}) IS NOT TRUE",
            sql::list(["*".to_owned()].into_iter().chain(generated)),
            sql::list(stored),
            sql::join(collisions.chain(["false".to_owned()]), " OR ")
        ))
    }
}
