//! Gives an ALTER TABLE the temporary functions, types and tables that it had on the source. The tables are empty.
//!
//! Code that runs as another role may not make temporary objects. So they are put into an ordinary schema, which is gone
//! again before the transaction commits. The values that they compute are compared with the source's afterwards.

use pgmi_core::model::error::Result;
use pgmi_core::model::lexer::Lexed;
use pgmi_core::model::sql::ident;

use super::command::Command;
use crate::pg::Transaction;

pub(super) const SCHEMA: &str = "pgmi_temporary";

fn is_temporary_schema(word: &str) -> bool {
    let word = word.trim_matches('"').to_ascii_lowercase();
    word.strip_prefix("pg_temp")
        .is_some_and(|rest| rest.chars().all(|c| c == '_' || c.is_ascii_digit()))
}

/// The statement, with the names of its temporary objects pointing to their stand-ins.
pub(super) fn redirected(statement: &Lexed) -> String {
    statement.with_each(|at| {
        (is_temporary_schema(statement.token(at)) && statement.has_at(at + 1, "."))
            .then(|| SCHEMA.to_owned())
    })
}

/// The same for a definition, in which a function's body is a string.
fn redirected_throughout(definition: &str) -> String {
    let words = definition.split_inclusive(|c: char| !(c.is_alphanumeric() || c == '_'));
    words
        .map(|word| {
            if word.strip_suffix('.').is_some_and(is_temporary_schema) {
                format!("{SCHEMA}.")
            } else {
                word.to_owned()
            }
        })
        .collect()
}

/// Runs `work` while the stand-ins exist. `define` runs one's definition, as the role that makes the statement's objects.
pub(super) fn around(
    command: &Command,
    no_owner: bool,
    target: &mut Transaction,
    define: impl Fn(&str, &mut Transaction) -> Result<()>,
    work: impl FnOnce(&mut Transaction) -> Result<()>,
) -> Result<()> {
    let objects = command.facts.outcome.temporary.iter().filter(|fact| fact.parent.is_none());
    let mut definitions: Vec<String> =
        objects.filter_map(|fact| fact.create.as_deref()).map(redirected_throughout).collect();
    if definitions.is_empty() {
        return work(target);
    }
    let creator = if no_owner { "CURRENT_USER".to_owned() } else { ident(&command.session.role) };
    target.execute(&format!("CREATE SCHEMA {SCHEMA}; GRANT USAGE ON SCHEMA {SCHEMA} TO PUBLIC; GRANT CREATE ON SCHEMA {SCHEMA} TO {creator}"))?;
    // One may need another, and the statement may need none of those that fail.
    loop {
        let count = definitions.len();
        for definition in std::mem::take(&mut definitions) {
            if target.attempt(|target| define(&definition, target))?.is_err() {
                definitions.push(definition);
            }
        }
        if definitions.len() == count {
            break;
        }
    }
    work(target)?;
    target.execute(&format!("DROP SCHEMA {SCHEMA} CASCADE")).map(drop)
}
