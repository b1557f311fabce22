//! What the catalog says about a column's type.

use std::ffi::c_int;

use pgmi_wire::internal::TEXT_ONLY_TYPES;
use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use crate::catalog::{self, CacheRow, OpenRelation};
use crate::invalidation::Dependencies;

/// OIDs below this mean the same type on every server.
const FIRST_UNSTABLE_OID: u32 = 10_000;

/// The type's binary signature, as `docs/format.md` defines it, or `None` if it has no portable binary form.
pub fn binary_signature(type_oid: Oid, dependencies: &mut Dependencies) -> Option<String> {
    let mut words = Vec::new();
    let mut pending = vec![type_oid];
    while let Some(oid) = pending.pop() {
        let row = CacheRow::find(SysCacheIdentifier::TYPEOID as c_int, oid, Oid::INVALID)?;
        // SAFETY: this cache holds rows of pg_type.
        let form = unsafe { row.form::<pg_sys::FormData_pg_type>() };
        let is_built_in = oid.to_u32() < FIRST_UNSTABLE_OID;
        if !is_built_in {
            dependencies.add_user_types();
        }
        let name = catalog::to_utf8(catalog::name_bytes(&form.typname));
        if form.typsend == Oid::INVALID
            || form.typreceive == Oid::INVALID
            || (is_built_in && TEXT_ONLY_TYPES.contains(&name.as_str()))
        {
            return None;
        }
        // SAFETY: the three lookups take any OID.
        let (element, range, subtype) = unsafe {
            (
                pg_sys::get_element_type(oid),
                pg_sys::get_multirange_range(oid),
                pg_sys::get_range_subtype(oid),
            )
        };
        let (word, parts) = match form.typtype as u8 {
            pg_sys::TYPTYPE_DOMAIN => (None, vec![form.typbasetype]),
            pg_sys::TYPTYPE_ENUM => (Some("enum".to_owned()), vec![]),
            pg_sys::TYPTYPE_RANGE => (Some("range".to_owned()), vec![subtype]),
            pg_sys::TYPTYPE_MULTIRANGE => (Some("multirange".to_owned()), vec![range]),
            pg_sys::TYPTYPE_COMPOSITE => {
                dependencies.add_relation(form.typrelid);
                let fields = OpenRelation::open(form.typrelid).attributes();
                let fields: Vec<Oid> =
                    fields.iter().filter(|field| !field.attisdropped).map(|f| f.atttypid).collect();
                (Some(format!("record/{}", fields.len())), fields)
            }
            pg_sys::TYPTYPE_BASE if element != Oid::INVALID => {
                (Some("array".to_owned()), vec![element])
            }
            pg_sys::TYPTYPE_BASE if is_built_in => (Some(name), vec![]),
            pg_sys::TYPTYPE_BASE => (Some(format!("extension/{name}")), vec![]),
            _ => return None,
        };
        words.extend(word);
        pending.extend(parts.into_iter().rev());
    }
    Some(words.join(" "))
}
