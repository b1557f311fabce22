//! Replication slots, and positions in the source's WAL.

use std::hash::{BuildHasher, RandomState};

use pgmi_wire::Lsn;
use pgmi_wire::internal::MARKER_PREFIX;
use serde::Deserialize;

use crate::error::{Error, Result, sqlstate};
use crate::pq::{Connection, Reply, as_json};
use crate::sql::{self, ident, literal};

pub const PLUGIN: &str = "pgmi_output";

/// Smaller blocks reach the target sooner, and this still fills a batch.
const DECODING_MEMORY_KB: u32 = 8 << 10;

/// The end of the source's WAL, on a primary or a standby.
pub const WAL_END: &str = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";

#[derive(Debug, Clone, Deserialize)]
pub struct Slot {
    pub plugin: Option<String>,
    pub database: Option<String>,
    pub is_in_this_database: bool,
    pub active_pid: Option<i32>,
    /// `None` while the slot is being created.
    pub confirmed: Option<Lsn>,
    pub restart: Option<Lsn>,
    pub is_invalid: bool,
    pub failover: bool,
}

impl Slot {
    /// Fails if the slot belongs to something else.
    pub fn check_ours(&self, name: &str) -> Result<()> {
        let owner = match (self.plugin.as_deref(), &self.database) {
            (Some(PLUGIN), _) if self.is_in_this_database => return Ok(()),
            (Some(PLUGIN), Some(database)) => {
                format!("belongs to database {}", sql::pretty(database))
            }
            (Some(plugin), _) => format!("uses the plugin {plugin}, not {PLUGIN}"),
            (None, _) => "is a physical slot".to_owned(),
        };
        Err(Error::stop(
            format!("the source's slot {name} {owner}"),
            "choose another name with --slot",
        ))
    }
}

/// The facts about the source that one round trip brings.
#[derive(Debug, Clone, Deserialize)]
pub struct Survey {
    pub slot: Option<Slot>,
    pub is_standby: bool,
    pub wal_level: String,
    pub wal_end: Lsn,
    pub sender_timeout_ms: u64,
    /// The schema of `pgmi_export`, if the extension is installed and may be used.
    pub export_schema: Option<String>,
    database: String,
}

/// Equal on two connections only if they reach the same database of the same running server.
const THIS_DATABASE: &str = "concat(pg_postmaster_start_time(), current_database())";

impl Survey {
    pub fn read(source: &mut Connection, slot: &str) -> Result<Self> {
        Ok(Self::read_after(source, slot, "")?.0)
    }

    /// For a connection that will stream. It also lowers the memory for decoding and, with
    /// `marks`, gives the position that `mark` would, all in the same round trip.
    pub fn read_for_stream(
        replication: &mut Connection,
        slot: &str,
        marks: bool,
    ) -> Result<(Self, Option<Lsn>)> {
        let before = format!(
            "{}SELECT set_config(name, least(setting::int, {DECODING_MEMORY_KB})::text, false) \
             FROM pg_settings WHERE name = 'logical_decoding_work_mem';",
            if marks { mark_statements() } else { String::new() }
        );
        let (survey, replies) = Self::read_after(replication, slot, &before)?;
        Ok((survey, marks.then(|| marked(&replies)).transpose()?))
    }

    fn read_after(source: &mut Connection, slot: &str, before: &str) -> Result<(Self, Vec<Reply>)> {
        // Going through JSON reads the columns that only newer versions have.
        let query = as_json(&format!(
            "SELECT (SELECT json_build_object('plugin', plugin, 'database', database, \
                 'is_in_this_database', coalesce(database = current_database(), false), \
                 'active_pid', active_pid, 'confirmed', confirmed_flush_lsn, 'restart', restart_lsn, \
                 'is_invalid', coalesce(wal_status = 'lost' OR (to_json(s)->>'conflicting')::bool \
                     OR to_json(s)->>'invalidation_reason' IS NOT NULL, false), \
                 'failover', coalesce((to_json(s)->>'failover')::bool, false)) \
               FROM pg_replication_slots s WHERE slot_name = {}) AS slot, \
             pg_is_in_recovery() AS is_standby, current_setting('wal_level') AS wal_level, \
             {WAL_END} AS wal_end, {THIS_DATABASE} AS database, \
             (extract(epoch FROM current_setting('wal_sender_timeout')::interval) * 1000)::int8 \
                 AS sender_timeout_ms, \
             (SELECT nspname FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace \
               JOIN pg_proc p ON pronamespace = n.oid AND proname = 'pgmi_export' \
               WHERE extname = '{PLUGIN}' AND has_schema_privilege(n.oid, 'USAGE') \
                 AND has_function_privilege(p.oid, 'EXECUTE') LIMIT 1) AS export_schema",
            literal(slot)
        ));
        let mut replies = source.run(&format!("{before}{query}"))?;
        let survey = replies.pop().unwrap_or_default().json()?.pop();
        Ok((survey.ok_or_else(|| Error::unexpected("no row"))?, replies))
    }

    /// Replicating a database into itself would repeat its rows without end.
    pub fn check_is_not(&self, target: &mut Connection) -> Result<()> {
        if target.holds(&format!("{THIS_DATABASE} = {}", literal(&self.database)))? {
            return Err(Error::stop(
                "--source and --target are the same database",
                "correct one of them",
            ));
        }
        Ok(())
    }

    pub fn check_wal_level(&self) -> Result<()> {
        if self.wal_level == "logical" {
            return Ok(());
        }
        Err(Error::stop(
            format!("the source has wal_level = {}, and replication needs logical", self.wal_level),
            "on the source, run ALTER SYSTEM SET wal_level = logical; and restart it",
        ))
    }
}

