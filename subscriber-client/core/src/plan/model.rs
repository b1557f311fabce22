//! The model of a table's rows on which its changes are played.

use pgmi_wire::{Cell, Operation};
use rustc_hash::FxHashMap;

use super::changes::{ChangeId, Changes, KeyId, ValueId};
use super::{Found, FreeValue, Mismatch, Plan, Round, RowOrigin, Unplanned, Update};
use crate::model::options::OnConflict;
use crate::sql::{FindBy, RowVersionId};

type RowId = usize;
type Played<T = ()> = Result<T, Unplanned>;

#[derive(Default)]
struct Row {
    /// `None` while the target does not have it.
    origin: Option<RowOrigin>,
    /// The key that it has now, and the one that it had at first.
    key: Option<KeyId>,
    first_key: Option<KeyId>,
    /// The next row with the same key.
    twin: Option<RowId>,
    /// The change whose values it must still get.
    pending: Option<ChangeId>,
    is_deleted: bool,
    /// This round deletes it and inserts it again, instead of updating it.
    is_replaced: bool,
    is_in_round: bool,
    /// Counts its changes, each of which frees the values that it had.
    version: usize,
    /// Whether its key is only assumed to be free on the target.
    has_assumed_key: bool,
}

#[derive(Clone, Copy, Default)]
struct KeyState {
    row: Option<RowId>,
    /// The row that had it on the target when the round began.
    stored_in: Option<RowId>,
    is_known: bool,
}

#[derive(Clone, Copy, Default)]
struct Value {
    /// A row and a version of it that no other row with this value can stand beside.
    holder: Option<(RowId, usize)>,
    stored_in: Option<RowId>,
    is_known: bool,
}

/// The order of the writes in a round.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum WritePhase {
    Deletes,
    Updates,
    Inserts,
}

struct Model<'m, 'a> {
    changes: &'m mut Changes<'a>,
    policy: Option<OnConflict>,
    is_assumed: bool,
    rows: Vec<Row>,
    keys: Vec<KeyState>,
    values: Vec<Value>,
    /// The rows that this round writes, in the order of their first changes.
    round: Vec<RowId>,
    phase: WritePhase,
    /// For each of the plan's free values: the row that took it, and how many rows had been met by then.
    takers: Vec<(RowId, usize)>,
    plan: Plan,
}

/// Conflicts and missing rows are resolved only with a `policy`, and only if rows were `found`.
pub fn plan(
    changes: &mut Changes,
    found: Option<&Found>,
    policy: Option<OnConflict>,
) -> Played<Plan> {
    let is_known = found.is_some();
    let mut model = Model {
        policy: policy.filter(|_| is_known),
        is_assumed: !is_known,
        rows: Vec::new(),
        keys: vec![KeyState { is_known, ..KeyState::default() }; changes.key_count()],
        values: vec![Value { is_known, ..Value::default() }; changes.first_uses.len()],
        round: Vec::new(),
        phase: WritePhase::Deletes,
        takers: Vec::new(),
        plan: Plan::default(),
        changes,
    };
    if let Some(found) = found {
        model.add_found(found)?;
    }
    (0..model.changes.list.len()).try_for_each(|change| model.play(change))?;
    model.note_proved_values();
    model.end_round();
    model.plan.needed_lookup |= !model.plan.findings.is_empty();
    Ok(model.plan)
}

impl Model<'_, '_> {
    fn find_by(&self) -> FindBy {
        self.changes.rules.find_by
    }

    fn add_found(&mut self, found: &Found) -> Played {
        let mut by_version_id: FxHashMap<&RowVersionId, RowId> = FxHashMap::default();
        for (key, version_ids) in found.by_key.iter().enumerate() {
            for version_id in version_ids {
                // The target takes two different keys for the same one.
                if by_version_id.insert(version_id, self.add_stored(key)).is_some() {
                    return Err(Unplanned::Ambiguous);
                }
            }
        }
        for (value, version_ids) in found.by_value.iter().enumerate() {
            let Some(version_id) = version_ids.first() else { continue };
            let row = *by_version_id.entry(version_id).or_insert_with(|| {
                self.rows.push(Row { origin: Some(RowOrigin::Holder(value)), ..Row::default() });
                self.rows.len() - 1
            });
            (self.values[value].holder, self.values[value].stored_in) = (Some((row, 0)), Some(row));
        }
        Ok(())
    }

    fn add_stored(&mut self, key: KeyId) -> RowId {
        let row = self.rows.len();
        self.rows.push(Row {
            origin: Some(RowOrigin::Key(key)),
            first_key: Some(key),
            ..Row::default()
        });
        (self.keys[key].is_known, self.keys[key].stored_in) = (true, Some(row));
        self.take_key(row, key);
        row
    }

