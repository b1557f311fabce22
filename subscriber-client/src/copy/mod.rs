//! Copying tables at a slot's snapshot: the first copy, a newly published table, and `resync`.

mod archive;
mod copier;
mod fit;
mod indexes;
mod part;
mod plan;
mod reset;
mod schema;

pub use archive::find_pg_dump;
pub use copier::Copier;
pub use fit::{check_empty, route_for_copy};
pub use reset::restore_indexes;
pub use schema::copy_schema;

/// A statement names no more tables than this, since it locks each.
const TABLES_PER_QUERY: usize = 100;
