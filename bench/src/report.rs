//! The figures of a benchmark run, as JSON and as Markdown.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::choices::name_of;
use crate::options::Options;
use crate::servers::{Server, Servers, value};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    Seconds,
    WireBytes,
    EgressCost,
    WalBytes,
    WalRecords,
    SourceCpu,
    ClientCpu,
    TargetCpu,
    SourceMemory,
    ClientMemory,
    TargetMemory,
    RecoverySeconds,
    StandbySeconds,
    ForecastLow,
    ForecastHigh,
}

/// What one run of one peer gave.
pub type Sample = Vec<(Figure, f64)>;

#[derive(Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

#[derive(Serialize)]
pub struct Measured {
    pub scenario: String,
    pub workload: String,
    pub link: String,
    pub peer: String,
    pub rows: u64,
    pub figures: BTreeMap<Figure, Spread>,
}

impl Measured {
    pub fn new(
        [scenario, workload, link, peer]: [&str; 4],
        rows: u64,
        samples: &[Sample],
        options: &Options,
    ) -> Self {
        let mut values: BTreeMap<Figure, Vec<f64>> = BTreeMap::new();
        for &(figure, value) in samples.iter().flatten() {
            values.entry(figure).or_default().push(value);
            if figure == Figure::WireBytes {
                values
                    .entry(Figure::EgressCost)
                    .or_default()
                    .push(value / 1e9 * options.egress_price);
            }
        }
        let spread = |(figure, mut values): (Figure, Vec<f64>)| {
            values.sort_by(f64::total_cmp);
            let last = values.len() - 1;
            let median = (values[last / 2] + values[last.div_ceil(2)]) / 2.0;
            (figure, Spread { median, min: values[0], max: values[last] })
        };
        let figures = values.into_iter().map(spread).collect();
        Self {
            scenario: scenario.into(),
            workload: workload.into(),
            link: link.into(),
            peer: peer.into(),
            rows,
            figures,
        }
    }

    pub fn median(&self, figure: Figure) -> Option<f64> {
        self.figures.get(&figure).map(|spread| spread.median)
    }

    pub fn per_row(&self, figure: Figure) -> Option<f64> {
        Some(self.median(figure)? / self.rows as f64)
    }

    pub fn is_beside(&self, other: &Self) -> bool {
        (&self.scenario, &self.workload, &self.link)
            == (&other.scenario, &other.workload, &other.link)
    }
}

#[derive(Serialize)]
pub struct Report {
    command: String,
    source: String,
    target: String,
    processor: String,
    cores: usize,
    runs: u64,
    disk: String,
    far_target: bool,
    egress_price_per_gb: f64,
    pub results: Vec<Measured>,
}

fn show(value: Option<f64>, digits: usize) -> String {
    value.map_or("-".into(), |value| format!("{value:.digits$}"))
}

impl Report {
    pub fn new(options: &Options, servers: &Servers) -> Result<Self> {
        let version =
            |server: &Server| value(&mut server.admin()?, "SELECT split_part(version(), ' ', 2)");
        let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let processor =
            processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        // A connection string may hold a password.
        let arguments = std::env::args().skip(1).filter(|_| options.source.is_none());
        Ok(Self {
            command: arguments.collect::<Vec<_>>().join(" "),
            source: version(&servers.source)?,
            target: version(&servers.target)?,
            processor: processor.map_or("unknown", |(_, name)| name).into(),
            cores: std::thread::available_parallelism()?.get(),
            runs: options.runs,
            disk: name_of(&options.disk),
            far_target: options.far_target,
            egress_price_per_gb: options.egress_price,
            results: Vec::new(),
        })
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        fs::create_dir_all(dir)?;
        fs::write(dir.join("results.json"), serde_json::to_string_pretty(self)?)?;
        fs::write(dir.join("results.md"), self.markdown())?;
        Ok(())
    }

    /// The results, by scenario and link.
    pub fn tables(&self) -> impl Iterator<Item = Vec<&Measured>> {
        let mut tables: Vec<Vec<&Measured>> = Vec::new();
        for result in &self.results {
            match tables
                .iter_mut()
                .find(|t| (&t[0].scenario, &t[0].link) == (&result.scenario, &result.link))
            {
                Some(table) => table.push(result),
                None => tables.push(vec![result]),
            }
        }
        tables.into_iter()
    }

    /// `result`'s figure over that of another peer in the same run.
    fn ratio(&self, result: &Measured, peer: &str, figure: Figure) -> Option<f64> {
        let other =
            self.results.iter().find(|other| other.is_beside(result) && other.peer == peer)?;
        Some(result.median(figure)? / other.median(figure)?)
    }

