//! The tables that share one snapshot, and the threads that sync them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use crossbeam_channel::Sender;
use pgmi_core::model::budget::{self, ServerRoom};
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::copy_order;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::Plugin;
use pgmi_core::model::progress::SyncPhase;
use pgmi_core::tables::CopyMethod;

use super::attempt::{Attempt, Shared, SyncSetup};
use super::chunk;
use super::job::{CopyJob, JobState};
use super::plan::Measured;
use super::reader::ChunkReader;
use super::row_source::Producer;
use super::schedule::Schedule;
use super::start::Starter;
use super::{finish, loader};
use crate::pg::{Connection, TICK, free_connections, give_way, joined, lock, settle_workers};
use crate::schema::mapping_for_copy;
use crate::source::{
    HeldSnapshot, PublishedTables, ReplicationConnection, SourceInfo, SourceTable, slot,
};
use crate::store::table_sync;
use crate::target::Catalog;
use crate::target::not_valid::NotValid;
use crate::telemetry::Amount;

/// A further copy job is started only if there is this much for it to do.
const BYTES_PER_JOB: u64 = 4 << 20;
const TABLES_PER_JOB: usize = 20;

/// The source, as the coordinator knows it.
#[derive(Clone)]
pub struct SourceView {
    pub info: SourceInfo,
    pub capabilities: Capabilities,
    /// As they were before the group's snapshot.
    pub published: Arc<PublishedTables>,
}

pub(super) struct Group {
    pub setup: Arc<SyncSetup>,
    pub shared: Arc<Shared>,
    pub source: SourceView,
    pub attempts: Vec<Arc<Attempt>>,
    /// Cleared once the group needs no temporary slot any more.
    pub needs_slot: Arc<AtomicBool>,
}

fn room_of(server: &mut Connection) -> Result<ServerRoom> {
    Ok(ServerRoom {
        parallel_workers: server.query("SHOW max_parallel_workers")?.get(0)?,
        free_connections: free_connections(server)?,
        distance: server.distance(),
    })
}

/// How many jobs a large copy gets if the user has named no number.
pub fn default_jobs(source: &mut Connection, target: &mut Connection) -> Result<usize> {
    Ok(budget::copy_jobs([room_of(source)?, room_of(target)?]))
}

impl Group {
    /// Ends each attempt. An error means that a connection to the target has failed, or concerns all.
    /// `held` is the snapshot of a slot that has just been made.
    pub fn run(&self, held: Option<HeldSnapshot>) -> Result<()> {
        let setup = self.setup.as_ref();
        let schedule = &Schedule::default();
        // Other sources are read in short requests, which hold no lock for long.
        let _guard = (!self.source.capabilities.has_tid_range_scans)
            .then(|| give_way(&setup.source, chunk::scans()));
        let (to_finish, loaded) = crossbeam_channel::unbounded();
        let noted = |outcome: Result<()>| outcome.inspect_err(|_| setup.interrupt().raise());
        let outcomes: Vec<Result<()>> = thread::scope(|scope| {
            let mut threads = Vec::new();
            let mut add_job = || {
                let (sender, deliveries) = crossbeam_channel::bounded(1);
                let reader = ChunkReader::new(setup, schedule, self.producer(), sender);
                threads.extend([
                    scope.spawn(move || noted(reader.run())),
                    scope.spawn(move || noted(loader::run(setup, deliveries))),
                    scope.spawn(|| {
                        noted(finish::run(setup, &self.shared, self.source.capabilities, &loaded))
                    }),
                ]);
            };
            // Over a long link, connecting takes as long as getting the snapshot.
            add_job();
            let own = noted(self.start_copies(held, schedule, to_finish, &mut add_job));
            self.needs_slot.store(false, SeqCst);
            schedule.close();
            threads.into_iter().map(|thread| joined(thread.join())).chain([own]).collect()
        });
        // The thread that failed has interrupted the others.
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .min_by_key(Error::is_interrupted)
            .map_or(Ok(()), Err)
    }

    /// A relay compresses the rows itself.
    fn export_schema(&self) -> Option<&String> {
        self.source.info.export_schema.as_ref().filter(|_| self.setup.relay.is_none())
    }

