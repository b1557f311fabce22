//! Safe reads of the system catalogs. Every function needs a transaction, so none may be called
//! while a batch is flushed.

use std::ffi::{CStr, c_char, c_int};

use pgrx::pg_sys::{self, Datum, Oid};

use crate::compat;

/// A pinned row of a catalog cache.
pub struct CacheRow {
    cache: c_int,
    tuple: pg_sys::HeapTuple,
}

impl CacheRow {
    /// Looks up a cache whose keys are one OID (`second` is then ignored), or two OIDs or numbers.
    pub fn find(cache: c_int, first: Oid, second: Oid) -> Option<Self> {
        let unused = Datum::from(0);
        // SAFETY: OIDs are passed by value, so no key is dereferenced.
        let tuple =
            unsafe { pg_sys::SearchSysCache(cache, first.into(), second.into(), unused, unused) };
        (!tuple.is_null()).then(|| Self { cache, tuple })
    }

    /// The datum lives as long as `self`.
    pub fn attribute(&self, number: i16) -> Option<Datum> {
        let mut is_null = false;
        // SAFETY: the tuple is pinned and comes from this cache.
        let datum =
            unsafe { pg_sys::SysCacheGetAttr(self.cache, self.tuple, number, &mut is_null) };
        (!is_null).then_some(datum)
    }

    /// # Safety
    /// `T` is the `FormData` of this cache's catalog.
    pub unsafe fn form<T>(&self) -> &T {
        // SAFETY: by the caller's promise, and the tuple is pinned while `self` lives.
        unsafe { &*pg_sys::heap_tuple_get_struct::<T>(self.tuple) }
    }
}

impl Drop for CacheRow {
    fn drop(&mut self) {
        // SAFETY: this releases the one pin that `find` took.
        unsafe { pg_sys::ReleaseSysCache(self.tuple) }
    }
}

/// A relation that stays open, without a lock, as is right under a historic snapshot.
pub struct OpenRelation(pg_sys::Relation);

impl OpenRelation {
    pub fn open(oid: Oid) -> Self {
        Self::try_open(oid).unwrap_or_else(|| {
            pgrx::error!("pgmi_output could not open the relation with OID {}", oid.to_u32())
        })
    }

    pub fn try_open(oid: Oid) -> Option<Self> {
        // SAFETY: any OID may be looked up.
        let relation = unsafe { pg_sys::RelationIdGetRelation(oid) };
        if relation.is_null() { None } else { Some(Self(relation)) }
    }

    pub fn as_ptr(&self) -> pg_sys::Relation {
        self.0
    }

    pub fn class(&self) -> &pg_sys::FormData_pg_class {
        // SAFETY: an open relation has its pg_class row.
        unsafe { &*(*self.0).rd_rel }
    }

    pub fn descriptor(&self) -> pg_sys::TupleDesc {
        // SAFETY: the relation is open.
        unsafe { (*self.0).rd_att }
    }

    /// A copy, since a later catalog lookup may rebuild the descriptor.
    pub fn attributes(&self) -> Vec<pg_sys::FormData_pg_attribute> {
        // SAFETY: the descriptor is valid until the next catalog lookup.
        unsafe { compat::attributes(self.descriptor()) }.to_vec()
    }

    pub fn is_publishable(&self) -> bool {
        // SAFETY: the relation is open.
        unsafe { pg_sys::is_publishable_relation(self.0) }
    }

    /// The attribute numbers of the replica identity index. Its catalog row costs much less than opening it.
    pub fn identity_key(&self) -> Vec<i16> {
        // SAFETY: the relation is open.
        let index = unsafe { pg_sys::RelationGetReplicaIndex(self.0) };
        if index == Oid::INVALID {
            return Vec::new();
        }
        let cache = pg_sys::SysCacheIdentifier::INDEXRELID as c_int;
        let Some(row) = CacheRow::find(cache, index, Oid::INVALID) else {
            pgrx::error!("pgmi_output could not find the index with OID {}", index.to_u32())
        };
        // SAFETY: this cache holds rows of pg_index. `indkey` is stored plain, and has the key's columns first.
        unsafe {
            let form = row.form::<pg_sys::FormData_pg_index>();
            form.indkey.values.as_slice(form.indnkeyatts as usize).to_vec()
        }
    }
}

impl Drop for OpenRelation {
    fn drop(&mut self) {
        // SAFETY: this releases the one reference that `open` took.
        unsafe { pg_sys::RelationClose(self.0) }
    }
}

/// The cells of a list.
///
/// # Safety
/// `list` is null, or valid for `'a`.
pub unsafe fn list_cells<'a>(list: *const pg_sys::List) -> &'a [pg_sys::ListCell] {
    // SAFETY: a list that is not null has `length` cells.
    unsafe {
        list.as_ref()
            .map_or(&[], |list| std::slice::from_raw_parts(list.elements, list.length as usize))
    }
}

/// A partition's parent, its grandparent, and so on.
pub fn partition_ancestors(partition: Oid) -> Vec<Oid> {
    // SAFETY: this is the declaration in catalog/partition.h, which pgrx does not bind.
    unsafe extern "C-unwind" {
        fn get_partition_ancestors(partition: Oid) -> *mut pg_sys::List;
    }
    // SAFETY: the boundary catches the server's errors, and the result is a list of OIDs.
    unsafe {
        let list = pg_sys::ffi::pg_guard_ffi_boundary(|| get_partition_ancestors(partition));
        list_cells(list).iter().map(|cell| cell.oid_value).collect()
    }
}

pub fn schema_name(schema: Oid) -> Vec<u8> {
    // SAFETY: the result is null or a C string.
    unsafe { bytes_of(pg_sys::get_namespace_name(schema)) }.to_vec()
}

pub fn type_name(type_oid: Oid, modifier: i32) -> String {
    // SAFETY: the result is a C string.
    to_utf8(unsafe { bytes_of(pg_sys::format_type_with_typemod(type_oid, modifier)) })
}

pub fn name_bytes(name: &pg_sys::NameData) -> &[u8] {
    // SAFETY: a name always ends in a NUL.
    unsafe { bytes_of(name.data.as_ptr()) }
}

/// # Safety
/// `text` is null, or a C string that is valid for `'a`.
pub unsafe fn bytes_of<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: by the caller's promise.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

pub fn encoding_name() -> String {
    // SAFETY: the result is a static C string.
    String::from_utf8_lossy(unsafe { bytes_of(pg_sys::GetDatabaseEncodingName()) }).into_owned()
}

/// Whether `to_utf8` may have to convert.
pub fn converts_names() -> bool {
    // SAFETY: this reads a variable of the server.
    let encoding = unsafe { pg_sys::GetDatabaseEncoding() };
    encoding != pg_sys::pg_enc::PG_SQL_ASCII as c_int
        && encoding != pg_sys::pg_enc::PG_UTF8 as c_int
}

/// Converts a name from the database's encoding.
pub fn to_utf8(name: &[u8]) -> String {
    // SAFETY: the server reads `name.len()` bytes, and returns them or a new C string.
    let converted = unsafe {
        let (source, utf8) = (name.as_ptr().cast(), pg_sys::pg_enc::PG_UTF8 as c_int);
        if name.is_ascii() || !converts_names() {
            name
        } else {
            let converted = pg_sys::pg_server_to_any(source, name.len() as c_int, utf8);
            if converted.cast_const() == source { name } else { bytes_of(converted) }
        }
    };
    String::from_utf8_lossy(converted).into_owned()
}
