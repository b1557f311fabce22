//! Copying tables at a slot's snapshot: the first copy, a newly published table, and `resync`.

mod archive;
mod part;
mod schema;
mod tables;

pub use archive::find_pg_dump;
pub use schema::copy_schema;
pub use tables::{Copier, check_empty, route_for_copy};
