//! When a target table does not match the source's: the error, and the statement that corrects it.

use pgmi_wire::{Cell, Column, Identity, Relation};
use serde::Deserialize;

use crate::model::error::{Error, Result, SqlState};
use crate::model::sql::{self, TableName, literal, pretty};
use crate::pg::{Connection, Server, bind};
use crate::target::{RelationMapping, TargetColumn, TargetTable};

pub fn missing_table(relation: &Relation, target: &mut Connection) -> Error {
    let fix = how_to_create(relation, target)
        .unwrap_or_else(|_| "create it, or add --copy-schema".into());
    Error::stop(format!("the target has no table {}", TableName::of(relation)), fix)
}

/// Fails if the target lacks one of the types.
fn how_to_create(relation: &Relation, target: &mut Connection) -> Result<String> {
    let name = TableName::of(relation);
    let reply = target.query(bind!(
        "SELECT (to_regnamespace($1) IS NULL)::text, (to_regclass($2) IS NOT NULL)::text, $3::regtype[]",
        sql::ident(&name.schema),
        name.quoted(),
        relation.columns.iter().map(|column| &column.type_name).collect::<Vec<_>>(),
    ))?;
    let (lacks_schema, is_name_taken): (bool, bool) = (reply.get(0)?, reply.get(1)?);
    if is_name_taken {
        return Ok("a view, a foreign table or another object has its name there; replace that with a table".into());
    }
    let schema = if lacks_schema {
        format!("CREATE SCHEMA IF NOT EXISTS {}; ", pretty(&name.schema))
    } else {
        String::new()
    };
    Ok(format!("on the target, run: {schema}{}\n  or add --copy-schema", create_table(relation)))
}

pub fn create_table(relation: &Relation) -> String {
    let mut parts: Vec<String> =
        relation.columns.iter().map(|c| format!("{} {}", pretty(&c.name), c.type_name)).collect();
    let key = sql::list(relation.key_columns().map(|column| pretty(&column.name)));
    if relation.identity != Identity::Full && !key.is_empty() {
        parts.push(format!("PRIMARY KEY ({key})"));
    }
    format!("CREATE TABLE {} ({});", TableName::of(relation), sql::list(parts))
}

/// `default` is the value that the source's existing rows got, if the column was added with one.
pub fn missing_column(
    relation: &Relation,
    table: &TargetTable,
    column: &Column,
    default: Option<&str>,
) -> Error {
    let (name, added) = (table.name_for_alter(), pretty(&column.name));
    let is_sent = |target: &&TargetColumn| relation.columns.iter().any(|c| c.name == target.name);
    let default = default.map(|value| format!(" DEFAULT {}", literal(value))).unwrap_or_default();
    let mut fix = format!(
        "on the target, run: ALTER TABLE {name} ADD COLUMN {added} {}{default};",
        column.type_name
    );
    let mut unsent = table.columns.iter().filter(|target| !is_sent(target));
    if let Some(old) =
        unsent.find(|target| target.type_name == column.type_name && !target.is_generated)
    {
        fix += &format!(
            "\n       or, if it was renamed: ALTER TABLE {name} RENAME COLUMN {} TO {added};",
            pretty(&old.name)
        );
    }
    Error::stop(format!("the target's table {} has no column {added}", table.name), fix)
}

/// Asks the source how its existing rows got the new column, since the stream does not show that.
pub fn missing_column_in_stream(
    relation: &Relation,
    table: &TargetTable,
    column: &Column,
    source: &Server,
) -> Error {
    #[derive(Deserialize, Default)]
    struct Existing {
        value: Option<String>,
        is_computed: bool,
    }
    let query = bind!(
        "SELECT (attmissingval::text::text[])[1] AS value, \
         (atthasdef OR attidentity <> '') AND NOT atthasmissing AS is_computed \
         FROM pg_attribute WHERE attrelid = $1 AND attname = $2",
        relation.oid,
        column.name
    );
    let found = source.connect().and_then(|mut source| source.select_one::<Existing>(query));
    let existing = found.ok().flatten().unwrap_or_default();
    let error = missing_column(relation, table, column, existing.value.as_deref());
    if !existing.is_computed {
        return error;
    }
    error.extend_hint(format!(
        "The source computed the column for its existing rows, and the stream does not carry those values, \
         so only a new copy can help with them: then run {}",
        TableName::of(relation).resync_command()
    ))
}

/// The statement for a column whose type is not the source's.
pub fn change_type(table: &TargetTable, source: &Column) -> String {
    let (name, column, kind) = (table.name_for_alter(), pretty(&source.name), &source.type_name);
    let is_generated = table.column(&source.name).is_some_and(|target| target.is_generated);
    let using = if is_generated { String::new() } else { format!(" USING {column}::{kind}") };
    format!("ALTER TABLE {name} ALTER COLUMN {column} TYPE {kind}{using};")
}

/// The fix for a NOT NULL column that gets no value.
pub fn allow_null(table: &TargetTable, column: &TargetColumn) -> String {
    let shown = pretty(&column.name);
    if table
        .family
        .iter()
        .any(|member| member.identity_key.iter().flatten().any(|key| *key == column.name))
    {
        return format!("on the target, give {shown} a default, or take it out of the table's key");
    }
    format!(
        "on the target, run: ALTER TABLE {} ALTER COLUMN {shown} DROP NOT NULL;\n  or give the column a default, or drop it",
        table.name_for_alter()
    )
}

/// The statements that give the key's columns the source's types, if any has another.
pub fn widen_keys(mapping: &RelationMapping) -> Option<String> {
    let statements = change_types(mapping, mapping.keys.iter().copied());
    if statements.is_empty() { None } else { Some(statements.join(" ")) }
}

fn change_types(mapping: &RelationMapping, columns: impl Iterator<Item = usize>) -> Vec<String> {
    let differs =
        |&at: &usize| mapping.relation.columns[at].type_name != mapping.column(at).type_name;
    columns
        .filter(differs)
        .map(|at| change_type(&mapping.table, &mapping.relation.columns[at]))
        .collect()
}

/// The fix for an error from writing a row, if a difference between the tables explains it.
pub fn hint_for_row(mapping: &RelationMapping, error: &Error, cells: &[Cell]) -> Option<String> {
    const DATA_EXCEPTION: &str = "22";
    let error = error.server()?;
    if error.sqlstate == SqlState::NOT_NULL_VIOLATION {
        return Some(allow_null(&mapping.table, mapping.table.column(error.column.as_ref()?)?));
    }
    if !error.sqlstate.is_in_class(DATA_EXCEPTION) {
        return None;
    }
    let mut fixes = Vec::new();
    for at in (0..mapping.width()).filter(|&at| mapping.column(at).type_info.is_any_of(&["enum"])) {
        let Some(Cell::Value(label)) = cells.get(at) else { continue };
        let (label, column) = (String::from_utf8_lossy(label), mapping.column(at));
        if error.message.contains(&format!("\"{label}\"")) {
            let (kind, label, column) =
                (&column.type_info.base.name, literal(label), pretty(&column.name));
            fixes.push(format!(
                "ALTER TYPE {kind} ADD VALUE IF NOT EXISTS {label} /* for column {column} */;"
            ));
        }
    }
    if fixes.is_empty() {
        fixes = change_types(mapping, 0..mapping.width());
    }
    if fixes.is_empty() { None } else { Some(format!("on the target, run: {}", fixes.join(" "))) }
}
