//! Which tables are being synced, and when each gets its next attempt. It outlasts the sessions, so a
//! stream that has to reconnect stops no copy and no index build.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pgmi_core::model::error::{Error, ErrorKind, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::tables::{CaughtUp, TableRecord, TableSet, TargetNames};
use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;

use super::attempt::{Attempt, Shared, SyncSetup};
use super::group::{Group, SourceView};
use super::{reporter, reset};
use crate::pg::{Backoff, Decision, TICK, Task, given_up};
use crate::source::HeldSnapshot;
use crate::target::Prefetcher;

const MAX_DELAY: Duration = Duration::from_secs(30);

enum SyncStage {
    Waiting {
        not_before: Instant,
    },
    Running(Arc<Attempt>),
    Ended(Arc<Attempt>, Result<CaughtUp>),
    /// What is kept for it is being removed, because it needs no copy any more.
    Discarding,
}

struct SyncedTable {
    stage: SyncStage,
    is_new: bool,
    has_failed: bool,
    backoff: Backoff,
}

impl Default for SyncedTable {
    fn default() -> Self {
        let stage = SyncStage::Waiting { not_before: Instant::now() };
        Self {
            stage,
            is_new: false,
            has_failed: false,
            backoff: Backoff::new(Backoff::FIRST_DELAY, MAX_DELAY),
        }
    }
}

struct RunningGroup {
    task: Task<()>,
    attempts: Vec<Arc<Attempt>>,
    needs_slot: Arc<AtomicBool>,
}

/// After an error, drop it, and end its connections on the target before another is made.
pub struct TableSyncs {
    setup: SyncSetup,
    shared: Arc<Shared>,
    tables: FxHashMap<SourceOid, SyncedTable>,
    groups: Vec<RunningGroup>,
    discarding: Option<Task<()>>,
    reporter: Option<Task<()>>,
    has_failed: bool,
}

impl TableSyncs {
    /// `unfinished` are the tables for which the target has kept anything of an earlier sync.
    pub fn new(setup: SyncSetup, unfinished: Vec<SourceOid>) -> Self {
        let tables = unfinished.into_iter().map(|table| (table, SyncedTable::default())).collect();
        Self {
            setup,
            shared: Arc::default(),
            tables,
            groups: Vec::new(),
            discarding: None,
            reporter: None,
            has_failed: false,
        }
    }

    /// The stream uses it too, so that one limit covers both.
    pub fn prefetcher(&self) -> &Prefetcher {
        &self.setup.prefetcher
    }

    pub fn is_idle(&self) -> bool {
        self.tables.is_empty()
    }

