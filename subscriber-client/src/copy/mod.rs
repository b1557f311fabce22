//! Copying tables beside the stream.
//!
//! A table goes through these steps:
//!
//! 1. Between two commits, the coordinator marks it as copying. From then on its changes commit to the queue.
//! 2. `syncs` gives it an `Attempt`, in a `group` of tables that share a snapshot. That comes from a new slot, since only
//!    such a snapshot has a known position in the stream. Commits before that position are passed over for the table.
//! 3. The group measures it (`plan`), and begins or resumes its copy (`start`).
//! 4. The group's `reader` threads take chunks from the `schedule`, and its `loader` threads write them. Each chunk commits
//!    with a note of its blocks. A table that has readers is copied `in_place` instead, in one transaction.
//! 5. The thread of `finish` builds its indexes, and applies its queue until little is left.
//! 6. Between two commits, the coordinator applies the rest, and the table streams.
//!
//! The table then has the fingerprint of its snapshot, so a gap during its copy is found like any other. These threads
//! outlast a reconnect of the stream. Once an attempt has its outcome, no thread touches the table for it.
//!
//! A copy resumes by blocks and keys (`repair`). A row that no change has touched keeps its block, so only the keys in the
//! queue have to be fetched again. Applying the queue instead would not do, because an update does not carry the TOASTed
//! values of a row that it moves into a copied block.

mod attempt;
mod chunk;
mod finish;
mod group;
mod in_place;
mod indexes;
mod job;
mod loader;
mod plan;
mod reader;
mod repair;
mod reporter;
mod reset;
mod row_source;
mod schedule;
mod start;
mod syncs;

pub use self::attempt::SyncSetup;
pub use self::group::{SourceView, default_jobs};
pub use self::plan::{Measured, TablePlan};
pub use self::reset::check_may_resync;
pub use self::syncs::TableSyncs;
