//! Copies the tables that wait for it, in chunks that run side by side.

use std::cmp::Reverse;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use indicatif::HumanCount;

use super::chunk::{Chunk, Reader};
use super::plan::{self, Size};
use super::{indexes, mapping_for_copy, reset};
use crate::model::error::{Error, Result, SqlState, joined};
use crate::model::oid::SourceOid;
use crate::model::options::RunOptions;
use crate::model::table::{TableRecord, TableState};
use crate::pg::settings::{self, Scope};
use crate::pg::{Connection, Server};
use crate::schema::mismatch;
use crate::source::{PublishedTables, RowFilters, Snapshot, SourceInfo, SourceTable};
use crate::store::deferred::{self, Stage};
use crate::store::{TargetSession, tables};
use crate::target::{Catalog, NotValid, RelationMapping, Writer};
use crate::telemetry::Metrics;
use crate::telemetry::failpoint::crash_point;

/// How long a failed or interrupted copy may take to put indexes back.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Copier<'a> {
    pub source: &'a Server,
    pub target_session: &'a TargetSession,
    pub options: &'a RunOptions,
    pub info: &'a SourceInfo,
    pub published: &'a PublishedTables,
    pub snapshot: &'a Snapshot,
    pub encoding: &'a str,
    pub metrics: &'a Metrics,
    /// Set once a table's copy has finished.
    pub has_copied_any: AtomicBool,
}

struct Job<'a> {
    table: &'a SourceTable,
    mapping: RelationMapping,
    size: Size,
    /// A table that is copied again may have readers who need its indexes.
    is_first_copy: bool,
    has_not_valid: bool,
    chunks: Vec<Chunk<'a>>,
    chunks_left: AtomicUsize,
    rows: AtomicU64,
}

impl<'a> Copier<'a> {
    /// Each table is recorded as done when its last chunk has committed. After an error, the
    /// target's connections are of no more use.
    pub fn copy(
        &self,
        records: &[TableRecord],
        catalog: &mut Catalog,
        mut source: Connection,
        control: &mut Connection,
        writer: &mut Writer,
    ) -> Result<()> {
        let slot = &self.target_session.slot;
        let waiting: Vec<&TableRecord> =
            records.iter().filter(|record| record.awaits_copy()).collect();
        let jobs = self.plan(&waiting, catalog, &mut source, control)?;
        reset::empty(waiting.iter().copied(), catalog, slot, control, writer)?;
        tables::mark_copying(
            control,
            slot,
            &waiting.iter().map(|record| record.oid()).collect::<Vec<SourceOid>>(),
        )?;
        if self.info.export_schema.is_none() {
            log::warn!(
                "the source has no pgmi_output extension, so tables cross as plain binary COPY, uncompressed; \
                 to compress them, run there: CREATE EXTENSION pgmi_output;"
            );
        }
        log::info!("copying {} table(s) as of {}", jobs.len(), self.snapshot.lsn);
        let estimate: f64 = jobs.iter().map(|job| job.size.rows).sum();
        self.metrics.expect_copy_of(estimate as u64);
        let mut has_dropped_any = false;
        let outcome = (jobs.iter().filter(|job| job.chunks.len() > 1 && job.is_first_copy))
            .try_for_each(|job| {
                has_dropped_any |= indexes::drop_for_load(&job.mapping, slot, control)?;
                Ok(())
            })
            .and_then(|()| self.run(&jobs, source));
        self.metrics.end_copy();
        if outcome.is_err() && has_dropped_any {
            self.restore_indexes(catalog, control, writer);
        }
        // Their indexes may be new.
        jobs.iter().for_each(|job| catalog.forget(job.mapping.table.oid));
        outcome
    }

