//! The commands. Each returns whether it succeeded: false is a finding, such as a difference.

pub mod arguments;
mod check;
mod cutover;
mod inspect;

mod manage;
mod manuals;
mod remove;
mod run;
mod schema_differences;
mod signals;
mod status;
mod verify;

use std::fmt::Display;
use std::io::Write;

use indicatif::MultiProgress;

use crate::cli::arguments::{Command, Servers};
use crate::model::error::{Result, Side};
use crate::model::read_only;
use crate::pg::Endpoints;
use crate::pg::Server;
use crate::relay;
use crate::source::capture;
use crate::supervisor::Role;
use crate::supervisor::stand_in::Client;

pub fn execute(command: Command, terminal: &MultiProgress) -> Result<bool> {
    match command {
        Command::Check(arguments) => {
            check::check(&endpoints(&arguments.servers)?, &arguments.scope)
        }
        Command::Run(arguments) => run::run(endpoints(&arguments.servers)?, &arguments, terminal),
        Command::Status { servers, json } => status::status(&endpoints(&servers)?, json),
        Command::Verify(arguments) => verify::verify(
            &mut Client::new(Role::StandInForVerify, endpoints(&arguments.servers)?, terminal)?,
            &arguments,
        ),
        Command::Cutover(arguments) => {
            cutover::cutover(endpoints(&arguments.servers)?, &arguments, terminal)
        }
        Command::Rollback(arguments) => {
            cutover::rollback(endpoints(&arguments.servers)?, &arguments, terminal)
        }
        Command::Resync { servers, tables, all } => manage::resync(
            &mut Client::new(Role::StandIn, endpoints(&servers)?, terminal)?,
            &tables,
            all,
        ),
        Command::Skip { servers, lsn, statement, table } => match (lsn, statement) {
            (Some(lsn), None) => manage::skip(&endpoints(&servers)?, lsn),
            (Some(lsn), Some(number)) => manage::skip_statement(&endpoints(&servers)?, lsn, number),
            (None, _) => manage::skip_gaps(&endpoints(&servers)?, &table),
        },
        Command::CaptureSql { slot } => {
            say(format!("BEGIN;\n{}\nCOMMIT;", capture::script(&slot)));
            Ok(true)
        }
        Command::Drop(arguments) => remove::drop_subscription(&arguments),
        Command::Relay { source } => relay::serve(source.as_deref()).map(|()| true),
        Command::Inspect { file } => inspect::inspect(file.as_deref()),
        Command::WriteManuals { dir } => manuals::write(&dir),
    }
}

fn endpoints(servers: &Servers) -> Result<Endpoints> {
    let interrupt = signals::interrupt()?;
    let server = |side: Side, conninfo: &str| -> Result<Server> {
        let mut server = Server::new(side, conninfo, &interrupt)?;
        server.are_subscribers_ready = servers.other_subscribers_ready;
        Ok(server)
    };
    Ok(Endpoints {
        source: server(Side::Source, &servers.source)?,
        target: server(Side::Target, &servers.target)?,
        slot: servers.slot.clone(),
        relay: servers.relay.clone(),
    })
}

/// Prints a result. A reader that has gone away is no reason to fail.
fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{}", read_only::adapt_fixes(line.to_string()));
}

fn say_servers(endpoints: &Endpoints) {
    say(format!("source: {}", endpoints.source));
    say(format!("target: {}", endpoints.target));
}
