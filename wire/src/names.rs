//! Names that the plugin and the client must agree on, and the syntax of name lists.

/// The schema of a target's state. Its tables are never replicated.
pub const STATE_SCHEMA: &str = "pgmi";
pub const STATE_TABLES: [&str; 12] = [
    "version",
    "subscription",
    "table_state",
    "deferred_ddl",
    "hold",
    "table_sync",
    "copied_range",
    "queue",
    "row_count",
    "activity",
    "move",
    "large_object",
];

/// A transaction that emits a logical message with this prefix is sent even if it is empty.
pub const MARKER_PREFIX: &str = "pgmi";

/// Built-in types with a send function whose output another server misreads or rejects: the
/// `reg` types send OIDs, `xml` depends on the session, and the others fail on empty values.
pub const TEXT_ONLY_TYPES: [&str; 16] = [
    "regclass",
    "regcollation",
    "regconfig",
    "regdatabase",
    "regdictionary",
    "regnamespace",
    "regoper",
    "regoperator",
    "regproc",
    "regprocedure",
    "regrole",
    "regtype",
    "xml",
    "int2vector",
    "oidvector",
    "tsquery",
];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}; write names as in SQL, separated by commas, with \"double quotes\" where needed")]
pub struct NameError(&'static str);

pub fn quote_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Reads `a, "B,c"`.
pub fn parse_names(list: &str) -> Result<Vec<String>, NameError> {
    let mut rest = list;
    let mut names = vec![take_name(&mut rest, &[','])?];
    while take_separator(&mut rest, ',') {
        names.push(take_name(&mut rest, &[','])?);
    }
    expect_end(rest).map(|()| names)
}

/// Reads `a.b, "C"` as pairs of an optional schema and a name.
pub fn parse_qualified_names(list: &str) -> Result<Vec<(Option<String>, String)>, NameError> {
    let mut rest = list;
    let mut names = Vec::new();
    while names.is_empty() || take_separator(&mut rest, ',') {
        let first = take_name(&mut rest, &[',', '.'])?;
        names.push(if take_separator(&mut rest, '.') {
            (Some(first), take_name(&mut rest, &[',', '.'])?)
        } else {
            (None, first)
        });
    }
    expect_end(rest).map(|()| names)
}

fn expect_end(rest: &str) -> Result<(), NameError> {
    if rest.is_empty() { Ok(()) } else { Err(NameError("there is stray text after a name")) }
}

fn take_separator(rest: &mut &str, separator: char) -> bool {
    rest.strip_prefix(separator).map(|after| *rest = after).is_some()
}

fn take_name(rest: &mut &str, separators: &[char]) -> Result<String, NameError> {
    *rest = rest.trim_ascii_start();
    let mut name = String::new();
    if take_separator(rest, '"') {
        loop {
            let (part, after) = rest.split_once('"').ok_or(NameError("a quote is not closed"))?;
            name.push_str(part);
            *rest = after;
            if !take_separator(rest, '"') {
                break;
            }
            name.push('"');
        }
    } else {
        let ends_name = |c: char| separators.contains(&c) || c.is_ascii_whitespace();
        let (bare, after) = rest.split_at(rest.find(ends_name).unwrap_or(rest.len()));
        (name, *rest) = (bare.to_ascii_lowercase(), after);
    }
    *rest = rest.trim_ascii_start();
    if name.is_empty() { Err(NameError("a name is empty")) } else { Ok(name) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_follow_sql_quoting() {
        assert_eq!(parse_names(r#" Ab , "It's,""x""" "#).unwrap(), ["ab", "It's,\"x\""]);
        assert_eq!(
            parse_qualified_names(r#""Eu.West".T,u"#).unwrap(),
            [(Some("Eu.West".into()), "t".into()), (None, "u".into())]
        );
    }

    #[test]
    fn malformed_lists_are_errors() {
        for list in ["", "a,", ",a", "\"a", "\"a\"b", "a b", "\"\""] {
            assert!(parse_names(list).is_err(), "{list}");
        }
        assert!(parse_qualified_names("a.b.c").is_err());
    }
}