    fn producer(&self) -> Producer {
        if self.export_schema().is_some() { Producer::Extension } else { Producer::PlainCopy }
    }

    fn start_copies(
        &self,
        held: Option<HeldSnapshot>,
        schedule: &Schedule,
        to_finish: Sender<Arc<Attempt>>,
        add_job: &mut dyn FnMut(),
    ) -> Result<()> {
        let mut control = self.setup.target_session.connect()?;
        settle_workers(&mut control)?;
        let oids: Vec<SourceOid> = self.attempts.iter().map(|attempt| attempt.oid()).collect();
        let mut saved = table_sync::load(&mut control, self.setup.slot(), &oids)?;
        let mut to_copy = Vec::new();
        for attempt in &self.attempts {
            if saved.get(&attempt.oid()).is_some_and(|sync| sync.target != attempt.target) {
                saved.remove(&attempt.oid());
            }
            match saved.get(&attempt.oid()).filter(|sync| sync.blocks_left().is_empty()) {
                Some(sync) => {
                    let all =
                        Amount { rows: sync.progress.rows, bytes: sync.progress.estimated_bytes };
                    if attempt.meter.progress().rows == 0 {
                        attempt.meter.set_size(all, all);
                    }
                    if attempt.may_start_work() {
                        drop(to_finish.send(attempt.clone()));
                    }
                }
                None => to_copy.push(attempt.clone()),
            }
        }
        if to_copy.is_empty() {
            return Ok(());
        }
        to_copy.iter().for_each(|attempt| attempt.meter.set_phase(SyncPhase::Waiting));
        let (held, measured) = match self.measure(held, &to_copy, &mut control) {
            Ok(found) => found,
            Err(error) => {
                Attempt::end_all(&to_copy, &error);
                return Ok(());
            }
        };
        // The snapshot has the schema that all DDL before it has made.
        if self.setup.options.subscription.ddl {
            self.setup.wait_for_stream(held.snapshot.lsn, &mut control, || {
                to_copy.iter().all(|attempt| attempt.check().is_err())
            })?;
        }
        to_copy.retain(|attempt| attempt.may_start_work());
        if to_copy.is_empty() {
            return Ok(());
        }
        let jobs = self.make_jobs(&to_copy, (&held, &measured), &to_finish, &mut control)?;
        let bytes: u64 = jobs.iter().map(|job| job.plan.total().bytes).sum();
        let useful = ((bytes / BYTES_PER_JOB) as usize).max(jobs.len() / TABLES_PER_JOB);
        let count = match self.setup.options.subscription.copy_jobs {
            _ if useful <= 1 => 1,
            Some(named) => named.min(useful),
            None => default_jobs(&mut lock(&held.holder), &mut control)?.min(useful),
        };
        log::debug!("copying with {count} job(s)");
        (1..count).for_each(|_| add_job());
        let info = &self.source.info;
        if info.export_schema.is_none()
            && info.plugin() == Plugin::PgmiOutput
            && self.setup.relay.is_none()
        {
            log::warn!(
                "the source has no pgmi_output extension, so tables cross as plain binary COPY, uncompressed; \
                 to compress them, run there: CREATE EXTENSION pgmi_output;"
            );
        }
        log::info!("copying {} table(s) as of {}", jobs.len(), held.snapshot.lsn);
        drop(held);
        Starter { setup: &self.setup, schedule, control, producer: self.producer() }
            .start(jobs, &saved)
    }

    fn measure(
        &self,
        held: Option<HeldSnapshot>,
        attempts: &[Arc<Attempt>],
        control: &mut Connection,
    ) -> Result<(Arc<HeldSnapshot>, Measured)> {
        if held.is_none() && self.source.info.may_overlook_tables(self.source.capabilities) {
            self.renew_stream(attempts, control)?;
        }
        let held = held.map_or_else(|| self.take_snapshot(), Ok)?;
        self.needs_slot.store(false, SeqCst);
        self.shared.latest_snapshot.fetch_max(held.snapshot.lsn.0, SeqCst);
        let oids: Vec<SourceOid> = attempts.iter().map(|attempt| attempt.oid()).collect();
        let mut holder = lock(&held.holder);
        holder.interrupt_by(self.setup.interrupt());
        let measured = Measured::read(&oids, &self.source.published, &mut holder)?;
        drop(holder);
        Ok((Arc::new(held), measured))
    }

