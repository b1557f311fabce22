//! `--map`: the names that the source's schemas and tables have on the target.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use pgmi_wire::internal::parse_qualified_names;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::sql::{TableName, pretty, shell_word};

/// One `--map FROM=TO`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MapEntry {
    Schema { from: String, to: String },
    Table { from: TableName, to: TableName },
}

impl FromStr for MapEntry {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        const FORM: &str =
            "write SCHEMA=SCHEMA or SCHEMA.TABLE=SCHEMA.TABLE, one pair for each --map";
        let is_outside_quotes = |&at: &usize| text[..at].matches('"').count().is_multiple_of(2);
        let signs: Vec<usize> =
            text.match_indices('=').map(|(at, _)| at).filter(is_outside_quotes).collect();
        let [at] = signs[..] else { return Err(FORM.into()) };
        let parse = |side: &str| parse_qualified_names(side).map_err(|error| error.to_string());
        let table = |schema: &String, name: &String| TableName {
            schema: schema.clone(),
            name: name.clone(),
        };
        match (parse(&text[..at])?.as_slice(), parse(&text[at + 1..])?.as_slice()) {
            ([(None, from)], [(None, to)]) => {
                Ok(Self::Schema { from: from.clone(), to: to.clone() })
            }
            ([(Some(from_schema), from)], [(Some(to_schema), to)]) => {
                Ok(Self::Table { from: table(from_schema, from), to: table(to_schema, to) })
            }
            _ => Err(FORM.into()),
        }
    }
}

impl fmt::Display for MapEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pair = match self {
            Self::Schema { from, to } => [from, to].map(|schema| pretty(schema)),
            Self::Table { from, to } => [from, to].map(TableName::to_string),
        };
        write!(f, "--map {}", pair.map(shell_word).join("="))
    }
}

impl MapEntry {
    fn matches(&self, table: &TableName) -> bool {
        match self {
            Self::Schema { from, .. } => *from == table.schema,
            Self::Table { from, .. } => from == table,
        }
    }

    fn has_from_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Schema { from, .. }, Self::Schema { from: other, .. }) => from == other,
            (Self::Table { from, .. }, Self::Table { from: other, .. }) => from == other,
            _ => false,
        }
    }
}

/// A table's own entry comes before its schema's. No name is mapped twice, so two names can be swapped.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NameMap(Vec<MapEntry>);

