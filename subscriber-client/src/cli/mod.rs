//! Parsing the arguments, and printing the results.
//!
//! Each command returns whether it has succeeded. False is a finding, such as a difference, and exits with 1 as an error
//! does. The names of flags and of JSON fields are promised to users. A signal raises the root `Interrupt`.

mod arguments;
mod check;
mod choices;
mod copy_plan;
mod handover;
mod inspect;
mod manuals;
mod migrate;
mod remove;
mod run;
mod run_arguments;
mod server_arguments;
mod signals;
mod skip;
mod status;
mod values;
mod verify;

use indicatif::MultiProgress;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Result, Side};

use self::arguments::CliCommand;
use self::server_arguments::ServerArguments;
use crate::ddl::capture;
use crate::pg::{Endpoints, Server};
use crate::relay;
use crate::server::Move;
use crate::subscription::{Role, SubscriptionHandle, resync};
use crate::telemetry::say;

pub use self::arguments::Cli;

pub fn execute(command: CliCommand, terminal: &MultiProgress) -> Result<bool> {
    match command {
        CliCommand::Migrate(arguments) => {
            migrate::migrate(endpoints(&arguments.servers)?, &arguments, terminal)
        }
        CliCommand::Check(arguments) => check::check(&endpoints(&arguments.servers)?, &arguments),
        CliCommand::Run(arguments) => {
            run::run(endpoints(&arguments.servers)?, &arguments, terminal)
        }
        CliCommand::Status(arguments) => {
            status::status(&endpoints(&arguments.servers)?, &arguments)
        }
        CliCommand::Verify(arguments) => {
            let mut endpoints = endpoints(&arguments.servers)?;
            endpoints.source.limit_rate(arguments.max_rate);
            verify::verify(endpoints, &arguments, terminal)
        }
        CliCommand::Cutover(arguments) => {
            handover::cutover(endpoints(&arguments.servers)?, &arguments, terminal)
        }
        CliCommand::Rollback(arguments) => {
            handover::rollback(endpoints(&arguments.servers)?, &arguments, terminal)
        }
        CliCommand::Resync { servers, tables, all } => resync::resync(
            &mut SubscriptionHandle::new(Role::StandIn, one_subscription(&servers)?, terminal)?,
            &tables,
            all,
        ),
        CliCommand::Skip { servers, lsn, statement, table, dry_run } => match (lsn, statement) {
            (Some(lsn), _) if dry_run => skip::show(&one_subscription(&servers)?, lsn),
            (Some(lsn), None) => skip::skip(&one_subscription(&servers)?, lsn),
            (Some(lsn), Some(number)) => {
                skip::skip_statement(&one_subscription(&servers)?, lsn, number)
            }
            (None, _) => skip::skip_gaps(&one_subscription(&servers)?, &table),
        },
        CliCommand::CaptureSql { slot, source_version } => {
            say(format!(
                "BEGIN;\n{}\nCOMMIT;",
                capture::script(&slot, Capabilities::of_named(source_version)?)?
            ));
            Ok(true)
        }
        CliCommand::Drop(arguments) => remove::drop_subscription(&arguments),
        CliCommand::Relay { source } => relay::serve(source.as_deref()).map(|()| true),
        CliCommand::Inspect { file } => inspect::inspect(file.as_deref()),
        CliCommand::WriteManuals { dir } => manuals::write(&dir),
    }
}

/// In a move, it is that of the database which `--target` names.
fn one_subscription(servers: &ServerArguments) -> Result<Endpoints> {
    let endpoints = endpoints(servers)?;
    match Move::find(&endpoints)? {
        Some(moved) => moved.subscription_named_by(&endpoints.target),
        None => Ok(endpoints),
    }
}

fn endpoints(servers: &ServerArguments) -> Result<Endpoints> {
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
