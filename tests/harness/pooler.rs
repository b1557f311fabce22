//! A throwaway PgBouncer.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::Result;

use crate::{Cluster, connect, free_port, wait_until};

/// It is killed when it is dropped.
pub struct Pooler {
    pub port: u16,
    pub settings_file: PathBuf,
    process: Child,
}

impl Pooler {
    /// Serves one of the server's databases as `shop`, and as `other`. `pool` has lines of its settings.
    pub fn start(server: &Cluster, database: &str, pool: &str) -> Result<Self> {
        let (port, settings_file) = (free_port(), server.dir().join("pgbouncer.ini"));
        let entry = server.conninfo(database);
        let settings = format!(
            "[databases]\nshop = {entry}\nother = {entry}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = any\nadmin_users = postgres\n{pool}\n"
        );
        fs::write(&settings_file, settings)?;
        let mut command = server.as_owner(Path::new("pgbouncer"));
        let process = command.arg(&settings_file).stderr(Stdio::null()).spawn()?;
        let pooler = Self { port, settings_file, process };
        wait_until("PgBouncer to start", Duration::from_secs(60), || {
            Ok(connect(&pooler.conninfo("shop")).is_ok())
        })?;
        Ok(pooler)
    }

    pub fn conninfo(&self, database: &str) -> String {
        format!("host=127.0.0.1 port={} user=postgres dbname={database}", self.port)
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
