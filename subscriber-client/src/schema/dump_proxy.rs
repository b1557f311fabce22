//! Passes pg_dump's queries on to a distant source, with few round trips.
//!
//! pg_dump asks for one object at a time, and the older it is, the more kinds it asks for in that way. So once it repeats a
//! query with another OID, the same is asked in advance for other objects of that kind. Such an answer is used only for the
//! very same text, and comes from the same transaction, so the dump is what it would have been. Its locks need no answer, and
//! go with its next query.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::query::Query;
use rustc_hash::{FxHashMap, FxHashSet};
use tempfile::TempDir;

use crate::pg::{Connection, Frontend, Interrupt, Reply, Server, TICK, Task};

const ASKED_AT_ONCE: usize = 256;
const FIRST_USER_OID: u32 = 16384;
const PORT: u16 = 5432;

/// The other objects of the same kind as this one, but for those of extensions.
const SIMILAR_OBJECTS: &str = "SELECT oid::pg_catalog.int8 FROM ( \
        SELECT oid FROM pg_class WHERE relpersistence <> 't' AND relkind = (SELECT relkind FROM pg_class WHERE oid = $1) \
        UNION ALL SELECT oid FROM pg_proc WHERE prokind = (SELECT prokind FROM pg_proc WHERE oid = $1) \
        UNION ALL SELECT oid FROM pg_type WHERE typtype <> 'c' AND typtype = (SELECT typtype FROM pg_type WHERE oid = $1)) AS o \
    WHERE oid >= 16384 AND oid NOT IN (SELECT objid FROM pg_depend WHERE deptype = 'e')";

/// It serves one pg_dump. Drop it only once that has ended.
pub struct DumpProxy {
    conninfo: String,
    task: Task<()>,
}

impl DumpProxy {
    pub fn start(source: &Server) -> Result<Self> {
        // Only this user may enter the folder, since whoever connects has pgmi's rights on the source.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().permissions(private).tempdir().map_err(failure)?;
        let listener =
            UnixListener::bind(folder.path().join(format!(".s.PGSQL.{PORT}"))).map_err(failure)?;
        let conninfo =
            format!("host='{}' port={PORT} dbname=pgmi user=pgmi", escaped(folder.path()));
        let source = source.clone();
        let task = Task::spawn(&source.interrupt.clone(), move |own| {
            let source = source.interrupted_by(&own).connect()?;
            serve(accept(listener, folder, &own)?, source)
        });
        Ok(Self { conninfo, task })
    }

    pub fn conninfo(&self) -> &str {
        &self.conninfo
    }

    /// Its error says more than that of pg_dump, which only sees its connection close.
    pub fn finish(self) -> Result<()> {
        self.task.interrupt();
        self.task.join().or_else(|error| if error.is_interrupted() { Ok(()) } else { Err(error) })
    }
}

fn escaped(path: &Path) -> String {
    path.to_string_lossy().replace('\\', "\\\\").replace('\'', "\\'")
}

fn failure(error: io::Error) -> Error {
    Error::fatal(error).context("cannot pass on pg_dump's queries")
}

/// It removes the folder, so that no one else can connect and a kill leaves nothing behind.
fn accept(listener: UnixListener, _folder: TempDir, interrupt: &Interrupt) -> Result<UnixStream> {
    listener.set_nonblocking(true).map_err(failure)?;
    loop {
        match listener.accept() {
            Ok((socket, _)) => {
                return socket.set_nonblocking(false).map(|()| socket).map_err(failure);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                interrupt.sleep(TICK / 10)?
            }
            Err(error) => return Err(failure(error)),
        }
    }
}

fn serve(socket: UnixStream, mut source: Connection) -> Result<()> {
    // pg_dump counts on the server's own settings, but for these two, which it is told of.
    source
        .execute("RESET ALL; SET client_encoding = UTF8; SET standard_conforming_strings = on")?;
    let parameters = [
        ("server_version", source.server_version()),
        ("client_encoding", "UTF8".to_owned()),
        ("standard_conforming_strings", "on".to_owned()),
    ];
    let mut pg_dump = Frontend::greet(socket, &parameters).map_err(failure)?;
    let mut answers = Answers {
        source,
        unsent: Vec::new(),
        in_advance: FxHashMap::default(),
        patterns: FxHashMap::default(),
    };
    while let Some(query) = pg_dump.next_query().map_err(failure)? {
        pg_dump.answer(&answers.to(query)?).map_err(failure)?;
    }
    Ok(())
}

