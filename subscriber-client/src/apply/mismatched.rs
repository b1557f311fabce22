//! The tables whose rows were lately not as their changes expected. Their rows are looked up before
//! they are written, which costs less than a failed commit group.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::model::error::{Error, SqlState};
use crate::model::interrupt::lock;
use crate::model::oid::TargetOid;
use crate::target::UnexpectedRows;

const REMEMBERED_FOR: Duration = Duration::from_secs(10);

/// Clones share one set.
#[derive(Clone, Default)]
pub struct MismatchedTables(Arc<Mutex<FxHashMap<TargetOid, Instant>>>);

impl MismatchedTables {
    /// Whether looking rows up first may avoid the error. Citus reports any error of a COPY as an internal one.
    /// An update by ON CONFLICT fails a check if the row is missing together with its partition.
    pub fn may_explain(error: &Error) -> bool {
        error.is_caused_by::<UnexpectedRows>()
            || error.is_any_of(&[
                SqlState::UNIQUE_VIOLATION,
                SqlState::CHECK_VIOLATION,
                SqlState::INTERNAL_ERROR,
            ])
    }

    pub fn add(&self, table: TargetOid) {
        lock(&self.0).insert(table, Instant::now());
    }

    pub fn contains(&self, table: TargetOid) -> bool {
        let tables = lock(&self.0);
        tables.get(&table).is_some_and(|added| added.elapsed() < REMEMBERED_FOR)
    }
}
