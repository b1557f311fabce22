//! All that differs between PostgreSQL 14 and 18.

use std::ffi::{c_int, c_void};

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use crate::catalog::CacheRow;

#[cfg(not(feature = "pg14"))]
const SCHEMA_PUBLICATIONS: Option<c_int> =
    Some(SysCacheIdentifier::PUBLICATIONNAMESPACEMAP as c_int);
#[cfg(feature = "pg14")]
const SCHEMA_PUBLICATIONS: Option<c_int> = None;

/// The attribute numbers of `prqual` and `prattrs` in `pg_publication_rel`.
pub const FILTER_AND_COLUMN_LIST: Option<(i16, i16)> =
    if cfg!(feature = "pg14") { None } else { Some((4, 5)) };

/// The catalog caches whose changes can alter what a publication sends.
pub fn publication_caches() -> impl Iterator<Item = c_int> {
    [SysCacheIdentifier::PUBLICATIONOID, SysCacheIdentifier::PUBLICATIONRELMAP]
        .into_iter()
        .map(|cache| cache as c_int)
        .chain(SCHEMA_PUBLICATIONS)
}

pub fn publishes_schema(publication: Oid, schema: Oid) -> bool {
    SCHEMA_PUBLICATIONS.is_some_and(|cache| CacheRow::find(cache, schema, publication).is_some())
}

#[cfg(feature = "pg18")]
pub fn publishes_stored_generated(publication: &pg_sys::Publication) -> bool {
    publication.pubgencols_type == pg_sys::PublishGencolsType::PUBLISH_GENCOLS_STORED
}

#[cfg(not(feature = "pg18"))]
pub fn publishes_stored_generated(_: &pg_sys::Publication) -> bool {
    false
}

/// # Safety
/// `expression` is a row filter of the open `relation`.
#[cfg(feature = "pg18")]
pub unsafe fn expand_virtual_columns(
    expression: *mut pg_sys::Node,
    relation: pg_sys::Relation,
) -> *mut pg_sys::Node {
    // SAFETY: by the caller's promise; a filter refers to its table as range table entry 1.
    unsafe { pg_sys::expand_generated_columns_in_expr(expression, relation, 1) }
}

/// # Safety
/// As on 18, which is the first version to have virtual columns.
#[cfg(not(feature = "pg18"))]
pub unsafe fn expand_virtual_columns(
    expression: *mut pg_sys::Node,
    _: pg_sys::Relation,
) -> *mut pg_sys::Node {
    expression
}

/// The old and the new tuple, each null if the change has none.
///
/// # Safety
/// `change` is an insert, an update or a delete.
pub unsafe fn change_tuples(change: &pg_sys::ReorderBufferChange) -> [pg_sys::HeapTuple; 2] {
    // SAFETY: those actions use the union's `tp` member.
    let tuples = unsafe { [change.data.tp.oldtuple, change.data.tp.newtuple] };
    #[cfg(any(feature = "pg14", feature = "pg15", feature = "pg16"))]
    // SAFETY: a buffer that is not null lives as long as its change.
    let tuples = tuples.map(|buffer| unsafe {
        buffer.as_mut().map_or(std::ptr::null_mut(), |buffer| &raw mut buffer.tuple)
    });
    tuples
}

#[cfg(feature = "pg14")]
pub fn commit_time(transaction: &pg_sys::ReorderBufferTXN) -> i64 {
    transaction.commit_time
}

#[cfg(not(feature = "pg14"))]
pub fn commit_time(transaction: &pg_sys::ReorderBufferTXN) -> i64 {
    // SAFETY: every member of the union is a timestamp.
    unsafe { transaction.xact_time.commit_time }
}

/// # Safety
/// `context` is in a callback that may write.
pub unsafe fn update_progress(context: *mut pg_sys::LogicalDecodingContext, _skipped: bool) {
    #[cfg(feature = "pg14")]
    // SAFETY: by the caller's promise.
    unsafe {
        pg_sys::OutputPluginUpdateProgress(context);
    }
    #[cfg(not(feature = "pg14"))]
    // SAFETY: by the caller's promise.
    unsafe {
        pg_sys::OutputPluginUpdateProgress(context, _skipped);
    }
}

/// # Safety
/// `descriptor` is valid for `'a`.
pub unsafe fn attributes<'a>(descriptor: pg_sys::TupleDesc) -> &'a [pg_sys::FormData_pg_attribute] {
    // SAFETY: a descriptor ends in `natts` attributes; on 18, as many compact ones come first.
    unsafe {
        let count = (*descriptor).natts as usize;
        #[cfg(feature = "pg18")]
        let first = (*descriptor).compact_attrs.as_ptr().add(count).cast();
        #[cfg(not(feature = "pg18"))]
        let first = (*descriptor).attrs.as_ptr();
        std::slice::from_raw_parts(first, count)
    }
}

/// The function that decodes one resource manager's WAL records.
pub type RecordDecoder =
    Option<unsafe extern "C-unwind" fn(*mut pg_sys::LogicalDecodingContext, *mut c_void)>;

/// Returns the decoder that a built-in resource manager had.
#[cfg(not(feature = "pg14"))]
pub fn replace_decoder(kind: pg_sys::RmgrIds::Type, decoder: RecordDecoder) -> RecordDecoder {
    // SAFETY: the table is this process's own, and has an entry for each built-in kind. The two
    // function types differ only in what a pointer points to.
    unsafe {
        let entry = (&raw mut pg_sys::RmgrTable).cast::<pg_sys::RmgrData>().add(kind as usize);
        (&raw mut (*entry).rm_decode).cast::<RecordDecoder>().replace(decoder)
    }
}

/// 14 has no table of decoders, so nothing is replaced.
#[cfg(feature = "pg14")]
pub fn replace_decoder(_: pg_sys::RmgrIds::Type, _: RecordDecoder) -> RecordDecoder {
    None
}

/// How far WAL can be decoded without waiting. A standby can decode from 16 on.
pub fn wal_end() -> pg_sys::XLogRecPtr {
    // SAFETY: these only read shared memory, and take null for a timeline that is not wanted.
    unsafe {
        #[cfg(feature = "pg14")]
        return pg_sys::GetFlushRecPtr();
        #[cfg(not(feature = "pg14"))]
        if pg_sys::RecoveryInProgress() {
            pg_sys::GetXLogReplayRecPtr(std::ptr::null_mut())
        } else {
            pg_sys::GetFlushRecPtr(std::ptr::null_mut())
        }
    }
}
