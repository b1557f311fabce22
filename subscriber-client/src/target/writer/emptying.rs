//! Emptying tables: by TRUNCATE, or by DELETE where the server refuses that.

use std::sync::Arc;

use super::Writer;
use crate::model::error::{Result, SqlState};
use crate::model::sql;
use crate::pg::citus;
use crate::target::{Distribution, TargetTable};

/// How tables were emptied.
#[derive(PartialEq)]
pub enum Emptied {
    Truncated,
    Deleted,
}

/// What TRUNCATE does with the sequences of a table's columns.
#[derive(Clone, Copy, PartialEq)]
pub enum IdentityColumns {
    Continue,
    Restart,
}

/// The statements that truncate these tables, each named as in SQL, or `None` if they need DELETE.
pub fn truncate_statements(
    tables: &[(String, Option<&Distribution>)],
    identity: IdentityColumns,
) -> Option<Vec<String>> {
    // The shard of a local table is on the coordinator, where its own triggers would fire too.
    if tables.iter().any(|(_, distribution)| *distribution == Some(&Distribution::Local)) {
        return None;
    }
    let restart = if identity == IdentityColumns::Restart { "RESTART IDENTITY" } else { "" };
    let truncate = |is_of_citus: bool| {
        let some = tables.iter().filter(|(_, distribution)| distribution.is_some() == is_of_citus);
        let names = sql::list(some.map(|(name, _)| name));
        (!names.is_empty()).then(|| format!("TRUNCATE {names} {restart}"))
    };
    let of_citus = truncate(true).into_iter().flat_map(|statement| {
        [citus::FIRE_TRIGGERS.to_owned(), statement, citus::SILENCE_TRIGGERS.to_owned()]
    });
    Some(of_citus.chain(truncate(false)).collect())
}

impl Writer {
    /// Empties tables, inside a transaction. TRUNCATE refuses a table that another one refers to.
    pub fn empty(
        &mut self,
        tables: &[Arc<TargetTable>],
        identity: IdentityColumns,
    ) -> Result<Emptied> {
        tables.iter().try_for_each(|table| self.note_written(table))?;
        self.fix_settings(&[])?;
        self.finish()?;
        let named: Vec<(String, Option<&Distribution>)> =
            tables.iter().map(|table| (table.own_rows(), table.distribution.as_ref())).collect();
        if let Some(statements) = truncate_statements(&named, identity) {
            let truncate = |writer: &mut Self| {
                statements.iter().try_for_each(|statement| writer.execute(statement).map(drop))
            };
            match self.attempt(truncate)? {
                Err(error) if error.sqlstate() == Some(SqlState::FEATURE_NOT_SUPPORTED) => {}
                outcome => return outcome.map(|()| Emptied::Truncated),
            }
        }
        let deletes = tables.iter().map(|table| format!("DELETE FROM {}", table.own_rows()));
        self.execute(&sql::join(deletes, "; ")).map(|_| Emptied::Deleted)
    }
}
