//! Making and removing replication slots.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, ErrorKind, Result, SqlState};
use pgmi_core::model::options::Plugin;
use pgmi_core::model::sql::{self, ident, literal};
use pgmi_wire::Lsn;

use super::PLUGIN;
use super::info::{SourceInfo, WAL_END};
use super::replication::ReplicationConnection;
use super::snapshot::Snapshot;
use crate::pg::{Connection, Every, Interrupt, TICK, Task};

/// From 17 on, a primary's slot is made a failover slot, which standbys can keep in step.
pub fn create(
    replication: &mut ReplicationConnection,
    name: &str,
    plugin: Plugin,
    info: &SourceInfo,
) -> Result<Snapshot> {
    let failover = replication.connection.capabilities().has_failover_slots && !info.is_standby;
    let options = if failover { "(SNAPSHOT 'export', FAILOVER true)" } else { "EXPORT_SNAPSHOT" };
    create_with(replication, &format!("{} LOGICAL {} {options}", ident(name), plugin.name()))
}

pub fn enable_failover(replication: &mut ReplicationConnection, name: &str) -> Result<()> {
    replication
        .connection
        .execute(&format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", ident(name)))
        .map(drop)
}

/// A snapshot from a slot that goes away with the connection. Its name starts with `prefix`.
pub fn temporary_snapshot(
    replication: &mut ReplicationConnection,
    plugin: Plugin,
    prefix: &str,
) -> Result<Snapshot> {
    create_temporary(replication, plugin, &unique_name(prefix), "EXPORT_SNAPSHOT")
}

/// A second slot at the same position, which goes away with the connection. Returns its name.
pub fn temporary_copy(replication: &mut ReplicationConnection, name: &str) -> Result<String> {
    if !replication.capabilities().copies_slots {
        return Err(Error::stop(
            format!(
                "a client is reading slot {name}, and a source before PostgreSQL 12 cannot copy a slot"
            ),
            "stop that client, and run this command again",
        ));
    }
    let statement = format!(
        "SELECT slot_name FROM pg_copy_logical_replication_slot({}, 'pgmi_peek_' || pg_backend_pid(), true)",
        literal(name)
    );
    let connection = &mut replication.connection;
    connection.query(&statement).map_err(|error| explain(error, connection))?.get(0)
}

/// A copy or a comparison may have the last free slot for a moment, so its lack is no reason to stop.
fn create_temporary(
    replication: &mut ReplicationConnection,
    plugin: Plugin,
    name: &str,
    snapshot: &str,
) -> Result<Snapshot> {
    match create_with(
        replication,
        &format!("{name} TEMPORARY LOGICAL {} {snapshot}", plugin.name()),
    ) {
        Err(error) if error.sqlstate() == Some(SqlState::LIMIT_EXCEEDED) => {
            Err(error.into_kind(ErrorKind::Transient))
        }
        outcome => outcome,
    }
}

fn unique_name(prefix: &str) -> String {
    ident(&format!("{prefix}_{:x}", RandomState::new().hash_one(())))
}

/// Follows a slot that is being created, which waits for the transactions that are writing on its server.
pub struct Creation {
    walsender: i32,
    began: Instant,
    max_wait: Option<Duration>,
    notes: Every,
}

pub struct CreationProgress {
    pub wal_end: Lsn,
    /// Whether the slot was waiting for a transaction after `wal_end` was read.
    pub is_blocked: bool,
}

impl Creation {
    const POLL: Duration = Duration::from_millis(100);

    pub fn of(replication: &ReplicationConnection, max_wait: Option<Duration>) -> Self {
        let notes = Every::new(Duration::from_secs(5));
        Self { walsender: replication.backend_pid(), began: Instant::now(), max_wait, notes }
    }

    /// Waits a moment. `None` once the task that creates the slot has ended.
    pub fn watch<T: Send + 'static>(
        &mut self,
        server: &mut Connection,
        task: &Task<T>,
    ) -> Result<Option<CreationProgress>> {
        if task.ends_within(Self::POLL) {
            return Ok(None);
        }
        let replies = server.run_all([
            bind!(format!("SELECT {WAL_END}")),
            bind!(include_str!("blocker_of_slot.sql"), self.walsender).column_as_json(),
        ])?;
        let [wal_end, blocker] = replies.as_slice() else {
            return Err(Error::unexpected("too few results"));
        };
        let blocker: Option<String> = blocker.json()?.pop();
        if let Some(blocker) = &blocker {
            let what = format!("a transaction that is open on the {}: {blocker}", server.side());
            if let Some(limit) = self.max_wait.filter(|&limit| self.began.elapsed() > limit) {
                return Err(Error::stop(
                    format!(
                        "a snapshot has waited {} for {what}",
                        humantime::format_duration(limit)
                    ),
                    "let that transaction end, or end it, and run the command again",
                ));
            }
            if self.notes.is_due() {
                log::info!("waiting for {what}");
            }
        }
        Ok(Some(CreationProgress { wal_end: wal_end.get(0)?, is_blocked: blocker.is_some() }))
    }
}

