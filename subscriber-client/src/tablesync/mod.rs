//! Copying tables at a slot's snapshot: the first copy, a newly published table, and `resync`.

mod chunk;
mod copier;
mod indexes;
mod plan;
mod preconditions;
mod reset;

pub use copier::Copier;
pub use preconditions::{check_empty, mapping_for_copy};
pub use reset::restore_indexes;

/// A statement names no more tables than this, since it locks each.
const TABLES_PER_QUERY: usize = 100;