    fn play(&mut self, id: ChangeId) -> Played {
        let change = self.changes.list[id];
        let Some(key) = change.old_key else { return self.write(id, None, true) };
        let row = match self.keys[key].row {
            Some(row) if self.find_by() == FindBy::OtherKey && self.rows[row].twin.is_some() => {
                return Err(Unplanned::Ambiguous);
            }
            Some(row) => row,
            None if self.is_assumed
                && (!self.keys[key].is_known || self.find_by() == FindBy::WholeRow) =>
            {
                self.add_stored(key)
            }
            None => return self.miss(id),
        };
        if change.operation == Operation::Delete {
            self.delete(row);
            return Ok(());
        }
        if self.find_by() == FindBy::OtherKey && change.new_key != change.old_key {
            return Err(Unplanned::Ambiguous);
        }
        self.write(id, Some(row), true)
    }

    fn miss(&mut self, id: ChangeId) -> Played {
        let policy = self.policy.ok_or(Unplanned::Missing(id))?;
        let is_whole = self.changes.list[id].operation == Operation::Update
            && !self.changes.new_cells(id).contains(&Cell::Unchanged);
        let overwrites = policy == OnConflict::Overwrite;
        if !(overwrites || self.changes.rules.restores_rows) || !is_whole {
            self.plan.findings.push((id, Mismatch::Missing));
            return Ok(());
        }
        self.plan.findings.push((id, Mismatch::MissingAndInserted));
        // Overwriting updates a row that has the new key, and here no index says which that is.
        let new_key = self.changes.list[id].new_key;
        if self.changes.rules.needs_version_ids() && new_key != self.changes.list[id].old_key {
            return Err(Unplanned::Ambiguous);
        }
        self.write(id, None, !overwrites)
    }

    /// Gives the change's new values to a row, or with `None` to a new one.
    fn write(&mut self, id: ChangeId, mut own: Option<RowId>, counts_conflict: bool) -> Played {
        let new_key = self.changes.list[id].new_key;
        let is_other = |row: &RowId| Some(*row) != own;
        let with_key = (new_key.filter(|_| self.find_by() == FindBy::UniqueKey))
            .and_then(|key| self.keys[key].row)
            .filter(is_other);
        let holders = self.changes.values(id).filter_map(|value| self.values[value].holder);
        let in_the_way: Vec<RowId> = (holders
            .filter(|&(row, version)| self.rows[row].version == version))
        .map(|(row, _)| row)
        .filter(is_other)
        .chain(with_key)
        .collect();
        if counts_conflict && !in_the_way.is_empty() {
            match self.policy {
                None | Some(OnConflict::Stop) => return Err(Unplanned::Conflict),
                Some(OnConflict::Skip) => {
                    // The row keeps values that the source has freed and that no lookup has seen.
                    let keeps_new_values = own.is_some_and(|row| self.rows[row].version > 0);
                    if keeps_new_values && !self.changes.rules.collides_by_bytes {
                        return Err(Unplanned::Ambiguous);
                    }
                    self.plan.findings.push((id, Mismatch::Skipped));
                    return Ok(());
                }
                Some(OnConflict::Overwrite) => self.plan.findings.push((id, Mismatch::Overwrote)),
            }
        }
        // An insert overwrites the row with its key in place, which keeps the target's extra columns.
        own = own.or(with_key);
        for row in in_the_way {
            if Some(row) != own && !self.rows[row].is_deleted {
                self.delete(row);
            }
        }
        let row = own.unwrap_or_else(|| {
            self.rows.push(Row { first_key: new_key, ..Row::default() });
            self.rows.len() - 1
        });
        if self.must_end_round(id, row) {
            if self.can_replace(id, row) {
                self.rows[row].is_replaced = true;
            } else {
                self.end_round();
            }
        }
        self.assign(id, row);
        Ok(())
    }

    /// Whether the changes have all of the row, so that an insert can stand in for its update.
    fn can_replace(&self, id: ChangeId, row: RowId) -> bool {
        let changes = &*self.changes;
        let earlier = self.rows[row].pending.unwrap_or(id);
        let mut cells = changes.new_cells(id).iter().zip(changes.new_cells(earlier));
        changes.rules.sends_whole_rows
            && changes.rules.ordered_by.is_none()
            && cells.all(|cells| cells != (&Cell::Unchanged, &Cell::Unchanged))
    }

    fn must_end_round(&mut self, id: ChangeId, row: RowId) -> bool {
        let changes = &*self.changes;
        let own = &self.rows[row];
        if let Some(constrained) = &changes.rules.ordered_by {
            let is_kept = |earlier: ChangeId| {
                let before = changes.new_cells(earlier);
                let now = changes.new_cells(id);
                constrained
                    .iter()
                    .all(|&cell| now[cell] == Cell::Unchanged || now[cell] == before[cell])
            };
            let phase =
                if own.origin.is_some() { WritePhase::Updates } else { WritePhase::Inserts };
            return own.pending.map_or(phase < self.phase, |earlier| !is_kept(earlier));
        }
        let of_values = changes.values(id).filter_map(|value| self.values[value].stored_in);
        let mut others = of_values.filter(|&other| other != row).peekable();
        self.plan.needed_lookup |= others.peek().is_some();
        let key = changes.list[id].new_key.filter(|_| self.find_by() == FindBy::UniqueKey);
        let is_updated = |other: RowId| {
            let Row { pending, is_deleted, is_replaced, .. } = self.rows[other];
            other != row && pending.is_some() && !is_deleted && !is_replaced
        };
        own.origin.is_some()
            && !own.is_replaced
            && others.chain(key.and_then(|key| self.keys[key].stored_in)).any(is_updated)
    }

