//! When a target table does not match the source's: the error, and the statement that corrects it.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Remedy, Result, SqlState};
use pgmi_core::model::name_map::NameMap;
use pgmi_core::model::sql::{self, TableName, literal, pretty};
use pgmi_core::sql::{RelationMapping, TargetColumn, TargetTable};
use pgmi_wire::{Cell, Column, Identity, Relation};

use super::column::{Addition, Definition};
use crate::pg::{Connection, Server};

pub fn missing_table(
    relation: &Relation,
    map: &NameMap,
    source: &Server,
    target: &mut Connection,
) -> Error {
    let other = if map.is_empty() {
        "add --copy-schema"
    } else {
        "give it the name of an existing table with --map"
    };
    let fix = how_to_create(relation, (map, other), source, target)
        .unwrap_or_else(|_| format!("create it, or {other}"));
    Error::stop(format!("the target has no table {}", map.apply(&TableName::of(relation))), fix)
}

/// Fails if the target lacks one of the types. `other` is the fix for those who do not want to.
fn how_to_create(
    relation: &Relation,
    (map, other): (&NameMap, &str),
    source: &Server,
    target: &mut Connection,
) -> Result<String> {
    let name = map.apply(&TableName::of(relation)).into_owned();
    let reply = target.query(bind!(
        "SELECT (to_regnamespace($1) IS NULL)::text, (to_regclass($2) IS NOT NULL)::text, $3::regtype[]",
        sql::ident(&name.schema),
        name.quoted(),
        relation.columns.iter().map(|column| &column.type_name).collect::<Vec<_>>(),
    ))?;
    let (lacks_schema, is_name_taken): (bool, bool) = (reply.get(0)?, reply.get(1)?);
    if is_name_taken {
        return Ok("a view, a foreign table or another object has its name there; give that another name, and run again".into());
    }
    let schema = if lacks_schema {
        format!("CREATE SCHEMA IF NOT EXISTS {}; ", pretty(&name.schema))
    } else {
        String::new()
    };
    let create = create_table(relation, map, source);
    Ok(format!("on the target, run: {schema}{create}\n  or {other}"))
}

pub fn create_table(relation: &Relation, map: &NameMap, source: &Server) -> String {
    let columns = Definition::of(&Vec::from_iter(&relation.columns), relation.oid, source);
    let sequences = sql::join(columns.iter().filter_map(|column| column.sequence.as_ref()), "");
    let mut parts: Vec<String> = columns.into_iter().map(|column| column.definition).collect();
    let key = sql::list(relation.key_columns().map(|column| pretty(&column.name)));
    if relation.identity != Identity::Full && !key.is_empty() {
        parts.push(format!("PRIMARY KEY ({key})"));
    }
    format!(
        "{sequences}CREATE TABLE {} ({});",
        map.apply(&TableName::of(relation)),
        sql::list(parts)
    )
}

pub fn missing_columns(relation: &Relation, table: &TargetTable, source: &Server) -> Error {
    let name = table.name_for_alter();
    let missing: Vec<&Column> =
        relation.columns.iter().filter(|column| table.column(&column.name).is_none()).collect();
    let definitions = Definition::of(&missing, relation.oid, source);
    let additions: Vec<Addition> = definitions.iter().map(|column| column.add_to(&name)).collect();
    let mut fix =
        format!("on the target, run: {}", sql::join(additions.iter().map(|a| &a.now), " "));
    let is_sent = |target: &&TargetColumn| relation.columns.iter().any(|c| c.name == target.name);
    let mut unsent: Vec<&TargetColumn> =
        table.columns.iter().filter(|target| !is_sent(target) && !target.is_generated).collect();
    for column in &missing {
        if let Some(at) = unsent.iter().position(|old| old.type_name == column.type_name) {
            let old = pretty(&unsent.remove(at).name);
            let new = pretty(&column.name);
            fix += &format!(
                "\n       or, if it was renamed: ALTER TABLE {name} RENAME COLUMN {old} TO {new};"
            );
        }
    }
    let later = sql::join(additions.iter().filter_map(|addition| addition.later.as_ref()), " ");
    if !later.is_empty() {
        fix += &format!("\n  and once pgmi has caught up, so that every row has a value: {later}");
    }
    let names = sql::list(missing.iter().map(|column| pretty(&column.name)));
    Error::stop(format!("the target's table {} has no column {names}", table.name), fix)
}

/// The statement for a column whose type is not the source's.
pub fn change_type(table: &TargetTable, source: &Column) -> String {
    let name = table.name_for_alter();
    let column = pretty(&source.name);
    let kind = &source.type_name;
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
        "on the target, run: ALTER TABLE {} ALTER COLUMN {shown} DROP NOT NULL;\n  or give the column a default",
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
    if let Some(Remedy::WidenColumn(ref cell)) = error.remedy() {
        return Some(format!(
            "on the target, run: {}",
            change_type(&mapping.table, mapping.relation.columns.get(*cell)?)
        ));
    }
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
        let label = String::from_utf8_lossy(label);
        let column = mapping.column(at);
        if error.message.contains(&format!("\"{label}\"")) {
            let kind = &column.type_info.base.name;
            let label = literal(label);
            let column = pretty(&column.name);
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
