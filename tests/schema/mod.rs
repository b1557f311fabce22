//! Copying and comparing schemas.

mod schema_check;
mod schema_copy;
mod schema_differences;
pub mod schema_objects;
