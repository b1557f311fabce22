//! What the tests share: a source and a target, the client as a process, and comparisons that do
//! not rely on pgmi.

mod citus;
mod database;

mod process;
mod walsender;
mod writer;

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

pub use database::{Db, GATE, Session};
use pgmi_harness::{Cluster, Install, Link, Pooler, Role, Shape, target_dir};
use pgmi_wire::{Batch, Change, Decoder, Message};

pub use process::{Output, Process};
pub use walsender::Walsender;
pub use writer::Writer;

pub static TIMEOUT: LazyLock<Duration> =
    LazyLock::new(|| Duration::from_secs(setting("PGMI_TEST_TIMEOUT", 240)));
/// Makes even a few hundred rows stream before their commit.
pub const SMALL_BLOCKS: &str = "logical_decoding_work_mem = 64kB";

/// What the debug log says of each fast path that depends on the target or on timing.
pub const FAST_PATHS: [&str; 4] = [
    "has begun to prefetch",
    "in the order of an index",
    "sending a commit before",
    "changes among",
];

/// How the client reads the source. `PGMI_TEST_VIA` sets it for the tests that do not choose.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Via {
    Plugin,
    /// The source then has no file of pgmi's.
    Pgoutput,
    /// The same, through a relay.
    Relay,
}

pub static VIA: LazyLock<Via> = LazyLock::new(|| match std::env::var("PGMI_TEST_VIA").as_deref() {
    Err(_) | Ok("") if !Install::for_source().unwrap().has_plugin() => Via::Pgoutput,
    Err(_) | Ok("" | "plugin") => Via::Plugin,
    Ok("pgoutput") => Via::Pgoutput,
    Ok("relay") => Via::Relay,
    Ok(other) => panic!("PGMI_TEST_VIA is {other}; use plugin, pgoutput or relay"),
});

/// For a test of `pgmi_output` itself. Under another `VIA`, it counts as skipped.
pub fn needs_plugin() -> bool {
    if *VIA != Via::Plugin {
        skip("it needs pgmi_output");
    }
    *VIA == Via::Plugin
}

/// The command that starts a relay on this host.
pub fn relay_command() -> String {
    format!("'{}' relay", target_dir().join("release/pgmi").display())
}

#[track_caller]
pub fn wait(what: &str, mut is_done: impl FnMut() -> bool) {
    pgmi_harness::wait_until(what, *TIMEOUT, || Ok(is_done())).unwrap();
}

/// Says that the running test does not apply here. It writes past the capture of a test's output.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("skipped {test}: {why}\n").as_bytes()).unwrap();
}

pub fn start_cluster(role: Role, settings: &str) -> Cluster {
    let install = if role == Role::Target { Install::for_target() } else { Install::for_source() };
    let role = if role == Role::Source && *VIA != Via::Plugin { Role::Managed } else { role };
    start_cluster_of(&install.unwrap(), role, settings)
}

pub fn start_cluster_of(install: &Install, role: Role, settings: &str) -> Cluster {
    // A cluster with rarer settings would wait in vain for its next test.
    let start = if ["", SMALL_BLOCKS].contains(&settings) {
        Cluster::reuse_or_start
    } else {
        Cluster::start
    };
    let settings = if install.major < 13 { &settings.replace(SMALL_BLOCKS, "") } else { settings };
    // With four parallel workers a copy takes one job, so that a test which holds one chunk up holds up the whole copy.
    start(
        install,
        role,
        &format!("fsync = off\nshared_buffers = 32MB\nautovacuum = off\nmax_parallel_workers = 4\n{settings}"),
    )
    .unwrap()
}

/// Starts PgBouncer in front of the server's database `postgres`. `pool` has lines of its settings.
pub fn start_pooler(server: &Cluster, pool: &str) -> (Pooler, Db) {
    let pooler = Pooler::start(server, "postgres", pool).unwrap();
    let conninfo = pooler.conninfo("shop");
    (pooler, Db { for_pgmi: conninfo.clone(), conninfo })
}

