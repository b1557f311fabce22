//! `--ddl`: running one of the source's DDL statements on the target.
//!
//! `command` finds the statement among what the source recorded, with the `lexer`, and `adapt` changes it
//! where the target needs that. `run` executes it, with its `names` as the source read them, and
//! `outcome` compares the result with the source's, and `columns` gives old rows the source's values.
//! `own_objects` keeps it from dropping what only the target has.

mod adapt;
pub mod columns;
mod command;
mod grants;
pub(super) mod lexer;
mod names;
pub mod outcome;
pub mod own_objects;
pub mod run;
pub mod set_aside;
pub mod triggers;

pub use command::{Command, Gatherer};
