//! Writes one table's changes: by a plan where the table allows one, and else in their order.

use std::ops::Range;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::OnConflict;
use pgmi_core::plan::{self, Changes, Lookup, Mismatch, Plan, Unplanned};
use pgmi_core::sql::{FindBy, RelationMapping, RowStatement, SetRules};
use pgmi_wire::{Cell, Lsn, Operation, RowChanges, Rows};

use super::planned_write::PlannedWrite;
use super::reports::{Reports, describe};
use crate::target::{Expect, Writer, converted_values, inserts, rows};

/// Changes are kept in their collapsed form, and not written, if that has at most this share of them.
const KEPT_SHARE: usize = 4;

#[derive(Default)]
pub struct WriteOutcome {
    /// Fewer changes to the same effect, which have not been written.
    pub kept: RowChanges,
    pub needed_lookup: bool,
    /// How many of its writes may each have left a dead version of the same row or unique value.
    pub uncollapsed: usize,
}

pub struct TableWrite<'a> {
    pub mapping: &'a RelationMapping,
    pub changes: &'a RowChanges,
    /// The first change of each source transaction, with its commit LSN.
    pub lsns: &'a [(usize, Lsn)],
    pub lookup: Lookup,
    pub reports: &'a mut Reports,
    pub writer: &'a mut Writer,
}

fn unexpected<T>() -> Result<T> {
    Err(Error::unexpected_rows())
}

impl<'a> TableWrite<'a> {
    pub fn run(&mut self, may_keep: bool) -> Result<WriteOutcome> {
        self.check_values()?;
        let all = 0..self.changes.rows().len();
        let Some(rules) = &self.mapping.rules else { return self.in_order(all) };
        if let Some(outcome) = self.by_plan(rules, all.clone(), may_keep)? {
            return Ok(outcome);
        }
        let runs = self.runs(all.clone());
        let is_small = all.len() < self.mapping.min_set_rows();
        let has_only_inserts = self.changes.only_operation() == Some(Operation::Insert);
        let uncollapsed = if is_small || has_only_inserts { 0 } else { all.len() };
        let mut outcome = WriteOutcome { uncollapsed, ..WriteOutcome::default() };
        let mut unplanned = 0;
        // A run of one operation may have a plan where the whole has none.
        for run in
            runs.iter().filter(|run| runs.len() > 1 && run.len() >= 8 * self.mapping.min_set_rows())
        {
            outcome.needed_lookup |= self.in_order(unplanned..run.start)?.needed_lookup;
            let planned = self.by_plan(rules, run.clone(), false)?;
            unplanned = if planned.is_some() { run.end } else { run.start };
            outcome.needed_lookup |= planned.is_some_and(|planned| planned.needed_lookup);
        }
        outcome.needed_lookup |= self.in_order(unplanned..self.changes.rows().len())?.needed_lookup;
        Ok(outcome)
    }

    /// As `run`, with no plan.
    pub fn run_in_order(&mut self) -> Result<()> {
        self.check_values()?;
        self.in_order(0..self.changes.rows().len()).map(drop)
    }

    fn check_values(&mut self) -> Result<()> {
        let changes = (0..self.changes.rows().len()).filter_map(|index| self.changes.get(index));
        let new_rows = changes.filter(|(operation, _)| *operation != Operation::Delete);
        converted_values::check_values(
            self.writer,
            self.mapping,
            new_rows.map(|(_, row)| row.cells()),
        )
    }

