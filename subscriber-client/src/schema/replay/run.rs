//! Executes a statement with the role and the settings that it had on the source.

use super::{Command, names, triggers};
use crate::model::ddl::{SchemaObject, Script, Stage};
use crate::model::error::{Error, Result, SqlState};
use crate::model::options::SchemaOptions;
use crate::model::sql::{self, ident, literal, pretty};
use crate::pg::citus;
use crate::pg::{Json, Transaction, bind};
use crate::schema::explain::{create_missing_role, quote_statement};
use crate::store::deferred;

pub struct Runner<'a> {
    pub slot: &'a str,
    pub options: SchemaOptions,
    pub command: &'a Command,
}

impl Runner<'_> {
    /// The inner error is the statement's own, and leaves the transaction as it was.
    pub fn run(&self, sql: &str, target: &mut Transaction) -> Result<Result<()>> {
        let Err(error) = self.attempt(sql, target)? else { return Ok(Ok(())) };
        let Command { tag, statement, .. } = self.command;
        const NOT_FOUND: [SqlState; 4] = [
            SqlState::UNDEFINED_TABLE,
            SqlState::UNDEFINED_FUNCTION,
            SqlState::UNDEFINED_COLUMN,
            SqlState::INVALID_SCHEMA_NAME,
        ];
        // A grant names no object in the log, so it may be on a temporary one.
        if self.command.grants_on_one_object() && error.is_any_of(&NOT_FOUND) {
            log::warn!("a {tag} was left out: {error}");
            return Ok(Ok(()));
        }
        // On a partitioned table this has no effect before 18, and is an error from then on.
        let only_sets_persistence = tag == "ALTER TABLE"
            && ["set logged", "set unlogged"].iter().any(|words| self.command.has_words(words))
            && !self.command.has_words(",");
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
        if error.sqlstate() == Some(SqlState::FOREIGN_KEY_VIOLATION) && tag == "ALTER TABLE" {
            // A VALIDATE on its own has nothing else to do.
            let only_validates =
                self.command.has_words("validate constraint") && !self.command.has_words(",");
            if only_validates || self.attempt(&format!("{sql} NOT VALID"), target)?.is_ok() {
                return validate_later(&error, self.slot, target).map(Ok);
            }
        }
        Ok(Err(error))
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

    fn execute(&self, sql: &str, target: &mut Transaction) -> Result<()> {
        let session = &self.command.session;
        let path = session.path.iter().filter(|schema| !schema.starts_with("pg_temp"));
        let role = if self.options.no_owner { "none" } else { &session.role };

        let suspended = triggers::give_true_states(self.command, self.slot, target)?;
        let hidden = names::hide(self.command, target)?;
        let may_drop_shards = target.loads_citus && self.command.has_words("drop");
        if may_drop_shards {
            target.execute(citus::FIRE_TRIGGERS)?;
        }
        target.run_all([ // Without the source's tablespace, an object goes to the database's default.
                bind!(
                    "SELECT set_config(key, value, true) FROM json_each_text($1) WHERE key <> 'default_tablespace' \
                     OR value IN (SELECT spcname FROM pg_tablespace UNION SELECT '')",
                    Json(&session.settings)
                ),
                bind!("SELECT set_config('search_path', $1, true), set_config('role', $2, true)", sql::list(path.map(|schema| ident(schema))), role),
                // The extended protocol runs no more than one statement.
                sql.into(),
                "SET LOCAL role = none".into(),
            ])?;
        if may_drop_shards {
            target.execute(citus::SILENCE_TRIGGERS)?;
        }
        target.fix_settings()?;
        names::restore(&hidden, target)?;
        suspended.map_or(Ok(()), |own| triggers::suspend_again(&own, self.slot, target))
    }

    /// For the error of `run`.
    pub fn explain(&self, error: Error, sql: &str, target: &Transaction) -> Error {
        let (role, user) = (pretty(&self.command.session.role), target.user());
        let is_about_role =
            error.server().is_some_and(|error| error.statement == 1) && !self.options.no_owner;
        let error = match error.sqlstate() {
            Some(SqlState::INSUFFICIENT_PRIVILEGE) if is_about_role => error.with_hint(format!(
                "on the target, run: GRANT {role} TO {user};\n  or add --no-owner"
            )),
            _ if let Some(statement) = create_missing_role(&error) => {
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

/// For a foreign key that is now NOT VALID, because the table that it refers to lacks rows. The script
/// finds the key by its OID, which a rename keeps, or by its name, which a change of type keeps.
pub fn validate_later(error: &Error, slot: &str, target: &mut Transaction) -> Result<()> {
    let name = error.server().and_then(|error| error.constraint.clone()).unwrap_or_default();
    log::warn!(
        "foreign key {} is NOT VALID on the target, since the table that it refers to is filtered, not published \
         or being copied; it is validated once the copies are done, if its rows allow that",
        pretty(&name)
    );
    let keys = "SELECT json_build_array(oid::int8, conrelid::int8) FROM pg_constraint WHERE conname = $1 AND contype = 'f' AND NOT convalidated \
                AND conparentid = 0 ORDER BY age(xmin) LIMIT 1";
    for (oid, table) in target.column::<(u32, u32)>(bind!(keys, name))? {
        let block = format!(
            "BEGIN EXECUTE coalesce((SELECT format('ALTER TABLE %s VALIDATE CONSTRAINT %I', conrelid::regclass, conname) \
             FROM pg_constraint WHERE oid = {oid} OR conrelid = {table} AND conname = {} LIMIT 1), ''); END",
            literal(&name)
        );
        let object = SchemaObject {
            kind: SchemaObject::VALIDATION.into(),
            name: name.clone(),
            ..SchemaObject::default()
        };
        let script = Script {
            sql: format!("DO {};", literal(block)),
            object: Some(object),
            is_optional: true,
        };
        deferred::add(target, slot, &[(Stage::CaughtUp, &script)])?;
    }
    Ok(())
}
