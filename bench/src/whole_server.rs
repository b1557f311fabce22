//! The server scenario: how long an application cannot write while a whole server moves, and the client's memory.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pgmi_harness::{Cluster, Install, Role, connect, wait_until};

use crate::choices::{Peer, SERVER_SHAPES};
use crate::cutover;
use crate::options::Options;
use crate::peer::TIMEOUT;
use crate::relay_link::shell_word;
use crate::report::{Figure, Sample};
use crate::servers::{Servers, value};
use crate::usage::MemoryWatch;
use crate::whole_database::run;

const SETTINGS: &str = "shared_buffers = 512MB\nmax_wal_size = 24GB\ncheckpoint_timeout = 1h\nautovacuum = off\n\
    max_connections = 500\nmax_replication_slots = 64\nmax_wal_senders = 64\n";
const ROWS: &str = "SELECT g, g % 1000, md5(g::text) || md5((-g)::text) FROM generate_series";
const COLUMNS: &str = "(id bigint PRIMARY KEY, customer int, note text)";
const DIGEST: &str = "SELECT concat_ws(' ', (SELECT sum(hashtextextended(t::text, 0)) FROM t), \
    (SELECT sum(hashtextextended(concat(loid, pageno, data), 0)) FROM pg_largeobject))";
/// A transaction has room for the locks of only so many new large objects.
const OBJECTS_PER_TRANSACTION: usize = 5000;
/// Each commit wakes the WAL sender of every database, so a writer with no rest would take all of a small machine.
const BETWEEN_WRITES: Duration = Duration::from_millis(20);

/// What the old server holds. Each statement runs in each of its databases.
pub struct ServerShape {
    pub name: &'static str,
    /// The rows, or the large objects, of all databases together.
    pub size: u64,
    databases: u64,
    at_first: Vec<String>,
    while_following: String,
    /// It runs right before the fence, so none of it is copied ahead.
    at_last: String,
}

