//! Brings the copied blocks of a table from their snapshot to a new one, in one transaction.
//!
//! The rows whose keys changed between the two are fetched again if they are now in a copied block, and
//! replace the target's. The rows of those blocks are then counted on both servers, which also finds a
//! target table that someone has emptied meanwhile.

use pgmi_core::model::blocks::BlockRange;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql::{self, ident, literal};
use pgmi_core::model::tally::Growth;
use pgmi_core::sql::is_exact;
use pgmi_core::tables::resume::Unresumable;
use pgmi_wire::{Cell, Change, Operation};

use super::chunk::{self, Selection};
use super::job::CopyJob;
use super::row_source::RowSource;
use crate::apply::queued_changes;
use crate::pg::Connection;
use crate::source::Snapshot;
use crate::store::queue::{self, QueueKey};
use crate::store::table_sync::{self, TableSync};
use crate::target::replacement::Replacement;
use crate::target::{ChangedKeys, Expect, Writer};
use crate::telemetry::crash_point;

pub struct ResumeRepair<'a> {
    pub job: &'a CopyJob,
    pub saved: &'a TableSync,
    pub control: &'a mut Connection,
    pub source: &'a mut Connection,
    pub rows: &'a mut RowSource,
}

impl ResumeRepair<'_> {
    /// The queue must have reached the job's snapshot. Returns how many rows the target then has. An
    /// `Unresumable` is a fatal error.
    pub fn run(mut self, writer: &mut Writer) -> Result<u64> {
        let job = self.job;
        let slot = self.job.setup.slot();
        let rows = job.write(writer, |writer| {
            self.replace_changed_rows(writer)?;
            let rows = self.count(writer)?;
            job.count_rows(Growth::to(rows), writer)?;
            let sync = job.new_sync();
            writer.queue_query(table_sync::update(slot, &sync), Expect::Anything)?;
            let applied = queue::removal_before(slot, &[job.attempt.oid()], sync.snapshot_lsn);
            writer.queue_query(applied, Expect::Anything)?;
            crash_point("before-commit-repair");
            Ok(rows)
        })?;
        crash_point("after-repair");
        Ok(rows)
    }

    fn replace_changed_rows(&mut self, writer: &mut Writer) -> Result<()> {
        let job = self.job;
        let mut key = Vec::new();
        let mut keys = None;
        let since = self.saved.snapshot_lsn;
        let until = job.snapshot().lsn;
        let mut last = QueueKey::default();
        while last.lsn < until {
            job.attempt.check()?;
            let reading = queue::read(self.control, job.setup.slot(), job.attempt.oid(), last)?;
            for row in reading.iter() {
                let frames;
                (last, frames) = row?;
                let commits = queued_changes(frames)?.into_iter();
                let between = commits.filter(|(commit, _)| (since..until).contains(&commit.lsn));
                for change in between.flat_map(|(_, changes)| changes) {
                    let keys = match &mut keys {
                        Some(keys) => keys,
                        none => {
                            key = self.key()?;
                            none.insert(ChangedKeys::create(&job.mapping, &key, writer)?)
                        }
                    };
                    self.add_keys(&change, &key, keys, writer)?;
                }
            }
            if !reading.is_full() {
                break;
            }
        }
        let Some(keys) = keys else { return Ok(()) };
        keys.open_lists(&job.setup.encoding, writer)?;
        let mut replacement = Replacement::begin(&job.mapping, Some(key.clone()), writer)?;
        while let Some(lists) = keys.next_list(writer)? {
            job.attempt.check()?;
            let condition =
                format!("{} AND {}", self.has_key_in(&key, &lists), self.is_in_copied_block());
            self.rows.start(vec![
                Selection { job, relation: job.attempt.oid(), condition }.row_query(),
            ])?;
            chunk::receive(job, self.rows, |rows| {
                job.count_copied(&rows);
                replacement.stage(&rows, writer)
            })?;
            self.rows.finish()?;
        }
        replacement.lock(writer)?;
        replacement.compare(&keys.condition(), writer)?;
        // The stream has named each of these keys, so their rows are pgmi's.
        replacement.write(true, writer)
    }

    /// The indexes of the key's columns, if their values are the same on both servers.
    fn key(&mut self) -> Result<Vec<usize>> {
        let table = &self.job.plan.table;
        let mapping = &self.job.mapping;
        let is_alike = |&at: &usize| {
            let target = mapping.column(at);
            target.type_name == table.columns[at].type_name
                && target.type_info.is_portable
                && !mapping.table.is_computed(&target.name)
                && (mapping.table.dialect.compares_text_in_writes() || is_exact(target))
        };
        let key = table.unique_key(self.source)?.filter(|key| key.iter().all(is_alike));
        key.ok_or_else(|| Error::fatal(Unresumable::NoKey))
    }

    /// Adds the old and the new key of each row.
    fn add_keys(
        &self,
        change: &Change,
        key: &[usize],
        keys: &ChangedKeys,
        writer: &mut Writer,
    ) -> Result<()> {
        let no_key = || Error::fatal(Unresumable::NoKey);
        let [relation] = change.relations() else { return Err(no_key()) };
        let mut new_cells = Vec::new();
        let mut old_cells = Vec::new();
        for wanted in key.iter().map(|&at| &self.job.mapping.relation.columns[at]) {
            let is_it = |column: &pgmi_wire::Column| {
                column.name == wanted.name && column.type_name == wanted.type_name
            };
            new_cells.push(relation.columns.iter().position(is_it).ok_or_else(no_key)?);
            old_cells.push(relation.key_columns().position(is_it));
        }
        let changes = change.decode()?;
        let mut found = Vec::new();
        for (operation, row) in changes.iter() {
            let cells: Vec<Cell> = row.cells().collect();
            let width = if operation == Operation::Delete { 0 } else { relation.columns.len() };
            let (new, old) = cells.split_at_checked(width).ok_or_else(no_key)?;
            let new = new_cells.iter().map(|&at| new.get(at).copied().unwrap_or(Cell::Unchanged));
            let old = old_cells.iter().map(|at| match (operation, at.and_then(|at| old.get(at))) {
                (Operation::Insert, _) => Cell::Unchanged,
                (_, cell) => cell.copied().unwrap_or(Cell::Null),
            });
            let or = |(cell, other)| if cell == Cell::Unchanged { other } else { cell };
            let pairs = new.zip(old);
            found.extend(pairs.clone().map(or));
            if pairs.clone().any(|(new, old)| or((new, old)) != or((old, new))) {
                found.extend(pairs.map(|(new, old)| or((old, new))));
            }
        }
        if !found.iter().all(|cell| matches!(cell, Cell::Value(_))) {
            return Err(no_key());
        }
        keys.add(&found, relation.text, writer)
    }

    /// The key's own equality lets the source use its index. The text leaves only identical keys.
    fn has_key_in(&self, key: &[usize], lists: &[String]) -> String {
        let columns = || key.iter().map(|&at| &self.job.plan.table.columns[at]);
        let stored = sql::list(columns().map(|column| ident(&column.name)));
        let sent = sql::list(
            columns().enumerate().map(|(at, column)| format!("u.k{at}::{}", column.type_name)),
        );
        let arrays = lists.iter().map(|list| {
            format!(
                "pg_catalog.unnest(pg_catalog.convert_from(pg_catalog.decode({}, 'base64'), {})::text[])",
                literal(list),
                literal(&self.job.setup.encoding)
            )
        });
        format!(
            "({stored}, ROW({stored})::text COLLATE \"C\") IN \
             (SELECT {sent}, ROW({sent})::text FROM ROWS FROM ({}) AS u ({}))",
            sql::list(arrays),
            sql::list((0..key.len()).map(|at| format!("k{at}")))
        )
    }

    fn is_in_copied_block(&self) -> String {
        let root = self.job.attempt.oid();
        let copied = &self.saved.copied;
        // A partition's OID and a block's number make one number, so that any list is one search.
        let is_by_partition = copied.iter().any(|range| range.relation != root);
        let range = |range: &BlockRange| {
            let base = if is_by_partition { u64::from(range.relation.0) << 32 } else { 0 };
            format!("{},{}", base + u64::from(range.first), base + u64::from(range.end))
        };
        let base =
            if is_by_partition { "tableoid::int8::numeric * 4294967296::numeric + " } else { "" };
        // A number is in one of the ranges if an odd count of their bounds is not above it.
        format!(
            "pg_catalog.mod(pg_catalog.width_bucket({base}(ctid::text::point)[0]::numeric, '{{{}}}'::numeric[]), 2) = 1",
            sql::join(copied.iter().map(range), ",")
        )
    }

    fn count(&mut self, writer: &mut Writer) -> Result<u64> {
        let job = self.job;
        let begin = job.snapshot().begin_statements().join("; ");
        let user_path = settings::user_search_path(Scope::Transaction);
        let counts = self.saved.copied.iter().map(|range| {
            let rows =
                Selection { job, relation: range.relation, condition: range.condition() }.rows();
            format!("{begin}; SELECT {user_path}; SELECT pg_catalog.count(*) FROM {rows}; COMMIT")
        });
        self.source.start(&sql::join(counts, "; "))?;
        writer.plan_freely(&job.mapping.table)?;
        let on_target = format!("SELECT pg_catalog.count(*) FROM {}", job.mapping.table.own_rows());
        let on_target: u64 = writer.connection()?.query(&on_target)?.get(0)?;
        let replies = self.source.replies().map_err(Snapshot::explain)?;
        let counts = replies.chunks(5).filter_map(|replies| replies.get(3));
        let on_source = counts.map(|reply| reply.get::<u64>(0)).sum::<Result<u64>>()?;
        if on_source != on_target {
            return Err(Error::fatal(Unresumable::CountsDiffer { on_source, on_target }));
        }
        Ok(on_target)
    }
}
