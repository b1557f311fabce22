//! The source: what it publishes, its slot, and the stream that comes from it.

mod fingerprint;
mod identity;
mod listing;
mod partition_keys;
mod receiver;
mod replication;
mod row_filter;
pub mod slot;
mod snapshot;
mod survey;
mod watcher;

pub use fingerprint::Fingerprint;
pub use identity::Identity;
pub use listing::{Listing, SourceTable};
pub use partition_keys::keys_unique_per_partition;
pub use receiver::{Event, Receiver, StreamOptions};
pub use replication::ReplicationConnection;
pub use row_filter::RowFilters;
pub use snapshot::Snapshot;
pub use survey::{Survey, mark};
pub use watcher::{Lookout, watch_source};

pub const PLUGIN: &str = "pgmi_output";