/// Committing a message flushes every earlier commit, even an asynchronous one, and gives the
/// stream something to show when it passes.
fn mark_statements() -> String {
    format!(
        "BEGIN; SET LOCAL synchronous_commit = local; \
         SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() \
         ELSE pg_logical_emit_message(true, '{MARKER_PREFIX}', ''::text) END; COMMIT;"
    )
}

fn marked(replies: &[Reply]) -> Result<Lsn> {
    replies.get(2).ok_or_else(|| Error::unexpected("too few results"))?.get(0)
}

/// A position past every transaction that has committed so far.
pub fn mark(source: &mut Connection) -> Result<Lsn> {
    marked(&source.run(&mark_statements())?)
}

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

    /// A snapshot that went with its connection is no reason to stop. Its SQLSTATE differs between
    /// versions, but the message names it unless its process is just ending.
    pub fn explain(&self, error: Error) -> Error {
        match &error {
            Error::Server(server)
                if server.message.contains(&self.name)
                    || server.sqlstate == sqlstate::NOT_IN_STATE =>
            {
                Error::Unavailable(format!("lost the connection that held the snapshot: {error}"))
            }
            _ => error,
        }
    }
}

/// From 17 on, a primary's slot is made a failover slot, which standbys can keep in step.
pub fn create(replication: &mut Connection, name: &str, survey: &Survey) -> Result<Snapshot> {
    let failover = replication.major_version() >= 17 && !survey.is_standby;
    let options = if failover { "(SNAPSHOT 'export', FAILOVER true)" } else { "EXPORT_SNAPSHOT" };
    create_with(replication, &format!("{} LOGICAL {PLUGIN} {options}", ident(name)))
}

pub fn enable_failover(replication: &mut Connection, name: &str) -> Result<()> {
    replication
        .execute(&format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", ident(name)))
        .map(drop)
}

/// A snapshot from a slot that goes away with the connection. Its name starts with `prefix`.
pub fn temporary_snapshot(replication: &mut Connection, prefix: &str) -> Result<Snapshot> {
    create_with(
        replication,
        &format!("{} TEMPORARY LOGICAL {PLUGIN} EXPORT_SNAPSHOT", unique_name(prefix)),
    )
}

fn unique_name(prefix: &str) -> String {
    ident(&format!("{prefix}_{:x}", RandomState::new().hash_one(())))
}

/// Fails unless the source can load the plugin. It leaves nothing behind.
pub fn try_plugin(replication: &mut Connection) -> Result<()> {
    let name = unique_name("pgmi_check");
    replication.execute("SET lock_timeout = '100ms'")?;
    match create_with(replication, &format!("{name} TEMPORARY LOGICAL {PLUGIN} NOEXPORT_SNAPSHOT"))
    {
        Ok(_) => replication.execute(&format!("DROP_REPLICATION_SLOT {name}")).map(drop),
        // The plugin is loaded before the wait for open transactions.
        Err(error) if error.sqlstate() == sqlstate::LOCK_NOT_AVAILABLE => Ok(()),
        Err(error) => Err(error),
    }
}

/// Ends the sessions that hold temporary slots with this prefix, which a dead client left.
pub fn release_temporary(source: &mut Connection, prefix: &str) -> Result<()> {
    let released = source.execute(&format!(
        "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots \
         WHERE temporary AND slot_name ~ ('^' || {} || '_[0-9a-f]+$')",
        literal(prefix)
    ));
    match released {
        Err(error) if error.sqlstate() != sqlstate::INSUFFICIENT_PRIVILEGE => Err(error),
        _ => Ok(()),
    }
}

fn create_with(replication: &mut Connection, arguments: &str) -> Result<Snapshot> {
    match replication.query(&format!("CREATE_REPLICATION_SLOT {arguments}")) {
        Ok(reply) => Ok(Snapshot { lsn: reply.get(1)?, name: reply.get(2)? }),
        Err(Error::Interrupted) => {
            // While it waits for old transactions, the walsender does not look at its socket.
            replication.cancel();
            Err(Error::Interrupted)
        }
        Err(error) => Err(explain(error, replication)),
    }
}

pub fn drop_slot(replication: &mut Connection, name: &str) -> Result<()> {
    replication.execute(&format!("DROP_REPLICATION_SLOT {}", ident(name))).map(drop)
}

/// Adds the fix to an error from creating or reading a slot.
pub fn explain(error: Error, source: &mut Connection) -> Error {
    let text = error.to_string();
    if text.contains("output_plugin_libraries") {
        // A new value replaces the list, so the fix repeats what is in it.
        let listed = source.query("SHOW output_plugin_libraries").and_then(|reply| reply.get(0));
        let listed: String = listed.unwrap_or("pgoutput, test_decoding".to_owned());
        let names =
            listed.split(',').map(|name| name.trim().trim_matches('"')).filter(|n| !n.is_empty());
        let fix = format!(
            "on the source, run: ALTER SYSTEM SET output_plugin_libraries = {}; SELECT pg_reload_conf();",
            sql::list(names.chain([PLUGIN]).map(literal))
        );
        return Error::stop(error, fix);
    }
    if text.contains(PLUGIN) && error.sqlstate() == sqlstate::UNDEFINED_FILE {
        let major = source.major_version();
        let fix = format!(
            "install the plugin on the source's host: the package postgresql-{major}-pgmi, \
             or make install PG_CONFIG=/path/to/pg_config"
        );
        return Error::stop(error, fix);
    }
    error.fix_for(
        sqlstate::LIMIT_EXCEEDED,
        "on the source, drop a slot that is not used, or raise max_replication_slots and restart",
    )
}
