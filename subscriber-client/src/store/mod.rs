//! All SQL on the target's schema `pgmi`, and the locks that say who may change it.

pub mod access;
pub mod cutover;
pub mod deferred;
mod heartbeat;
mod locks;
pub mod notes;
pub mod pause;
pub mod prepared;
pub mod queue;
pub mod row_counts;
pub mod schema;
mod subscription;
mod subscription_lock;
pub mod table_sync;
pub mod tables;
mod target_session;

pub use heartbeat::Activity;
pub use subscription::{Advance, FollowedSource, Origin, Subscription};
pub use subscription_lock::{Holder, SubscriptionLock};
pub use target_session::TargetSession;
