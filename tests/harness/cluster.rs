//! One throwaway cluster. It listens on loopback only, and is removed when it is dropped.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use postgres::{Client, NoTls};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::{Install, target_dir, wait_until};

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;
const SLOW_DISK_LIBRARY: &str = "slow_disk.so";
const START_TIMEOUT: Duration = Duration::from_secs(600);

/// Clusters of different roles have different system identifiers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Source,
    Target,
    /// A server on which the plugin was never installed.
    Bare,
    /// A source with no plugin either, as a managed service has it.
    Managed,
}

/// A port below the range that outgoing connections use, so that it stays free across a restart.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    loop {
        let port =
            10_000 + (std::process::id().wrapping_mul(997) + NEXT.fetch_add(1, Relaxed)) % 20_000;
        if TcpListener::bind(("127.0.0.1", port as u16)).is_ok() {
            return port as u16;
        }
    }
}

pub fn connect(conninfo: &str) -> Result<Client> {
    Ok(Client::connect(conninfo, NoTls)?)
}

pub struct Cluster {
    pub install: Install,
    pub port: u16,
    dir: Arc<TempDir>,
    postgres: PathBuf,
    libraries: PathBuf,
    server: Option<Child>,
    /// The role and the settings, if another test may have this cluster afterwards.
    kind: Option<String>,
    /// Whoever has reached the server's files or its process may have changed what no SQL can put right.
    is_touched: AtomicBool,
    /// Where the present user's part of the log begins.
    log_start: usize,
    undertaker: Option<Child>,
}

/// The clusters that wait for their next test.
static IDLE: Mutex<Vec<Cluster>> = Mutex::new(Vec::new());

impl Cluster {
    /// `settings` are lines for postgresql.conf.
    pub fn start(install: &Install, role: Role, settings: &str) -> Result<Self> {
        let mut cluster = Self::prepare(install, role)?;
        cluster.copy_template(role)?;
        let plugins = "output_plugin_libraries = 'pgoutput, pglogical_output, pgmi_output'";
        let plugins = if install.has_plugin_allow_list() { plugins } else { "" };
        cluster.configure(&format!(
            "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nwal_level = logical\n\
             max_prepared_transactions = 8\nwal_retrieve_retry_interval = 20ms\n{plugins}\n{settings}"
        ))?;
        cluster.resume()?;
        Ok(cluster)
    }

    /// As `start`, but it takes a cluster that an earlier test has neither stopped nor reconfigured, if there is one.
    /// Only one test has a cluster at a time, since a new slot waits for open transactions in any database.
    pub fn reuse_or_start(install: &Install, role: Role, settings: &str) -> Result<Self> {
        let kind = Some(format!("{} {role:?} {settings}", install.bin_dir.display()));
        let idle = IDLE
            .lock()
            .ok()
            .and_then(|mut idle| idle.extract_if(.., |cluster| cluster.kind == kind).next());
        if let Some(cluster) = idle {
            return Ok(cluster);
        }
        let mut cluster = Self::start(install, role, settings)?;
        cluster.kind = kind;
        *cluster.is_touched.get_mut() = false;
        Ok(cluster)
    }

    /// Makes the server as good as new, and leaves it to the next test.
    fn make_idle(&mut self) -> Result<()> {
        ensure!(
            !*self.is_touched.get_mut() && !self.log().contains("terminated by signal"),
            "it was touched"
        );
        reset(&self.conninfo("template1"), self.install.major)?;
        let server = self.server.as_ref().context("it is stopped")?.id().to_string();
        // Nothing drops a static, so this process ends the server once the tests' own has closed its input.
        let script = r#"read -r _; kill -QUIT "$1"; while [ -e "$2/data/postmaster.pid" ] && kill -0 "$1"; do sleep 0.1; done; rm -rf "$2""#;
        let mut undertaker = Command::new("sh");
        undertaker
            .args(["-c", script, "sh", &server])
            .arg(self.dir.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0);
        let idle = Self {
            install: self.install.clone(),
            port: self.port,
            dir: self.dir.clone(),
            postgres: self.postgres.clone(),
            libraries: self.libraries.clone(),
            undertaker: Some(self.undertaker.take().map_or_else(|| undertaker.spawn(), Ok)?),
            log_start: self.whole_log().len(),
            server: self.server.take(),
            kind: self.kind.take(),
            is_touched: false.into(),
        };
        IDLE.lock().unwrap_or_else(PoisonError::into_inner).push(idle);
        Ok(())
    }