    /// Whether any call has returned an error.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn has_group_ended(&self) -> bool {
        self.groups.iter().any(|group| group.task.is_finished())
    }

    /// The stream has to get this far, for a copy to resume.
    pub fn latest_snapshot(&self) -> Lsn {
        Lsn(self.shared.latest_snapshot.load(SeqCst))
    }

    pub fn needs_new_stream(&self) -> bool {
        self.shared.needs_new_stream.load(SeqCst)
    }

    /// Call it before anything of a stream is applied.
    pub fn note_new_stream(&self) {
        self.shared.needs_new_stream.store(false, SeqCst);
    }

    /// Call it for each table that has just been marked as copying.
    pub fn start_over(&mut self, oid: SourceOid, is_new: bool) {
        let table = self.tables.entry(oid).or_default();
        table.is_new = is_new;
        if let SyncStage::Running(attempt) | SyncStage::Ended(attempt, _) = &table.stage {
            attempt.cancel();
        }
    }

    /// Cancels the attempts of these tables, and waits until none of them touches the target.
    pub fn stop(&mut self, oids: &[SourceOid]) -> Result<()> {
        oids.iter().for_each(|&oid| self.start_over(oid, false));
        self.setup
            .interrupt()
            .clone()
            .wait_until(TICK, || {
                self.collect()?;
                let is_at_work =
                    |oid: &SourceOid| match self.tables.get(oid).map(|table| &table.stage) {
                        Some(SyncStage::Running(attempt)) => attempt.is_at_work(),
                        stage => matches!(stage, Some(SyncStage::Discarding)),
                    };
                Ok(!oids.iter().any(is_at_work))
            })
            .inspect_err(|_| self.has_failed = true)
    }

    /// Notes the attempts that have ended. If one has failed, it returns true: read the table list again
    /// before `update`, since DDL may explain the failure.
    pub fn collect(&mut self) -> Result<bool> {
        self.collect_outcomes().inspect_err(|_| self.has_failed = true)
    }

    /// Has the attempts that `collect` has found to have failed tried again, whatever their errors.
    pub fn blame_ddl(&mut self) {
        for table in self.tables.values_mut() {
            if let SyncStage::Ended(_, Err(error)) = &mut table.stage
                && error.is_fatal()
            {
                *error = error.repeated().into_kind(ErrorKind::ConcurrentDdl);
            }
        }
    }

    fn collect_outcomes(&mut self) -> Result<bool> {
        for group in
            self.groups.extract_if(.., |group| group.task.is_finished()).collect::<Vec<_>>()
        {
            group.task.join()?;
            Attempt::end_all(&group.attempts, &Error::transient("its copy ended early"));
        }
        self.reporter.take_if(|task| task.is_finished()).map_or(Ok(()), Task::join)?;
        let has_discarded =
            self.discarding.take_if(|task| task.is_finished()).map(Task::join).transpose()?;
        if has_discarded.is_some() {
            self.tables.retain(|_, table| !matches!(table.stage, SyncStage::Discarding));
        }
        for table in self.tables.values_mut() {
            if let SyncStage::Running(attempt) = &table.stage
                && let Some(outcome) = attempt.take_outcome()
            {
                table.stage = SyncStage::Ended(attempt.clone(), outcome);
            }
        }
        let has_failed = |table: &SyncedTable| matches!(&table.stage, SyncStage::Ended(attempt, Err(_)) if attempt.check().is_ok());
        Ok(self.tables.values().any(has_failed))
    }

    /// Starts and stops attempts as the table list asks. It returns the tables that have caught up, and
    /// forgets them. One that does not then stream gets another attempt.
    pub fn update(
        &mut self,
        tables: &TableSet,
        source: &SourceView,
        held: Option<HeldSnapshot>,
    ) -> Result<Vec<CaughtUp>> {
        let names = tables.names();
        let syncing = tables.records().iter().filter(|record| record.is_syncing());
        let wanted: FxHashMap<SourceOid, &TableRecord> =
            syncing.map(|record| (record.oid(), record)).collect();
        for &oid in wanted.keys() {
            self.tables.entry(oid).or_default();
        }
        let mut caught_up = Vec::new();
        let mut failures = Vec::new();
        for (oid, table) in &mut self.tables {
            if let SyncStage::Running(attempt) | SyncStage::Ended(attempt, _) = &table.stage
                && (wanted.get(oid).is_none_or(|record| record.target != Some(attempt.target))
                    || names.name_of(attempt.target) != Some(&attempt.target_name))
            {
                attempt.cancel();
            }
            match table.take_outcome() {
                Some((_, Ok(done))) => caught_up.push(done),
                Some((attempt, Err(error))) => {
                    let error = error.context(format!("cannot copy {}", attempt.record.name));
                    failures.push(
                        table
                            .back_off(error, self.setup.options.retry_for)
                            .inspect_err(|_| self.has_failed = true)?,
                    );
                }
                None => {}
            }
        }
        self.report(&failures);
        for done in &caught_up {
            self.tables.remove(&done.source.oid);
            self.setup.metrics.syncs.remove(done.source.oid);
        }
        self.discard_unwanted(&wanted);
        self.start_group((&wanted, names), source, held);
        if self.groups.is_empty() && self.tables.is_empty() {
            self.reporter = None;
        }
        Ok(caught_up)
    }

    /// Tables of one group often fail for one cause, so only the first is logged.
    fn report(&self, failures: &[(Error, Duration)]) {
        let Some((error, delay)) = failures.first() else { return };
        let others = match failures.len() - 1 {
            0 => String::new(),
            others => format!(", as for {others} more table(s)"),
        };
        let line = format!("{error}; retrying in {:.1} s{others}", delay.as_secs_f64());
        if error.kind() == ErrorKind::Transient {
            self.setup.metrics.retries.inc();
            log::warn!("{line}");
        } else {
            log::info!("{line}");
        }
    }

    fn discard_unwanted(&mut self, wanted: &FxHashMap<SourceOid, &TableRecord>) {
        if self.discarding.is_some() {
            return;
        }
        let mut oids = Vec::new();
        for (oid, table) in &mut self.tables {
            if matches!(table.stage, SyncStage::Waiting { .. }) && !wanted.contains_key(oid) {
                table.stage = SyncStage::Discarding;
                self.setup.metrics.syncs.remove(*oid);
                oids.push(*oid);
            }
        }
        if !oids.is_empty() {
            self.discarding = Some(self.spawn(move |setup| reset::discard(&oids, &setup)));
        }
    }

    fn start_group(
        &mut self,
        (wanted, names): (&FxHashMap<SourceOid, &TableRecord>, &TargetNames),
        source: &SourceView,
        held: Option<HeldSnapshot>,
    ) {
        // The source may have only one slot to spare.
        let has_room = self.groups.len() < self.setup.options.budget.copy_groups
            && !self.groups.iter().any(|group| group.needs_slot.load(SeqCst));
        let mut attempts = Vec::new();
        for (oid, table) in &mut self.tables {
            let (SyncStage::Waiting { not_before }, Some(&record)) =
                (&table.stage, wanted.get(oid))
            else {
                continue;
            };
            let meter = self.setup.metrics.syncs.meter(*oid, &record.name);
            let target =
                record.target.and_then(|target| Some((target, names.name_of(target)?.clone())));
            let Some((target, target_name)) =
                target.filter(|_| has_room && *not_before <= Instant::now())
            else {
                continue;
            };
            let attempt = Arc::new(Attempt::new(
                record.clone(),
                (target, target_name),
                table.is_new,
                table.has_failed,
                meter,
            ));
            table.stage = SyncStage::Running(attempt.clone());
            attempts.push(attempt);
        }
        if attempts.is_empty() {
            return;
        }
        attempts.sort_by(|a, b| a.record.name.cmp(&b.record.name));
        let needs_slot = Arc::new(AtomicBool::new(true));
        let shared = self.shared.clone();
        let source = source.clone();
        let own = (attempts.clone(), needs_slot.clone());
        let task = self.spawn(move |setup| {
            Group { setup: Arc::new(setup), shared, source, attempts: own.0, needs_slot: own.1 }
                .run(held)
        });
        self.groups.push(RunningGroup { task, attempts, needs_slot });
        if self.reporter.is_none() {
            self.reporter = Some(self.spawn(|setup| reporter::run(&setup)));
        }
    }

    fn spawn(&self, work: impl FnOnce(SyncSetup) -> Result<()> + Send + 'static) -> Task<()> {
        let setup = self.setup.clone();
        Task::spawn(self.setup.interrupt(), move |own| work(setup.interrupted_by(&own)))
    }
}

