//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Arg, Args, CommandFactory, FromArgMatches, Parser, Subcommand, value_parser};
use pgmi_core::model::options::LeftBehind;
use pgmi_wire::Lsn;

use super::choices::HookArguments;
use super::run_arguments::{Migrate, Run};
use super::server_arguments::ServerArguments;
use super::values::{duration, left_behind, rate, slot_name};

const EXAMPLES: &str = "\
Examples:
  export PGMI_SOURCE='host=old.example.com' PGMI_TARGET='host=new.example.com'

  pgmi migrate --all-databases     # check, copy everything, and keep following
  pgmi cutover --fence --reverse   # block writes, and hand over
  pgmi drop --with-reverse         # or go back with pgmi rollback

Exit codes: 0 done, 1 failed or different, 2 usage.";

const MIGRATE_EXAMPLES: &str = "\
Examples:
  pgmi migrate --all-databases --dry-run   # the plan and every obstacle, and no change
  pgmi migrate --all-databases --exclude-database 'test_*'
  pgmi migrate --exclude-table 'audit.*'   # the one database that --source names";

const RUN_EXAMPLES: &str = "\
Examples:
  pgmi run --publication shop --copy-schema --copy-jobs 4   # fill an empty target, then stream
  pgmi run --publication shop --no-copy --until now         # apply the backlog, then exit
  pgmi run --publication shop,audit --metrics 127.0.0.1:9187";

const CUTOVER_EXAMPLES: &str = "\
Examples:
  pgmi cutover --dry-run --reverse   # make every check, and forecast the pause
  pgmi cutover --fence --reverse     # while the application writes; keeps a way back
  pgmi cutover --no-fence            # once you have stopped the writes yourself
  pgmi cutover --abort               # after one was killed";

const CUTOVER_MODES: &str = "\
pgmi cutover needs one of these:
  --dry-run    Rehearse: make every check and forecast the pause. Replication goes on.
  --fence      Cut over while the application writes. The source is read-only afterwards.
  --no-fence   Cut over once you have stopped the writes yourself. Replication ends.
  --abort      Undo a cutover that has not finished.";

const INSPECT_EXAMPLES: &str = "\
Example:
  pg_recvlogical -d shop --slot spare --start -o publication_names=shop -f shop.pgmi
  pgmi inspect shop.pgmi";

/// Move or replicate a live PostgreSQL server
#[derive(Parser)]
#[command(name = "pgmi", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: CliCommand,
}

impl Cli {
    /// clap would only list the modes of a cutover, and the choice between them needs an explanation.
    pub fn parse_or_exit() -> Self {
        // A variable that is empty counts as unset.
        let without_empty_variable = |argument: Arg| {
            let value = argument.get_env().and_then(std::env::var_os);
            if value.is_some_and(|value| value.to_string_lossy().trim().is_empty()) {
                argument.env(None)
            } else {
                argument
            }
        };
        let command =
            Self::command().mut_subcommands(|command| command.mut_args(without_empty_variable));
        let cli =
            Self::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
        if let CliCommand::Cutover(CutoverArguments { fence, no_fence, reverse, handover, .. }) =
            &cli.command
            && !(*fence || *no_fence || handover.dry_run || handover.abort)
        {
            let note = if *reverse { "\n--reverse goes with --fence or --dry-run." } else { "" };
            Self::command()
                .error(ErrorKind::MissingRequiredArgument, format!("{CUTOVER_MODES}{note}"))
                .exit();
        }
        cli
    }
}

