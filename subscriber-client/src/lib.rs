//! The `pgmi` command. Its interface is the command line; to read a slot from Rust, use `pgmi-wire`.
//!
//! Each folder is one feature, and its `mod.rs` explains it. `docs/architecture.md` has their order, which
//! `tests/project/imports.rs` enforces.
#![deny(unsafe_code)]

mod apply;
mod cli;
mod copy;
mod cutover;
mod ddl;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod pg;
mod preflight;
mod relay;
mod schema;
mod server;
mod source;
mod store;
mod subscription;
mod target;
mod telemetry;
mod unstreamed;
mod verify;

use std::process::ExitCode;

use crate::cli::Cli;

/// Runs the command that the process's arguments name. No other thread may have been started.
pub fn main() -> ExitCode {
    pg::ignore_display_variables();
    let command = Cli::parse_or_exit().command;
    #[cfg(feature = "failpoints")]
    let _failpoints = fail::FailScenario::setup();
    let terminal = telemetry::start_logging();
    match cli::execute(command, &terminal) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            log::error!("{error}");
            ExitCode::FAILURE
        }
    }
}
