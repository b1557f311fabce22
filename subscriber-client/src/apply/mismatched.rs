//! The tables whose rows were lately not as their changes expected. Their rows are looked up before
//! they are written, which costs less than a failed commit group.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pgmi_core::model::oid::TargetOid;
use rustc_hash::FxHashMap;

use crate::pg::lock;

const REMEMBERED_FOR: Duration = Duration::from_secs(10);

/// Clones share one set.
#[derive(Clone, Default)]
pub struct MismatchedTables(Arc<Mutex<FxHashMap<TargetOid, Instant>>>);

impl MismatchedTables {
    pub fn add(&self, table: TargetOid) {
        lock(&self.0).insert(table, Instant::now());
    }

    pub fn contains(&self, table: TargetOid) -> bool {
        let tables = lock(&self.0);
        tables.get(&table).is_some_and(|added| added.elapsed() < REMEMBERED_FOR)
    }
}
