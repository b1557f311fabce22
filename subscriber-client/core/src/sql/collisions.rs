//! For `--on-conflict overwrite`: deleting the rows that unique indexes have in a new row's way.

use pgmi_wire::{Cell, Identity};
use serde::Deserialize;

use super::builder::Builder;
use super::equality::Equality;
use super::mapping::RelationMapping;
use super::row_lookup::{self, Precision};
use super::statements::Statement;
use super::table::{Index, TargetColumn, TargetTable};
use crate::model::sql::{self, ident};

/// A table's unique indexes and columns, with their expressions as the catalog prints them.
#[derive(Deserialize)]
pub struct UniqueExpressions {
    indexes: Vec<UniqueExpression>,
    columns: Vec<ComparedColumn>,
}

#[derive(Deserialize)]
pub struct UniqueExpression {
    name: Option<String>,
    pub keys: Vec<KeyExpression>,
    pub predicate: String,
    nulls_collide: bool,
}

#[derive(Deserialize)]
pub struct KeyExpression {
    pub expression: String,
    pub equality: Equality,
}

impl UniqueExpression {
    /// For an index on plain columns, which needs nothing printed.
    pub fn of_plain(index: &Index) -> Option<Self> {
        let keys = index.keys.as_ref()?.iter().map(|key| KeyExpression {
            expression: ident(&key.column),
            equality: key.equality.clone(),
        });
        Some(Self {
            name: index.name.clone(),
            keys: keys.collect(),
            predicate: "true".to_owned(),
            nulls_collide: false,
        })
    }
}

impl KeyExpression {
    /// The column, if it is no more than that.
    pub fn column<'a>(&self, table: &'a TargetTable) -> Option<&'a TargetColumn> {
        table
            .columns
            .iter()
            .find(|column| [ident(&column.name), column.name.clone()].contains(&self.expression))
    }

    /// If it is a column, that column's type under its domains.
    pub fn base_type<'a>(&self, table: &'a TargetTable) -> Option<&'a str> {
        self.column(table).map(|column| column.type_info.base.name.as_str())
    }
}

#[derive(Deserialize)]
struct ComparedColumn {
    name: String,
    generation: Option<String>,
}

impl UniqueExpressions {
    pub fn of(&self, index: &Index) -> Option<&UniqueExpression> {
        self.indexes.iter().find(|found| found.name == index.name)
    }

    /// Deletes the rows, other than the one with this key, that collide with this row's new values.
    pub fn statement(&self, mapping: &RelationMapping, row: &[Cell]) -> Statement {
        let mut builder = Builder::for_row(mapping, row);
        let table = mapping.table.own_rows();
        let has_key = mapping.relation.identity != Identity::Nothing;
        let own = if has_key {
            row_lookup::find_row(&mut builder, Precision::AsSent)
        } else {
            "false".to_owned()
        };
        let mut stored = Vec::new();
        let mut generated = Vec::new();
        for ComparedColumn { name, generation } in &self.columns {
            let Some(column) = mapping.table.column(name) else { continue };
            let sent = mapping.cell_of(name);
            let name = ident(name);
            let value = match (generation, sent.filter(|&at| row[at] != Cell::Unchanged)) {
                (Some(expression), _) => expression.clone(),
                (None, Some(at)) => builder.value(at),
                (None, None) => format!("SELECT {name} FROM {table} t WHERE {own} LIMIT 1"),
            };
            let collate =
                column.collation.as_ref().map(|name| format!("COLLATE {name}")).unwrap_or_default();
            let list = if generation.is_some() { &mut generated } else { &mut stored };
            list.push(format!("({value})::{} {collate} AS {name}", column.stored_type()));
        }
        let collisions = self.indexes.iter().map(
            |UniqueExpression { keys, predicate, nulls_collide, .. }| {
                let same = keys.iter().map(|key @ KeyExpression { expression, equality }| {
                    let base_type = key.base_type(&mapping.table);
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
            },
        );
        builder.finish(format!(
            "WITH new_row AS (SELECT {} FROM (SELECT {}) AS stored) \
             DELETE FROM {table} t WHERE ({}) AND ({own}) IS NOT TRUE",
            sql::list(["*".to_owned()].into_iter().chain(generated)),
            sql::list(stored),
            sql::join(collisions.chain(["false".to_owned()]), " OR ")
        ))
    }
}