/// Fails unless the source can load the plugin. It leaves nothing behind.
pub fn try_plugin(replication: &mut ReplicationConnection, plugin: Plugin) -> Result<()> {
    replication.connection.execute("SET lock_timeout = '100ms'")?;
    let name = unique_name("pgmi_check");
    match create_temporary(replication, plugin, &name, "NOEXPORT_SNAPSHOT") {
        Ok(_) => replication.connection.execute(&format!("DROP_REPLICATION_SLOT {name}")).map(drop),
        // The plugin is loaded before the wait for open transactions.
        Err(error) if error.sqlstate() == Some(SqlState::LOCK_NOT_AVAILABLE) => Ok(()),
        Err(error) => Err(error),
    }
}

/// What came of trying the plugins in their order.
pub struct PluginTrial<T> {
    /// The last one that was tried.
    pub plugin: Plugin,
    pub outcome: Result<T>,
    /// Why pgmi's own plugin was given up, if it was.
    pub refusal: Option<Error>,
}

/// Tries the `chosen` plugin. With none, it tries pgmi's own, and then pgoutput if the source cannot load that.
pub fn with_best_plugin<T>(
    chosen: Option<Plugin>,
    source: Capabilities,
    mut attempt: impl FnMut(Plugin) -> Result<T>,
) -> PluginTrial<T> {
    let chosen = chosen.or((!source.has_plugin).then_some(Plugin::Pgoutput));
    let plugin = chosen.unwrap_or(Plugin::PgmiOutput);
    match attempt(plugin) {
        Err(error) if chosen.is_none() && may_be_of_plugin(&error) => PluginTrial {
            plugin: Plugin::Pgoutput,
            outcome: attempt(Plugin::Pgoutput),
            refusal: Some(error),
        },
        outcome => PluginTrial { plugin, outcome, refusal: None },
    }
}

/// Gives the walsender of a client that is ending a moment to release the slot. Returns the last reading, in which
/// the slot may still be active.
pub fn wait_for_release(
    source: &mut Connection,
    name: &str,
    mut info: SourceInfo,
    interrupt: &Interrupt,
) -> Result<SourceInfo> {
    const RELEASE: Duration = Duration::from_secs(3);
    if info.slot_reader().is_some() {
        interrupt.wait_for(TICK, RELEASE, || {
            info = SourceInfo::read(source, name)?;
            Ok(info.slot_reader().is_none())
        })?;
    }
    Ok(info)
}

/// Whether an error from making a slot leaves hope for one with another plugin. A library can fail to
/// load in many ways, and each service has its own.
fn may_be_of_plugin(error: &Error) -> bool {
    error.is_fatal()
        && error
            .sqlstate()
            .is_some_and(|code| code != SqlState::LIMIT_EXCEEDED && !code.means_duplicate())
}