impl ServerShape {
    pub fn chosen(options: &Options) -> Vec<Self> {
        let &Options { rows, changes, .. } = options;
        let [one, fifty, of_objects, few_changed, all_changed] = SERVER_SHAPES;
        let logged = |name: &'static str, databases: u64| {
            let half = rows.div_ceil(2 * databases);
            Self {
                name,
                size: 2 * half * databases,
                databases,
                at_first: vec![format!(
                    "CREATE TABLE t {COLUMNS}; INSERT INTO t {ROWS}(1, {half}) g"
                )],
                while_following: format!("INSERT INTO t {ROWS}({half} + 1, 2 * {half}) g"),
                at_last: String::new(),
            }
        };
        let unlogged = |name: &'static str, changed: u64| Self {
            size: changes,
            at_first: vec![format!(
                "CREATE UNLOGGED TABLE t {COLUMNS}; INSERT INTO t {ROWS}(1, {changes}) g"
            )],
            while_following: String::new(),
            at_last: format!("UPDATE t SET customer = -1 WHERE id % {} = 0", changes / changed),
            ..logged(name, 1)
        };
        let objects = (0..changes).step_by(OBJECTS_PER_TRANSACTION).map(|first| {
            let last = changes.min(first + OBJECTS_PER_TRANSACTION as u64);
            format!(
                "INSERT INTO t SELECT lo_from_bytea(0, convert_to(repeat(md5(g::text), 32), 'UTF8')) FROM generate_series({first} + 1, {last}) g"
            )
        });
        let large_objects = Self {
            at_first: ["CREATE TABLE t (body oid PRIMARY KEY)".to_owned()].into_iter().chain(objects).collect(),
            at_last: "SELECT count(lo_put(body, 0, 'changed')) FROM (TABLE t ORDER BY random() LIMIT 100) AS chosen".into(),
            ..unlogged(of_objects, 1)
        };
        let all = [
            logged(one, 1),
            logged(fifty, 50),
            large_objects,
            unlogged(few_changed, 100),
            unlogged(all_changed, changes),
        ];
        let names = &options.server_shapes;
        all.into_iter()
            .filter(|shape| names.is_empty() || names.iter().any(|name| name == shape.name))
            .collect()
    }

    /// Each peer gets two new servers, since it moves all that they have.
    pub fn run(&self, peer: Peer, servers: &Servers) -> Result<Sample> {
        let old = Cluster::start(&Install::for_source()?, Role::Source, SETTINGS)?;
        let new = Cluster::start(&Install::for_target()?, Role::Target, SETTINGS)?;
        for name in self.names().skip(1) {
            connect(&old.conninfo("postgres"))?
                .batch_execute(&format!("CREATE DATABASE {name}"))?;
        }
        for statement in &self.at_first {
            self.in_each(&old, statement)?;
        }
        connect(&old.conninfo("postgres"))?
            .batch_execute("CREATE TABLE pgmi_bench_marker (n int PRIMARY KEY)")?;
        self.in_each(&old, "VACUUM ANALYZE")?;
        let sample = match peer {
            Peer::PgRestore => self.dump_and_restore(&old, &new)?,
            _ => self.migrate(peer, (&old, &new), servers)?,
        };
        ensure!(
            self.in_each(&old, DIGEST)? == self.in_each(&new, DIGEST)?,
            "{peer:?} left the servers unequal"
        );
        Ok(sample)
    }

    fn names(&self) -> impl Iterator<Item = String> {
        ["postgres".to_owned()]
            .into_iter()
            .chain((1..self.databases).map(|n| format!("tenant_{n}")))
    }

    fn in_each(&self, server: &Cluster, statement: &str) -> Result<Vec<String>> {
        self.names().map(|name| value(&mut connect(&server.conninfo(&name))?, statement)).collect()
    }

    /// The application cannot write for all of this time.
    fn dump_and_restore(&self, old: &Cluster, new: &Cluster) -> Result<Sample> {
        self.in_each(old, &self.while_following)?;
        self.in_each(old, &self.at_last)?;
        let began = Instant::now();
        let mut dump = new
            .tool("pg_dumpall")
            .args(["--dbname", &old.conninfo("postgres")])
            .stdout(Stdio::piped())
            .spawn()?;
        let script = dump.stdout.take().context("pg_dumpall has no output")?;
        run(new
            .tool("psql")
            .args(["-Xq", &new.conninfo("postgres")])
            .env("PGOPTIONS", "-c synchronous_commit=off")
            .stdin(script))?;
        ensure!(dump.wait()?.success(), "pg_dumpall failed");
        Ok(vec![(Figure::Seconds, began.elapsed().as_secs_f64())])
    }

    fn migrate(
        &self,
        peer: Peer,
        (old, new): (&Cluster, &Cluster),
        servers: &Servers,
    ) -> Result<Sample> {
        let homes = [old, new].map(|server| server.conninfo("postgres"));
        let pgmi = |arguments: &[&str]| {
            let mut command = Command::new(&servers.pgmi);
            command.args(arguments).args(["--source", &homes[0], "--target", &homes[1]]);
            command.env("PATH", format!("{}:{}", servers.source.path(), servers.target.path()));
            command
        };
        let log = tempfile::NamedTempFile::new()?;
        let output = File::options().append(true).open(log.path())?;
        let said = || fs::read_to_string(log.path()).unwrap_or_default();
        let mut command = pgmi(&["migrate", "--all-databases"]);
        command.args(peer.pgmi_arguments().unwrap_or_default());
        let mut client = command.stdout(output.try_clone()?).stderr(output).spawn()?;
        let memory = MemoryWatch::start([None; 2]);
        memory.add_client(client.id());
        let outcome = wait_until("the first copies", TIMEOUT, || {
            ensure!(client.try_wait()?.is_none(), "pgmi migrate has ended: {}", said());
            Ok(said().matches(": streaming from").count() as u64 >= self.databases)
        })
        .and_then(|()| {
            self.in_each(old, &self.while_following)?;
            let mut cutover =
                pgmi(&["cutover", "--fence", "--reverse", "--no-verify", "--max-pause", "1h"]);
            if !self.at_last.is_empty() {
                let psql = old.install.bin_dir.join("psql").display().to_string();
                let words =
                    [&psql, "-Xqo", "/dev/null", &homes[0], "-c", &self.at_last].map(shell_word);
                cutover.args(["--on-pause", &words.join(" ")]);
            }
            cutover::time_pause(cutover, &homes[0], &homes[1], BETWEEN_WRITES)
        });
        let [.., megabytes] = memory.finish();
        client.kill()?;
        client.wait()?;
        let mut sample = vec![(Figure::Seconds, outcome.with_context(said)?.as_secs_f64())];
        sample.extend(megabytes.map(|peak| (Figure::ClientMemory, peak)));
        let plan = said();
        let seconds_after =
            |words: &str| plan.split_once(words)?.1.split(' ').next()?.parse::<f64>().ok();
        sample.extend(seconds_after(" add about ").map(|seconds| (Figure::ForecastLow, seconds)));
        sample.extend(
            seconds_after(" s to the pause, and up to ")
                .map(|seconds| (Figure::ForecastHigh, seconds)),
        );
        Ok(sample)
    }
}
