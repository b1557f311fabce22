//! Changes to rows that are older than a NOT VALID constraint, and break it.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::sql::{RelationMapping, RowStatement};
use pgmi_wire::{Cell, Operation};

use crate::pg::Server;
use crate::target::not_valid::NotValid;
use crate::target::{Writer, rows};

/// The constraints that one target transaction has dropped, and must add again before its commit.
pub struct DroppedConstraints {
    source: Server,
    for_transaction: Vec<NotValid>,
    for_row: Vec<NotValid>,
    /// The names of those that the source does not have as NOT VALID.
    only_on_target: Vec<String>,
}

impl DroppedConstraints {
    pub fn new(source: &Server) -> Self {
        let source = source.clone();
        Self {
            source,
            for_transaction: Vec::new(),
            for_row: Vec::new(),
            only_on_target: Vec::new(),
        }
    }

    /// Drops the constraint that raised `error`, if it is NOT VALID and the row is an old one.
    /// Returns whether it did. A constraint that only the target has still refuses a new bad row.
    pub fn drop_cause_of(
        &mut self,
        error: &Error,
        (mapping, operation, cells): (&RelationMapping, Operation, &[Cell]),
        writer: &mut Writer,
    ) -> Result<bool> {
        if !NotValid::may_explain(error) {
            return Ok(false);
        }
        let constraints = NotValid::of(&mapping.table, writer.connection()?)?;
        let Some(constraint) = constraints.into_iter().find(|found| found.raised(error)) else {
            return Ok(false);
        };
        let is_shared = self.is_on_source(&constraint, mapping)?;
        if !is_shared {
            let recheck =
                |writer: &mut Writer| rows::run(writer, mapping, RowStatement::Recheck, cells);
            let was_broken = operation != Operation::Insert
                && writer.try_and_undo(recheck)?.is_err_and(|error| constraint.raised(&error));
            if !was_broken {
                return Ok(false);
            }
        }
        if !constraint.can_be_dropped() {
            return Err(constraint.refusal(&mapping.table, &writer.connection()?.user()));
        }
        writer.alter(&constraint, NotValid::drop)?;
        if is_shared { &mut self.for_transaction } else { &mut self.for_row }.push(constraint);
        Ok(true)
    }

    pub fn end_row(&mut self, writer: &mut Writer) -> Result<()> {
        self.for_row.drain(..).try_for_each(|dropped| writer.alter(&dropped, NotValid::restore))
    }

    pub fn end_transaction(&mut self, writer: &mut Writer) -> Result<()> {
        self.for_row.append(&mut self.for_transaction);
        self.end_row(writer)
    }

    /// If the source has it too, any row that breaks it was written before it, or kept an old value.
    fn is_on_source(&mut self, constraint: &NotValid, mapping: &RelationMapping) -> Result<bool> {
        if self.only_on_target.contains(&constraint.name) {
            return Ok(false);
        }
        let is_there = self.source.connect()?.holds(bind!(
            "EXISTS (SELECT FROM pg_constraint WHERE conname = $1 AND NOT convalidated AND CASE WHEN $2 THEN contypid <> 0 \
             ELSE $3 IN (SELECT conrelid UNION SELECT relid FROM pg_partition_ancestors(conrelid)) END)",
            constraint.name,
            constraint.is_of_domain,
            mapping.relation.oid
        ))?;
        if !is_there {
            self.only_on_target.push(constraint.name.clone());
        }
        Ok(is_there)
    }
}
