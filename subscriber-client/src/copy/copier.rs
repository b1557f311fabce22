//! Copies the tables that wait for it, in parts that run side by side.

use std::cmp::Reverse;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use indicatif::HumanCount;
use rustc_hash::FxHashMap;

use super::part::{Part, Reader};
use super::plan::{self, Size};
use super::{indexes, reset, route_for_copy};
use crate::error::{Error, Result, Verdict, joined, sqlstate};
use crate::failpoint::crash_point;
use crate::load::{Catalog, Misfit, NotValid, Route, Writer};
use crate::pq::settings::{self, Scope};
use crate::pq::{Connection, Server};
use crate::settings::Settings;
use crate::source::{Listing, RowFilters, Snapshot, SourceTable, Survey};
use crate::sql::TableName;
use crate::state::Fence;
use crate::state::deferred::{self, Stage};
use crate::state::tables::{self, State, TableState};
use crate::watch::Metrics;

/// How long a failed or interrupted copy may take to put indexes back.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Copier<'a> {
    pub source: &'a Server,
    pub fence: &'a Fence,
    pub settings: &'a Settings,
    pub survey: &'a Survey,
    pub listing: &'a Listing,
    pub catalog: &'a Catalog,
    pub snapshot: &'a Snapshot,
    pub encoding: &'a str,
    pub metrics: &'a Metrics,
}

struct Job<'a> {
    table: &'a SourceTable,
    route: Route,
    size: Size,
    has_not_valid: bool,
    parts: Vec<Part<'a>>,
    parts_left: AtomicUsize,
    rows: AtomicU64,
}

