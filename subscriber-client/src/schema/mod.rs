//! Copying the source's schema, and explaining where the target's differs from it.

mod copy;
mod dump;
pub mod mismatch;
pub mod renames;
pub mod warnings;

pub use copy::copy_schema;
pub use dump::find_pg_dump;
