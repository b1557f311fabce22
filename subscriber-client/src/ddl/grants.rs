//! Which objects a GRANT or a REVOKE meant on the source. This does no I/O.
//!
//! Its text alone would mean others on the target: a permanent table for a temporary one, or the target's own tables too.

use std::ops::Range;

use pgmi_core::model::captured::{CAPTURE_SCHEMA, Granted};
use pgmi_core::model::lexer::Lexed;
use pgmi_core::model::sql::{self, ident};
use pgmi_wire::internal::STATE_SCHEMA;

use super::command::Command;

const KINDS: [&str; 12] = [
    "table",
    "sequence",
    "function",
    "procedure",
    "routine",
    "schema",
    "type",
    "domain",
    "language",
    "foreign data wrapper",
    "foreign server",
    "large object",
];

/// A statement, with its objects as the source has found them.
pub struct Grant {
    before: String,
    pub objects: Vec<String>,
    after: String,
    /// The words before ON, and those after the objects.
    pub privileges: Vec<String>,
    pub roles: Vec<String>,
}

impl Grant {
    pub fn on(&self, objects: &[String]) -> String {
        format!("{} {} {}", self.before, sql::list(objects), self.after)
    }

    pub fn is_only_revoke_from_all(&self) -> bool {
        self.after.eq_ignore_ascii_case("from public")
    }
}

/// As the server reads an identifier.
pub(super) fn name_of(token: &str) -> String {
    match token.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) => quoted.replace("\"\"", "\""),
        None => token.to_ascii_lowercase(),
    }
}

fn is_replicated(schema: &str) -> bool {
    !schema.starts_with("pg_temp") && ![STATE_SCHEMA, CAPTURE_SCHEMA].contains(&schema)
}

/// The parts of a list, which commas outside parentheses divide.
fn items(statement: &Lexed, list: Range<usize>) -> Vec<Range<usize>> {
    let commas: Vec<usize> = statement.find_all(",").filter(|at| list.contains(at)).collect();
    let starts = [list.start].into_iter().chain(commas.iter().map(|comma| comma + 1));
    starts.zip(commas.iter().copied().chain([list.end])).map(|(start, end)| start..end).collect()
}

impl Command {
    pub fn grant(&self) -> Option<Grant> {
        let statement = self.statement.as_ref().filter(|_| self.is_grant())?;
        let on = statement.find("on")? + 1;
        let keyword = if self.tag == "GRANT" { "to" } else { "from" };
        let end =
            statement.find_all(keyword).find(|&at| at > on && statement.token(at - 1) != ".")?;
        let head = statement.span(0..on);
        let after = statement.span(end..statement.tokens.len()).to_owned();
        let granted = self.facts.granted.as_ref();
        let words = |tokens: Range<usize>| -> Vec<String> {
            tokens
                .filter(|&at| statement.tokens[at].depth == 0)
                .map(|at| statement.token(at).to_owned())
                .collect()
        };
        let privileges = words(1..on);
        let roles = words(end + 1..statement.find("granted by").unwrap_or(statement.tokens.len()));
        if statement.has_at(on, "all") && statement.has_at(on + 2, "in schema") {
            let schemas: Vec<String> = items(statement, on + 4..end)
                .into_iter()
                .map(|item| name_of(statement.span(item)))
                .collect();
            let is_meant =
                |(schema, _): &&(String, String)| schemas.contains(schema) && is_replicated(schema);
            let objects =
                granted?.members.iter().filter(is_meant).map(|(_, name)| name.clone()).collect();
            let kind = statement.token(on + 1).to_ascii_uppercase();
            return Some(Grant {
                before: format!("{head} {}", kind.trim_end_matches('S')),
                objects,
                after,
                privileges,
                roles,
            });
        }
        // A table may have the name of a kind, and then no other name follows that word.
        let names_kind = |kind: &&str| {
            let next = on + kind.split(' ').count();
            statement.has_at(on, kind) && next < end && ![",", "."].contains(&statement.token(next))
        };
        let kind = KINDS.into_iter().find(names_kind);
        let first = on + kind.map_or(0, |kind| kind.split(' ').count());
        let objects = items(statement, first..end)
            .into_iter()
            .filter_map(|item| object(statement, item, kind, granted));
        Some(Grant {
            before: statement.span(0..first).to_owned(),
            objects: objects.collect(),
            after,
            privileges,
            roles,
        })
    }
}

/// `None` for one that is not replicated.
fn object(
    statement: &Lexed,
    item: Range<usize>,
    kind: Option<&str>,
    granted: Option<&Granted>,
) -> Option<String> {
    if kind == Some("large object") {
        return None;
    }
    let typed = statement.span(item.clone());
    let first = name_of(statement.token(item.start));
    if kind == Some("schema") || statement.token(item.start + 1) == "." {
        return is_replicated(&first).then(|| typed.to_owned());
    }
    let is_relation = matches!(kind, None | Some("table" | "sequence"));
    match granted.and_then(|granted| granted.schemas.get(&first)).filter(|_| is_relation) {
        Some(schema) => is_replicated(schema).then(|| format!("{}.{typed}", ident(schema))),
        None => Some(typed.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use pgmi_core::model::captured::StatementFacts;
    use pgmi_core::model::lexer::split;

    use super::*;
    use crate::ddl::kind::DdlKind;

    #[test]
    fn a_grant_names_the_objects_that_the_source_has_found() {
        let pair = |(a, b): (&str, &str)| (a.to_owned(), b.to_owned());
        for (text, expected) in [
            (
                "GRANT SELECT (a, b), INSERT ON t TO x, y",
                Some("GRANT SELECT (a, b), INSERT ON \"s\".t TO x, y"),
            ),
            (
                "REVOKE ALL ON TABLE Scratch, T, o.u FROM x",
                Some("REVOKE ALL ON TABLE \"s\".T, o.u FROM x"),
            ),
            ("GRANT ALL ON scratch, pg_temp.t, pgmi.queue TO x", None),
            ("GRANT SELECT ON LARGE OBJECT 1, 2 TO x", None),
            (
                "REVOKE EXECUTE ON FUNCTION t(int, int), f FROM x",
                Some("REVOKE EXECUTE ON FUNCTION t(int, int), f FROM x"),
            ),
            ("GRANT ALL ON type, schema TO x", Some("GRANT ALL ON type, schema TO x")),
            ("GRANT USAGE ON SCHEMA pgmi, t TO x", Some("GRANT USAGE ON SCHEMA t TO x")),
            (
                "GRANT SELECT ON ALL TABLES IN SCHEMA \"s\" TO o",
                Some("GRANT SELECT ON TABLE s.t TO o"),
            ),
            ("GRANT SELECT ON ALL TABLES IN SCHEMA empty TO x", None),
        ] {
            let granted = Granted {
                schemas: [("t", "s"), ("scratch", "pg_temp_3")].map(pair).into(),
                members: [("s", "s.t"), ("o", "o.u")].map(pair).into(),
            };
            let command = Command {
                tag: text.split(' ').next().unwrap().into(),
                statement: split(text, true).unwrap().pop(),
                kind: DdlKind::of(&split(text, true).unwrap()[0]),
                facts: StatementFacts { granted: Some(granted), ..StatementFacts::default() },
                ..Command::default()
            };
            let grant = command.grant().unwrap();
            assert_eq!(
                (!grant.objects.is_empty()).then(|| grant.on(&grant.objects)).as_deref(),
                expected
            );
        }
    }
}
