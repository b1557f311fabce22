//! Sending the statements for sets of rows, and reading what the lookups among them find.

use std::sync::Arc;

use pgmi_wire::Cell;
use rustc_hash::{FxHashMap, FxHashSet};

use super::make_way::UniqueExpression;
use super::pipeline::{Expect, Key};
use super::row_set::{Place, RowSet, SetStatement};
use super::set_lookups::{self, Candidates, Holders};
use super::set_rules::{OtherUnique, SetRules};
use super::set_statements::{SetWrite, Target};
use super::sharded_sets::Merge;
use super::statements::{Kind, values};
use super::{RelationMapping, Writer, key_range};
use crate::model::error::{Error, Result};
use crate::pg::settings::ValueSetting;

/// The protocol's limit.
pub(super) const MAX_PARAMETERS: usize = 65_535;
/// A list of VALUES with this many rows is prepared once, and takes a set piece by piece.
const VALUES_ROWS: usize = 256;
/// Before a set of this size, the writer waits for what it has sent, to learn of a failure early.
const LARGE_SET_ROWS: usize = 1024;

/// For each row, the executor visits every partition of the plan. So a set for many is cut into pieces
/// that each have about this many partitions, and at least this many rows.
const PARTITIONS_PER_PIECE: usize = 32;
const MIN_PIECE_ROWS: usize = 64;

const JOIN_BY_HASH: &str = "SELECT pg_catalog.set_config('enable_hashjoin', 'on', true), \
    pg_catalog.set_config('enable_nestloop', 'off', true), pg_catalog.set_config('work_mem', '32MB', true)";
const JOIN_BY_LOOKUP: &str = "SELECT pg_catalog.set_config('enable_hashjoin', 'off', true), \
    pg_catalog.set_config('enable_nestloop', 'on', true)";
const PLAIN_SCANS: &str = "SELECT pg_catalog.set_config('enable_sort', 'off', true), \
    pg_catalog.set_config('enable_bitmapscan', 'off', true)";
const ANY_SCANS: &str = "SELECT pg_catalog.set_config('enable_sort', NULL, true), \
    pg_catalog.set_config('enable_bitmapscan', NULL, true)";
/// Room to hash a set's values.
const BEGIN_MATCHING: &str = "SELECT pg_catalog.set_config('work_mem', '32MB', true)";

/// What a prepared statement for a set is known by, beside its mapping and its unchanged cells.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum SetKind {
    Write(SetWrite),
    Upsert,
    FindKeys,
    FindHolders(usize, Holders),
}

/// What the target has to answer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Answer {
    EveryRow,
    OneRow,
    Nothing,
    Places,
    /// For each row, whether it had an old version. This many at the start must have.
    OldVersions(usize),
}

/// How the rows of a set of updates or deletes are found.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum FoundBy {
    Key,
    /// By the place in each row's note.
    Place,
}

impl Writer {
    /// Queues the inserts as one statement.
    pub(super) fn insert_set(&mut self, mapping: &RelationMapping, rows: &RowSet) -> Result<()> {
        self.write_set(mapping, SetWrite::Insert, rows)
    }

    /// Queues deletes that must each find a row of their own.
    pub fn delete_set(
        &mut self,
        mapping: &RelationMapping,
        by: FoundBy,
        rows: &RowSet,
    ) -> Result<()> {
        if by == FoundBy::Key && rows.rows().len() < mapping.min_set_rows() {
            return self.write_each(mapping, Kind::Delete, rows);
        }
        if by == FoundBy::Place && mapping.table.is_of_citus() {
            return self.delete_from_shards(mapping, rows);
        }
        self.write_set(mapping, SetWrite::Delete(target(mapping, by, rows)), rows)
    }

    /// Queues updates that must each find a row of their own. They have the same unchanged cells.
    pub fn update_set(
        &mut self,
        mapping: &RelationMapping,
        by: FoundBy,
        changes_key: bool,
        rows: &RowSet,
    ) -> Result<()> {
        if mapping.table.is_of_citus() && (by == FoundBy::Place || changes_key) {
            return self.replace_in_shards(mapping, by, rows);
        }
        let is_replaced =
            changes_key && mapping.keys.iter().any(|&at| mapping.column(at).is_always_identity);
        let (target, count) = (target(mapping, by, rows), rows.rows().len());
        if target == Target::Key
            && !changes_key
            && self.suits_upsert(mapping, count, 0)
            && rows.rows().take(1).all(|row| mapping.unchanged_cells(row).is_empty())
        {
            return self.upsert_set(mapping, rows, count);
        }
        if by == FoundBy::Key && (count < mapping.min_set_rows() || is_replaced) {
            return self.update_each(mapping, changes_key, rows);
        }
        self.write_set(mapping, SetWrite::Update { target, changes_key }, rows)
    }

