//! The flags of the commands that replicate: `run`, `check` and `migrate`.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::TypedValueParser;
use clap::{Args, value_parser};
use pgmi_core::model::budget::Budget;
use pgmi_core::model::error;
use pgmi_core::model::exclusions::ExcludedPatterns;
use pgmi_core::model::name_map::{MapEntry, NameMap};
use pgmi_core::model::options::{
    DEFAULT_RETRY, LeftBehind, Plugin, RunOptions, SchemaOptions, SubscriptionOptions, Until,
};
use pgmi_core::model::pattern::NamePattern;
use pgmi_core::model::server_difference::Accepted;
use pgmi_core::model::server_move::MoveOptions;
use pgmi_wire::internal::Compression;

use super::choices::{ConflictChoice, PluginChoice, SchemaChoices};
use super::server_arguments::ServerArguments;
use super::values::{Word, choice, duration, left_behind, pattern, rate, until};
use crate::server::MigrateRequest;

#[derive(Args)]
#[command(next_help_heading = None)]
pub struct ScopeArguments {
    /// The publications to follow, named as in SQL
    #[arg(long, value_name = "P[,Q]", required = true)]
    pub publication: Vec<String>,

    /// Create the tables and other objects that the target lacks
    ///
    /// This needs pg_dump. The subscription remembers it until --no-copy-schema.
    #[arg(long)]
    pub copy_schema: bool,
    /// Replicate schema changes
    ///
    /// This installs event triggers on the source. The subscription remembers it until --no-ddl.
    #[arg(long)]
    pub ddl: bool,
    #[command(flatten)]
    pub schema: SchemaChoices,
    /// Take over a slot that another target has been reading. That target cannot go on
    #[arg(long)]
    pub adopt_slot: bool,
    /// Give a schema or a table another name on the target
    ///
    /// Write public=eu or public.log=audit.log, and repeat the flag for more. The subscription remembers it.
    #[arg(long, value_name = "FROM=TO")]
    pub map: Vec<MapEntry>,
    /// Only stream changes, and do not copy the rows that already exist
    #[arg(long)]
    pub no_copy: bool,
    #[command(flatten)]
    pub excluded: ExclusionArguments,
}

#[derive(Args)]
pub struct ExclusionArguments {
    /// Leave out the schemas that match
    ///
    /// The patterns are those of pg_dump. Repeat the flag for more. pgmi remembers them until you give others.
    #[arg(long, value_name = "PATTERN", value_parser = pattern(2))]
    exclude_schema: Vec<NamePattern>,
    /// Leave out the tables, views and sequences that match, as --exclude-schema does
    #[arg(long, value_name = "PATTERN", value_parser = pattern(3))]
    exclude_table: Vec<NamePattern>,
}

impl ExclusionArguments {
    fn patterns(&self) -> ExcludedPatterns {
        ExcludedPatterns {
            schemas: self.exclude_schema.clone(),
            tables: self.exclude_table.clone(),
        }
    }
}

