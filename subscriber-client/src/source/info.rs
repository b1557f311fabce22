//! What the source says about itself and the slot, and positions in its WAL.

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, Result, Side};
use pgmi_core::model::options::Plugin;
use pgmi_core::model::query::Query;
use pgmi_core::model::sql;
use pgmi_wire::Lsn;
use pgmi_wire::internal::MARKER_PREFIX;
use serde::Deserialize;

use super::PLUGIN;
use super::object_names::owner_publication;
use crate::pg::{Connection, Reply};

/// The end of the source's WAL, on a primary or a standby.
pub(super) const WAL_END: &str = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";

/// For the row `s` of `pg_replication_slots`. JSON reads the columns that only newer versions have.
pub(super) const IS_INVALID: &str = "coalesce(to_json(s)->>'wal_status' = 'lost' OR (to_json(s)->>'conflicting')::bool \
    OR to_json(s)->>'invalidation_reason' IS NOT NULL, false)";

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
    /// It is a standby's copy of a failover slot.
    pub is_synced: bool,
    pub is_two_phase: bool,
    /// Whether the statistics show that it has been read from. A crash resets them, and before 14 there are none.
    pub was_read: Option<bool>,
    /// What `slot_owner` has recorded for a slot of this name, and whether that may have been for an earlier one.
    pub owner: Option<String>,
    pub is_newer_than_owner: bool,
}

impl Slot {
    /// `None` if pgmi cannot read it.
    pub fn known_plugin(&self) -> Option<Plugin> {
        Plugin::ALL.into_iter().find(|plugin| self.plugin.as_deref() == Some(plugin.name()))
    }

    /// Fails if the slot belongs to something else, or has another plugin than one that was `chosen`.
    pub fn check_ours(&self, name: &str, chosen: Option<Plugin>) -> Result<()> {
        let owner = match (self.plugin.as_deref(), self.known_plugin(), &self.database) {
            (None, ..) => "is a physical slot".to_owned(),
            (Some(plugin), None, _) => {
                format!("uses the plugin {plugin}, not {PLUGIN} or pgoutput")
            }
            (_, _, Some(database)) if !self.is_in_this_database => {
                format!("belongs to database {}", sql::pretty(database))
            }
            (Some(plugin), own, _) if let Some(chosen) = chosen.filter(|_| own != chosen) => {
                return Err(Error::stop(
                    format!(
                        "the source's slot {name} uses the plugin {plugin}, not {}, and a slot cannot change its plugin",
                        chosen.name()
                    ),
                    "leave out --plugin, or choose another name with --slot",
                ));
            }
            _ => return Ok(()),
        };
        Err(Error::stop(
            format!("the source's slot {name} {owner}"),
            "choose another name with --slot",
        ))
    }
}

/// The facts about the source that one round trip brings.
#[derive(Debug, Clone, Deserialize)]
pub struct SourceInfo {
    /// Whether any walsender counts as a synchronous standby.
    pub takes_any_standby: bool,
    pub slot: Option<Slot>,
    pub is_standby: bool,
    /// Whether the role may record the slot's owner.
    pub may_create: bool,
    /// From 19 on, a primary with `replica` changes to `logical` when it gets such a slot, so that counts as `logical`.
    pub wal_level: String,
    pub wal_end: Lsn,
    pub sender_timeout_ms: u64,
    /// Every transaction before this one has ended.
    pub oldest_xid: u64,
    /// The schema of `pgmi_export`, if the extension is installed and may be used.
    pub export_schema: Option<String>,
    /// Names this database of this running server.
    pub database: String,
    /// That of a slot which has been made since the rest was read.
    #[serde(skip)]
    new_plugin: Option<Plugin>,
}

/// Equal on two connections only if they reach the same database of the same running server. It is
/// ASCII, so their encodings do not matter.
pub(super) const THIS_DATABASE: &str =
    "concat(pg_postmaster_start_time(), md5(current_database()))";

impl SourceInfo {
    pub fn read(source: &mut Connection, slot: &str) -> Result<Self> {
        let query = Self::query(slot, source.capabilities());
        Self::parse(&source.query(query)?)
    }

    pub fn parse(reply: &Reply) -> Result<Self> {
        reply.json()?.pop().ok_or_else(|| Error::unexpected("no row"))
    }

