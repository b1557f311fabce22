//! `--ddl`: running one of the source's DDL statements on the target.
//!
//! `command` finds the statement among what the source recorded, with the `lexer`, and `adapt` changes it
//! where the target needs that. `run` executes it, with its `names` as the source read them, and
//! `outcome` compares the result with the source's.

mod adapt;
mod command;
pub(super) mod lexer;
mod names;
pub mod outcome;
pub mod run;
mod triggers;

pub use command::{Command, Gatherer};