impl NameMap {
    pub fn new(entries: &[MapEntry]) -> Result<Self> {
        for (at, entry) in entries.iter().enumerate() {
            let contradicts = |other: &&MapEntry| other.has_from_of(entry) && *other != entry;
            if let Some(earlier) = entries[..at].iter().find(contradicts) {
                return Err(Error::stop(
                    format!("{earlier} and {entry} map the same name"),
                    "leave one out",
                ));
            }
        }
        Ok(Self(entries.to_vec()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The target's name for a table, a sequence or a view of the source.
    pub fn apply<'a>(&'a self, name: &'a TableName) -> Cow<'a, TableName> {
        let mut mapped = Cow::Borrowed(name);
        for entry in self.0.iter().filter(|entry| entry.matches(name)) {
            match entry {
                MapEntry::Table { to, .. } => return Cow::Borrowed(to),
                MapEntry::Schema { to, .. } => mapped.to_mut().schema.clone_from(to),
            }
        }
        mapped
    }

    /// Fails if an entry that the `earlier` map lacked names none of these tables. An older one may have
    /// outlived its table.
    pub fn check_matches<'a>(
        &self,
        earlier: &Self,
        published: impl Iterator<Item = &'a TableName> + Clone,
    ) -> Result<()> {
        let mut new = self.0.iter().filter(|entry| !earlier.0.contains(entry));
        match new.find(|entry| !published.clone().any(|table| entry.matches(table))) {
            Some(entry) => Err(Error::stop(
                format!("{entry} matches no published table"),
                "before the =, give a schema or a schema.table as the source's pg_publication_tables lists it",
            )),
            None => Ok(()),
        }
    }

    /// Fails if two of these tables would get the same name.
    pub fn check_distinct<'a>(
        &'a self,
        published: impl Iterator<Item = &'a TableName>,
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let mut taken: FxHashMap<Cow<TableName>, &TableName> = FxHashMap::default();
        for table in published {
            if let Some(other) = taken.insert(self.apply(table), table) {
                return Err(Error::stop(
                    format!(
                        "with --map, both {other} and {table} would go to the target's {}",
                        self.apply(table)
                    ),
                    "give one of them a name of its own with a further --map SCHEMA.TABLE=SCHEMA.TABLE",
                ));
            }
        }
        Ok(())
    }

    /// The map that gives these tables of the source their names back.
    pub fn inverse<'a>(&self, published: impl Iterator<Item = &'a TableName>) -> Self {
        let mut inverse = Self::default();
        for entry in &self.0 {
            if let MapEntry::Schema { from, to } = entry {
                let back = MapEntry::Schema { from: to.clone(), to: from.clone() };
                if !inverse.0.iter().any(|other| other.has_from_of(&back)) {
                    inverse.0.push(back);
                }
            }
        }
        for table in published {
            let from = self.apply(table).into_owned();
            if *inverse.apply(&from) != *table {
                inverse.0.push(MapEntry::Table { from, to: table.clone() });
            }
        }
        inverse
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(entries: &str) -> Result<NameMap> {
        NameMap::new(&entries.split(' ').map(|entry| entry.parse().unwrap()).collect::<Vec<_>>())
    }

    fn tables(names: &str) -> Vec<TableName> {
        let names = parse_qualified_names(names).unwrap().into_iter();
        names.map(|(schema, name)| TableName { schema: schema.unwrap(), name }).collect()
    }

    #[test]
    fn an_entry_is_two_schemas_or_two_tables() {
        for (text, expected) in [
            ("Public = EU", Some("--map public=eu")),
            (r#""a=b"."T.1"=c."x""=""#, Some(r#"--map '"a=b"."T.1"'='c."x""="'"#)),
            ("a.t=b", None),
            ("a=b.t", None),
            ("a=b=c", None),
            ("a,b=c,d", None),
            ("a=", None),
            ("a", None),
            ("\"a=b", None),
        ] {
            let parsed = text.parse::<MapEntry>().ok().map(|entry| entry.to_string());
            assert_eq!(parsed.as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn names_are_mapped_once_and_the_inverse_restores_them() {
        for (entries, source, target) in [
            ("a=x", "a.t, b.t", "x.t, b.t"),
            ("a=b b=a", "a.t, b.t", "b.t, a.t"),
            ("a=x a.t=y.u", "a.t, a.u", "y.u, x.u"),
            ("a.t=y.u a=x", "a.t, a.u", "y.u, x.u"),
            ("a=x b=x", "a.t, b.u, x.v", "x.t, x.u, x.v"),
        ] {
            let map = map(entries).unwrap();
            let source = tables(source);
            map.check_distinct(source.iter()).unwrap();
            let inverse = map.inverse(source.iter());
            for (there, here) in source.iter().zip(&tables(target)) {
                assert_eq!((&*map.apply(there), &*inverse.apply(here)), (here, there), "{entries}");
            }
        }
    }

    #[test]
    fn a_clash_and_a_new_entry_that_matches_nothing_are_errors() {
        let none = NameMap::default();
        let published = tables("a.t, b.t");
        assert!(map("a=x a=y").is_err());
        assert!(map("a=x a=x").is_ok());
        for entries in ["a=b", "a=x b=x", "a.t=b.t"] {
            assert!(map(entries).unwrap().check_distinct(published.iter()).is_err(), "{entries}");
        }
        for entries in ["c=x", "a.u=x.u"] {
            let map = map(entries).unwrap();
            assert!(map.check_matches(&none, published.iter()).is_err(), "{entries}");
            assert!(map.check_matches(&map, published.iter()).is_ok(), "{entries}");
        }
    }
}
