//! The scenarios, peers and links that the command line chooses from.

use std::time::Duration;

use clap::ValueEnum;
use pgmi_harness::Shape;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Scenario {
    /// Apply a bulk load that waits in the slot
    CatchUp,
    /// Copy a table that already has its rows
    FirstCopy,
    /// Follow a bulk load as it runs; the time is from the source's commit to the target's
    Live,
    /// Apply a TRUNCATE and a bulk load in one transaction
    Reload,
    /// Apply a backlog of each shape of ordinary traffic
    Traffic,
    /// Apply random changes to a few rows of large tables; meant for --disk
    LargeTables,
    /// Apply small transactions to tables whose indexes sleep, which simulates a target with many cores
    SlowIndex,
    /// Follow 1,500 pgbench transactions a second; the time is their median delay
    Steady,
    /// Move a database with a large table and 200 small ones: schema, rows, indexes, foreign keys and statistics
    Move,
    /// Apply an UPDATE of every row of bench_copy and of payments
    Update,
    /// Apply a DELETE of every row of bench_copy
    Delete,
    /// Apply a backlog of pgbench's small transactions
    Pgbench,
    /// The median delay of a lone transaction on an idle stream
    Latency,
    /// The time that the capture of --ddl adds to a statement on the source
    DdlCapture,
    /// As catch-up, and then time a standby's catch-up and the target's crash recovery
    Recovery,
    /// How long a writer is paused by cutover --fence --reverse
    Cutover,
    /// The longest wait of a client behind PgBouncer in a cutover, with a materialized view that takes 5 s to refresh
    Pooler,
    /// How long a writer is paused while a whole server moves, and the client's memory
    Server,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Peer {
    /// One local binary COPY of the same rows
    Floor,
    /// A subscription with binary = false and streaming = off
    PlainNative,
    /// The fastest subscription: binary = true, and streaming = parallel (on before 16)
    Native,
    /// pglogical with batched inserts, where it is installed
    Pglogical,
    /// pg_dump and pg_restore, each with 4 jobs, and then ANALYZE; for a whole server, pg_dumpall into psql
    PgRestore,
    /// pgcopydb clone, where it is installed
    Pgcopydb,
    /// pgmi with its defaults
    Pgmi,
    PgmiLz4,
    PgmiNone,
    /// pgmi with --apply-jobs 2 and --copy-jobs 2
    PgmiParallel,
    /// pgmi with --apply-jobs 4
    PgmiFourJobs,
    /// pgmi with --prefetch-jobs 0
    PgmiNoPrefetch,
    /// pgmi with --plugin pgoutput
    Pgoutput,
    /// The same through pgmi relay, at the source's end of the link
    Relay,
    /// The client and the plugin in --release, where that is given
    Release,
    All,
}

impl Peer {
    /// Whether it is pgmi with nothing installed on the source.
    pub fn reads_pgoutput(self) -> bool {
        matches!(self, Self::Pgoutput | Self::Relay)
    }

    pub fn pgmi_arguments(self) -> Option<&'static [&'static str]> {
        match self {
            Self::Pgmi | Self::Release => Some(&[]),
            Self::Pgoutput | Self::Relay => Some(&["--plugin", "pgoutput"]),
            Self::PgmiFourJobs => Some(&["--apply-jobs", "4"]),
            Self::PgmiNoPrefetch => Some(&["--prefetch-jobs", "0"]),
            Self::PgmiLz4 => Some(&["--compression", "lz4"]),
            Self::PgmiNone => Some(&["--compression", "none"]),
            Self::PgmiParallel => Some(&["--apply-jobs", "2", "--copy-jobs", "2"]),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Profile {
    /// No delay and no cap
    Loopback,
    /// 2 ms, 1 Gbit/s
    SameRegion,
    /// 20 ms, 1 Gbit/s
    NextRegion,
    /// 30 ms, 500 Mbit/s
    CrossRegion,
    /// 80 ms, 200 Mbit/s
    Transatlantic,
    /// 140 ms, 50 Mbit/s
    Intercontinental,
}

impl Profile {
    pub fn shape(self) -> Shape {
        let (milliseconds, megabits) = match self {
            Self::Loopback => return Shape::default(),
            Self::SameRegion => (2, 1000),
            Self::NextRegion => (20, 1000),
            Self::CrossRegion => (30, 500),
            Self::Transatlantic => (80, 200),
            Self::Intercontinental => (140, 50),
        };
        Shape {
            round_trip: Duration::from_millis(milliseconds),
            bits_per_second: Some(megabits * 1_000_000),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Disk {
    /// 1 GB of buffers, which hold every table
    Cached,
    /// 32 MB of buffers, and the operating system's cache behind them
    SmallBuffers,
    /// 64 MB of buffers, and a simulated disk that takes 0.5 ms for each read
    Simulated,
    /// 64 MB of buffers, and this machine's disk with no cache in front of it; it needs PostgreSQL 16
    Direct,
}

impl Disk {
    pub fn settings(self) -> &'static str {
        match self {
            Self::Cached => "",
            Self::SmallBuffers => "shared_buffers = 32MB",
            Self::Simulated => "shared_buffers = 64MB",
            Self::Direct => "shared_buffers = 64MB\ndebug_io_direct = data",
        }
    }
}

/// The name by which the command line knows a value.
pub fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub const SERVER_SHAPES: [&str; 5] =
    ["one-database", "fifty-databases", "large-objects", "unlogged", "unlogged-all-changed"];
