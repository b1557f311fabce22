//! The tables that a session has seen, loaded again when the catalogs change.

use pgmi_wire::internal::{Buffers, Destination};
use pgrx::pg_sys::{self, Oid};
use rustc_hash::FxHashMap;

use crate::catalog;
use crate::invalidation::Dependencies;
use crate::memory::Context;
use crate::options::Options;
use crate::publication::Publications;
use crate::table::Table;

/// Dropped tables are swept out when the cache reaches this size, or twice its last one.
const FIRST_SWEEP: usize = 1024;

struct Entry {
    /// `None` until a load completes. A concurrent abort can end one halfway.
    dependencies: Option<Dependencies>,
    published: Option<(Table, Destination)>,
    memory: Context,
}

impl Entry {
    #[inline]
    fn is_current(&self) -> bool {
        self.dependencies.as_ref().is_some_and(Dependencies::are_current)
    }
}

pub struct TableCache {
    options: Options,
    publications: Publications,
    entries: FxHashMap<Oid, Entry>,
    next_sweep: usize,
    parent_memory: pg_sys::MemoryContext,
}

impl TableCache {
    /// # Safety
    /// `parent_memory` outlives every use of the cache.
    pub unsafe fn new(options: Options, parent_memory: pg_sys::MemoryContext) -> Self {
        let publications =
            Publications::new(options.publications.clone(), options.enum_hash_via_root);
        let entries = FxHashMap::default();
        Self { options, publications, entries, next_sweep: FIRST_SWEEP, parent_memory }
    }

    /// `None` if the table is not published. It calls `before_risk` ahead of all that can fail on what
    /// the user has defined, which includes the use of the table's filter.
    #[inline]
    pub fn get(
        &mut self,
        oid: Oid,
        buffers: &mut Buffers,
        mut before_risk: impl FnMut(&mut Buffers),
    ) -> Option<&(Table, Destination)> {
        if !self.entries.get(&oid).is_some_and(Entry::is_current) {
            self.load(oid, buffers, &mut before_risk);
        }
        let published = self.entries.get(&oid)?.published.as_ref()?;
        if published.0.filter.is_some() {
            before_risk(buffers);
        }
        Some(published)
    }

    #[cold]
    fn load(&mut self, oid: Oid, buffers: &mut Buffers, before_risk: &mut dyn FnMut(&mut Buffers)) {
        if self.entries.len() >= self.next_sweep {
            for (_, entry) in self.entries.extract_if(|_, entry| !entry.is_current()) {
                // SAFETY: the entry, which alone points into this context, goes with it.
                unsafe { entry.memory.delete() };
            }
            self.next_sweep = FIRST_SWEEP.max(2 * self.entries.len());
        }
        let entry = self.entries.entry(oid).or_insert_with(|| Entry {
            dependencies: None,
            published: None,
            // SAFETY: the parent outlives the cache.
            memory: unsafe { Context::new(self.parent_memory, c"pgmi table") },
        });
        (entry.dependencies, entry.published) = (None, None);
        // SAFETY: the table that pointed into this context was just dropped.
        unsafe { entry.memory.reset() };
        let mut dependencies = Dependencies::new();
        let published = self.publications.of_table(oid, &mut dependencies);
        let table = published.and_then(|published| {
            if published.may_fail() || catalog::converts_names() {
                before_risk(buffers);
            }
            Table::load(oid, &published, &self.options, &mut dependencies, &entry.memory)
        });
        entry.published = table.map(|table| {
            let destination = buffers.destination(&table.relation, table.keeps_order);
            (table, destination)
        });
        entry.dependencies = Some(dependencies);
    }
}
