//! Executes a statement with the role and the settings that it had on the source.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::lexer;
use pgmi_core::model::oid::RoleOid;
use pgmi_core::model::options::SchemaOptions;
use pgmi_core::model::query::{Json, Query};
use pgmi_core::model::sql::{self, ident, literal, pretty};
use pgmi_core::sql::refusal_of_no_owner;

use super::command::Command;
use super::{adapt, names, stand_ins, triggers};
use crate::pg::default_privileges::Exchange;
use crate::pg::{Transaction, restricted};
use crate::schema::execute::validate_later;
use crate::schema::quote_statement;
use crate::schema::server::roles;
use crate::target::code::IS_HARMLESS;

/// A schema that the owner may not use is left out of its path, so that what is in it is not found.
const NOT_VISIBLE: [SqlState; 3] =
    [SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_FUNCTION, SqlState::UNDEFINED_OBJECT];

#[derive(Clone, Copy)]
enum StatementRole<'a> {
    /// It can act as pgmi's role anyway.
    Trusted(&'a str),
    Untrusted(RoleOid),
}

pub struct Runner<'a> {
    pub slot: &'a str,
    pub options: SchemaOptions,
    pub command: &'a Command,
}

impl Runner<'_> {
    /// The inner error is the statement's own, and leaves the transaction as it was.
    pub fn run(&self, sql: &str, target: &mut Transaction) -> Result<Result<()>> {
        self.check_no_owner(target)?;
        let Err(error) = self.attempt(sql, target)? else { return Ok(Ok(())) };
        let Command { tag, statement, .. } = self.command;
        // A target may lack a table that is not published. The other objects must still get the statement.
        const NOT_FOUND: [SqlState; 3] = [
            SqlState::UNDEFINED_TABLE,
            SqlState::UNDEFINED_FUNCTION,
            SqlState::INVALID_SCHEMA_NAME,
        ];
        if let Some(grant) = self.command.grant().filter(|_| error.is_any_of(&NOT_FOUND)) {
            for object in grant.objects.chunks(1) {
                match self.attempt(&grant.on(object), target)? {
                    Err(error) if error.is_any_of(&NOT_FOUND) => log::info!(
                        "a {tag} was left out for {}, which the target lacks",
                        object.concat()
                    ),
                    Err(error) => return Ok(Err(error)),
                    Ok(()) => {}
                }
            }
            return Ok(Ok(()));
        }
        // On a partitioned table this has no effect before 18, and is an error from then on.
        let only_sets_persistence = tag == "ALTER TABLE"
            && self.command.kind.sets_persistence
            && !self.command.kind.has_list;
        if only_sets_persistence && error.sqlstate() == Some(SqlState::WRONG_OBJECT_TYPE) {
            log::warn!("an {tag} was left out: {error}");
            return Ok(Ok(()));
        }
        if let Some(typed) = statement.as_ref().filter(|typed| typed.text != sql)
            && tag.ends_with(" EXTENSION")
            && error.sqlstate() == Some(SqlState::INVALID_PARAMETER_VALUE)
        {
            log::warn!("the target gets its default version of an extension: {error}");
            return self.attempt(&typed.text, target);
        }
        // Until the cutover, a sequence on the target stays where it began, which its new bounds may not allow.
        let positions = &self.command.facts.outcome.positions;
        if error.sqlstate() == Some(SqlState::INVALID_PARAMETER_VALUE) && !positions.is_empty() {
            let restarts = positions
                .iter()
                .map(|(name, value)| format!("ALTER SEQUENCE {name} RESTART WITH {value};"));
            let restarts: String = restarts.collect();
            return target.attempt(|target| {
                self.run_definitions(&restarts, target)?;
                self.execute(sql, target)
            });
        }
        if error.sqlstate() == Some(SqlState::FOREIGN_KEY_VIOLATION) && tag == "ALTER TABLE" {
            // A VALIDATE on its own has nothing else to do.
            let only_validates =
                self.command.kind.validates_constraint && !self.command.kind.has_list;
            if only_validates || self.attempt(&format!("{sql} NOT VALID"), target)?.is_ok() {
                return validate_later(&error, self.slot, target).map(Ok);
            }
        }
        Ok(Err(error))
    }

    /// Runs statements that the source's server has printed, with no more rights than this statement had.
    pub fn run_definitions(&self, statements: &str, target: &mut Transaction) -> Result<()> {
        self.run_definitions_in(&[], statements, target)
    }

    /// The same, with these schemas on the `search_path`.
    fn run_definitions_in(
        &self,
        path: &[&str],
        statements: &str,
        target: &mut Transaction,
    ) -> Result<()> {
        for statement in lexer::split(statements, true)
            .ok_or_else(|| Error::unexpected("a definition has no end"))?
        {
            let is_filled = statement.starts_with("create materialized");
            let sql =
                if is_filled { adapt::with_no_data(&statement) } else { statement.text.clone() };
            let command = self.command.for_definition(statement, path);
            Runner { command: &command, ..*self }.run(&sql, target)??;
        }
        Ok(())
    }

    /// Runs the statement, has `look` see its outcome, and undoes it. `None` if it fails.
    pub fn try_out<T>(
        &self,
        sql: &str,
        target: &mut Transaction,
        look: impl FnOnce(&mut Transaction) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut seen = None;
        let _undone = target.attempt(|target| {
            self.execute(sql, target)?;
            seen = Some(look(target));
            Err::<(), Error>(Error::fatal("it was only a trial"))
        })?;
        seen.transpose()
    }

    fn attempt(&self, sql: &str, target: &mut Transaction) -> Result<Result<()>> {
        target.attempt(|target| self.execute(sql, target))
    }

    /// Under `--no-owner`, a superuser would run and own whatever an ordinary role has written. So only plain tables may follow.
    fn check_no_owner(&self, target: &mut Transaction) -> Result<()> {
        const PLAIN: [&str; 10] = [
            "TABLE", "TABLE AS", "INTO", "INDEX", "SEQUENCE", "SCHEMA", "TYPE", "COMMENT", "GRANT",
            "REVOKE",
        ];
        let Command { tag, session, statement, .. } = self.command;
        if !self.options.no_owner || session.is_superuser || tag.starts_with("DROP ") {
            return Ok(());
        }
        let is_plain = PLAIN.contains(&tag.split_once(' ').map_or(tag.as_str(), |(_, kind)| kind))
            // A new schema can come with views and triggers.
            && !(tag == "CREATE SCHEMA" && self.command.kind.has_view_or_trigger);
        let words = statement.iter().flat_map(|own| (0..own.tokens.len()).map(|at| own.token(at)));
        let words: Vec<String> = words
            .filter(|word| !word.starts_with('\''))
            .map(|word| word.trim_matches('"').to_lowercase())
            .collect();
        // A function's name could hide in Unicode escapes, which begin with U&.
        let is_unsafe = format!(
            "current_setting('is_superuser')::bool AND (NOT $1 OR $2 @> '{{u,&}}'::text[] OR EXISTS ( \
                 SELECT FROM pg_proc p WHERE proname = ANY ($2::text[]::name[]) AND proname <> 'nextval' AND NOT {IS_HARMLESS} \
                 AND prorettype NOT IN ('internal'::regtype, 'tsm_handler'::regtype)))"
        );
        if target.holds(bind!(is_unsafe, is_plain, words))? {
            return Err(refusal_of_no_owner("this statement", &target.user()));
        }
        Ok(())
    }

    /// The code that a statement runs must not get the rights of pgmi's role. If a trusted role has altered an ordinary
    /// role's table, that code is the table's, so its owner tries first.
    fn execute_as_its_role(&self, sql: &str, target: &mut Transaction) -> Result<()> {
        let Command { session, tag, facts, .. } = self.command;
        if self.options.no_owner {
            return self.execute_as(StatementRole::Trusted("none"), sql, target);
        }
        if let Some(role) = target.find_untrusted(&session.role)? {
            return self.execute_as(StatementRole::Untrusted(role), sql, target);
        }
        let altered = facts
            .tables
            .first()
            .filter(|_| tag == "ALTER TABLE" && !self.command.kind.changes_owner);
        let owner: Option<String> = match altered {
            Some(table) => target
                .column(bind!(
                    "SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = to_regclass($1)",
                    table.name.quoted()
                ))?
                .pop(),
            None => None,
        };
        if let Some(owner) = owner.map(|owner| target.find_untrusted(&owner)).transpose()?.flatten()
        {
            match target
                .attempt(|target| self.execute_as(StatementRole::Untrusted(owner), sql, target))?
            {
                Err(error)
                    if restricted::lacks_privilege(&error)
                        || error.is_any_of(&NOT_VISIBLE) && restricted::is_of_statement(&error) => {
                }
                outcome => return outcome,
            }
        }
        self.execute_as(StatementRole::Trusted(&session.role), sql, target)
    }

    fn execute_as(&self, role: StatementRole, sql: &str, target: &mut Transaction) -> Result<()> {
        let session = &self.command.session;
        let outcome = &self.command.facts.outcome;
        let path =
            session.path.iter().map(String::as_str).filter(|schema| !schema.starts_with("pg_temp"));
        let path = path.chain(outcome.temporary.first().map(|_| stand_ins::SCHEMA));
        // The role sets these itself, since one of them may be a setting of the target's that it has no right to.
        let custom = outcome.settings.iter().filter(|(name, _)| !name.starts_with("pgmi"));
        let custom = custom.map(|(name, value)| {
            format!("SELECT pg_catalog.set_config({}, {}, true)", literal(name), literal(value))
        });
        let mut values = session.settings.clone();
        let mut sql = sql.to_owned();
        if !session.has_standard_strings() && !target.capabilities().has_nonstandard_strings {
            values.remove("standard_conforming_strings");
            sql = String::from_utf8_lossy(&lexer::with_escape_strings(sql.as_bytes())).into_owned();
        }
        let statements: Vec<String> = custom.chain([sql]).collect();
        let settings = [
            // Without the source's tablespace, an object goes to the database's default.
            bind!(
                "SELECT set_config(key, value, true) FROM json_each_text($1) WHERE key <> 'default_tablespace' \
                 OR value IN (SELECT spcname FROM pg_tablespace UNION SELECT '')",
                Json(values)
            ),
            bind!(
                // The source has checked a function's body, which may name what only its session had.
                "SELECT set_config('check_function_bodies', 'off', true), set_config('search_path', $1, true), set_config('role', $2, true)",
                sql::list(path.map(ident)),
                if let StatementRole::Trusted(name) = role { name } else { "none" }
            ),
        ];
        let queries: Vec<Query> = match role {
            // The extended protocol runs no more than one statement.
            StatementRole::Trusted(_) => {
                let statements = statements.iter().map(Query::from);
                settings
                    .into_iter()
                    .chain(statements)
                    .chain(["SET LOCAL role = none".into()])
                    .collect()
            }
            StatementRole::Untrusted(role) => {
                // The settings come last, since they can change how pgmi's own statements are read.
                let mut queries = restricted::queries(role, &statements);
                let entry = queries.pop();
                queries.into_iter().chain(settings).chain(entry).collect()
            }
        };
        target.run_all(queries).map(drop)
    }

    fn execute(&self, sql: &str, target: &mut Transaction) -> Result<()> {
        let Command { session, facts, .. } = self.command;
        let exchange = match facts.default_privileges.as_ref().filter(|_| !self.options.no_acl) {
            Some(wanted) => {
                Exchange::read((!self.options.no_owner).then_some(&session.role), wanted, target)?
            }
            None => Exchange::default(),
        };
        if !exchange.before.is_empty() {
            target.execute(&exchange.before)?;
        }
        let suspended = triggers::enable_as_on_source(self.command, self.slot, target)?;
        let hidden = names::hide(self.command, target)?;
        let around = target.dialect().around_drop().filter(|_| self.command.kind.has_drop);
        if let Some([before, _]) = around {
            target.execute(before)?;
        }
        let define = |definition: &str, target: &mut Transaction| {
            self.run_definitions_in(&[stand_ins::SCHEMA], definition, target)
        };
        stand_ins::around(self.command, self.options.no_owner, target, define, |target| {
            self.execute_as_its_role(sql, target)?;
            target.fix_settings()
        })?;
        if let Some([_, after]) = around {
            target.execute(after)?;
        }
        if !exchange.after.is_empty() {
            target.execute(&exchange.after)?;
        }
        names::restore(&hidden, target)?;
        suspended.map_or(Ok(()), |own| triggers::suspend_again(&own, self.slot, target))
    }

    /// For the error of `run`.
    pub fn explain(&self, error: Error, sql: &str, target: &mut Transaction) -> Error {
        let role = pretty(&self.command.session.role);
        let user = target.user();
        let is_about_role = !self.options.no_owner
            && error.server().is_some_and(|error| !error.is_of_restricted_statement)
            && target
                .holds(bind!("NOT pg_has_role($1::name, 'USAGE')", self.command.session.role))
                .unwrap_or(false);
        let error = match error.sqlstate() {
            Some(SqlState::INSUFFICIENT_PRIVILEGE) if is_about_role => error.with_hint(format!(
                "on the target, run: GRANT {role} TO {user};\n  or add --no-owner"
            )),
            _ if let Some(statement) = roles::create_missing(&error) => {
                error.with_hint(format!("on the target, run: {statement}"))
            }
            _ => error.with_hint("correct the cause on the target, and run again"),
        };
        // Their options may hold a password.
        if ["USER MAPPING", "SERVER"].iter().any(|kind| self.command.tag.ends_with(kind)) {
            return error;
        }
        error.extend_hint(quote_statement(sql))
    }
}
