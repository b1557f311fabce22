//! What the target remembers, in its schema `pgmi`, and who may change it.

pub mod deferred;
mod heartbeat;
pub mod hold;
mod lease;
pub mod prepared;
pub mod schema;
mod subscription;
pub mod tables;

pub use heartbeat::Activity;
pub use lease::{Fence, Holder, Lease};
pub use subscription::{Advance, Subscription};
