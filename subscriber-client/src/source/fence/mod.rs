//! The fence, which keeps writes off a database after a cutover.
//!
//! New sessions are read-only, and the others are ended. Some drivers begin every transaction with READ WRITE,
//! so each published table also has a trigger. Its function does nothing until the fence goes up, which is
//! therefore one statement for any number of tables. pgmi writes as a replica, for which it does not fire.

mod large_objects;
mod sessions;
mod state;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql::{self, literal};

use self::state::{FUNCTIONS, FenceState, Fences, SETTING};
use crate::pg::{Begin, Connection, Transaction};

pub use self::sessions::{OtherSessions, Writers};

/// The OID of the fence's function follows it.
pub const TRIGGER_PREFIX: &str = "pgmi_fence_";
const FUNCTION_PREFIX: &str = "fence_";
const REMOVALS: usize = 5;

/// One subscription's fence.
#[derive(Clone)]
pub struct Fence {
    function: String,
}

/// One attempt's hold on a fence. It ends when another attempt claims the fence.
#[derive(Clone)]
pub struct Claim {
    fence: Fence,
    attempt: String,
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
        Self { function: format!("{FUNCTION_PREFIX}{slot}") }
    }

    pub fn slot(&self) -> &str {
        self.function.strip_prefix(FUNCTION_PREFIX).unwrap_or_default()
    }

    /// Those of any subscription.
    pub fn all(server: &mut Connection) -> Result<Vec<Self>> {
        Ok(Fences::read(server)?
            .all
            .into_iter()
            .map(|FenceState { function, .. }| Self { function })
            .collect())
    }

    pub fn is_any_up(server: &mut Connection) -> Result<bool> {
        Ok(Fences::read(server)?.up().next().is_some())
    }

    fn signature(&self) -> String {
        state::signature(&self.function)
    }

    /// `None` if it is not installed.
    pub fn is_up(&self, server: &mut Connection) -> Result<Option<bool>> {
        let fences = Fences::read(server)?;
        Ok(fences.find(&self.function).map(|state| fences.is_up(state)))
    }

    /// Takes it from any other attempt, and leaves it up or down. It is installed if it is missing.
    pub fn claim(&self, server: &mut Connection) -> Result<Claim> {
        let reply =
            server.query("SELECT md5(concat(random(), clock_timestamp(), pg_backend_pid())), (to_regnamespace('pgmi') IS NULL)::text")?;
        let (attempt, lacks_schema): (String, bool) = (reply.get(0)?, reply.get(1)?);
        Fences::change(server, |fences| {
            let state = fences.find(&self.function);
            let is_up = state.is_some_and(|state| fences.is_up(state));
            let schema = if lacks_schema { "CREATE SCHEMA IF NOT EXISTS pgmi;" } else { "" };
            let mut statements =
                format!("{schema} {}", fences.define(&self.function, is_up, Some(&attempt)));
            // In a restored database, the comment is about another one's sessions.
            if !is_up && !state.is_some_and(FenceState::is_just_lifted) {
                statements += &self.comment(None);
            }
            Some(statements)
        })?;
        Ok(Claim { fence: self.clone(), attempt })
    }

    fn comment(&self, text: Option<String>) -> String {
        format!("COMMENT ON FUNCTION {} IS {};", self.signature(), sql::nullable(text))
    }

    /// Fails, with the fix, unless the fence could go up. It changes nothing.
    pub fn try_raising(&self, server: &mut Connection) -> Result<()> {
        let database = Fences::read(server)?.database;
        let user = server.user();
        let mut server = server.begin()?;
        let tried = self.claim(&mut server).and_then(|claim| claim.raise(&mut server));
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
                 WHERE tgenabled = 'O' AND tgfoid = (SELECT oid FROM {FUNCTIONS} AND proname = $2::name)) ORDER BY oid"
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
        // A table may have the trigger already, if someone has disabled it.
        let create = match server.capabilities().replaces_triggers {
            true => "CREATE OR REPLACE",
            false => "DROP TRIGGER IF EXISTS %2$I ON %1$s; CREATE",
        };
        let create = format!(
            "{create} TRIGGER %2$I BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %1$s EXECUTE PROCEDURE %3$s"
        );
        self.on_each(server, &oids, &create)?;
        Ok(lacking(server)?.is_empty())
    }

    /// Runs a statement for each table, in a transaction of its own. Its `format` gets the table, the trigger and
    /// the function.
    fn on_each(
        &self,
        server: &mut Connection,
        tables: &[SourceOid],
        statement: &str,
    ) -> Result<()> {
        let commits = server.capabilities().commits_in_blocks;
        server.execute("SET pgmi.is_fencing = on")?;
        for tables in tables.chunks(if commits { usize::MAX } else { 1 }) {
            let block = format!(
                include_str!("on_each_table.sql"),
                function = literal(self.signature()),
                prefix = literal(TRIGGER_PREFIX),
                tables = sql::list(tables),
                statement = literal(statement),
                commit = if commits { "COMMIT;" } else { "" }
            );
            server.execute(&format!("DO {}", literal(block)))?;
        }
        Ok(())
    }

    fn lifting(&self, fences: &Fences) -> String {
        let mut statements = fences.define(&self.function, false, None);
        if fences.up().map(|state| &state.function).eq([&self.function]) {
            let value = match fences.setting_before().split_once('=') {
                None | Some((_, "" | "default")) => "DEFAULT".to_owned(),
                Some((_, before)) => literal(before),
            };
            statements += &format!("ALTER DATABASE {} SET {SETTING} TO {value};", fences.database);
            statements += &large_objects::allowing_writes();
        }
        statements
    }

    /// For the transaction that makes this server the primary again. Call `end_read_only_sessions` after it.
    pub fn lift_for_handover(&self, server: &mut Transaction) -> Result<()> {
        let is_up = |fences: &Fences| fences.up().any(|state| state.function == self.function);
        Fences::change(server, |fences| is_up(fences).then(|| self.lifting(fences))).map(drop)
    }

    /// A session reads the database's settings only when it starts. So this ends all that began before the fence was
    /// lifted, unless that has been done.
    pub fn end_read_only_sessions(&self, server: &mut Connection) -> Result<()> {
        let is_due =
            |fences: &Fences| fences.find(&self.function).is_some_and(FenceState::is_just_lifted);
        if !is_due(&Fences::read(server)?) {
            return Ok(());
        }
        let others = OtherSessions::read_with_starting(server)?;
        others.end(server)?;
        let lasting =
            sql::list(others.0.iter().filter(|other| !other.may_end).map(|other| other.pid));
        if !lasting.is_empty() {
            let side = server.side();
            let roles = sql::list(others.lasting_roles());
            let what = format!(
                "role {} may not end the sessions of {roles} on the {side}, and those that began behind the fence stay read-only",
                server.user()
            );
            let fix = format!(
                "as a superuser on the {side}, run: SELECT pg_terminate_backend(unnest(ARRAY[{lasting}]));"
            );
            log::warn!("{}", Error::stop(what, fix));
        }
        Fences::change(server, |fences| is_due(fences).then(|| self.comment(None))).map(drop)
    }

    /// It leaves a fence that is up or that an attempt owns. The triggers of one that is down do no harm, so a table
    /// that stays busy is only a warning.
    pub fn remove(&self, server: &mut Connection) -> Result<()> {
        let drop_all = format!("DROP FUNCTION {} CASCADE;", self.signature());
        let is_idle = |fences: &Fences| {
            fences
                .find(&self.function)
                .is_some_and(|state| !fences.is_up(state) && state.owner().is_none())
        };
        let statements =
            format!("SET LOCAL lock_timeout = '200ms'; {drop_all} {}", sql::DROP_SCHEMA_IF_EMPTY);
        for _ in 0..REMOVALS {
            if !is_idle(&Fences::read(server)?) {
                return Ok(());
            }
            let guarded: Vec<SourceOid> = server.column(bind!(
                "SELECT tgrelid::int8 FROM pg_trigger WHERE tgfoid = to_regprocedure($1)",
                self.signature()
            ))?;
            self.on_each(server, &guarded, "DROP TRIGGER %2$I ON %1$s")?;
            match Fences::change(server, |fences| is_idle(fences).then(|| statements.clone())) {
                Err(error) if error.server().is_some_and(|error| !error.ends_session) => {}
                outcome => return outcome.map(drop),
            }
        }
        let side = server.side();
        let left = "the fence is down, but some of its triggers could not be dropped";
        log::warn!("{}", Error::stop(left, format!("on the {side}, run: {drop_all}")));
        Ok(())
    }

    /// What a DBA can run where pgmi cannot.
    pub fn statements_to_lift(&self) -> String {
        format!(
            "BEGIN READ WRITE; DROP FUNCTION {} CASCADE; \
             DO $$ BEGIN EXECUTE format('ALTER DATABASE %I RESET {SETTING}', current_database()); END $$; {} COMMIT;",
            self.signature(),
            large_objects::allowing_writes()
        )
    }
}

