//! Emptying tables: by TRUNCATE, or by DELETE where the server refuses that.

use std::sync::Arc;

use super::Writer;
use crate::model::error::{Result, SqlState};
use crate::model::sql;
use crate::pg::{citus, restricted};
use crate::target::code::Restriction;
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
        // Only a trigger runs code here. Tables that refer to each other must be truncated together, so as one role.
        let restrictions = tables.iter().map(|table| {
            if table.observes_order() { table.restriction(|_| true) } else { Ok(None) }
        });
        let restrictions: Vec<Option<Restriction>> = restrictions.collect::<Result<_>>()?;
        let role = restrictions
            .iter()
            .flatten()
            .next()
            .map(|own| Restriction { forced_table: None, ..own.clone() });
        let is_one_role = restrictions
            .iter()
            .flatten()
            .all(|own| Some(own.role) == role.as_ref().map(|first| first.role));
        if let Some(statements) = truncate_statements(&named, identity).filter(|_| is_one_role) {
            let truncate = |writer: &mut Self| {
                statements
                    .iter()
                    .try_for_each(|statement| writer.execute_under(role.as_ref(), statement))
            };
            match self.attempt(truncate)? {
                Err(error) if error.sqlstate() == Some(SqlState::FEATURE_NOT_SUPPORTED) => {}
                Err(error) if restricted::lacks_privilege(&error) => {}
                outcome => return outcome.map(|()| Emptied::Truncated),
            }
        }
        for (table, restriction) in tables.iter().zip(&restrictions) {
            self.execute_under(restriction.as_ref(), &format!("DELETE FROM {}", table.own_rows()))?;
        }
        Ok(Emptied::Deleted)
    }

    fn execute_under(&mut self, restriction: Option<&Restriction>, statement: &str) -> Result<()> {
        match restriction {
            Some(restriction) => self
                .pipeline
                .store_plain(restriction, statement)
                .and_then(|()| self.finish().map(drop)),
            None => self.execute(statement).map(drop),
        }
    }
}