impl Copier<'_> {
    /// Each table is recorded as done when its last part has committed. After an error, the
    /// target's connections are of no more use.
    pub fn copy(
        &self,
        states: &[TableState],
        mut source: Connection,
        control: &mut Connection,
        writer: &mut Writer,
    ) -> Result<()> {
        let slot = &self.fence.slot;
        let waiting: FxHashMap<&TableName, &TableState> = states
            .iter()
            .filter(|state| state.awaits_copy())
            .map(|state| (&state.name, state))
            .collect();
        let tables: Vec<&SourceTable> =
            self.listing.tables.iter().filter(|table| waiting.contains_key(&table.name)).collect();
        let jobs = self.plan(&tables, &mut source, control)?;
        reset::empty(states.iter(), self.catalog, slot, control, writer)?;
        tables::mark_copying(control, slot, waiting.keys().copied())?;
        if self.survey.export_schema.is_none() {
            log::warn!(
                "the source has no pgmi_output extension, so tables cross as plain binary COPY, uncompressed; \
                 to compress them, run there: CREATE EXTENSION pgmi_output;"
            );
        }
        log::info!("copying {} table(s) as of {}", jobs.len(), self.snapshot.lsn);
        let estimate: f64 = jobs.iter().map(|job| job.size.rows).sum();
        self.metrics.copy_estimate.set(self.metrics.copied_rows.get() + estimate as u64 + 1);
        // A table that is copied again may have readers who need its indexes.
        let is_first =
            |state: &&TableState| state.copy_lsn.is_none() && state.state != State::Stale;
        let mut is_any_aside = false;
        let outcome = (jobs.iter())
            .filter(|job| job.parts.len() > 1 && waiting.get(&job.table.name).is_some_and(is_first))
            .try_for_each(|job| {
                is_any_aside |= indexes::set_aside(&job.route, slot, control)?;
                Ok(())
            })
            .and_then(|()| self.run(&jobs, source));
        self.metrics.copy_estimate.set(0);
        if outcome.is_err() && is_any_aside {
            self.restore_indexes(control, writer);
        }
        outcome
    }

    /// The largest table comes first.
    fn plan<'a>(
        &self,
        tables: &[&'a SourceTable],
        source: &mut Connection,
        control: &mut Connection,
    ) -> Result<Vec<Job<'a>>> {
        let sizes = plan::measure(tables, self.listing, self.snapshot, source)?;
        let filters = RowFilters::read_now(tables, source)?;
        let mut jobs = Vec::new();
        for &table in tables {
            let Some(target) = self.catalog.get(&table.name) else {
                return Err(Misfit::missing_table(&table.relation(&self.listing.types), control));
            };
            let route = route_for_copy(table, &self.listing.types, target)?;
            let size = sizes.get(&table.fingerprint.oid).copied().unwrap_or_default();
            let filter = filters.condition(table)?;
            let part =
                |pages| Part { table, filter: filter.clone(), is_text: route.relation.text, pages };
            let has_not_valid = !NotValid::of_unlocked(target, control)?.is_empty();
            // A constraint is dropped for one transaction, which therefore loads the whole table.
            let workers = if has_not_valid { 1 } else { self.workers() };
            let parts: Vec<Part> = size.split(workers).into_iter().map(part).collect();
            jobs.push(Job {
                table,
                route,
                size,
                has_not_valid,
                parts_left: parts.len().into(),
                parts,
                rows: 0.into(),
            });
        }
        jobs.sort_by_key(|job| Reverse(job.size.pages));
        Ok(jobs)
    }

    fn restore_indexes(&self, control: &mut Connection, writer: &mut Writer) {
        let mut restore = || {
            writer.connection()?.wind_down(RESTORE_TIMEOUT);
            control.wind_down(RESTORE_TIMEOUT);
            reset::restore_indexes(self.catalog, &self.fence.slot, control, writer)
        };
        if let Err(error) = restore() {
            log::warn!(
                "the indexes that were set aside come back with the next pgmi run or pgmi drop: {error}"
            );
        }
    }

    fn workers(&self) -> usize {
        self.settings.remembered.copy_jobs.max(1)
    }

    fn run(&self, jobs: &[Job], spare: Connection) -> Result<()> {
        let parts: Vec<(&Job, &Part)> =
            jobs.iter().flat_map(|job| job.parts.iter().map(move |part| (job, part))).collect();
        let (next, failed) = (AtomicUsize::new(0), self.fence.target.interrupt.child());
        let (source, fence) =
            (self.source.interrupted_by(&failed), self.fence.interrupted_by(&failed));
        // Plain COPY sends text in the connection's encoding, which must then be the source's own.
        let mut spare =
            Some(spare).filter(|_| self.survey.export_schema.is_some() || self.encoding == "UTF8");
        // Tables can share a constraint, through a domain or a parent.
        let dropping_constraints = Mutex::new(());
        let work = |spare: Option<Connection>| {
            let mut source = match spare {
                Some(spare) => spare,
                None if self.survey.export_schema.is_some() => source.connect()?,
                None => source.connect_for_rows(self.encoding)?,
            };
            source.interrupt_by(&failed);
            let mut writer = Writer::connect(&fence, self.encoding)?;
            let mut control = fence.connect()?;
            while let Some((job, part)) = parts.get(next.fetch_add(1, SeqCst)) {
                let _turn = job.has_not_valid.then(|| dropping_constraints.lock());
                let copied = self.copy_part(job, part, &mut source, &mut writer).and_then(|()| {
                    let was_last = job.parts_left.fetch_sub(1, SeqCst) == 1;
                    if was_last { self.finish(job, &mut control) } else { Ok(()) }
                });
                copied.map_err(|error| {
                    error.while_doing(format!("cannot copy {}", job.table.name))
                })?;
            }
            Ok(())
        };
        let errors: Vec<Error> = thread::scope(|scope| {
            let (work, failed) = (&work, &failed);
            let workers: Vec<_> = (0..self.workers().min(parts.len()))
                .map(|_| spare.take())
                .map(|spare| scope.spawn(move || work(spare).inspect_err(|_| failed.raise())))
                .collect();
            workers.into_iter().filter_map(|worker| joined(worker.join()).err()).collect()
        });
        errors
            .into_iter()
            .min_by_key(|error| error.verdict() == Verdict::Interrupted)
            .map_or(Ok(()), Err)
    }

    fn copy_part(
        &self,
        job: &Job,
        part: &Part,
        source: &mut Connection,
        writer: &mut Writer,
    ) -> Result<()> {
        let reader = Reader {
            snapshot: self.snapshot,
            export_schema: self.survey.export_schema.as_deref(),
            compression: self.settings.compression,
            metrics: self.metrics,
        };
        writer.queue("BEGIN")?;
        let table = &job.route.table;
        let constraints =
            if job.has_not_valid { NotValid::of(table, writer.connection()?)? } else { Vec::new() };
        let (dropped, kept): (Vec<NotValid>, Vec<NotValid>) =
            constraints.into_iter().partition(NotValid::can_be_dropped);
        let user = writer.connection()?.user();
        for constraint in &dropped {
            writer.alter_constraint(constraint, NotValid::drop)?;
        }
        thread::scope(|scope| {
            let (sender, batches) = crossbeam_channel::bounded(1);
            let reading = scope.spawn(move || {
                reader.read(part, source, |rows| sender.send(rows).map_err(|_| Error::Interrupted))
            });
            for rows in batches {
                writer.insert(&job.route, &rows)?;
                job.rows.fetch_add(rows.len() as u64, SeqCst);
                self.metrics.copied_rows.inc_by(rows.len() as u64);
                self.metrics.row_bytes.inc_by(rows.copy_tuples().len() as u64);
            }
            joined(reading.join())?;
            for constraint in &dropped {
                writer.alter_constraint(constraint, NotValid::restore)?;
            }
            writer.execute("COMMIT")
        })
        .map_err(|error| {
            if let Some(constraint) = kept.iter().find(|constraint| constraint.raised(&error)) {
                return constraint.refusal(table, &user);
            }
            match job.route.fix_for(&error, &[]) {
                Some(fix) => Error::stop(error, fix),
                None => error,
            }
        })?;
        crash_point("after-copy-part");
        Ok(())
    }

    fn finish(&self, job: &Job, control: &mut Connection) -> Result<()> {
        let (name, slot) = (&job.table.name, &self.fence.slot);
        let fix = "correct the source's rows, or drop that index on the target, and run again";
        deferred::rebuild_indexes(control, slot, job.table.fingerprint.oid)
            .map_err(|error| error.fix_for(sqlstate::UNIQUE_VIOLATION, fix))?;
        // ANALYZE computes the expressions of indexes.
        control.execute(&format!(
            "{}; ANALYZE {}",
            settings::user_settings(Scope::Transaction),
            name.quoted()
        ))?;
        tables::mark_copied(control, slot, name, self.snapshot.lsn)?;
        self.metrics.copied_tables.inc();
        log::info!("copied {name}: {} rows", HumanCount(job.rows.load(SeqCst)));
        if self.settings.remembered.copy_schema {
            deferred::run(control, slot, Stage::TableCopied(job.table.fingerprint.oid))?;
        }
        Ok(())
    }
}
