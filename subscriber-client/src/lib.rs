//! The `pgmi` command. Its interface is the command line; to read a slot from Rust, use
//! `pgmi-wire`.
//!
//! Each module imports only from those before it: `model`, `pg`, `telemetry`, `source`, `store`,
//! `target`, `schema`, `relay`, `apply`, `tablesync`, `supervisor`, `cli`. `docs/architecture.md` explains them.
#![deny(unsafe_code)]

mod apply;
mod cli;
mod model;
mod pg;
mod relay;
mod schema;
mod source;
mod store;
mod supervisor;
mod tablesync;
mod target;
mod telemetry;

use std::process::ExitCode;

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let command = cli::arguments::Cli::parse_or_exit().command;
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
