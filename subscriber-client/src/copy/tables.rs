//! Plans the parts of a copy, and runs them side by side.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread;

use indicatif::HumanCount;
use pgmi_wire::Relation;
use serde::Deserialize;

use super::part::{Part, Reader};
use crate::error::{Error, Result, Verdict, joined, sqlstate};
use crate::failpoint::crash_point;
use crate::load::{Catalog, Misfit, Route, TargetTable, Writer};
use crate::pq::{Connection, Server};
use crate::settings::Settings;
use crate::source::slot::{Snapshot, Survey};
use crate::source::{Listing, SourceTable};
use crate::sql::{self, TableName};
use crate::state::Fence;
use crate::state::deferred::{self, Stage};
use crate::state::tables::{self, State, TableState};
use crate::types::Types;
use crate::watch::Metrics;

/// A smaller part does not repay its round trips.
const FEWEST_PAGES: u32 = 512;
const TABLES_PER_QUERY: usize = 100;

/// The route for a table's present shape, as text if the types call for it.
pub fn route_for_copy(table: &SourceTable, types: &Types, catalog: &Catalog) -> Result<Route> {
    let mut relation: Relation = table.relation(types);
    let target = catalog.get(&table.name).ok_or_else(|| Misfit::missing_table(&relation))?;
    loop {
        match Route::new(Arc::new(relation.clone()), target.clone()) {
            Ok(route) => return Ok(route),
            Err(Misfit::NeedsText) => relation.text = true,
            Err(Misfit::MissingColumn(column)) => {
                return Err(Misfit::missing_column(&relation, target, &column, ""));
            }
        }
    }
}

/// Fails, with their names, if any of these tables holds rows.
pub fn check_empty(target: &mut Connection, tables: &[&Arc<TargetTable>]) -> Result<()> {
    let mut filled = Vec::new();
    for chunk in tables.chunks(TABLES_PER_QUERY) {
        let probes = (chunk.iter().enumerate()).map(|(at, table)| {
            format!("SELECT {at} WHERE EXISTS (SELECT FROM {})", table.own_rows())
        });
        let fix = format!(
            "on the target, grant SELECT, INSERT, UPDATE, DELETE, TRUNCATE on the table to {}",
            target.user()
        );
        let found: Vec<usize> = (target.column(&sql::join(probes, " UNION ALL ")))
            .map_err(|error| error.fix_for(sqlstate::INSUFFICIENT_PRIVILEGE, fix))?;
        filled.extend(found.into_iter().filter_map(|at| chunk.get(at)).map(|table| &table.name));
    }
    if filled.is_empty() {
        return Ok(());
    }
    let names = sql::list(filled);
    Err(Error::stop(
        format!("the target already holds rows that pgmi did not put there, in {names}"),
        format!(
            "on the target, run: TRUNCATE {names}; or keep those rows and stream only, with --no-copy"
        ),
    ))
}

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

#[derive(Deserialize, Default)]
struct Size {
    oid: u32,
    /// Of the largest partition.
    pages: u32,
    rows: f64,
}

struct Job<'a> {
    table: &'a SourceTable,
    route: Route,
    parts_left: AtomicUsize,
    rows: AtomicU64,
}

