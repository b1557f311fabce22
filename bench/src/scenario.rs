//! What is measured, and one run of it.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use indicatif::ProgressBar;
use pgmi_harness::{Cluster, Link, Shape, connect, wait_until};
use postgres::Client;

use crate::options::{Options, Profile, name_of};
use crate::peer::{PATIENCE, Peer, Start, Subscriber};
use crate::report::{Figure, Measured, Sample};
use crate::servers::{Database, Servers, value};
use crate::usage::{self, MemoryWatch};
use crate::workload::{Dump, Workload};

const LONE_TRANSACTIONS: i32 = 200;
const PGBENCH_TABLES: [&str; 4] =
    ["pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history"];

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
    scenario: Scenario,
    workload: Option<&'a Workload>,
    peers: Vec<Peer>,
    options: &'a Options,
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

struct Run<'a> {
    case: &'a Case<'a>,
    dump: Option<&'a Dump>,
    shape: Option<Shape>,
}

impl Run<'_> {
    /// A backlog is made once and every peer applies it. A live peer gets a source of its own.
    fn run(&self, servers: &mut Servers, announce: impl Fn(Peer)) -> Result<Vec<Sample>> {
        let start = match self.case.scenario {
            Scenario::Live | Scenario::Latency => Start::Follow,
            Scenario::FirstCopy => Start::FirstCopy,
            _ => Start::Backlog,
        };
        let mut samples = Vec::new();
        for peers in self.case.peers.chunks(if start == Start::Follow { 1 } else { usize::MAX }) {
            let source = self.set_up(servers.source.create_database()?, true, servers)?;
            source.execute("CREATE PUBLICATION bench FOR ALL TABLES")?;
            let mut subscribers = Vec::new();
            for &peer in peers {
                let target = self.set_up(servers.target.create_database()?, false, servers)?;
                subscribers.push(Subscriber::prepare(
                    peer,
                    start,
                    self.shape,
                    (&source, target),
                    servers,
                )?);
            }
            if start == Start::Backlog {
                self.write(&source, &mut source.connect()?, servers)?;
                source.execute("INSERT INTO pgmi_bench_marker VALUES (0)")?;
            }
            let tables =
                self.dump.map_or_else(|| self.fixed_tables(), |dump| vec![dump.table.clone()]);
            let mut expected = None;
            for mut subscriber in subscribers {
                announce(subscriber.peer);
                samples.push(self.observe(&mut subscriber, &source, servers)?);
                let expected = match &expected {
                    Some(expected) => expected,
                    None => expected.insert(source.digest(&tables)?),
                };
                ensure!(
                    subscriber.target.digest(&tables)? == *expected,
                    "{:?} left the tables unequal",
                    subscriber.peer
                );
            }
        }
        Ok(samples)
    }

    fn fixed_tables(&self) -> Vec<String> {
        let is_pgbench = self.case.scenario == Scenario::Pgbench;
        (if is_pgbench { PGBENCH_TABLES.as_slice() } else { &["pgmi_bench_marker"] })
            .iter()
            .map(|&t| t.into())
            .collect()
    }

    /// Gives a database its tables, and the rows that exist before replication starts.
    fn set_up(&self, database: Database, is_source: bool, servers: &Servers) -> Result<Database> {
        let scenario = self.case.scenario;
        database.execute(self.case.workload.map_or("", |workload| &workload.definition))?;
        if scenario == Scenario::FirstCopy && is_source {
            database.execute("CREATE EXTENSION pgmi_output")?;
        } else if scenario != Scenario::FirstCopy {
            database.execute("CREATE TABLE pgmi_bench_marker (n int PRIMARY KEY)")?;
        }
        if scenario == Scenario::Pgbench {
            let scale = format!("--scale={}", self.case.options.scale);
            pgbench(&database, servers, &["--initialize", &scale, "--quiet"])?;
        }
        let is_filled = matches!(scenario, Scenario::Update | Scenario::Delete)
            || (scenario == Scenario::FirstCopy && is_source);
        if let Some(dump) = self.dump.filter(|_| is_filled) {
            database.load(&mut database.connect()?, dump)?;
            database.execute(&format!("VACUUM ANALYZE {}", dump.table))?;
        }
        Ok(database)
    }

    /// Makes the changes that are to be replicated.
    fn write(&self, database: &Database, client: &mut Client, servers: &Servers) -> Result<()> {
        match (self.case.scenario, self.dump) {
            (Scenario::Update, _) => {
                Ok(client.batch_execute("UPDATE bench_copy SET val = random()")?)
            }
            (Scenario::Delete, _) => Ok(client.batch_execute("DELETE FROM bench_copy")?),
            (_, Some(dump)) => database.load(client, dump),
            (_, None) => {
                let each = format!("--transactions={}", self.case.options.transactions.div_ceil(2));
                pgbench(
                    database,
                    servers,
                    &["--no-vacuum", "--client=2", "--protocol=prepared", &each],
                )
            }
        }
    }

    fn observe(
        &self,
        subscriber: &mut Subscriber,
        source: &Database,
        servers: &mut Servers,
    ) -> Result<Sample> {
        let is_recovery = self.case.scenario == Scenario::Recovery;
        let standby = (servers.target.cluster.as_ref().filter(|_| is_recovery))
            .map(|c| c.base_backup(true))
            .transpose()?;
        // Checkpoints would disturb the user's own servers.
        for server in
            [&servers.source, &servers.target].into_iter().filter(|server| server.cluster.is_some())
        {
            server.admin()?.batch_execute("CHECKPOINT")?;
        }
        let mut target = subscriber.target.connect()?;
        let postmasters =
            [&servers.source, &servers.target].map(|server| server.cluster.as_ref()?.pid());
        let cpu = || postmasters.map(|pid| pid.map(usage::server_seconds));
        let wal = |target: &mut Client| {
            anyhow::Ok(value(target, "SELECT pg_current_wal_insert_lsn() - '0/0'")?.parse::<f64>()?)
        };
        let records = || {
            anyhow::Ok(
                value(&mut servers.target.admin()?, "SELECT wal_records FROM pg_stat_wal")?
                    .parse::<f64>()?,
            )
        };
        let bytes = |subscriber: &Subscriber| {
            subscriber.link.as_ref().map(Link::bytes).map(|bytes| bytes as f64)
        };
        let before = (
            records()?,
            wal(&mut target)?,
            cpu(),
            usage::ended_client_seconds(),
            bytes(subscriber),
        );

        let memory = MemoryWatch::start(postmasters);
        let seconds = self.time(subscriber, source, &mut target, servers, &memory)?.as_secs_f64();
        let (wal, cpu, bytes, had_client) =
            (wal(&mut target)?, cpu(), bytes(subscriber), subscriber.client.is_some());
        let [source_memory, target_memory, client_memory] = memory.finish();
        subscriber.stop()?;
        // A backend reports its WAL records as it exits. On 14 they show half a second later.
        let is_14 = value(&mut target, "SHOW server_version_num")?.starts_with("14");
        drop(target);
        std::thread::sleep(Duration::from_millis(if is_14 { 700 } else { 100 }));

        let grown = |now: Option<f64>, then: Option<f64>| Some(now? - then?);
        let mut sample: Sample = [
            (Figure::Seconds, Some(seconds)),
            (Figure::WireBytes, grown(bytes, before.4)),
            (Figure::WalBytes, Some(wal - before.1)),
            (Figure::WalRecords, Some(records()? - before.0)),
            (Figure::SourceCpu, grown(cpu[0], before.2[0])),
            (Figure::TargetCpu, grown(cpu[1], before.2[1])),
            (Figure::ClientCpu, had_client.then(|| usage::ended_client_seconds() - before.3)),
            (Figure::SourceMemory, source_memory),
            (Figure::TargetMemory, target_memory),
            (Figure::ClientMemory, client_memory),
        ]
        .into_iter()
        .filter_map(|(figure, value)| Some((figure, value?)))
        .collect();
        if let Some((standby, primary)) = standby.zip(servers.target.cluster.as_mut()) {
            sample.extend(time_recovery(primary, standby)?);
        }
        Ok(sample)
    }

    fn time(
        &self,
        subscriber: &mut Subscriber,
        source: &Database,
        target: &mut Client,
        servers: &Servers,
        memory: &MemoryWatch,
    ) -> Result<Duration> {
        let began = Instant::now();
        if let (Peer::Floor, Some(dump)) = (subscriber.peer, self.dump) {
            return subscriber.target.load(target, dump).map(|()| began.elapsed());
        }
        subscriber.start(target, servers)?;
        subscriber.client.iter().for_each(|client| memory.add_client(client.id()));
        if !matches!(self.case.scenario, Scenario::Live | Scenario::Latency) {
            return subscriber.wait_for(0, target).map(|()| began.elapsed());
        }
        let mut writer = source.connect()?;
        let mark = |n: i32| format!("INSERT INTO pgmi_bench_marker VALUES ({n})");
        writer.batch_execute(&mark(0))?;
        subscriber.wait_for(0, target)?;
        if self.case.scenario == Scenario::Live {
            writer.batch_execute("BEGIN")?;
            self.write(source, &mut writer, servers)?;
            writer.batch_execute(&format!("{}; COMMIT", mark(1)))?;
            let committed = Instant::now();
            return subscriber.wait_for(1, target).map(|()| committed.elapsed());
        }
        let arrived = target.prepare("SELECT FROM pgmi_bench_marker WHERE n = $1")?;
        let mut delays = Vec::new();
        for n in 1..=LONE_TRANSACTIONS {
            std::thread::sleep(Duration::from_millis(20));
            let sent = Instant::now();
            writer.batch_execute(&mark(n))?;
            while target.execute(&arrived, &[&n])? == 0 {
                ensure!(sent.elapsed() < Duration::from_secs(60), "a transaction did not arrive");
                std::thread::sleep(Duration::from_micros(50));
            }
            delays.push(sent.elapsed());
        }
        delays.sort();
        Ok(delays[delays.len() / 2])
    }
}

/// Times a standby that has none of the load yet, then the primary's recovery from a crash.
fn time_recovery(primary: &mut Cluster, mut standby: Cluster) -> Result<Sample> {
    let end =
        value(&mut connect(&primary.conninfo("postgres"))?, "SELECT pg_current_wal_flush_lsn()")?;
    let began = Instant::now();
    standby.resume()?;
    let mut replayed = connect(&standby.conninfo("postgres"))?;
    wait_until("the standby", PATIENCE, || {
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

fn pgbench(database: &Database, servers: &Servers, arguments: &[&str]) -> Result<()> {
    let mut command =
        servers.source.cluster.as_ref().map_or(Command::new("pgbench"), |c| c.tool("pgbench"));
    let output = command
        .args(arguments)
        .arg(&database.conninfo)
        .env("PGOPTIONS", "-c synchronous_commit=off")
        .output();
    let output = output.context("cannot run pgbench")?;
    ensure!(output.status.success(), "pgbench failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
