//! Applying the stream: which transaction goes when, and by which path.
//!
//! Committed transactions join a `group`, and are applied optimistically (`merge`). On any failure
//! they are replayed one at a time (`serial`), which resolves conflicts or names the row. A large
//! transaction may be loaded before its commit (`load`, chosen and settled by `early_apply`).

mod batcher;
mod buffer;
mod commit_group;
mod control_requests;
mod early_apply;
mod early_load;
mod old_rows;
mod position;
mod relation_map;
mod serial;
mod spool;
mod transaction;
mod worker;

pub use relation_map::{RelationMap, StreamOptions};
pub use spool::SpoolDir;
pub use worker::{ApplyWorker, Setup};
