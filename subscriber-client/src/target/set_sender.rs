//! Sending one statement for a set of rows, as arrays or as a list of VALUES.

use std::sync::Arc;

use pgmi_core::model::error::Result;
use pgmi_core::model::settings::ValueSetting;
use pgmi_core::sql::{
    CountCheck, RelationMapping, RowSet, RowStatement, SetStatement, SetWrite, values,
};
use pgmi_wire::Cell;

use super::pipeline::{Expect, SetKind, StatementKey};
use super::rows;
use super::writer::Writer;

/// The protocol's limit.
pub(super) const MAX_PARAMETERS: usize = 65_535;

/// A list of VALUES with this many rows is prepared once, and takes a set piece by piece.
const VALUES_ROWS: usize = 256;

/// Before a set of this size, the writer waits for what it has sent to a near target, to learn of a failure early.
const LARGE_SET_ROWS: usize = 1024;

const PLAIN_SCANS: &str = "SELECT pg_catalog.set_config('enable_sort', 'off', true), \
    pg_catalog.set_config('enable_bitmapscan', 'off', true)";

const ANY_SCANS: &str = "SELECT pg_catalog.set_config('enable_sort', NULL, true), \
    pg_catalog.set_config('enable_bitmapscan', NULL, true)";

/// What the target has to answer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Answer {
    Anything,
    EveryRow,
    OneRow,
    Nothing,
    VersionIds,
    /// For each row, whether it had an old version. This many at the start must have.
    OldVersions(usize),
}

/// With no `kind`, the statement is not kept. Returns how many rows each statement took.
pub(super) fn send_set(
    writer: &mut Writer,
    mapping: &RelationMapping,
    kind: Option<SetKind>,
    statement: &SetStatement,
    rows: &[&[Cell]],
    answer: Answer,
) -> Result<usize> {
    let Some(first) = rows.first() else { return Ok(0) };
    // Rows are compared as text, which must tell all values apart.
    let compares_text = kind.is_none() && answer == Answer::VersionIds;
    writer.prepare_with_settings(
        mapping,
        if compares_text { &ValueSetting::ALL } else { &mapping.fixed_settings },
    )?;
    let takes_arrays = statement.takes_arrays(mapping);
    let parameters = &statement.body.parameters;
    let piece_rows = if takes_arrays || compares_text || answer == Answer::OneRow {
        rows.len()
    } else {
        VALUES_ROWS.max(16 * mapping.min_set_rows()).min(MAX_PARAMETERS / parameters.len().max(1))
    };
    let check = match answer {
        _ if !statement.can_check_count() || !writer.leaves_counts_to_target(mapping) => {
            CountCheck::Any
        }
        Answer::EveryRow => CountCheck::EveryRow,
        Answer::OneRow => CountCheck::Exactly(1),
        Answer::Nothing => CountCheck::Exactly(0),
        _ => CountCheck::Any,
    };
    if statement.needs_plain_scans {
        writer.queue(PLAIN_SCANS)?;
    }
    for piece in rows.chunks(piece_rows) {
        let build = || {
            if takes_arrays {
                statement.with_arrays(check)
            } else {
                statement.with_values(piece.len(), check)
            }
        };
        let name = match &kind {
            Some(kind) if takes_arrays || piece.len() == piece_rows => {
                let is_update = matches!(kind, SetKind::Write(SetWrite::Update { .. }));
                let unchanged = if is_update { mapping.unchanged_cells(first) } else { Vec::new() };
                let key = StatementKey::Set(mapping.id, kind.clone(), check, unchanged);
                writer.pipeline().prepare(key, || (build(), Vec::new()))?
            }
            _ => Arc::new(writer.pipeline().prepare_once(build())?),
        };
        let expect = match answer {
            _ if check != CountCheck::Any => Expect::Anything,
            Answer::Anything => Expect::Anything,
            Answer::EveryRow => Expect::Rows(piece.len() as u64),
            Answer::OneRow => Expect::Rows(1),
            Answer::Nothing => Expect::Rows(0),
            Answer::VersionIds => Expect::Kept,
            Answer::OldVersions(count) => Expect::Flags { set: count, clear: piece.len() - count },
        };
        let arrays =
            if takes_arrays { statement.arrays(piece.iter().copied()) } else { Vec::new() };
        let values: Vec<Option<&[u8]>> = if takes_arrays {
            arrays.iter().map(|array| Some(array.0.as_slice())).collect()
        } else {
            piece.iter().flat_map(|row| values(parameters, row)).collect()
        };
        writer.pipeline().send(&name.name, &values, !mapping.relation.text, expect)?;
        if let Some((feed, access)) = writer.pipeline().feed().zip(statement.access) {
            feed.push(mapping, access, piece.iter().copied());
        }
    }
    if statement.needs_plain_scans {
        writer.queue(ANY_SCANS)?;
    }
    Ok(piece_rows)
}

/// Comes before a set of this many rows is sent.
pub(super) fn wait_before(writer: &mut Writer, rows: usize) -> Result<()> {
    if rows >= LARGE_SET_ROWS && writer.distance().is_zero() {
        writer.finish().map(drop)
    } else {
        Ok(())
    }
}

pub(super) fn write_each(
    writer: &mut Writer,
    mapping: &RelationMapping,
    kind: RowStatement,
    rows: &RowSet,
) -> Result<()> {
    rows.rows().try_for_each(|row| rows::queue_row(writer, mapping, kind, row, Expect::Rows(1)))
}
