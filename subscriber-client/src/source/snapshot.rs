//! A slot's snapshot, which is the only kind that has a known place in the stream.

use pgmi_wire::Lsn;

use crate::model::error::{Error, Result, sqlstate};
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
    pub fn begin_statement(&self) -> String {
        let name = literal(&self.name);
        format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {name}")
    }

    /// Begins a transaction in the snapshot.
    pub fn import(&self, source: &mut Connection) -> Result<()> {
        source.execute(&self.begin_statement()).map(drop).map_err(|error| self.explain(error))
    }

    /// For an error of statements that start with `begin_statement`. A snapshot that went with its
    /// connection is no reason to stop. The SQLSTATE for that depends on the version and the moment.
    pub fn explain(&self, error: Error) -> Error {
        const IMPORT: usize = 1;
        const GONE: [&str; 3] =
            [sqlstate::INVALID_PARAMETER_VALUE, sqlstate::UNDEFINED_OBJECT, sqlstate::NOT_IN_STATE];
        if error.server().is_some_and(|e| e.statement == IMPORT) && GONE.contains(&error.sqlstate())
        {
            return Error::Unavailable(format!(
                "lost the connection that held the snapshot: {error}"
            ));
        }
        error
    }
}
