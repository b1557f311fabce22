//! Reaching a server through libpq, and saying why that has failed.

use std::ffi::CString;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crossbeam_channel::RecvTimeoutError;
use pgmi_core::model::error::{Error, ErrorKind, Result, Side, SqlState};
use pgmi_core::model::retry_policy::Verdict;
use pgmi_core::model::sql;

use super::conninfo::Conninfo;
use super::interrupt::{Interrupt, TICK, lock};
use super::raw::Raw;
use super::read_only;
use super::refusal::{self, ConnectionRefusal, RefusalCause};
use super::throttle::Throttle;

/// The user's connection string overrides these.
const DEFAULTS: [(&str, &str); 4] = [
    ("fallback_application_name", "pgmi"),
    ("keepalives_idle", "20"),
    ("keepalives_interval", "5"),
    ("keepalives_count", "4"),
];
/// With these from its start, a session passes `target_session_attrs=read-write` behind a fence, and a login
/// trigger can write. They are sent only after a refusal, since a proxy may not take them.
const PAST_FENCE: &str = "-c default_transaction_read_only=off -c pgmi.is_fencing=on";

#[derive(Clone)]
pub struct Dialer {
    pub side: Side,
    pub conninfo: Conninfo,
    pub interrupt: Interrupt,
    /// From `--other-subscribers-ready`.
    pub are_subscribers_ready: bool,
    /// It holds copies and comparisons to `--max-rate`.
    pub(super) throttle: Throttle,
    /// The user has named this server as the other side.
    pub(super) is_swapped: bool,
    /// Whether an ordinary connection has been made, and one for replication. A server can refuse just the second.
    was_admitted: Arc<[AtomicBool; 2]>,
    /// The host, the port and the database of the latest connection.
    address: Arc<Mutex<Option<[String; 3]>>>,
}

/// It prints as `host:port/database`.
impl fmt::Display for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [host, port, database] = self.address();
        write!(f, "{host}:{port}/{database}")
    }
}

impl Dialer {
    fn address(&self) -> [String; 3] {
        lock(&self.address).clone().unwrap_or_else(|| {
            let value = |keyword: &str, variable: &str| self.conninfo.value_of(keyword, variable);
            let host = value("host", "PGHOST").or_else(|| value("hostaddr", "PGHOSTADDR"));
            let service = value("service", "PGSERVICE").map(|name| format!("(service {name})"));
            let or_default = |value: Option<String>, default: &str| {
                value.or(service.clone()).unwrap_or(default.to_owned())
            };
            [
                or_default(host, "(local socket)"),
                or_default(value("port", "PGPORT"), "5432"),
                or_default(value("dbname", "PGDATABASE"), "(default database)"),
            ]
        })
    }

    /// It names the whole server.
    pub fn host_and_port(&self) -> String {
        let [host, port, _] = self.address();
        format!("{host}:{port}")
    }

    /// The database that the connection string or the environment names.
    pub fn named_database(&self) -> Option<String> {
        self.conninfo.value_of("dbname", "PGDATABASE")
    }

    /// Another database of the same server. The two share `--max-rate`.
    pub(super) fn of_database(&self, name: &str) -> Self {
        let address =
            lock(&self.address).clone().map(|[host, port, _]| [host, port, name.to_owned()]);
        Self {
            conninfo: self.conninfo.with_database(name),
            was_admitted: Arc::default(),
            address: Arc::new(Mutex::new(address)),
            ..self.clone()
        }
    }

    pub(super) fn new(side: Side, conninfo: Conninfo, interrupt: &Interrupt) -> Self {
        Self {
            side,
            conninfo,
            interrupt: interrupt.clone(),
            are_subscribers_ready: false,
            is_swapped: false,
            throttle: Throttle::default(),
            was_admitted: Arc::default(),
            address: Arc::default(),
        }
    }

    /// A limit that has been set stays, so that all clones go on sharing it.
    pub fn limit_rate(&mut self, bytes_per_second: Option<u64>) {
        if self.throttle.piece_bytes().is_none() {
            self.throttle = Throttle::new(bytes_per_second);
        }
    }

    pub fn throttle(&self) -> &Throttle {
        &self.throttle
    }

    /// A failure to connect is then no longer taken for a mistake in the connection string.
    pub fn note_reached(&self) {
        self.was_admitted.iter().for_each(|flag| flag.store(true, Relaxed));
    }