    /// For each row of the set, the target's row with its old key.
    pub fn find_keys(
        &mut self,
        mapping: &RelationMapping,
        rows: &RowSet,
    ) -> Result<Vec<Vec<Place>>> {
        let statement = set_lookups::find_keys(mapping);
        self.find(mapping, Some(SetKind::FindKeys), &statement, &rows.rows().collect::<Vec<_>>())
    }

    /// Queues a statement that fails if the target has a row with one of these old keys.
    pub fn expect_no_keys(&mut self, mapping: &RelationMapping, rows: &RowSet) -> Result<()> {
        let (statement, rows) = (set_lookups::find_keys(mapping), rows.rows().collect::<Vec<_>>());
        self.send_set(mapping, Some(SetKind::FindKeys), &statement, &rows, Answer::Nothing)
            .map(drop)
    }

    /// For each row of the set, the target's row that has its new entry in the index.
    pub fn find_holders(
        &mut self,
        mapping: &RelationMapping,
        unique: &OtherUnique,
        rows: &RowSet,
    ) -> Result<Vec<Vec<Place>>> {
        let (kind, statement) = self.holders_statement(mapping, unique, Holders::All)?;
        self.find(mapping, Some(kind), &statement, &rows.rows().collect::<Vec<_>>())
    }

    /// Queues a statement that fails if another row than the one with its old key has that entry.
    pub fn expect_no_holders(
        &mut self,
        mapping: &RelationMapping,
        unique: &OtherUnique,
        rows: &RowSet,
    ) -> Result<()> {
        let (kind, statement) = self.holders_statement(mapping, unique, Holders::OtherThanOwn)?;
        let rows: Vec<&[Cell]> = rows.rows().collect();
        self.send_set(mapping, Some(kind), &statement, &rows, Answer::Nothing).map(drop)
    }

    /// For each row of the set, up to `wanted` rows of the target that are identical to its old one.
    pub fn find_identical(
        &mut self,
        mapping: &RelationMapping,
        rules: &SetRules,
        set: &RowSet,
        wanted: &[usize],
    ) -> Result<Vec<Vec<Place>>> {
        let rows: Vec<&[Cell]> = set.rows().collect();
        let (candidates, pruning) =
            (Candidates::choose(mapping, &rules.identifying, &rows), mapping.pruning_keys());
        let searched: Vec<usize> = match &candidates {
            Candidates::Indexed(keys) => {
                keys.iter().map(|(place, _)| *place).chain(pruning.iter().copied()).collect()
            }
            Candidates::Scanned(_) => Vec::new(),
        };
        let how = if searched.is_empty() { "one scan" } else { "an index" };
        log::debug!("finding {} rows of {} by {how}", rows.len(), mapping.table.name);
        let mut by_nulls: FxHashMap<Vec<bool>, Vec<usize>> = FxHashMap::default();
        for (at, row) in rows.iter().enumerate() {
            let nulls = searched.iter().map(|place| row[mapping.width() + place] == Cell::Null);
            by_nulls.entry(nulls.collect()).or_default().push(at);
        }
        let mut found = vec![Vec::new(); rows.len()];
        self.queue(BEGIN_MATCHING)?;
        let most_rows = if mapping.takes_arrays() {
            usize::MAX
        } else {
            MAX_PARAMETERS / (rules.identifying.len() + 1)
        };
        for members in by_nulls.values().flat_map(|members| members.chunks(most_rows)) {
            let mut seen = FxHashSet::default();
            let note = |&at: &usize| {
                let values: Vec<Cell> =
                    searched.iter().map(|place| rows[at][mapping.width() + place]).collect();
                format!("{} {}", wanted[at], if seen.insert(values) { 't' } else { 'f' })
            };
            let notes: Vec<String> = members.iter().map(note).collect();
            let mut noted = RowSet::new(mapping);
            for (&at, note) in members.iter().zip(&notes) {
                noted.push(rows[at][..mapping.note_cell()].iter().copied(), note);
            }
            let statement = set_lookups::find_identical(
                mapping,
                &rules.identifying,
                (&candidates, &pruning),
                rows[members[0]],
            );
            let places = self.find(mapping, None, &statement, &noted.rows().collect::<Vec<_>>())?;
            for (&at, mut places) in members.iter().zip(places) {
                // Two values that differ can be equal in the index, and then find the same rows.
                let mut seen = FxHashSet::default();
                if places.len() > 1 {
                    places.retain(|place| seen.insert(place.clone()));
                }
                found[at] = places;
            }
        }
        Ok(found)
    }

