//! The fence, which keeps writes off a database after a cutover.
//!
//! New sessions are read-only, and the others are ended. Some drivers begin every transaction with READ WRITE,
//! so each published table also has a trigger. Its function does nothing until the fence goes up, which is
//! therefore one statement for any number of tables. pgmi writes as a replica, for which it does not fire.

mod sessions;

pub use sessions::{Others, Writers};

use crate::model::error::{Error, Result, SqlState};
use crate::model::oid::SourceOid;
use crate::model::sql::{self, ident, literal};
use crate::pg::{Connection, bind};

/// The OID of the fence's function follows it.
pub const TRIGGER_PREFIX: &str = "pgmi_fence_";
/// The functions of all fences, with `is_up`.
const FENCES: &str = "(SELECT p.oid, proname, prosrc LIKE '%RAISE%' AS is_up FROM pg_proc p \
    JOIN pg_namespace n ON n.oid = pronamespace WHERE nspname = 'pgmi' AND starts_with(proname, 'fence_')) AS fences";
const SETTING: &str = "default_transaction_read_only";
const DOWN: &str = "BEGIN RETURN NULL; END";
/// The user's event triggers may write to a published table during pgmi's own statements.
const UP: &str = "BEGIN IF pg_catalog.current_setting('pgmi.is_fencing', true) = 'on' THEN RETURN NULL; END IF; \
    RAISE read_only_sql_transaction USING MESSAGE = 'this database has moved to another server, and pgmi has made it read-only'; END";
const REMOVALS: usize = 5;

/// One subscription's fence.
pub struct Fence {
    function: String,
}

/// A table on which a statement can change published rows, and which has no trigger of the fence.
#[derive(serde::Deserialize)]
pub struct Unguarded {
    pub oid: SourceOid,
    pub name: String,
    pub may_guard: bool,
}

impl Fence {
    pub fn of(slot: &str) -> Self {
        Self { function: format!("fence_{slot}") }
    }

    /// Those of any subscription.
    pub fn all(server: &mut Connection) -> Result<Vec<Self>> {
        let names: Vec<String> =
            server.column(&format!("SELECT proname FROM {FENCES} ORDER BY 1"))?;
        Ok(names.into_iter().map(|function| Self { function }).collect())
    }

    pub fn is_any_up(server: &mut Connection) -> Result<bool> {
        server.holds(&format!("EXISTS (SELECT FROM {FENCES} WHERE is_up)"))
    }

    fn signature(&self) -> String {
        format!("pgmi.{}()", ident(&self.function))
    }

    /// `None` if it is not installed.
    pub fn is_up(&self, server: &mut Connection) -> Result<Option<bool>> {
        let query = format!("SELECT is_up FROM {FENCES} WHERE proname = $1::name");
        Ok(server.column(bind!(query, self.function))?.pop())
    }

    fn define(&self, body: &str) -> String {
        format!(
            "SET pgmi.is_fencing = on; CREATE OR REPLACE FUNCTION {} RETURNS trigger LANGUAGE plpgsql AS {}",
            self.signature(),
            literal(body)
        )
    }

    /// Creates the function, with the fence down unless it is up already.
    pub fn install(&self, server: &mut Connection) -> Result<()> {
        if self.is_up(server)?.is_some() {
            return Ok(());
        }
        if server.holds("to_regnamespace('pgmi') IS NULL")? {
            server.execute("CREATE SCHEMA pgmi")?;
        }
        server.execute(&self.define(DOWN)).map(drop)
    }

    /// Fails, with the fix, unless the fence could go up. It changes nothing.
    pub fn try_raising(&self, server: &mut Connection) -> Result<()> {
        let (database, user) = (database(server)?, server.user());
        let mut server = server.begin()?;
        let tried = self.install(&mut server).and_then(|()| self.raise(&mut server));
        tried.map_err(|error| {
            let owner = format!("on the source, run: ALTER DATABASE {database} OWNER TO {user};\n  or name its owner in --source");
            (error.context("cannot block writes on the source"))
                .hint_for(SqlState::INSUFFICIENT_PRIVILEGE, owner)
                .hint_for(SqlState::READ_ONLY, "name the primary in --source")
        })
    }

    /// `tables` with the tables that they inherit from or are partitions of.
    pub fn reach(server: &mut Connection, tables: &[SourceOid]) -> Result<Vec<SourceOid>> {
        server.column(bind!(
            "WITH RECURSIVE reach (id) AS (SELECT unnest($1::oid[]) UNION SELECT inhparent FROM reach JOIN pg_inherits ON inhrelid = id) \
             SELECT id::int8 FROM reach",
            tables
        ))
    }

    pub fn unguarded(
        &self,
        server: &mut Connection,
        tables: &[SourceOid],
    ) -> Result<Vec<Unguarded>> {
        let query = format!(
            "SELECT oid::int8, oid::regclass AS name, \
                 has_table_privilege(oid, 'TRIGGER') AND has_schema_privilege(relnamespace, 'USAGE') AS may_guard \
             FROM pg_class WHERE relkind IN ('r', 'p') AND oid IN (SELECT unnest($1::oid[]) EXCEPT SELECT tgrelid FROM pg_trigger \
                 WHERE tgenabled = 'O' AND tgfoid = (SELECT oid FROM {FENCES} WHERE proname = $2::name)) ORDER BY oid"
        );
        server.select(bind!(query, tables, self.function))
    }

