//! `--ddl`: capturing the source's DDL, and replaying it on the target.
//!
//! The source's event triggers (`capture`) write each statement as a row of `pgmi_ddl.log`. A logical message would not
//! do, since any role can emit one, and one from a savepoint that was rolled back looks committed. The plugin keeps that
//! table's rows in order among all others.
//!
//! A transaction that has such a row is applied alone, by a `DdlTransaction`. Its statements, its rows, the tables' records
//! and the position commit together. If a `Prerequisite` is missing, it is rolled back, and the coordinator sees to that
//! and tries again.
//!
//! For each statement, `command` finds its text and `kind` classifies it. `adapt` changes it where the target needs that.
//! `own_objects` and `own_rows` keep it from taking what only the target has. `run` executes it, and `correcting` compares
//! the result with the source's facts. `replay` leads through those steps, and tells the registry what has happened.

mod adapt;
mod before;
pub mod capture;
mod columns;
mod command;
mod copies;
mod correcting;
mod excluded;
mod grants;
mod kind;
mod names;
mod outcome;
mod own_objects;
mod own_rows;
mod replay;
mod run;
mod set_aside;
mod stand_ins;
mod transaction;
pub mod triggers;

#[cfg(feature = "fuzzing")]
pub use self::command::Gatherer;
pub use self::replay::{DdlReplay, DdlSetup, Prerequisite, Replayed};
pub use self::transaction::DdlTransaction;
