//! Copying the source's schema, and explaining where the target's differs from it.
//!
//! `dump` runs pg_dump, and `archive` reads its entries. `steps` makes a script of each, and `plan` picks
//! those that the target lacks and gives each a stage. `copy` stores them in the target's state, from which
//! `execute` runs them. `trial` runs the same plan for `pgmi check`, and rolls it back.

mod archive;
mod catalog;
mod code;
mod column;
mod column_versions;
pub mod compare;
mod copy;
mod dump;
pub mod execute;
mod explain;
pub mod locale;
pub mod materialized_views;
pub mod mismatch;
mod plan;
pub mod refusals;
pub mod renames;
pub mod replay;
pub mod sequences;
pub mod statistics;
mod steps;
mod trial;

pub use copy::{SchemaCopy, SchemaPlan};
pub use dump::find_pg_dump;
pub use trial::try_plan;