impl Drop for TableSyncs {
    fn drop(&mut self) {
        self.tables.keys().for_each(|&table| self.setup.metrics.syncs.remove(table));
    }
}

impl SyncedTable {
    /// The outcome of an attempt that has ended, unless it was cancelled.
    fn take_outcome(&mut self) -> Option<(Arc<Attempt>, Result<CaughtUp>)> {
        let (attempt, outcome) = match std::mem::replace(&mut self.stage, Self::default().stage) {
            SyncStage::Ended(attempt, outcome) => (attempt, outcome),
            stage => {
                self.stage = stage;
                return None;
            }
        };
        if attempt.has_begun() && attempt.is_new {
            self.is_new = false;
        }
        if attempt.has_copied_rows() {
            self.backoff.note_progress();
        }
        attempt.check().is_ok().then_some((attempt, outcome))
    }

    /// Returns the error with the time until the next attempt, or fails with it if there is to be none.
    fn back_off(&mut self, error: Error, limit: Option<Duration>) -> Result<(Error, Duration)> {
        // A copy that another command has ended begins anew, as one does after DDL.
        let kind = if error.is_interrupted() { ErrorKind::ConcurrentDdl } else { error.kind() };
        let delay = match self.backoff.decide(kind, limit) {
            Decision::Stop => return Err(error),
            Decision::GiveUp { limit } => return Err(given_up(error, limit)),
            Decision::Retry { after } => after,
            Decision::ReadAgain { after } => {
                self.backoff.note_progress();
                after
            }
        };
        self.stage = SyncStage::Waiting { not_before: Instant::now() + delay };
        self.has_failed = true;
        Ok((error, delay))
    }
}
