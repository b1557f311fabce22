//! The statements for a plan: the lookups before it, the checks of what it assumes, and its writes.

use std::iter::repeat_n;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::plan::{ChangeId, Changes, Found, KeyId, Plan, Round, RowOrigin, Update};
use pgmi_core::sql::{FindBy, RelationMapping, RowSet, RowVersionId};
use pgmi_wire::{Cell, Operation, RowChanges, Rows};

use crate::target::set_writer::{self, FoundBy};
use crate::target::{Writer, inserts, upsert};

pub struct PlannedWrite<'w> {
    pub mapping: &'w RelationMapping,
    pub writer: &'w mut Writer,
}

/// A row for a statement, with NULL for what is not given.
fn row<'a>(
    changes: &Changes<'a>,
    new: Option<ChangeId>,
    key: Option<KeyId>,
) -> impl Iterator<Item = Cell<'a>> {
    let rules = changes.rules;
    let nulls =
        |is_needed: bool, count: usize| repeat_n(Cell::Null, if is_needed { count } else { 0 });
    (new.map(|change| changes.new_cells(change)).unwrap_or_default().iter().copied())
        .chain(nulls(new.is_none(), rules.width))
        .chain(key.into_iter().flat_map(|key| changes.key_cells(key)))
        .chain(nulls(key.is_none(), rules.keys.len()))
}

