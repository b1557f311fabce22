//! The `pgmi` command. Its interface is the command line; to read a slot from Rust, use
//! `pgmi-wire`.
//!
//! A row comes in through `source`, waits in `spool`, is scheduled by `apply` and written by
//! `load`. `copy` brings the rows that existed before, through the same loader. `state` is what
//! the target remembers, and `run` ties these into sessions that `commands` start.
#![deny(unsafe_code)]

mod apply;
mod cli;
mod commands;
mod copy;
mod error;
mod failpoint;
mod interrupt;
mod load;
mod pq;
mod run;
mod settings;
mod source;
mod spool;
mod sql;
mod state;
mod types;
mod watch;

use std::process::ExitCode;

use clap::Parser;

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let command = cli::Cli::parse().command;
    #[cfg(feature = "failpoints")]
    let _failpoints = fail::FailScenario::setup();
    let terminal = watch::start_logging();
    match commands::execute(command, &terminal) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            log::error!("{error}");
            ExitCode::FAILURE
        }
    }
}