    /// For a caller who sends it along with other statements.
    pub fn query(slot: &str, source: Capabilities) -> Query<'static> {
        const WAL_LEVEL: &str = "CASE WHEN current_setting('effective_wal_level', true) \
            IN ('logical', CASE WHEN NOT pg_is_in_recovery() THEN 'replica' END) THEN 'logical' ELSE current_setting('wal_level') END";
        let was_read = match source.has_slot_statistics {
            true => {
                "EXISTS (SELECT FROM pg_stat_replication_slots WHERE slot_name = $1 AND total_txns > 0)"
            }
            false => "NULL",
        };
        let query = format!(
            "SELECT (SELECT json_build_object('plugin', plugin, 'database', database, \
                 'is_in_this_database', coalesce(database = current_database(), false), \
                 'active_pid', active_pid, 'confirmed', confirmed_flush_lsn, 'restart', restart_lsn, \
                 'is_invalid', {IS_INVALID}, 'failover', coalesce((to_json(s)->>'failover')::bool, false), \
                 'is_synced', coalesce((to_json(s)->>'synced')::bool, false), 'is_two_phase', coalesce((to_json(s)->>'two_phase')::bool, false), \
                 'was_read', {was_read}, \
                 'owner', obj_description(p.oid, 'pg_publication'), 'is_newer_than_owner', coalesce(age(catalog_xmin) < age(p.xmin), false)) \
              FROM pg_replication_slots s LEFT JOIN pg_publication p ON pubname = $2 WHERE slot_name = $1) AS slot, \
             txid_snapshot_xmin(txid_current_snapshot()) AS oldest_xid, \
             has_database_privilege(current_database(), 'CREATE') AND NOT pg_is_in_recovery() AS may_create, \
             pg_is_in_recovery() AS is_standby, {TAKES_ANY_STANDBY} AS takes_any_standby, {WAL_LEVEL} AS wal_level, \
             {WAL_END} AS wal_end, {THIS_DATABASE} AS database, \
             (extract(epoch FROM current_setting('wal_sender_timeout')::interval) * 1000)::int8 \
                 AS sender_timeout_ms, \
             (SELECT (SELECT nspname FROM pg_namespace WHERE oid = extnamespace) FROM pg_extension \
               WHERE extname = '{PLUGIN}' AND has_schema_privilege(extnamespace, 'USAGE') AND ( \
                 SELECT bool_or(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc \
                 WHERE proname = 'pgmi_export' AND pronamespace = extnamespace)) AS export_schema"
        );
        bind!(query, slot, owner_publication(slot)).rows_as_json()
    }

    pub fn database_of(source: &mut Connection) -> Result<String> {
        source.query(&format!("SELECT {THIS_DATABASE}"))?.get(0)
    }

    /// The slot's plugin, or with no slot the one that every source has.
    pub fn plugin(&self) -> Plugin {
        let of_slot = self.slot.as_ref().and_then(Slot::known_plugin);
        self.new_plugin.or(of_slot).unwrap_or(Plugin::Pgoutput)
    }

    /// As `Capabilities::may_overlook_published_tables`. pgmi's own plugin does not have that fault.
    pub fn may_overlook_tables(&self, source: Capabilities) -> bool {
        source.may_overlook_published_tables && self.plugin() == Plugin::Pgoutput
    }

    /// The process that is reading the slot.
    pub fn slot_reader(&self) -> Option<i32> {
        self.slot.as_ref()?.active_pid
    }

    /// As `Slot::check_ours`, if there is a slot.
    pub fn check_slot_is_ours(&self, name: &str, chosen: Option<Plugin>) -> Result<()> {
        self.slot.as_ref().map_or(Ok(()), |slot| slot.check_ours(name, chosen))
    }

    pub fn set_plugin(&mut self, of_new_slot: Plugin) {
        self.new_plugin = Some(of_new_slot);
    }

    /// Replicating a database into itself would repeat its rows without end.
    pub fn check_is_not(&self, target: &mut Connection) -> Result<()> {
        if target.holds(bind!(format!("{THIS_DATABASE} = $1"), self.database))? {
            return Err(Error::stop(
                "--source and --target are the same database",
                "correct one of them",
            ));
        }
        Ok(())
    }

    /// Fails if the source is a standby on which the slot cannot be read.
    pub fn check_can_decode(&self, source: Capabilities, slot: &str) -> Result<()> {
        let why = match &self.slot {
            _ if !self.is_standby => return Ok(()),
            _ if !source.decodes_on_standby => {
                "which before PostgreSQL 16 cannot decode its WAL".to_owned()
            }
            Some(found) if found.is_synced => {
                format!("and its slot {slot} only follows the primary's")
            }
            _ => return Ok(()),
        };
        Err(Error::stop(format!("the source is a standby, {why}"), "name the primary in --source"))
    }

    /// pgoutput sends such a slot's transactions when they are prepared, whatever its client asks for.
    pub fn check_not_two_phase(&self, slot: &str, has_rows: bool) -> Result<()> {
        if self.slot.as_ref().is_none_or(|found| !found.is_two_phase)
            || self.plugin() != Plugin::Pgoutput
        {
            return Ok(());
        }
        let drop =
            format!("on the source, run: SELECT pg_drop_replication_slot({});", sql::literal(slot));
        Err(Error::stop(
            format!(
                "the source's slot {slot} was made for two-phase decoding, which pgmi cannot read from pgoutput"
            ),
            if has_rows {
                format!(
                    "{drop}\n  then run pgmi resync --all, which makes a new slot and copies the tables again"
                )
            } else {
                format!(
                    "choose another name with --slot, and pgmi makes a slot of its own\n  or, if nothing else needs this one, {drop}"
                )
            },
        ))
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

pub(super) const TAKES_ANY_STANDBY: &str =
    "current_setting('synchronous_standby_names') LIKE '%*%' AND NOT pg_is_in_recovery()";

/// Every commit on that server would wait for pgmi, and would count as safe without any real standby.
pub fn standby_refusal(side: Side) -> Error {
    Error::stop(
        format!(
            "the {side} has * in synchronous_standby_names, so it would take pgmi for a synchronous standby, and hold up the commits of every database"
        ),
        format!(
            "on the {side}, list the real standbys by their names in synchronous_standby_names, and reload"
        ),
    )
}

/// Committing a message flushes every earlier commit, even an asynchronous one, and gives the
/// stream something to show when it passes.
pub fn mark_queries() -> [Query<'static>; 4] {
    [
        "BEGIN".into(),
        "SET LOCAL synchronous_commit = local".into(),
        bind!(
            "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() \
             ELSE pg_logical_emit_message(true, $1, ''::text) END",
            MARKER_PREFIX
        ),
        "COMMIT".into(),
    ]
}

/// From replies that start with those to `mark_queries`.
pub fn marked(replies: &[Reply]) -> Result<Lsn> {
    replies.get(2).ok_or_else(|| Error::unexpected("too few results"))?.get(0)
}

/// A position past every transaction that has committed so far.
pub fn mark(source: &mut Connection) -> Result<Lsn> {
    marked(&source.run_all(mark_queries())?)
}