impl Copier<'_> {
    /// Copies the tables that wait for it. Each one is recorded as done when its last part commits.
    pub fn copy(
        &self,
        states: &[TableState],
        control: &mut Connection,
        writer: &mut Writer,
    ) -> Result<()> {
        let waiting: Vec<&TableState> = states.iter().filter(|state| state.awaits_copy()).collect();
        let names: Vec<TableName> = waiting.iter().map(|state| state.name.clone()).collect();
        let wanted: rustc_hash::FxHashSet<&TableName> = names.iter().collect();
        let tables: Vec<&SourceTable> =
            self.listing.tables.iter().filter(|t| wanted.contains(&t.name)).collect();
        let mut source = self.source.connect()?;
        let sizes = self.measure(&tables, &mut source)?;
        let mut jobs = Vec::new();
        for table in tables {
            let route = route_for_copy(table, &self.listing.types, self.catalog)?;
            jobs.push(Job { table, route, parts_left: 0.into(), rows: 0.into() });
        }
        self.empty(&waiting, control, writer)?;
        tables::mark_copying(control, &self.fence.slot, &names)?;
        if self.survey.export_schema.is_none() {
            log::warn!(
                "the source has no pgmi_output extension, so tables cross as plain binary COPY, uncompressed; \
                 to compress them, run there: CREATE EXTENSION pgmi_output;"
            );
        }
        log::info!("copying {} table(s) as of {}", jobs.len(), self.snapshot.lsn);
        let estimate: f64 = sizes.iter().map(|size| size.rows).sum();
        self.metrics.copy_estimate.set(self.metrics.copied_rows.get() + estimate as u64 + 1);
        let outcome = self.run(&self.split(&jobs, &sizes), source);
        self.metrics.copy_estimate.set(0);
        outcome
    }

    /// Also makes sure that the snapshot has the tables as they were listed before it was taken.
    fn measure(&self, tables: &[&SourceTable], source: &mut Connection) -> Result<Vec<Size>> {
        self.snapshot.import(source)?;
        let at_snapshot = Listing::read(source, &self.listing.arguments())?;
        let is_same = |a: &SourceTable, b: &SourceTable| {
            a.columns == b.columns && a.fingerprint == b.fingerprint
        };
        for table in tables {
            if !at_snapshot
                .tables
                .iter()
                .any(|other| other.name == table.name && is_same(other, table))
            {
                return Err(Error::Restart(format!(
                    "{} changed while its snapshot was taken",
                    table.name
                )));
            }
        }
        let parts = tables.iter().flat_map(|table| {
            table.fingerprint.oids().map(|leaf| format!("({}, {leaf})", table.fingerprint.oid))
        });
        // A table that was never analyzed is taken to have rows of about 100 bytes.
        let sizes = source.query(&format!(
            "COMMIT; {}",
            crate::pq::as_json(&format!(
                "SELECT root::int8 AS oid, max(pages) AS pages, \
                 sum(pages * CASE WHEN relpages > 0 AND reltuples > 0 THEN reltuples / relpages ELSE 80 END) AS rows \
                 FROM (VALUES {}) AS t (root, leaf) JOIN pg_class c ON c.oid = leaf::oid, \
                 coalesce(pg_relation_size(c.oid) / current_setting('block_size')::int, 0) AS pages GROUP BY root",
                sql::list(parts)
            ))
        ))?;
        sizes.json()
    }

    /// Empties the tables that hold an earlier copy, or a part of one.
    fn empty(
        &self,
        waiting: &[&TableState],
        control: &mut Connection,
        writer: &mut Writer,
    ) -> Result<()> {
        let used = waiting.iter().filter(|table| table.state != State::New);
        let names: Vec<TableName> = used.map(|table| table.name.clone()).collect();
        if names.is_empty() {
            return Ok(());
        }
        if let Some(name) = tables::shared(control, &self.fence.slot, &names)?.first() {
            return Err(Error::stop(
                format!(
                    "{name} must be emptied for a new copy, but another subscription also fills it"
                ),
                "remove this subscription with pgmi drop, delete its rows yourself, and start it again with --no-copy",
            ));
        }
        let targets: Vec<_> =
            names.iter().filter_map(|name| self.catalog.get(name).cloned()).collect();
        for chunk in targets.chunks(TABLES_PER_QUERY) {
            writer.execute("BEGIN")?;
            writer.empty(chunk, false)?;
            writer.execute("COMMIT")?;
        }
        Ok(())
    }

    /// The parts, largest table first.
    fn split<'a>(&self, jobs: &'a [Job<'a>], sizes: &[Size]) -> Vec<(&'a Job<'a>, Part<'a>)> {
        let pages: rustc_hash::FxHashMap<u32, u32> =
            sizes.iter().map(|size| (size.oid, size.pages)).collect();
        let pages_of = |job: &Job| pages.get(&job.table.fingerprint.oid).copied().unwrap_or(0);
        let mut jobs: Vec<&Job> = jobs.iter().collect();
        jobs.sort_by_key(|job| std::cmp::Reverse(pages_of(job)));
        let mut parts = Vec::new();
        for job in jobs {
            let count = (pages_of(job) / FEWEST_PAGES).clamp(1, self.workers() as u32);
            let step = pages_of(job) / count;
            job.parts_left.store(count as usize, SeqCst);
            parts.extend((0..count).map(|index| {
                let end = if index + 1 == count { u32::MAX } else { (index + 1) * step };
                let pages = (count > 1).then_some(index * step..end);
                (job, Part { table: job.table, is_text: job.route.relation.text, pages })
            }));
        }
        parts
    }

    fn workers(&self) -> usize {
        self.settings.remembered.copy_jobs.max(1)
    }

    fn run(&self, parts: &[(&Job, Part)], spare: Connection) -> Result<()> {
        let (next, failed) = (AtomicUsize::new(0), self.fence.target.interrupt.child());
        let (source, mut fence) = (self.source.interrupted_by(&failed), self.fence.clone());
        fence.target.interrupt = failed.clone();
        // Plain COPY sends text in the connection's encoding, which must then be the source's own.
        let mut spare =
            Some(spare).filter(|_| self.survey.export_schema.is_some() || self.encoding == "UTF8");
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
            writer.execute("COMMIT")
        })
        .map_err(|error| match job.route.fix_for(&error, &[]) {
            Some(fix) => Error::stop(error, fix),
            None => error,
        })?;
        crash_point("after-copy-part");
        Ok(())
    }

    fn finish(&self, job: &Job, control: &mut Connection) -> Result<()> {
        let (name, slot) = (&job.table.name, &self.fence.slot);
        control.execute(&format!("ANALYZE {}", name.quoted()))?;
        tables::mark_copied(control, slot, name, self.snapshot.lsn)?;
        self.metrics.copied_tables.inc();
        log::info!("copied {name}: {} rows", HumanCount(job.rows.load(SeqCst)));
        if self.settings.remembered.copy_schema {
            deferred::run(control, slot, Stage::TableCopied(job.table.fingerprint.oid))?;
        }
        Ok(())
    }
}
