//! Running one database's subscription.
//!
//! A `Subscription` only retries. Every attempt starts from the target's state, so a first run, a restart and a recovery
//! are one path. An attempt has two halves:
//!
//! 1. `start` has the preflight judge both servers. It then makes the slot, stores the state and copies the schema.
//! 2. The `Coordinator` opens the stream, and takes turns with apply on one thread. In its turns it deals with the catalog,
//!    copies, comparisons, DDL and other commands. Those work on threads of their own, and it collects their results.
//!
//! An attempt ends at `--until`, at a cutover, with an error, or because the stream needs another option. Only the
//! `Carryover` outlasts it.
//!
//! `SchemaTracking` says when a reading of the source's catalog counts. Under `--ddl` that catalog is ahead of the stream.
//! The statements then keep the tables' records themselves, until the stream has reached the reading.
//!
//! `verify`, `resync` and `cutover` need replication to go on while they work. Each has a `SubscriptionHandle`, which waits
//! for the running client, or runs a `Subscription` of its own if there is none.

mod attempts;
mod carryover;
mod comparisons;
mod contents;
mod coordinator;
mod drift;
mod failures;
mod handle;
mod late_publications;
mod new_tables;
mod refreshes;
pub mod resync;
mod schema_copy;
pub mod schema_differences;
mod schema_freeze;
mod setup;
mod slot_choice;
mod start;
mod stream;
mod table_checks;
mod table_names;
mod tracking;
mod unexpected_differences;
mod upkeep;
pub mod verdict;
mod verification;

pub use self::attempts::Subscription;
pub use self::contents::{Contents, TableContents};
pub use self::handle::SubscriptionHandle;
pub use self::new_tables::{publish, publish_new_tables, split_by_presence, tables_to_publish};
pub use self::setup::Role;
pub use self::table_names::find_table;
pub use self::unexpected_differences::of_database;
pub use self::verification::VerifyRequest;
