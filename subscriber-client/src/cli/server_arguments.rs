//! The flags that name the two servers.

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::values::slot_name;

#[derive(Args)]
#[command(next_help_heading = "Servers")]
pub struct ServerArguments {
    /// The source, as psql takes it: 'host=... dbname=...' or a URI
    #[arg(long, value_name = "CONNINFO", env = "PGMI_SOURCE", hide_env_values = true)]
    pub source: String,
    /// The target, in the same form
    #[arg(long, value_name = "CONNINFO", env = "PGMI_TARGET", hide_env_values = true)]
    pub target: String,
    /// The source's replication slot, which also names the subscription
    #[arg(long, value_name = "NAME", env = "PGMI_SLOT", default_value = "pgmi", value_parser = slot_name)]
    pub slot: String,
    /// A shell command that starts pgmi relay near the source, to compress the stream there
    #[arg(long, value_name = "COMMAND", env = "PGMI_RELAY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub relay: Option<String>,
    /// Confirm that other subscribers have the tables that pgmi makes
    ///
    /// You need it only if pgmi asks for it.
    #[arg(long)]
    pub other_subscribers_ready: bool,
}
