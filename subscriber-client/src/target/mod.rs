//! Reading the target's catalog, and sending it statements. The stream, the queue, copies and repairs all end here.
//!
//! A `Catalog` caches the descriptions of tables. A `Writer` is one connection with its transaction and its settings.
//! It sends statements in a pipeline, each with the row count that it must have, so an error may come from an earlier
//! statement than the last. After any error, roll the writer back.
//!
//! Binary COPY checks no types. So the client compares the binary signatures of both sides' types, and checks them again
//! under the table's lock before each COPY.
//!
//! `code` decides which tables run an ordinary role's code, and `restricted_writes` writes those with only that role's
//! rights. `replacement` replaces a table's rows by writing only those that differ, and `emptying` alone empties a table.
//! `prefetch` reads the pages that the writers will need, when they wait for a slow disk.

mod catalog;
mod changed_keys;
pub mod code;
pub mod converted_values;
mod description;
mod dialect;
pub mod emptying;
mod feed;
pub mod inserts;
pub mod not_valid;
mod pipeline;
mod prefetch;
mod rebuildable_indexes;
pub mod replacement;
mod restricted_writes;
pub mod rows;
mod set_sender;
pub mod set_writer;
pub mod upsert;
mod writer;

pub use self::catalog::{
    Catalog, TABLES_PER_STATEMENT, count_rows, find_empty, read_names, read_old_rows_values,
};
pub use self::changed_keys::ChangedKeys;
pub use self::dialect::{begin_on_workers, is_shard_condition};
pub use self::pipeline::Expect;
pub use self::prefetch::Prefetcher;
pub use self::rebuildable_indexes::RebuildableIndex;
pub use self::writer::Writer;
