//! Takes the server's column versions out of a dump. This does no I/O.
//!
//! Minor releases such as 15.20 keep a version among the options of every column. Their own pg_dump hides it.
//! One from an earlier minor release, of any major version, writes it as an option, which the target refuses.

use pgmi_core::model::lexer::{self, Lexed};

const OPTION: &str = "pg_attver";

/// `None` if these statements of a dump set no version.
pub fn remove(statements: &[u8], has_standard_strings: bool) -> Option<String> {
    let text = str::from_utf8(statements).ok().filter(|text| text.contains(OPTION))?;
    let statements = lexer::split(text, has_standard_strings)?;
    if statements.iter().all(|statement| place(statement).is_none()) {
        return None;
    }
    Some(statements.iter().filter_map(without_version).map(|text| text + ";\n").collect())
}

/// The first of the option's three tokens.
fn place(statement: &Lexed) -> Option<usize> {
    let set = statement.find("set (").filter(|_| statement.starts_with("alter"))?;
    (set..statement.tokens.len())
        .find(|&at| statement.has_at(at, OPTION) && statement.has_at(at + 1, "="))
}

/// `None` if it sets nothing else.
fn without_version(statement: &Lexed) -> Option<String> {
    let Some(at) = place(statement) else { return Some(statement.text.clone()) };
    match (statement.token(at - 1), statement.token(at + 3)) {
        (",", _) => Some(statement.with(at - 1..at + 3, "")),
        (_, ",") => Some(statement.with(at..at + 4, "")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_version_goes() {
        const CREATE: &str = "CREATE TABLE t (c text DEFAULT 'a; ALTER SET (pg_attver=1)');\n";
        let alter = |set: &str| format!("ALTER TABLE ONLY t ALTER COLUMN pg_attver SET {set};\n");
        for (set, wanted) in [
            ("(pg_attver=22254880)", Some(String::new())),
            ("(n_distinct=-0.5, pg_attver=7)", Some(alter("(n_distinct=-0.5 )"))),
            ("(pg_attver=7, n_distinct=5)", Some(alter("( n_distinct=5)"))),
            ("(n_distinct=5)", None),
            ("DEFAULT (pg_attver = 1)", None),
        ] {
            let found = remove(format!("{CREATE}{}", alter(set)).as_bytes(), true);
            assert_eq!(found, wanted.map(|rest| format!("{CREATE}{rest}")), "{set}");
        }
    }
}
