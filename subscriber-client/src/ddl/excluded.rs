//! Which DDL statements are about what `--exclude-schema` and `--exclude-table` leave out. This does no I/O.

use pgmi_core::model::error::{Error, SqlState};
use pgmi_core::model::exclusions::Exclusions;
use pgmi_core::model::fact::Fact;
use pgmi_core::model::lexer;
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::TableSet;

use super::command::Command;
use super::grants::name_of;

/// Whether all that the statement names is excluded. A table that it has only now given an excluded name is followed.
pub(super) fn has_all_objects(
    command: &Command,
    exclusions: &Exclusions,
    tables: &TableSet,
) -> bool {
    let is_out = |schema: Option<&String>, relation: Option<&String>| match (schema, relation) {
        (Some(schema), Some(name)) => {
            exclusions.has_table(&TableName { schema: schema.clone(), name: name.clone() })
        }
        (schema, _) => schema.is_some_and(|schema| exclusions.has_schema(schema)),
    };
    let Command { facts, drops, .. } = command;
    let is_followed = |oid| tables.get(oid).is_some_and(|record| record.is_published);
    let altered = facts
        .tables
        .iter()
        .map(|table| exclusions.has_table(&table.name) && !is_followed(table.oid));
    // The other objects of a statement about tables are their sequences.
    let others = facts.outcome.objects.iter().filter(|_| facts.tables.is_empty()).map(|object| {
        is_out(object.schema.as_ref(), Some(&object.name).filter(|_| object.catalog == "pg_class"))
    });
    let dropped =
        drops.objects.iter().filter(|object| object.is_named && facts.tables.is_empty()).map(
            |object| {
                let name = relation_in(&object.identity, "").filter(|_| {
                    object.kind.ends_with("view")
                        || object.kind.ends_with("table")
                        || object.kind == "sequence"
                });
                is_out(object.schema.as_ref(), name.as_ref().map(|name| &name.name))
                    && !is_followed(object.oid)
            },
        );
    let verdicts: Vec<bool> = altered.chain(others).chain(dropped).collect();
    !verdicts.is_empty() && verdicts.iter().all(|&is_out| is_out)
}

/// Whether the statement may have failed only because it makes or alters a partition, a view or a foreign key that goes
/// with an excluded table. The comparison of the schemas knows exactly what does, and reports a wrong guess.
pub(super) fn may_explain(error: &Error, command: &Command, exclusions: &Exclusions) -> bool {
    let Command { tag, kind, facts, .. } = command;
    let adds_key = command.statement.as_ref().is_some_and(|own| own.find("foreign key").is_some());
    !exclusions.is_empty()
        && error.is_any_of(&[SqlState::UNDEFINED_TABLE, SqlState::INVALID_SCHEMA_NAME])
        && (tag.ends_with(" VIEW")
            || tag == "COMMENT"
            || kind.creates_partition
            || tag == "ALTER TABLE" && (facts.tables.is_empty() || adds_key && !kind.has_list))
}

/// Whether this is a foreign key that refers to an excluded table.
pub(super) fn is_key_to_excluded(fact: &Fact, exclusions: &Exclusions) -> bool {
    fact.kind == "constraint"
        && !exclusions.is_empty()
        && relation_in(&fact.definition, "references")
            .is_some_and(|name| exclusions.has_table(&name))
}

/// The name with its schema that follows this word, or that begins the text if the word is empty.
fn relation_in(text: &str, word: &str) -> Option<TableName> {
    let text = lexer::split(text, true)?.pop()?;
    let at = if word.is_empty() { 0 } else { text.find(word)? + 1 };
    text.has_at(at + 1, ".")
        .then(|| TableName { schema: name_of(text.token(at)), name: name_of(text.token(at + 2)) })
}
