//! The runs that one case takes, and their figures.

use anyhow::Result;
use indicatif::ProgressBar;
use pgmi_harness::Shape;

use crate::choices::{Peer, Profile, Scenario, name_of};
use crate::report::{Figure, Measured};
use crate::run::{LONE_TRANSACTIONS, Run};
use crate::scenario::Case;
use crate::servers::Servers;

impl Case<'_> {
    /// On loopback the proxy would cost the peers unequal CPU, so timed runs go around it, and an
    /// untimed first run counts the bytes and warms the servers up.
    fn passes(&self, link: Profile) -> Vec<(Option<Shape>, bool)> {
        let timed = (Some(link.shape()).filter(|_| link != Profile::Loopback), true);
        let counts = link == Profile::Loopback && !self.options.no_bytes && self.server.is_none();
        let counting = counts.then_some((Some(link.shape()), false));
        counting.into_iter().chain((0..self.options.runs).map(|_| timed)).collect()
    }

    /// A whole server moves between clusters of its own, with no proxy.
    fn links(&self) -> &[Profile] {
        if self.server.is_some() { &[Profile::Loopback] } else { &self.options.links }
    }

    pub fn steps(&self) -> u64 {
        self.links().iter().map(|&link| (self.passes(link).len() * self.peers.len()) as u64).sum()
    }

    pub fn measure(&self, servers: &mut Servers, bar: &ProgressBar) -> Result<Vec<Measured>> {
        let (scenario, workload) = (
            name_of(&self.scenario),
            self.traffic
                .map(|t| t.name)
                .or(self.server.map(|s| s.name))
                .unwrap_or(self.workload.map_or("", |w| &w.name)),
        );
        bar.set_message(format!("making the rows of {workload}"));
        let dump = self
            .workload
            .map(|w| w.dump(&mut servers.source.create_database()?.connect()?))
            .transpose()?;
        let rows = match self.scenario {
            _ if let Some(traffic) = self.traffic => traffic.size,
            _ if let Some(server) = self.server => server.size,
            Scenario::Latency => LONE_TRANSACTIONS as u64,
            _ => dump.as_ref().map_or(self.options.transactions, |dump| dump.rows),
        };
        let mut results = Vec::new();
        for &link in self.links() {
            let mut samples = vec![Vec::new(); self.peers.len()];
            for (first, (shape, is_timed)) in (0..self.peers.len()).cycle().zip(self.passes(link)) {
                let run = Run { case: self, dump: dump.as_ref(), shape, first };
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