#[derive(Subcommand)]
pub enum CliCommand {
    /// Move a database or a whole server, and keep following it
    ///
    /// It checks both servers and prints a plan. Then it copies the roles, schemas and rows, and follows every change.
    /// You can stop it at any time, and the same command goes on where it stopped. The other commands then act on all
    /// databases of the move.
    ///
    /// A move remembers what it leaves out, what it ignores, and whether it follows DDL.
    #[command(after_help = MIGRATE_EXAMPLES)]
    Migrate(Migrate),
    /// Test both servers for pgmi run, and forecast the copy
    ///
    /// It changes nothing. Give it the flags that pgmi run will get. It exits with 1 if a test fails, and with 0 if there
    /// are only warnings.
    #[command(after_help = "Example:\n  pgmi check --publication shop --copy-schema")]
    Check(Run),
    /// Replicate the tables of your own publications
    ///
    /// It creates the slot, copies the tables, and then streams their changes. You can stop it at any time, and the same
    /// command goes on where it stopped.
    #[command(after_help = RUN_EXAMPLES)]
    Run(Run),
    /// Show the lag and its cause, the slot's WAL, the tables and the last error
    ///
    /// It exits with 1 if the source or the slot cannot be reached.
    #[command(
        after_help = "Examples:\n  pgmi status --watch\n  pgmi status --check --max-lag 5min\n  pgmi status --json | jq .lag_bytes"
    )]
    Status(StatusArguments),
    /// Compare the rows and the schemas, also under writes
    ///
    /// It exits with 0 only if it has compared every table and found it equal.
    #[command(
        after_help = "Examples:\n  pgmi verify && echo equal\n  pgmi verify --repair public.orders"
    )]
    Verify(Verify),
    /// Make the target the primary
    ///
    /// It compares the servers first. Then it applies the last changes and sets the sequences. Give it one of --dry-run,
    /// --fence, --no-fence and --abort.
    #[command(after_help = CUTOVER_EXAMPLES)]
    Cutover(CutoverArguments),
    /// Make the old server the primary again, after cutover --reverse
    ///
    /// Give it the same --source, --target and --slot as the cutover had.
    #[command(after_help = "Examples:\n  pgmi rollback --dry-run\n  pgmi rollback")]
    Rollback(Rollback),
    /// Empty tables on the target, and copy them again
    #[command(after_help = "Example:\n  pgmi resync public.orders '\"Sales\".items'")]
    Resync {
        /// A table, as in SQL
        #[arg(value_name = "TABLE", required_unless_present = "all")]
        tables: Vec<String>,
        /// Copy every table again
        ///
        /// With no client running, this also starts over after a lost slot or a replaced source.
        #[arg(long, conflicts_with = "tables")]
        all: bool,
        #[command(flatten)]
        servers: ServerArguments,
    },
    /// Pass over a failing transaction, or keep a table's rows as they are
    #[command(
        after_help = "Examples:\n  pgmi skip --lsn 16/B374D848 --dry-run\n  pgmi skip --lsn 16/B374D848\n  pgmi skip --table public.orders"
    )]
    Skip {
        /// The commit LSN that the error named
        #[arg(long, required_unless_present = "table")]
        lsn: Option<Lsn>,
        /// Keep the target's rows in a table that pgmi has stopped at. Repeat it for more tables
        #[arg(long, conflicts_with_all = ["lsn", "statement"])]
        table: Vec<String>,
        /// Pass over only this DDL statement, and apply the rest of the transaction. The error gives its number
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        statement: Option<u32>,
        /// Show what the transaction holds, by table and action, and change nothing
        #[arg(long, conflicts_with = "table")]
        dry_run: bool,
        #[command(flatten)]
        servers: ServerArguments,
    },
    /// Remove pgmi's slots and state. Your tables stay
    ///
    /// On the source, it drops the slot, and the publications and event triggers that pgmi made. On the target, it
    /// deletes pgmi's state. It also rebuilds any index that an unfinished copy had dropped. Stop the client first.
    #[command(
        after_help = "Examples:\n  pgmi drop --slot shop\n  pgmi drop --source-only   # the target is gone for good"
    )]
    Drop(DropArguments),
    /// Print the SQL that following DDL needs on the source
    ///
    /// If pgmi's role may not create event triggers, have a superuser run this SQL.
    #[command(
        after_help = "Example:\n  pgmi capture-sql --slot shop | psql 'host=old dbname=shop user=postgres'"
    )]
    CaptureSql {
        /// The slot of the subscription that will use it
        #[arg(long, value_name = "NAME", env = "PGMI_SLOT", default_value = "pgmi", value_parser = slot_name)]
        slot: String,
        /// The source's major version, if that is before 14
        #[arg(long, value_name = "MAJOR")]
        source_version: Option<i32>,
    },
    /// Compress the stream near the source, for a client's --relay
    #[command(
        after_help = "Example:\n  pgmi run --publication shop --relay 'ssh bastion pgmi relay'"
    )]
    Relay {
        /// The source as this host reaches it [default: the client's --source]
        #[arg(long, value_name = "CONNINFO", env = "PGMI_SOURCE", hide_env_values = true)]
        source: Option<String>,
    },
    /// Print the messages, rows and codecs of a captured stream
    #[command(after_help = INSPECT_EXAMPLES)]
    Inspect {
        /// The stream; standard input if it is missing or -
        file: Option<PathBuf>,
    },
    /// Write the man pages and shell completions, for packaging
    #[command(hide = true)]
    WriteManuals { dir: PathBuf },
}

#[derive(Args)]
pub struct StatusArguments {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Exit with 1 if anything needs a person
    ///
    /// That is so if no client runs, a table needs attention, the lag is too long, or the slot is near its limit.
    #[arg(long)]
    pub check: bool,
    /// The longest lag that --check accepts
    #[arg(long, value_name = "TIME", default_value = "1min", requires = "check", value_parser = duration)]
    pub max_lag: Duration,
    /// Show it again every two seconds, until Ctrl-C
    #[arg(long, conflicts_with = "check")]
    pub watch: bool,
    #[command(flatten)]
    pub servers: ServerArguments,
}

