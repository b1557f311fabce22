//! A publication that pgmi makes and keeps up to date: that of a move, or of a way back.
//!
//! UPDATE and DELETE fail on a published table that has no replica identity. So this publication lists its tables
//! instead of taking all, and a table gets an identity in the transaction that adds it. Where the role may create
//! them, event triggers do the same for a table that loses its key, and add a move's new tables at once.
//!
//! Two more publications, which publish nothing, list the tables that have got REPLICA IDENTITY FULL. Such a record
//! follows a table's name, goes with the table, and makes no transaction wait for another.

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::sql::{self, DROP_SCHEMA_IF_EMPTY, TableName, ident, literal};
use pgmi_wire::internal::{STATE_SCHEMA, STATE_TABLES};
use serde::Deserialize;

use super::object_names::object_name;
use super::published_tables::HASHES_ENUM;
use super::publishing::HAS_VIRTUAL_COLUMN;
use super::replica_identity::HAS_KEY;
use crate::pg::{Connection, Transaction};

/// The names of the event triggers, and of their function, start with this.
pub const TRIGGER_PREFIX: &str = "pgmi_publish";
/// Each of these marks a publication as pgmi's, and with it the slot, which is made after it and dropped before it.
pub const OF_WAY_BACK: &str = "The way back from a pgmi cutover. pgmi drop removes it.";
pub const OF_MOVE: &str = "The tables that pgmi migrate moves. pgmi drop removes it.";

/// A query for the `id` of each table to which pgmi has given REPLICA IDENTITY FULL, and its `former` identity.
pub const GIVEN_FULL: &str = "SELECT prrelid AS id, pubname, upper(split_part(pubname, '_', 3)) AS former \
    FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname ~ '^pgmi_had_(default|nothing)_'";
/// A transaction has room for the locks of only so many tables.
const TABLES_PER_TRANSACTION: usize = 200;
/// These can create a table, or take its key away.
const WATCHED_TAGS: [&str; 12] = [
    "ALTER TABLE",
    "CREATE SCHEMA",
    "CREATE TABLE",
    "CREATE TABLE AS",
    "SELECT INTO",
    "DROP COLLATION",
    "DROP DOMAIN",
    "DROP EXTENSION",
    "DROP INDEX",
    "DROP OWNED",
    "DROP SCHEMA",
    "DROP TYPE",
];

pub struct Publication {
    pub name: String,
}

/// A table whose rows the publication does not send.
#[derive(Deserialize)]
pub struct UnpublishedTable {
    pub oid: SourceOid,
    pub name: TableName,
    pub needs_identity: bool,
    pub is_owned: bool,
    /// The subscription is meant to stream it.
    pub is_wanted: bool,
}

/// How long adding a table waits for each of its locks.
#[derive(Clone, Copy)]
pub struct LockTimeouts<'a> {
    /// Only DDL and VACUUM queue behind this one.
    pub to_publish: &'a str,
    /// Readers and writers queue behind this one.
    pub to_alter: &'a str,
}

impl Publication {
    /// Whether pgmi has made one of this name.
    pub fn exists(&self, server: &mut Connection) -> Result<bool> {
        server.holds(bind!(
            "EXISTS (SELECT FROM pg_publication WHERE pubname = $1::text AND obj_description(oid, 'pg_publication') IN ($2, $3))",
            self.name,
            OF_WAY_BACK,
            OF_MOVE
        ))
    }

    fn function(&self) -> String {
        ident(&object_name(TRIGGER_PREFIX, &self.name))
    }

    /// The publications that list the tables whose identity was DEFAULT, and those whose identity was NOTHING.
    fn records(&self) -> [String; 2] {
        ["pgmi_had_default", "pgmi_had_nothing"].map(|prefix| object_name(prefix, &self.name))
    }

    /// A block of PL/pgSQL, for the tables that meet this condition.
    fn mending(&self, only: &str) -> String {
        let [had_default, had_nothing] = self.records().map(literal);
        format!(
            include_str!("mend_identities.sql"),
            name = literal(&self.name),
            only = only,
            has_key = HAS_KEY,
            has_virtual_column = HAS_VIRTUAL_COLUMN,
            given_full = GIVEN_FULL,
            had_default = had_default,
            had_nothing = had_nothing
        )
    }

    /// Creates it with no tables. `comment` is `OF_WAY_BACK` or `OF_MOVE`.
    pub fn create(&self, comment: &str, is_via_root: bool, server: &mut Connection) -> Result<()> {
        let name = ident(&self.name);
        // From 18 on, a generated column in a replica identity has to be published.
        let generated = server
            .capabilities()
            .publishes_generated_columns
            .then_some("publish_generated_columns = stored");
        let is_via_root = is_via_root && server.capabilities().publishes_partitioned_tables;
        let options = sql::list(
            generated.into_iter().chain(is_via_root.then_some("publish_via_partition_root")),
        );
        let with = if options.is_empty() { options } else { format!("WITH ({options})") };
        let statements = format!(
            "CREATE PUBLICATION {name} {with}; \
             COMMENT ON PUBLICATION {name} IS {}; {}",
            literal(comment),
            self.creation_of_records()
        );
        server.execute(&statements).map(drop)
    }

