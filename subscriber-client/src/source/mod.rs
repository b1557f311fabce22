//! The source: what it publishes, its slot, and the stream that comes from it.

pub mod capture;
mod change_stream;
mod description;
mod identity;
mod info;
mod partition_keys;
mod plugin_stream;
mod publication_monitor;
mod published_tables;
mod replication;
mod row_filter;
pub mod slot;
mod snapshot;

pub use change_stream::{ChangeStream, Event};
pub use description::SourceTable;
pub use identity::Identity;
pub use info::{SourceInfo, mark, mark_queries, marked};
pub use partition_keys::keys_unique_per_partition;
pub use plugin_stream::{PluginStream, StreamRequest};
pub use publication_monitor::{Listing, PublicationMonitor};
pub use published_tables::{HASHES_ENUM, PublishedTables};
pub use replication::ReplicationConnection;
pub use row_filter::RowFilters;
pub use snapshot::{HeldSnapshot, Snapshot};

pub const PLUGIN: &str = "pgmi_output";
