//! The source: what it publishes, its slot, and the stream that comes from it.

mod identity;
mod listing;
mod receiver;
pub mod slot;
mod watcher;

pub use identity::Identity;
pub use listing::{Fingerprint, Listing, SourceTable};
pub use receiver::{Event, Receiver, StreamOptions};
pub use watcher::{Lookout, watch_source};
