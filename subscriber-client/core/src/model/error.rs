//! Errors. Each keeps its kind, its SQLSTATE, its fix and its cause as context is added to it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::oid::SourceOid;
use super::retry_policy::{Failure, Verdict};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    Source,
    Target,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Source { "source" } else { "target" })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// A person has to act.
    Fatal,
    /// A connection was refused or lost, or something else happened that time may cure.
    Transient,
    /// DDL ran between reading a catalog and using what was read.
    ConcurrentDdl,
    /// A signal arrived, or the thread's work is no longer needed.
    Interrupted,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SqlState([u8; 5]);

impl SqlState {
    pub const PROTOCOL_VIOLATION: Self = Self(*b"08P01");
    pub const FEATURE_NOT_SUPPORTED: Self = Self(*b"0A000");
    pub const INVALID_PARAMETER_VALUE: Self = Self(*b"22023");
    pub const NOT_NULL_VIOLATION: Self = Self(*b"23502");
    pub const FOREIGN_KEY_VIOLATION: Self = Self(*b"23503");
    pub const UNIQUE_VIOLATION: Self = Self(*b"23505");
    pub const CHECK_VIOLATION: Self = Self(*b"23514");
    pub const EXCLUSION_VIOLATION: Self = Self(*b"23P01");
    pub const READ_ONLY: Self = Self(*b"25006");
    pub const INVALID_AUTHORIZATION: Self = Self(*b"28000");
    pub const INVALID_CATALOG_NAME: Self = Self(*b"3D000");
    pub const INVALID_SCHEMA_NAME: Self = Self(*b"3F000");
    pub const SERIALIZATION_FAILURE: Self = Self(*b"40001");
    pub const DEADLOCK_DETECTED: Self = Self(*b"40P01");
    pub const INSUFFICIENT_PRIVILEGE: Self = Self(*b"42501");
    pub const UNDEFINED_COLUMN: Self = Self(*b"42703");
    pub const UNDEFINED_OBJECT: Self = Self(*b"42704");
    pub const UNDEFINED_FUNCTION: Self = Self(*b"42883");
    pub const INVALID_FOREIGN_KEY: Self = Self(*b"42830");
    pub const UNDEFINED_TABLE: Self = Self(*b"42P01");
    pub const INVALID_TABLE_DEFINITION: Self = Self(*b"42P16");
    pub const DISK_FULL: Self = Self(*b"53100");
    pub const OUT_OF_MEMORY: Self = Self(*b"53200");
    pub const LIMIT_EXCEEDED: Self = Self(*b"53400");
    pub const NOT_IN_STATE: Self = Self(*b"55000");
    pub const OBJECT_IN_USE: Self = Self(*b"55006");
    pub const LOCK_NOT_AVAILABLE: Self = Self(*b"55P03");
    pub const QUERY_CANCELED: Self = Self(*b"57014");
    pub const IO_ERROR: Self = Self(*b"58030");
    pub const UNDEFINED_FILE: Self = Self(*b"58P01");
    pub const WRONG_OBJECT_TYPE: Self = Self(*b"42809");
    pub const INTERNAL_ERROR: Self = Self(*b"XX000");
    pub const DATA_CORRUPTED: Self = Self(*b"XX001");
    pub const INDEX_CORRUPTED: Self = Self(*b"XX002");

    pub fn parse(code: &str) -> Option<Self> {
        let code: [u8; 5] = code.as_bytes().try_into().ok()?;
        code.iter()
            .all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase())
            .then_some(Self(code))
    }

    /// Whether it says that the function, object, schema or table exists already.
    pub fn means_duplicate(self) -> bool {
        matches!(&self.0, b"42723" | b"42710" | b"42P06" | b"42P07")
    }

    /// A class is the first two characters of its codes.
    pub fn is_in_class(self, class: &str) -> bool {
        self.0.starts_with(class.as_bytes())
    }
}

impl fmt::Display for SqlState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.escape_ascii())
    }
}

impl fmt::Debug for SqlState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An ErrorResponse.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ServerError {
    pub side: Side,
    pub ends_session: bool,
    pub sqlstate: SqlState,
    /// How many statements of the same round trip had succeeded.
    pub statement: usize,
    pub constraint: Option<String>,
    pub column: Option<String>,
    /// The file of the server's source code that has raised it.
    pub file: String,
    /// A statement that ran in a restricted operation raised it, and none of the functions that it called.
    #[serde(default)]
    pub is_of_restricted_statement: bool,
    pub message: String,
    /// The server's detail, hint and context.
    pub notes: Vec<String>,
}

