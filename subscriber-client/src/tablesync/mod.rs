//! Bringing a table in step with its source: copying it at a slot's snapshot, and comparing it.

mod chunk;
mod compare;
mod copier;
mod indexes;
mod plan;
mod preconditions;
mod reset;
mod suspects;

pub use compare::{Comparison, ConsistentPoint, PauseLimit, Waiter};
pub use copier::Copier;
pub use preconditions::{check_empty, mapping_for_copy};
pub use reset::{check_may_empty, restore_indexes};
pub use suspects::{Compared, compare_in_background};
