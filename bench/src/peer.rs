//! The ways of moving rows that are compared, and how each is set up, started and stopped.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use pgmi_harness::{Link, Shape, wait_until};
use postgres::Client;

use crate::choices::Peer;
use crate::relay_link::{RelayLink, shell_word};
use crate::report::{Figure, Sample};
use crate::servers::{Database, Servers, value};
use crate::workload::literal;

pub const TIMEOUT: Duration = Duration::from_secs(4 * 3600);
const BETWEEN_LOOKS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// From a slot that already holds the changes, until they are applied.
    Backlog,
    /// From a slot, with no end.
    Follow,
    FirstCopy,
    /// Into an empty database.
    Move,
}

/// One peer with its own target database. Its slot and subscription are named after that.
pub struct Subscriber {
    pub peer: Peer,
    link: Option<Link>,
    relay_link: Option<RelayLink>,
    pub client: Option<Child>,
    pub target: Database,
    /// The two databases as the peer reaches them.
    pub source: String,
    pub target_route: String,
    start: Start,
}

impl Subscriber {
    /// Does all that comes before the timed part. With no `shape`, the source is reached directly.
    pub fn prepare(
        peer: Peer,
        start: Start,
        shape: Option<Shape>,
        (source, target): (&Database, Database),
        servers: &Servers,
        is_target_far: bool,
    ) -> Result<Self> {
        // A subscription runs on the target, so its link is always to the source.
        let is_target_far =
            is_target_far && !matches!(peer, Peer::Native | Peer::PlainNative | Peer::Pglogical);
        let (host, port) =
            if is_target_far { servers.target.address() } else { servers.source.address() };
        let link = shape
            .filter(|_| peer != Peer::Floor)
            .map(|shape| Link::to(&host, port, shape))
            .transpose()?;
        let link_port = link.as_ref().map(|link| link.port);
        let route = servers.source.route(source, link_port.filter(|_| !is_target_far));
        let target_route = servers.target.route(&target, link_port.filter(|_| is_target_far));
        let near = servers.source.route(source, None);
        let relay_link = (shape.filter(|_| peer == Peer::Relay && !is_target_far))
            .map(|shape| RelayLink::start(&servers.pgmi, &near, shape))
            .transpose()?;
        let subscriber = Self {
            peer,
            link,
            relay_link,
            client: None,
            target,
            source: route,
            target_route,
            start,
        };
        let (name, mut on_target) = (&subscriber.target.name, subscriber.target.connect()?);
        let create_slot = |plugin: &str| {
            source.execute(&format!(
                "SELECT pg_create_logical_replication_slot('{name}', '{plugin}')"
            ))
        };
        match peer {
            _ if start == Start::Move => {}
            Peer::Floor => {}
            Peer::Pglogical => subscriber.prepare_pglogical(source, &mut on_target)?,
            Peer::Native | Peer::PlainNative => {
                create_slot("pgoutput")?;
                let is_fast = peer == Peer::Native;
                let has_parallel =
                    value(&mut on_target, "SHOW server_version_num")?.parse::<u32>()? >= 160_000;
                let streaming = if !is_fast {
                    "off"
                } else if has_parallel {
                    "parallel"
                } else {
                    "on"
                };
                on_target.batch_execute(&format!(
                    "CREATE SUBSCRIPTION {name} CONNECTION {} PUBLICATION bench WITH (enabled = false, \
                     create_slot = false, copy_data = {}, binary = {is_fast}, streaming = {streaming})",
                    literal(&subscriber.source),
                    start == Start::FirstCopy,
                ))?;
            }
            _ if start == Start::FirstCopy => {}
            _ if peer.reads_pgoutput() => create_slot("pgoutput")?,
            _ => create_slot("pgmi_output")?,
        }
        Ok(subscriber)
    }

    fn prepare_pglogical(&self, source: &Database, target: &mut Client) -> Result<()> {
        let (name, dsn) = (&self.target.name, literal(&self.source));
        source.execute(&format!(
            "CREATE EXTENSION pglogical; SELECT pglogical.create_node('provider', {dsn}); \
             SELECT pglogical.replication_set_add_table(CASE WHEN relhasindex THEN 'default' ELSE 'default_insert_only' END, oid) \
             FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace"
        ))?;
        target.batch_execute(&format!(
            "CREATE EXTENSION pglogical; SELECT pglogical.create_node('subscriber', {}); \
             SELECT pglogical.create_subscription('{name}', {dsn}, synchronize_data := false)",
            literal(&self.target.conninfo)
        ))?;
        wait_until("pglogical to start", Duration::from_secs(120), || {
            Ok(value(target, "SELECT status FROM pglogical.show_subscription_status()")?
                == "replicating")
        })?;
        self.stop_pglogical()
    }

    fn stop_pglogical(&self) -> Result<()> {
        self.target.execute(&format!(
            "SELECT pglogical.alter_subscription_disable('{}', true)",
            self.target.name
        ))
    }

