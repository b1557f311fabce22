//! Where the writers leave the rows that they have sent, and the jobs of `prefetch` take them.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use pgmi_core::plan::{RowsToPrefetch, SentRows};
use pgmi_core::sql::{Access, RelationMapping};
use pgmi_wire::{Cell, Rows};

use crate::pg::{TICK, lock};

/// The feeds of all writers. Clones share them.
#[derive(Clone, Default)]
pub struct Feeds(Arc<(Mutex<AllSent>, Condvar)>);

#[derive(Default)]
struct AllSent {
    /// By the process id of the writer's backend.
    writers: BTreeMap<i32, OfWriter>,
    /// The writers take turns.
    last_served: i32,
    idle_jobs: usize,
}

struct OfWriter {
    rows: SentRows,
    /// Since when it has had rows that the target has not written.
    busy_since: Option<Instant>,
}

/// One writer's end. Dropping it takes its rows away.
pub struct Feed {
    feeds: Feeds,
    pid: i32,
    /// The statements of any other mapping are not prefetched for.
    mapping: Option<Arc<RelationMapping>>,
    has_rows: bool,
}

impl Feeds {
    pub fn open(&self, pid: i32, max_bytes: usize) -> Feed {
        lock(&self.0.0)
            .writers
            .insert(pid, OfWriter { rows: SentRows::new(max_bytes), busy_since: None });
        Feed { feeds: self.clone(), pid, mapping: None, has_rows: false }
    }

    /// The writers that have been busy for this long, each with its `SentRows::copy_number`.
    pub fn busy_writers(&self, at_least: Duration) -> Vec<(i32, u64)> {
        let all = lock(&self.0.0);
        let busy = all
            .writers
            .iter()
            .filter(|(_, own)| own.busy_since.is_some_and(|since| since.elapsed() >= at_least));
        busy.map(|(&pid, own)| (pid, own.rows.copy_number())).collect()
    }

    pub fn set_copy_progress(&self, (pid, copy_number): (i32, u64), rows: Option<u64>) {
        self.change(pid, |own| own.rows.set_copy_progress(copy_number, rows));
    }

    /// Waits a moment for rows. If few wait, it leaves some to the other idle jobs.
    pub fn take(&self, most: usize) -> Option<RowsToPrefetch> {
        let (all, has_rows) = &*self.0;
        let mut all = lock(all);
        all.take(most)
            .or_else(|| {
                all.idle_jobs += 1;
                let (mut all, _) =
                    has_rows.wait_timeout(all, TICK).unwrap_or_else(PoisonError::into_inner);
                all.idle_jobs -= 1;
                all.take(most)
            })
            .inspect(|_| has_rows.notify_one())
    }

    /// Has the idle jobs look at their interrupts.
    pub fn wake_jobs(&self) {
        self.0.1.notify_all();
    }

    fn change(&self, pid: i32, change: impl FnOnce(&mut OfWriter)) {
        let (all, has_rows) = &*self.0;
        let mut all = lock(all);
        all.writers.get_mut(&pid).map(change);
        if all.idle_jobs > 0 {
            has_rows.notify_one();
        }
    }
}

impl AllSent {
    fn take(&mut self, most: usize) -> Option<RowsToPrefetch> {
        let mut pids: Vec<i32> = self.writers.keys().copied().collect();
        pids.sort_by_key(|&pid| pid <= self.last_served);
        pids.into_iter().find_map(|pid| {
            let rows = &mut self.writers.get_mut(&pid)?.rows;
            let taken = rows.take(most.min(rows.waiting().div_ceil(self.idle_jobs + 1)))?;
            self.last_served = pid;
            Some(taken)
        })
    }
}

impl Feed {
    /// Comes before the statements with this mapping.
    pub fn expect(&mut self, mapping: &Arc<RelationMapping>) {
        let has_pages = mapping.table.dialect.stores_rows_in_relation()
            && !mapping.indexed_cells.is_empty()
            && !mapping.table.exceeds_lock_table();
        self.mapping = has_pages.then(|| mapping.clone());
    }

    /// Call it once their statement has been sent.
    pub fn push<'a>(
        &mut self,
        mapping: &RelationMapping,
        access: Access,
        rows: impl Iterator<Item = &'a [Cell<'a>]>,
    ) {
        self.add(mapping, |sent, mapping| sent.push(mapping, access, rows));
    }

    /// Call it before they are sent, which waits for the target to read them.
    pub fn push_copied(&mut self, mapping: &RelationMapping, rows: &Rows) {
        self.add(mapping, |sent, mapping| sent.push_copied(mapping, rows, Instant::now()));
    }

    /// Call it once the target has answered all that it was sent.
    pub fn clear(&mut self) {
        if std::mem::take(&mut self.has_rows) {
            self.feeds.change(self.pid, |own| {
                own.rows.clear();
                own.busy_since = None;
            });
        }
    }

    fn add(
        &mut self,
        mapping: &RelationMapping,
        add: impl FnOnce(&mut SentRows, &Arc<RelationMapping>),
    ) {
        let Some(mapping) = self.mapping.as_ref().filter(|own| own.id == mapping.id) else {
            return;
        };
        self.has_rows = true;
        self.feeds.change(self.pid, |own| {
            own.busy_since.get_or_insert_with(Instant::now);
            add(&mut own.rows, mapping);
        });
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        lock(&self.feeds.0.0).writers.remove(&self.pid);
    }
}
