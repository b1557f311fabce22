//! NOT VALID constraints, which old rows may break.
//!
//! The server checks such a constraint on every row that is written, and for a domain on every value
//! that is read in. So to write an old row again, the constraint is dropped and then added again,
//! NOT VALID as it was. Both happen in the transaction that writes the row, so no other session sees
//! the constraint missing, and a crash leaves nothing to restore.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::query::Query;
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql::{ident, pretty};
use pgmi_core::sql::TargetTable;
use serde::Deserialize;

use super::writer::Writer;
use crate::pg::{Begin, Connection, restricted};

#[derive(Deserialize)]
pub struct NotValid {
    pub name: String,
    pub is_of_domain: bool,
    not_null_column: Option<String>,
    /// Of a table's CHECK constraint.
    expression: Option<String>,
    /// The owner, if this role may not act as it.
    other_owner: Option<String>,
    has_other_names: bool,
    /// Each statement is sent on its own, as Citus needs it.
    drop: Vec<String>,
    restore: Vec<[Option<String>; 3]>,
}

impl NotValid {
    /// Call it inside a transaction. It locks the table, so use the connection that writes to it.
    pub fn of(table: &TargetTable, target: &mut Connection) -> Result<Vec<Self>> {
        let domains: Vec<u32> = table.domains().collect();
        target.select_deparsed(bind!(
            include_str!("not_valid.sql"),
            table.oid,
            table.is_partitioned,
            domains
        ))
    }

    /// As `of`, outside a transaction, while none of pgmi's connections has the table locked.
    pub fn of_unlocked(table: &TargetTable, target: &mut Connection) -> Result<Vec<Self>> {
        if !table.may_have_not_valid() {
            return Ok(Vec::new());
        }
        Self::of(table, &mut *target.begin()?)
    }

    /// Whether a constraint of these kinds could have raised the error.
    pub fn may_explain(error: &Error) -> bool {
        matches!(
            error.sqlstate(),
            Some(SqlState::CHECK_VIOLATION) | Some(SqlState::NOT_NULL_VIOLATION)
        )
    }

    pub fn raised(&self, error: &Error) -> bool {
        error.server().is_some_and(|error| match Some(error.sqlstate) {
            Some(SqlState::CHECK_VIOLATION) => error.constraint.as_ref() == Some(&self.name),
            Some(SqlState::NOT_NULL_VIOLATION) => {
                error.column.is_some() && error.column == self.not_null_column
            }
            _ => false,
        })
    }

    pub fn can_be_dropped(&self) -> bool {
        self.other_owner.is_none() && !self.has_other_names
    }

    /// The stop for old rows that break a constraint which cannot be dropped.
    pub fn refusal(&self, table: &TargetTable, user: &str) -> Error {
        let cause = format!(
            "old rows of {} break the NOT VALID constraint {}, and role {user} cannot drop it and add it again to write them",
            table.name,
            pretty(&self.name)
        );
        match &self.other_owner {
            Some(owner) => Error::stop(
                cause,
                format!("on the target, run: GRANT {} TO {user};", pretty(owner)),
            ),
            None => Error::stop(cause, "give the constraint the same name on every partition"),
        }
    }

    pub fn drop(&self, target: &mut Connection) -> Result<()> {
        target.run_all(self.drop.iter().map(Query::from)).map(drop)
    }

    pub fn restore(&self, target: &mut Connection) -> Result<()> {
        target.run_all(self.restore.iter().flatten().flatten().map(Query::from)).map(drop)
    }

    /// Fails if the table holds rows that this role could not load again once it is emptied.
    pub fn check_reloadable(table: &TargetTable, target: &mut Connection) -> Result<()> {
        let constraints = Self::of_unlocked(table, target)?;
        for constraint in constraints.iter().filter(|constraint| !constraint.can_be_dropped()) {
            let is_broken = match (&constraint.expression, &constraint.not_null_column) {
                (Some(expression), _) => format!("NOT ({expression})"),
                (None, Some(column)) => format!("{} IS NOT DISTINCT FROM NULL", ident(column)),
                // Reading a row from its text raises the error of any domain in it.
                (None, None) => {
                    format!("ROW(t.*)::text::{} IS NOT DISTINCT FROM NULL", table.name.quoted())
                }
            };
            let own_settings = settings::user_settings(Scope::Transaction);
            let query = format!("SELECT 1 FROM {} t WHERE {is_broken} LIMIT 1", table.own_rows());
            let found = match table.restriction(|_| true)? {
                Some(own) => {
                    let all = [bind!(own_settings)]
                        .into_iter()
                        .chain(restricted::queries(own.role, &[query]));
                    target
                        .run_all(all)
                        .and_then(|mut replies| replies.pop().unwrap_or_default().get(0))
                }
                None => target.execute(&format!("{own_settings}; {query}")),
            };
            match found {
                Ok(0) => {}
                Err(error) if !Self::may_explain(&error) => return Err(error),
                Err(error) if !constraint.raised(&error) => {}
                _ => return Err(constraint.refusal(table, &target.user())),
            }
        }
        Ok(())
    }
}

/// Runs `work` so that the old rows which it writes get past the table's NOT VALID constraints.
pub fn past_not_valid<T>(
    writer: &mut Writer,
    table: &TargetTable,
    work: impl FnOnce(&mut Writer) -> Result<T>,
) -> Result<T> {
    if !table.may_have_not_valid() {
        return work(writer);
    }
    let user = writer.connection()?.user();
    let (dropped, kept): (Vec<NotValid>, Vec<NotValid>) =
        NotValid::of(table, writer.connection()?)?.into_iter().partition(NotValid::can_be_dropped);
    dropped.iter().try_for_each(|constraint| writer.alter(constraint, NotValid::drop))?;
    let value = work(writer).and_then(|value| writer.finish().map(|_| value)).map_err(|error| {
        kept.iter()
            .find(|constraint| constraint.raised(&error))
            .map_or(error, |constraint| constraint.refusal(table, &user))
    })?;
    dropped.iter().try_for_each(|constraint| writer.alter(constraint, NotValid::restore))?;
    Ok(value)
}