impl PlannedWrite<'_> {
    /// All the rows that the changes may meet.
    pub fn look_up(&mut self, changes: &Changes) -> Result<Found> {
        let rules = changes.rules;
        let by_key = if rules.find_by == FindBy::UniqueKey {
            set_writer::find_keys(
                self.writer,
                self.mapping,
                &self.keys(changes, 0..changes.key_count()),
            )?
        } else {
            let mut wanted = vec![0; changes.key_count()];
            for key in changes.list.iter().filter_map(|change| change.old_key) {
                // A second row shows that a key is not unique.
                wanted[key] = if rules.find_by == FindBy::OtherKey { 2 } else { wanted[key] + 1 };
            }
            self.find_identical(changes, &wanted)?
        };
        let mut by_value = vec![Vec::new(); changes.first_uses.len()];
        for (at, unique) in rules.uniques.iter().enumerate() {
            let uses =
                || changes.first_uses.iter().enumerate().filter(|(_, (index, _))| *index == at);
            let mut set = RowSet::new(self.mapping);
            uses().for_each(|(_, &(_, change))| set.push(row(changes, Some(change), None), ""));
            for ((value, _), version_ids) in
                uses().zip(set_writer::find_holders(self.writer, self.mapping, unique, &set)?)
            {
                by_value[value] = version_ids;
            }
        }
        Ok(Found { by_key, by_value })
    }

    /// The rows that a plan has assumed, or else the cells of one that is not there.
    pub fn look_up_origins<'a>(
        &mut self,
        changes: &Changes<'a>,
        plan: &Plan,
    ) -> Result<std::result::Result<Found, Vec<Cell<'a>>>> {
        let mut wanted = vec![0; changes.key_count()];
        for round in &plan.rounds {
            let updated = round.updates.iter().map(|update| RowOrigin::Key(update.key));
            for origin in round.deletes.iter().copied().chain(updated) {
                if let RowOrigin::Key(key) = origin {
                    wanted[key] += 1;
                }
            }
        }
        let by_key = self.find_identical(changes, &wanted)?;
        Ok(match (0..wanted.len()).find(|&key| by_key[key].len() < wanted[key]) {
            Some(key) => Err(row(changes, None, Some(key)).collect()),
            None => Ok(Found { by_key, by_value: Vec::new() }),
        })
    }

    /// Whether to write the updates in their order. That rules out a hash join, and spares a lookup in
    /// another unique index for each row, which costs more.
    pub fn prefers_order(&self, changes: &Changes, plan: &Plan) -> bool {
        let is_one_statement = |round: &Round| {
            let mut columns = round.updates.iter().map(|update| self.columns_of(changes, update));
            let first = columns.next();
            columns.all(|other| Some(other) == first)
        };
        plan.free_values.iter().any(|free| free.is_proved_in_order)
            && !self.mapping.table.is_partitioned
            && self.mapping.table.dialect.keeps_plans()
            && plan.rounds.iter().all(is_one_statement)
    }

    pub fn check_assumptions(
        &mut self,
        changes: &Changes,
        plan: &Plan,
        in_order: bool,
    ) -> Result<()> {
        if !plan.absent_keys.is_empty() {
            set_writer::expect_no_keys(
                self.writer,
                self.mapping,
                &self.keys(changes, plan.absent_keys.iter().copied()),
            )?;
        }
        for (at, unique) in changes.rules.uniques.iter().enumerate() {
            let mut set = RowSet::new(self.mapping);
            for free in
                plan.free_values.iter().filter(|free| !(in_order && free.is_proved_in_order))
            {
                if let (index, change) = changes.first_uses[free.value]
                    && index == at
                {
                    set.push(row(changes, Some(change), free.own_key), "");
                }
            }
            set_writer::expect_no_holders(self.writer, self.mapping, unique, &set)?;
        }
        Ok(())
    }

    pub fn write(
        &mut self,
        changes: &Changes,
        plan: &Plan,
        found: Option<Found>,
        in_order: bool,
    ) -> Result<()> {
        log::debug!(
            "writing {} changes to {} as {} rows in {} round(s), found by {:?} with {} other unique index(es)",
            changes.list.len(),
            self.mapping.table.name,
            plan.writes(),
            plan.rounds.len(),
            changes.rules.find_by,
            changes.rules.uniques.len(),
        );
        let mut taken =
            vec![0; if changes.rules.needs_version_ids() { changes.key_count() } else { 0 }];
        // `None` for a row that is written by its key.
        let mut version_id_of = |origin: RowOrigin| {
            let version_id = match origin {
                RowOrigin::Key(_) if !changes.rules.needs_version_ids() => return Ok(None),
                RowOrigin::Key(key) => {
                    taken[key] += 1;
                    found.as_ref().and_then(|found| found.by_key[key].get(taken[key] - 1))
                }
                RowOrigin::Holder(value) => {
                    found.as_ref().and_then(|found| found.by_value[value].first())
                }
            };
            version_id.map(Some).ok_or_else(Error::unexpected_rows)
        };
        for round in &plan.rounds {
            let mut by_key = RowSet::new(self.mapping);
            let mut by_version_id = RowSet::new(self.mapping);
            for &origin in &round.deletes {
                let key = if let RowOrigin::Key(key) = origin { Some(key) } else { None };
                match version_id_of(origin)? {
                    Some(RowVersionId(version_id)) => {
                        by_version_id.push(row(changes, None, key), version_id)
                    }
                    None => by_key.push(row(changes, None, key), ""),
                }
            }
            set_writer::delete_set(self.writer, self.mapping, FoundBy::Key, &by_key)?;
            set_writer::delete_set(
                self.writer,
                self.mapping,
                FoundBy::RowVersionId,
                &by_version_id,
            )?;
            if self.upsert(changes, round)? {
                continue;
            }
            let placed = round
                .updates
                .iter()
                .map(|&update| Ok((update, version_id_of(RowOrigin::Key(update.key))?)));
            self.update(changes, placed.collect::<Result<_>>()?, in_order)?;
            let mut inserts = Rows::default();
            round
                .inserts
                .iter()
                .for_each(|&change| inserts.push_cells(changes.new_cells(change).iter().copied()));
            if !inserts.is_empty() {
                inserts::insert(self.writer, self.mapping, &inserts)?;
            }
        }
        Ok(())
    }

    /// The round's writes, as changes.
    pub fn as_changes(&self, changes: &Changes, round: &Round) -> RowChanges {
        let mut kept = RowChanges::default();
        for origin in &round.deletes {
            if let RowOrigin::Key(key) = origin {
                kept.push_cells(Operation::Delete, changes.key_cells(*key));
            }
        }
        for update in &round.updates {
            kept.push_cells(Operation::Update, row(changes, Some(update.change), Some(update.key)));
        }
        for &change in &round.inserts {
            kept.push_cells(Operation::Insert, changes.new_cells(change).iter().copied());
        }
        kept
    }

    /// Whether the update assigns the key, and which cells it leaves alone.
    fn columns_of(&self, changes: &Changes, update: &Update) -> (bool, Vec<usize>) {
        (
            update.changes_key || changes.rules.needs_version_ids(),
            self.mapping.unchanged_cells(changes.cells(update.change)),
        )
    }

    /// Writes the round's updates and inserts as one statement, if they suit one.
    fn upsert(&mut self, changes: &Changes, round: &Round) -> Result<bool> {
        let Round { updates, inserts, .. } = round;
        let suits = !inserts.is_empty()
            && upsert::suits_upsert(self.writer, self.mapping, updates.len(), inserts.len())
            && updates.iter().all(|update| self.columns_of(changes, update) == (false, Vec::new()));
        if !suits {
            return Ok(false);
        }
        let mut set = RowSet::new(self.mapping);
        let new_rows = inserts.iter().map(|&change| (change, changes.list[change].new_key));
        for (change, key) in
            updates.iter().map(|update| (update.change, Some(update.key))).chain(new_rows)
        {
            set.push(row(changes, Some(change), key), "");
        }
        upsert::upsert_set(self.writer, self.mapping, &set, updates.len()).map(|()| true)
    }

    /// A statement assigns the same columns in all its rows.
    fn update(
        &mut self,
        changes: &Changes,
        updates: Vec<(Update, Option<&RowVersionId>)>,
        in_order: bool,
    ) -> Result<()> {
        let by =
            if changes.rules.needs_version_ids() { FoundBy::RowVersionId } else { FoundBy::Key };
        let mut updates: Vec<_> = updates
            .into_iter()
            .map(|(update, version_id)| (self.columns_of(changes, &update), update, version_id))
            .collect();
        if changes.rules.ordered_by.is_none() {
            updates.sort_by(|a, b| a.0.cmp(&b.0));
        }
        for alike in updates.chunk_by(|a, b| a.0 == b.0) {
            let mut set = RowSet::new(self.mapping);
            set.is_ordered = in_order;
            for (_, update, version_id) in alike {
                set.push(
                    row(changes, Some(update.change), Some(update.key)),
                    version_id.map_or("", |version_id| &version_id.0),
                );
            }
            let ((changes_key, _), ..) = alike[0];
            set_writer::update_set(self.writer, self.mapping, by, changes_key, &set)?;
        }
        Ok(())
    }

    fn keys<'a>(&self, changes: &Changes<'a>, keys: impl Iterator<Item = KeyId>) -> RowSet<'a> {
        let mut set = RowSet::new(self.mapping);
        keys.for_each(|key| set.push(row(changes, None, Some(key)), ""));
        set
    }

    /// For each key, up to as many rows as are `wanted`.
    fn find_identical(
        &mut self,
        changes: &Changes,
        wanted: &[usize],
    ) -> Result<Vec<Vec<RowVersionId>>> {
        let keys = || (0..wanted.len()).filter(|&key| wanted[key] > 0);
        let set = self.keys(changes, keys());
        let counts = keys().map(|key| wanted[key]).collect::<Vec<_>>();
        let mut by_key = vec![Vec::new(); wanted.len()];
        if !counts.is_empty() {
            let found = set_writer::find_identical(
                self.writer,
                self.mapping,
                changes.rules,
                &set,
                &counts,
            )?;
            keys().zip(found).for_each(|(key, version_ids)| by_key[key] = version_ids);
        }
        Ok(by_key)
    }
}
