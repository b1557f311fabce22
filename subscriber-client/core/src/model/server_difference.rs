//! A difference in what belongs to a whole server, and so is neither copied nor replicated with a database.

use serde::{Deserialize, Serialize};

use super::error::Error;
use super::sql::{self, pretty};

#[derive(Debug, Clone, PartialEq)]
pub enum ServerPart {
    Role(String),
    /// A setting, or a preloaded library.
    Setting(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct ServerDifference {
    pub part: ServerPart,
    pub what: String,
    pub fix: String,
    /// What mends it on the target, if statements can.
    pub statements: Option<String>,
    /// For a membership, the role that is granted.
    pub group: Option<String>,
}

impl ServerDifference {
    /// One that these statements mend on the target.
    pub fn mended_by(part: ServerPart, what: String, statements: &str) -> Self {
        let fix = format!("on the target, run: {}", sql::on_one_line(statements));
        Self { statements: Some(statements.to_owned()), ..Self::new(part, what, fix) }
    }

    pub fn new(part: ServerPart, what: String, fix: String) -> Self {
        Self { part, what, fix, statements: None, group: None }
    }

    /// Its fix also names the flag with which this command does without it.
    pub fn as_error(&self, command: &str) -> Error {
        let (flag, name) = match &self.part {
            ServerPart::Role(name) => ("--ignore-role", pretty(name)),
            ServerPart::Setting(name) => ("--ignore-setting", name.clone()),
        };
        Error::stop(
            &self.what,
            format!("{}\n  or give {command} {flag} {}", self.fix, sql::shell_word(name)),
        )
    }
}

/// The roles and settings whose differences the user has accepted, as they were typed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Accepted {
    pub roles: Vec<String>,
    pub settings: Vec<String>,
}

impl Accepted {
    pub fn add(&mut self, other: &Self) {
        for (own, more) in [(&mut self.roles, &other.roles), (&mut self.settings, &other.settings)]
        {
            own.extend(more.iter().cloned());
            own.sort_unstable();
            own.dedup();
        }
    }

    pub fn covers(&self, part: &ServerPart) -> bool {
        let any_of = |typed: &[String], is_meant: &dyn Fn(&str) -> bool| {
            let mut words = typed.iter().flat_map(|list| list.split(',').chain([list.as_str()]));
            words.any(|word| is_meant(word.trim()))
        };
        match part {
            ServerPart::Role(name) => any_of(&self.roles, &|word| {
                word == name || word == pretty(name) || word.to_ascii_lowercase() == *name
            }),
            ServerPart::Setting(name) => {
                any_of(&self.settings, &|word| word.eq_ignore_ascii_case(name))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_accepted_as_people_type_them() {
        let accepted = Accepted {
            roles: ["Shop, \"Sales\"", "Mixed", "\"a,b\""].map(String::from).into(),
            settings: vec!["timezone ,DATESTYLE".into()],
        };
        for (name, is_covered) in [
            ("shop", true),
            ("Sales", true),
            ("sales", false),
            ("Mixed", true),
            ("a,b", true),
            ("timezone", false),
        ] {
            assert_eq!(accepted.covers(&ServerPart::Role(name.into())), is_covered, "{name}");
        }
        for (name, is_covered) in [("TimeZone", true), ("DateStyle", true), ("shop", false)] {
            assert_eq!(accepted.covers(&ServerPart::Setting(name.into())), is_covered, "{name}");
        }
    }
}
