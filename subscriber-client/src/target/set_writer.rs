//! Sending the statements for sets of rows, and reading what the lookups among them find.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::sql::set_lookups::{self, Candidates, Holders};
use pgmi_core::sql::{
    Merge, OtherUnique, RelationMapping, RowSet, RowStatement, RowVersionId, SetRules,
    SetStatement, SetWrite, Target, UniqueExpression, key_range,
};
use pgmi_wire::{Cell, Rows};
use rustc_hash::{FxHashMap, FxHashSet};

use super::dialect::sets;
use super::pipeline::{Expect, SetKind};
use super::set_sender::{self, Answer, MAX_PARAMETERS};
use super::writer::Writer;
use super::{inserts, rows, upsert};

/// For each row, the executor visits every partition of the plan. So a set for many is cut into pieces
/// that each have about this many partitions, and at least this many rows.
const PARTITIONS_PER_PIECE: usize = 32;
const MIN_PIECE_ROWS: usize = 64;

const JOIN_BY_HASH: &str = "SELECT pg_catalog.set_config('enable_hashjoin', 'on', true), \
    pg_catalog.set_config('enable_nestloop', 'off', true), pg_catalog.set_config('work_mem', '32MB', true)";
const JOIN_BY_LOOKUP: &str = "SELECT pg_catalog.set_config('enable_hashjoin', 'off', true), \
    pg_catalog.set_config('enable_nestloop', 'on', true)";
/// Room to hash a set's values.
const BEGIN_MATCHING: &str = "SELECT pg_catalog.set_config('work_mem', '32MB', true)";

/// How the rows of a set of updates or deletes are found.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum FoundBy {
    Key,
    /// By the version id in each row's note.
    RowVersionId,
}

/// Queues deletes that must each find a row of their own.
pub fn delete_set(
    writer: &mut Writer,
    mapping: &RelationMapping,
    by: FoundBy,
    rows: &RowSet,
) -> Result<()> {
    if by == FoundBy::Key && rows.rows().len() < mapping.min_set_rows() {
        return set_sender::write_each(writer, mapping, RowStatement::Delete, rows);
    }
    if by == FoundBy::RowVersionId && !mapping.table.dialect.joins_on_row_versions() {
        return sets::delete_from_shards(writer, mapping, rows);
    }
    write_set(writer, mapping, SetWrite::Delete(target(mapping, by, rows)), rows)
}

/// Queues updates that must each find a row of their own. They have the same unchanged cells.
pub fn update_set(
    writer: &mut Writer,
    mapping: &RelationMapping,
    by: FoundBy,
    changes_key: bool,
    rows: &RowSet,
) -> Result<()> {
    if by == FoundBy::RowVersionId && !mapping.table.dialect.joins_on_row_versions()
        || changes_key && !mapping.table.dialect.replaces_rows_in_one_statement()
    {
        return delete_and_insert(writer, mapping, by, rows);
    }
    let is_replaced =
        changes_key && mapping.keys.iter().any(|&at| mapping.column(at).is_always_identity);
    let target = target(mapping, by, rows);
    let count = rows.rows().len();
    if target == Target::Key
        && !changes_key
        && upsert::suits_upsert(writer, mapping, count, 0)
        && rows.rows().take(1).all(|row| mapping.unchanged_cells(row).is_empty())
    {
        return upsert::upsert_set(writer, mapping, rows, count);
    }
    if by == FoundBy::Key && (count < mapping.min_set_rows() || is_replaced) {
        return update_each(writer, mapping, changes_key, rows);
    }
    write_set(writer, mapping, SetWrite::Update { target, changes_key }, rows)
}

/// For each row of the set, the target's row with its old key.
pub fn find_keys(
    writer: &mut Writer,
    mapping: &RelationMapping,
    rows: &RowSet,
) -> Result<Vec<Vec<RowVersionId>>> {
    let statement = set_lookups::find_keys(mapping);
    find(writer, mapping, Some(SetKind::FindKeys), &statement, &rows.rows().collect::<Vec<_>>())
}