    /// Once the transactions that were open when a table was published have been applied, a new stream has all its changes.
    fn renew_stream(&self, attempts: &[Arc<Attempt>], control: &mut Connection) -> Result<()> {
        let point = self.take_snapshot()?.snapshot.lsn;
        self.shared.latest_snapshot.fetch_max(point.0, SeqCst);
        let are_cancelled = || attempts.iter().all(|attempt| attempt.check().is_err());
        if !self.setup.wait_for_stream(point, control, are_cancelled)? {
            return Ok(());
        }
        self.shared.needs_new_stream.store(true, SeqCst);
        self.setup
            .interrupt()
            .wait_until(TICK, || Ok(!self.shared.needs_new_stream.load(SeqCst) || are_cancelled()))
    }

    /// It waits for the transactions that are open on the source.
    fn take_snapshot(&self) -> Result<HeldSnapshot> {
        let source = &self.setup.source;
        let exporter = ReplicationConnection::open_for_stream(source);
        let mut holder = source.connect()?;
        let prefix = format!("pgmi_copy_{:.36}", self.setup.slot());
        slot::release_temporary(&mut holder, &prefix)?;
        let mut exporter = exporter.join()?;
        exporter.check_same_server(&self.source.info)?;
        exporter.interrupt_by(self.setup.interrupt());
        HeldSnapshot::new(
            &slot::temporary_snapshot(&mut exporter, self.source.info.plugin(), &prefix)?,
            holder,
        )
    }

    /// Returns them in the order of their turns. The attempts of tables that cannot be copied as they are end here.
    fn make_jobs(
        &self,
        attempts: &[Arc<Attempt>],
        (held, measured): (&Arc<HeldSnapshot>, &Measured),
        to_finish: &Sender<Arc<Attempt>>,
        control: &mut Connection,
    ) -> Result<Vec<Arc<CopyJob>>> {
        let mut catalog = Catalog::new(self.source.capabilities);
        catalog.load(control, attempts.iter().map(|attempt| attempt.target))?;
        let listed = self.source.published.by_oid();
        let mut jobs = Vec::new();
        for attempt in attempts {
            let mut make = |listed: Option<&&SourceTable>| {
                let gone = || Error::concurrent_ddl("it was dropped".into());
                let mut plan = measured.plan(listed.ok_or_else(gone)?)?;
                let target = catalog.get(attempt.target).ok_or_else(gone)?;
                // What a trigger writes elsewhere cannot be undone, so it must commit with all the rows.
                plan.can_be_split &=
                    !target.observes_order() || attempt.method() != CopyMethod::Reload;
                if !plan.can_be_split {
                    plan.read_through_root();
                }
                Ok::<CopyJob, Error>(CopyJob {
                    mapping: mapping_for_copy(
                        &plan.table,
                        &measured.types,
                        target,
                        &self.setup.source,
                    )?,
                    has_not_valid: !NotValid::of_unlocked(target, control)?.is_empty(),
                    plan,
                    turn: 0,
                    attempt: attempt.clone(),
                    setup: self.setup.clone(),
                    shared: self.shared.clone(),
                    held: held.clone(),
                    export_schema: self.export_schema().cloned(),
                    state: JobState::new(to_finish),
                })
            };
            match make(listed.get(&attempt.oid())) {
                Ok(job) => jobs.push(job),
                Err(error) if error.is_of_this_transaction() => attempt.end(Err(error)),
                Err(error) => return Err(error),
            }
        }
        copy_order::sort(&mut jobs, |job| job.plan.total().bytes);
        jobs.iter_mut().enumerate().for_each(|(turn, job)| job.turn = turn);
        Ok(jobs.into_iter().map(Arc::new).collect())
    }
}