    /// A stopped copy of this cluster: a standby of it, or else a backup.
    pub fn base_backup(&self, as_standby: bool) -> Result<Self> {
        // A standby would replay the cleaning up for the next test.
        self.is_touched.store(true, Relaxed);
        let copy = Self::prepare(&self.install, Role::Source)?;
        let mut backup = copy.as_owner(&self.install.bin_dir.join("pg_basebackup"));
        backup.args(["--checkpoint=fast", "--no-sync", "--dbname", &self.conninfo("postgres")]);
        run(backup
            .arg("--pgdata")
            .arg(copy.data_dir())
            .args(as_standby.then_some("--write-recovery-conf")))?;
        Ok(copy)
    }

    fn prepare(install: &Install, role: Role) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("pgmi-cluster-").tempdir()?;
        let (postgres, libraries) = install
            .mirror(&dir.path().join("install"), !matches!(role, Role::Bare | Role::Managed))?;
        let cluster = Self {
            install: install.clone(),
            port: free_port(),
            dir: dir.into(),
            postgres,
            libraries,
            server: None,
            kind: None,
            is_touched: true.into(),
            log_start: 0,
            undertaker: None,
        };
        fs::set_permissions(cluster.dir(), Permissions::from_mode(0o755))?;
        cluster.hand_over(cluster.dir())?;
        Ok(cluster)
    }

    /// initdb runs once for each version and role, since copying its result is much quicker.
    fn copy_template(&self, role: Role) -> Result<()> {
        let name = format!("{}-{role:?}", self.install.version).replace(' ', "-");
        let template = target_dir().join("clusters").join(name);
        if template.exists() {
            run(Command::new("cp").arg("-a").arg(&template).arg(self.data_dir()))?;
            return self.hand_over(&self.data_dir());
        }
        let mut initdb = self.as_owner(&self.install.bin_dir.join("initdb"));
        run(initdb
            .args([
                "--username=postgres",
                "--auth=trust",
                "--encoding=UTF8",
                "--locale=C",
                "--no-sync",
            ])
            .arg(self.data_dir()))?;
        let parent = template.parent().context("the template has no directory")?;
        fs::create_dir_all(parent)?;
        let staging = TempDir::new_in(parent)?;
        run(Command::new("cp").arg("-a").arg(self.data_dir()).arg(staging.path().join("data")))?;
        // Another test may have got there first.
        let _ = fs::rename(staging.path().join("data"), template);
        Ok(())
    }

    pub fn dir(&self) -> &Path {
        self.is_touched.store(true, Relaxed);
        self.dir.path()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir().join("data")
    }

    /// Gives a file or a directory to the user that the server runs as.
    pub fn hand_over(&self, path: &Path) -> Result<()> {
        if geteuid().is_root() {
            run(Command::new("chown").args(["-hR", &format!("{NOBODY}:{NOBODY}")]).arg(path))?;
        }
        Ok(())
    }

    /// A command that runs as the user that the server runs as.
    pub fn as_owner(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir()).stdin(Stdio::null());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY).env("HOME", self.dir());
        }
        command
    }

    /// One of PostgreSQL's client programs.
    pub fn tool(&self, name: &str) -> Command {
        Command::new(self.install.bin_dir.join(name))
    }

    /// Connections that are opened from now on load this build of the plugin.
    pub fn replace_plugin(&self, plugin: &Path) -> Result<()> {
        self.is_touched.store(true, Relaxed);
        run(Command::new("install").arg(plugin).arg(self.libraries.join("pgmi_output.so")))
    }

    /// Restarts the server so that `set_disk_slow` can slow its reads down. That is a simulation; see `slow_disk.c`.
    pub fn prepare_slow_disk(&mut self) -> Result<()> {
        let source = self.dir().join("slow_disk.c");
        fs::write(&source, include_str!("slow_disk.c"))?;
        run(Command::new("cc")
            .args(["-O2", "-shared", "-fPIC", "-o"])
            .arg(self.dir().join(SLOW_DISK_LIBRARY))
            .arg(source))?;
        self.stop()?;
        self.resume()
    }

    pub fn set_disk_slow(&self, is_slow: bool) -> Result<()> {
        let switch = self.data_dir().join("slow_disk");
        fs::write(&switch, "")?;
        if is_slow { Ok(()) } else { Ok(fs::remove_file(switch)?) }
    }

    /// Appends to postgresql.conf. It takes effect at the next start or reload.
    pub fn configure(&self, settings: &str) -> Result<()> {
        let mut file =
            OpenOptions::new().append(true).open(self.data_dir().join("postgresql.conf"))?;
        Ok(writeln!(file, "{settings}")?)
    }

    pub fn conninfo(&self, database: &str) -> String {
        format!("host=127.0.0.1 port={} user=postgres dbname={database}", self.port)
    }

    pub fn pid(&self) -> Option<u32> {
        self.is_touched.store(true, Relaxed);
        self.server.as_ref().map(Child::id)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(self.whole_log().get(self.log_start..).unwrap_or_default())
            .into_owned()
    }

    fn whole_log(&self) -> Vec<u8> {
        fs::read(self.dir.path().join("log")).unwrap_or_default()
    }

    /// Starts the stopped server, and waits until it takes connections.
    pub fn resume(&mut self) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.dir().join("log"))?;
        let mut command = self.as_owner(&self.postgres);
        command.arg("-D").arg(self.data_dir()).args(["-p", &self.port.to_string()]);
        command.arg(format!("--dynamic_library_path={}", self.libraries.display()));
        command.envs(
            Some(self.dir().join(SLOW_DISK_LIBRARY))
                .filter(|library| library.exists())
                .map(|library| ("LD_PRELOAD", library)),
        );
        let server = self.server.insert(command.stdout(log.try_clone()?).stderr(log).spawn()?);
        let status_file = self.dir.path().join("data/postmaster.pid");
        let started = wait_until("the server to start", START_TIMEOUT, || {
            ensure!(server.try_wait()?.is_none(), "the server exited");
            let status = fs::read_to_string(&status_file).unwrap_or_default();
            Ok(status.starts_with(&format!("{}\n", server.id())) && status.contains("\nready"))
        });
        started.with_context(|| self.log())
    }

    /// A clean shutdown, as `pg_ctl stop -m fast`.
    pub fn stop(&mut self) -> Result<()> {
        self.end(Signal::INT)
    }

    /// Ends the server at once, with no checkpoint, losing the WAL that it had not written.
    pub fn crash(&mut self) -> Result<()> {
        self.end(Signal::QUIT)
    }

    fn end(&mut self, signal: Signal) -> Result<()> {
        *self.is_touched.get_mut() = true;
        if let Some(mut undertaker) = self.undertaker.take() {
            undertaker.kill()?;
            undertaker.wait()?;
        }
        let Some(server) = &mut self.server else { return Ok(()) };
        if server.try_wait()?.is_none() {
            kill_process(Pid::from_child(server), signal)?;
            wait_until("the server to stop", Duration::from_secs(45), || {
                Ok(server.try_wait()?.is_some())
            })?;
        }
        self.server = None;
        Ok(())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.make_idle().is_ok() {
            return;
        }
        let _ = self.crash();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- the server on port {} logged:", self.port);
            lines[lines.len().saturating_sub(15)..]
                .iter()
                .for_each(|line| eprintln!("{line:.300}"));
        }
    }
}

