//! Bringing a table in step with its source: copying it beside the stream, and comparing it.
//!
//! `syncs` decides when each table gets an attempt, and starts a `group` for those that can share a
//! snapshot. The group measures them (`plan`), and begins or resumes each copy (`start`). Its `reader`s take
//! chunks from the `schedule` for its `loader`s. A table that has its rows goes on to `finish`.
//! One that has readers is copied `in_place` instead.

mod attempt;
mod chunk;
pub mod compare;
mod finish;
mod group;
mod in_place;
mod indexes;
mod job;
mod loader;
mod plan;
mod preconditions;
mod reader;
mod repair;
mod reporter;
mod reset;
mod resume;
mod row_source;
mod schedule;
mod start;
mod suspects;
mod syncs;

pub use attempt::{CaughtUp, SyncSetup};
pub use group::SourceView;
pub use preconditions::{check_empty, find_mapping, mapping_for_copy};
pub use reset::check_may_resync;
pub use suspects::{Compared, Comparison, Effort, compare_in_background};
pub use syncs::TableSyncs;
