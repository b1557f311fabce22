//! Opening connections, with the settings that every session of pgmi needs.

use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam_channel::RecvTimeoutError;

use super::raw::{Raw, Refusal};
use super::{Connection, Conninfo};
use crate::error::{Error, Result, Side};
use crate::interrupt::{Interrupt, TICK, Task};
use crate::sql;

/// The user's connection string overrides these.
const DEFAULTS: [(&str, &str); 4] = [
    ("fallback_application_name", "pgmi"),
    ("keepalives_idle", "20"),
    ("keepalives_interval", "5"),
    ("keepalives_count", "4"),
];

/// Whatever the server or the role has set: values print and parse one way, no timeout ends long
/// work, and row security fails instead of hiding rows.
const SETTINGS: [(&str, &str); 22] = [
    ("search_path", ""),
    ("standard_conforming_strings", "on"),
    ("DateStyle", "ISO, YMD"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("xmloption", "content"),
    ("lc_monetary", "C"),
    ("array_nulls", "on"),
    ("quote_all_identifiers", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("row_security", "off"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("client_min_messages", "warning"),
    ("jit", "off"),
    ("tcp_keepalives_idle", "20"),
    ("tcp_keepalives_interval", "5"),
];

/// What libpq or a server says when trying again may help.
const TRANSIENT: [&str; 19] = [
    "Connection refused",
    "Connection reset",
    "Connection timed out",
    "timeout expired",
    "Broken pipe",
    "No route to host",
    "Network is unreachable",
    "failed: No such file or directory",
    "Temporary failure in name resolution",
    "closed the connection unexpectedly",
    "SSL SYSCALL",
    "unexpected eof",
    "the database system is",
    "terminating connection",
    "too many",
    "remaining connection slots",
    "exceeds",
    "hot standby mode",
    "session is read-only",
];

const OLDEST_MAJOR: i32 = 14;

#[derive(Clone)]
pub struct Server {
    pub side: Side,
    pub conninfo: Conninfo,
    pub interrupt: Interrupt,
    was_reached: Arc<AtomicBool>,
}

impl Server {
    pub fn new(side: Side, conninfo: &str, interrupt: &Interrupt) -> Result<Self> {
        let conninfo = Conninfo::parse(conninfo, side)?;
        Ok(Self { side, conninfo, interrupt: interrupt.clone(), was_reached: Arc::default() })
    }

    pub fn interrupted_by(&self, interrupt: &Interrupt) -> Self {
        Self { interrupt: interrupt.clone(), ..self.clone() }
    }

    /// A connection for names and catalogs, in UTF-8.
    pub fn connect(&self) -> Result<Connection> {
        self.open(&[], None)
    }

    /// A connection that also takes the commands of the replication protocol.
    pub fn connect_for_replication(&self) -> Result<Connection> {
        self.open(&[("replication", "database")], None)
    }

    /// A connection for rows, which cross in the source's encoding.
    pub fn connect_for_rows(&self, encoding: &str) -> Result<Connection> {
        self.open(&[], Some(encoding))
    }

    /// Opens a connection in one of these ways, while the caller goes on.
    pub fn in_background(&self, connect: fn(&Self) -> Result<Connection>) -> Task<Connection> {
        let server = self.clone();
        Task::spawn(&self.interrupt, move |own| connect(&server.interrupted_by(&own)))
    }

    fn open(&self, overrides: &[(&str, &str)], encoding: Option<&str>) -> Result<Connection> {
        let raw = self.open_raw(overrides)?;
        let (side, major) = (self.side, raw.major_version());
        if major < OLDEST_MAJOR {
            return Err(Error::Stop(format!(
                "the {side} runs PostgreSQL {major}; pgmi needs 14 or later"
            )));
        }
        let is_unlabelled = raw.parameter(c"server_encoding") == "SQL_ASCII";
        let encoding = encoding.unwrap_or(if is_unlabelled { "SQL_ASCII" } else { "UTF8" });
        let settings = (SETTINGS.into_iter())
            .chain((major >= 17).then_some(("transaction_timeout", "0")))
            .chain([("client_encoding", encoding)])
            .map(|(name, value)| format!("({}, {})", sql::literal(name), sql::literal(value)));
        let pid = raw.backend_pid();
        let mut connection = Connection::new(raw, self.clone());
        // A pooler reports a process id of its own, and then nothing is set that could leak to its
        // other clients. The check interval ends a blocked backend whose client has died.
        let applied = connection.execute(&format!(
            "SELECT pg_catalog.set_config(name, value, false) FROM (VALUES {} UNION ALL \
             SELECT 'client_connection_check_interval', '500' \
             WHERE pg_catalog.version() LIKE '%linux%') AS s (name, value) \
             WHERE pg_catalog.pg_backend_pid() = {pid}",
            sql::list(settings)
        ))?;
        if applied == 0 {
            return Err(pooler_in_path(side));
        }
        connection.set_encoding(encoding);
        Ok(connection)
    }

    pub(super) fn open_raw(&self, overrides: &[(&str, &str)]) -> Result<Raw> {
        let timeout =
            std::env::var_os("PGCONNECT_TIMEOUT").is_none().then_some(("connect_timeout", "15"));
        let options: Vec<(CString, CString)> = (DEFAULTS.into_iter().chain(timeout))
            .chain(self.conninfo.pairs())
            .chain([("client_encoding", "SQL_ASCII"), ("replication", "false")])
            .chain(overrides.iter().copied())
            .filter_map(|(keyword, value)| CString::new(keyword).ok().zip(CString::new(value).ok()))
            .collect();
        // Only libpq's blocking call applies connect_timeout to each of several hosts.
        let (sender, outcome) = crossbeam_channel::bounded(1);
        std::thread::spawn(move || drop(sender.send(Raw::connect(&options))));
        loop {
            match outcome.recv_timeout(TICK) {
                Ok(Ok(raw)) => {
                    self.was_reached.store(true, Relaxed);
                    return Ok(raw);
                }
                Ok(Err(refusal)) => return Err(self.explain(&refusal)),
                Err(RecvTimeoutError::Timeout) => self.interrupt.check()?,
                Err(RecvTimeoutError::Disconnected) => return Err(Error::unexpected("none")),
            }
        }
    }

    fn explain(&self, refusal: &Refusal) -> Error {
        let (side, message) = (self.side, &refusal.message);
        let cause = format!("cannot connect to the {side}: {message}");
        let says = |words: &str| message.contains(words);
        if refusal.is_starting
            || TRANSIENT.into_iter().any(says)
            || (says("could not translate host name") && self.was_reached.load(Relaxed))
        {
            Error::Unavailable(cause)
        } else if says("unsupported startup parameter") {
            pooler_in_path(side)
        } else if says("WAL sender") || says("walsender") {
            Error::stop(
                cause,
                format!(
                    "on the source, run: ALTER ROLE {} REPLICATION;",
                    sql::pretty(&refusal.user)
                ),
            )
        } else if side == Side::Target && says("database \"") && says("does not exist") {
            Error::stop(cause, "create the empty database with createdb, or correct --target")
        } else if says("pg_hba.conf") {
            Error::stop(
                cause,
                format!("allow this role and host in the {side}'s pg_hba.conf, and reload"),
            )
        } else {
            Error::stop(
                cause,
                format!("correct --{side}; pgmi connects wherever psql does with it"),
            )
        }
    }
}

fn pooler_in_path(side: Side) -> Error {
    Error::stop(
        format!(
            "a connection pooler sits in front of the {side}, and pgmi needs a direct connection"
        ),
        format!("point --{side} at PostgreSQL's own host and port"),
    )
}
