//! Begins or resumes the copies of a group, and puts their blocks on the schedule.

use std::sync::Arc;

use indicatif::HumanCount;
use pgmi_core::model::blocks::{self, BlockRange};
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::gap::Gap;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::progress::SyncPhase;
use pgmi_core::model::tally::Growth;
use pgmi_core::sql::TargetTable;
use pgmi_core::tables::{CopyMethod, resume};
use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;

use super::attempt::SyncSetup;
use super::job::CopyJob;
use super::repair::ResumeRepair;
use super::row_source::{Producer, RowSource};
use super::schedule::Schedule;
use super::{in_place, indexes, reset};
use crate::pg::{Begin, Connection};
use crate::schema::check_empty;
use crate::store::table_sync::{self, TableSync};
use crate::store::{queue, row_counts, tables};
use crate::target::not_valid::NotValid;
use crate::target::{Writer, find_empty, replacement};
use crate::telemetry::{Amount, crash_point};

/// A smaller table does not repay dropping its indexes.
const MIN_BYTES_TO_DROP_INDEXES: u64 = 2 << 20;

pub struct Starter<'a> {
    pub setup: &'a SyncSetup,
    pub schedule: &'a Schedule,
    pub control: Connection,
    pub producer: Producer,
}

impl Starter<'_> {
    /// The jobs have one snapshot. `saved` has the copies that an earlier attempt began.
    pub fn start(
        mut self,
        jobs: Vec<Arc<CopyJob>>,
        saved: &FxHashMap<SourceOid, TableSync>,
    ) -> Result<()> {
        let (mut new, mut stopped) = (Vec::new(), Vec::new());
        for job in jobs {
            // A TRUNCATE can fail a copy before its first chunk, again and again.
            match saved
                .get(&job.attempt.oid())
                .filter(|sync| job.attempt.is_retry || !sync.copied.is_empty())
            {
                Some(sync) => stopped.push((job, sync)),
                None => new.push(job),
            }
        }
        // A copy in place keeps this thread busy, so those come last.
        let mut in_place = self.begin(new)?;
        if let Some(snapshot_lsn) = stopped.first().map(|(job, _)| job.snapshot().lsn) {
            in_place.extend(self.go_on(stopped, snapshot_lsn)?);
        }
        in_place.into_iter().try_for_each(|job| self.copy_in_place(job))
    }

    /// For copies that an earlier attempt began. It returns what `begin` does.
    fn go_on(
        &mut self,
        stopped: Vec<(Arc<CopyJob>, &TableSync)>,
        snapshot_lsn: Lsn,
    ) -> Result<Vec<Arc<CopyJob>>> {
        self.setup.wait_for_stream(snapshot_lsn, &mut self.control, || false)?;
        let mut untouched = Vec::new();
        for (job, sync) in stopped {
            if job.is_over() || self.go_on_from_truncate(&job, sync)? {
                continue;
            }
            untouched.extend(if sync.copied.is_empty() {
                Some(job)
            } else {
                self.resume(job, sync)?
            });
        }
        self.begin(untouched)
    }

    /// Returns the jobs that are left to copy in place.
    fn begin(&mut self, mut jobs: Vec<Arc<CopyJob>>) -> Result<Vec<Arc<CopyJob>>> {
        jobs.retain(|job| !job.is_over());
        if let Err(error) = self.empty(&jobs) {
            self.fail(&jobs, error)?;
        }
        jobs.retain(|job| !job.is_over());
        let Some(snapshot_lsn) = jobs.first().map(|job| job.snapshot().lsn) else {
            return Ok(jobs);
        };
        for job in &jobs {
            job.attempt.meter.set_size(job.plan.total(), Amount::default());
            job.attempt.meter.set_phase(SyncPhase::Copying);
        }
        let syncs: Vec<TableSync> = jobs.iter().map(|job| job.new_sync()).collect();
        let (jobs, in_place): (Vec<Arc<CopyJob>>, Vec<Arc<CopyJob>>) =
            jobs.into_iter().partition(|job| job.attempt.method() == CopyMethod::Reload);
        let oids: Vec<SourceOid> = jobs.iter().map(|job| job.attempt.oid()).collect();
        let emptied = jobs.iter().map(|job| (job.attempt.target, Growth::to(0))).collect();
        let slot = self.setup.slot();
        let mut control = self.control.begin()?;
        table_sync::begin(&mut control, slot, &syncs)?;
        control.run_all([
            queue::removal_before(slot, &oids, snapshot_lsn),
            row_counts::grow(slot, &emptied),
        ])?;
        control.commit()?;
        crash_point("after-begin-copy");
        for job in jobs {
            job.attempt.note_begun();
            // A table that is copied again may have readers who need its indexes.
            if job.attempt.record.state().copy_lsn().is_none()
                && job.plan.total().bytes >= MIN_BYTES_TO_DROP_INDEXES
            {
                indexes::drop_for_load(&job.mapping, self.setup.slot(), &mut self.control)?;
            }
            let blocks = job.plan.blocks();
            self.schedule.add(job, blocks);
        }
        Ok(in_place)
    }

    /// Empties the tables that are to be reloaded. One that may hold more than an unfinished copy is left to an
    /// attempt that copies it in place, and its job ends.
    fn empty(&mut self, jobs: &[Arc<CopyJob>]) -> Result<()> {
        let slot = self.setup.slot();
        let control = &mut self.control;
        let reloaded = jobs.iter().filter(|job| job.attempt.method() == CopyMethod::Reload);
        let (new, again): (Vec<&Arc<CopyJob>>, Vec<&Arc<CopyJob>>) =
            reloaded.partition(|job| job.attempt.is_new);
        let tables_of = |jobs: &[&Arc<CopyJob>]| -> Vec<Arc<TargetTable>> {
            jobs.iter().map(|job| job.mapping.table.clone()).collect()
        };
        let mut to_empty = check_empty(control, &tables_of(&new))?;
        let empty = find_empty(control, &tables_of(&again))?;
        for job in again.into_iter().filter(|job| !empty.contains(&job.attempt.target)) {
            let table = &job.mapping.table;
            if replacement::may_empty(&job.attempt.record, table, slot, control)? {
                NotValid::check_reloadable(table, control)?;
                to_empty.push(table.clone());
            } else {
                let mut request = control.begin()?;
                tables::request_copies(
                    &mut request,
                    slot,
                    &[job.attempt.oid()],
                    CopyMethod::InPlace(Gap::CopyRestarted),
                )?;
                request.commit()?;
                job.fail(Error::concurrent_ddl(
                    "it may hold what pgmi did not write, so it is copied in place".into(),
                ));
            }
        }
        reset::empty(&to_empty, self.setup)
    }

    fn copy_in_place(&mut self, job: Arc<CopyJob>) -> Result<()> {
        let mut writer = Writer::connect(&self.setup.target_session, &self.setup.encoding)?;
        match in_place::copy(&job, self.producer, &mut self.control, &mut writer) {
            Ok(()) => self.schedule.add(job, Vec::new()),
            // Without a connection, it may have committed or not.
            Err(error) if writer.roll_back().is_err() => return Err(error),
            Err(error) => job.fail(error),
        }
        Ok(())
    }

    /// For an error in emptying these tables. If it names one that is gone, all are tried again.
    fn fail(&mut self, jobs: &[Arc<CopyJob>], error: Error) -> Result<()> {
        if error.sqlstate() != Some(SqlState::UNDEFINED_TABLE) {
            return Err(error);
        }
        jobs.iter().for_each(|job| job.fail(job.mapping.table.changed()));
        Ok(())
    }

    /// A table that was truncated since its snapshot needs no copy, because the queue has all its rows.
    /// So however often that happens, the sync ends.
    fn go_on_from_truncate(&mut self, job: &Arc<CopyJob>, saved: &TableSync) -> Result<bool> {
        let slot = self.setup.slot();
        let table = &job.plan.table;
        if !table.fingerprint.is_published_as(&saved.source) {
            return Ok(false);
        }
        let mut control = self.control.begin()?;
        if !queue::skip_to_truncate(&mut control, slot, table.oid(), saved.snapshot_lsn)? {
            return Ok(false);
        }
        control.execute(table_sync::update(
            slot,
            &TableSync { blocks: Vec::new(), ..saved.clone() },
        ))?;
        control.commit()?;
        log::info!(
            "{} was truncated during its copy, so it gets its rows from the stream",
            table.name
        );
        job.attempt.meter.set_size(Amount::default(), Amount::default());
        // Its indexes need not be built on rows that the TRUNCATE is about to remove.
        let tables = std::slice::from_ref(&job.mapping.table);
        if job.attempt.method() == CopyMethod::Reload
            && let Err(error) = reset::empty(tables, self.setup)
        {
            self.fail(std::slice::from_ref(job), error)?;
        }
        self.schedule.add(job.clone(), Vec::new());
        Ok(true)
    }

    /// Gives the job back if its copy has to start again.
    fn resume(&mut self, job: Arc<CopyJob>, saved: &TableSync) -> Result<Option<Arc<CopyJob>>> {
        let plan = &job.plan;
        let meter = &job.attempt.meter;
        let left = blocks::without(&plan.blocks(), &saved.copied);
        let bytes =
            plan.total().bytes - left.iter().map(|&range| plan.bytes_in(range)).sum::<u64>();
        meter.set_size(plan.total(), Amount { rows: saved.progress.rows, bytes });
        meter.set_phase(SyncPhase::Copying);
        let error = match self.repair(&job, saved)? {
            Ok(rows) => {
                let percent = bytes * 100 / plan.total().bytes.max(1);
                log::info!(
                    "the copy of {} resumes at {percent}%, with {} rows",
                    plan.table.name,
                    HumanCount(rows)
                );
                meter.set_size(plan.total(), Amount { rows, bytes });
                self.schedule.add(job, left);
                return Ok(None);
            }
            Err(error) => error,
        };
        if !error.is_fatal() || error.sqlstate() == Some(SqlState::DISK_FULL) {
            job.fail(error);
            return Ok(None);
        }
        log::warn!("the copy of {} cannot resume, so it starts again: {error}", plan.table.name);
        table_sync::forget(&mut self.control, self.setup.slot(), &[job.attempt.oid()])?;
        Ok(Some(job))
    }

    /// The outer error is one after which the repair may have committed or not.
    fn repair(&mut self, job: &CopyJob, saved: &TableSync) -> Result<Result<u64>> {
        let plan = &job.plan;
        let is_read_alone =
            |range: &BlockRange| plan.can_be_split && plan.relation(range.relation).is_some();
        let source =
            resume::check((&saved.source, &plan.table.fingerprint), &saved.copied, is_read_alone)
                .map_err(Error::fatal)
                .and_then(|()| {
                    Ok((
                        self.setup.source.connect()?,
                        RowSource::connect(self.setup, self.producer, "")?.0,
                    ))
                });
        let (mut source, mut rows) = match source {
            Ok(source) => source,
            Err(error) => return Ok(Err(error)),
        };
        let mut writer = Writer::connect(&self.setup.target_session, &self.setup.encoding)?;
        match (ResumeRepair {
            job,
            saved,
            control: &mut self.control,
            source: &mut source,
            rows: &mut rows,
        })
        .run(&mut writer)
        {
            Err(error) if writer.roll_back().is_err() => Err(error),
            outcome => Ok(outcome),
        }
    }
}