    /// With a statement for each update and delete.
    fn in_order(&mut self, range: Range<usize>) -> Result<WriteOutcome> {
        let mapping = self.mapping;
        let changes = self.changes;
        if range.len() == changes.rows().len()
            && changes.only_operation() == Some(Operation::Insert)
        {
            return inserts::insert(self.writer, mapping, changes.rows())
                .map(|()| WriteOutcome::default());
        }
        let may_round = mapping.keys.iter().any(|&key| mapping.may_round(key));
        let mut counted = Vec::new();
        let mut cells = Vec::new();
        for run in self.runs(range) {
            let mut inserts = Rows::default();
            for (index, (operation, row)) in
                run.filter_map(|index| Some((index, changes.get(index)?)))
            {
                if operation == Operation::Insert {
                    inserts.push_row(row);
                    continue;
                }
                // The row count comes too late for anything but a report.
                let may_miss = self.lookup.policy().is_some_and(|policy| {
                    !may_round
                        && mapping.passes_over(operation)
                        && (operation == Operation::Delete || policy != OnConflict::Overwrite)
                });
                counted.extend(may_miss.then_some(index));
                mapping.spread(operation, row, &mut cells);
                let kind = if operation == Operation::Delete {
                    RowStatement::Delete
                } else {
                    RowStatement::Update
                };
                rows::queue_row(
                    self.writer,
                    mapping,
                    kind,
                    &cells,
                    if may_miss { Expect::Kept } else { Expect::Rows(1) },
                )?;
            }
            if !inserts.is_empty() {
                inserts::insert(self.writer, mapping, &inserts)?;
            }
        }
        let replies = if counted.is_empty() { Vec::new() } else { self.writer.take_kept()? };
        if replies.iter().any(|reply| reply.rows > 1) {
            return unexpected();
        }
        let missing = counted.into_iter().zip(replies).filter(|(_, reply)| reply.rows == 0);
        let findings: Vec<_> = missing.map(|(index, _)| (index, Mismatch::Missing)).collect();
        self.report(0, &findings)?;
        Ok(WriteOutcome { needed_lookup: !findings.is_empty(), ..WriteOutcome::default() })
    }

    /// `None` if nothing was written, because the changes have no plan, or do not repay one.
    fn by_plan(
        &mut self,
        rules: &'a SetRules,
        range: Range<usize>,
        may_keep: bool,
    ) -> Result<Option<WriteOutcome>> {
        let mapping = self.mapping;
        let all = self.changes;
        let rows = || range.clone().filter_map(|index| all.get(index));
        let has_uniques = rules.find_by == FindBy::UniqueKey || !rules.uniques.is_empty();
        let may_conflict = has_uniques && self.lookup.resolves_conflicts() && !range.is_empty();
        if !may_conflict
            && (range.len() < mapping.min_set_rows()
                || rows().all(|(op, _)| op == Operation::Insert))
        {
            return Ok(None);
        }
        let Some(mut changes) = Changes::new(rules, rows()) else { return Ok(None) };
        let mut write = PlannedWrite { mapping, writer: self.writer };
        let looks_up = self.lookup != Lookup::None || rules.find_by == FindBy::OtherKey;
        let found = if looks_up { Some(write.look_up(&changes)?) } else { None };
        let plan = match plan::plan(&mut changes, found.as_ref(), self.lookup.policy()) {
            Ok(plan) if plan.rounds.len() > 1 && rules.needs_version_ids() => return Ok(None),
            Ok(plan) => plan,
            Err(Unplanned::Ambiguous) => return Ok(None),
            Err(Unplanned::Missing(change)) => return self.give_up_on(changes.cells(change)),
            Err(Unplanned::Conflict) => return unexpected(),
        };
        let is_left_to_serial = |&(change, finding): &(usize, Mismatch)| {
            finding == Mismatch::Missing && !mapping.passes_over(changes.list[change].operation)
        };
        if plan.findings.iter().any(is_left_to_serial) {
            return unexpected();
        }
        let is_worth_keeping = may_keep && plan.writes() * KEPT_SHARE <= range.len();
        let kept = is_worth_keeping.then(|| plan.as_changes(&changes)).flatten();
        let in_order = kept.is_none() && write.prefers_order(&changes, &plan);
        write.check_assumptions(&changes, &plan, in_order)?;
        if let Some(round) = kept {
            log::debug!(
                "collapsed {} changes to {} into {}",
                range.len(),
                mapping.table.name,
                plan.writes()
            );
            return Ok(Some(WriteOutcome {
                kept: write.as_changes(&changes, round),
                needed_lookup: plan.needed_lookup,
                uncollapsed: 0,
            }));
        }
        let found = match found {
            None if rules.needs_version_ids() => match write.look_up_origins(&changes, &plan)? {
                Ok(found) => Some(found),
                Err(cells) => return self.give_up_on(&cells),
            },
            found => found,
        };
        if !self.are_missing(rules, &changes, &plan)? {
            return Ok(None);
        }
        PlannedWrite { mapping, writer: self.writer }.write(&changes, &plan, found, in_order)?;
        self.report(range.start, &plan.findings)?;
        let uncollapsed = plan.rounds.len().saturating_sub(1);
        Ok(Some(WriteOutcome {
            needed_lookup: plan.needed_lookup,
            uncollapsed,
            ..WriteOutcome::default()
        }))
    }

