//! Copying the source's schema, and explaining where the target's differs from it.
//!
//! `dump` runs pg_dump, and `archive` reads its entries. `steps` makes a script of each, and `plan` picks
//! those that the target lacks and gives each a stage. `copy` stores them in the target's state, from which
//! `execute` runs them. `trial` runs the same plan for `pgmi check`, and rolls it back.
//!
//! A script is removed from the state in the transaction that runs it, so none runs twice. The stages come in the order
//! of `Stage`: tables before their rows, indexes after them, and foreign keys once the stream has passed every snapshot.
//!
//! `facts` describes objects, and `compare` finds the differences between two schemas.
//! `server` does that for the roles and the settings of their servers.
//! `refusals` and `mismatch` say why a pair of tables cannot work.

mod archive;
mod catalog;
mod code;
mod column;
mod column_versions;
pub mod compare;
mod copy;
mod copy_target;
mod dump;
mod dump_proxy;
pub mod execute;
mod explain;
pub mod facts;
mod left_out;
pub mod locale;
pub mod materialized_views;
pub mod mismatch;
mod plan;
pub mod refusals;
pub mod renames;
pub mod sequences;
pub mod server;
pub mod statistics;
mod steps;
mod trial;

#[cfg(feature = "fuzzing")]
pub use self::archive::entries as archive_entries;
pub use self::copy::SchemaCopy;
pub use self::copy_target::{check_empty, find_mapping, mapping_for_copy};
pub use self::dump::find_pg_dump;
pub use self::explain::quote_statement;
pub use self::trial::try_plan;
