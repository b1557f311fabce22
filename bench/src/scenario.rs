//! What is measured: the scenarios, and the runs that each takes.

use anyhow::Result;
use clap::ValueEnum;
use indicatif::ProgressBar;
use pgmi_harness::Shape;

use crate::options::{Options, Profile, name_of};
use crate::peer::Peer;
use crate::report::{Figure, Measured};
use crate::run::{LONE_TRANSACTIONS, Run};
use crate::servers::Servers;
use crate::workload::Workload;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Scenario {
    /// Apply a bulk load that waits in the slot
    CatchUp,
    /// Copy a table that already has its rows
    FirstCopy,
    /// Follow a bulk load as it runs; the time is from the source's commit to the target's
    Live,
    /// Apply an UPDATE of every row of bench_copy
    Update,
    /// Apply a DELETE of every row of bench_copy
    Delete,
    /// Apply a backlog of pgbench's small transactions
    Pgbench,
    /// The median delay of a lone transaction on an idle stream
    Latency,
    /// As catch-up, and then time a standby's catch-up and the target's crash recovery
    Recovery,
}

/// One scenario on one workload.
pub struct Case<'a> {
    pub scenario: Scenario,
    pub workload: Option<&'a Workload>,
    pub peers: Vec<Peer>,
    pub options: &'a Options,
}

impl<'a> Case<'a> {
    pub fn plan(options: &'a Options, workloads: &'a [Workload], servers: &Servers) -> Vec<Self> {
        use Scenario::*;
        let mut cases = Vec::new();
        for &scenario in &options.scenarios {
            let takes_part = |peer: &Peer| match peer {
                _ if scenario == Recovery && servers.target.cluster.is_none() => false,
                Peer::Floor => matches!(scenario, CatchUp | FirstCopy | Recovery),
                Peer::Pglogical => servers.has_pglogical && scenario == CatchUp,
                Peer::PgmiParallel => matches!(scenario, CatchUp | Live),
                _ => true,
            };
            let peers: Vec<Peer> = options.peers().into_iter().filter(takes_part).collect();
            let chosen: Vec<Option<&Workload>> = match scenario {
                _ if peers.is_empty() => vec![],
                Pgbench | Latency => vec![None],
                Update | Delete => {
                    workloads.iter().filter(|w| w.name == "bench_copy").map(Some).collect()
                }
                _ => workloads.iter().map(Some).collect(),
            };
            cases.extend(chosen.into_iter().map(|workload| Self {
                scenario,
                workload,
                peers: peers.clone(),
                options,
            }));
        }
        cases
    }

    /// On loopback the proxy would cost the peers unequal CPU, so timed runs go around it, and an
    /// untimed first run counts the bytes and warms the servers up.
    fn passes(&self, link: Profile) -> Vec<(Option<Shape>, bool)> {
        let timed = (Some(link.shape()).filter(|_| link != Profile::Loopback), true);
        let counts = link == Profile::Loopback && !self.options.no_bytes;
        let counting = counts.then_some((Some(link.shape()), false));
        counting.into_iter().chain((0..self.options.runs).map(|_| timed)).collect()
    }

    pub fn steps(&self) -> u64 {
        self.options
            .links
            .iter()
            .map(|&link| (self.passes(link).len() * self.peers.len()) as u64)
            .sum()
    }

    pub fn measure(&self, servers: &mut Servers, bar: &ProgressBar) -> Result<Vec<Measured>> {
        let (scenario, workload) = (name_of(&self.scenario), self.workload.map_or("", |w| &w.name));
        bar.set_message(format!("making the rows of {workload}"));
        let dump = self
            .workload
            .map(|w| w.dump(&mut servers.source.create_database()?.connect()?))
            .transpose()?;
        let rows = match self.scenario {
            Scenario::Latency => LONE_TRANSACTIONS as u64,
            _ => dump.as_ref().map_or(self.options.transactions, |dump| dump.rows),
        };
        let mut results = Vec::new();
        for &link in &self.options.links {
            let mut samples = vec![Vec::new(); self.peers.len()];
            for (shape, is_timed) in self.passes(link) {
                let run = Run { case: self, dump: dump.as_ref(), shape };
                let announce = |peer: Peer| {
                    let step =
                        format!("{scenario} {workload} on {}: {}", name_of(&link), name_of(&peer));
                    if bar.is_hidden() {
                        eprintln!("{step}");
                    }
                    bar.set_message(step);
                    bar.inc(1);
                };
                for (mut sample, samples) in
                    run.run(servers, announce)?.into_iter().zip(&mut samples)
                {
                    sample.retain(|(figure, _)| is_timed || *figure == Figure::WireBytes);
                    samples.push(sample);
                }
            }
            results.extend(self.peers.iter().zip(samples).map(|(peer, samples)| {
                Measured::new(
                    [&scenario, workload, &name_of(&link), &name_of(peer)],
                    rows,
                    &samples,
                    self.options,
                )
            }));
        }
        Ok(results)
    }
}
