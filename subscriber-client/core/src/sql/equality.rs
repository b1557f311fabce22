//! How two values of a column are compared on the target.

use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::model::types::Type;

const BUILT_IN: &str = "OPERATOR(pg_catalog.=)";

/// Selects the equality of each of these types' default operator class, as the server itself picks it.
pub const DEFAULTS_QUERY: &str = include_str!("default_equalities.sql");

/// A subquery for an `Equality`, from expressions for a class's OID and a collation's name.
pub fn of_class(class: &str, collation: &str) -> String {
    format!(include_str!("class_equality.sql"), class = class, collation = collation)
}

/// The equality of an operator class.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Equality {
    /// With its schema, so that it does not depend on the `search_path`.
    operator: String,
    /// The type that the operator takes, unless it takes a whole family such as all arrays.
    operand: Option<String>,
    /// An index's collation. Without one, the column's applies.
    collation: Option<String>,
    /// Of a B-tree index.
    ordering: Option<Ordering>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
struct Ordering {
    less: String,
    at_most: String,
    at_least: String,
    greater: String,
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
        let polymorphic = || Self {
            operator: BUILT_IN.to_owned(),
            operand: None,
            collation: None,
            ordering: None,
        };
        Some(defaults.get(&kind.base.oid).cloned().unwrap_or_else(polymorphic))
    }

    pub fn with_collation(&self, collation: Option<String>) -> Self {
        Self { collation, ..self.clone() }
    }

    /// Whether it is that of a B-tree.
    pub fn has_order(&self) -> bool {
        self.ordering.is_some()
    }

    pub fn operator(&self) -> &str {
        &self.operator
    }

    /// Whether it is no coarser than the default equality of a column with a deterministic collation.
    pub fn is_exact(&self) -> bool {
        let is_usual = |name: &str| matches!(name, "\"default\"" | "\"C\"");
        self.operator == BUILT_IN
            && self.operand.as_deref() != Some("bpchar")
            && self.collation.as_deref().is_none_or(is_usual)
    }

    /// `base_type` is the type of both sides under their domains, on which no operator is defined.
    pub fn compare(&self, left: &str, right: &str, base_type: Option<&str>) -> String {
        let (left, right, collate) = self.operands(left, right, base_type);
        format!("{left} {} {right}{collate}", self.operator)
    }

    /// The same, in a form that only an index lookup can serve. Given a plain `=` between two tables,
    /// the planner also considers scanning the whole index for the order of a merge join.
    pub fn compare_for_index(&self, left: &str, right: &str, kind: &Type) -> String {
        if kind.is_array() {
            return self.compare(left, right, Some(&kind.base.name));
        }
        let (left, right, collate) = self.operands(left, right, Some(&kind.base.name));
        format!("{left} {} ANY (ARRAY[{right}]{collate})", self.operator)
    }

    /// The same as a range, and an ORDER BY that only an index with this last column can give.
    pub fn search_in_order(
        &self,
        left: &str,
        right: &str,
        base_type: Option<&str>,
    ) -> Option<(String, String)> {
        let Ordering { less, at_most, at_least, .. } = self.ordering.as_ref()?;
        let (left, right, collate) = self.operands(left, right, base_type);
        Some((
            format!("{left} {at_least} {right}{collate} AND {left} {at_most} {right}{collate}"),
            format!("ORDER BY {left}{collate} USING {less}"),
        ))
    }

    /// As `search_in_order`, for the empty range just after all values that equal `right`. A B-tree does not see that it is
    /// empty, and descends to where a new entry goes. So the cost does not grow with the duplicates, and no row is read.
    pub fn search_after(
        &self,
        left: &str,
        right: &str,
        base_type: Option<&str>,
    ) -> Option<(String, String)> {
        let Ordering { less, at_most, greater, .. } = self.ordering.as_ref()?;
        let (left, right, collate) = self.operands(left, right, base_type);
        Some((
            format!("{left} {greater} {right}{collate} AND {left} {at_most} {right}{collate}"),
            format!("ORDER BY {left}{collate} USING {less}"),
        ))
    }

    fn operands(
        &self,
        left: &str,
        right: &str,
        base_type: Option<&str>,
    ) -> (String, String, String) {
        let cast = self.operand.as_deref().or(base_type).map(|name| format!("::{name}"));
        let collate = self.collation.as_ref().map(|name| format!(" COLLATE {name}"));
        let cast = cast.unwrap_or_default();
        let collate = collate.unwrap_or_default();
        (format!("({left}){cast}"), format!("({right}){cast}"), collate)
    }
}
