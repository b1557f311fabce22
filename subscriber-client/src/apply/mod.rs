//! Applying the stream: which transaction goes when, and by which path.
//!
//! Committed transactions join a `commit_group`, whose changes the `batcher` writes with few
//! statements and no savepoints. If that fails, they are retried one at a time (`serial`), which
//! resolves conflicts or names the row. A large transaction may be applied before its commit arrives
//! (`early_apply`).

mod batcher;
mod buffer;
mod commit_group;
mod control_requests;
mod early_apply;
mod early_load;
mod old_rows;
mod plan;
mod position;
mod relation_map;
mod serial;
mod spool;
mod transaction;
mod worker;

pub use relation_map::RelationMap;
pub use spool::SpoolDir;
pub use worker::{ApplyOutcome, ApplyWorker, Setup};