    fn assign(&mut self, id: ChangeId, row: RowId) {
        if let Some(key) =
            self.changes.list[id].new_key.filter(|&key| self.rows[row].key != Some(key))
        {
            self.free_key(row);
            let was_known = std::mem::replace(&mut self.keys[key].is_known, true);
            self.rows[row].has_assumed_key = !was_known && self.find_by() == FindBy::UniqueKey;
            self.take_key(row, key);
        }
        if let Some(earlier) = self.rows[row].pending.replace(id) {
            self.changes.inherit(id, earlier);
        }
        self.join_round(
            row,
            if self.rows[row].origin.is_some() { WritePhase::Updates } else { WritePhase::Inserts },
        );
        let Row { version, first_key, .. } = self.rows[row];
        for id in self.changes.values(id) {
            let value = &mut self.values[id];
            // Under an expression or a predicate, only the target can say that a value is exclusive.
            if self.changes.rules.uniques[self.changes.first_uses[id].0].is_plain
                || value.holder.is_some()
            {
                value.holder = Some((row, version));
            }
            if !std::mem::replace(&mut value.is_known, true) {
                self.plan.free_values.push(FreeValue {
                    value: id,
                    own_key: first_key,
                    is_proved_in_order: false,
                });
                self.takers.push((row, self.rows.len()));
            }
        }
    }

    fn delete(&mut self, row: RowId) {
        if self.changes.rules.ordered_by.is_some() && self.phase > WritePhase::Deletes {
            self.end_round();
        }
        self.free_key(row);
        self.rows[row].is_deleted = true;
        self.join_round(row, WritePhase::Deletes);
    }

    fn join_round(&mut self, row: RowId, phase: WritePhase) {
        self.rows[row].version += 1;
        if !std::mem::replace(&mut self.rows[row].is_in_round, true) {
            self.round.push(row);
            self.phase = phase;
        }
    }

    fn take_key(&mut self, row: RowId, key: KeyId) {
        self.rows[row].key = Some(key);
        self.rows[row].twin = self.keys[key].row.replace(row);
    }

    /// A change always takes the first of the rows that have its key.
    fn free_key(&mut self, row: RowId) {
        let row = &mut self.rows[row];
        let Some(key) = row.key.take() else { return };
        self.keys[key].row = row.twin.take();
        if std::mem::take(&mut row.has_assumed_key) {
            self.plan.absent_keys.push(key);
        }
    }

    /// A write fails if another row has one of its values. That proves a value to have been free, unless
    /// the row has lost it again, or a later change to another row is written first.
    fn note_proved_values(&mut self) {
        if !self.plan.rounds.is_empty() || self.rows.iter().any(|row| row.is_replaced) {
            return;
        }
        let last_stored = self.rows.iter().rposition(|row| row.origin.is_some());
        let last_deleted = self.rows.iter().rposition(|row| row.origin.is_some() && row.is_deleted);
        for (free, &(row, rows_met)) in self.plan.free_values.iter_mut().zip(&self.takers) {
            let changes = &*self.changes;
            let row = &self.rows[row];
            let is_written = !row.is_deleted
                && row
                    .pending
                    .is_some_and(|change| changes.values(change).any(|value| value == free.value));
            let written_first = if row.origin.is_some() { last_deleted } else { last_stored };
            free.is_proved_in_order = is_written
                && written_first.is_none_or(|other| other < rows_met)
                && changes.rules.uniques[changes.first_uses[free.value].0].is_plain;
        }
    }

    fn end_round(&mut self) {
        let mut round = Round::default();
        for id in self.round.drain(..) {
            let row = &mut self.rows[id];
            (row.is_in_round, row.has_assumed_key) = (false, false);
            let is_replaced = std::mem::take(&mut row.is_replaced);
            let Some(change) = row.pending.take().filter(|_| !row.is_deleted) else {
                round.deletes.extend(row.origin);
                continue;
            };
            match row.origin {
                Some(origin) if is_replaced => {
                    round.deletes.push(origin);
                    round.inserts.push(change);
                }
                Some(RowOrigin::Key(key)) => {
                    round.updates.push(Update { key, change, changes_key: row.key != Some(key) });
                }
                _ => round.inserts.push(change),
            }
            row.origin = row.key.map(RowOrigin::Key);
            row.key.into_iter().for_each(|key| self.keys[key].stored_in = Some(id));
            self.changes
                .values(change)
                .for_each(|value: ValueId| self.values[value].stored_in = Some(id));
        }
        self.phase = WritePhase::Deletes;
        self.plan.rounds.push(round);
    }
}