    fn cpu_over_native(&self, result: &Measured) -> Option<f64> {
        let cpu = |of: &Measured| {
            Some(of.median(Figure::TargetCpu)? + of.median(Figure::ClientCpu).unwrap_or(0.0))
        };
        let native =
            self.results.iter().find(|other| other.is_beside(result) && other.peer == "native")?;
        Some(cpu(result)? / cpu(native)?)
    }

    fn cells(&self, result: &Measured) -> Vec<(&'static str, String)> {
        use Figure::*;
        let digits = if ["latency", "steady", "ddl-capture"].contains(&result.scenario.as_str()) {
            5
        } else {
            2
        };
        let time = |figure: Figure| {
            let shown = |s: &Spread| {
                format!("{:.digits$} ({:.digits$} to {:.digits$})", s.median, s.min, s.max)
            };
            result.figures.get(&figure).map_or("-".into(), shown)
        };
        let sides = |figures: [Figure; 3], digits: usize| {
            figures.map(|f| show(result.median(f), digits)).join(" / ")
        };
        vec![
            (
                "Workload",
                if result.workload.is_empty() { "-".into() } else { result.workload.clone() },
            ),
            ("Rows", result.rows.to_string()),
            ("Peer", result.peer.clone()),
            ("Seconds", time(Seconds)),
            (
                "Forecast",
                result
                    .median(ForecastLow)
                    .zip(result.median(ForecastHigh))
                    .map_or("-".into(), |(low, high)| format!("{low:.2} to {high:.2}")),
            ),
            ("Faster than native", show(self.ratio(result, "native", Seconds).map(f64::recip), 2)),
            (
                "Faster than pg-restore",
                show(self.ratio(result, "pg-restore", Seconds).map(f64::recip), 2),
            ),
            ("Time over floor", show(self.ratio(result, "floor", Seconds), 2)),
            ("Wire B/row", show(result.per_row(WireBytes), 2)),
            ("Egress per 10⁹ rows", show(result.per_row(EgressCost).map(|cost| cost * 1e9), 2)),
            ("WAL B/row", show(result.per_row(WalBytes), 1)),
            ("WAL over floor", show(self.ratio(result, "floor", WalBytes), 3)),
            ("WAL records/row", show(result.per_row(WalRecords), 2)),
            ("CPU s", sides([SourceCpu, ClientCpu, TargetCpu], 2)),
            (
                "Client and target CPU over native",
                show(self.cpu_over_native(result).filter(|_| result.scenario == "steady"), 2),
            ),
            ("Peak MB", sides([SourceMemory, ClientMemory, TargetMemory], 0)),
            ("Crash recovery s", time(RecoverySeconds)),
            ("Standby s", time(StandbySeconds)),
        ]
    }

    pub fn markdown(&self) -> String {
        let Self { source, target, processor, cores, runs, egress_price_per_gb: price, .. } = self;
        let mut out = format!(
            "PostgreSQL {source} into {target}, on {cores} cores of {processor}. Times are the median and range of \
             {runs} run(s). CPU and memory are source / client / target. Egress costs {price} per GB. \
             Every run ended with equal tables.\n"
        );
        let _ = writeln!(
            out,
            "The target's disk is {}, and pgmi runs beside the {}.",
            self.disk,
            if self.far_target { "source" } else { "target" }
        );
        for table in self.tables() {
            let rows: Vec<_> = table.iter().map(|result| self.cells(result)).collect();
            let used: Vec<usize> =
                (0..rows[0].len()).filter(|&at| rows.iter().any(|row| row[at].1 != "-")).collect();
            let line = |cell: &dyn Fn(usize) -> String| {
                format!("| {} |\n", used.iter().map(|&at| cell(at)).collect::<Vec<_>>().join(" | "))
            };
            let _ = write!(out, "\n### {}, {}\n\n", table[0].scenario, table[0].link);
            out += &line(&|at| rows[0][at].0.into());
            out += &line(&|_| "---".into());
            rows.iter().for_each(|row| out += &line(&|at| row[at].1.clone()));
        }
        out
    }

    pub fn demo(&self) -> String {
        let mut out = String::new();
        for results in self.results.chunk_by(Measured::is_beside) {
            let Measured { workload, rows, .. } = &results[0];
            let _ = write!(
                out,
                "\n{rows} rows of {workload}, PostgreSQL {} into {}\n\n{:<16}",
                self.source, self.target, ""
            );
            results.iter().for_each(|result| out += &format!("{:>12}", result.peer));
            for (label, figure, unit) in [
                ("time, s", Figure::Seconds, 1.0),
                ("wire bytes, MB", Figure::WireBytes, 1e6),
                ("target WAL, MB", Figure::WalBytes, 1e6),
            ] {
                out += &format!("\n{label:<16}");
                results.iter().for_each(|r| {
                    out += &format!("{:>12}", show(r.median(figure).map(|v| v / unit), 2))
                });
            }
            out += "\n";
        }
        out + "\nEach target's table is equal to the source's, by row count and a hash of every row."
    }
}