impl ScopeArguments {
    pub fn options(&self) -> error::Result<SubscriptionOptions> {
        let options = SubscriptionOptions {
            map: NameMap::new(&self.map)?,
            publications: self.publication.clone(),
            excluded_patterns: self.excluded.patterns(),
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
    #[command(flatten)]
    pub stream: StreamArguments,
}

impl Run {
    pub fn options(&self) -> error::Result<RunOptions> {
        Ok(self.stream.options(self.scope.options()?))
    }
}

#[derive(Args)]
pub struct Migrate {
    /// Move every database of the source, and all its roles [default: the one that --source names]
    #[arg(long)]
    all_databases: bool,
    /// Print the plan and every obstacle, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Leave out the databases that match, as --exclude-schema does
    #[arg(long, value_name = "PATTERN", requires = "all_databases", value_parser = pattern(1))]
    exclude_database: Vec<NamePattern>,
    #[command(flatten)]
    excluded: ExclusionArguments,
    /// Do not move these kinds of data: large-objects or unlogged
    #[arg(long, value_name = "KIND[,KIND]", value_delimiter = ',', value_parser = left_behind)]
    leave_behind: Vec<LeftBehind>,
    /// Accept that this role is missing on the target, or differs there
    #[arg(long, value_name = "ROLE[,ROLE]")]
    ignore_role: Vec<String>,
    /// Accept that this setting differs on the target. It also takes the name of a preloaded library
    #[arg(long, value_name = "NAME[,NAME]")]
    ignore_setting: Vec<String>,
    /// Do not replicate schema changes. Use it if the source allows no event triggers
    #[arg(long)]
    no_ddl: bool,
    /// Switch off the --no-ddl of an earlier run
    #[arg(long, conflicts_with = "no_ddl")]
    ddl: bool,
    /// Let pgmi's role own all objects on the target
    #[arg(long)]
    no_owner: bool,
    /// Do not copy grants or default privileges
    #[arg(long, visible_alias = "no-privileges")]
    no_acl: bool,
    #[command(flatten)]
    pub stream: StreamArguments,
    #[command(flatten)]
    pub servers: ServerArguments,
}

impl Migrate {
    pub fn request(&self) -> MigrateRequest {
        MigrateRequest {
            options: MoveOptions {
                all_databases: self.all_databases,
                excluded_databases: self.exclude_database.clone(),
                excluded: self.excluded.patterns(),
                accepted: Accepted {
                    roles: self.ignore_role.clone(),
                    settings: self.ignore_setting.clone(),
                },
                leave_behind: self.leave_behind.clone(),
                ddl: (self.ddl || self.no_ddl).then_some(self.ddl),
                schema: SchemaOptions {
                    no_owner: self.no_owner,
                    no_acl: self.no_acl,
                    is_way_back: false,
                },
            },
            run: self.stream.options(SubscriptionOptions::default()),
            is_dry_run: self.dry_run,
        }
    }
}

// These hold for one run. A doc comment here would become its help text.
#[derive(Args)]
#[command(next_help_heading = None)]
pub struct StreamArguments {
    /// The output plugin of a new slot
    ///
    /// By default it is pgmi_output if the source can load that, and otherwise pgoutput. A slot keeps its plugin.
    #[arg(long, env = "PGMI_PLUGIN", value_parser = choice::<PluginChoice>())]
    pub plugin: Option<PluginChoice>,
    /// Write the stream over N connections
    ///
    /// Readers may then see a transaction arrive in parts. Each connection but the first takes one of the target's
    /// max_prepared_transactions.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=64))]
    pub apply_jobs: u16,
    /// Exit once the target has everything up to this point
    ///
    /// With now, that is all that has committed on the source when the command starts.
    #[arg(long, value_name = "now|LSN", value_parser = until)]
    pub until: Option<Until>,
    /// Give up after failing to reach a server for this long [default: 30s with --until, else never]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub retry_for: Option<Duration>,
    /// How the stream is compressed
    #[arg(long, default_value = "zstd",
          value_parser = Word::of(["zstd", "lz4", "none"]).try_map(|name| name.parse::<Compression>()))]
    pub compression: Compression,
    /// Copy N tables, or parts of a large one, side by side [default: up to 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    pub copy_jobs: Option<u16>,
    /// Read at most this much of the source's tables a second, as in 20M
    ///
    /// This limits copies and comparisons. The stream is never held back.
    #[arg(long, value_name = "BYTES", value_parser = rate)]
    pub max_rate: Option<u64>,
    /// Prefetch over at most N connections, while the target waits for its disk. 0 turns it off [default: 32]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(0..=256))]
    pub prefetch_jobs: Option<u16>,
    /// What to do when a row breaks a unique constraint on the target
    #[arg(long, value_name = "POLICY", default_value = "stop", value_parser = choice::<ConflictChoice>())]
    pub on_conflict: ConflictChoice,
    /// Turn off the plugin's option read_ahead
    #[arg(long)]
    pub no_read_ahead: bool,
    /// Serve Prometheus metrics at /metrics and health at /health
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<String>,
    /// Where large transactions wait for their commit [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    pub spool_dir: Option<PathBuf>,
}

impl StreamArguments {
    fn options(&self, scope: SubscriptionOptions) -> RunOptions {
        RunOptions {
            subscription: SubscriptionOptions {
                on_conflict: self.on_conflict.into(),
                copy_jobs: self.copy_jobs.map(usize::from),
                no_read_ahead: self.no_read_ahead,
                max_rate: self.max_rate,
                plugin: self.plugin.map(Plugin::from),
                ..scope
            },
            until: self.until,
            retry_for: self.retry_for.or(self.until.map(|_| DEFAULT_RETRY)),
            compression: self.compression,
            budget: Budget {
                apply_jobs: self.apply_jobs.into(),
                prefetch_jobs: self
                    .prefetch_jobs
                    .map_or(Budget::default().prefetch_jobs, usize::from),
                ..Budget::default()
            },
            spool_dir: self.spool_dir.clone(),
        }
    }
}
