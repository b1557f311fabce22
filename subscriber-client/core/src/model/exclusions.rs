//! What `--exclude-schema` and `--exclude-table` leave out of one database.

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::pattern::{NamePattern, NameRegex};
use super::sql::{self, TableName, literal};

/// The flags as they were typed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExcludedPatterns {
    pub schemas: Vec<NamePattern>,
    pub tables: Vec<NamePattern>,
}

impl ExcludedPatterns {
    pub fn is_empty(&self) -> bool {
        self.schemas.is_empty() && self.tables.is_empty()
    }

    /// As in pg_dump, a table's pattern that names no schema means those on the `search_path`.
    pub fn resolve(&self, database: &str, search_path: &[String]) -> Result<Exclusions> {
        let on_path = NameRegex::any_of(search_path).map_err(Error::fatal)?;
        let schemas = self.schemas.iter().filter(|pattern| pattern.allows(1, database));
        let tables = self.tables.iter().filter(|pattern| pattern.allows(2, database));
        let with_schema = |pattern: &NamePattern| {
            Some((pattern.part(1).unwrap_or(&on_path).clone(), pattern.part(0)?.clone()))
        };
        Ok(Exclusions {
            schemas: schemas.filter_map(|pattern| pattern.part(0).cloned()).collect(),
            tables: tables.filter_map(with_schema).collect(),
        })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exclusions {
    schemas: Vec<NameRegex>,
    /// Each has its schema first.
    tables: Vec<(NameRegex, NameRegex)>,
}

impl Exclusions {
    pub fn is_empty(&self) -> bool {
        self.schemas.is_empty() && self.tables.is_empty()
    }

    pub fn has_schema(&self, schema: &str) -> bool {
        self.schemas.iter().any(|own| own.matches(schema))
    }

    /// By its name alone. Only a server knows what goes with an excluded object.
    pub fn has_table(&self, TableName { schema, name }: &TableName) -> bool {
        self.has_schema(schema)
            || self.tables.iter().any(|own| own.0.matches(schema) && own.1.matches(name))
    }

    /// A query for the `catalog` and the `oid` of each object that is left out.
    pub fn objects(&self) -> String {
        let any_of = |conditions: Vec<String>| {
            sql::join(conditions.into_iter().chain(["false".to_owned()]), " OR ")
        };
        let schemas = self.schemas.iter().map(|own| format!("nspname ~ {}", literal(own.as_str())));
        let tables = self.tables.iter().map(|(schema, name)| {
            format!(
                "nspname ~ {} AND relname ~ {}",
                literal(schema.as_str()),
                literal(name.as_str())
            )
        });
        format!(
            include_str!("exclusions.sql"),
            is_schema = any_of(schemas.collect()),
            is_table = any_of(tables.collect())
        )
    }

    /// A condition that the relation with this OID is left out.
    pub fn has_relation(&self, oid: &str) -> String {
        if self.is_empty() {
            return "false".to_owned();
        }
        format!(
            "{oid} IN (SELECT oid FROM ({}) AS o WHERE catalog = 'pg_class'::regclass)",
            self.objects()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_holds_in_the_database_and_the_schemas_that_it_names() {
        let parse = |list: &[&str]| list.iter().map(|text| text.parse().unwrap()).collect();
        let patterns = ExcludedPatterns {
            schemas: parse(&["tmp*", "other.audit"]),
            tables: parse(&["logs", "*.cache", "shop.app.t", "other.app.u"]),
        };
        let exclusions = patterns.resolve("shop", &["public".into(), "a|b".into()]).unwrap();
        for (schema, name, expected) in [
            ("tmp1", "t", true),
            ("audit", "t", false),
            ("public", "logs", true),
            ("a|b", "logs", true),
            ("a", "logs", false),
            ("app", "cache", true),
            ("app", "t", true),
            ("app", "u", false),
        ] {
            let table = TableName { schema: schema.into(), name: name.into() };
            assert_eq!(exclusions.has_table(&table), expected, "{table}");
        }
    }
}
