//! The move scenario: its database, and how each peer other than pgmi moves that.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use postgres::Client;

use crate::choices::Peer;
use crate::peer::Subscriber;
use crate::servers::{Database, Servers, value};
use crate::workload::literal;

const JOBS: &str = "--jobs=4";

/// Most databases have one large table for many small ones.
pub const SMALL_TABLES: &str = "CREATE TABLE countries (id int PRIMARY KEY); INSERT INTO countries SELECT generate_series(0, 49); \
    DO $$ BEGIN FOR i IN 1..200 LOOP EXECUTE format('\
        CREATE TABLE list_%s (id serial PRIMARY KEY, country int REFERENCES countries, name text); CREATE INDEX ON list_%1$s (name); \
        INSERT INTO list_%1$s (country, name) SELECT g %% 50, md5(g::text) FROM generate_series(1, 300) g', i); \
    END LOOP; END $$; ANALYZE";

pub fn has_pgcopydb() -> bool {
    Command::new("pgcopydb").arg("--version").output().is_ok()
}

pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

pub fn move_by_peer(
    subscriber: &mut Subscriber,
    target: &mut Client,
    servers: &Servers,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let archive = folder.path().join("archive");
    let from = subscriber.source.clone();
    let to = subscriber.target_route.clone();
    if subscriber.peer == Peer::Pgcopydb {
        let mut command = Command::new("pgcopydb");
        command
            .args(["clone", "--source", &from, "--target", &to, "--table-jobs=8", "--dir"])
            .arg(archive);
        return run(command.env("PATH", servers.source.path()).env("XDG_DATA_HOME", folder.path()));
    }
    let is_native = subscriber.peer != Peer::PgRestore;
    let mut dump = servers.source.tool("pg_dump");
    dump.args([
        "--format=directory",
        "--compress=0",
        "--no-sync",
        "--no-publications",
        "--dbname",
        &from,
    ]);
    run(dump.arg(if is_native { "--schema-only" } else { JOBS }).arg("--file").arg(&archive))?;
    let restore = |section: &str| {
        let mut command = servers.target.tool("pg_restore");
        run(command
            .args([JOBS, "--section", section, "--dbname", &to])
            .arg(&archive)
            .env("PGOPTIONS", "-c synchronous_commit=off"))
    };
    restore("pre-data")?;
    if is_native {
        target.batch_execute(&format!(
            "CREATE SUBSCRIPTION {} CONNECTION {} PUBLICATION bench WITH (binary = {})",
            subscriber.target.name,
            literal(&from),
            subscriber.peer == Peer::Native
        ))?;
        subscriber.wait_for(0, target)?;
    } else {
        restore("data")?;
    }
    restore("post-data")?;
    Ok(target.batch_execute("ANALYZE")?)
}

/// Fails unless the target has as many indexes, valid foreign keys and analyzed tables as the source.
pub fn check_complete(source: &Database, target: &Database) -> Result<()> {
    const COUNTS: &str = "SELECT concat_ws(' ', (SELECT count(*) FROM pg_indexes WHERE schemaname = 'public'), \
        (SELECT count(*) FROM pg_constraint WHERE contype = 'f' AND convalidated AND connamespace = 'public'::regnamespace), \
        (SELECT count(DISTINCT tablename) FROM pg_stats WHERE schemaname = 'public'))";
    let expected = value(&mut source.connect()?, COUNTS)?;
    let found = value(&mut target.connect()?, COUNTS)?;
    ensure!(
        found == expected,
        "the target has {found} indexes, foreign keys and analyzed tables, and the source {expected}"
    );
    Ok(())
}
