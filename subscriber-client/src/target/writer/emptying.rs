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
        let restart = if identity == IdentityColumns::Restart { "RESTART IDENTITY" } else { "" };
        let named = |is_of_citus: bool| {
            let some = tables.iter().filter(|table| table.is_of_citus() == is_of_citus);
            Some(sql::list(some.map(|table| table.own_rows()))).filter(|names| !names.is_empty())
        };
        let truncate = |writer: &mut Self| {
            let of_citus = named(true).into_iter().flat_map(|names| {
                [
                    citus::FIRE_TRIGGERS.to_owned(),
                    format!("TRUNCATE {names} {restart}"),
                    citus::SILENCE_TRIGGERS.to_owned(),
                ]
            });
            let mut statements =
                of_citus.chain(named(false).map(|names| format!("TRUNCATE {names} {restart}")));
            statements.try_for_each(|statement| writer.execute(&statement).map(drop))
        };
        // The shard of a local table is on the coordinator, where its own triggers would fire too.
        if tables.iter().all(|table| table.distribution != Some(Distribution::Local)) {
            match self.attempt(truncate)? {
                Err(error) if error.sqlstate() == Some(SqlState::FEATURE_NOT_SUPPORTED) => {}
                outcome => return outcome.map(|()| Emptied::Truncated),
            }
        }
        let deletes = tables.iter().map(|table| format!("DELETE FROM {}", table.own_rows()));
        self.execute(&sql::join(deletes, "; ")).map(|_| Emptied::Deleted)
    }
}
