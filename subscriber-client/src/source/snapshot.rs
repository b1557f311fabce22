//! A slot's snapshot, which is the only kind that has a known place in the stream.

use pgmi_wire::Lsn;

use crate::model::error::{Error, ErrorKind, Result, SqlState};
use crate::model::sql::literal;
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
        source
            .execute(&self.begin_statements().join("; "))
            .map(drop)
            .map_err(|error| self.explain(error))
    }

    /// For an error of statements that start with `begin_statements`. A snapshot that went with its
    /// connection is no reason to stop. The SQLSTATE for that depends on the version and the moment.
    pub fn explain(&self, error: Error) -> Error {
        const IMPORT: usize = 1;
        const GONE: [SqlState; 3] =
            [SqlState::INVALID_PARAMETER_VALUE, SqlState::UNDEFINED_OBJECT, SqlState::NOT_IN_STATE];
        if error.server().is_some_and(|e| e.statement == IMPORT) && error.is_any_of(&GONE) {
            return error
                .into_kind(ErrorKind::Transient)
                .context("lost the connection that held the snapshot");
        }
        error
    }
}