impl ServerError {
    fn kind(&self) -> ErrorKind {
        let failure = Failure::Statement {
            sqlstate: &self.sqlstate.to_string(),
            is_of_source: self.side == Side::Source,
            file: &self.file,
            ends_session: self.ends_session,
        };
        if failure.verdict() == Verdict::Retry { ErrorKind::Transient } else { ErrorKind::Fatal }
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} says: {} (SQLSTATE {})", self.side, self.message, self.sqlstate)?;
        self.notes.iter().try_for_each(|note| write!(f, "\n  {note}"))
    }
}

impl std::error::Error for ServerError {}

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    /// What was being done, innermost first.
    context: Vec<String>,
    cause: Cause,
    /// What the user can do about it.
    hint: Option<String>,
    remedy: Option<Remedy>,
}

/// What can mend a write that has failed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Remedy {
    /// Writing again after a lookup of the target's rows.
    LookUpRows,
    /// A new copy of this table.
    CopyAgain(SourceOid),
    /// A wider type for the relation's column with this index.
    WidenColumn(usize),
    /// Reading the subscription's row again, which another command has changed.
    ReadSubscription,
}

impl Error {
    /// `cause` is a message or another library's error.
    pub fn new(kind: ErrorKind, cause: impl Into<Cause>) -> Self {
        Self(Box::new(Details {
            kind,
            context: Vec::new(),
            cause: cause.into(),
            hint: None,
            remedy: None,
        }))
    }

    pub fn fatal(cause: impl Into<Cause>) -> Self {
        Self::new(ErrorKind::Fatal, cause)
    }

    /// A fatal error, with what to do about it.
    pub fn stop(cause: impl Into<String>, hint: impl fmt::Display) -> Self {
        Self::fatal(cause.into()).with_hint(hint)
    }

    pub fn transient(cause: impl Into<Cause>) -> Self {
        Self::new(ErrorKind::Transient, cause)
    }

    pub fn concurrent_ddl(cause: String) -> Self {
        Self::new(ErrorKind::ConcurrentDdl, cause)
    }

    pub fn interrupted() -> Self {
        Self::new(ErrorKind::Interrupted, "interrupted")
    }

