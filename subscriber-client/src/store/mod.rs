//! What the target remembers, in its schema `pgmi`, and who may change it.

pub mod deferred;
mod heartbeat;
pub mod pause;
pub mod prepared;
pub mod schema;
mod subscription;
mod subscription_lock;
pub mod tables;

pub use heartbeat::Activity;
pub use subscription::{Advance, Subscription};
pub use subscription_lock::{Holder, SubscriptionLock, TargetSession};
