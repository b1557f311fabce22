//! Deciding each table's state.
//!
//! A record ties one source table, by its OID, to one target table, by its OID. So no rename moves a row to another table.
//!
//! ```text
//! published ---> New ---> Copying <---------------- Stale
//!     |                      |                        ^
//!     | --no-copy            | it has caught up       | pgmi resync, a certain gap,
//!     |                      v                        | or a comparison that differs
//!     |     +--------------------- Streaming ---------+-----+
//!     +---> |  InSync --a possible gap--> ToCompare         |
//!           |     ^                         |               |
//!           |     +--------- equal ---------+               |
//!           +-----------------------------------------------+
//! ```
//!
//! Only this folder can assign a state, and `TableRegistry` is its only door. A `TableEvent` gives a `Transition`.
//! The caller stores the transition's records, commits them, and then hands it back. From then on, everyone gets the
//! new `TableSet`, which cannot be changed.
//!
//! | To | By the event |
//! |---|---|
//! | `New` | `Listed`, for a table that is published for the first time |
//! | `Copying` | `CopiesBegin`, between two commits of the stream |
//! | `InSync` | `CopiesCaughtUp`, or `Compared` if the rows are equal |
//! | `ToCompare` | `Listed` or `Ddl`, after something that may have cost rows |
//! | `Stale` | `CopiesRequested`, `RowMissing`, `Compared`, or `Listed` after a certain gap |
//!
//! A gap is a time in which the stream may have omitted rows: while a table is unpublished, unlogged or detached, or
//! when ALTER TABLE computes values. A `Fingerprint` has facts that each of those changes, and that no later statement
//! can erase. `gaps` alone decides whether two fingerprints show a gap. `replacement` alone decides whether pgmi may
//! replace a table's rows.
//!
//! For example, VACUUM FULL gives a table a new filenode, just as a rewrite would. The next `Listed` makes the table
//! `ToCompare`, and its changes are still applied. If the comparison finds it equal, `Compared` makes it `InSync`
//! again. Otherwise it becomes `Stale`, and is copied in place.

mod comparison;
mod ddl_events;
mod event;
mod gaps;
mod notice;
mod published;
mod reconcile;
mod record;
mod registry;
mod replacement;
pub mod resume;
mod set;
mod stored;
mod targets;
#[cfg(test)]
mod tests;

pub use self::comparison::{Compared, Comparison};
pub use self::event::{CaughtUp, DdlEvent, TableEvent};
pub use self::gaps::may_hide_rows;
pub use self::notice::Notice;
pub use self::published::{Published, Rules};
pub use self::reconcile::Rename;
pub use self::record::{Contents, CopyMethod, TableRecord, TableState, TargetNames};
pub use self::registry::{TableRegistry, Transition};
pub use self::replacement::{Permission, Refusal, RowDifference, RowFacts, may_replace};
pub use self::set::TableSet;
pub use self::stored::StoredRecord;