    /// A server answered in a way that no PostgreSQL does.
    pub fn unexpected(what: impl Into<Cause>) -> Self {
        Self::fatal(what).context("unexpected reply from the server")
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn is_fatal(&self) -> bool {
        self.kind() == ErrorKind::Fatal
    }

    /// Whether the work at hand caused it, so that the connection is still good after a rollback.
    pub fn is_of_this_transaction(&self) -> bool {
        matches!(self.kind(), ErrorKind::Fatal | ErrorKind::ConcurrentDdl)
    }

    /// Whether work can go on after a rollback to a savepoint. A full disk would only fail the next statement too.
    pub fn is_undone_by_savepoint(&self) -> bool {
        self.is_fatal() && self.sqlstate() != Some(SqlState::DISK_FULL)
    }

    pub fn is_interrupted(&self) -> bool {
        self.kind() == ErrorKind::Interrupted
    }

    pub fn server(&self) -> Option<&ServerError> {
        self.0.cause.downcast_ref()
    }

    pub fn remedy(&self) -> Option<Remedy> {
        self.0.remedy
    }

    pub fn with_remedy(mut self, remedy: Remedy) -> Self {
        self.0.remedy = Some(remedy);
        self
    }

    /// A statement has found other rows on the target than its changes imply.
    pub fn unexpected_rows() -> Self {
        Self::fatal("the target's rows are not as the changes expect them")
            .with_remedy(Remedy::LookUpRows)
    }

    /// A change does not fit its table's rows.
    pub fn needs_copy(table: SourceOid) -> Self {
        Self::fatal("the table's rows on the target are not the source's")
            .with_remedy(Remedy::CopyAgain(table))
    }

    /// The context is innermost first.
    pub fn context_and_hint(&self) -> (&[String], Option<&str>) {
        (&self.0.context, self.0.hint.as_deref())
    }

    pub fn sqlstate(&self) -> Option<SqlState> {
        self.server().map(|error| error.sqlstate)
    }

    pub fn is_any_of(&self, sqlstates: &[SqlState]) -> bool {
        self.sqlstate().is_some_and(|own| sqlstates.contains(&own))
    }

    /// For a caller who knows better than the SQLSTATE whether trying again can help.
    pub fn into_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// An error of the same kind and words, for another table that the same cause has failed.
    pub fn repeated(&self) -> Self {
        Self::new(self.kind(), self.to_string())
    }

    /// Says what was being done.
    pub fn context(mut self, what: impl fmt::Display) -> Self {
        if !self.is_interrupted() {
            self.0.context.push(what.to_string());
        }
        self
    }

    /// An earlier hint is kept, since it was given closer to the cause.
    pub fn with_hint(mut self, hint: impl fmt::Display) -> Self {
        self.0.hint.get_or_insert_with(|| hint.to_string());
        self
    }

    /// Adds a line to the hint.
    pub fn extend_hint(mut self, line: impl fmt::Display) -> Self {
        self.0.hint = Some(format!("{}\n  {line}", self.0.hint.unwrap_or_default()));
        self
    }

    pub fn replace_in_hint(mut self, old: &str, new: &str) -> Self {
        self.0.hint = self.0.hint.map(|hint| hint.replacen(old, new, 1));
        self
    }

    /// Adds the hint if this error has the given SQLSTATE.
    pub fn hint_for(self, sqlstate: SqlState, hint: impl fmt::Display) -> Self {
        if self.sqlstate() == Some(sqlstate) { self.with_hint(hint) } else { self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.context.iter().rev().try_for_each(|what| write!(f, "{what}: "))?;
        write!(f, "{}", self.0.cause)?;
        self.0.hint.iter().try_for_each(|hint| write!(f, "\n  fix: {hint}"))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.cause.as_ref())
    }
}

impl From<ServerError> for Error {
    fn from(error: ServerError) -> Self {
        let side = error.side;
        let hint = match (error.sqlstate, error.file.as_str()) {
            (SqlState::DISK_FULL, _) => {
                format!("free disk space on the {side}, then run again; nothing is lost")
            }
            (SqlState::OUT_OF_MEMORY, "lock.c") => format!(
                "raise max_locks_per_transaction on the {side} and restart it, then run again; nothing is lost"
            ),
            _ => return Self::new(error.kind(), error),
        };
        Self::new(error.kind(), error).with_hint(hint)
    }
}

impl From<pgmi_wire::Error> for Error {
    fn from(error: pgmi_wire::Error) -> Self {
        Self::fatal(error)
    }
}

/// Something that does no harm to the rows, with what to do about it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Warning {
    pub what: String,
    pub fix: String,
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    fn from_server(side: Side, code: &str, ends_session: bool) -> Error {
        Error::from(ServerError {
            side,
            ends_session,
            sqlstate: SqlState::parse(code).unwrap(),
            statement: 0,
            is_of_restricted_statement: false,
            constraint: None,
            column: None,
            file: String::new(),
            message: "lost connection, too many, deadlock".into(),
            notes: vec!["a detail".into()],
        })
    }

    #[test]
    fn the_sqlstate_decides_the_kind_and_the_words_do_not() {
        use ErrorKind::{Fatal, Transient};
        for (side, code, ends_session, kind) in [
            (Side::Target, "23505", false, Fatal),
            (Side::Target, "57P01", true, Transient),
            (Side::Source, "55006", false, Transient),
            (Side::Target, "55006", false, Fatal),
        ] {
            assert_eq!(from_server(side, code, ends_session).kind(), kind, "{code}");
        }
    }

    #[test]
    fn context_keeps_the_kind_the_sqlstate_the_first_hint_and_the_cause() {
        let error = from_server(Side::Target, "40P01", false)
            .with_hint("inner fix")
            .context("inner")
            .with_hint("outer fix")
            .context("outer");
        assert_eq!(
            (error.kind(), error.sqlstate()),
            (ErrorKind::Transient, Some(SqlState::DEADLOCK_DETECTED))
        );
        assert!(error.source().unwrap().is::<ServerError>());
        assert_eq!(
            error.to_string(),
            "outer: inner: the target says: lost connection, too many, deadlock (SQLSTATE 40P01)\n  a detail\n  fix: inner fix"
        );
    }
}