    /// The way back of release 0.2 has none.
    fn creation_of_records(&self) -> String {
        let create = |name: String| {
            format!(
                "IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = {}) THEN CREATE PUBLICATION {} WITH (publish = ''); END IF;",
                literal(&name),
                ident(&name)
            )
        };
        format!("DO {}", literal(format!("BEGIN {} END", self.records().map(create).join(" "))))
    }

    /// Installs the event triggers if the role may, or brings them up to date with these options.
    pub fn watch(&self, options: &SubscriptionOptions, server: &mut Connection) -> Result<()> {
        let capabilities = server.capabilities();
        // Without `--ddl`, a table waits until the target has it.
        let to_add =
            if options.part_of.is_some() && options.ddl { "oid = ANY (locked)" } else { "false" };
        let body = format!(
            include_str!("watch.sql"),
            name = literal(&self.name),
            given_full = GIVEN_FULL,
            unlisted = self.unlisted_query(options, to_add, capabilities),
            mend = self.mending("oid = ANY (locked)").trim_end()
        );
        let function = self.function();
        let trigger = |end: &str, tags: &[&str]| {
            let name = object_name(&format!("{TRIGGER_PREFIX}_{end}"), &self.name);
            format!(
                "IF NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtname = {}) THEN \
                     CREATE EVENT TRIGGER {1} ON ddl_command_{end} WHEN TAG IN ({2}) EXECUTE PROCEDURE pgmi.{function}(); \
                     ALTER EVENT TRIGGER {1} ENABLE ALWAYS; END IF;",
                literal(&name),
                ident(&name),
                sql::list(tags.iter().map(literal))
            )
        };
        let install = format!(
            "BEGIN IF to_regnamespace('pgmi') IS NULL THEN CREATE SCHEMA pgmi; END IF; \
             CREATE OR REPLACE FUNCTION pgmi.{function}() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER \
                 SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on SET jit = off AS {}; {} {} \
             EXCEPTION WHEN insufficient_privilege THEN END",
            literal(capabilities.spell(&body)),
            trigger("start", &["ALTER TABLE"]),
            trigger("end", &WATCHED_TAGS)
        );
        server.execute(&format!("DO {}", literal(capabilities.spell(&install)))).map(drop)
    }

    /// Adds tables by their quoted names.
    pub fn add(
        &self,
        tables: &[String],
        timeouts: LockTimeouts,
        server: &mut Connection,
    ) -> Result<()> {
        for chunk in tables.chunks(TABLES_PER_TRANSACTION) {
            let family = format!(
                "oid IN (SELECT member FROM unnest({}::regclass[]) AS id, LATERAL (SELECT id UNION \
                     SELECT relid FROM pg_class, pg_partition_tree(oid) WHERE oid = id AND relkind = 'p') AS own (member))",
                sql::text_array(chunk)
            );
            server.execute(&format!(
                "SET LOCAL lock_timeout = {}; ALTER PUBLICATION {} ADD TABLE {}; {}",
                literal(timeouts.to_publish),
                ident(&self.name),
                sql::list(chunk.iter().map(|name| format!("ONLY {name}"))),
                self.mending_within(&family, timeouts, server.capabilities())
            ))?;
        }
        Ok(())
    }

    /// For a role that may not have the event triggers: gives an identity to each table that has lost its own.
    pub fn mend(&self, timeouts: LockTimeouts, server: &mut Connection) -> Result<()> {
        server.execute(&self.mending_within("true", timeouts, server.capabilities())).map(drop)
    }

    fn mending_within(&self, only: &str, timeouts: LockTimeouts, server: Capabilities) -> String {
        format!(
            "SET LOCAL lock_timeout = {}; {}; DO {}",
            literal(timeouts.to_alter),
            self.creation_of_records(),
            literal(server.spell(&self.mending(only)))
        )
    }

    fn unlisted_query(
        &self,
        options: &SubscriptionOptions,
        only: &str,
        server: Capabilities,
    ) -> String {
        let is_move = options.part_of.is_some();
        format!(
            include_str!("unlisted.sql"),
            name = literal(&self.name),
            only = only,
            table_name = TableName::as_json("c.oid"),
            has_key = HAS_KEY,
            has_virtual_column = HAS_VIRTUAL_COLUMN,
            // The rows of such a table belong in other partitions on the target.
            is_wanted_root =
                if is_move && server.publishes_partitioned_tables { HASHES_ENUM } else { "false" },
            left_out = sql::list(options.way_back.iter().flat_map(|back| &back.left_out)),
            is_excluded = options.exclusions.has_relation("c.oid"),
            takes_extensions = is_move,
            state_schema = literal(STATE_SCHEMA),
            state_tables = sql::text_array(STATE_TABLES)
        )
    }