/// Queues a statement that fails if the target has a row with one of these old keys.
pub fn expect_no_keys(writer: &mut Writer, mapping: &RelationMapping, rows: &RowSet) -> Result<()> {
    let statement = set_lookups::find_keys(mapping);
    let rows = rows.rows().collect::<Vec<_>>();
    set_sender::send_set(
        writer,
        mapping,
        Some(SetKind::FindKeys),
        &statement,
        &rows,
        Answer::Nothing,
    )
    .map(drop)
}

/// For each row of the set, the target's row that has its new entry in the index.
pub fn find_holders(
    writer: &mut Writer,
    mapping: &RelationMapping,
    unique: &OtherUnique,
    rows: &RowSet,
) -> Result<Vec<Vec<RowVersionId>>> {
    let (kind, statement) = holders_statement(writer, mapping, unique, Holders::All)?;
    find(writer, mapping, Some(kind), &statement, &rows.rows().collect::<Vec<_>>())
}

/// Queues a statement that fails if another row than the one with its old key has that entry.
pub fn expect_no_holders(
    writer: &mut Writer,
    mapping: &RelationMapping,
    unique: &OtherUnique,
    rows: &RowSet,
) -> Result<()> {
    let (kind, statement) = holders_statement(writer, mapping, unique, Holders::OtherThanOwn)?;
    let rows: Vec<&[Cell]> = rows.rows().collect();
    set_sender::send_set(writer, mapping, Some(kind), &statement, &rows, Answer::Nothing).map(drop)
}

/// For each row of the set, up to `wanted` rows of the target that are identical to its old one.
pub fn find_identical(
    writer: &mut Writer,
    mapping: &RelationMapping,
    rules: &SetRules,
    set: &RowSet,
    wanted: &[usize],
) -> Result<Vec<Vec<RowVersionId>>> {
    let rows: Vec<&[Cell]> = set.rows().collect();
    let candidates = Candidates::choose(mapping, &rules.identifying, &rows);
    let pruning = mapping.pruning_keys();
    let searched: Vec<usize> = match &candidates {
        Candidates::Indexed(keys) => {
            keys.iter().map(|(key_number, _)| *key_number).chain(pruning.iter().copied()).collect()
        }
        Candidates::Scanned(_) => Vec::new(),
    };
    let how = if searched.is_empty() { "one scan" } else { "an index" };
    log::debug!("finding {} rows of {} by {how}", rows.len(), mapping.table.name);
    let mut by_nulls: FxHashMap<Vec<bool>, Vec<usize>> = FxHashMap::default();
    for (at, row) in rows.iter().enumerate() {
        let nulls =
            searched.iter().map(|key_number| row[mapping.width() + key_number] == Cell::Null);
        by_nulls.entry(nulls.collect()).or_default().push(at);
    }
    let mut found = vec![Vec::new(); rows.len()];
    writer.queue(BEGIN_MATCHING)?;
    let most_rows = if mapping.takes_arrays() {
        usize::MAX
    } else {
        MAX_PARAMETERS / (rules.identifying.len() + 1)
    };
    for members in by_nulls.values().flat_map(|members| members.chunks(most_rows)) {
        let mut seen = FxHashSet::default();
        let note = |&at: &usize| {
            let values: Vec<Cell> =
                searched.iter().map(|key_number| rows[at][mapping.width() + key_number]).collect();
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
        let version_ids =
            find(writer, mapping, None, &statement, &noted.rows().collect::<Vec<_>>())?;
        for (&at, mut version_ids) in members.iter().zip(version_ids) {
            // Two values that differ can be equal in the index, and then find the same rows.
            let mut seen = FxHashSet::default();
            if version_ids.len() > 1 {
                version_ids.retain(|version_id| seen.insert(version_id.clone()));
            }
            found[at] = version_ids;
        }
    }
    Ok(found)
}

fn holders_statement(
    writer: &mut Writer,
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
            deparsed = writer.unique_expressions(mapping)?;
            deparsed.of(index).ok_or_else(|| mapping.table.changed())?
        }
    };
    let statement = set_lookups::find_holders(mapping, expression, &unique.cells, holders);
    Ok((SetKind::FindHolders(unique.index, holders), statement))
}

