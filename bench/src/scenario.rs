//! Which peers take part in each scenario, and on which workloads.

use crate::choices::{Peer, Scenario};
use crate::options::Options;
use crate::servers::Servers;
use crate::whole_server::ServerShape;
use crate::workload::Workload;
use crate::{traffic, whole_database};

/// One scenario on one workload.
pub struct Case<'a> {
    pub scenario: Scenario,
    pub workload: Option<&'a Workload>,
    pub traffic: Option<&'a traffic::Traffic>,
    pub server: Option<&'a ServerShape>,
    pub peers: Vec<Peer>,
    pub options: &'a Options,
}

impl<'a> Case<'a> {
    pub fn plan(
        options: &'a Options,
        workloads: &'a [Workload],
        (shapes, server_shapes): (&'a [traffic::Traffic], &'a [ServerShape]),
        servers: &Servers,
    ) -> Vec<Self> {
        use Scenario::*;
        let mut cases = Vec::new();
        for &scenario in &options.scenarios {
            let takes_part = |peer: &Peer| match peer {
                _ if scenario == Recovery && servers.target.cluster.is_none() => false,
                _ if !servers.has_plugin
                    && peer.pgmi_arguments().is_some()
                    && !peer.reads_pgoutput() =>
                {
                    false
                }
                // Native replication cannot write to a distributed table.
                _ if options.citus
                    && (!matches!(scenario, CatchUp | FirstCopy | Update | Delete)
                        || matches!(peer, Peer::Native | Peer::PlainNative)) =>
                {
                    false
                }
                _ if matches!(scenario, Pooler | Server)
                    && (servers.source.cluster.is_none() || servers.target.cluster.is_none()) =>
                {
                    false
                }
                _ if matches!(scenario, Cutover | Pooler) => {
                    matches!(peer, Peer::Pgmi | Peer::Pgoutput | Peer::Relay)
                }
                _ if scenario == Server => {
                    matches!(peer, Peer::PgRestore | Peer::Pgmi | Peer::Pgoutput)
                }
                _ if scenario == DdlCapture => *peer == Peer::Pgmi,
                Peer::PgRestore => scenario == Move,
                Peer::Pgcopydb => scenario == Move && whole_database::has_pgcopydb(),
                Peer::Floor => matches!(scenario, CatchUp | FirstCopy | Reload | Recovery),
                Peer::Pglogical => {
                    servers.has_pglogical
                        && matches!(scenario, CatchUp | Pgbench | Steady | Traffic | LargeTables)
                }
                Peer::PgmiParallel => {
                    matches!(scenario, CatchUp | FirstCopy | Live | Update | Delete)
                }
                Peer::PgmiFourJobs => matches!(scenario, Traffic | SlowIndex),
                Peer::Release => options.release.is_some(),
                _ => true,
            };
            let peers: Vec<Peer> = options.peers().into_iter().filter(takes_part).collect();
            let shapes: Vec<&traffic::Traffic> =
                shapes.iter().filter(|shape| shape.scenario == scenario).collect();
            let chosen: Vec<Option<&Workload>> = match scenario {
                _ if peers.is_empty() => vec![],
                Pgbench | Latency | Steady | DdlCapture => vec![None],
                Traffic | LargeTables | SlowIndex => vec![None; shapes.len()],
                Server => vec![None; server_shapes.len()],
                CatchUp => workloads.iter().map(Some).collect(),
                Update => workloads.iter().filter(|w| w.update().is_some()).map(Some).collect(),
                Delete => workloads.iter().filter(|w| w.name == "bench_copy").map(Some).collect(),
                _ => workloads.iter().filter(|w| !w.starts_with_rows()).map(Some).collect(),
            };
            cases.extend(chosen.into_iter().enumerate().map(|(at, workload)| Self {
                scenario,
                workload,
                traffic: shapes.get(at).copied(),
                server: server_shapes.get(at).filter(|_| scenario == Server),
                peers: peers.clone(),
                options,
            }));
        }
        cases
    }
}
