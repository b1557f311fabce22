//! A slot's snapshot, which is the only kind that has a known place in the stream.

use std::sync::Mutex;

use pgmi_core::model::error::{Error, ErrorKind, Result, SqlState};
use pgmi_core::model::sql::literal;
use pgmi_wire::Lsn;

use crate::pg::Connection;

/// It sees exactly the transactions that end at or before `lsn`, and can be imported until the
/// connection that made it runs another command.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub name: String,
    pub lsn: Lsn,
}

impl Snapshot {
    /// The two statements that begin a transaction in the snapshot.
    pub fn begin_statements(&self) -> [String; 2] {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY".to_owned();
        [begin, format!("SET TRANSACTION SNAPSHOT {}", literal(&self.name))]
    }

    /// Begins a transaction in the snapshot, which lasts as long as the connection.
    pub fn import(&self, source: &mut Connection) -> Result<()> {
        source.execute(&self.begin_statements().join("; ")).map(drop).map_err(Self::explain)
    }

    /// Whether an error of statements that start with `begin_statements` means that the snapshot went
    /// with its connection. The SQLSTATE for that depends on the version and the moment.
    pub fn is_gone(error: &Error) -> bool {
        const IMPORT: usize = 1;
        const GONE: [SqlState; 3] =
            [SqlState::INVALID_PARAMETER_VALUE, SqlState::UNDEFINED_OBJECT, SqlState::NOT_IN_STATE];
        error.server().is_some_and(|e| e.statement == IMPORT) && error.is_any_of(&GONE)
    }

    /// A snapshot that is gone is no reason to stop.
    pub fn explain(error: Error) -> Error {
        if !Self::is_gone(&error) {
            return error;
        }
        error.into_kind(ErrorKind::Transient).context("lost the connection that held the snapshot")
    }
}

/// A snapshot that an ordinary connection has exported again. The slot that made it is then free to
/// stream or to go, and keeps no WAL for it.
pub struct HeldSnapshot {
    pub snapshot: Snapshot,
    /// It is inside the snapshot's transaction, so it must keep no table's lock.
    pub holder: Mutex<Connection>,
}

impl HeldSnapshot {
    pub fn new(snapshot: &Snapshot, mut holder: Connection) -> Result<Self> {
        let import = snapshot.begin_statements().join("; ");
        let exported = holder.query(&format!("{import}; SELECT pg_export_snapshot()"));
        let name = exported.map_err(Snapshot::explain)?.get(0)?;
        Ok(Self { snapshot: Snapshot { name, lsn: snapshot.lsn }, holder: Mutex::new(holder) })
    }
}