struct Answers {
    source: Connection,
    unsent: Vec<String>,
    /// By the text of their queries.
    in_advance: FxHashMap<String, Reply>,
    /// By the parts of a query around its OID.
    patterns: FxHashMap<Vec<String>, Pattern>,
}

#[derive(Default)]
struct Pattern {
    asked: FxHashSet<u32>,
    /// The objects that it may still be asked for, once it has been repeated.
    candidates: Option<Vec<u32>>,
}

/// The one OID in quotes that a query has, and the parts of the query around it.
fn split_at_oid(query: &str) -> Option<(u32, Vec<String>)> {
    let mut oids = query
        .split('\'')
        .filter_map(|part| part.parse::<u32>().ok())
        .filter(|&oid| oid >= FIRST_USER_OID);
    let oid = oids.next()?;
    oids.all(|other| other == oid)
        .then(|| (oid, query.split(&format!("'{oid}'")).map(str::to_owned).collect()))
}

impl Answers {
    fn to(&mut self, query: String) -> Result<Reply> {
        if query.starts_with("LOCK TABLE ") || query.starts_with("PREPARE ") {
            self.unsent.push(query);
            return Ok(Reply::default());
        }
        if let Some(reply) = self.in_advance.remove(&query) {
            return Ok(reply);
        }
        let is_query = ["SELECT ", "EXECUTE "].iter().any(|word| query.starts_with(word));
        let mut all = std::mem::take(&mut self.unsent);
        all.push(query.clone());
        let reply = self.source.query(&all.join("\n; "))?;
        if reply.columns().is_empty() {
            // It may have changed a setting.
            self.in_advance.clear();
        }
        if let Some((oid, parts)) = split_at_oid(&query).filter(|_| is_query) {
            self.ask_in_advance(oid, parts)?;
        }
        Ok(reply)
    }

    fn ask_in_advance(&mut self, oid: u32, parts: Vec<String>) -> Result<()> {
        let pattern = self.patterns.entry(parts.clone()).or_default();
        pattern.asked.insert(oid);
        let candidates = match &mut pattern.candidates {
            Some(candidates) => candidates,
            None if pattern.asked.len() < 3 => return Ok(()),
            none => {
                none.insert(self.source.column(self.source.spell(bind!(SIMILAR_OBJECTS, oid)))?)
            }
        };
        let next = candidates.drain(candidates.len().saturating_sub(ASKED_AT_ONCE)..);
        let queries: Vec<String> = next
            .filter(|oid| pattern.asked.insert(*oid))
            .map(|oid| parts.join(&format!("'{oid}'")))
            .collect();
        if queries.is_empty() {
            return Ok(());
        }
        let all = ["SAVEPOINT ahead".into()]
            .into_iter()
            .chain(queries.iter().map(Query::from))
            .chain(["RELEASE ahead".into()]);
        match self.source.run_all(all) {
            Ok(replies) => {
                self.in_advance.extend(queries.into_iter().zip(replies.into_iter().skip(1)))
            }
            // pg_dump may never have asked for the object at fault.
            Err(error) if error.is_undone_by_savepoint() => {
                candidates.clear();
                self.source.execute("ROLLBACK TO ahead; RELEASE ahead")?;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_query_about_one_object_of_the_user_has_a_pattern() {
        for (query, expected) in [
            ("EXECUTE dumpFunc('16400')", Some((16400, "EXECUTE dumpFunc(|)"))),
            (
                "SELECT 'r', '0' WHERE a = '16400'::oid OR b = '16400'",
                Some((16400, "SELECT 'r', '0' WHERE a = |::oid OR b = |")),
            ),
            ("SELECT WHERE a = '16400' AND b = '16401'", None),
            ("SELECT format_type('23')", None),
            ("SELECT unnest('{16400,16401}'::oid[])", None),
        ] {
            let found = split_at_oid(query).map(|(oid, parts)| (oid, parts.join("|")));
            assert_eq!(found, expected.map(|(oid, parts)| (oid, parts.to_owned())));
        }
    }
}