    fn holders_statement(
        &mut self,
        mapping: &RelationMapping,
        unique: &OtherUnique,
        holders: Holders,
    ) -> Result<(SetKind, SetStatement)> {
        let index = &mapping.table.unique_indexes[unique.index];
        let (plain, deparsed);
        let expression = match UniqueExpression::of_plain(index) {
            Some(expression) => {
                plain = expression;
                &plain
            }
            None => {
                deparsed = self.unique_expressions(mapping)?;
                deparsed.of(index).ok_or_else(|| mapping.table.changed())?
            }
        };
        let statement = set_lookups::find_holders(mapping, expression, &unique.cells, holders);
        Ok((SetKind::FindHolders(unique.index, holders), statement))
    }

    pub(super) fn write_each(
        &mut self,
        mapping: &RelationMapping,
        kind: Kind,
        rows: &RowSet,
    ) -> Result<()> {
        rows.rows().try_for_each(|row| self.queue_row(mapping, kind, row, Expect::Rows(1)))
    }

    /// A statement is cheaper to plan without the key among its assignments.
    fn update_each(
        &mut self,
        mapping: &RelationMapping,
        changes_key: bool,
        rows: &RowSet,
    ) -> Result<()> {
        let is_kept = |&cell: &usize| !changes_key && mapping.is_kept_with_key(cell);
        let kept: Vec<usize> = mapping.keys.iter().copied().filter(is_kept).collect();
        rows.rows().try_for_each(|row| {
            let mut row = row.to_vec();
            kept.iter().for_each(|&cell| row[cell] = Cell::Unchanged);
            self.queue_row(mapping, Kind::Update, &row, Expect::Rows(1))
        })
    }

    /// Comes before a set of this many rows is sent.
    pub(super) fn wait_before(&mut self, rows: usize) -> Result<()> {
        if rows >= LARGE_SET_ROWS { self.finish().map(drop) } else { Ok(()) }
    }

    fn write_set(
        &mut self,
        mapping: &RelationMapping,
        write: SetWrite,
        set: &RowSet,
    ) -> Result<()> {
        let target = match &write {
            SetWrite::Insert => None,
            SetWrite::Update { target, .. } | SetWrite::Delete(target) => Some(target),
        };
        let mut rows = match target {
            Some(Target::Key) => key_range::in_key_order(mapping, set),
            _ => set.rows().collect(),
        };
        let Some(&first) = rows.first() else { return Ok(()) };
        self.wait_before(rows.len())?;
        if let Some(merge) = Merge::of(mapping, &write, &rows) {
            return self.merge_into_shards(mapping, &merge, &rows);
        }
        let is_hashed = matches!(target, Some(Target::KeyInRange(_)));
        let pieces = mapping.table.family.len() / PARTITIONS_PER_PIECE;
        if target.is_some()
            && !is_hashed
            && pieces > 1
            && let Some(place) = key_range::sort_by_partition(mapping, &mut rows)
        {
            let statement = write.statement(mapping, first, Some(place));
            return (rows.chunks(rows.len().div_ceil(pieces).max(MIN_PIECE_ROWS))).try_for_each(
                |piece| self.send_set(mapping, None, &statement, piece, Answer::EveryRow).map(drop),
            );
        }
        let statement = write.statement(mapping, first, None);
        if !is_hashed {
            return self
                .send_set(mapping, Some(SetKind::Write(write)), &statement, &rows, Answer::EveryRow)
                .map(drop);
        }
        self.queue(JOIN_BY_HASH)?;
        self.send_set(mapping, None, &statement, &rows, Answer::EveryRow)?;
        self.queue(JOIN_BY_LOOKUP)
    }

