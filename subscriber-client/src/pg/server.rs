//! Opening connections, with the settings that every session of pgmi needs.

use std::fmt;
use std::ops::{Deref, DerefMut};

use pgmi_core::bind;
use pgmi_core::model::dialect::ServerDialect;
use pgmi_core::model::error::{Result, Side};
use pgmi_core::model::query::Query;
use pgmi_core::model::{settings, sql};

use super::connection::Connection;
use super::conninfo::Conninfo;
use super::dialer::{Dialer, pooler_in_path};
use super::interrupt::{Interrupt, Task};
use super::throttle::Throttle;

/// Every session of pgmi shares the advisory lock with this first key, by which a fence knows to spare it.
pub const SESSION_LOCK: i32 = 0x7067_6d68;

/// A query for this process id, if it is still that of a session of pgmi.
pub fn own_backend(pid: i32) -> Query<'static> {
    bind!(
        "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = $1 AND pid = $2",
        SESSION_LOCK,
        pid
    )
}

/// It adds pgmi's session settings to what its `Dialer` opens.
#[derive(Clone)]
pub struct Server(Dialer);

impl Deref for Server {
    type Target = Dialer;

    fn deref(&self) -> &Dialer {
        &self.0
    }
}

impl DerefMut for Server {
    fn deref_mut(&mut self) -> &mut Dialer {
        &mut self.0
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Server {
    pub fn new(side: Side, conninfo: &str, interrupt: &Interrupt) -> Result<Self> {
        Ok(Self::of(side, Conninfo::parse(conninfo, side)?, interrupt))
    }

    pub fn of(side: Side, conninfo: Conninfo, interrupt: &Interrupt) -> Self {
        Self(Dialer::new(side, conninfo, interrupt))
    }

    pub fn interrupted_by(&self, interrupt: &Interrupt) -> Self {
        let mut own = self.clone();
        own.interrupt = interrupt.clone();
        own
    }

    pub fn in_database(&self, name: &str) -> Self {
        Self(self.0.of_database(name))
    }

    pub fn as_other_side(&self) -> Self {
        let mut other = self.clone();
        other.throttle = Throttle::default();
        other.is_swapped = !self.is_swapped;
        other.side = if self.side == Side::Source { Side::Target } else { Side::Source };
        other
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
        let side = self.side;

        // A pooler reports a process id of its own, and then nothing is set that could leak to its other
        // clients. So does the proxy in front of every Neon server, which pools only under such a host name.
        let is_direct = format!(
            "pg_backend_pid() = {} OR {} AND current_setting('neon.tenant_id', true) <> ''",
            raw.backend_pid(),
            !raw.host().contains("-pooler")
        );
        let mut connection = Connection::new(raw, self.0.clone());
        let capabilities = connection.capabilities();
        // Commands look for a way back on any source, also on one that is too old to have one.
        capabilities.check_supported(if self.is_swapped && side == Side::Target {
            Side::Source
        } else {
            side
        })?;
        let encoding = encoding.unwrap_or(connection.default_client_encoding());
        let settings = settings::initial(capabilities)
            // It prints as UTC does, and a server that lacks the time zone files knows no other.
            .map(|(name, value)| {
                (name, if name == "TimeZone" && side == Side::Source { "GMT" } else { value })
            })
            .chain([("client_encoding", encoding)])
            .map(|(name, value)| format!("({}, {})", sql::literal(name), sql::literal(value)));
        let mut empty_path = "SET LOCAL search_path = '';";
        if !overrides.is_empty() && !capabilities.has_walsender_for_any_sql {
            connection.execute("SET search_path = ''")?;
            empty_path = "";
        }
        // The check interval ends a blocked backend whose client has died.
        let applied = connection.query(&format!(
            "{empty_path} SELECT pg_backend_pid(), {}, pg_is_in_recovery()::text, \
             set_config(name, value, false), \
             pg_try_advisory_lock_shared({SESSION_LOCK}, 0) FROM (VALUES {} UNION ALL \
             SELECT 'client_connection_check_interval', '500' WHERE {} AND version() LIKE '%linux%' \
             ) AS s (name, value) WHERE {is_direct}",
            ServerDialect::DETECTION,
            sql::list(settings),
            capabilities.has_setting("client_connection_check_interval")
        ))?;
        if applied.rows == 0 {
            return Err(pooler_in_path(side));
        }
        connection.identify(
            applied.get(0)?,
            ServerDialect::detected(applied.get(1)?),
            applied.get(2)?,
        );
        connection.set_encoding(encoding);
        if let Some(setup) = connection.dialect().session_setup() {
            connection.execute(setup)?;
        }
        Ok(connection)
    }
}
