//! Applies one transaction whose commit group has failed. Rows still go in batches, each
//! under a savepoint; a batch that fails is split until the row at fault stands alone.

use std::sync::Arc;

use pgmi_core::model::budget::Budget;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::OnConflict;
use pgmi_core::model::sql::{self, TableName};
use pgmi_core::model::tally::Tally;
use pgmi_core::plan::Mismatch;
use pgmi_core::sql::{OnMissing, RelationMapping, RowStatement};
use pgmi_wire::{Cell, Identity, Lsn, Operation, RowChanges};

use super::batcher::{ChangeBatcher, LookupPolicy};
use super::old_rows::DroppedConstraints;
use super::relation_map::RelationMap;
use super::reports::{Reports, describe};
use super::transaction::{SourceTransaction, Step};
use crate::schema::mismatch;
use crate::target::{Writer, converted_values, emptying, rows};

const PIECES: usize = 32;

/// Writes one transaction inside the writer's.
pub fn write(
    transaction: &SourceTransaction,
    policy: OnConflict,
    relations: &mut RelationMap,
    writer: &mut Writer,
    reports: &mut Reports,
) -> Result<Tally> {
    let lsn = transaction.commit.lsn;
    let mut tally = Tally { transactions: 1, ..Tally::default() };
    let mut dropped = DroppedConstraints::new(relations.source());
    let written = transaction.for_each_step(0, relations, |step| {
        step.count(&mut tally);
        SerialApply { writer, dropped: &mut dropped, policy, lsn, reports }.apply(step)
    });
    (written.and_then(|()| dropped.end_transaction(writer)))
        .map_err(|error| error.context(failure_at(lsn)))?;
    Ok(tally)
}

pub fn failure_at(lsn: Lsn) -> String {
    format!("cannot apply the transaction at commit LSN {lsn}")
}

pub struct SerialApply<'a> {
    pub writer: &'a mut Writer,
    pub dropped: &'a mut DroppedConstraints,
    pub policy: OnConflict,
    pub lsn: Lsn,
    pub reports: &'a mut Reports,
}

fn is_conflict(error: &Error) -> bool {
    matches!(
        error.sqlstate(),
        Some(SqlState::UNIQUE_VIOLATION) | Some(SqlState::EXCLUSION_VIOLATION)
    )
}

