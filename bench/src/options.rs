//! The benchmark's command line.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::choices::{Disk, Peer, Profile, SERVER_SHAPES, Scenario};
use crate::traffic::{self, Traffic};

use crate::workload::{Csv, GENERATED, Workload};

/// Measures pgmi beside its peers in one run, and checks that every copy is equal
#[derive(Parser)]
#[command(
    name = "pgmi-bench",
    args_override_self = true,
    after_help = "\
Examples:
  make bench ARGS='--workloads narrow,lineitem --links loopback,intercontinental --peers all'
  make bench ARGS='--table flights.sql --csv flights.csv.gz --header --null NA'"
)]
pub struct Options {
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "catch-up,first-copy")]
    pub scenarios: Vec<Scenario>,
    /// The generated tables [default: all]
    #[arg(long, value_delimiter = ',', value_parser = GENERATED.map(|(name, _)| name), conflicts_with = "csv")]
    workloads: Vec<String>,
    /// Rows of each generated table
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    pub rows: u64,
    /// Also measure each generated table with this many times the rows
    #[arg(long, value_name = "TIMES", value_parser = clap::value_parser!(u64).range(2..=1000))]
    larger: Option<u64>,
    /// The shapes of the traffic and large-tables scenarios [default: all]
    #[arg(long, value_delimiter = ',', value_parser = traffic::names())]
    shapes: Vec<String>,
    /// The shapes of the server scenario [default: all]
    #[arg(long, value_delimiter = ',', value_parser = SERVER_SHAPES)]
    pub server_shapes: Vec<String>,
    /// The size of each such shape: about this many rows, and as many changes
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(100..=1_000_000))]
    pub changes: u64,
    /// Transactions of the pgbench and steady scenarios
    #[arg(long, default_value_t = 50_000)]
    pub transactions: u64,
    /// The scale of the pgbench scenario
    #[arg(long, default_value_t = 5)]
    pub scale: u32,
    /// The links between the servers
    #[arg(long, value_delimiter = ',', default_value = "loopback")]
    pub links: Vec<Profile>,
    /// Put pgmi at the source's end of the link, as for a managed target
    #[arg(long, conflicts_with = "citus")]
    pub far_target: bool,
    /// The target's storage
    #[arg(long, default_value = "cached", conflicts_with_all = ["source", "citus"])]
    pub disk: Disk,
    /// Who takes part
    #[arg(long, value_delimiter = ',', default_value = "floor,native,pgmi")]
    peers: Vec<Peer>,
    /// Timed runs; the report gives their median and range
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    pub runs: u64,
    /// On loopback, leave out the untimed run that counts wire bytes
    #[arg(long)]
    pub no_bytes: bool,
    /// Before each first copy by pgmi, run pgmi check and report its forecast
    #[arg(long)]
    pub forecast: bool,
    /// The price of egress, per GB
    #[arg(long, default_value_t = 0.02)]
    pub egress_price: f64,
    /// Write results.json, results.md and SVG charts into this directory
    #[arg(long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// The pgmi to measure [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    pub pgmi: Option<PathBuf>,
    /// The target directory of an earlier release, after make build in its tree
    #[arg(long, value_name = "DIR", conflicts_with = "source")]
    pub release: Option<PathBuf>,
    /// Make the target a Citus cluster with two workers, from CITUS_PG_CONFIG; a table is distributed by its first column
    #[arg(long, conflicts_with = "source")]
    pub citus: bool,
    /// Print only time, wire bytes and target WAL, side by side
    #[arg(long)]
    pub demo: bool,
    #[command(flatten)]
    pub csv: Csv,
    /// Your own source, as a superuser; only databases and slots named pgmi_bench_* are touched
    #[arg(long, value_name = "CONNINFO", requires = "target", help_heading = "Your own servers")]
    pub source: Option<String>,
    /// Your own target, as a superuser; run the benchmark on its host
    #[arg(long, value_name = "CONNINFO", requires = "source", help_heading = "Your own servers")]
    pub target: Option<String>,
}

impl Options {
    pub fn workloads(&self) -> Result<Vec<Workload>> {
        if let Some(table) = &self.csv.table {
            return Ok(vec![Workload::from_files(table, &self.csv)?]);
        }
        let is_chosen =
            |name: &str| self.workloads.is_empty() || self.workloads.iter().any(|w| w == name);
        let chosen = GENERATED.into_iter().filter(|(name, _)| is_chosen(name));
        let sizes = |(name, sql): (&str, &str)| {
            let larger = self.larger.map(|times| {
                Workload::generated(
                    &format!("{name}_x{times}"),
                    sql,
                    self.rows.saturating_mul(times),
                )
            });
            [Workload::generated(name, sql, self.rows)].into_iter().chain(larger)
        };
        Ok(chosen.flat_map(sizes).collect())
    }

    pub fn shapes(&self) -> Vec<Traffic> {
        let is_chosen = |shape: &Traffic| {
            self.shapes.is_empty() || self.shapes.iter().any(|name| name == shape.name)
        };
        Traffic::all(self.changes, self.rows).filter(is_chosen).collect()
    }

    pub fn peers(&self) -> Vec<Peer> {
        let is_chosen = |peer: &Peer| self.peers.contains(&Peer::All) || self.peers.contains(peer);
        Peer::value_variants()
            .iter()
            .copied()
            .filter(|peer| *peer != Peer::All && is_chosen(peer))
            .collect()
    }
}
