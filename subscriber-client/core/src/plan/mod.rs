//! Planning the writes for one table's changes. This does no I/O.
//!
//! The changes are played in their order on a model of the rows that they touch. Each row then gets
//! one write, for the difference between what the target has and what it must have. Deletes go first,
//! then updates, then inserts. That order can fail in one way only: an update takes a unique value
//! that another update has freed. Such a row is deleted and inserted instead. If it has values that the
//! changes do not carry, a new round of writes begins there.
//!
//! What the target has comes from a lookup, and then conflicts and missing rows are resolved here,
//! just as they would be one by one. Or it is assumed to be what the changes imply. Most of that is
//! proved by the writes' row counts and errors, and the plan lists the rest for the target to check.
//!
//! Where only the target can tell which rows collide, as with an exclusion constraint, the writes keep their order.
//!
//! Changes wait for their plan in a `WriteSet`. `Method` has what is tried when a write fails.

mod changes;
mod insert_method;
pub mod load_order;
mod method;
mod model;
mod pending;
pub mod prefetch_depth;
pub mod routing;
mod sent_rows;
#[cfg(test)]
mod tests;
mod write_set;

use self::changes::ValueId;
use crate::sql::RowVersionId;

pub use self::changes::{ChangeId, Changes, KeyId};
pub use self::insert_method::{InsertMethod, InsertRun};
pub use self::method::{Method, may_need_lookup};
pub use self::model::plan;
pub use self::sent_rows::{RowsToPrefetch, SentRows};
pub use self::write_set::{Lookup, TableChanges, WriteSet};

/// The target's rows, before any of the changes.
pub struct Found {
    /// Those that have each key.
    pub by_key: Vec<Vec<RowVersionId>>,
    /// The one that has each value.
    pub by_value: Vec<Vec<RowVersionId>>,
}

/// How a row of the target is known.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RowOrigin {
    Key(KeyId),
    /// No change names it, but it has this value.
    Holder(ValueId),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Update {
    /// The key that the row has on the target.
    pub key: KeyId,
    /// The change that has its last values.
    pub change: ChangeId,
    pub changes_key: bool,
}

/// Writes to different rows, to be made in the order of these fields.
#[derive(Debug, Default)]
pub struct Round {
    pub deletes: Vec<RowOrigin>,
    pub updates: Vec<Update>,
    pub inserts: Vec<ChangeId>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mismatch {
    Missing,
    /// The update's new row was inserted.
    MissingAndInserted,
    Skipped,
    Overwrote,
}

/// No row of the target may have this value, but for the one with `own_key`.
#[derive(Debug)]
pub struct FreeValue {
    pub value: ValueId,
    pub own_key: Option<KeyId>,
    /// If the updates are written in their order, the index itself refuses a write unless that holds.
    pub is_proved_in_order: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub rounds: Vec<Round>,
    pub findings: Vec<(ChangeId, Mismatch)>,
    /// Keys that came and went. No row of the target may have them.
    pub absent_keys: Vec<KeyId>,
    pub free_values: Vec<FreeValue>,
    /// Whether a plan without the lookup would have failed.
    pub needed_lookup: bool,
}

/// Why there is no plan.
#[derive(Debug, PartialEq)]
pub enum Unplanned {
    /// This change finds no row, and that may not be resolved.
    Missing(ChangeId),
    /// A change hits a conflict that may not be resolved.
    Conflict,
    /// Only the target can tell which row a change is meant for, or which is in its way.
    Ambiguous,
}

impl Plan {
    pub fn writes(&self) -> usize {
        self.rounds
            .iter()
            .map(|round| round.deletes.len() + round.updates.len() + round.inserts.len())
            .sum()
    }

    /// The only round, if its writes can stand in for the changes and be planned again with later ones.
    pub fn as_changes(&self, changes: &Changes) -> Option<&Round> {
        let ([round], []) = (self.rounds.as_slice(), self.findings.as_slice()) else { return None };
        // A whole row that one update finds could then be taken for the row that another one makes.
        let mut is_old = vec![false; changes.key_count()];
        round.updates.iter().for_each(|update| is_old[update.key] = true);
        let makes_old = |update: &Update| {
            update.changes_key && changes.list[update.change].new_key.is_some_and(|key| is_old[key])
        };
        (!round.updates.iter().any(makes_old)).then_some(round)
    }
}
