//! Comparing many tables at one point: small ones share a round trip, and jobs work side by side.

use std::ops::Range;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};
use indicatif::HumanCount;
use pgmi_core::bind;
use pgmi_core::model::error::{Error, ErrorKind, Result};
use pgmi_core::model::oid::SourceOid;

use super::digest::{self, Digest, Servers};
use super::narrow::{self, WrongRows};
use super::pair::{ComparedPair, ROLL_BACK, Rows};
use super::point::ConsistentPoint;
use crate::pg::{Connection, Endpoints, give_way, lock};
use pgmi_core::model::sql;

const TABLES_PER_ROUND_TRIP: usize = 100;
const BYTES_PER_ROUND_TRIP: u64 = 16 << 20;
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub enum Depth {
    Tables,
    /// Also finds the wrong rows, with the keys of up to this many of each kind.
    Rows {
        max_keys: usize,
    },
}

pub struct ComparisonPlan<'a> {
    pub pairs: &'a [ComparedPair],
    pub jobs: usize,
    pub depth: Depth,
}

pub enum TableResult {
    Equal {
        rows: u64,
    },
    Unequal(Unequal),
    /// The table has to be compared at a later point.
    Changed,
    Failed(Error),
}

pub struct Unequal {
    pub source_rows: u64,
    pub target_rows: u64,
    /// `None` at `Depth::Tables`.
    pub wrong: Option<Result<WrongRows>>,
}

pub fn how_unequal(source_rows: u64, target_rows: u64) -> String {
    let source = HumanCount(source_rows);
    let target = HumanCount(target_rows);
    if source_rows == target_rows {
        format!("both have {source} rows, but their values differ")
    } else {
        format!("the source has {source} rows and the target {target}")
    }
}

/// What `compare_all` tells its caller, four times a second at the least.
pub struct ComparisonStep {
    pub bytes: u64,
    pub total_bytes: u64,
    /// With its place among the pairs.
    pub finding: Option<(usize, TableResult)>,
}

pub fn compare_all(
    mut point: ConsistentPoint,
    endpoints: &Endpoints,
    plan: &ComparisonPlan,
    mut on_step: impl FnMut(ComparisonStep) -> Result<()>,
) -> Result<()> {
    let sizes = sizes(&mut point.source, plan.pairs)?;
    let batches = batches(&sizes);
    let mut connections = Vec::new();
    let jobs = if point.has_workers { 1 } else { plan.jobs.min(batches.len()) };
    for _ in 1..jobs {
        connections.push(point.join(endpoints)?);
    }
    connections.push([point.source, point.target]);
    let stop = endpoints.interrupt().child();
    connections.iter_mut().flatten().for_each(|connection| connection.interrupt_by(&stop));
    let _guards = [(0, &endpoints.source), (1, &endpoints.target)].map(|(side, server)| {
        let readers = sql::list(connections.iter().map(|pair| pair[side].backend_pid()));
        give_way(server, format!("SELECT unnest(ARRAY[{readers}])"))
    });
    let (queue, (sender, findings)) =
        (Mutex::new(batches.into_iter()), crossbeam_channel::bounded(0));
    thread::scope(|scope| {
        // The connections outlast the jobs, since two of them have exported the snapshots.
        for [source, target] in &mut connections {
            let sender = sender.clone();
            let queue = &queue;
            scope.spawn(move || {
                let next = || lock(queue).next();
                if let Err(error) = work(&mut Servers { source, target }, plan, next, &sender) {
                    let _ = sender.send(Err(error));
                }
            });
        }
        drop(sender);
        let mut bytes = 0;
        let total_bytes = sizes.iter().sum();
        let follow = move || loop {
            let finding: Option<(usize, TableResult)> = match findings.recv_timeout(POLL) {
                Ok(finding) => Some(finding?),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            bytes += finding.as_ref().map_or(0, |(at, _)| sizes[*at]);
            on_step(ComparisonStep { bytes, total_bytes, finding })?;
        };
        let outcome = { follow }();
        stop.raise();
        outcome
    })
}

fn sizes(source: &mut Connection, pairs: &[ComparedPair]) -> Result<Vec<u64>> {
    let oids: Vec<SourceOid> =
        pairs.iter().flat_map(|pair| pair.table.fingerprint.oids()).collect();
    let sizes: Vec<u64> = source.column(bind!(
        "SELECT coalesce(pg_table_size(id), 0) FROM unnest($1::oid[]) WITH ORDINALITY AS t (id, place) ORDER BY place",
        oids
    ))?;
    let mut sizes = sizes.into_iter();
    Ok(pairs
        .iter()
        .map(|pair| sizes.by_ref().take(pair.table.fingerprint.oids().count()).sum())
        .collect())
}

fn batches(sizes: &[u64]) -> Vec<Range<usize>> {
    let (mut batches, mut bytes): (Vec<Range<usize>>, u64) = (Vec::new(), 0);
    for (at, size) in sizes.iter().enumerate() {
        bytes += size;
        match batches.last_mut() {
            Some(batch) if bytes <= BYTES_PER_ROUND_TRIP && batch.len() < TABLES_PER_ROUND_TRIP => {
                batch.end += 1
            }
            _ => {
                batches.push(at..at + 1);
                bytes = *size;
            }
        }
    }
    batches
}

fn work(
    servers: &mut Servers,
    plan: &ComparisonPlan,
    next: impl Fn() -> Option<Range<usize>>,
    findings: &Sender<Result<(usize, TableResult)>>,
) -> Result<()> {
    // Reading the catalogs has left settings that do not suit a scan.
    servers.on_both(|server, _| server.execute(ROLL_BACK))?;
    while let Some(batch) = next() {
        let pairs = &plan.pairs[batch.clone()];
        let [source, target] = servers.on_both(|server, side| {
            digest::of_each(server, &pairs.iter().map(side).collect::<Vec<&Rows>>())
        })?;
        for (at, (source, target)) in batch.zip(source.into_iter().zip(target)) {
            let digests = source.and_then(|source| Ok([source, target?]));
            let finding = match digests
                .and_then(|digests| compare_digests(servers, &plan.pairs[at], digests, plan.depth))
            {
                Ok(finding) => finding,
                Err(error) if error.kind() == ErrorKind::ConcurrentDdl => TableResult::Changed,
                Err(error) if error.is_fatal() => TableResult::Failed(error),
                Err(error) => return Err(error),
            };
            findings.send(Ok((at, finding))).map_err(|_| Error::interrupted())?;
        }
    }
    Ok(())
}

fn compare_digests(
    servers: &mut Servers,
    pair: &ComparedPair,
    [source, target]: [Digest; 2],
    depth: Depth,
) -> Result<TableResult> {
    if source == target {
        return Ok(TableResult::Equal { rows: source.rows });
    }
    let wrong = match depth {
        Depth::Tables => None,
        Depth::Rows { max_keys } => {
            match narrow::find(servers, pair, source.rows.max(target.rows), max_keys) {
                Err(error) if !error.is_fatal() => return Err(error),
                found => Some(found),
            }
        }
    };
    Ok(TableResult::Unequal(Unequal { source_rows: source.rows, target_rows: target.rows, wrong }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_small_tables_share_a_round_trip() {
        let large = BYTES_PER_ROUND_TRIP + 1;
        assert_eq!(batches(&[1, 1, large, 1, 1, large]), [0..2, 2..3, 3..5, 5..6]);
        assert_eq!(batches(&[0; 250]), [0..100, 100..200, 200..250]);
    }
}
