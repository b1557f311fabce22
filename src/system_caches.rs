//! Keeps today's catalog out of decoding, and the catalog of the past out of the SQL that follows.
//!
//! A backend has one relation cache and one set of catalog caches for both. An entry from the wrong
//! time describes a row with another table's shape, which yields garbage or crashes the server. The
//! SQL functions reset the caches before and after they decode. A walsender does neither, and no
//! reset removes the entry of a table that is open, or that the calling transaction has rewritten.

use std::ffi::c_int;

use pgrx::pg_sys::{self, FormData_pg_attribute as Attribute, Oid, SysCacheIdentifier};
use pgrx::{PgSqlErrorCode, ereport};

use crate::catalog::{CacheRow, OpenRelation, name_bytes};
use crate::options::printable;

/// Lives as long as a decoding session.
pub struct SystemCaches {
    is_historic: bool,
    /// Tables that the calling transaction may have rewritten or truncated.
    locked_tables: Vec<Oid>,
}

impl SystemCaches {
    /// Call it when the session starts, while today's catalog is visible.
    pub fn new() -> Self {
        Self { is_historic: false, locked_tables: exclusively_locked_tables() }
    }

    /// Call it under the historic snapshot, before the server opens a changed table.
    #[inline]
    pub fn enter_history(&mut self) {
        if !self.is_historic {
            self.reset_to_history();
        }
    }

    #[cold]
    fn reset_to_history(&mut self) {
        self.is_historic = true;
        // SAFETY: the server itself may reset its caches at any catalog lookup. It rebuilds the
        // entries of open tables at once, which is why this waits for the historic snapshot.
        unsafe { pg_sys::InvalidateSystemCaches() };
        self.locked_tables.iter().copied().for_each(refuse_if_columns_differ);
    }
}

impl Drop for SystemCaches {
    fn drop(&mut self) {
        // SAFETY: outside a transaction, the reset only discards entries and reads no catalog.
        // Inside one, the caller is a SQL function, which resets the caches itself.
        unsafe {
            if self.is_historic && !pg_sys::IsTransactionOrTransactionBlock() {
                pg_sys::InvalidateSystemCaches();
            }
        }
    }
}

fn exclusively_locked_tables() -> Vec<Oid> {
    const ACCESS_EXCLUSIVE: c_int = 1 << pg_sys::AccessExclusiveLock;
    // SAFETY: the lock table is copied into an array of `nelements` entries.
    unsafe {
        if pg_sys::GetTopTransactionIdIfAny() == pg_sys::InvalidTransactionId {
            return Vec::new();
        }
        let locks = &*pg_sys::GetLockStatusData();
        let is_ours = |lock: &&pg_sys::LockInstanceData| {
            lock.pid == pg_sys::MyProcPid
                && lock.holdMask & ACCESS_EXCLUSIVE != 0
                && u32::from(lock.locktag.locktag_type) == pg_sys::LockTagType::LOCKTAG_RELATION
        };
        (std::slice::from_raw_parts(locks.locks, locks.nelements as usize).iter().filter(is_ours))
            .map(|lock| Oid::from(lock.locktag.locktag_field2))
            .collect()
    }
}

/// The server keeps the entry of a table that got new storage in this transaction, so the only safe
/// course is not to decode with it.
fn refuse_if_columns_differ(table: Oid) {
    let Some(row) = CacheRow::find(SysCacheIdentifier::RELOID as c_int, table, Oid::INVALID) else {
        return;
    };
    // SAFETY: this cache holds rows of pg_class.
    let class = unsafe { row.form::<pg_sys::FormData_pg_class>() };
    if class.relkind as u8 != pg_sys::RELKIND_RELATION
        || class.relpersistence as u8 != pg_sys::RELPERSISTENCE_PERMANENT
    {
        return;
    }
    let cached = OpenRelation::try_open(table).map(|relation| relation.attributes());
    let is_historic = |cached: Vec<Attribute>| {
        cached.len() == class.relnatts as usize && cached.iter().all(matches_catalog)
    };
    if !cached.is_some_and(is_historic) {
        ereport!(
            ERROR,
            PgSqlErrorCode::ERRCODE_ACTIVE_SQL_TRANSACTION,
            format!(
                "pgmi_output cannot decode in a transaction that has rewritten or truncated table \
                 \"{}\", whose columns were different in the WAL; end the transaction first",
                printable(name_bytes(&class.relname))
            )
        );
    }
}

fn matches_catalog(cached: &Attribute) -> bool {
    let cache = SysCacheIdentifier::ATTNUM as c_int;
    CacheRow::find(cache, cached.attrelid, Oid::from(cached.attnum as u32)).is_some_and(|row| {
        // SAFETY: this cache holds rows of pg_attribute.
        let stored = unsafe { row.form::<Attribute>() };
        (stored.atttypid, stored.atthasmissing) == (cached.atttypid, cached.atthasmissing)
            && name_bytes(&stored.attname) == name_bytes(&cached.attname)
    })
}