/// Ends all sessions, and removes the slots, the databases and the roles. It fails if anything else is left.
fn reset(conninfo: &str, major: u32) -> Result<()> {
    let mut client = connect(conninfo)?;
    let mut column = |query: &str| -> Result<Vec<String>> {
        Ok(client.query(query, &[])?.iter().map(|row| row.get(0)).collect())
    };
    let left = column(
        "SELECT gid FROM pg_prepared_xacts UNION ALL SELECT subname::text FROM pg_subscription \
         UNION ALL SELECT spcname::text FROM pg_tablespace WHERE oid >= 16384 \
         UNION ALL SELECT name FROM pg_file_settings WHERE sourcefile LIKE '%auto.conf' \
         UNION ALL SELECT name FROM pg_settings WHERE sourcefile LIKE '%auto.conf' \
         UNION ALL SELECT 'a setting' FROM pg_db_role_setting WHERE setdatabase = 0 AND setrole < 16384 \
         UNION ALL SELECT rolname::text FROM pg_authid WHERE oid < 16384 AND xmin::text::int8 >= (SELECT xmin::text::int8 FROM pg_database WHERE datname = 'postgres')",
    )?;
    ensure!(left.is_empty(), "it has {left:?}");
    let others = "SELECT pg_terminate_backend(pid)::text FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND backend_type IN ('client backend', 'walsender')";
    wait_until("the sessions to end", Duration::from_secs(2), || Ok(column(others)?.is_empty()))?;
    let mut statements = column(
        "SELECT format('SELECT pg_drop_replication_slot(%L)', slot_name) FROM pg_replication_slots \
         UNION ALL SELECT format('DROP DATABASE %I', datname) FROM pg_database WHERE NOT datistemplate \
         UNION ALL SELECT format('DROP ROLE %I', rolname) FROM pg_roles WHERE oid >= 16384",
    )?;
    statements.push(format!(
        "CREATE DATABASE postgres TEMPLATE template0{}",
        if major >= 15 { " STRATEGY file_copy" } else { "" }
    ));
    statements.push(
        "COMMENT ON DATABASE postgres IS 'default administrative connection database'".into(),
    );
    statements.iter().try_for_each(|statement| Ok(client.batch_execute(statement)?))
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    if !output.status.success() {
        bail!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(())
}
