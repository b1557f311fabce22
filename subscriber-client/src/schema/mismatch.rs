//! When a target table does not fit the source's: the error, and the statement that mends it.

use pgmi_wire::{Cell, Column, Identity, Relation};

use crate::model::error::{Error, Result, sqlstate};
use crate::model::sql::{self, TableName, literal, pretty};
use crate::pg::Connection;
use crate::target::{RelationMapping, SchemaMismatch, TargetColumn, TargetTable};

impl SchemaMismatch {
    pub fn missing_table(relation: &Relation, target: &mut Connection) -> Error {
        let name = TableName::of(relation);
        let fix = Self::create_table(relation, target)
            .unwrap_or_else(|_| "create it, or add --copy-schema".into());
        Error::stop(format!("the target has no table {name}"), fix)
    }

    /// Fails if the target lacks one of the types.
    fn create_table(relation: &Relation, target: &mut Connection) -> Result<String> {
        let name = TableName::of(relation);
        let reply = target.query(&format!(
            "SELECT (to_regnamespace({}) IS NULL)::text, (to_regclass({}) IS NOT NULL)::text, {}::regtype[]",
            literal(sql::ident(&name.schema)),
            literal(name.quoted()),
            sql::text_array(relation.columns.iter().map(|column| &column.type_name)),
        ))?;
        let (lacks_schema, is_name_taken): (bool, bool) = (reply.get(0)?, reply.get(1)?);
        if is_name_taken {
            return Ok("a view, a foreign table or another object has its name there; replace that with a table".into());
        }
        let schema =
            lacks_schema.then(|| format!("CREATE SCHEMA IF NOT EXISTS {}; ", pretty(&name.schema)));
        let columns =
            relation.columns.iter().map(|c| format!("{} {}", pretty(&c.name), c.type_name));
        let key = sql::list(relation.key_columns().map(|column| pretty(&column.name)));
        let key = (relation.identity != Identity::Full && !key.is_empty())
            .then(|| format!("PRIMARY KEY ({key})"));
        Ok(format!(
            "on the target, run: {}CREATE TABLE {name} ({});\n  or add --copy-schema",
            schema.unwrap_or_default(),
            sql::list(columns.chain(key))
        ))
    }

    /// `existing` is how the rows that the source already had got their values: `DEFAULT ...`.
    pub fn missing_column(
        relation: &Relation,
        table: &TargetTable,
        column: &Column,
        existing: &str,
    ) -> Error {
        let (name, added) = (table.name_for_alter(), pretty(&column.name));
        let is_sent =
            |target: &&TargetColumn| relation.columns.iter().any(|c| c.name == target.name);
        let renamed = (table.columns.iter().filter(|target| !is_sent(target)))
            .find(|target| target.type_name == column.type_name && !target.is_generated)
            .map(|old| {
                let old = pretty(&old.name);
                format!("\n       or, if it was renamed: ALTER TABLE {name} RENAME COLUMN {old} TO {added};")
            });
        Error::stop(
            format!("the target's table {} has no column {added}", table.name),
            format!(
                "on the target, run: ALTER TABLE {name} ADD COLUMN {added} {}{existing};{}",
                column.type_name,
                renamed.unwrap_or_default()
            ),
        )
    }
}

impl TargetTable {
    /// The fix for a column whose type is not the source's.
    pub fn change_type(&self, source: &Column) -> String {
        let (table, column, kind) =
            (self.name_for_alter(), pretty(&source.name), &source.type_name);
        let is_generated = self.column(&source.name).is_some_and(|target| target.is_generated);
        let using = if is_generated { String::new() } else { format!(" USING {column}::{kind}") };
        format!("ALTER TABLE {table} ALTER COLUMN {column} TYPE {kind}{using};")
    }

    /// The fix for a NOT NULL column that gets no value.
    pub fn allow_null(&self, column: &TargetColumn) -> String {
        let shown = pretty(&column.name);
        if self
            .family
            .iter()
            .any(|member| member.identity_key.iter().flatten().any(|key| *key == column.name))
        {
            return format!(
                "on the target, give {shown} a default, or take it out of the table's key"
            );
        }
        format!(
            "on the target, run: ALTER TABLE {} ALTER COLUMN {shown} DROP NOT NULL;\n  or give the column a default, or drop it",
            self.name_for_alter()
        )
    }
}

impl RelationMapping {
    /// The statements that give the key's columns the source's types, if any has another.
    pub fn widen_keys(&self) -> Option<String> {
        let differing = (self.keys.iter().map(|&at| (&self.relation.columns[at], self.column(at))))
            .filter(|(source, target)| source.type_name != target.type_name);
        let statements =
            sql::join(differing.map(|(source, _)| self.table.change_type(source)), " ");
        if statements.is_empty() { None } else { Some(statements) }
    }

    /// The statement that would cure this error, if a difference between the tables explains it.
    pub fn fix_for(&self, error: &Error, cells: &[Cell]) -> Option<String> {
        let message = error.to_string();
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
            return Some(self.table.allow_null(column));
        }
        if !error.sqlstate().starts_with("22") {
            return None;
        }
        let labels = pairs().filter(|(_, _, target)| target.type_info.is_any_of(&["enum"]));
        let mut fixes: Vec<String> = labels
            .filter_map(|(at, _, target)| {
                let Cell::Value(label) = cells.get(at)? else { return None };
                let label = String::from_utf8_lossy(label);
                let kind = &target.type_info.base.name;
                (message.contains(&format!("\"{label}\""))).then(|| {
                    let (label, column) = (literal(label), pretty(&target.name));
                    format!(
                        "ALTER TYPE {kind} ADD VALUE IF NOT EXISTS {label} /* for column {column} */;"
                    )
                })
            })
            .collect();
        if fixes.is_empty() {
            let differing =
                pairs().filter(|(_, source, target)| source.type_name != target.type_name);
            fixes.extend(differing.map(|(_, source, _)| self.table.change_type(source)));
        }
        (!fixes.is_empty()).then(|| format!("on the target, run: {}", sql::join(fixes, " ")))
    }
}