impl Claim {
    fn holds(&self, fences: &Fences) -> bool {
        fences.find(&self.fence.function).and_then(FenceState::owner) == Some(&self.attempt)
    }

    pub fn raise(&self, server: &mut Connection) -> Result<()> {
        let of_large_objects = large_objects::blocking_writes(server.capabilities());
        let raised = Fences::change(server, |fences| {
            self.holds(fences).then(|| {
                format!(
                    "{} {} {of_large_objects} ALTER DATABASE {} SET {SETTING} = on",
                    fences.define(&self.fence.function, true, Some(&self.attempt)),
                    self.fence.comment(Some(fences.setting_before())),
                    fences.database
                )
            })
        })?;
        if raised {
            Ok(())
        } else {
            Err(Error::fatal("another command has taken this cutover over"))
        }
    }

    /// Lifts the fence and gives it up. Returns whether it was up, or `None` if it is another attempt's by now.
    pub fn lift(&self, server: &mut Connection) -> Result<Option<bool>> {
        let was_up = self.fence.is_up(server)? == Some(true);
        if !Fences::change(server, |fences| self.holds(fences).then(|| self.fence.lifting(fences)))?
        {
            return Ok(None);
        }
        self.fence.end_read_only_sessions(server).map(|()| Some(was_up))
    }
}
