//! Copying tables beside the stream.

pub mod copy_indexes;
mod distance;
mod first_copy;
mod rate;
mod resume;
pub mod sync;
