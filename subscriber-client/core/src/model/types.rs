//! The types of a server's user columns, and whether two of them share a binary form.

use pgmi_wire::internal::TEXT_ONLY_TYPES;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::capabilities::Capabilities;
use super::fingerprint::TypeMember;
use super::query::Query;
use super::sql;

/// A type with a lower OID is built in, and has that OID on every server.
pub const FIRST_UNFIXED_OID: u32 = 10_000;

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Type {
    pub oid: u32,
    /// 0 for a type that is itself an array.
    pub array_oid: u32,
    /// Whether another server can read its binary form.
    pub is_portable: bool,
    /// What it is built from, outermost first, in the plugin's words: `array`, `int4`.
    pub parts: Vec<String>,
    pub base: BaseType,
    /// The OIDs of the domains among its parts.
    pub domains: Vec<u32>,
    /// The OIDs of the parts that have no parts themselves, but for enums.
    pub scalars: Vec<u32>,
    /// For each of `parts` that has a length or a precision, its name with that.
    pub modifiers: Vec<Option<String>>,
    /// Those of each enum and each composite type among its parts.
    pub members: Option<Vec<Vec<TypeMember>>>,
}

/// The type under all domains. For a type that is no domain, it is that type.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct BaseType {
    pub oid: u32,
    pub array_oid: u32,
    pub name: String,
    /// With the length or precision that a domain gives it.
    pub with_modifier: String,
}

impl Type {
    /// As the plugin words it. Empty if the type has no portable binary form.
    pub fn binary_signature(&self) -> String {
        if self.is_portable { self.parts.join(" ") } else { String::new() }
    }

    pub fn is_any_of(&self, names: &[&str]) -> bool {
        matches!(self.parts.as_slice(), [only] if names.contains(&only.as_str()))
    }

    pub fn is_array(&self) -> bool {
        self.parts.first().is_some_and(|part| part == "array")
    }

    pub fn contains_any_of(&self, names: &[&str]) -> bool {
        self.parts.iter().any(|part| names.contains(&part.as_str()))
    }
}

pub type Types = FxHashMap<u32, Type>;

pub fn by_oid(types: Vec<Type>) -> Types {
    types.into_iter().map(|found| (found.oid, found)).collect()
}

/// Selects a `Type` for each OID that the subquery `oids` gives.
pub fn query(Query { text: oids, parameters }: Query, server: Capabilities) -> Query<'static> {
    let text_only = sql::text_array(TEXT_ONLY_TYPES);
    let text = format!(include_str!("types.sql"), oids = oids, text_only = text_only);
    Query { text: server.spell(&text).into(), parameters }.rows_as_json()
}

/// Binary COPY checks no types, so this decides whether it may be used.
pub fn share_binary_form(source_shape: &str, target_shape: &str) -> bool {
    let is_text = |signature: &str| matches!(signature, "text" | "varchar");
    !source_shape.is_empty()
        && (source_shape == target_shape || (is_text(source_shape) && is_text(target_shape)))
}