/// A source and a target. The publication is `pub` and the slot is `s`.
pub struct Pair {
    pub source: Db,
    pub target: Db,
    pub source_server: Cluster,
    pub target_server: Cluster,
    /// If the target is a Citus coordinator.
    pub workers: Vec<Cluster>,
    pub via: Via,
}

impl Pair {
    /// Runs `schema` on both sides.
    pub fn new(schema: &str) -> Self {
        Self::with("", schema)
    }

    /// As `new`, with settings for the source.
    pub fn with(settings: &str, schema: &str) -> Self {
        Self::of(start_cluster(Role::Source, settings), start_cluster(Role::Target, ""), schema)
    }

    /// As `with`, on a source that has no file of pgmi's.
    pub fn via(via: Via, settings: &str, schema: &str) -> Self {
        Self {
            via,
            ..Self::of(
                start_cluster(Role::Managed, settings),
                start_cluster(Role::Target, ""),
                schema,
            )
        }
    }

    pub fn plugin(&self) -> &'static str {
        if self.via == Via::Plugin { "pgmi_output" } else { "pgoutput" }
    }

    pub fn of(source_server: Cluster, target_server: Cluster, schema: &str) -> Self {
        let (source, target) =
            (Db::on(&source_server, "postgres"), Db::on(&target_server, "postgres"));
        let pair =
            Self { source, target, source_server, target_server, workers: Vec::new(), via: *VIA };
        pair.both(schema);
        pair
    }

    /// The tables are published, and the slot exists.
    pub fn streaming(schema: &str) -> Self {
        Self::streaming_with("", schema)
    }

    pub fn streaming_with(settings: &str, schema: &str) -> Self {
        let pair = Self::with(settings, schema);
        pair.publish();
        pair.create_slot();
        pair
    }

    pub fn major(&self) -> u32 {
        self.source_server.install.major
    }

    /// Leaves out the lines that end in `-- from N` or `-- before N`, unless the source is of such a version.
    pub fn for_version(&self, lines: &str) -> String {
        let applies = |line: &&str| {
            let version = |words: &str| {
                line.rsplit_once(words).and_then(|(_, major)| major.trim().parse::<u32>().ok())
            };
            version("-- from ").is_none_or(|major| self.major() >= major)
                && version("-- before ").is_none_or(|major| self.major() < major)
        };
        lines.lines().filter(applies).collect::<Vec<_>>().join("\n")
    }

    /// The end of a CREATE PUBLICATION, for a source that has the option.
    pub fn with_via_root(&self, via_root: bool) -> &'static str {
        if via_root && self.major() >= 13 { "WITH (publish_via_partition_root)" } else { "" }
    }

    /// The flag for a cutover, if the source is new enough for a way back.
    pub fn reverse_flag(&self) -> &'static str {
        if self.major() >= 14 { "--reverse" } else { "" }
    }

    /// Whether the source is at least of this version. If not, the test counts as skipped.
    pub fn needs(&self, major: u32) -> bool {
        if self.major() < major {
            skip(&format!("it needs PostgreSQL {major}"));
        }
        self.major() >= major
    }

    pub fn has_icu(&self) -> bool {
        // From 16 on, the ICU collation "unicode" is in the catalog even of a server without ICU.
        let has_icu = [&self.source, &self.target]
            .iter()
            .all(|db| db.count("pg_collation WHERE collname = 'und-x-icu'") > 0);
        if !has_icu {
            skip("its part on ICU collations needs servers with ICU");
        }
        has_icu
    }

    #[track_caller]
    pub fn assert_no_crash(&self) {
        for server in self.target_nodes().chain([&self.source_server]) {
            let log = server.log();
            let crash = log
                .lines()
                .find(|line| line.contains("terminated by signal") || line.contains("PANIC"));
            assert_eq!(crash, None);
        }
    }

    pub fn both(&self, statements: &str) {
        self.source.sql(statements);
        self.target.sql(statements);
    }

    /// Publishes by name every table that exists, and installs the extension.
    pub fn publish(&self) {
        let tables = self.source.tables().join(", ");
        self.publish_as(&if tables.is_empty() { tables } else { format!("FOR TABLE {tables}") });
    }

    pub fn publish_as(&self, what: &str) {
        self.source.sql(&format!("CREATE PUBLICATION pub {what}"));
        self.create_extension();
    }

    pub fn create_extension(&self) {
        if self.via == Via::Plugin {
            self.source.sql("CREATE EXTENSION IF NOT EXISTS pgmi_output");
        }
    }

    pub fn create_slot(&self) {
        self.source
            .sql(&format!("SELECT pg_create_logical_replication_slot('s', '{}')", self.plugin()));
    }

    /// Has pgmi reach a database through a link from now on.
    pub fn link(server: &Cluster, database: &mut Db) -> Link {
        Self::delayed_link(server, database, Duration::ZERO)
    }

    pub fn delayed_link(server: &Cluster, database: &mut Db, round_trip: Duration) -> Link {
        let link =
            Link::to("127.0.0.1", server.port, Shape { round_trip, ..Shape::default() }).unwrap();
        database.for_pgmi =
            database.conninfo.replace(&server.port.to_string(), &link.port.to_string());
        link
    }

    /// The client, with arguments that are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        self.command_from("release", arguments)
    }

    pub fn command_from(&self, build: &str, arguments: &str) -> Command {
        self.command_at(&target_dir().join(build).join("pgmi"), arguments)
    }

    pub fn command_at(&self, program: &Path, arguments: &str) -> Command {
        let mut command = Command::new(program);
        let path = format!(
            "{}:{}:{}",
            self.source_server.install.bin_dir.display(),
            self.target_server.install.bin_dir.display(),
            std::env::var("PATH").unwrap()
        );
        command.args(arguments.split_whitespace()).env("PATH", path).env("PGMI_SLOT", "s");
        command.env("PGMI_SOURCE", &self.source.for_pgmi).env("PGMI_TARGET", &self.target.for_pgmi);
        if self.via != Via::Plugin {
            command.env("PGMI_PLUGIN", "pgoutput");
        }
        if self.via == Via::Relay {
            command.env("PGMI_RELAY", relay_command());
        }
        command
    }

    pub fn pgmi(&self, arguments: &str) -> Output {
        Process::spawn(&mut self.command(arguments)).wait()
    }

    #[track_caller]
    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.pgmi("status --json").succeeded().stdout).unwrap()
    }

    /// The client that has failure points, with these set.
    pub fn failing(&self, points: &str, arguments: &str) -> Process {
        Process::spawn(self.command_from("failpoints", arguments).env("FAILPOINTS", points))
    }

    /// As `failing`, with its debug log, and with prefetch on whatever the disk.
    pub fn prefetching(&self, arguments: &str) -> Process {
        Process::spawn(
            self.command_from("failpoints", arguments)
                .env("FAILPOINTS", "prefetch=return")
                .env("PGMI_LOG", "pgmi=debug"),
        )
    }

    /// As `failing`, once it has suspended itself at this point of a cutover.
    #[track_caller]
    pub fn suspended_at(&self, phase: &str, arguments: &str) -> Process {
        let mut process = self.failing(&format!("cutover-{phase}=1*return(stop)"), arguments);
        let status = format!("/proc/{}/status", process.pid());
        wait(phase, || {
            assert!(process.is_running(), "{phase} was not reached: {}", process.log());
            std::fs::read_to_string(&status).unwrap().contains("T (stopped)")
        });
        process
    }

    /// The client with the servers swapped, for this slot.
    pub fn swapped(&self, slot: &str, arguments: &str) -> Process {
        let mut command = self.command(arguments);
        command.env("PGMI_SOURCE", &self.target.for_pgmi).env("PGMI_TARGET", &self.source.for_pgmi);
        Process::spawn(command.env("PGMI_SLOT", slot))
    }

    /// `pgmi run --until now`.
    pub fn run(&self, flags: &str) -> Output {
        self.pgmi(&format!("run --publication pub --until now {flags}"))
    }

    /// Applies the slot's backlog, and demands success.
    #[track_caller]
    pub fn catch_up(&self) -> Output {
        self.run("--no-copy").succeeded()
    }

    /// `pgmi run` in the background, with its metrics served.
    pub fn spawn(&self, flags: &str) -> Process {
        Process::spawn(
            &mut self.command(&format!("run --publication pub --metrics 127.0.0.1:0 {flags}")),
        )
    }

    /// As `spawn`, once the copy is over and the stream has begun.
    #[track_caller]
    pub fn start(&self, flags: &str) -> Process {
        let mut client = self.spawn(flags);
        client.wait_for_log("streaming from");
        client
    }

    /// Waits until a running client has applied all that has committed, and copied the tables it knows.
    #[track_caller]
    pub fn settle(&self) {
        self.settle_stream();
        self.target.wait_for(
            "NOT EXISTS (SELECT FROM pgmi.table_state t WHERE slot = 's' AND state <> 'ready' \
             AND to_json(t)->>'is_published' IS DISTINCT FROM 'false')",
        );
    }

    /// As `settle`, but it fails at once if the client stops.
    #[track_caller]
    pub fn settle_or_exit(&self, client: &mut Process) {
        let mark = self.source.value("SELECT pg_logical_emit_message(true, 'pgmi', '')");
        let is_settled = format!(
            "SELECT lsn >= '{mark}' AND NOT EXISTS (SELECT FROM pgmi.table_state WHERE state <> 'ready' AND is_published) \
             FROM pgmi.subscription"
        );
        let mut session = self.target.session();
        wait("the client to settle", || !client.is_running() || session.value(&is_settled) == "t");
        assert!(client.is_running());
    }

    /// As `settle`, but changes may wait in the queue.
    #[track_caller]
    pub fn settle_stream(&self) {
        let mark = self.source.value("SELECT pg_logical_emit_message(true, 'pgmi', '')");
        self.target
            .wait_for(&format!("(SELECT lsn >= '{mark}' FROM pgmi.subscription WHERE slot = 's')"));
    }

    /// Every table of the source has the same rows on the target.
    #[track_caller]
    pub fn assert_equal(&self) {
        let tables = self.source.tables();
        assert!(!tables.is_empty());
        self.source.assert_same(&self.target, &tables);
    }

    /// What the slot holds, through the SQL interface, without consuming it.
    pub fn peek(&self, options: &str) -> Vec<u8> {
        let query = format!(
            "SELECT data FROM pg_logical_slot_peek_binary_changes('s', NULL, NULL, 'publication_names', 'pub' {options})"
        );
        self.source
            .session()
            .0
            .query(&query, &[])
            .unwrap()
            .iter()
            .flat_map(|row| row.get::<_, Vec<u8>>(0))
            .collect()
    }
}

pub fn messages(stream: &[u8]) -> Vec<Message> {
    let mut decoder = Decoder::new();
    decoder.push(stream);
    let messages = std::iter::from_fn(|| decoder.next_message().unwrap()).collect();
    decoder.finish().unwrap();
    messages
}

pub fn batches(stream: &[u8]) -> Vec<Batch> {
    let batch = |message| {
        if let Message::Change(Change::Batch(batch)) = message { Some(batch) } else { None }
    };
    messages(stream).into_iter().filter_map(batch).collect()
}

/// The seeds of a differential test. Each is printed as its turn comes, so that a failure shows it.
pub fn seeds(default: u64) -> impl Iterator<Item = u64> {
    let first = setting("PGMI_FIRST_SEED", 0);
    (first..first + setting("PGMI_SEEDS", default)).inspect(|seed| eprintln!("seed {seed}"))
}

/// A number from the environment, for the long runs of the seeded tests.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}
