//! What a run costs besides its time: wire bytes, WAL, CPU, memory and recovery.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use pgmi_harness::{Cluster, connect, wait_until};
use postgres::Client;

use crate::peer::{Subscriber, TIMEOUT};
use crate::report::{Figure, Sample};
use crate::servers::{Servers, value};
use crate::usage::{self, MemoryWatch};

/// Holds the counters as they were when the run began.
pub struct Meter {
    pub memory: MemoryWatch,
    before: Sample,
    /// The CPU seconds of the programs that have made traffic. The system counts them with the client's.
    traffic_cpu: Mutex<f64>,
}

impl Meter {
    pub fn start(servers: &Servers, subscriber: &Subscriber, target: &mut Client) -> Result<Self> {
        let mut before = reported_at_exit(servers)?;
        before.extend(running(servers, subscriber, target)?);
        Ok(Self {
            memory: MemoryWatch::start(servers.postmasters()),
            before,
            traffic_cpu: Mutex::default(),
        })
    }

    /// Runs programs whose CPU time is not to count as the client's.
    pub fn make_traffic(&self, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = usage::ended_client_seconds();
        run()?;
        *self.traffic_cpu.lock().unwrap_or_else(PoisonError::into_inner) +=
            usage::ended_client_seconds() - before;
        Ok(())
    }

    /// Stops the subscriber too.
    pub fn stop(
        self,
        servers: &Servers,
        subscriber: &mut Subscriber,
        mut target: Client,
    ) -> Result<Sample> {
        let mut after = running(servers, subscriber, &mut target)?;
        let (peaks, had_client) = (self.memory.finish(), subscriber.client.is_some());
        subscriber.stop()?;
        // On 14, what a backend reports as it exits shows half a second later.
        let is_14 = value(&mut target, "SHOW server_version_num")?.starts_with("14");
        drop(target);
        std::thread::sleep(Duration::from_millis(if is_14 { 700 } else { 100 }));
        after.extend(reported_at_exit(servers)?);
        after.retain(|(figure, _)| had_client || *figure != Figure::ClientCpu);

        let traffic_cpu = self.traffic_cpu.into_inner().unwrap_or_else(PoisonError::into_inner);
        let grown = after.into_iter().filter_map(|(figure, now)| {
            let (_, then) = self.before.iter().find(|(other, _)| *other == figure)?;
            Some((figure, now - then - if figure == Figure::ClientCpu { traffic_cpu } else { 0.0 }))
        });
        let memories = [Figure::SourceMemory, Figure::TargetMemory, Figure::ClientMemory];
        Ok(grown.chain(measured(memories.into_iter().zip(peaks))).collect())
    }
}

fn measured(figures: impl IntoIterator<Item = (Figure, Option<f64>)>) -> Sample {
    figures.into_iter().filter_map(|(figure, value)| Some((figure, value?))).collect()
}

fn running(servers: &Servers, subscriber: &Subscriber, target: &mut Client) -> Result<Sample> {
    let wal = value(target, "SELECT pg_current_wal_insert_lsn() - '0/0'")?.parse()?;
    let [source_cpu, target_cpu] = servers.postmasters().map(|pid| pid.map(usage::server_seconds));
    Ok(measured([
        (Figure::WalBytes, Some(wal)),
        (Figure::WireBytes, subscriber.wire_bytes().map(|bytes| bytes as f64)),
        (Figure::SourceCpu, source_cpu),
        (Figure::TargetCpu, target_cpu),
    ]))
}

/// The counters that a process adds to as it exits.
fn reported_at_exit(servers: &Servers) -> Result<Sample> {
    let records = value(&mut servers.target.admin()?, "SELECT wal_records FROM pg_stat_wal")?;
    Ok(vec![
        (Figure::WalRecords, records.parse()?),
        (Figure::ClientCpu, usage::ended_client_seconds()),
    ])
}

/// Times a standby that has none of the load yet, then the primary's recovery from a crash.
pub fn time_recovery(primary: &mut Cluster, mut standby: Cluster) -> Result<Sample> {
    let end =
        value(&mut connect(&primary.conninfo("postgres"))?, "SELECT pg_current_wal_flush_lsn()")?;
    let began = Instant::now();
    standby.resume()?;
    let mut replayed = connect(&standby.conninfo("postgres"))?;
    wait_until("the standby", TIMEOUT, || {
        Ok(value(&mut replayed, &format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"))? == "t")
    })?;
    let caught_up = began.elapsed();
    drop(standby);
    primary.crash()?;
    let began = Instant::now();
    primary.resume()?;
    Ok(vec![
        (Figure::StandbySeconds, caught_up.as_secs_f64()),
        (Figure::RecoverySeconds, began.elapsed().as_secs_f64()),
    ])
}
