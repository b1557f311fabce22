//! Running pg_dump on the source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use pgmi_core::model::budget::FAR;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::captured::CAPTURE_SCHEMA;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql;
use pgmi_wire::internal::STATE_SCHEMA;

use super::archive::{self, ArchiveEntry};
use super::dump_proxy::DumpProxy;
use crate::pg::{Connection, Interrupt, Server};
use crate::source::{Snapshot, grant_to_read};

const POLL: Duration = Duration::from_millis(2);
const MAX_ATTEMPTS: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_millis(500);
const UNREADABLE_TABLES: &str = "pg_class c \
    WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND oid >= 16384 AND relnamespace::regnamespace::text NOT IN ('pgmi', 'pgmi_ddl') \
    AND NOT (has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT')) LIMIT 5";

/// The best pg_dump for the source, from the PATH or from where packages put it.
pub fn find_pg_dump(source: Capabilities) -> Result<PathBuf> {
    let mut wanted = source.pg_dump_versions();
    let best = wanted.clone().next().unwrap_or_default();
    let on_path =
        std::env::var_os("PATH").map(|path| std::env::split_paths(&path).collect::<Vec<_>>());
    let packaged = wanted.clone().flat_map(|version| {
        [format!("/usr/lib/postgresql/{version}/bin"), format!("/usr/pgsql-{version}/bin")]
    });
    let dirs = on_path.into_iter().flatten().chain(packaged.map(PathBuf::from));
    let mut programs: Vec<PathBuf> = dirs.map(|dir| dir.join("pg_dump")).collect();
    // Debian's wrapper chooses a version by rules of its own.
    programs.sort_by_key(|program| {
        program.canonicalize().is_ok_and(|path| path.ends_with("pg_wrapper"))
    });
    let mut found: BTreeMap<i32, PathBuf> = BTreeMap::new();
    for program in programs {
        let Ok(output) = Command::new(&program).arg("--version").output() else { continue };
        let printed = String::from_utf8_lossy(&output.stdout);
        match printed.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok()) {
            Some(version) if version == best => return Ok(program),
            Some(version) => drop(found.entry(version).or_insert(program)),
            None => {}
        }
    }
    if let Some(program) = wanted.find_map(|version| found.remove(&version)) {
        return Ok(program);
    }
    let there = match sql::list(found.keys()) {
        versions if versions.is_empty() => "there is none on the PATH".to_owned(),
        versions => format!("there is only pg_dump {versions}"),
    };
    Err(Error::stop(
        format!(
            "copying the schema of a source that runs {} needs pg_dump {best} or later, and {there}",
            source.major()
        ),
        format!(
            "install postgresql-client-{best} or that of the target's version, or put its pg_dump on the PATH"
        ),
    ))
}

fn io_failure(error: std::io::Error) -> Error {
    Error::fatal(error).context("cannot copy the schema")
}

/// pg_dump tells why it failed only in words. So after a failure, `catalog`, a connection that was open
/// all along, shows whether the source or the snapshot was lost. If not, it is tried again a few times,
/// which outlasts a concurrent DROP or the loss of pg_dump's own connection.
pub fn dump(
    source: &Server,
    catalog: &mut Connection,
    snapshot: Option<&Snapshot>,
    arguments: &[String],
) -> Result<Vec<ArchiveEntry>> {
    let program = find_pg_dump(catalog.capabilities())?;
    let mut attempts = 0;
    let encoding = catalog.default_client_encoding();
    let conninfo = catalog.conninfo_for_child();
    // It has no name, so nothing is left of it after a kill.
    let mut service_file = tempfile::tempfile().map_err(io_failure)?;
    service_file.write_all(conninfo.service_file.as_bytes()).map_err(io_failure)?;
    let new_command = || {
        let mut command = Command::new(&program);
        command
            .args([
                "--schema-only",
                "--format=custom",
                "--no-password",
                "--no-publications",
                "--no-subscriptions",
            ])
            .arg(format!("--encoding={encoding}"))
            .arg(format!("--exclude-schema={STATE_SCHEMA}"))
            .arg(format!("--exclude-schema={CAPTURE_SCHEMA}"))
            .args(arguments)
            .args(snapshot.map(|snapshot| format!("--snapshot={}", snapshot.name)));
        command
    };
    // The proxy passes on text in UTF-8 only. After any failure, pg_dump's own connection tells the cause, or succeeds.
    if encoding == "UTF8" && catalog.measure_distance()? >= FAR {
        match run_through_proxy(new_command(), source) {
            Ok(archive) => return archive::entries(&archive),
            Err(error) => log::debug!("pg_dump connects to the source itself: {error}"),
        }
    }
    let mut command = new_command();
    command
        .arg(format!("--dbname={}", conninfo.argument))
        .envs(conninfo.password.map(|password| ("PGPASSWORD", password)))
        .env("PGSERVICEFILE", "/dev/stdin")
        .env_remove("PGSERVICE")
        .stdin(service_file);
    loop {
        let failure = match run(&mut command, &source.interrupt) {
            Err(error) if error.is_fatal() => error,
            outcome => return archive::entries(&outcome?),
        };
        attempts += 1;
        let grant = grant_to_read(catalog.capabilities());
        let unreadable: Vec<(String, String)> = catalog.column(&format!(
            "SELECT json_build_array(oid::regclass, {grant}) FROM {UNREADABLE_TABLES}"
        ))?;
        let mut fresh = source.connect()?;
        snapshot.map(|snapshot| snapshot.import(&mut fresh)).transpose()?;
        if !unreadable.is_empty() {
            let names = sql::list(unreadable.iter().map(|(name, _)| name));
            let grants =
                sql::join(BTreeSet::from_iter(unreadable.iter().map(|(_, grant)| grant)), " ");
            return Err(failure
                .context(format!("pg_dump locks every table, and this role may not read {names}"))
                .with_hint(format!("on the source, run: {grants}")));
        }
        if attempts == MAX_ATTEMPTS {
            return Err(failure.with_hint(format!(
                "run {} --schema-only on the source by hand to find the cause, or install postgresql-client-{}",
program.display(),
catalog.capabilities().pg_dump_versions().next().unwrap_or_default()
            )));
        }
        source.interrupt.sleep(RETRY_DELAY)?;
    }
}

fn run_through_proxy(mut command: Command, source: &Server) -> Result<Vec<u8>> {
    let proxy = DumpProxy::start(source)?;
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG"))
    {
        command.env_remove(name);
    }
    let archive = run(command.arg(format!("--dbname={}", proxy.conninfo())), &source.interrupt);
    proxy.finish().and(archive)
}

fn read(mut file: File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map_err(io_failure)?;
    Ok(bytes)
}

/// Runs a tool to its end, and returns its output.
fn run(command: &mut Command, interrupt: &Interrupt) -> Result<Vec<u8>> {
    let start = |command: &mut Command| {
        let output = tempfile::tempfile()?;
        let errors = tempfile::tempfile()?;
        let child = command.stdout(output.try_clone()?).stderr(errors.try_clone()?).spawn()?;
        Ok((child, output, errors))
    };
    let (mut child, output, errors) = start(command).map_err(io_failure)?;
    let status = loop {
        if let Some(status) = child.try_wait().map_err(io_failure)? {
            break status;
        }
        interrupt.sleep(POLL).inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))?;
    };
    interrupt.check()?;
    if status.success() {
        return read(output);
    }
    Err(Error::fatal(String::from_utf8_lossy(&read(errors)?).trim().to_owned()))
}
