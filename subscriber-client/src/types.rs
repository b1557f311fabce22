//! The types of a server's user columns, and whether two of them share a binary form.

use pgmi_wire::internal::TEXT_ONLY_TYPES;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::sql;

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Type {
    pub oid: u32,
    /// As the plugin words it. Empty if the type has no portable binary form.
    pub shape: String,
    /// 0 for a type that is itself an array.
    pub array_oid: u32,
    /// The type under all domains, if this is a domain.
    pub base: Option<String>,
    /// `=`, with its schema, since sessions have an empty search path.
    pub equals: String,
}

pub type Types = FxHashMap<u32, Type>;

pub fn by_oid(types: Vec<Type>) -> Types {
    types.into_iter().map(|found| (found.oid, found)).collect()
}

/// Selects a `Type` for each OID that the subquery `oids` gives.
pub fn query(oids: &str) -> String {
    let text_only = sql::text_array(TEXT_ONLY_TYPES);
    format!(include_str!("types.sql"), oids = oids, text_only = text_only)
}

/// Binary COPY checks no types, so this decides whether it may be used.
pub fn share_binary_form(source_shape: &str, target_shape: &str) -> bool {
    let is_text = |shape: &str| matches!(shape, "text" | "varchar");
    !source_shape.is_empty()
        && (source_shape == target_shape || (is_text(source_shape) && is_text(target_shape)))
}
