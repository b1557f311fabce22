//! Keeps the meaning that a statement's names had on the source.
//!
//! Statements run in the order of their commits. So a transaction that the statement did not see may have
//! put a table of the same name into a schema that comes earlier in the `search_path`.

use std::ops::Range;

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::lexer::{self, Lexed};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::query::Json;
use pgmi_core::model::sql::{self, ident};

use super::command::Command;
use crate::pg::Transaction;

const RELATIONS: [&str; 6] =
    ["TABLE", "VIEW", "MATERIALIZED VIEW", "FOREIGN TABLE", "SEQUENCE", "INDEX"];
const OTHERS_IN_SCHEMAS: [&str; 5] = ["TYPE", "DOMAIN", "FUNCTION", "PROCEDURE", "AGGREGATE"];
const ON_TABLES: [&str; 2] = ["TRIGGER", "POLICY"];

impl Command {
    /// Whether the names of the objects that it dropped can stand for its text.
    pub(super) fn drops_by_name(&self) -> bool {
        let mut kinds = RELATIONS.iter().chain(&OTHERS_IN_SCHEMAS).chain(&ON_TABLES);
        self.tag.strip_prefix("DROP ").is_some_and(|kind| kinds.any(|known| *known == kind))
    }

    /// The tokens of the name that follows ALTER and its kind of object.
    fn altered_name(&self) -> Option<(&Lexed, Range<usize>)> {
        let statement = self.statement.as_ref()?;
        let kind = self.tag.strip_prefix("ALTER ")?;
        let mut at = 1 + kind.split(' ').count();
        at += 2 * usize::from(statement.has_at(at, "if exists"));
        at += usize::from(statement.has_at(at, "only"));
        let is_named = RELATIONS.contains(&kind) || OTHERS_IN_SCHEMAS.contains(&kind);
        let is_plain = !["(", "all"].iter().any(|word| statement.has_at(at, word));
        (is_named && is_plain).then(|| (statement, at..statement.end_of_name(at)))
    }

    /// The name of the type or the domain that it alters, as it was typed.
    pub fn altered_type(&self) -> Option<&str> {
        let is_of_type = matches!(self.tag.as_str(), "ALTER TYPE" | "ALTER DOMAIN");
        self.altered_name().filter(|_| is_of_type).map(|(statement, name)| statement.span(name))
    }

    /// The statement, with this schema before the name of the object that it alters.
    pub(super) fn qualified(&self, schema: &str) -> Option<Lexed> {
        let (statement, name) = self.altered_name().filter(|(_, name)| name.len() == 1)?;
        let qualified = format!("{}.{}", ident(schema), statement.token(name.start));
        let text = statement.with(name, &qualified);
        lexer::split(&text, self.session.has_standard_strings())?.pop()
    }
}

/// Renames the target's tables that would be found instead of those that the statement refers to. Returns
/// their names, for `restore`.
pub fn hide(command: &Command, target: &mut Transaction) -> Result<Vec<(TargetOid, String)>> {
    // The source has looked after the statement, when its own object may have had another name.
    let own = command.altered_name().map_or("", |(statement, name)| statement.token(name.end - 1));
    let mut wanted = command.facts.found_later.clone();
    wanted.retain(|table| !own.trim_matches('"').eq_ignore_ascii_case(&table.name));
    if wanted.is_empty() || command.tag.starts_with("DROP ") {
        return Ok(Vec::new());
    }
    let hidden: Vec<(TargetOid, String)> = target.column(bind!(
        "SELECT json_build_array(c.oid::int8, relname) FROM json_to_recordset($1) AS wanted (schema text, name name) \
         JOIN pg_class c ON relname = name AND relkind IN ('r', 'p', 'v', 'm', 'f') JOIN pg_namespace n ON n.oid = relnamespace \
         WHERE array_position($2::text[], nspname::text) < array_position($2::text[], schema)",
        Json(wanted),
        command.session.path
    ))?;
    hidden.iter().try_for_each(|(oid, _)| rename(*oid, &format!("pgmi_hidden_{oid}"), target))?;
    Ok(hidden)
}

pub fn restore(hidden: &[(TargetOid, String)], target: &mut Transaction) -> Result<()> {
    hidden.iter().try_for_each(|(oid, name)| rename(*oid, name, target))
}

/// The statement may have dropped it.
fn rename(table: TargetOid, to: &str, target: &mut Transaction) -> Result<()> {
    let statements: Vec<String> = target.column(bind!(
        "SELECT format('ALTER TABLE %s RENAME TO %I', oid::regclass, $2::text) FROM pg_class WHERE oid = $1",
        table,
        to
    ))?;
    target.execute(&sql::join(statements, "")).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bare_name_of_an_altered_object_gets_a_schema() {
        for (tag, text, expected) in [
            ("ALTER TABLE", "alter table t add t int", Some("alter table \"s\".t add t int")),
            (
                "ALTER TABLE",
                "ALTER TABLE IF EXISTS ONLY \"T\" SET LOGGED",
                Some("ALTER TABLE IF EXISTS ONLY \"s\".\"T\" SET LOGGED"),
            ),
            (
                "ALTER FUNCTION",
                "ALTER FUNCTION f() STRICT",
                Some("ALTER FUNCTION \"s\".f () STRICT"),
            ),
            ("ALTER TABLE", "ALTER TABLE x.t SET LOGGED", None),
            ("ALTER TABLE", "ALTER TABLE ALL IN TABLESPACE a SET TABLESPACE b", None),
            ("ALTER SCHEMA", "ALTER SCHEMA a RENAME TO b", None),
            ("CREATE TABLE", "CREATE TABLE t ()", None),
        ] {
            let statement = lexer::split(text, true).unwrap().pop();
            let command = Command { tag: tag.into(), statement, ..Command::default() };
            assert_eq!(command.qualified("s").map(|found| found.text).as_deref(), expected);
        }
    }
}
