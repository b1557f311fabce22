//! The two servers: throwaway clusters, or the user's own. All work happens in databases that the
//! benchmark makes and removes.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use pgmi_harness::{Cluster, Install, Role, citus, connect, target_dir, wait_until};
use postgres::config::Host;
use postgres::{Client, Config, SimpleQueryMessage};

use crate::choices::{Disk, Peer};
use crate::options::Options;
use crate::workload::{Dump, USER_TABLES, literal};

/// No checkpoint or vacuum may fall into a timed run. Durability stays on.
const SETTINGS: &str = "shared_buffers = 1GB\nmax_wal_size = 24GB\nmin_wal_size = 2GB\ncheckpoint_timeout = 1h\n\
    autovacuum = off\nmax_replication_slots = 32\nmax_wal_senders = 32\nmax_worker_processes = 32\n";
const PGLOGICAL: &str = "shared_preload_libraries = 'pglogical'\npglogical.conflict_resolution = 'error'\n\
    pglogical.batch_inserts = on\n";

pub struct Server {
    config: Config,
    /// `None` for the user's own.
    pub cluster: Option<Cluster>,
    /// If it is a Citus coordinator.
    workers: Vec<Cluster>,
    /// pglogical's supervisor makes DROP DATABASE wait for good, so databases are only emptied.
    drops_databases: bool,
}

pub struct Servers {
    pub source: Server,
    pub target: Server,
    pub pgmi: PathBuf,
    release: Option<PathBuf>,
    pub has_pglogical: bool,
    /// Without it, every peer that is pgmi would read pgoutput.
    pub has_plugin: bool,
}

impl Servers {
    pub fn open(options: &Options) -> Result<Self> {
        let pgmi = options.pgmi.clone().unwrap_or_else(|| target_dir().join("release/pgmi"));
        if let Some((source, target)) = options.source.as_ref().zip(options.target.as_ref()) {
            let own = |conninfo: &str| {
                anyhow::Ok(Server {
                    config: conninfo.parse()?,
                    cluster: None,
                    workers: Vec::new(),
                    drops_databases: true,
                })
            };
            let (source, target) =
                (own(source).context("--source")?, own(target).context("--target")?);
            return Ok(Self {
                source,
                target,
                pgmi,
                release: None,
                has_pglogical: false,
                has_plugin: true,
            });
        }
        let installs = [Install::for_source()?, Install::for_target()?];
        let has_pglogical = options.peers().contains(&Peer::Pglogical)
            && installs.iter().all(|install| install.has_extension("pglogical"));
        let settings = format!("{SETTINGS}{}", if has_pglogical { PGLOGICAL } else { "" });
        let server = |(cluster, workers): (Cluster, Vec<Cluster>)| {
            anyhow::Ok(Server {
                config: cluster.conninfo("postgres").parse()?,
                cluster: Some(cluster),
                workers,
                drops_databases: !has_pglogical,
            })
        };
        let source = server((Cluster::start(&installs[0], Role::Source, &settings)?, Vec::new()))?;
        let target = server(match options.citus {
            true => citus::start(
                &Install::with_citus()?.context(
                    "--citus needs CITUS_PG_CONFIG, the pg_config of a server that has Citus",
                )?,
                SETTINGS,
            )?,
            false => {
                let mut cluster = Cluster::start(
                    &installs[1],
                    Role::Target,
                    &(settings + options.disk.settings()),
                )?;
                if options.disk == Disk::Simulated {
                    cluster.prepare_slow_disk()?;
                }
                (cluster, Vec::new())
            }
        })?;
        Ok(Self {
            source,
            target,
            pgmi,
            release: options.release.clone(),
            has_pglogical,
            has_plugin: installs[0].has_plugin(),
        })
    }

    /// Gives the source the plugin of a peer that is pgmi, and returns its client.
    pub fn install(&self, peer: Peer) -> Result<PathBuf> {
        let Some((release, source)) = self.release.as_ref().zip(self.source.cluster.as_ref())
        else {
            return Ok(self.pgmi.clone());
        };
        let (dir, client) = match peer {
            Peer::Release => (release.clone(), release.join("release/pgmi")),
            _ => (target_dir(), self.pgmi.clone()),
        };
        source
            .replace_plugin(&dir.join(format!("plugin/{}/pgmi_output.so", source.install.major)))?;
        Ok(client)
    }

    /// The source's and the target's, if they are throwaway clusters.
    pub fn postmasters(&self) -> [Option<u32>; 2] {
        [&self.source, &self.target].map(|server| server.cluster.as_ref()?.pid())
    }
}

/// The first column of the first row, as text.
pub fn value(client: &mut Client, query: &str) -> Result<String> {
    let first = client.simple_query(query)?.into_iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
        _ => None,
    });
    Ok(first.unwrap_or_default())
}

