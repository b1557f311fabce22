//! The target's schema `pgmi`, its migrations, and the locks that say who may change it.
//!
//! The position is a row, and commits with the data that it stands for. A replication origin would not do: from 16 on,
//! a session that aborts after `pg_replication_origin_xact_setup` leaves the origin advanced and the rows gone. An idle
//! position is stored before it is acknowledged too, so a slot that is ahead of the target always means a gap.
//!
//! One process holds a subscription's `SubscriptionLock`. Each of its connections that writes belongs to a
//! `TargetSession`, and holds a shared lock. The next attempt ends the holders of that lock before it reads the state,
//! because the COMMIT of a lost connection may still be on its way.
//!
//! Other commands talk to a running client through rows: a table that is stale, a pause, a transaction to skip, or the
//! phase of a cutover.
//!
//! The rest of the client sees only the newest version of the state. `schema::read` gives that to a command that must
//! change nothing, and `migration` alone knows the earlier ones.

pub mod access;
pub mod activity;
pub mod cutover;
pub mod deferred;
pub mod drift;
mod durable;
mod heartbeat;
pub mod large_objects;
mod locks;
pub mod migration;
pub mod moves;
pub mod notes;
pub mod pause;
pub mod prefetch_jobs;
pub mod prepared;
pub mod queue;
pub mod refreshes;
pub mod reverse;
pub mod row_counts;
pub mod schema;
mod subscription;
mod subscription_lock;
pub mod table_sync;
pub mod tables;
mod target_session;

pub use self::heartbeat::BulkWrites;
pub use self::subscription::{Advance, FollowedSource, Origin, SubscriptionRow};
pub use self::subscription_lock::{Holder, SubscriptionLock, check_is_primary};
pub use self::target_session::TargetSession;
