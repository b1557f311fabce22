//! The publication on the new server that carries the way back from a cutover.
//!
//! UPDATE and DELETE fail on a published table that has no replica identity. So this publication lists its tables
//! instead of taking all, and a table gets an identity in the transaction that adds it. Where the role may create
//! one, an event trigger does the same for a table that loses its key.

use pgmi_core::bind;
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql::{self, DROP_SCHEMA_IF_EMPTY, TableName, ident, literal};
use pgmi_wire::internal::{STATE_SCHEMA, STATE_TABLES};
use serde::Deserialize;

use super::object_names::object_name;
use super::publishing::HAS_VIRTUAL_COLUMN;
use super::replica_identity::HAS_KEY;
use crate::pg::{Begin, Connection};

/// The name of the event trigger, and of its function, starts with this.
pub const TRIGGER_PREFIX: &str = "pgmi_way_back";
/// It marks the publication as pgmi's, and with it the slot, which is made after it and dropped before it. The
/// OID and the former setting of each table that has got REPLICA IDENTITY FULL follow.
const COMMENT: &str = "The way back from a pgmi cutover. pgmi drop removes it.";

/// What follows FROM, for the tables `c` in the comment of the publication `$1`. `own[2]` is the former setting.
const GIVEN_FULL: &str = "regexp_matches((SELECT obj_description(oid, 'pg_publication') FROM pg_publication WHERE pubname = $1::text), \
    ' ([0-9]+)([a-z])', 'g') AS own JOIN pg_class c ON c.oid = own[1]::oid WHERE relreplident = 'f'";
/// A transaction has room for the locks of only so many tables.
const TABLES_PER_TRANSACTION: usize = 200;

pub struct Publication {
    pub name: String,
}

/// A table of the new server whose rows the publication does not send.
#[derive(Deserialize)]
pub struct UnpublishedTable {
    pub oid: SourceOid,
    pub name: TableName,
    /// It and the partitioned tables above it.
    pub lineage: Vec<SourceOid>,
    pub can_be_added: bool,
}

impl Publication {
    /// Whether pgmi has made one of this name.
    pub fn exists(&self, server: &mut Connection) -> Result<bool> {
        server.holds(bind!(
            "EXISTS (SELECT FROM pg_publication WHERE pubname = $1::text AND starts_with(obj_description(oid, 'pg_publication'), $2))",
            self.name,
            COMMENT
        ))
    }

    fn trigger(&self) -> String {
        ident(&object_name(TRIGGER_PREFIX, &self.name))
    }

    /// A block of PL/pgSQL, for the tables that meet this condition.
    fn mending(&self, only: &str) -> String {
        format!(
            include_str!("mend_identities.sql"),
            name = literal(&self.name),
            only = only,
            has_key = HAS_KEY,
            has_virtual_column = HAS_VIRTUAL_COLUMN
        )
    }

    /// Creates it with no tables.
    pub fn create(&self, is_via_root: bool, server: &mut Connection) -> Result<()> {
        let name = ident(&self.name);
        let trigger = self.trigger();
        // From 18 on, a generated column in a replica identity has to be published.
        let generated = if server.capabilities().publishes_generated_columns {
            ", publish_generated_columns = stored"
        } else {
            ""
        };
        // A fault here must not fail the application's DDL. The setting keeps its own ALTER TABLE from recursing.
        let function = format!(
            "BEGIN IF current_setting('pgmi.is_mending', true) = 'on' THEN RETURN; END IF; \
             PERFORM set_config('pgmi.is_mending', 'on', true);\n{};\n\
             PERFORM set_config('pgmi.is_mending', '', true); EXCEPTION WHEN OTHERS THEN END",
            self.mending("oid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid())")
        );
        let watch = format!(
            "BEGIN CREATE FUNCTION pgmi.{trigger}() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER \
                 SET search_path = pg_catalog, pg_temp AS {}; \
             CREATE EVENT TRIGGER {trigger} ON ddl_command_end WHEN TAG IN ('ALTER TABLE', 'CREATE TABLE', 'DROP INDEX') \
                 EXECUTE FUNCTION pgmi.{trigger}(); \
             EXCEPTION WHEN insufficient_privilege OR invalid_schema_name THEN END",
            literal(function)
        );
        let statements = format!(
            "CREATE PUBLICATION {name} WITH (publish_via_partition_root = {is_via_root}{generated}); \
             COMMENT ON PUBLICATION {name} IS {}; DO {}",
            literal(COMMENT),
            literal(watch)
        );
        server.execute(&statements).map(drop)
    }

