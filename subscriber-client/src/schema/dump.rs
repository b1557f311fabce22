//! A schema dump of the source: running pg_dump, listing its entries, and rendering some as SQL.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use pgmi_wire::internal::STATE_SCHEMA;

use crate::model::error::{Error, Result};
use crate::model::interrupt::Interrupt;
use crate::model::sql;
use crate::pg::{Connection, Server};
use crate::source::Snapshot;

const POLL: Duration = Duration::from_millis(2);
const MAX_ATTEMPTS: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_millis(500);
const UNREADABLE_TABLES: &str = "SELECT oid::regclass FROM pg_class \
    WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND oid >= 16384 AND relnamespace::regnamespace::text <> 'pgmi' \
    AND NOT (has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT')) LIMIT 5";

/// The directory of a pg_dump that can read the source: from the PATH, or where packages put it.
pub fn find_pg_dump(source_major: i32) -> Result<PathBuf> {
    let on_path =
        std::env::var_os("PATH").map(|path| std::env::split_paths(&path).collect::<Vec<_>>());
    let packaged = [
        format!("/usr/lib/postgresql/{source_major}/bin"),
        format!("/usr/pgsql-{source_major}/bin"),
    ];
    let mut dirs = [on_path.unwrap_or_default(), packaged.map(PathBuf::from).to_vec()].concat();
    // Debian's wrapper starts Perl for each call, and pg_restore is called for each table.
    dirs.sort_by_key(|dir| {
        dir.join("pg_dump").canonicalize().is_ok_and(|path| path.ends_with("pg_wrapper"))
    });
    let mut newest = None;
    for dir in dirs {
        let Ok(output) = Command::new(dir.join("pg_dump")).arg("--version").output() else {
            continue;
        };
        let version = String::from_utf8_lossy(&output.stdout);
        let major = version
            .split(|c: char| !c.is_ascii_digit())
            .find_map(|digits| digits.parse::<i32>().ok());
        if major >= Some(source_major) {
            return Ok(dir);
        }
        newest = newest.max(major);
    }
    let cause = match newest {
        Some(major) => {
            format!("pg_dump {major} is older than the source, which runs {source_major}")
        }
        None => "--copy-schema needs pg_dump, and there is none on the PATH".to_owned(),
    };
    Err(Error::stop(
        cause,
        format!("install postgresql-client-{source_major}, or put its pg_dump on the PATH"),
    ))
}

pub struct Entry {
    pub id: u32,
    /// The catalog that holds the object and its OID there, or zeros for a grant or a comment.
    pub address: (u32, u32),
    /// Its kind, schema, name and owner, as pg_restore lists them.
    pub description: String,
    pub dependencies: Vec<u32>,
}

pub struct Dump {
    tools: PathBuf,
    dump: File,
    interrupt: Interrupt,
}

fn io_failure(error: std::io::Error) -> Error {
    Error::fatal(error).context("cannot copy the schema")
}

impl Dump {
    /// pg_dump tells why it failed only in words. So after a failure, `catalog`, a connection that
    /// was open all along, shows whether the source or the snapshot was lost. If not, it is tried
    /// again a few times, which outlasts a concurrent DROP or the loss of pg_dump's own connection.
    pub fn take(
        source: &Server,
        catalog: &mut Connection,
        snapshot: Option<&Snapshot>,
    ) -> Result<Self> {
        let mut attempts = 0;
        loop {
            let failure = match Self::dump_once(source, catalog.major_version(), snapshot) {
                Err(error) if error.is_fatal() => error,
                outcome => return outcome,
            };
            attempts += 1;
            let unreadable: Vec<String> = catalog.column(UNREADABLE_TABLES)?;
            let mut fresh = source.connect()?;
            snapshot.map(|snapshot| snapshot.import(&mut fresh)).transpose()?;
            if !unreadable.is_empty() {
                let fix = format!(
                    "pg_dump locks every table, and this role may not read {}\n  on the source, run: GRANT pg_read_all_data TO {};",
                    sql::list(unreadable),
                    catalog.user()
                );
                return Err(failure.with_hint(fix));
            }
            if attempts == MAX_ATTEMPTS {
                return Err(failure
                    .with_hint("make pg_dump --schema-only work with --source, then run again"));
            }
            source.interrupt.sleep(RETRY_DELAY)?;
        }
    }

