//! The source: what it publishes, its slot, and the stream that comes from it.

pub mod capture;
mod change_stream;
mod description;
pub mod fence;
mod identity;
mod info;
pub mod leftovers;
pub mod other_subscribers;
mod pacing;
mod partition_keys;
mod pgoutput;
pub mod pgoutput_limits;
mod publication_monitor;
mod published_tables;
pub mod publishing;
mod replication;
mod row_filter;
mod row_query;
pub mod slot;
pub mod slot_owner;
mod snapshot;
mod stream_request;
mod walsender;
pub mod way_back;

pub use change_stream::{ChangeStream, Event, Feed, Feedback, Outlet};
pub use description::{ColumnFacts, SourceTable};
pub use identity::Identity;
pub use info::{SourceInfo, mark, mark_queries, marked, standby_refusal};
pub use pacing::has_backlog;
pub use partition_keys::keys_unique_per_partition;
pub use pgoutput::Route;
pub use publication_monitor::{Listing, PublicationMonitor, Unpublished};
pub use published_tables::{HASHES_ENUM, PublishedTables};
pub use replication::ReplicationConnection;
pub use row_filter::RowFilters;
pub use row_query::RowQuery;
pub use snapshot::{HeldSnapshot, Snapshot};
pub use stream_request::StreamRequest;
pub use walsender::Walsender;

/// The name of pgmi's own plugin, and of its extension.
pub const PLUGIN: &str = crate::model::options::Plugin::PgmiOutput.name();
