//! Comparing tables on both servers at one consistent point, and repairing the rows that differ.
//!
//! `pause` stops apply at a snapshot of the source, which gives a `point`. `pair` has the SQL for one table.
//! `jobs` compares the `digest`s of many, and `narrow` finds the rows behind a difference, for `repair`.

mod digest;
mod jobs;
mod narrow;
mod pair;
mod pause;
mod point;
mod repair;

pub use jobs::{Depth, Finding, Plan, Step, Unequal, compare_all, how_unequal};
pub use narrow::{Counts, Kind, WrongRows};
pub use pair::ComparedPair;
pub use pause::Waiter;
pub use point::ConsistentPoint;
pub use repair::{Repair, repair};
