//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Args, CommandFactory, FromArgMatches, Parser, Subcommand, value_parser};
use pgmi_core::model::budget::Budget;
use pgmi_core::model::error;
use pgmi_core::model::name_map::{MapEntry, NameMap};
use pgmi_core::model::options::{
    DEFAULT_RETRY, LeftBehind, Plugin, RunOptions, SubscriptionOptions, Until,
};
use pgmi_wire::Lsn;
use pgmi_wire::internal::Compression;

use super::choices::{ConflictChoice, HookArguments, PluginChoice, SchemaChoices};
use super::values::{Word, choice, duration, left_behind, rate, slot_name, until};

const EXAMPLES: &str = "\
Examples:
  export PGMI_SOURCE='host=old.example.com dbname=shop user=mover'
  export PGMI_TARGET='dbname=shop'

  pgmi check --publication shop --copy-schema   # is everything in place?
  pgmi run --publication shop --copy-schema     # copy, then stream
  pgmi cutover --fence                          # block writes, and hand over
  pgmi drop                                     # remove pgmi's state

Exit codes: 0 done, 1 failed or different, 2 usage.";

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

/// Fast PostgreSQL-to-PostgreSQL replication, in compressed columns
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
    /// Test that everything is in place for run, whose flags it takes, and forecast the copy
    #[command(after_help = "Example:\n  pgmi check --publication shop --copy-schema")]
    Check(Run),
    /// Set up if new, copy what is not yet copied, then stream
    #[command(after_help = RUN_EXAMPLES)]
    Run(Run),
    /// Show the lag and its cause, the slot's WAL, each table's state and the last error
    #[command(
        after_help = "Examples:\n  pgmi status --watch\n  pgmi status --check --max-lag 5min\n  pgmi status --json | jq .lag_bytes"
    )]
    Status(StatusArguments),
    /// Compare source and target at one consistent point, also under writes
    #[command(
        after_help = "Examples:\n  pgmi verify && echo equal\n  pgmi verify --repair public.orders"
    )]
    Verify(Verify),
    /// Move to the target: verify, refresh materialized views, drain, copy sequences
    #[command(after_help = CUTOVER_EXAMPLES)]
    Cutover(CutoverArguments),
    /// Go back to the source after cutover --reverse, with the same --source and --target
    #[command(after_help = "Examples:\n  pgmi rollback --dry-run\n  pgmi rollback")]
    Rollback(Rollback),
    /// Empty these tables on the target and copy them again
    #[command(after_help = "Example:\n  pgmi resync public.orders '\"Sales\".items'")]
    Resync {
        #[command(flatten)]
        servers: ServerArguments,
        /// A table, as in SQL
        #[arg(value_name = "TABLE", required_unless_present = "all")]
        tables: Vec<String>,
        /// Every table; this also starts over after a lost slot or a replaced source
        #[arg(long, conflicts_with = "tables")]
        all: bool,
    },
    /// Pass over one failing transaction, or keep a table's rows after a gap
    #[command(
        after_help = "Examples:\n  pgmi skip --lsn 16/B374D848 --dry-run\n  pgmi skip --lsn 16/B374D848\n  pgmi skip --table public.orders"
    )]
    Skip {
        #[command(flatten)]
        servers: ServerArguments,
        /// The commit LSN that the error named
        #[arg(long, required_unless_present = "table")]
        lsn: Option<Lsn>,
        /// A table whose rows pgmi would not replace unasked; repeat it for more
        #[arg(long, conflicts_with_all = ["lsn", "statement"])]
        table: Vec<String>,
        /// Pass over only the DDL statement with this number, which the error named too
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        statement: Option<u32>,
        /// Show what the transaction holds, by table and action, and change nothing
        #[arg(long, conflicts_with = "table")]
        dry_run: bool,
    },
    /// Remove the slot and the target's state; the replicated tables stay
    #[command(
        after_help = "Examples:\n  pgmi drop --slot shop\n  pgmi drop --source-only   # the target is gone for good"
    )]
    Drop(DropArguments),
    /// Print the SQL that run --ddl installs on the source, for a superuser to run instead
    #[command(
        after_help = "Example:\n  pgmi capture-sql --slot shop | psql 'host=old dbname=shop user=postgres'"
    )]
    CaptureSql {
        /// The slot of the subscription that will use it
        #[arg(long, value_name = "NAME", env = "PGMI_SLOT", default_value = "pgmi", value_parser = slot_name)]
        slot: String,
    },
    /// Read the source for a client's --relay, and write compressed frames to standard output
    #[command(
        after_help = "Example:\n  pgmi run --publication shop --relay 'ssh bastion pgmi relay'"
    )]
    Relay {
        /// The source as this host reaches it [default: the client's --source]
        #[arg(long, value_name = "CONNINFO", env = "PGMI_SOURCE", hide_env_values = true)]
        source: Option<String>,
    },
    /// Print a captured stream: messages, rows, and each column's codec and bytes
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
    /// Read the stream and the copies through pgmi relay, which this shell command starts near the source
    #[arg(long, value_name = "COMMAND", env = "PGMI_RELAY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub relay: Option<String>,
    /// The subscribers of any publication of all tables have the tables that pgmi makes, as its refusal has printed them
    #[arg(long)]
    pub other_subscribers_ready: bool,
}

