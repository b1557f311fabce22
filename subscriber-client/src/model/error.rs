//! Errors, and the one place that decides what each means.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Source,
    Target,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Source { "source" } else { "target" })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Server(Box<ServerError>),
    /// A connection was refused or lost, or something else that time may cure.
    #[error("{0}")]
    Unavailable(String),
    /// The session must start again with what it has learned.
    #[error("{0}")]
    Restart(String),
    /// Only the user can cure this. The text says how.
    #[error("{0}")]
    Stop(String),
    #[error("interrupted")]
    Interrupted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    Transient,
    Restart,
    Fatal,
    Interrupted,
}

#[derive(Debug)]
pub struct ServerError {
    pub side: Side,
    pub ends_session: bool,
    pub sqlstate: String,
    /// How many statements of the same string had succeeded.
    pub statement: usize,
    pub constraint: Option<String>,
    pub column: Option<String>,
    pub message: String,
    /// The server's detail, hint and context.
    pub notes: Vec<String>,
}

pub mod sqlstate {
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const FEATURE_NOT_SUPPORTED: &str = "0A000";
    pub const INVALID_PARAMETER_VALUE: &str = "22023";
    pub const NOT_NULL_VIOLATION: &str = "23502";
    pub const UNIQUE_VIOLATION: &str = "23505";
    pub const CHECK_VIOLATION: &str = "23514";
    pub const EXCLUSION_VIOLATION: &str = "23P01";
    pub const INVALID_AUTHORIZATION: &str = "28000";
    pub const INVALID_CATALOG_NAME: &str = "3D000";
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const UNDEFINED_COLUMN: &str = "42703";
    pub const UNDEFINED_OBJECT: &str = "42704";
    pub const UNDEFINED_FUNCTION: &str = "42883";
    pub const UNDEFINED_TABLE: &str = "42P01";
    pub const DISK_FULL: &str = "53100";
    pub const LIMIT_EXCEEDED: &str = "53400";
    pub const NOT_IN_STATE: &str = "55000";
    pub const OBJECT_IN_USE: &str = "55006";
    pub const LOCK_NOT_AVAILABLE: &str = "55P03";
    pub const UNDEFINED_FILE: &str = "58P01";
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} says: {} (SQLSTATE {})", self.side, self.message, self.sqlstate)?;
        self.notes.iter().try_for_each(|note| write!(f, "\n  {note}"))?;
        if self.sqlstate == sqlstate::DISK_FULL {
            let side = self.side;
            write!(f, "\n  fix: free disk space on the {side}, then run again; nothing is lost")?;
        }
        Ok(())
    }
}

impl ServerError {
    fn is_transient(&self) -> bool {
        match self.sqlstate.as_str() {
            sqlstate::DISK_FULL => false,
            // The slot, while the walsender of a lost connection still holds it.
            sqlstate::OBJECT_IN_USE => self.side == Side::Source,
            // A serialization failure, a deadlock, a lock timeout, or an administrator's cancel.
            "40001" | "40P01" | sqlstate::LOCK_NOT_AVAILABLE | "57014" => true,
            _ => self.ends_session,
        }
    }
}

impl Error {
    /// A stop, with its cause and what to do about it.
    pub fn stop(cause: impl fmt::Display, fix: impl fmt::Display) -> Self {
        Self::Stop(format!("{cause}\n  fix: {fix}"))
    }

    /// A server answered in a way that no PostgreSQL does.
    pub fn unexpected(what: impl fmt::Display) -> Self {
        Self::Stop(format!("unexpected reply from the server: {what}"))
    }

    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Server(error) if error.is_transient() => ErrorKind::Transient,
            Self::Unavailable(_) => ErrorKind::Transient,
            Self::Restart(_) => ErrorKind::Restart,
            Self::Server(_) | Self::Stop(_) => ErrorKind::Fatal,
            Self::Interrupted => ErrorKind::Interrupted,
        }
    }

    pub fn sqlstate(&self) -> &str {
        if let Self::Server(error) = self { &error.sqlstate } else { "" }
    }

    pub fn server(&self) -> Option<&ServerError> {
        if let Self::Server(error) = self { Some(error) } else { None }
    }

    /// Says what was being done, if this error is a stop.
    pub fn while_doing(self, what: impl fmt::Display) -> Self {
        if self.kind() == ErrorKind::Fatal { Self::Stop(format!("{what}: {self}")) } else { self }
    }

    /// Adds the fix, if this error has the given SQLSTATE.
    pub fn fix_for(self, sqlstate: &str, fix: impl fmt::Display) -> Self {
        if self.sqlstate() == sqlstate { Self::stop(self, fix) } else { self }
    }
}

impl From<pgmi_wire::Error> for Error {
    fn from(error: pgmi_wire::Error) -> Self {
        Self::Stop(error.to_string())
    }
}

/// Waits for a thread. Its panic has already been printed.
pub fn joined<T>(outcome: std::thread::Result<Result<T>>) -> Result<T> {
    outcome.unwrap_or_else(|_| Err(Error::Stop("a thread failed; please report this".into())))
}
