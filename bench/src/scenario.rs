//! Which peers take part in each scenario, and on which workloads.

use crate::choices::{Peer, Scenario};
use crate::options::Options;
use crate::servers::Servers;
use crate::traffic;
use crate::workload::Workload;

/// One scenario on one workload.
pub struct Case<'a> {
    pub scenario: Scenario,
    pub workload: Option<&'a Workload>,
    pub traffic: Option<&'a traffic::Traffic>,
    pub peers: Vec<Peer>,
    pub options: &'a Options,
}

impl<'a> Case<'a> {
    pub fn plan(
        options: &'a Options,
        workloads: &'a [Workload],
        shapes: &'a [traffic::Traffic],
        servers: &Servers,
    ) -> Vec<Self> {
        use Scenario::*;
        let mut cases = Vec::new();
        for &scenario in &options.scenarios {
            let takes_part = |peer: &Peer| match peer {
                _ if scenario == Recovery && servers.target.cluster.is_none() => false,
                // Native replication cannot write to a distributed table.
                _ if options.citus
                    && (!matches!(scenario, CatchUp | FirstCopy | Update | Delete)
                        || matches!(peer, Peer::Native | Peer::PlainNative)) =>
                {
                    false
                }
                _ if scenario == Pooler
                    && (servers.source.cluster.is_none() || servers.target.cluster.is_none()) =>
                {
                    false
                }
                _ if matches!(scenario, Cutover | Pooler) => {
                    matches!(peer, Peer::Pgmi | Peer::Pgoutput | Peer::Relay)
                }
                Peer::Floor => matches!(scenario, CatchUp | FirstCopy | Reload | Recovery),
                Peer::Pglogical => servers.has_pglogical && scenario == CatchUp,
                Peer::PgmiParallel => {
                    matches!(scenario, CatchUp | FirstCopy | Live | Update | Delete)
                }
                Peer::Release => options.release.is_some(),
                _ => true,
            };
            let peers: Vec<Peer> = options.peers().into_iter().filter(takes_part).collect();
            let chosen: Vec<Option<&Workload>> = match scenario {
                _ if peers.is_empty() => vec![],
                Pgbench | Latency => vec![None],
                Traffic => vec![None; shapes.len()],
                Update => workloads.iter().filter(|w| w.update().is_some()).map(Some).collect(),
                Delete => workloads.iter().filter(|w| w.name == "bench_copy").map(Some).collect(),
                _ => workloads.iter().map(Some).collect(),
            };
            cases.extend(chosen.into_iter().enumerate().map(|(at, workload)| Self {
                scenario,
                workload,
                traffic: shapes.get(at).filter(|_| scenario == Traffic),
                peers: peers.clone(),
                options,
            }));
        }
        cases
    }
}