    /// Gives these tables their triggers, but for those whose lock does not come at once. Returns whether all
    /// that may have one do.
    pub fn guard(&self, server: &mut Connection, tables: &[SourceOid]) -> Result<bool> {
        let lacking = |server: &mut Connection| -> Result<Vec<SourceOid>> {
            let unguarded = self.unguarded(server, tables)?.into_iter();
            Ok(unguarded.filter(|table| table.may_guard).map(|table| table.oid).collect())
        };
        let oids = lacking(server)?;
        if oids.is_empty() {
            return Ok(true);
        }
        let create = "CREATE OR REPLACE TRIGGER %2$I BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %1$s EXECUTE FUNCTION %3$s";
        self.on_each(server, &format!("SELECT unnest(ARRAY[{}]::oid[])", sql::list(oids)), create)?;
        Ok(lacking(server)?.is_empty())
    }

    /// Runs a statement for each table, in a transaction of its own. Its `format` gets the table, the trigger and
    /// the function.
    fn on_each(&self, server: &mut Connection, tables: &str, statement: &str) -> Result<()> {
        let block = format!(
            include_str!("on_each_table.sql"),
            function = literal(self.signature()),
            prefix = literal(TRIGGER_PREFIX),
            tables = tables,
            statement = literal(statement)
        );
        server.execute(&format!("DO {}", literal(block))).map(drop)
    }

    /// The function's comment keeps what the database's setting was.
    pub fn raise(&self, server: &mut Connection) -> Result<()> {
        let reply = server.query(&format!(
            "SELECT coalesce((SELECT obj_description(oid, 'pg_proc') FROM {FENCES} WHERE is_up LIMIT 1), \
                 (SELECT setting FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) AS setting \
                  WHERE datname = current_database() AND setrole = 0 AND starts_with(setting, '{SETTING}=')), '{SETTING}=default'), \
             quote_ident(current_database())"
        ))?;
        let (before, database): (String, String) = (reply.get(0)?, reply.get(1)?);
        let (define, function) = (self.define(UP), self.signature());
        let statements = format!(
            "{define}; COMMENT ON FUNCTION {function} IS {}; ALTER DATABASE {database} SET {SETTING} = on",
            literal(before)
        );
        server.execute(&statements).map(drop)
    }

    /// Returns whether it was up. Sessions that began meanwhile stay read-only.
    pub fn lift(&self, server: &mut Connection) -> Result<bool> {
        let query = format!(
            "SELECT json_build_array(split_part(coalesce(obj_description(oid, 'pg_proc'), ''), '=', 2), \
                 (SELECT count(*) FROM {FENCES} WHERE is_up)) FROM {FENCES} WHERE is_up AND proname = $1::name"
        );
        let Some((before, fences)) =
            server.column::<(String, u32)>(bind!(query, self.function))?.pop()
        else {
            return Ok(false);
        };
        let value = if matches!(before.as_str(), "" | "default") {
            "DEFAULT".to_owned()
        } else {
            literal(before)
        };
        let mut statements = self.define(DOWN);
        if fences == 1 {
            statements +=
                &format!("; ALTER DATABASE {} SET {SETTING} TO {value}", database(server)?);
        }
        server.execute(&statements).map(|_| true)
    }

    /// For a fence that is down. Its triggers do no harm, so a table that stays busy is only a warning.
    pub fn remove(&self, server: &mut Connection) -> Result<()> {
        let drop_all = format!("DROP FUNCTION {} CASCADE;", self.signature());
        for _ in 0..REMOVALS {
            if self.is_up(server)? != Some(false) {
                return Ok(());
            }
            self.on_each(
                server,
                "SELECT tgrelid FROM pg_trigger WHERE tgfoid = fence",
                "DROP TRIGGER %2$I ON %1$s",
            )?;
            let dropped = server.execute(&format!(
                "SET LOCAL lock_timeout = '200ms'; {drop_all} DO $$ BEGIN DROP SCHEMA pgmi; \
                 EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege THEN END $$"
            ));
            match dropped {
                Err(error) if error.server().is_some_and(|error| !error.ends_session) => {}
                outcome => return outcome.map(drop),
            }
        }
        let (side, left) =
            (server.side(), "the fence is down, but some of its triggers could not be dropped");
        log::warn!("{}", Error::stop(left, format!("on the {side}, run: {drop_all}")));
        Ok(())
    }

    /// What a DBA can run where pgmi cannot.
    pub fn statements_to_lift(&self) -> String {
        format!(
            "BEGIN READ WRITE; DROP FUNCTION {} CASCADE; \
             DO $$ BEGIN EXECUTE format('ALTER DATABASE %I RESET {SETTING}', current_database()); END $$; COMMIT;",
            self.signature()
        )
    }
}

fn database(server: &mut Connection) -> Result<String> {
    server.query("SELECT quote_ident(current_database())")?.get(0)
}
