//! Committing the stream's transactions on the target.
//!
//! The `Applier` is a pipeline. The `TransactionBuffer` sorts frames into transactions, and spools them. Committed ones
//! join a `CommitGroup`. Its `Executor` gathers their changes in a `WriteSet`, and writes that with few statements. The
//! `Position` then commits with the rows.
//!
//! A position is first received, then sent, then applied, then flushed, and only then acknowledged. The next group does not
//! wait for the answer to a COMMIT, so `SentGroups` keeps each until it has one. The applier returns to the coordinator
//! only when all are answered, so the tables never change in the middle of a commit.
//!
//! The fast path has no savepoints. A group assumes that the target's rows are as the source's were, and checks that by
//! row counts. If they are not, it is written again after a lookup, which settles conflicts and missing rows in sets. If
//! that fails too, each transaction is written alone by `serial`, which splits a failing batch until one row is left.
//!
//! A large transaction is applied before its commit arrives, by the threads of an `EarlyLoad`. It is also spooled. Its
//! blocks do not arrive in the order of their locks, and no deadlock detector sees a wait between two of the client's
//! connections. So any error, wait or rolled-back row ends the early load, and the transaction is applied at its commit.
//!
//! Under `--apply-jobs`, several `Jobs` share an early load or a whole group (`SharedChanges`), and commit in two phases.
//! If a shared group fails, one connection writes it again.
//!
//! Changes to a table that is being copied go to the queue (`enqueue`), and are applied from there later (`catch_up`).

mod applier;
mod batcher;
mod buffer;
mod catch_up;
mod commit_group;
mod control_requests;
mod descriptions;
mod early_apply;
mod early_load;
mod enqueue;
mod executor;
mod jobs;
mod mismatched;
mod old_rows;
mod planned_write;
mod position;
mod relation_map;
mod reload;
mod reports;

mod sent_groups;
mod serial;
mod shared_changes;
mod spool;
mod table_write;
mod transaction;

pub use self::applier::{Applier, ApplyOutcome, ApplySetup, Limits};
pub use self::catch_up::{CatchUp, PassOutcome, queued_changes};
pub use self::old_rows::DroppedConstraints;
pub use self::relation_map::{DdlLog, RelationMap, Unready};
pub use self::reports::Reports;
pub use self::serial::{SerialApply, failure_at};
pub use self::spool::SpoolDir;
pub use self::transaction::SourceTransaction;