#[derive(Args)]
pub struct StatusArguments {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// For a monitor: exit 1 if no client runs, a table needs attention, the lag is too long, or the slot is near its limit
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
    /// Replace the rows that differ with the source's, while the stream runs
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
    /// Do the slow work while the application writes, then block writes on the source for good
    #[arg(long, conflicts_with_all = ["no_fence", "abort"])]
    pub fence: bool,
    /// You have stopped the writes on the source yourself; this makes the same checks, and ends replication
    #[arg(long, conflicts_with_all = ["reverse", "abort"])]
    pub no_fence: bool,
    /// Set up the way back, as slot and publication SLOT_reverse on the target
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
    /// Undo an attempt that has not finished, and end it if it is still there
    #[arg(long, conflicts_with_all = ["dry_run", "no_verify", "ignore_schema", "ignore_role", "ignore_setting", "jobs", "leave_behind", "no_refresh"])]
    pub abort: bool,
    /// Accept that this does not move: large-objects, unlogged or unpublished
    #[arg(long, value_name = "KIND[,KIND]", value_delimiter = ',', value_parser = left_behind)]
    pub leave_behind: Vec<LeftBehind>,
    /// Lift the fence and exit 1 if writes have been paused for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub max_pause: Duration,
    /// Do not compare the rows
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
    /// Accept that this setting differs on the target, or that it does not preload this library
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
    /// Keep that way back; its slot goes on keeping WAL on the target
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

#[derive(Args)]
#[command(next_help_heading = None)]
pub struct ScopeArguments {
    /// The publications to follow, named as in SQL
    #[arg(long, value_name = "P[,Q]", required = true)]
    pub publication: Vec<String>,
    /// The slot's output plugin [default: the slot's; else pgmi_output if the source loads it; else pgoutput]
    #[arg(long, env = "PGMI_PLUGIN", value_parser = choice::<PluginChoice>())]
    pub plugin: Option<PluginChoice>,
    /// Create what the target lacks, through pg_dump; it holds until --no-copy-schema
    #[arg(long)]
    pub copy_schema: bool,
    /// Replicate schema changes; this installs event triggers on the source, and holds until --no-ddl
    #[arg(long)]
    pub ddl: bool,
    #[command(flatten)]
    pub schema: SchemaChoices,
    /// Take over the slot although another target or client has been reading it; that one cannot go on
    #[arg(long)]
    pub adopt_slot: bool,
    /// Give a schema, or a schema.table, another name on the target; repeat it for more [default: as in the last run]
    #[arg(long, value_name = "FROM=TO")]
    pub map: Vec<MapEntry>,
    /// Stream only; do not copy the rows that already exist
    #[arg(long)]
    pub no_copy: bool,
    /// Write over N connections, by table and by key; readers may see a transaction arrive in parts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=64))]
    pub apply_jobs: u16,
}

impl ScopeArguments {
    pub fn options(&self) -> error::Result<SubscriptionOptions> {
        let options = SubscriptionOptions {
            map: NameMap::new(&self.map)?,
            publications: self.publication.clone(),
            plugin: self.plugin.map(Plugin::from),
            no_copy: self.no_copy,
            copy_schema: self.copy_schema,
            ddl: self.ddl,
            schema: self.schema.options(),
            switched_off: self.schema.switched_off(),
            adopts_slot: self.adopt_slot,
            ..SubscriptionOptions::default()
        };
        options.check_map().map(|()| options)
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub servers: ServerArguments,
    #[command(flatten)]
    pub scope: ScopeArguments,
    /// Exit once this is durable on the target; now is all that has committed on the source
    #[arg(long, value_name = "now|LSN", value_parser = until)]
    pub until: Option<Until>,
    /// Give up after failing to reach a server for this long [default: 30s with --until, else never]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub retry_for: Option<Duration>,
    /// The block compressor behind the column codecs
    #[arg(long, default_value = "zstd",
          value_parser = Word::of(["zstd", "lz4", "none"]).try_map(|name| name.parse::<Compression>()))]
    pub compression: Compression,
    /// Copy N tables, or chunks of a large one, side by side [default: by the servers and the link]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    pub copy_jobs: Option<u16>,
    /// Let copies and comparisons together read at most this much of the source's tables a second, as in 20M
    #[arg(long, value_name = "BYTES", value_parser = rate)]
    pub max_rate: Option<u64>,
    /// Read pages ahead of the writes over at most N connections when the target waits for its disk; 0 turns it off [default: up to 32]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(0..=256))]
    pub prefetch_jobs: Option<u16>,
    /// What to do when a row breaks a unique constraint on the target
    #[arg(long, value_name = "POLICY", default_value = "stop", value_parser = choice::<ConflictChoice>())]
    pub on_conflict: ConflictChoice,
    /// Have the source's walsender decode WAL one record at a time, with the server's own decoders
    #[arg(long)]
    pub no_read_ahead: bool,
    /// Serve Prometheus metrics at /metrics and health at /health
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<String>,
    /// Where large transactions wait for their commit [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    pub spool_dir: Option<PathBuf>,
}

impl Run {
    pub fn options(&self) -> error::Result<RunOptions> {
        Ok(RunOptions {
            subscription: SubscriptionOptions {
                on_conflict: self.on_conflict.into(),
                copy_jobs: self.copy_jobs.map(usize::from),
                no_read_ahead: self.no_read_ahead,
                max_rate: self.max_rate,
                ..self.scope.options()?
            },
            until: self.until,
            retry_for: self.retry_for.or(self.until.map(|_| DEFAULT_RETRY)),
            compression: self.compression,
            budget: Budget {
                apply_jobs: self.scope.apply_jobs.into(),
                prefetch_jobs: self
                    .prefetch_jobs
                    .map_or(Budget::default().prefetch_jobs, usize::from),
                ..Budget::default()
            },
            spool_dir: self.spool_dir.clone(),
        })
    }
}
