use std::fs;
use std::path::Path;

use pgmi_harness::{Cluster, free_port};

use super::{Db, Process};

/// Starts PgBouncer in front of the server's database `postgres`. `pool` has lines of its settings.
pub fn start_pooler(server: &Cluster, pool: &str) -> (Process, Db) {
    let (port, dir) = (free_port(), server.dir());
    let settings = format!(
        "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir =\nauth_type = any\n{pool}\n",
        server.port
    );
    fs::write(dir.join("pgbouncer.ini"), settings).unwrap();
    let program = ["/usr/sbin/pgbouncer", "pgbouncer"]
        .into_iter()
        .find(|path| Path::new(path).exists())
        .unwrap_or("pgbouncer");
    let pooler = Process::spawn(server.as_owner(Path::new(program)).arg("pgbouncer.ini"));
    let conninfo = format!("host=127.0.0.1 port={port} user=postgres dbname=postgres");
    let database = Db { for_pgmi: conninfo.clone(), conninfo };
    database.wait_for("true");
    (pooler, database)
}