#[derive(Args)]
pub struct Verify {
    /// A table, as in SQL [default: all]
    #[arg(value_name = "TABLE")]
    pub tables: Vec<String>,
    /// Replace the rows that differ with the source's. The stream goes on meanwhile
    #[arg(long)]
    pub repair: bool,
    /// Read at most this much of the source's tables a second, as in 20M [default: as in the last run]
    #[arg(long, value_name = "BYTES", value_parser = rate)]
    pub max_rate: Option<u64>,
    /// Compare N tables side by side
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=64))]
    pub jobs: u16,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub servers: ServerArguments,
}

#[derive(Args)]
pub struct CutoverArguments {
    /// Cut over while the application writes. The source is read-only afterwards
    #[arg(long, conflicts_with_all = ["no_fence", "abort"])]
    pub fence: bool,
    /// Cut over after you have stopped the writes yourself. There is no way back
    #[arg(long, conflicts_with_all = ["reverse", "abort"])]
    pub no_fence: bool,
    /// Keep a way back, for pgmi rollback
    ///
    /// This makes a slot and a publication on the target. Their name is the slot's, with _reverse at its end.
    #[arg(long, conflicts_with = "abort")]
    pub reverse: bool,
    #[command(flatten)]
    pub handover: Handover,
    #[command(flatten)]
    pub servers: ServerArguments,
}

#[derive(Args)]
pub struct Rollback {
    #[command(flatten)]
    pub handover: Handover,
    #[command(flatten)]
    pub servers: ServerArguments,
}

// These are common to a cutover and a rollback. A doc comment here would become their help text.
#[derive(Args)]
pub struct Handover {
    /// Make every check and forecast the pause, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Undo an attempt that has not finished
    ///
    /// This also ends an attempt that hangs. After pgmi drop, it lifts the fence.
    #[arg(long, conflicts_with_all = ["dry_run", "no_verify", "ignore_schema", "ignore_role", "ignore_setting", "jobs", "leave_behind", "no_refresh"])]
    pub abort: bool,
    /// Accept that these kinds of data do not move: large-objects, unlogged or unpublished
    #[arg(long, value_name = "KIND[,KIND]", value_delimiter = ',', value_parser = left_behind)]
    pub leave_behind: Vec<LeftBehind>,
    /// Give up if writes have been paused for this long. The source then takes writes again
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub max_pause: Duration,
    /// Do not compare the rows
    ///
    /// A table whose changes the stream may have missed is still compared.
    #[arg(long)]
    pub no_verify: bool,
    /// Do not refresh the materialized views
    #[arg(long)]
    pub no_refresh: bool,
    /// Accept differences between the schemas
    #[arg(long)]
    pub ignore_schema: bool,
    /// Accept that this role is missing on the target, or differs there
    #[arg(long, value_name = "ROLE[,ROLE]")]
    pub ignore_role: Vec<String>,
    /// Accept that this setting differs on the target. It also takes the name of a preloaded library
    #[arg(long, value_name = "NAME[,NAME]")]
    pub ignore_setting: Vec<String>,
    /// Compare N tables side by side
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=64))]
    pub jobs: u16,
    #[command(flatten)]
    pub hooks: HookArguments,
}

#[derive(Args)]
pub struct DropArguments {
    /// Remove only the slot, when the target is gone for good
    #[arg(long, conflicts_with = "target_only")]
    pub source_only: bool,
    /// Remove only the target's state, when the source is gone for good
    #[arg(long)]
    pub target_only: bool,
    /// Also remove the way back that cutover --reverse has made
    #[arg(long, conflicts_with = "keep_reverse")]
    pub with_reverse: bool,
    /// Keep that way back. Its slot goes on keeping WAL on the target
    #[arg(long)]
    pub keep_reverse: bool,
    /// The source, as psql takes it: 'host=... dbname=...' or a URI
    #[arg(
        long,
        value_name = "CONNINFO",
        env = "PGMI_SOURCE",
        hide_env_values = true,
        help_heading = "Servers",
        required_unless_present = "target_only"
    )]
    pub source: Option<String>,
    /// The target, in the same form
    #[arg(
        long,
        value_name = "CONNINFO",
        env = "PGMI_TARGET",
        hide_env_values = true,
        help_heading = "Servers",
        required_unless_present = "source_only"
    )]
    pub target: Option<String>,
    /// The source's replication slot, which also names the subscription
    #[arg(long, value_name = "NAME", env = "PGMI_SLOT", default_value = "pgmi", value_parser = slot_name,
          help_heading = "Servers")]
    pub slot: String,
}
