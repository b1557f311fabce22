//! The commands. Each returns whether it succeeded: false is a finding, such as a difference.

mod check;
mod client;
mod cutover;
mod inspect;
mod leftovers;
mod manage;
mod manuals;
mod remove;
mod run;
mod status;
mod verify;

use std::fmt::Display;
use std::io::Write;

use indicatif::MultiProgress;

use crate::cli::{Command, Servers};
use crate::error::{Result, Side};
use crate::interrupt::Interrupt;
use crate::pq::Server;
use crate::run::Role;
use crate::settings::Pair;

pub fn execute(command: Command, terminal: &MultiProgress) -> Result<bool> {
    match command {
        Command::Check(arguments) => check::check(&pair(&arguments.servers)?, &arguments.scope),
        Command::Run(arguments) => run::run(pair(&arguments.servers)?, &arguments, terminal),
        Command::Status { servers, json } => status::status(&pair(&servers)?, json),
        Command::Verify(servers) => verify::verify(&mut client::Client::new(
            Role::StandInForVerify,
            pair(&servers)?,
            terminal,
        )?),
        Command::Cutover(servers) => {
            cutover::cutover(&mut client::Client::new(Role::StandIn, pair(&servers)?, terminal)?)
        }
        Command::Resync { servers, tables, all } => manage::resync(
            &mut client::Client::new(Role::StandIn, pair(&servers)?, terminal)?,
            &tables,
            all,
        ),
        Command::Skip { servers, lsn } => manage::skip(&pair(&servers)?, lsn),
        Command::Drop(arguments) => remove::drop_subscription(&arguments),
        Command::Inspect { file } => inspect::inspect(file.as_deref()),
        Command::WriteManuals { dir } => manuals::write(&dir),
    }
}

fn pair(servers: &Servers) -> Result<Pair> {
    let interrupt = Interrupt::on_signals()?;
    Ok(Pair {
        source: Server::new(Side::Source, &servers.source, &interrupt)?,
        target: Server::new(Side::Target, &servers.target, &interrupt)?,
        slot: servers.slot.clone(),
    })
}

/// Prints a result. A reader that has gone away is no reason to fail.
fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
