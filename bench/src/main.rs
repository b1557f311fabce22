//! The demo and the cross-region benchmark. `docs/benchmarks.md` explains the method.

mod charts;
mod choices;
mod cutover;
mod ddl_capture;
mod interrupt;
mod measure;
mod meter;
mod options;
mod peer;
mod relay_link;
mod report;
mod run;
mod scenario;
mod servers;
mod traffic;
mod usage;
mod whole_database;
mod whole_server;
mod workload;

use anyhow::Result;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use choices::Peer;
use options::Options;
use report::Report;
use scenario::Case;
use servers::Servers;

fn main() -> Result<()> {
    if let [_, word, port] = &std::env::args().collect::<Vec<_>>()[..]
        && word == relay_link::CONNECT
    {
        return relay_link::connect(port.parse()?);
    }
    let options = Options::parse();
    interrupt::listen()?;
    let workloads = options.workloads()?;
    let mut servers = Servers::open(&options)?;
    if options.peers().contains(&Peer::Pglogical) && !servers.has_pglogical {
        eprintln!(
            "pglogical is left out: it needs throwaway servers that have it, as Debian's do with postgresql-N-pglogical"
        );
    }
    let mut report = Report::new(&options, &servers)?;
    let shapes = options.shapes();
    let server_shapes = whole_server::ServerShape::chosen(&options);
    let cases = Case::plan(&options, &workloads, (&shapes, &server_shapes), &servers);
    anyhow::ensure!(
        !cases.is_empty(),
        "no chosen peer and workload takes part in the chosen scenarios"
    );
    let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len}  {eta} left  {wide_msg}")?;
    let bar = ProgressBar::new(cases.iter().map(|case| case.steps()).sum())
        .with_style(style.progress_chars("=> "));
    for case in &cases {
        report.results.extend(case.measure(&mut servers, &bar)?);
        if let Some(dir) = &options.output {
            report.write(dir)?;
            report.tables().try_for_each(|table| charts::draw(&table, dir))?;
        }
    }
    bar.finish_and_clear();
    println!("{}", if options.demo { report.demo() } else { report.markdown() });
    Ok(())
}