/// One line, for a source that has refused pgmi's own plugin.
pub fn cost_of_pgoutput(refusal: &Error, has_relay: bool) -> String {
    let cause = refusal.server().map_or("", |error| &error.message);
    let bytes = if has_relay {
        ""
    } else {
        ", and its rows cross the link uncompressed unless you add --relay"
    };
    format!(
        "the source cannot load {PLUGIN} ({cause}), so pgmi reads pgoutput, which is slower and takes more of the source's CPU{bytes}"
    )
}

/// Those of these publications that were perhaps made after the oldest change that the slot can send.
pub fn younger_publications(
    source: &mut Connection,
    slot: &str,
    names: &[String],
) -> Result<Vec<String>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    source.column(bind!(
        "SELECT pubname FROM pg_publication p, pg_replication_slots \
         WHERE pubname = ANY ($2::text[]) AND slot_name = $1 AND age(p.xmin) <= age(catalog_xmin) ORDER BY 1",
        slot,
        names
    ))
}

/// Ends the sessions that hold temporary slots with this prefix, which a dead client left.
pub fn release_temporary(source: &mut Connection, prefix: &str) -> Result<()> {
    let holders = bind!(
        "SELECT active_pid FROM pg_replication_slots \
         WHERE temporary AND slot_name ~ ('^' || $1 || '_[0-9a-f]+$')",
        prefix
    );
    source.end_backends(holders, Duration::from_secs(5))
}

fn create_with(replication: &mut ReplicationConnection, arguments: &str) -> Result<Snapshot> {
    match replication.connection.query(&format!("CREATE_REPLICATION_SLOT {arguments}")) {
        Ok(reply) => Ok(Snapshot { lsn: reply.get(1)?, name: reply.get(2)? }),
        Err(error) if error.is_interrupted() => {
            // While it waits for old transactions, the walsender does not look at its socket.
            replication.connection.cancel();
            Err(error)
        }
        Err(error) => Err(explain(error, &mut replication.connection)),
    }
}

pub fn drop_slot(replication: &mut ReplicationConnection, name: &str) -> Result<()> {
    replication.connection.execute(&format!("DROP_REPLICATION_SLOT {}", ident(name))).map(drop)
}

/// Adds the fix to an error from creating or reading a slot.
pub fn explain(error: Error, source: &mut Connection) -> Error {
    if !error.is_fatal() {
        return error;
    }
    let text = error.to_string();
    if text.contains("output_plugin_libraries") {
        // A new value replaces the list, so the fix repeats what is in it.
        let listed = source.query("SHOW output_plugin_libraries").and_then(|reply| reply.get(0));
        let listed: String = listed.unwrap_or("pgoutput, test_decoding".to_owned());
        let names =
            listed.split(',').map(|name| name.trim().trim_matches('"')).filter(|n| !n.is_empty());
        let wanted = if text.contains(PLUGIN) { Plugin::PgmiOutput } else { Plugin::Pgoutput };
        let fix = format!(
            "on the source, run: ALTER SYSTEM SET output_plugin_libraries = {}; SELECT pg_reload_conf();",
            sql::list(names.chain([wanted.name()]).map(literal))
        );
        return error.with_hint(fix);
    }
    if text.contains(PLUGIN) && error.sqlstate() == Some(SqlState::UNDEFINED_FILE) {
        let major = source.capabilities().major();
        if !source.capabilities().has_plugin {
            return error.with_hint(format!(
                "leave out --plugin, since {PLUGIN} does not exist for PostgreSQL {major}"
            ));
        }
        let fix = format!(
            "install the plugin on the source's host: the package postgresql-{major}-pgmi, \
             or make install PG_CONFIG=/path/to/pg_config"
        );
        return error.with_hint(fix);
    }

    error.hint_for(
        SqlState::LIMIT_EXCEEDED,
        format!("on the {}, raise max_replication_slots and restart it", source.side()),
    )
}
