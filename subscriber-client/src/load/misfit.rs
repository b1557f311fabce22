//! When a target table does not fit the source's: the error, and the statement that mends it.

use pgmi_wire::{Cell, Column, Identity, Relation};

use super::Route;
use super::table::{TargetColumn, TargetTable};
use crate::error::{Error, sqlstate};
use crate::sql::{self, TableName, literal, pretty};

pub enum Misfit {
    /// The types differ, so the values must come as text.
    NeedsText,
    MissingColumn(Column),
}

impl Misfit {
    pub fn missing_table(relation: &Relation) -> Error {
        let name = TableName::of(relation);
        let columns =
            relation.columns.iter().map(|c| format!("{} {}", pretty(&c.name), c.type_name));
        let key = sql::list(relation.key_columns().map(|column| pretty(&column.name)));
        let key = (relation.identity != Identity::Full && !key.is_empty())
            .then(|| format!("PRIMARY KEY ({key})"));
        Error::stop(
            format!("the target has no table {name}"),
            format!(
                "on the target, run: CREATE TABLE {name} ({}); or add --copy-schema",
                sql::list(columns.chain(key))
            ),
        )
    }

    /// `existing` is how the rows that the source already had got their values: `DEFAULT ...`.
    pub fn missing_column(
        relation: &Relation,
        table: &TargetTable,
        column: &Column,
        existing: &str,
    ) -> Error {
        let (name, added) = (&table.name, pretty(&column.name));
        let is_sent =
            |target: &&TargetColumn| relation.columns.iter().any(|c| c.name == target.name);
        let renamed = (table.columns.iter().filter(|target| !is_sent(target)))
            .find(|target| target.type_name == column.type_name && !target.is_generated)
            .map(|old| {
                let old = pretty(&old.name);
                format!("\n       or, if it was renamed: ALTER TABLE {name} RENAME COLUMN {old} TO {added};")
            });
        Error::stop(
            format!("the target's table {name} has no column {added}"),
            format!(
                "on the target, run: ALTER TABLE {name} ADD COLUMN {added} {}{existing};{}",
                column.type_name,
                renamed.unwrap_or_default()
            ),
        )
    }
}

impl Route {
    /// The statement that would cure this error, if a difference between the tables explains it.
    pub fn fix_for(&self, error: &Error, cells: &[Cell]) -> Option<String> {
        let (name, message) = (&self.table.name, error.to_string());
        let pairs =
            || self.relation.columns.iter().enumerate().map(|(at, c)| (at, c, self.column(at)));
        if error.sqlstate() == sqlstate::NOT_NULL_VIOLATION {
            let is_sent =
                |column: &TargetColumn| pairs().any(|(_, source, _)| source.name == column.name);
            let is_null = |(at, _, _): &(usize, _, _)| cells.get(*at) == Some(&Cell::Null);
            let column = (self.table.columns.iter().find(|c| c.needs_value && !is_sent(c)))
                .or_else(|| {
                    pairs().filter(is_null).map(|(_, _, c)| c).find(|c| message.contains(&c.name))
                })?;
            let drop =
                if is_sent(column) { "" } else { " or drop the column, or give it a default" };
            let column = pretty(&column.name);
            return Some(format!(
                "on the target, run: ALTER TABLE {name} ALTER COLUMN {column} DROP NOT NULL;{drop}"
            ));
        }
        if !error.sqlstate().starts_with("22") {
            return None;
        }
        let labels = pairs().filter(|(_, _, target)| target.type_info.shape == "enum");
        let mut fixes: Vec<String> = labels
            .filter_map(|(at, _, target)| {
                let Cell::Value(label) = cells.get(at)? else { return None };
                let label = String::from_utf8_lossy(label);
                let kind = target.type_info.base.as_ref().unwrap_or(&target.type_name);
                (message.contains(&format!("\"{label}\""))).then(|| {
                    let (label, column) = (literal(label), pretty(&target.name));
                    format!(
                        "ALTER TYPE {kind} ADD VALUE IF NOT EXISTS {label}; (for column {column})"
                    )
                })
            })
            .collect();
        if fixes.is_empty() {
            let differing =
                pairs().filter(|(_, source, target)| source.type_name != target.type_name);
            fixes.extend(differing.map(|(_, Column { name: column, type_name, .. }, _)| {
                let column = pretty(column);
                format!("ALTER TABLE {name} ALTER COLUMN {column} TYPE {type_name} USING {column}::{type_name};")
            }));
        }
        (!fixes.is_empty()).then(|| format!("on the target, run: {}", sql::join(fixes, " ")))
    }
}
