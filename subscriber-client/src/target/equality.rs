//! How two values of a column are compared on the target.

use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::pg::types::Type;

const BUILT_IN: &str = "OPERATOR(pg_catalog.=)";

/// Selects the equality of each type's default operator class, as the server itself picks it.
pub const DEFAULTS_QUERY: &str = include_str!("default_equalities.sql");

/// The equality of an operator class.
#[derive(Debug, Clone, Deserialize)]
pub struct Equality {
    /// With its schema, so that it does not depend on the `search_path`.
    operator: String,
    /// The type that the operator takes, unless it takes a whole family such as all arrays.
    operand: Option<String>,
    /// An index's collation. Without one, the column's applies.
    collation: Option<String>,
}

#[derive(Deserialize)]
pub struct DefaultEquality {
    pub type_oid: u32,
    #[serde(flatten)]
    pub equality: Equality,
}

impl Equality {
    /// `None` if the type, or a part of it, has no default operator class, as with json and point.
    pub fn default_of(kind: &Type, defaults: &FxHashMap<u32, Self>) -> Option<Self> {
        if !kind.scalars.iter().all(|scalar| defaults.contains_key(scalar)) {
            return None;
        }
        let polymorphic = || Self { operator: BUILT_IN.to_owned(), operand: None, collation: None };
        Some(defaults.get(&kind.base.oid).cloned().unwrap_or_else(polymorphic))
    }

    pub fn is_built_in(&self) -> bool {
        self.operator == BUILT_IN
    }

    /// `base_type` is the type of both sides under their domains, on which no operator is defined.
    pub fn compare(&self, left: &str, right: &str, base_type: Option<&str>) -> String {
        let cast = self.operand.as_deref().or(base_type).map(|name| format!("::{name}"));
        let collate = self.collation.as_ref().map(|name| format!(" COLLATE {name}"));
        let (cast, collate) = (cast.unwrap_or_default(), collate.unwrap_or_default());
        format!("({left}){cast} {} ({right}){cast}{collate}", self.operator)
    }
}
