//! The source: what it publishes, its slot, and the stream that comes from it.

mod fingerprint;
mod identity;
mod listing;
mod receiver;
pub mod slot;
mod snapshot;
mod survey;
mod watcher;

pub use fingerprint::Fingerprint;
pub use identity::Identity;
pub use listing::{Listing, SourceTable};
pub use receiver::{Event, Receiver, StreamOptions};
pub use snapshot::Snapshot;
pub use survey::{Survey, mark};
pub use watcher::{Lookout, watch_source};

pub const PLUGIN: &str = "pgmi_output";
