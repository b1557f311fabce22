//! Reading the source: its catalog, its slots, its stream and its rows.
//!
//! Two threads run beside apply. A `ChangeStream`'s thread receives frames and answers the walsender, so a blocked
//! target never costs the connection. The `PublicationMonitor`'s thread polls the catalog each second. It hashes the
//! tables' fingerprints in buckets, and reads only the buckets that have changed. That query locks no table.
//!
//! The stream acknowledges only what apply has made durable. A stream cannot change its options, so one that lacks an
//! option ends with `Event::NeedsOption`, and the next one starts from the target's position.
//!
//! Transactions are streamed before their commit, because one that spills from the reorder buffer to disk costs the
//! source far more for each row. The session has a `logical_decoding_work_mem` of at most 8 MB, which fills a batch and
//! lets the target start early.
//!
//! pgoutput's messages are turned into the plugin's frames here, so nothing after the stream knows the plugin. That plugin
//! does not say which subtransactions of a commit have survived, so `pg_xact_status` supplies the list.

mod change_stream;
mod ddl_counter;
mod description;
pub mod exclusions;
pub mod extension;
pub mod fence;
mod identity;
mod info;
pub mod leftovers;
mod object_names;
pub mod old_tables;
pub mod other_subscribers;
pub mod own_publication;
mod pacing;
mod partition_keys;
mod pgoutput;
pub mod pgoutput_limits;
mod publication_monitor;
mod publication_names;
mod published_tables;
mod publishing;
mod read_privilege;
mod replica_identity;
mod replication;
mod retention;
mod row_filter;
mod row_query;
pub mod slot;
pub mod slot_owner;
mod snapshot;
mod stream_request;
mod subscriptions;
mod walsender;

use pgmi_core::model::options::Plugin;

pub use self::change_stream::{ChangeStream, Event, Feed, Feedback, Outlet};
pub use self::ddl_counter::DdlCounter;
pub use self::description::SourceTable;
pub use self::identity::Identity;
pub use self::info::{SourceInfo, mark, mark_queries, marked, standby_refusal};
pub use self::object_names::object_name;
pub use self::pacing::has_backlog;
pub use self::partition_keys::keys_unique_per_partition;
pub use self::pgoutput::Route;
pub use self::publication_monitor::{CatalogSnapshot, PublicationMonitor, Unpublished};
pub use self::published_tables::{HASHES_ENUM, PublishedTables};
pub use self::publishing::Needs;
pub use self::read_privilege::grant_to_read;
pub use self::replication::ReplicationConnection;
pub use self::retention::SlotUse;
pub use self::row_filter::RowFilters;
pub use self::row_query::RowQuery;
pub use self::snapshot::{HeldSnapshot, Snapshot};
pub use self::stream_request::StreamRequest;
pub use self::subscriptions::subscriptions_writing_to;
pub use self::walsender::Walsender;

/// The name of pgmi's own plugin, and of its extension.
pub const PLUGIN: &str = Plugin::PgmiOutput.name();