/// A statement is cheaper to plan without the key among its assignments.
fn update_each(
    writer: &mut Writer,
    mapping: &RelationMapping,
    changes_key: bool,
    rows: &RowSet,
) -> Result<()> {
    let is_kept = |&cell: &usize| !changes_key && mapping.is_kept_with_key(cell);
    let kept: Vec<usize> = mapping.keys.iter().copied().filter(is_kept).collect();
    rows.rows().try_for_each(|row| {
        let mut row = row.to_vec();
        kept.iter().for_each(|&cell| row[cell] = Cell::Unchanged);
        rows::queue_row(writer, mapping, RowStatement::Update, &row, Expect::Rows(1))
    })
}

fn write_set(
    writer: &mut Writer,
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
    set_sender::wait_before(writer, rows.len())?;
    if let Some(merge) = Merge::of(mapping, &write, &rows) {
        return sets::merge_into_shards(writer, mapping, &merge, &rows);
    }
    let is_hashed = matches!(target, Some(Target::KeyInRange(_)));
    let pieces = mapping.table.family.len() / PARTITIONS_PER_PIECE;
    if target.is_some()
        && !is_hashed
        && pieces > 1
        && let Some(key_number) = key_range::sort_by_partition(mapping, &mut rows)
    {
        let statement = write.statement(mapping, first, Some(key_number));
        return (rows.chunks(rows.len().div_ceil(pieces).max(MIN_PIECE_ROWS))).try_for_each(
            |piece| {
                set_sender::send_set(writer, mapping, None, &statement, piece, Answer::EveryRow)
                    .map(drop)
            },
        );
    }
    let statement = write.statement(mapping, first, None);
    if !is_hashed {
        return set_sender::send_set(
            writer,
            mapping,
            Some(SetKind::Write(write)),
            &statement,
            &rows,
            Answer::EveryRow,
        )
        .map(drop);
    }
    writer.queue(JOIN_BY_HASH)?;
    set_sender::send_set(writer, mapping, None, &statement, &rows, Answer::EveryRow)?;
    writer.queue(JOIN_BY_LOOKUP)
}

fn find(
    writer: &mut Writer,
    mapping: &RelationMapping,
    kind: Option<SetKind>,
    statement: &SetStatement,
    rows: &[&[Cell]],
) -> Result<Vec<Vec<RowVersionId>>> {
    let piece_rows =
        set_sender::send_set(writer, mapping, kind, statement, rows, Answer::VersionIds)?;
    let mut found = vec![Vec::new(); rows.len()];
    for (piece, reply) in
        writer.pipeline().take_kept()?.iter().enumerate().filter(|(_, r)| r.rows > 0)
    {
        for entry in reply.get::<String>(0)?.split(';') {
            let (version_ids, version_id) = (entry.split_once(' '))
                .and_then(|(n, version_id)| {
                    Some((
                        found.get_mut(piece * piece_rows + n.parse::<usize>().ok()?)?,
                        version_id,
                    ))
                })
                .ok_or_else(|| Error::unexpected(entry))?;
            version_ids.push(RowVersionId(version_id.to_owned()));
        }
    }
    Ok(found)
}

/// Writes updates that no UPDATE could, such as those that move rows to other shards. They have the same unchanged cells.
pub(super) fn delete_and_insert(
    writer: &mut Writer,
    mapping: &RelationMapping,
    by: FoundBy,
    rows: &RowSet,
) -> Result<()> {
    let has_whole_rows = mapping.rules.as_ref().is_some_and(|rules| rules.sends_whole_rows)
        && rows.rows().next().is_some_and(|row| mapping.unchanged_cells(row).is_empty());
    if !has_whole_rows {
        return set_sender::write_each(writer, mapping, RowStatement::Update, rows);
    }
    delete_set(writer, mapping, by, rows)?;
    let mut inserts = Rows::default();
    rows.rows().for_each(|row| inserts.push_cells(row[..mapping.width()].iter().copied()));
    inserts::insert(writer, mapping, &inserts)
}

fn target(mapping: &RelationMapping, by: FoundBy, rows: &RowSet) -> Target {
    if by == FoundBy::RowVersionId {
        let is_known = |key_number: &usize| {
            rows.rows().all(|row| matches!(row[mapping.width() + key_number], Cell::Value(_)))
        };
        return Target::RowVersionId(mapping.pruning_keys().into_iter().filter(is_known).collect());
    }
    key_range::condition_if_dense(mapping, rows).map_or(Target::Key, Target::KeyInRange)
}
