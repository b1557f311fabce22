//! Tells when something read from the catalogs is out of date.
//!
//! The server calls back at any time, even during our own lookups and after shutdown, so the
//! callbacks only stamp static counters.

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pgrx::pg_sys::{self, Datum, Oid, SysCacheIdentifier};

use crate::compat;

/// Relations share counters. A collision only costs a needless reload.
const RELATION_COUNTERS: usize = 4096;

static CLOCK: AtomicU64 = AtomicU64::new(0);
static ALL_CHANGED: AtomicU64 = AtomicU64::new(0);
static TYPES_CHANGED: AtomicU64 = AtomicU64::new(0);
static RELATION_CHANGED: [AtomicU64; RELATION_COUNTERS] =
    [const { AtomicU64::new(0) }; RELATION_COUNTERS];

fn relation_counter(relation: Oid) -> &'static AtomicU64 {
    &RELATION_CHANGED[relation.to_u32() as usize % RELATION_COUNTERS]
}

fn stamp(counter: &AtomicU64) {
    counter.store(CLOCK.fetch_add(1, Relaxed) + 1, Relaxed);
}

/// Callbacks cannot be removed and their slots are few, so each process registers them once.
pub fn register() {
    extern "C-unwind" fn relation_changed(_: Datum, relation: Oid) {
        stamp(if relation == Oid::INVALID { &ALL_CHANGED } else { relation_counter(relation) });
    }
    extern "C-unwind" fn catalog_changed(_: Datum, cache: c_int, _: u32) {
        let is_type = cache == SysCacheIdentifier::TYPEOID as c_int;
        stamp(if is_type { &TYPES_CHANGED } else { &ALL_CHANGED });
    }
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        let names =
            [SysCacheIdentifier::NAMESPACEOID as c_int, SysCacheIdentifier::TYPEOID as c_int];
        // SAFETY: the callbacks are static functions that neither fail nor call the server.
        unsafe {
            pg_sys::CacheRegisterRelcacheCallback(Some(relation_changed), Datum::from(0));
            for cache in compat::publication_caches().chain(names) {
                pg_sys::CacheRegisterSyscacheCallback(cache, Some(catalog_changed), Datum::from(0));
            }
        }
    });
}

/// What a cached fact was read from. Make it before reading.
pub struct Dependencies {
    read_at: u64,
    counters: Vec<&'static AtomicU64>,
}

impl Dependencies {
    pub fn new() -> Self {
        Self { read_at: CLOCK.load(Relaxed), counters: vec![&ALL_CHANGED] }
    }

    pub fn add_relation(&mut self, relation: Oid) {
        self.add(relation_counter(relation));
    }

    pub fn add_user_types(&mut self) {
        self.add(&TYPES_CHANGED);
    }

    fn add(&mut self, counter: &'static AtomicU64) {
        if !self.counters.iter().any(|known| std::ptr::eq(*known, counter)) {
            self.counters.push(counter);
        }
    }

    #[inline]
    pub fn are_current(&self) -> bool {
        self.counters.iter().all(|counter| counter.load(Relaxed) <= self.read_at)
    }
}