impl Server {
    pub fn address(&self) -> (String, u16) {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(name)) => name.clone(),
            Some(Host::Unix(dir)) => dir.display().to_string(),
            None => "localhost".into(),
        };
        (host, self.config.get_ports().first().copied().unwrap_or(5432))
    }

    fn conninfo(&self, database: &str, (host, port): &(String, u16)) -> String {
        let quote = |text: &str| format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'"));
        let user = self.config.get_user().map(|user| format!(" user={}", quote(user)));
        let password = self
            .config
            .get_password()
            .map(|p| format!(" password={}", quote(&String::from_utf8_lossy(p))));
        let login = user.unwrap_or_default() + &password.unwrap_or_default();
        format!("host={} port={port} dbname={}{login}", quote(host), quote(database))
    }

    fn admin_conninfo(&self) -> String {
        self.conninfo(self.config.get_dbname().unwrap_or("postgres"), &self.address())
    }

    pub fn admin(&self) -> Result<Client> {
        let (host, port) = self.address();
        connect(&self.admin_conninfo()).with_context(|| format!("cannot connect to {host}:{port}"))
    }

    /// One of PostgreSQL's client programs.
    pub fn tool(&self, name: &str) -> Command {
        self.cluster.as_ref().map_or_else(|| Command::new(name), |cluster| cluster.tool(name))
    }

    /// The `PATH`, with those programs first.
    pub fn path(&self) -> String {
        let own = self.cluster.iter().map(|cluster| cluster.install.bin_dir.display().to_string());
        own.chain(std::env::var("PATH")).collect::<Vec<_>>().join(":")
    }

    pub fn create_database(&self) -> Result<Database> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("pgmi_bench_{}_{}", std::process::id(), NEXT.fetch_add(1, Relaxed));
        let mut admins = vec![self.admin_conninfo()];
        admins.extend(self.workers.iter().map(|worker| worker.conninfo("postgres")));
        for admin in &admins {
            connect(admin)?.batch_execute(&format!("CREATE DATABASE {name} TEMPLATE template0"))?;
        }
        if let Some(coordinator) = self.cluster.as_ref().filter(|_| !self.workers.is_empty()) {
            citus::join(coordinator, &self.workers, &name)?;
        }
        let conninfo = self.conninfo(&name, &self.address());
        Ok(Database {
            name,
            conninfo,
            admin: admins.remove(0),
            workers: admins,
            is_local: self.cluster.is_some(),
            can_be_dropped: self.drops_databases,
        })
    }

    /// The database as reached through a link on this port, or directly.
    pub fn route(&self, database: &Database, link: Option<u16>) -> String {
        self.conninfo(
            &database.name,
            &link.map_or_else(|| self.address(), |port| ("127.0.0.1".into(), port)),
        )
    }
}

/// Dropping it removes the database, with its subscriptions and slots.
pub struct Database {
    pub name: String,
    pub conninfo: String,
    admin: String,
    /// Of a Citus coordinator, as `admin`.
    workers: Vec<String>,
    is_local: bool,
    can_be_dropped: bool,
}

impl Database {
    pub fn connect(&self) -> Result<Client> {
        connect(&self.conninfo)
    }

    pub fn execute(&self, statements: &str) -> Result<()> {
        Ok(self.connect()?.batch_execute(statements)?)
    }

    /// One binary COPY. A throwaway server reads the file itself, which is the fastest way there is.
    pub fn load(&self, client: &mut Client, dump: &Dump) -> Result<()> {
        let copy = |from: &str| format!("COPY {} FROM {from} (FORMAT binary)", dump.table);
        if self.is_local {
            return Ok(client.batch_execute(&copy(&literal(&dump.file.path().to_string_lossy())))?);
        }
        let mut writer = client.copy_in(&copy("STDIN"))?;
        std::io::copy(&mut File::open(dump.file.path())?, &mut writer)?;
        Ok(writer.finish().map(drop)?)
    }

    /// Without partitions.
    pub fn tables(&self) -> Result<Vec<String>> {
        Ok(self.connect()?.query(USER_TABLES, &[])?.iter().map(|row| row.get(0)).collect())
    }

    /// The row count and a sum of row hashes for each table.
    pub fn digest(&self, tables: &[String]) -> Result<Vec<String>> {
        let mut client = self.connect()?;
        client.batch_execute(
            "SET TimeZone = 'UTC'; SET DateStyle = ISO; SET extra_float_digits = 3",
        )?;
        let digest = |table: &String| {
            value(
                &mut client,
                &format!(
                    "SELECT concat(count(*), ' ', sum(hashtextextended(ROW(t.*)::text, 0))) FROM {table} t"
                ),
            )
        };
        tables.iter().map(digest).collect()
    }

    /// Ends native replication into this database.
    pub fn drop_subscription(&self) -> Result<()> {
        let (mut client, name) = (self.connect()?, &self.name);
        if !client.query("SELECT FROM pg_subscription WHERE subname = $1", &[name])?.is_empty() {
            client.batch_execute(&format!("ALTER SUBSCRIPTION {name} DISABLE"))?;
            client.batch_execute(&format!("ALTER SUBSCRIPTION {name} SET (slot_name = NONE)"))?;
            client.batch_execute(&format!("DROP SUBSCRIPTION {name}"))?;
        }
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        self.drop_subscription()?;
        let (mut admin, name) = (connect(&self.admin)?, &self.name);
        let removal = if self.can_be_dropped {
            format!("DROP DATABASE {name}")
        } else {
            self.execute("BEGIN READ WRITE; DROP EXTENSION IF EXISTS pglogical CASCADE; DROP SCHEMA public CASCADE; COMMIT")?;
            format!(
                "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = '{name}'"
            )
        };
        const SESSIONS: &str =
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1";
        const WALSENDERS: &str =
            "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = $1";
        wait_until("a database to be free", Duration::from_secs(60), || {
            admin.execute(if self.can_be_dropped { SESSIONS } else { WALSENDERS }, &[name])?;
            Ok(admin.batch_execute(&removal).is_ok())
        })?;
        self.workers.iter().try_for_each(|worker| {
            Ok(connect(worker)?.batch_execute(&format!("{removal} WITH (FORCE)"))?)
        })
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            eprintln!("could not remove database {}: {error:#}", self.name);
        }
    }
}
