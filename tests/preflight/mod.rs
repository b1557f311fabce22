//! What `check` and `run` refuse.

mod check;
mod gaps;
mod plan;
mod refusals;
