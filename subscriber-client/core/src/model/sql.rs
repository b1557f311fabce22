//! Putting names and values into SQL as data. Every session has `standard_conforming_strings` on.

use std::fmt::{self, Write};
use std::sync::LazyLock;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

pub use pgmi_wire::internal::quote_name as ident;

/// Even a DROP SCHEMA that fails first locks what is in the schema, and could deadlock with a client that runs.
pub const DROP_SCHEMA_IF_EMPTY: &str = "DO $$ BEGIN IF NOT EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass \
    AND refobjid = to_regnamespace('pgmi')) THEN DROP SCHEMA IF EXISTS pgmi; END IF; \
    EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege THEN END $$";

pub fn literal(text: impl fmt::Display) -> String {
    format!("'{}'", text.to_string().replace('\'', "''"))
}

pub fn nullable(text: Option<impl fmt::Display>) -> String {
    text.map_or("NULL".to_owned(), literal)
}

pub fn join(items: impl IntoIterator<Item = impl fmt::Display>, separator: &str) -> String {
    let mut joined = String::new();
    for (at, item) in items.into_iter().enumerate() {
        let _ = write!(joined, "{}{item}", if at == 0 { "" } else { separator });
    }
    joined
}

pub fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    join(items, ", ")
}

pub fn text_array(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    format!("ARRAY[{}]::text[]", list(items.into_iter().map(literal)))
}

/// The clause after a table's name that reads only about this part of its blocks.
pub fn sampling(part: u64, whole: u64) -> String {
    format!(
        "TABLESAMPLE pg_catalog.system ({})",
        (100.0 * part as f64 / whole.max(1) as f64).min(100.0)
    )
}

/// A column as its type's output function prints it, which a cast to text does not always do.
pub fn printed(column: &str) -> String {
    format!(
        "(CASE pg_catalog.num_nulls({column}) WHEN 0 THEN pg_catalog.format('%s', {column}) END)"
    )
}

const RESERVED: &str = "all analyse analyze and any array as asc asymmetric authorization binary \
    both case cast check collate collation column concurrently constraint create cross \
    current_catalog current_date current_role current_schema current_time current_timestamp \
    current_user default deferrable desc distinct do else end except false fetch for foreign \
    freeze from full grant group having ilike in initially inner intersect into is isnull join \
    lateral leading left like limit localtime localtimestamp natural not notnull null offset on \
    only or order outer overlaps placing primary references returning right select session_user \
    similar some symmetric system_user table tablesample then to trailing true union unique user \
    using variadic verbose when where window with";

/// A name for people to read and paste: quoted only where SQL needs it.
pub fn pretty(name: &str) -> String {
    static WORDS: LazyLock<FxHashSet<&str>> = LazyLock::new(|| RESERVED.split(' ').collect());
    let is_bare = name.starts_with(|c: char| c.is_ascii_lowercase() || c == '_')
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_')
        && !WORDS.contains(name);
    if is_bare { name.to_owned() } else { ident(name) }
}

/// One word of a shell command that a message suggests.
pub fn shell_word(word: impl fmt::Display) -> String {
    let word = word.to_string();
    let is_bare = word.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
    if is_bare { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

impl TableName {
    pub fn of(relation: &pgmi_wire::Relation) -> Self {
        Self { schema: relation.schema.clone(), name: relation.name.clone() }
    }

    /// An expression for the name of the relation with this OID, in the form that is deserialized.
    pub fn as_json(oid: &str) -> String {
        format!(
            "(SELECT json_build_object('schema', nspname, 'name', named.relname) FROM pg_class named \
             JOIN pg_namespace n ON n.oid = named.relnamespace WHERE named.oid = {oid})"
        )
    }

    pub fn quoted(&self) -> String {
        format!("{}.{}", ident(&self.schema), ident(&self.name))
    }

    /// The table's own rows: with its partitions, and without tables that inherit from it.
    pub fn own_rows(&self, is_partitioned: bool) -> String {
        format!("{}{}", if is_partitioned { "" } else { "ONLY " }, self.quoted())
    }

    pub fn resync_command(&self) -> String {
        format!("pgmi resync {}", shell_word(self))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", pretty(&self.schema), pretty(&self.name))
    }
}

/// Rewrites quoted names and strings with Unicode escapes, so that the statement means the same in
/// every client encoding.
pub fn to_ascii(statement: &str) -> String {
    let mut out = String::new();
    let mut rest = statement;
    while let Some(start) = rest.find(['\'', '"']) {
        let quote = &rest[start..=start];
        let mut end = start;
        // A doubled quote goes on with the same token.
        while rest[end..].starts_with(quote) {
            end = rest[end + 1..].find(quote).map_or(rest.len(), |at| end + at + 2);
        }
        let token = &rest[start..end];
        out.push_str(&rest[..start]);
        if token.is_ascii() {
            out.push_str(token);
        } else {
            out.push_str("U&");
            for character in token.chars() {
                if character.is_ascii() && character != '\\' {
                    out.push(character);
                } else {
                    let _ = write!(out, "\\+{:06X}", u32::from(character));
                }
            }
        }
        rest = &rest[end..];
    }
    out + rest
}

/// Joins lines, but for those in a quoted name, a string or a function's body.
pub fn on_one_line(statements: &str) -> String {
    let mut joined = String::new();
    let mut quote = None;
    let mut is_in_body = false;
    for line in statements.split_inclusive('\n') {
        let line = if quote.is_none() && !is_in_body { line.trim_start() } else { line };
        for character in line.chars() {
            match (quote, character) {
                (None, '$') => is_in_body = true,
                (None, '\'' | '"') => quote = Some(character),
                (Some(open), _) if open == character => quote = None,
                _ => {}
            }
            joined.push(if character == '\n' && quote.is_none() && !is_in_body {
                ' '
            } else {
                character
            });
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tokens_with_other_characters_are_escaped() {
        assert_eq!(
            to_ascii(r#"SELECT "a'\", "Ü""\" FROM t WHERE x = 'é''"'"#),
            r#"SELECT "a'\", U&"\+0000DC""\+00005C" FROM t WHERE x = U&'\+0000E9''"'"#
        );
    }

    #[test]
    fn names_for_people_are_quoted_where_sql_needs_it() {
        let names = ["plain_1", "order", "Mixed", "1st"].map(pretty);
        assert_eq!(names, ["plain_1", "\"order\"", "\"Mixed\"", "\"1st\""]);
        assert_eq!(shell_word("it's"), r"'it'\''s'");
    }

    #[test]
    fn only_line_breaks_that_mean_nothing_are_removed() {
        for (statements, joined) in [
            ("SELECT a,\n    b\n   FROM t;", "SELECT a, b FROM t;"),
            ("SELECT 'a\n  b',\n \"c\n\";", "SELECT 'a\n  b', \"c\n\";"),
            ("f()\n AS $x$ -- note\n  1 $x$;", "f() AS $x$ -- note\n  1 $x$;"),
        ] {
            assert_eq!(super::on_one_line(statements), joined);
        }
    }
}