impl SerialApply<'_> {
    pub fn apply(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Rows(mapping, changes) => self.apply_rows(&mapping, &changes),
            Step::Truncate { tables, identity } => {
                let names = sql::list(tables.iter().map(|table| &table.name));
                let emptied = emptying::empty(self.writer, &tables, identity);
                emptied
                    .map(drop)
                    .map_err(|error| error.context(format!("TRUNCATE of {names} failed")))
            }
        }
    }

    fn apply_rows(&mut self, mapping: &Arc<RelationMapping>, changes: &RowChanges) -> Result<()> {
        // The rows are one batch, so no budget is needed to bound them.
        let mut batcher = ChangeBatcher::new(LookupPolicy::default(), &Budget::default());
        let rows = changes.rows().len();
        let together = |writer: &mut Writer| {
            batcher.add_rows(mapping, changes, self.lsn, writer)?;
            batcher.finish(writer)
        };
        if self.writer.attempt(together)?.is_ok() {
            return Ok(());
        }
        if rows <= PIECES {
            let mut cells = Vec::new();
            return changes.iter().try_for_each(|(operation, row)| {
                mapping.spread(operation, row, &mut cells);
                self.apply_row(mapping, operation, &cells)
            });
        }
        let size = rows.div_ceil(PIECES).max(PIECES);
        (0..rows).step_by(size).try_for_each(|first| {
            let mut piece = RowChanges::default();
            (first..first + size)
                .filter_map(|at| changes.get(at))
                .for_each(|(operation, row)| piece.push(operation, row));
            self.apply_rows(mapping, &piece)
        })
    }

    fn apply_row(
        &mut self,
        mapping: &RelationMapping,
        operation: Operation,
        cells: &[Cell],
    ) -> Result<()> {
        let table = &mapping.table;
        let may_have_gap = mapping.on_missing == OnMissing::CopyAgain;
        let policy = if may_have_gap { OnConflict::Stop } else { self.policy };
        // ON CONFLICT spares the target an error for each conflict, where its count can be trusted.
        let can_ask =
            !table.observes_order() && table.unique_indexes.iter().all(|index| index.is_immediate);
        let kind = match operation {
            Operation::Insert if policy != OnConflict::Stop && can_ask => RowStatement::InsertIfNew,
            Operation::Insert => RowStatement::Insert,
            Operation::Update => RowStatement::Update,
            Operation::Delete => RowStatement::Delete,
        };
        let run = |writer: &mut Writer| {
            converted_values::check_values(
                writer,
                mapping,
                std::iter::once(cells.iter().copied()),
            )?;
            Ok(rows::run(writer, mapping, kind, cells)?.rows)
        };
        let outcome = self.attempt(mapping, operation, cells, run)?;
        let does_not_fit = match &outcome {
            Ok(rows) => *rows != 1 && operation != Operation::Insert,
            Err(error) => is_conflict(error),
        };
        if may_have_gap && does_not_fit {
            return Err(Error::needs_copy(SourceOid(mapping.relation.oid)));
        }
        let uses_key = operation != Operation::Insert || policy == OnConflict::Overwrite;
        // An error proves nothing here: two rows that got the same values can pass for a conflict.
        if uses_key && !matches!(outcome, Ok(1)) {
            self.check_one_match(mapping, operation, cells, *outcome.as_ref().unwrap_or(&0))?;
        }
        let failure = match outcome {
            Ok(rows) if rows > 0 || kind == RowStatement::Insert => return Ok(()),
            Ok(_) if operation != Operation::Insert => {
                self.on_missing(mapping, operation, cells)?
            }
            Err(error) if policy == OnConflict::Stop || !is_conflict(&error) => Err(error),
            _ => self.on_conflict(mapping, operation, cells)?,
        };
        failure.or_else(|error| {
            let fix = mismatch::hint_for_row(mapping, &error, cells).unwrap_or_else(|| {
                let policy = if is_conflict(&error) && self.policy == OnConflict::Stop {
                    ", or add --on-conflict skip or overwrite"
                } else {
                    ""
                };
                let lsn = self.lsn;
                format!("correct the target and run again{policy}, or pass over the transaction: pgmi skip --lsn {lsn}")
            });
            Err(error.context(format!("{} failed", self.describe(mapping, operation, cells)?)).with_hint(fix))
        })
    }

    /// As `Writer::attempt`, and an old row gets past the NOT VALID constraints that it breaks.
    fn attempt<T>(
        &mut self,
        mapping: &RelationMapping,
        operation: Operation,
        cells: &[Cell],
        work: impl Fn(&mut Writer) -> Result<T>,
    ) -> Result<Result<T>> {
        loop {
            let outcome = self.writer.attempt(&work)?;
            match &outcome {
                Err(error)
                    if self.dropped.drop_cause_of(
                        error,
                        (mapping, operation, cells),
                        self.writer,
                    )? => {}
                _ => return self.dropped.end_row(self.writer).map(|()| outcome),
            }
        }
    }

    /// Fails if the change hit more rows than the source's did, or would hit them.
    fn check_one_match(
        &mut self,
        mapping: &RelationMapping,
        operation: Operation,
        cells: &[Cell],
        changed: u64,
    ) -> Result<()> {
        let mut rows = changed;
        if rows == 0
            && mapping.relation.identity == Identity::Key
            && mapping.lookup_index().is_none()
        {
            let found = self
                .writer
                .attempt(|writer| rows::run(writer, mapping, RowStatement::Find, cells))?;
            rows = found.map_or(0, |reply| reply.rows);
        }
        if rows <= 1 {
            return Ok(());
        }
        let name = TableName::of(&mapping.relation);
        Err(Error::stop(
            format!(
                "{} matches {rows} rows on the target, and the source changed one; nothing of this transaction was applied",
                self.describe(mapping, operation, cells)?
            ),
            format!(
                "if the key is unique only within a partition, give every partition REPLICA IDENTITY FULL on the source, \
                 then run {}\n  or, if the source has one such row, delete the others on the target and run again",
                name.resync_command()
            ),
        ))
    }

    /// A row with the rounded key may be this one as the target stored it, or another one.
    fn check_not_rounded(
        &mut self,
        mapping: &RelationMapping,
        operation: Operation,
        cells: &[Cell],
    ) -> Result<()> {
        let Some(widen) = mismatch::widen_keys(mapping) else { return Ok(()) };
        let found = self
            .writer
            .attempt(|writer| rows::run(writer, mapping, RowStatement::FindRounded, cells))?;
        if !found.is_ok_and(|reply| reply.rows > 0) {
            return Ok(());
        }
        Err(Error::stop(
            format!(
                "{} names a key that the target's column cannot hold unchanged, and the row with the rounded key may be another one",
                self.describe(mapping, operation, cells)?
            ),
            format!(
                "on the target, run: {widen}\n  then: {}\n  or pass over the transaction: pgmi skip --lsn {}",
                TableName::of(&mapping.relation).resync_command(),
                self.lsn
            ),
        ))
    }

    fn on_missing(
        &mut self,
        mapping: &RelationMapping,
        operation: Operation,
        cells: &[Cell],
    ) -> Result<Result<()>> {
        self.check_not_rounded(mapping, operation, cells)?;
        let new = &cells[..mapping.width()];
        let is_whole = operation == Operation::Update && !new.contains(&Cell::Unchanged);
        let overwrites = self.policy == OnConflict::Overwrite && is_whole;
        // A trigger that has the update skipped leaves no sign but the count.
        let is_there = |writer: &mut Writer| {
            Ok::<bool, Error>(rows::run(writer, mapping, RowStatement::Find, cells)?.rows > 0)
        };
        if !overwrites
            && (mapping.passes_over(operation)
                || mapping.table.alters_rows() && is_there(self.writer)?)
        {
            return self.report(mapping, operation, cells, Mismatch::Missing).map(Ok);
        }
        if !is_whole {
            return Ok(Err(Error::needs_copy(SourceOid(mapping.relation.oid))));
        }
        self.report(mapping, operation, cells, Mismatch::MissingAndInserted)?;
        let as_insert: Vec<Cell> =
            new.iter().copied().chain(mapping.keys.iter().map(|&at| new[at])).collect();
        if overwrites {
            return self.overwrite(mapping, Operation::Insert, &as_insert);
        }
        self.apply_row(mapping, Operation::Insert, &as_insert).map(Ok)
    }

    fn on_conflict(
        &mut self,
        mapping: &RelationMapping,
        operation: Operation,
        cells: &[Cell],
    ) -> Result<Result<()>> {
        if self.policy == OnConflict::Skip {
            return self.report(mapping, operation, cells, Mismatch::Skipped).map(Ok);
        }
        self.report(mapping, operation, cells, Mismatch::Overwrote)?;
        self.overwrite(mapping, operation, cells)
    }

    /// Updates the row with this key if there is one, which keeps the target's extra columns.
    fn overwrite(
        &mut self,
        mapping: &RelationMapping,
        operation: Operation,
        cells: &[Cell],
    ) -> Result<Result<()>> {
        self.attempt(mapping, operation, cells, |writer| {
            rows::delete_collisions(writer, mapping, cells)?;
            let has_key = mapping.relation.identity != Identity::Nothing;
            let updated =
                has_key && rows::run(writer, mapping, RowStatement::Update, cells)?.rows > 0;
            if !updated && operation == Operation::Insert {
                rows::run(writer, mapping, RowStatement::Insert, cells)?;
            }
            Ok(())
        })
    }

    fn report(
        &mut self,
        mapping: &RelationMapping,
        operation: Operation,
        cells: &[Cell],
        finding: Mismatch,
    ) -> Result<()> {
        if self.reports.count(self.lsn, (mapping.table.oid, operation), finding) {
            let change = self.describe(mapping, operation, cells)?;
            self.reports.name(self.lsn, finding, &change);
        }
        Ok(())
    }

    fn describe(
        &mut self,
        mapping: &RelationMapping,
        operation: Operation,
        cells: &[Cell],
    ) -> Result<String> {
        let show =
            |writer: &mut Writer| rows::run(writer, mapping, RowStatement::ShowKey, cells)?.get(0);
        let key = if mapping.keys.is_empty() { None } else { self.writer.attempt(show)?.ok() };
        Ok(describe(mapping, operation, key))
    }
}