    /// It also lists unlogged and partitioned tables, which are not wanted.
    pub fn unlisted(
        &self,
        options: &SubscriptionOptions,
        server: &mut Connection,
    ) -> Result<Vec<UnpublishedTable>> {
        server.select(server.spell(&self.unlisted_query(options, "true", server.capabilities())))
    }

    /// Removes it if it is pgmi's, and gives tables their own replica identity back. Returns whether it was there.
    pub fn remove(&self, server: &mut Connection) -> Result<bool> {
        let was_there = self.exists(server)?;
        if was_there {
            server.execute(&format!(
                "SET LOCAL client_min_messages = error; DROP FUNCTION IF EXISTS pgmi.{}() CASCADE; DROP PUBLICATION {}; {DROP_SCHEMA_IF_EMPTY}",
                self.function(),
                ident(&self.name)
            ))?;
        }
        let records = self.records().to_vec();
        if !server
            .holds(bind!("EXISTS (SELECT FROM pg_publication WHERE pubname = ANY ($1))", records))?
        {
            return Ok(was_there);
        }
        // A table that another publication has taken in since may need FULL for that one.
        let restore = format!(
            "SELECT format('ALTER TABLE %s REPLICA IDENTITY %s', c.oid::regclass, former) FROM ({GIVEN_FULL}) AS given \
             JOIN pg_class c ON c.oid = id WHERE pubname = ANY ($1) AND relreplident = 'f' AND NOT {IS_PUBLISHED}"
        );
        let restore: Vec<String> = server.column(server.spell(bind!(restore, records)))?;
        for statement in restore {
            match server.execute(&format!("SET LOCAL lock_timeout = '1s'; {statement}")) {
                Err(error) if error.sqlstate() == Some(SqlState::LOCK_NOT_AVAILABLE) => log::warn!(
                    "a table is busy, so it keeps REPLICA IDENTITY FULL\n  fix: on the {}, run: {statement};",
                    server.side()
                ),
                outcome => drop(outcome?),
            }
        }
        let names = sql::list(records.iter().map(|name| ident(name)));
        server.execute(&format!("DROP PUBLICATION IF EXISTS {names}")).map(|_| true)
    }
}

/// A condition on a row `c` of `pg_class`, that a publication sends its updates or its deletes.
const IS_PUBLISHED: &str = "(ARRAY(SELECT relid FROM pg_partition_ancestors(c.oid)) || c.oid::regclass) && ARRAY( \
    SELECT format('%I.%I', schemaname, tablename)::regclass FROM pg_publication_tables \
    WHERE pubname IN (SELECT pubname FROM pg_publication WHERE pubupdate OR pubdelete))";

/// For the old server, whose own publication would fail the updates that the way back brings. These statements give
/// REPLICA IDENTITY FULL to those of the tables, and of their partitions, that need it for that, if the role may.
pub fn allowing_updates(tables: &[String], old: &mut Connection) -> Result<Vec<String>> {
    let query = format!(
        "SELECT format('ALTER TABLE %s REPLICA IDENTITY FULL;', oid::regclass) FROM pg_class c \
         WHERE relkind = 'r' AND relreplident <> 'f' AND oid >= 16384 AND pg_has_role(relowner, 'USAGE') AND CASE WHEN {HAS_KEY} THEN false \
             ELSE (ARRAY(SELECT relid FROM pg_partition_ancestors(oid)) || oid::regclass) && ARRAY(SELECT to_regclass(unnest($1::text[]))) AND {IS_PUBLISHED} END"
    );
    let statements: Vec<String> = old.column(bind!(query, tables))?;
    Ok(statements.chunks(TABLES_PER_TRANSACTION).map(<[String]>::concat).collect())
}

/// Runs one of the strings of `allowing_updates`.
pub fn allow_updates(statements: &str, old: &mut Transaction) -> Result<()> {
    old.execute_without_event_triggers(&format!(
        "SET LOCAL session_replication_role = replica; {statements}"
    ))
}

/// Those of these tables, by their quoted names, that no publication can send without failing their updates.
pub fn unpublishable(tables: &[String], server: &mut Connection) -> Result<Vec<String>> {
    let query = format!(
        "SELECT c.oid::regclass FROM unnest($1::text[]) AS name, \
             LATERAL (SELECT to_regclass(name) UNION SELECT relid FROM pg_partition_tree(to_regclass(name))) AS member (id), \
             LATERAL (SELECT * FROM pg_class WHERE oid = id AND relkind = 'r' OFFSET 0) AS c \
         WHERE {HAS_VIRTUAL_COLUMN} AND NOT {HAS_KEY}"
    );
    server.column(bind!(query, tables))
}
