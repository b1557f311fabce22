//! The publications that `--publication` names, and what to say of one that is missing.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::spelling::nearest;
use pgmi_core::model::sql;
use pgmi_wire::internal::parse_names;

use super::publishing::Needs;
use crate::pg::Connection;

/// The names, if each argument is a list as in SQL.
pub fn as_in_sql(arguments: &[String]) -> Vec<String> {
    let names =
        |argument: &String| parse_names(argument).unwrap_or_else(|_| vec![argument.clone()]);
    arguments.iter().flat_map(names).collect()
}

/// The names, if some are given as they are stored, without the quotes that SQL would need.
pub fn as_typed(arguments: &[String], existing: &[String]) -> Vec<String> {
    let one = |typed: &str| {
        let readings = as_in_sql(&[typed.to_owned()])
            .into_iter()
            .chain([typed.to_owned(), typed.trim().to_owned()]);
        readings.clone().find(|name| existing.contains(name))
    };
    let of_argument = |argument: &String| -> Vec<String> {
        let listed = as_in_sql(std::slice::from_ref(argument));
        if listed.iter().all(|name| existing.contains(name)) {
            return listed;
        }
        if let Some(name) = [argument, argument.trim()]
            .into_iter()
            .find(|&typed| existing.iter().any(|name| name == typed))
        {
            return vec![name.to_owned()];
        }
        let parts = argument.split(',').filter(|part| !part.trim().is_empty());
        parts
            .flat_map(|part| {
                one(part).map_or_else(|| as_in_sql(&[part.trim().to_owned()]), |name| vec![name])
            })
            .collect()
    };
    arguments.iter().flat_map(of_argument).collect()
}

/// pgmi's own publications are no choice for the user.
fn of_users(existing: &[String]) -> Vec<String> {
    let is_own = |name: &String| {
        ["pgmi_slot_", "pgmi_ddl_", "pgmi_had_"].iter().any(|prefix| name.starts_with(prefix))
    };
    existing.iter().filter(|name| !is_own(name)).cloned().collect()
}

pub fn check_exist(names: &[String], existing: &[String]) -> Result<()> {
    let Some(missing) = names.iter().find(|name| !existing.contains(name)) else { return Ok(()) };
    let others = match of_users(existing).as_slice() {
        [] => String::new(),
        names => format!(" (it has {})", sql::list(names.iter().map(|name| sql::pretty(name)))),
    };
    Err(Error::fatal(format!(
        "the source's database has no publication {}{others}",
        sql::pretty(missing)
    )))
}

/// A mistyped name must not lead to publishing tables that were left out on purpose. So only a database that has no
/// publication at all gets the statement for one of all tables.
pub fn fix_for_missing(
    names: &[String],
    existing: &[String],
    source: &mut Connection,
) -> Result<String> {
    let missing = names.iter().find(|name| !existing.contains(name)).map_or("", String::as_str);
    let others = of_users(existing);
    let near: Option<Vec<&String>> = match nearest(missing, &others) {
        Some(name) => Some(vec![name]),
        None => missing.split_whitespace().map(|word| nearest(word, &others)).collect(),
    };
    if let Some(near) = near.filter(|near| !near.is_empty()) {
        let list = sql::join(near.iter().map(|name| sql::pretty(name)), ",");
        return Ok(format!("did you mean --publication {}?", sql::shell_word(list)));
    }
    let missing = sql::pretty(missing);
    if others.is_empty() {
        return Needs::read(None, false, source)?.fix_with_new(&missing, source);
    }
    Ok(format!(
        "give --publication one of those, or name the tables to replicate in CREATE PUBLICATION {missing} FOR TABLE"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_it_was_meant() {
        let existing = ["Sales", "audit", "a,b", "two words"].map(String::from);
        for (argument, expected) in [
            ("AUDIT", &["audit"][..]),
            ("audit, Sales", &["audit", "Sales"]),
            (" Audit , \"Sales\" ,", &["audit", "Sales"]),
            ("audit,", &["audit"]),
            ("Sales\r", &["Sales"]),
            ("a,b", &["a,b"]),
            ("\"a,b\", audit", &["a,b", "audit"]),
            ("two words, audit", &["two words", "audit"]),
            ("audit, SALES", &["audit", "sales"]),
            (",", &[]),
        ] {
            assert_eq!(as_typed(&[argument.into()], &existing), expected, "{argument:?}");
        }
    }
}