    /// Adds tables by their quoted names. No writer waits behind one of its locks for longer than `lock_timeout`.
    pub fn add(
        &self,
        tables: &[String],
        lock_timeout: &str,
        server: &mut Connection,
    ) -> Result<()> {
        let mend = format!("DO {}", literal(self.mending("true")));
        let limit = format!("SET LOCAL lock_timeout = {}", literal(lock_timeout));
        if tables.is_empty() {
            server.execute(&format!("{limit}; {mend}"))?;
        }
        for chunk in tables.chunks(TABLES_PER_TRANSACTION) {
            let names = sql::list(chunk.iter().map(|name| format!("ONLY {name}")));
            server.execute(&format!(
                "{limit}; ALTER PUBLICATION {} ADD TABLE {names}; {mend}",
                ident(&self.name)
            ))?;
        }
        Ok(())
    }

    /// It also lists unlogged and partitioned tables, which cannot be added.
    pub fn unlisted(&self, server: &mut Connection) -> Result<Vec<UnpublishedTable>> {
        let query = format!(
            "SELECT oid::int8, {} AS name, lineage::int8[], relkind = 'r' AND relpersistence = 'p' AND pg_has_role(relowner, 'USAGE') \
                 AND ({HAS_KEY} OR NOT {HAS_VIRTUAL_COLUMN}) AS can_be_added \
             FROM pg_class c, LATERAL (SELECT ARRAY(SELECT relid::oid FROM pg_partition_ancestors(oid) WHERE relispartition) || oid) AS own (lineage) \
             WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND oid >= 16384 AND relnamespace::regnamespace::text <> 'pgmi_ddl' \
                 AND NOT (relnamespace::regnamespace::text = $2 AND relname = ANY ($3)) \
                 AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e') \
                 AND NOT EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = ANY (lineage) \
                     AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = $1::text))",
            TableName::as_json("c.oid")
        );
        server.select(bind!(query, self.name, STATE_SCHEMA, STATE_TABLES.as_slice()))
    }

    /// Removes it if it is pgmi's, and gives tables their own replica identity back. Returns whether it was there.
    pub fn remove(&self, server: &mut Connection) -> Result<bool> {
        if !self.exists(server)? {
            return Ok(false);
        }
        // A table that another publication has taken in since may need FULL for that one.
        let restore: Vec<String> = server.column(bind!(
            format!(
                "SELECT format('ALTER TABLE %s REPLICA IDENTITY %s', c.oid::regclass, CASE own[2] WHEN 'n' THEN 'NOTHING' ELSE 'DEFAULT' END) \
                 FROM {GIVEN_FULL} AND NOT {}",
                is_published("pubname <> $1::text")
            ),
            self.name
        ))?;
        server.execute(&format!(
            "DROP FUNCTION IF EXISTS pgmi.{}() CASCADE; DROP PUBLICATION {}; {DROP_SCHEMA_IF_EMPTY}",
            self.trigger(),
            ident(&self.name)
        ))?;
        for statement in restore {
            match server.execute(&format!("SET LOCAL lock_timeout = '1s'; {statement}")) {
                Err(error) if error.sqlstate() == Some(SqlState::LOCK_NOT_AVAILABLE) => log::warn!(
                    "a table is busy, so it keeps REPLICA IDENTITY FULL\n  fix: on the {}, run: {statement};",
                    server.side()
                ),
                outcome => drop(outcome?),
            }
        }
        Ok(true)
    }
}

/// A condition on a row `c` of `pg_class`, that a publication which meets this one has it.
fn is_published(publication: &str) -> String {
    format!(
        "(ARRAY(SELECT relid FROM pg_partition_ancestors(c.oid)) || c.oid::regclass) && ARRAY( \
             SELECT format('%I.%I', schemaname, tablename)::regclass FROM pg_publication_tables WHERE {publication})"
    )
}

/// For the old server, whose own publication would fail the updates that the way back brings. It gives REPLICA IDENTITY FULL
/// to those of these tables, and of their partitions, that need it for that, if the role may.
pub fn allow_updates(tables: &[String], old: &mut Connection) -> Result<()> {
    let query = format!(
        "SELECT format('ALTER TABLE %s REPLICA IDENTITY FULL;', oid::regclass) FROM pg_class c \
         WHERE relkind = 'r' AND relreplident <> 'f' AND oid >= 16384 AND pg_has_role(relowner, 'USAGE') AND CASE WHEN {HAS_KEY} THEN false \
             ELSE (ARRAY(SELECT relid FROM pg_partition_ancestors(oid)) || oid::regclass) && ARRAY(SELECT to_regclass(unnest($1::text[]))) AND {} END",
        is_published("true")
    );
    let statements: Vec<String> = old.column(bind!(query, tables))?;
    for chunk in statements.chunks(TABLES_PER_TRANSACTION) {
        let mut old = old.begin()?;
        old.execute_without_event_triggers(&format!(
            "SET LOCAL session_replication_role = replica; {}",
            chunk.concat()
        ))?;
        old.commit()?;
    }
    Ok(())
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
