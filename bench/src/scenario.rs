//! Which peers take part in each scenario, and on which workloads.

use crate::choices::{Peer, Scenario};
use crate::options::Options;
use crate::servers::Servers;
use crate::workload::Workload;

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
                Peer::Release => options.release.is_some(),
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
}