    pub(super) fn open_raw(&self, overrides: &[(&str, &str)]) -> Result<Raw> {
        let was_admitted = &self.was_admitted
            [usize::from(overrides.iter().any(|&(keyword, _)| keyword == "replication"))];
        let timeout =
            std::env::var_os("PGCONNECT_TIMEOUT").is_none().then_some(("connect_timeout", "15"));
        // libpq ignores an empty value, so it would not override an earlier one.
        let stands = |keyword: &str| overrides.iter().all(|&(other, _)| other != keyword);
        let mut options: Vec<(CString, CString)> = (DEFAULTS.into_iter().chain(timeout))
            .chain(self.conninfo.pairs().filter(|(keyword, _)| stands(keyword)))
            .chain([("client_encoding", "SQL_ASCII"), ("replication", "false")])
            .chain(overrides.iter().copied())
            .filter_map(|(keyword, value)| CString::new(keyword).ok().zip(CString::new(value).ok()))
            .collect();
        // Only libpq's blocking call applies connect_timeout to each of several hosts.
        let (sender, outcome) = crossbeam_channel::bounded(1);
        std::thread::spawn(move || {
            let attempt = |options: &[(CString, CString)]| {
                let mut raw = Raw::connect(options)?;
                Some(if raw.make_ready() { Ok(raw) } else { refusal::diagnose(raw) })
            };
            let Some(first) = attempt(&options) else { return };
            let resolved =
                first.as_ref().err().and_then(|refusal| refusal.options_if_read_only.as_ref());
            let past_fence =
                resolved.and_then(|own| CString::new(format!("{own} {PAST_FENCE}")).ok());
            let second = past_fence.and_then(|value| {
                options.push((c"options".into(), value));
                attempt(&options)?.ok()
            });
            let _ =
                sender.send(second.map_or(first.map(|raw| (raw, false)), |raw| Ok((raw, true))));
        });
        loop {
            match outcome.recv_timeout(TICK) {
                Ok(Ok((raw, is_past_fence))) => {
                    let is_read_only = raw.parameter(c"default_transaction_read_only") == "on";
                    read_only::note(self.side, is_past_fence || is_read_only);
                    let [(_, host), _, (_, port)] = raw.address();
                    *lock(&self.address) = Some([host, port, raw.option("dbname")]);
                    was_admitted.store(true, Relaxed);
                    return Ok(raw);
                }
                Ok(Err(refusal)) => {
                    let verdict = refusal.cause.verdict();
                    let error = self.explain(&refusal, verdict);
                    let may_pass =
                        verdict == Verdict::RetryOnceAdmitted && was_admitted.load(Relaxed);
                    return Err(if may_pass {
                        error.into_kind(ErrorKind::Transient)
                    } else {
                        error
                    });
                }
                Err(RecvTimeoutError::Timeout) => self.interrupt.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::transient("libpq is out of memory"));
                }
            }
        }
    }

    fn explain(&self, refusal: &ConnectionRefusal, verdict: Verdict) -> Error {
        let side = self.side;
        let message = &refusal.message;
        let cause = format!("cannot connect to the {side}: {message}");
        if verdict == Verdict::Retry {
            return Error::transient(cause);
        }
        // Several faults share a SQLSTATE, so the words choose the advice, and nothing else.
        let says = |words: &str| message.contains(words);
        let code = if let RefusalCause::Refused(code) = refusal.cause { Some(code) } else { None };
        let fix = match code {
            Some(SqlState::PROTOCOL_VIOLATION) if says("unsupported startup parameter") => {
                return pooler_in_path(side);
            }
            Some(SqlState::INSUFFICIENT_PRIVILEGE) if says("WAL sender") || says("walsender") => {
                format!(
                    "on the {side}, run: ALTER ROLE {0} REPLICATION;\n  or on RDS and Aurora: GRANT rds_replication TO {0};",
                    sql::pretty(&refusal.user)
                )
            }
            Some(SqlState::INVALID_CATALOG_NAME) if side == Side::Target => {
                "create the empty database with createdb, or name another one in --target"
                    .to_owned()
            }
            Some(SqlState::INVALID_AUTHORIZATION) if says("pg_hba.conf") => {
                format!("allow this role and host in the {side}'s pg_hba.conf, and reload")
            }
            Some(SqlState::INVALID_AUTHORIZATION) if says("not permitted to log in") => {
                format!("on the {side}, run: ALTER ROLE {} LOGIN;", sql::pretty(&refusal.user))
            }
            _ => format!(
                "try the {side}'s connection string in psql, and correct what the server refuses"
            ),
        };
        Error::stop(cause, fix)
    }
}

pub(super) fn pooler_in_path(side: Side) -> Error {
    Error::stop(
        format!(
            "a connection pooler sits in front of the {side}, and pgmi needs a direct connection"
        ),
        format!("point --{side} at PostgreSQL's own host and port"),
    )
}
