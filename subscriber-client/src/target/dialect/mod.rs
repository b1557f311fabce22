//! What a writer does differently on a coordinator of Citus.
//!
//! Every transaction begins with an empty COPY. Citus commits a write to a single shard in one phase, before the
//! coordinator's own commit with the position, but after a COPY it uses two phases. A session's settings do not reach
//! the workers, so each transaction sends them as SET LOCAL.
//!
//! A warning at COMMIT is the only sign that a worker has missed it. After one, and at each start, pgmi waits until the
//! workers have no prepared transaction left, since a change would miss those rows.
//!
//! A `ctid` is never used across shards or copies. A row's version id includes the hash of its distribution column, and
//! the rows of a reference table are found by the statement that writes them. A large set is a MERGE, which Citus splits
//! by shard. An UPDATE ... FROM would send the whole set to every shard.

pub mod sets;
mod tables;
mod workers;

pub use self::tables::{begin_on_workers, is_shard_condition, read_dialects};
pub use self::workers::{Workers, set_for};