    /// For a change that found no identical row. A statement of its own may still find an equal one.
    fn give_up_on(&mut self, cells: &[Cell]) -> Result<Option<WriteOutcome>> {
        let may_find = self.mapping.rules.as_ref().is_some_and(SetRules::needs_version_ids)
            && rows::run(self.writer, self.mapping, RowStatement::Find, cells)?.rows > 0;
        if may_find { Ok(None) } else { unexpected() }
    }

    /// Whether the rows that the plan takes for missing have no equal or rounded match either.
    fn are_missing(&mut self, rules: &SetRules, changes: &Changes, plan: &Plan) -> Result<bool> {
        let mapping = self.mapping;
        let may_be_equal = rules.needs_version_ids()
            && !(rules.has_exact_keys(mapping) && mapping.finds_only_identical());
        let may_round = mapping.keys.iter().any(|&key| mapping.may_round(key));
        let kinds = [(RowStatement::Find, may_be_equal), (RowStatement::FindRounded, may_round)];
        let mut has_asked = false;
        for (change, finding) in &plan.findings {
            if matches!(finding, Mismatch::Missing | Mismatch::MissingAndInserted) {
                for (kind, _) in kinds.iter().filter(|(_, is_needed)| *is_needed) {
                    rows::queue_row(
                        self.writer,
                        mapping,
                        *kind,
                        changes.cells(*change),
                        Expect::Kept,
                    )?;
                    has_asked = true;
                }
            }
        }
        Ok(!has_asked || self.writer.take_kept()?.iter().all(|reply| reply.rows == 0))
    }

    /// The findings count their changes from `first`.
    fn report(&mut self, first: usize, findings: &[(usize, Mismatch)]) -> Result<()> {
        let mapping = self.mapping;
        let mut named = Vec::new();
        let mut cells = Vec::new();
        for &(index, finding) in findings {
            let transaction = self.lsns.partition_point(|&(start, _)| start <= first + index);
            let lsn = self.lsns.get(transaction.wrapping_sub(1)).map_or(Lsn(0), |&(_, lsn)| lsn);
            let Some((operation, row)) = self.changes.get(first + index) else { continue };
            if !self.reports.count(lsn, (mapping.table.oid, operation), finding) {
                continue;
            }
            named.push((lsn, finding, operation));
            if !mapping.keys.is_empty() {
                mapping.spread(operation, row, &mut cells);
                rows::queue_row(self.writer, mapping, RowStatement::ShowKey, &cells, Expect::Kept)?;
            }
        }
        let mut keys =
            if named.is_empty() { Vec::new() } else { self.writer.take_kept()? }.into_iter();
        for (lsn, finding, operation) in named {
            let key = keys.next().map(|reply| reply.get(0)).transpose()?;
            self.reports.name(lsn, finding, &describe(mapping, operation, key));
        }
        Ok(())
    }

    /// The runs of one operation.
    fn runs(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let operation = |index: usize| self.changes.get(index).map(|(operation, _)| operation);
        let mut runs: Vec<Range<usize>> = Vec::new();
        for index in range {
            match runs.last_mut() {
                Some(run) if operation(run.start) == operation(index) => run.end += 1,
                _ => runs.push(index..index + 1),
            }
        }
        runs
    }
}
