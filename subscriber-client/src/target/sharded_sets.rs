//! Sets for the tables of Citus, where those differ from the ones in `set_statements`.

use pgmi_wire::{Cell, Rows};

use super::pipeline::{Expect, UnexpectedRows};
use super::row_lookup::{Precision, is_exact};
use super::row_set::{RowSet, RowsFrom, SetStatement};
use super::set_statements::{SetWrite, Target};
use super::set_writer::{Answer, MAX_PARAMETERS};
use super::statements::{Builder, Kind};
use super::{Distribution, FoundBy, RelationMapping, Writer};
use crate::model::error::{Error, Result};
use crate::model::sql::{self, literal};
use crate::pg::bind;

/// Citus sends a smaller set whole to every shard, which then costs less than splitting it.
const MIN_MERGED_ROWS: usize = 400;

/// A set as a MERGE, whose rows Citus splits among the shards. It would also send all parameters to each shard,
/// and it refuses a function that reads them from elsewhere. So the target prints them as constants, by `store`.
pub(super) struct Merge {
    store: SetStatement,
    merge: String,
}

impl Merge {
    pub fn of(mapping: &RelationMapping, write: &SetWrite, rows: &[&[Cell]]) -> Option<Self> {
        // MERGE needs the distribution column's own type on both sides.
        let column = mapping.table.distribution_column()?;
        let is_plain = is_exact(column)
            && column.type_info.domains.is_empty()
            && mapping.distribution_key().is_some();
        let mut builder = Builder::for_set(
            mapping,
            rows.first().filter(|_| is_plain && rows.len() >= MIN_MERGED_ROWS)?,
        );
        let (action, conditions) = match write {
            SetWrite::Delete(Target::Key) => ("DELETE".to_owned(), Vec::new()),
            SetWrite::Update { target: Target::Key, changes_key: false } => {
                let (assignments, conditions) = builder.assignments(false);
                (
                    format!(
                        "UPDATE SET {}",
                        sql::list(Some(assignments).filter(|all| !all.is_empty())?)
                    ),
                    conditions,
                )
            }
            _ => return None,
        };
        let found =
            sql::join([builder.find_row(Precision::AsSent)].into_iter().chain(conditions), " AND ");
        let (types, table) = (builder.type_names()?, mapping.table.own_rows());
        let columns = types.iter().zip(1..).map(|(kind, at)| {
            format!("pg_catalog.unnest(%L::{}[]) AS c{at}", kind.replace('%', "%%"))
        });
        let arrays =
            types.iter().zip(1..).map(|(kind, at)| format!("pg_catalog.array_agg(c{at}::{kind})"));
        let store = format!(
            "SELECT pg_catalog.set_config('pgmi.set', pg_catalog.format({}, {}), true) IS NULL FROM s",
            literal(sql::list(columns)),
            sql::list(arrays)
        );
        let before =
            literal(format!("MERGE INTO {table} t USING (WITH s AS MATERIALIZED (SELECT "));
        // The source must name a table of Citus. By reading several shards, it also stays on the coordinator.
        let after = literal(format!(
            ") SELECT * FROM s WHERE NOT EXISTS (SELECT 1 FROM {table} WHERE ctid = '(0,0)'::tid)) AS s ON {found} WHEN MATCHED THEN {action}"
        ));
        let block = format!(
            "DECLARE count int8; BEGIN EXECUTE pg_catalog.concat({before}, pg_catalog.current_setting('pgmi.set'), {after}); \
             GET DIAGNOSTICS count = ROW_COUNT; PERFORM pg_catalog.set_config('pgmi.set', count::text, true); END"
        );
        Some(Self {
            store: builder.finish_set(store, RowsFrom::S),
            merge: format!("DO {}", literal(block)),
        })
    }
}

impl Writer {
    pub(super) fn merge_into_shards(
        &mut self,
        mapping: &RelationMapping,
        Merge { store, merge }: &Merge,
        rows: &[&[Cell]],
    ) -> Result<()> {
        let most = if store.takes_arrays(mapping) {
            usize::MAX
        } else {
            MAX_PARAMETERS / store.body.parameters.len()
        };
        log::debug!("merging {} rows into the shards of {}", rows.len(), mapping.table.name);
        rows.chunks(most).try_for_each(|piece| {
            self.send_set(mapping, None, store, piece, Answer::OneRow)?;
            self.queue_query(merge.into(), Expect::Anything)?;
            self.queue_query(
                bind!(
                    "SELECT WHERE pg_catalog.current_setting('pgmi.set') = $1::text",
                    piece.len()
                ),
                Expect::Rows(1),
            )
        })
    }

    /// Citus refuses a join on `ctid`, so the places are a condition.
    pub(super) fn delete_from_shards(
        &mut self,
        mapping: &RelationMapping,
        rows: &RowSet,
    ) -> Result<()> {
        let (table, count) = (&mapping.table, rows.rows().len());
        if count == 0 {
            return Ok(());
        }
        if !table.distribution.as_ref().is_some_and(Distribution::has_one_copy) {
            return Err(Error::fatal(UnexpectedRows));
        }
        let places = rows.rows().filter_map(|row| match row[mapping.note_cell()] {
            Cell::Value(place) => str::from_utf8(place).ok(),
            _ => None,
        });
        self.turn_to(mapping)?;
        let delete = format!("DELETE FROM {} t WHERE {}", table.own_rows(), table.is_at(places));
        self.queue_query(bind!(delete), Expect::Rows(count as u64))
    }

    /// For updates that may move rows to other shards. They have the same unchanged cells.
    pub(super) fn replace_in_shards(
        &mut self,
        mapping: &RelationMapping,
        by: FoundBy,
        rows: &RowSet,
    ) -> Result<()> {
        let has_whole_rows = mapping.rules.as_ref().is_some_and(|rules| rules.sends_whole_rows)
            && rows.rows().next().is_some_and(|row| mapping.unchanged_cells(row).is_empty());
        if !has_whole_rows {
            return self.write_each(mapping, Kind::Update, rows);
        }
        self.delete_set(mapping, by, rows)?;
        let mut inserts = Rows::default();
        rows.rows().for_each(|row| inserts.push_cells(row[..mapping.width()].iter().copied()));
        self.insert(mapping, &inserts)
    }
}