    /// The largest table comes first.
    fn plan(
        &self,
        waiting: &[&TableRecord],
        catalog: &mut Catalog,
        source: &mut Connection,
        control: &mut Connection,
    ) -> Result<Vec<Job<'a>>> {
        let by_oid = self.published.by_oid();
        let (records, tables): (Vec<&TableRecord>, Vec<&SourceTable>) = waiting
            .iter()
            .filter_map(|&record| Some((record, *by_oid.get(&record.oid())?)))
            .unzip();
        let sizes = plan::measure(&tables, self.published, self.snapshot, source)?;
        let filters = RowFilters::read_now(&tables, source)?;
        catalog.load(control, records.iter().filter_map(|record| record.target))?;
        let mut jobs = Vec::new();
        for (record, table) in records.into_iter().zip(tables) {
            let Some(target) = record.target.and_then(|oid| catalog.get(oid)) else {
                return Err(mismatch::missing_table(
                    &table.relation(&self.published.types),
                    control,
                ));
            };
            let mapping = mapping_for_copy(table, &self.published.types, target)?;
            let size = sizes.get(&table.oid()).copied().unwrap_or_default();
            let filter = filters.condition(table)?;
            let has_not_valid = !NotValid::of_unlocked(target, control)?.is_empty();
            // A constraint is dropped for one transaction, which therefore loads the whole table.
            let workers = if has_not_valid { 1 } else { self.workers() };
            let chunk = |pages| Chunk {
                table,
                filter: filter.clone(),
                is_text: mapping.relation.text,
                pages,
            };
            let chunks: Vec<Chunk> = size.split(workers).into_iter().map(chunk).collect();
            jobs.push(Job {
                table,
                mapping,
                size,
                is_first_copy: matches!(
                    record.state,
                    TableState::New | TableState::Copying { previous_copy: None }
                ),
                has_not_valid,
                chunks_left: chunks.len().into(),
                chunks,
                rows: 0.into(),
            });
        }
        jobs.sort_by_key(|job| Reverse(job.size.pages));
        Ok(jobs)
    }

    fn restore_indexes(
        &self,
        catalog: &mut Catalog,
        control: &mut Connection,
        writer: &mut Writer,
    ) {
        let mut restore = || {
            writer.connection()?.limit_to(RESTORE_TIMEOUT);
            control.limit_to(RESTORE_TIMEOUT);
            reset::restore_indexes(catalog, &self.target_session.slot, control, writer)
        };
        if let Err(error) = restore() {
            log::warn!(
                "the indexes that were dropped for the load come back with the next pgmi run or pgmi drop: {error}"
            );
        }
    }

    fn workers(&self) -> usize {
        self.options.subscription.copy_jobs.max(1)
    }

    /// `spare` is an open connection to the source, for the first worker.
    fn run(&self, jobs: &[Job], spare: Connection) -> Result<()> {
        let chunks: Vec<(&Job, &Chunk)> =
            jobs.iter().flat_map(|job| job.chunks.iter().map(move |chunk| (job, chunk))).collect();
        let (next, failed) = (AtomicUsize::new(0), self.target_session.target.interrupt.child());
        let (source, target_session) =
            (self.source.interrupted_by(&failed), self.target_session.interrupted_by(&failed));
        // Plain COPY sends text in the connection's encoding, which must then be the source's own.
        let mut spare =
            Some(spare).filter(|_| self.info.export_schema.is_some() || self.encoding == "UTF8");
        // Tables can share a constraint, through a domain or a parent.
        let dropping_constraints = Mutex::new(());
        let work = |spare: Option<Connection>| {
            let mut source = match spare {
                Some(spare) => spare,
                None if self.info.export_schema.is_some() => source.connect()?,
                None => source.connect_for_rows(self.encoding)?,
            };
            source.interrupt_by(&failed);
            let mut writer = Writer::connect(&target_session, self.encoding)?;
            let mut control = target_session.connect()?;
            while let Some((job, chunk)) = chunks.get(next.fetch_add(1, SeqCst)) {
                let _turn =
                    if job.has_not_valid { Some(dropping_constraints.lock()) } else { None };
                let copied = self.copy_chunk(job, chunk, &mut source, &mut writer).and_then(|()| {
                    let was_last = job.chunks_left.fetch_sub(1, SeqCst) == 1;
                    if was_last { self.finish(job, &mut control) } else { Ok(()) }
                });
                copied.map_err(|error| error.context(format!("cannot copy {}", job.table.name)))?;
            }
            Ok(())
        };
        let errors: Vec<Error> = thread::scope(|scope| {
            let (work, failed) = (&work, &failed);
            let workers: Vec<_> = (0..self.workers().min(chunks.len()))
                .map(|_| spare.take())
                .map(|spare| scope.spawn(move || work(spare).inspect_err(|_| failed.raise())))
                .collect();
            workers.into_iter().filter_map(|worker| joined(worker.join()).err()).collect()
        });
        // The worker that failed has interrupted the others.
        errors.into_iter().min_by_key(Error::is_interrupted).map_or(Ok(()), Err)
    }

    fn copy_chunk(
        &self,
        job: &Job,
        chunk: &Chunk,
        source: &mut Connection,
        writer: &mut Writer,
    ) -> Result<()> {
        let reader = Reader {
            snapshot: self.snapshot,
            export_schema: self.info.export_schema.as_deref(),
            compression: self.options.compression,
            metrics: self.metrics,
        };
        writer.queue("BEGIN")?;
        let table = &job.mapping.table;
        let constraints =
            if job.has_not_valid { NotValid::of(table, writer.connection()?)? } else { Vec::new() };
        let (dropped, kept): (Vec<NotValid>, Vec<NotValid>) =
            constraints.into_iter().partition(NotValid::can_be_dropped);
        let user = writer.connection()?.user();
        for constraint in &dropped {
            writer.alter(constraint, NotValid::drop)?;
        }
        thread::scope(|scope| {
            let (sender, batches) = crossbeam_channel::bounded(1);
            let reading = scope.spawn(move || {
                reader
                    .read(chunk, source, |rows| sender.send(rows).map_err(|_| Error::interrupted()))
            });
            for rows in batches {
                writer.insert(&job.mapping, &rows)?;
                job.rows.fetch_add(rows.len() as u64, SeqCst);
                self.metrics.copied_rows.inc_by(rows.len() as u64);
                self.metrics.row_bytes.inc_by(rows.copy_tuples().len() as u64);
            }
            joined(reading.join())?;
            for constraint in &dropped {
                writer.alter(constraint, NotValid::restore)?;
            }
            writer.commit_copy()
        })
        .map_err(|error| {
            if let Some(constraint) = kept.iter().find(|constraint| constraint.raised(&error)) {
                return constraint.refusal(table, &user);
            }
            match mismatch::hint_for_row(&job.mapping, &error, &[]) {
                Some(hint) => error.with_hint(hint),
                None => error,
            }
        })?;
        crash_point("after-copy-chunk");
        Ok(())
    }

    fn finish(&self, job: &Job, control: &mut Connection) -> Result<()> {
        let (table, slot) = (job.table, &self.target_session.slot);
        let fix = "correct the source's rows, or drop that index on the target, and run again";
        deferred::run(control, slot, Stage::DroppedIndex(table.oid()))
            .map_err(|error| error.hint_for(SqlState::UNIQUE_VIOLATION, fix))?;
        // ANALYZE computes the expressions of indexes.
        let settings = settings::user_settings(Scope::Transaction);
        control.execute(&format!("{settings}; ANALYZE {}", job.mapping.table.name.quoted()))?;
        tables::mark_copied(control, slot, table.oid(), self.snapshot.lsn)?;
        self.has_copied_any.store(true, SeqCst);
        self.metrics.copied_tables.inc();
        log::info!("copied {}: {} rows", table.name, HumanCount(job.rows.load(SeqCst)));
        if self.options.subscription.copy_schema {
            deferred::run(control, slot, Stage::TableCopied(table.oid()))?;
        }
        Ok(())
    }
}
