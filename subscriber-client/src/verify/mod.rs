//! Comparing tables on both servers at one consistent point, and repairing the rows that differ.
//!
//! `pause` stops apply at a snapshot of the source, which gives a `point`. `pair` has the SQL for one table.
//! `jobs` compares the `digest`s of many, and `narrow` finds the rows behind a difference, for `repair`.
//!
//! While a new slot waits for a transaction, its snapshot must come after the present end of the WAL. So apply is let up
//! to there again and again. The session that asks for the pause has an `idle_session_timeout`, so the target ends the
//! pause of a process that was suspended.
//!
//! No result rests on the pause. A comparison reads the position in its own snapshot, and a repair reads it under the
//! table's lock.
//!
//! Differences are narrowed by ranges of the keys' hashes, and not of the keys. Two servers may sort keys differently,
//! and a table may have none. `suspects` makes the same comparison in the background, for tables that may have a gap.

mod digest;
mod jobs;
mod narrow;
mod pair;
mod pause;
mod point;
mod repair;
mod suspects;

pub use self::jobs::{
    ComparisonPlan, ComparisonStep, Depth, TableResult, Unequal, compare_all, how_unequal,
};
pub use self::narrow::{Counts, WrongKind, WrongRows};
pub use self::pair::ComparedPair;
pub use self::pause::Waiter;
pub use self::point::ConsistentPoint;
pub use self::repair::{Repair, is_repaired_in_parts, repair};
pub use self::suspects::{Effort, compare_in_background};