    fn dump_once(source: &Server, source_major: i32, snapshot: Option<&Snapshot>) -> Result<Self> {
        let tools = find_pg_dump(source_major)?;
        let (conninfo, password) = source.conninfo.for_child();
        let mut command = Command::new(tools.join("pg_dump"));
        command
            .args(["--schema-only", "--format=custom", "--encoding=UTF8", "--no-password"])
            .args(["--no-publications", "--no-subscriptions"])
            .arg(format!("--exclude-schema={STATE_SCHEMA}"))
            .arg(format!("--dbname={conninfo}"))
            .args(snapshot.map(|snapshot| format!("--snapshot={}", snapshot.name)))
            .envs(password.map(|password| ("PGPASSWORD", password)));
        let dump = run(command.stdin(Stdio::null()), &source.interrupt)?;
        Ok(Self { tools, dump, interrupt: source.interrupt.clone() })
    }

    /// In an order in which they can be created.
    pub fn entries(&mut self) -> Result<Vec<Entry>> {
        let mut entries: Vec<Entry> = Vec::new();
        for line in self.restore(&["--list".as_ref(), "--verbose".as_ref()])?.lines() {
            if let Some((ids, entry)) = line.strip_prefix(";\tdepends on:").zip(entries.last_mut())
            {
                entry.dependencies.extend(ids.split(' ').filter_map(|id| id.parse::<u32>().ok()));
            }
            entries.extend(parse_entry(line));
        }
        Ok(entries)
    }

    /// The SQL that creates these entries, with their owners.
    pub fn script(&mut self, ids: &[u32]) -> Result<String> {
        let list = tempfile::NamedTempFile::new().map_err(io_failure)?;
        std::fs::write(&list, sql::join(ids, ";\n") + ";\n").map_err(io_failure)?;
        let script = self.restore(&["--file=-".as_ref(), "--use-list".as_ref(), list.path()])?;
        // The psql commands around the script have a random key. An older target lacks the setting.
        let key =
            script.lines().find_map(|line| line.strip_prefix("\\restrict ")).unwrap_or_default();
        let unwanted = [
            format!("\\restrict {key}"),
            format!("\\unrestrict {key}"),
            "SET transaction_timeout = 0;".into(),
        ];
        Ok(unwanted
            .iter()
            .fold(script.clone(), |script, line| script.replacen(&format!("\n{line}\n"), "\n", 1)))
    }

    fn restore(&mut self, arguments: &[&Path]) -> Result<String> {
        self.dump.rewind().map_err(io_failure)?;
        let mut command = Command::new(self.tools.join("pg_restore"));
        command.args(arguments).stdin(self.dump.try_clone().map_err(io_failure)?);
        read(&mut run(&mut command, &self.interrupt)?)
    }
}

fn parse_entry(line: &str) -> Option<Entry> {
    let (id, rest) = line.split_once("; ")?;
    let mut words = rest.splitn(3, ' ');
    Some(Entry {
        id: id.parse().ok()?,
        address: (words.next()?.parse().ok()?, words.next()?.parse().ok()?),
        description: words.next()?.to_owned(),
        dependencies: Vec::new(),
    })
}

fn read(file: &mut File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map_err(io_failure)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Runs a tool to its end, and returns its output in a file that has no name.
fn run(command: &mut Command, interrupt: &Interrupt) -> Result<File> {
    let start = |command: &mut Command| {
        let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let child = command.stdout(output.try_clone()?).stderr(errors.try_clone()?).spawn()?;
        Ok((child, output, errors))
    };
    let (mut child, output, mut errors) = start(command).map_err(io_failure)?;
    let status = loop {
        if let Some(status) = child.try_wait().map_err(io_failure)? {
            break status;
        }
        interrupt.sleep(POLL).inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))?;
    };
    interrupt.check()?;
    if status.success() {
        return Ok(output);
    }
    Err(Error::fatal(read(&mut errors)?.trim().to_owned()))
}