    fn find(
        &mut self,
        mapping: &RelationMapping,
        kind: Option<SetKind>,
        statement: &SetStatement,
        rows: &[&[Cell]],
    ) -> Result<Vec<Vec<Place>>> {
        let piece_rows = self.send_set(mapping, kind, statement, rows, Answer::Places)?;
        let mut found = vec![Vec::new(); rows.len()];
        for (piece, reply) in
            self.pipeline.take_kept()?.iter().enumerate().filter(|(_, r)| r.rows > 0)
        {
            for entry in reply.get::<String>(0)?.split(';') {
                let (places, place) = (entry.split_once(' '))
                    .and_then(|(n, place)| {
                        Some((found.get_mut(piece * piece_rows + n.parse::<usize>().ok()?)?, place))
                    })
                    .ok_or_else(|| Error::unexpected(entry))?;
                places.push(Place(place.to_owned()));
            }
        }
        Ok(found)
    }

    /// With no `kind`, the statement is not kept. Returns how many rows each statement took.
    pub(super) fn send_set(
        &mut self,
        mapping: &RelationMapping,
        kind: Option<SetKind>,
        statement: &SetStatement,
        rows: &[&[Cell]],
        answer: Answer,
    ) -> Result<usize> {
        let Some(first) = rows.first() else { return Ok(0) };
        // Rows are compared as text, which must tell all values apart.
        let compares_text = kind.is_none() && answer == Answer::Places;
        self.turn_to_with(
            mapping,
            if compares_text { &ValueSetting::ALL } else { &mapping.fixed_settings },
        )?;
        let (takes_arrays, parameters) =
            (statement.takes_arrays(mapping), &statement.body.parameters);
        let piece_rows = if takes_arrays || compares_text || answer == Answer::OneRow {
            rows.len()
        } else {
            VALUES_ROWS
                .max(16 * mapping.min_set_rows())
                .min(MAX_PARAMETERS / parameters.len().max(1))
        };
        if statement.needs_plain_scans {
            self.queue(PLAIN_SCANS)?;
        }
        for piece in rows.chunks(piece_rows) {
            let build = || {
                if takes_arrays {
                    statement.with_arrays()
                } else {
                    statement.with_values(piece.len())
                }
            };
            let name = match &kind {
                Some(kind) if takes_arrays || piece.len() == piece_rows => {
                    let is_update = matches!(kind, SetKind::Write(SetWrite::Update { .. }));
                    let unchanged =
                        if is_update { mapping.unchanged_cells(first) } else { Vec::new() };
                    let key = Key::Set(mapping.id, kind.clone(), unchanged);
                    self.pipeline.prepare(key, || (build(), Vec::new()))?
                }
                _ => Arc::new(self.pipeline.prepare_once(build())?),
            };
            let expect = match answer {
                Answer::EveryRow => Expect::Rows(piece.len() as u64),
                Answer::OneRow => Expect::Rows(1),
                Answer::Nothing => Expect::Rows(0),
                Answer::Places => Expect::Kept,
                Answer::OldVersions(count) => {
                    Expect::Flags { set: count, clear: piece.len() - count }
                }
            };
            let arrays =
                if takes_arrays { statement.arrays(piece.iter().copied()) } else { Vec::new() };
            let values: Vec<Option<&[u8]>> = if takes_arrays {
                arrays.iter().map(|array| Some(array.0.as_slice())).collect()
            } else {
                piece.iter().flat_map(|row| values(parameters, row)).collect()
            };
            self.pipeline.send(&name.name, &values, !mapping.relation.text, expect)?;
        }
        if statement.needs_plain_scans {
            self.queue(ANY_SCANS)?;
        }
        Ok(piece_rows)
    }
}

fn target(mapping: &RelationMapping, by: FoundBy, rows: &RowSet) -> Target {
    if by == FoundBy::Place {
        let is_known = |place: &usize| {
            rows.rows().all(|row| matches!(row[mapping.width() + place], Cell::Value(_)))
        };
        return Target::Place(mapping.pruning_keys().into_iter().filter(is_known).collect());
    }
    key_range::condition_if_dense(mapping, rows).map_or(Target::Key, Target::KeyInRange)
}
