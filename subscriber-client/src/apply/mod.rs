//! Applying the stream: which transaction goes when, and by which path.
//!
//! Committed transactions join a `commit_group`, whose changes the `batcher` writes with few
//! statements and no savepoints. If the target's rows are not as they expect, the group is written
//! again with a lookup first. If it still fails, its transactions are retried one at a time (`serial`),
//! which resolves what is left or names the row. A large transaction may be applied before its commit
//! arrives (`early_apply`). Changes to a table that is being copied go to the queue (`enqueue`), from
//! which they are applied later (`catch_up`). One that has DDL goes on its own (`ddl`).

mod batcher;
mod buffer;
mod catch_up;
mod commit_group;
mod control_requests;
mod ddl;
mod early_apply;
mod early_load;
mod enqueue;
mod mismatched;
mod old_rows;
mod pending;
mod plan;
mod planned_write;
mod position;
mod relation_map;
mod reload;
mod reports;
mod routing;
mod serial;
mod spool;
mod table_write;
mod transaction;
mod worker;

pub use catch_up::{CatchUp, NeedsText, queued_changes};
pub use ddl::{DdlSetup, DdlTables, Need};
pub use relation_map::{Captured, RelationMap};
pub use spool::SpoolDir;
pub use worker::{ApplyOutcome, ApplyWorker, DdlOutcome, End, Setup};
