//! The patterns that pg_dump and psql take for names.

use std::fmt;
use std::str::FromStr;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

/// A regular expression for a whole name. Its text means the same to a server.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NameRegex(Regex);

impl NameRegex {
    /// It matches these names, and no other.
    pub fn any_of(names: &[String]) -> Result<Self, String> {
        let escaped: Vec<String> =
            names.iter().map(|name| name.chars().map(escape).collect()).collect();
        Self::of_whole(&escaped.join("|"))
    }

    fn of_whole(expression: &str) -> Result<Self, String> {
        Self::try_from(format!("^({expression})$"))
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl TryFrom<String> for NameRegex {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let built = regex_lite::RegexBuilder::new(&text).dot_matches_new_line(true).build();
        built.map(Self).map_err(|error| {
            format!("{error}; put a name that has special characters into double quotes")
        })
    }
}

impl From<NameRegex> for String {
    fn from(regex: NameRegex) -> Self {
        regex.as_str().to_owned()
    }
}

impl PartialEq for NameRegex {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

fn escape(character: char) -> String {
    let backslash = if r"|*+?()[]{}.^$\".contains(character) { r"\" } else { "" };
    format!("{backslash}{character}")
}

/// A pattern of up to three parts, with dots between them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NamePattern {
    typed: String,
    /// The object's own name comes first.
    parts: Vec<NameRegex>,
}

impl NamePattern {
    /// 0 is the object's own name, 1 that of what holds it, and so on.
    pub fn part(&self, level: usize) -> Option<&NameRegex> {
        self.parts.get(level)
    }

    /// Whether the part at this level matches, or was not given.
    pub fn allows(&self, level: usize, name: &str) -> bool {
        self.part(level).is_none_or(|part| part.matches(name))
    }
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let typed = text.trim();
        let mut parts = Vec::new();
        let mut part = String::new();
        let mut is_quoted = false;
        let mut characters = typed.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '"' if is_quoted && characters.next_if_eq(&'"').is_some() => part.push('"'),
                '"' => is_quoted = !is_quoted,
                _ if is_quoted || character == '$' => part += &escape(character),
                '.' => parts.push(std::mem::take(&mut part)),
                '*' => part += ".*",
                '?' => part.push('.'),
                ',' if !part.contains(['{', '[']) => {
                    return Err("give the flag once for each pattern, with no commas".into());
                }
                _ => part.push(character.to_ascii_lowercase()),
            }
        }
        parts.push(part);
        if is_quoted {
            return Err("a double quote is not closed".into());
        }
        if parts.iter().any(String::is_empty) {
            return Err("a name in it is empty".into());
        }
        let parts = parts.iter().rev().map(|part| NameRegex::of_whole(part));
        Ok(Self { typed: typed.to_owned(), parts: parts.collect::<Result<_, _>>()? })
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.typed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_as_in_pg_dump() {
        for (pattern, schema, name, expected) in [
            ("Logs", "any", "logs", true),
            (" logs\r", "any", "logs", true),
            ("logs", "any", "logs2", false),
            ("\"Logs\"", "any", "logs", false),
            ("\"Lo\"\"g\"*", "any", "Lo\"g\ns", true),
            ("a?dit.*", "audit", "t", true),
            ("audit.*", "public", "t", false),
            ("\"a.b*\"", "any", "a.b*", true),
            ("\"a.b*\"", "any", "axb", false),
            ("t$1|u[0-9]{1,2}", "any", "t$1", true),
            ("t$1|u[0-9]{1,2}", "any", "u17", true),
        ] {
            let parsed: NamePattern = pattern.parse().unwrap();
            assert_eq!(parsed.allows(0, name) && parsed.allows(1, schema), expected, "{pattern}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (pattern, words) in [
            ("\"a", "not closed"),
            ("a.", "empty"),
            ("", "empty"),
            ("a,b", "commas"),
            ("a(", "double quotes"),
        ] {
            assert!(pattern.parse::<NamePattern>().unwrap_err().contains(words), "{pattern}");
        }
    }
}
