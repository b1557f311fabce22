//! One run of a case: set the databases up, make the changes, and time each peer.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pgmi_harness::Shape;
use postgres::Client;

use crate::choices::{Disk, Peer, Scenario};
use crate::meter::{Meter, time_recovery};
use crate::peer::{Start, Subscriber};
use crate::report::{Figure, Sample};
use crate::scenario::Case;
use crate::servers::{Database, Servers};
use crate::workload::{Dump, Workload, literal};
use crate::{cutover, whole_database};

pub const LONE_TRANSACTIONS: i32 = 200;
const STEADY_RATE: &str = "--rate=1500";

pub struct Run<'a> {
    pub case: &'a Case<'a>,
    pub dump: Option<&'a Dump>,
    pub shape: Option<Shape>,
    /// The place of the peer that goes first. They take turns, so that the order favours none.
    pub first: usize,
}

impl Run<'_> {
    /// A backlog is made once and every peer applies it. A live peer gets a source of its own.
    pub fn run(&self, servers: &mut Servers, announce: impl Fn(Peer)) -> Result<Vec<Sample>> {
        if let Some(shape) = self.case.server {
            return self
                .case
                .peers
                .iter()
                .inspect(|&&peer| announce(peer))
                .map(|&peer| shape.run(peer, servers))
                .collect();
        }
        let start = match self.case.scenario {
            Scenario::Live
            | Scenario::Latency
            | Scenario::Steady
            | Scenario::Cutover
            | Scenario::Pooler => Start::Follow,
            Scenario::FirstCopy => Start::FirstCopy,
            Scenario::Move => Start::Move,
            _ => Start::Backlog,
        };
        let is_copy = matches!(start, Start::FirstCopy | Start::Move);
        let mut samples = Vec::new();
        let mut in_turn = self.case.peers.clone();
        in_turn.rotate_left(self.first);
        for peers in in_turn.chunks(if start == Start::Follow { 1 } else { usize::MAX }) {
            let source = self.set_up(servers.source.create_database()?, true, servers)?;
            let tables = match self.dump {
                Some(dump) if start != Start::Move => vec![dump.table.clone()],
                _ => source.tables()?,
            };
            // Not FOR ALL TABLES, which would take in pglogical's own.
            let marker = if is_copy || self.dump.is_none() { "" } else { ", pgmi_bench_marker" };
            source.execute(&match self.case.traffic {
                Some(_) if !peers.contains(&Peer::Pglogical) => {
                    "CREATE PUBLICATION bench FOR ALL TABLES WITH (publish_via_partition_root)"
                        .to_owned()
                }
                _ => format!("CREATE PUBLICATION bench FOR TABLE {}{marker}", tables.join(", ")),
            })?;
            let mut subscribers = Vec::new();
            for &peer in peers {
                let target = self.set_up(servers.target.create_database()?, false, servers)?;
                subscribers.push(Subscriber::prepare(
                    peer,
                    start,
                    self.shape,
                    (&source, target),
                    servers,
                    self.case.options.far_target,
                )?);
            }
            if start == Start::Backlog {
                self.write(&source, &mut source.connect()?, servers)?;
                source.execute("INSERT INTO pgmi_bench_marker VALUES (0)")?;
            }
            let mut expected = None;
            for mut subscriber in subscribers {
                announce(subscriber.peer);
                if is_copy && subscriber.peer.pgmi_arguments().is_some() {
                    source.execute(match subscriber.peer.reads_pgoutput() {
                        true => "DROP EXTENSION IF EXISTS pgmi_output",
                        false => "CREATE EXTENSION IF NOT EXISTS pgmi_output",
                    })?;
                }
                let has_forecast = self.case.options.forecast && start == Start::FirstCopy;
                let forecast =
                    if has_forecast { subscriber.forecast(servers)? } else { Vec::new() };
                samples.push([forecast, self.observe(&mut subscriber, &source, servers)?].concat());
                if start == Start::Move {
                    whole_database::check_complete(&source, &subscriber.target)?;
                }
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
        samples.rotate_right(self.first);
        Ok(samples)
    }

    /// Gives a database its tables, and the rows that exist before replication starts.
    fn set_up(&self, database: Database, is_source: bool, servers: &Servers) -> Result<Database> {
        let scenario = self.case.scenario;
        if scenario == Scenario::Move && !is_source {
            return Ok(database);
        }
        database.execute(self.case.workload.map_or("", |workload| &workload.definition))?;
        if !matches!(scenario, Scenario::FirstCopy | Scenario::Move) {
            database.execute("CREATE TABLE pgmi_bench_marker (n int PRIMARY KEY)")?;
        }
        if matches!(scenario, Scenario::Pgbench | Scenario::Steady) {
            let scale = format!("--scale={}", self.case.options.scale);
            pgbench(&database, servers, &["--initialize", &scale, "--quiet"])?;
        }
        if let Some(traffic) = self.case.traffic {
            traffic.set_up(&mut database.connect()?, is_source)?;
        }
        if let Some(dump) = self.dump.filter(|_| self.case.options.citus && !is_source) {
            database.execute(&format!("SELECT create_distributed_table(attrelid, attname::text) FROM pg_attribute WHERE attrelid = {}::regclass AND attnum = 1", literal(&dump.table)))?;
        }
        let is_filled = matches!(
            scenario,
            Scenario::Update
                | Scenario::Delete
                | Scenario::Cutover
                | Scenario::Pooler
                | Scenario::Move
        ) || (scenario == Scenario::FirstCopy && is_source);
        if let Some(dump) = self.dump.filter(|_| is_filled) {
            database.load(&mut database.connect()?, dump)?;
            database.execute(&format!("VACUUM ANALYZE {}", dump.table))?;
        }
        if scenario == Scenario::Move {
            database.execute(whole_database::SMALL_TABLES)?;
        }
        Ok(database)
    }

    /// Makes the changes that are to be replicated.
    fn write(&self, database: &Database, client: &mut Client, servers: &Servers) -> Result<()> {
        match (self.case.scenario, self.dump) {
            _ if let Some(traffic) = self.case.traffic => {
                traffic.write(client, || database.connect())
            }
            (Scenario::Update, _) => Ok(client.batch_execute(
                self.case.workload.and_then(Workload::update).unwrap_or_default(),
            )?),
            (Scenario::Reload, Some(dump)) => {
                client.batch_execute(&format!("BEGIN; TRUNCATE {}", dump.table))?;
                database.load(client, dump)?;
                Ok(client.batch_execute("COMMIT")?)
            }
            (Scenario::DdlCapture, _) => Ok(()),
            (Scenario::Delete, _) => Ok(client.batch_execute("DELETE FROM bench_copy")?),
            (_, Some(dump)) => database.load(client, dump),
            (_, None) => self.run_pgbench(database, servers, &[]),
        }
    }

    fn run_pgbench(&self, database: &Database, servers: &Servers, more: &[&str]) -> Result<()> {
        let each = format!("--transactions={}", self.case.options.transactions.div_ceil(2));
        pgbench(
            database,
            servers,
            &[&["--no-vacuum", "--client=2", "--protocol=prepared", &each], more].concat(),
        )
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
        let meter = Meter::start(servers, subscriber, &mut target)?;
        let simulated =
            servers.target.cluster.as_ref().filter(|_| self.case.options.disk == Disk::Simulated);
        simulated.iter().try_for_each(|cluster| cluster.set_disk_slow(true))?;
        let elapsed = self.time(subscriber, source, &mut target, servers, &meter)?;
        simulated.iter().try_for_each(|cluster| cluster.set_disk_slow(false))?;
        let mut sample = meter.stop(servers, subscriber, target)?;
        sample.push((Figure::Seconds, elapsed.as_secs_f64()));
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
        meter: &Meter,
    ) -> Result<Duration> {
        let pgmi = servers.install(subscriber.peer)?;
        let began = Instant::now();
        if let (Peer::Floor, Some(dump)) = (subscriber.peer, self.dump) {
            return subscriber.target.load(target, dump).map(|()| began.elapsed());
        }
        if self.case.scenario == Scenario::Move && subscriber.peer.pgmi_arguments().is_none() {
            return whole_database::move_by_peer(subscriber, target, servers)
                .map(|()| began.elapsed());
        }
        subscriber.start(target, &pgmi, servers)?;
        subscriber.client.iter().for_each(|client| meter.memory.add_client(client.id()));
        if self.case.scenario == Scenario::DdlCapture {
            subscriber.wait_for(0, target)?;
            return crate::ddl_capture::time_added(subscriber.command(&pgmi), source);
        }
        if !matches!(
            self.case.scenario,
            Scenario::Live
                | Scenario::Latency
                | Scenario::Steady
                | Scenario::Cutover
                | Scenario::Pooler
        ) {
            return subscriber.wait_for(0, target).map(|()| began.elapsed());
        }
        let mut writer = source.connect()?;
        let mark = |n: i32| format!("INSERT INTO pgmi_bench_marker VALUES ({n})");
        writer.batch_execute(&mark(0))?;
        subscriber.wait_for(0, target)?;
        if matches!(self.case.scenario, Scenario::Cutover | Scenario::Pooler) {
            let mut command = subscriber.command(&pgmi);
            command.args(["cutover", "--fence", "--reverse"]);
            return match self.case.scenario {
                Scenario::Pooler => {
                    cutover::time_longest_wait(command, (source, &subscriber.target), servers)
                }
                _ => cutover::make_alike(source, &subscriber.target).and_then(|()| {
                    cutover::time_pause(
                        command,
                        &source.conninfo,
                        &subscriber.target.conninfo,
                        Duration::ZERO,
                    )
                }),
            };
        }
        if self.case.scenario == Scenario::Live {
            writer.batch_execute("BEGIN")?;
            self.write(source, &mut writer, servers)?;
            writer.batch_execute(&format!("{}; COMMIT", mark(1)))?;
            let committed = Instant::now();
            return subscriber.wait_for(1, target).map(|()| committed.elapsed());
        }
        let arrived = target.prepare("SELECT FROM pgmi_bench_marker WHERE n = $1")?;
        // Under traffic, the target's CPU counts too, so it is asked less often.
        let is_steady = self.case.scenario == Scenario::Steady;
        let (between_marks, poll) = if is_steady { (200_000, 1000) } else { (20_000, 50) };
        let mut delays = Vec::new();
        thread::scope(|scope| {
            let traffic = is_steady.then(|| {
                scope.spawn(|| {
                    meter.make_traffic(|| self.run_pgbench(source, servers, &[STEADY_RATE]))
                })
            });
            let mut n = 0;
            while n == 0
                || traffic.as_ref().map_or(n < LONE_TRANSACTIONS, |traffic| !traffic.is_finished())
            {
                n += 1;
                thread::sleep(Duration::from_micros(between_marks));
                let mut sent = Instant::now();
                writer.batch_execute(&mark(n))?;
                // Under traffic, the source's own commit takes longer than what follows it.
                if is_steady {
                    sent = Instant::now();
                }
                while target.execute(&arrived, &[&n])? == 0 {
                    ensure!(
                        sent.elapsed() < Duration::from_secs(60),
                        "a transaction did not arrive"
                    );
                    thread::sleep(Duration::from_micros(poll));
                }
                delays.push(sent.elapsed());
            }
            traffic.map_or(Ok(()), |traffic| {
                traffic.join().ok().context("pgbench's thread failed")?
            })?;
            writer.batch_execute(&mark(n + 1))?;
            subscriber.wait_for(n + 1, target)
        })?;
        delays.sort();
        Ok(delays[delays.len() / 2])
    }
}

fn pgbench(database: &Database, servers: &Servers, arguments: &[&str]) -> Result<()> {
    let mut command = servers.source.tool("pgbench");
    // A backlog is made as fast as it can be. But the source would send asynchronous commits in bursts, and not steadily.
    let commits = if arguments.contains(&STEADY_RATE) { "on" } else { "off" };
    let output = command
        .args(arguments)
        .arg(&database.conninfo)
        .env("PGOPTIONS", format!("-c synchronous_commit={commits}"))
        .output();
    let output = output.context("cannot run pgbench")?;
    ensure!(output.status.success(), "pgbench failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
