//! Begins or resumes the copies of a group, and puts their blocks on the schedule.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use indicatif::HumanCount;
use rustc_hash::FxHashMap;

use super::attempt::SyncSetup;
use super::job::Job;
use super::repair::Repair;
use super::resume;
use super::row_source::{Producer, RowSource};
use super::schedule::Schedule;
use super::{check_empty, indexes, reset};
use crate::model::blocks::{self, BlockRange};
use crate::model::error::{Error, Result, SqlState};
use crate::model::interrupt::TICK;
use crate::model::oid::SourceOid;
use crate::model::progress::SyncPhase;
use crate::pg::Connection;
use crate::store::table_sync::{self, TableSync};
use crate::store::{Subscription, queue};
use crate::target::{TargetTable, Writer};
use crate::telemetry::Amount;
use crate::telemetry::failpoint::crash_point;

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
        jobs: Vec<Arc<Job>>,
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
        self.begin(new)?;
        let Some(snapshot_lsn) = stopped.first().map(|(job, _)| job.snapshot().lsn) else {
            return Ok(());
        };
        while Subscription::require(&mut self.control, self.setup.slot())?.applied_lsn
            < snapshot_lsn
        {
            self.setup.interrupt().sleep(2 * TICK)?;
        }
        let mut untouched = Vec::new();
        for (job, sync) in stopped {
            if job.is_over() || self.go_on_from_truncate(&job, sync)? {
                continue;
            }
            if sync.copied.is_empty() { untouched.push(job) } else { self.resume(job, sync)? }
        }
        self.begin(untouched)
    }

    fn begin(&mut self, mut jobs: Vec<Arc<Job>>) -> Result<()> {
        jobs.retain(|job| !job.is_over());
        if jobs.is_empty() {
            return Ok(());
        }
        if let Err(error) = self.empty(&jobs) {
            return self.fail(&jobs, error);
        }
        for job in &jobs {
            job.attempt.meter.set_size(job.plan.total(), Amount::default());
            job.attempt.meter.set_phase(SyncPhase::Copying);
        }
        let syncs: Vec<TableSync> = jobs.iter().map(|job| job.new_sync()).collect();
        let mut control = self.control.begin()?;
        table_sync::begin(&mut control, self.setup.slot(), &syncs)?;
        control.commit()?;
        crash_point("after-begin-copy");
        for (job, sync) in jobs.into_iter().zip(syncs) {
            job.attempt.has_begun.store(true, SeqCst);
            // A table that is copied again may have readers who need its indexes.
            if job.attempt.record.state.copy_lsn().is_none()
                && job.plan.total().bytes >= MIN_BYTES_TO_DROP_INDEXES
            {
                indexes::drop_for_load(&job.mapping, self.setup.slot(), &mut self.control)?;
            }
            self.schedule.add(job, sync.blocks);
        }
        Ok(())
    }

    fn empty(&mut self, jobs: &[Arc<Job>]) -> Result<()> {
        let tables = |is_new: bool| -> Vec<Arc<TargetTable>> {
            let jobs = jobs.iter().filter(|job| job.attempt.is_new == is_new);
            jobs.map(|job| job.mapping.table.clone()).collect()
        };
        let of_extensions = check_empty(&mut self.control, &tables(true))?;
        reset::empty(&[tables(false), of_extensions].concat(), self.setup, &mut self.control)
    }

    /// For an error in emptying these tables. If it names one that is gone, all are tried again.
    fn fail(&mut self, jobs: &[Arc<Job>], error: Error) -> Result<()> {
        if error.sqlstate() != Some(SqlState::UNDEFINED_TABLE) {
            return Err(error);
        }
        jobs.iter().for_each(|job| job.fail(job.mapping.table.changed()));
        Ok(())
    }

    /// A table that was truncated since its snapshot needs no copy, because the queue has all its rows.
    /// So however often that happens, the sync ends.
    fn go_on_from_truncate(&mut self, job: &Arc<Job>, saved: &TableSync) -> Result<bool> {
        let (slot, table) = (self.setup.slot(), &job.plan.table);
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
        if let Err(error) = self.empty(std::slice::from_ref(job)) {
            self.fail(std::slice::from_ref(job), error)?;
        }
        self.schedule.add(job.clone(), Vec::new());
        Ok(true)
    }

    fn resume(&mut self, job: Arc<Job>, saved: &TableSync) -> Result<()> {
        let (plan, meter) = (&job.plan, &job.attempt.meter);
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
                return Ok(());
            }
            Err(error) => error,
        };
        if !error.is_fatal() || error.sqlstate() == Some(SqlState::DISK_FULL) {
            job.fail(error);
            return Ok(());
        }
        log::warn!("the copy of {} cannot resume, so it starts again: {error}", plan.table.name);
        table_sync::forget(&mut self.control, self.setup.slot(), &[job.attempt.oid()])?;
        self.begin(vec![job])
    }

    /// The outer error is one after which the repair may have committed or not.
    fn repair(&mut self, job: &Job, saved: &TableSync) -> Result<Result<u64>> {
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
        match (Repair {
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