    /// `None` if the source is reached directly.
    pub fn wire_bytes(&self) -> Option<u64> {
        Some(
            self.link.as_ref()?.bytes()
                + self.relay_link.as_ref().map_or(0, |relay| relay.link.bytes()),
        )
    }

    /// pgmi, with this peer's servers and slot.
    pub fn command(&self, pgmi: &Path) -> Command {
        let mut command = Command::new(pgmi);
        command.env("PGMI_SOURCE", &self.source).env("PGMI_TARGET", &self.target_route);
        command.env("PGMI_SLOT", &self.target.name).env("PGMI_LOG", "pgmi=warn");
        command
    }

    /// The range of seconds that `pgmi check` prints for the first copy. Other peers have none.
    pub fn forecast(&self, servers: &Servers) -> Result<Sample> {
        let Some(arguments) = self
            .peer
            .pgmi_arguments()
            .filter(|_| ![Peer::Release, Peer::Relay].contains(&self.peer))
        else {
            return Ok(Vec::new());
        };
        let mut check = self.command(&servers.install(self.peer)?);
        let output = check.args(["check", "--publication", "bench"]).args(arguments).output()?;
        let output = String::from_utf8_lossy(&output.stdout);
        let line = output.lines().find_map(|line| line.strip_prefix("  time")).unwrap_or_default();
        let [low, "to", high, unit, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("pgmi check gave no forecast:\n{output}");
        };
        let seconds = match unit {
            "hours;" => 3600.0,
            "minutes;" => 60.0,
            _ => 1.0,
        };
        Ok(vec![
            (Figure::ForecastLow, low.parse::<f64>()? * seconds),
            (Figure::ForecastHigh, high.parse::<f64>()? * seconds),
        ])
    }

    pub fn start(&mut self, target: &mut Client, pgmi: &Path, servers: &Servers) -> Result<()> {
        let name = &self.target.name;
        let Some(arguments) = self.peer.pgmi_arguments() else {
            return Ok(target.batch_execute(&match self.peer {
                Peer::Pglogical => {
                    format!("SELECT pglogical.alter_subscription_enable('{name}', true)")
                }
                _ => format!("ALTER SUBSCRIPTION {name} ENABLE"),
            })?);
        };
        let mut command = self.command(pgmi);
        command.args(["run", "--publication", "bench"]).args(arguments).args(match self.start {
            Start::Backlog => ["--no-copy", "--until=now"].as_slice(),
            Start::Follow => &["--no-copy"],
            Start::FirstCopy => &["--until=now"],
            Start::Move => &["--copy-schema", "--until=now"],
        });
        command.env("PATH", servers.source.path());
        if self.peer == Peer::Relay {
            let beside = || Ok(format!("{} relay", shell_word(pgmi)));
            command.args([
                "--relay",
                &self.relay_link.as_ref().map_or_else(beside, RelayLink::command)?,
            ]);
        }
        self.client = Some(command.stdout(Stdio::null()).spawn()?);
        Ok(())
    }

    /// Waits until the target has committed the marker row, or has all of a first copy. A pgmi that
    /// has an end is timed until it exits.
    pub fn wait_for(&mut self, marker: i32, target: &mut Client) -> Result<()> {
        let arrived = match (self.start, &self.client) {
            (Start::FirstCopy | Start::Move, _) => {
                "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel".to_owned()
            }
            _ => format!("SELECT true FROM pgmi_bench_marker WHERE n = {marker}"),
        };
        let mut looked = Instant::now();
        wait_until("the target to catch up", TIMEOUT, || {
            crate::interrupt::check()?;
            if self.client.is_none() && looked.elapsed() > BETWEEN_LOOKS {
                looked = Instant::now();
                self.check_subscription(target)?;
            }
            if let Some(client) = &mut self.client {
                let status = client.try_wait()?;
                ensure!(status.is_none_or(|status| status.success()), "pgmi failed");
                if self.start != Start::Follow {
                    return Ok(status.is_some());
                }
            }
            Ok(value(target, &arrived)? == "t")
        })
    }

    /// A native subscription tries a failing transaction for good. 14 does not count its errors.
    fn check_subscription(&self, target: &mut Client) -> Result<()> {
        let failed = format!(
            "SELECT apply_error_count + sync_error_count > 3 FROM pg_stat_subscription_stats WHERE subname = '{}'",
            self.target.name
        );
        ensure!(
            !value(target, &failed).is_ok_and(|failed| failed == "t"),
            "a native subscription cannot replicate this table, so leave it out with --peers"
        );
        Ok(())
    }

    pub fn stop(&mut self) -> Result<()> {
        if let Some(mut client) = self.client.take() {
            client.kill()?;
            client.wait()?;
        }
        if self.peer == Peer::Pglogical {
            self.stop_pglogical()
        } else {
            self.target.drop_subscription()
        }
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
