//! Writes a transaction's changes into open target transactions before its commit arrives. The spool
//! keeps every change, so rolling this back costs only time.
//!
//! Updates and deletes may go early too. The source's row locks keep every transaction that commits
//! meanwhile off those rows. So if one does meet them on the target, it waits, and this is rolled back.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Select, Sender};

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::tally::Tally;
use pgmi_core::plan::may_need_lookup;
use pgmi_core::plan::routing::Router;
use pgmi_core::sql::TargetTable;
use pgmi_wire::{Change, Commit, Lsn};
use rustc_hash::FxHashSet;

use super::batcher::ChangeBatcher;
use super::buffer::Owner;
use super::jobs::Jobs;
use super::relation_map::RelationMap;

use super::spool::Spool;
use super::transaction::{Step, check_complete};
use crate::pg::{Every, Interrupt, TICK, Task};

use crate::target::Writer;

/// How often a loader checks whether anyone waits for its locks.
const BLOCKING_POLL: Duration = Duration::from_secs(1);

/// Dropping it rolls the load back.
pub struct EarlyLoad {
    owner: Owner,
    /// One for each connection. `None` says that the transaction has committed.
    queues: Vec<Sender<Option<Step>>>,
    router: Router,
    tasks: Vec<Task<Writer>>,
    has_failed: Arc<AtomicBool>,
    interrupt: Interrupt,
    /// How many of the transaction's first changes were loaded.
    taken: usize,
    /// Set at the first change that cannot be loaded early. The rest waits for the commit.
    is_closed: bool,
    xids: FxHashSet<u32>,
    tables: FxHashSet<(SourceOid, TargetOid)>,
    tally: Tally,
}

impl EarlyLoad {
    /// `spool` has the transaction's changes so far.
    pub fn begin(owner: Owner, spool: &Spool, jobs: &mut Jobs) -> Self {
        let connections = if spool.has_truncate() { 1 } else { jobs.count() };
        let (queues, receivers): (Vec<_>, Vec<_>) =
            (0..connections).map(|_| crossbeam_channel::bounded(1)).unzip();
        let has_failed = Arc::new(AtomicBool::new(false));
        let interrupt = jobs.interrupt().clone();
        let tasks = receivers.into_iter().map(|queue| {
            let connect = jobs.reserve();
            let mismatched = jobs.rules().mismatched.clone();
            let has_failed = has_failed.clone();
            let outer = interrupt.clone();
            let batcher = jobs.new_batcher();
            Task::spawn(&interrupt, move |own| {
                let writer = connect(&own);
                let mut tables = FxHashSet::default();
                let outcome = writer
                    .and_then(|writer| load(writer, batcher, &queue, &mut tables, (&own, &outer)));
                if outcome.as_ref().is_err_and(may_need_lookup) {
                    tables.into_iter().for_each(|table| mismatched.add(table));
                }
                has_failed.fetch_or(outcome.is_err(), Relaxed);
                outcome
            })
        });
        Self {
            owner,
            queues,
            router: Router::new(connections, spool.has_only_inserts()),
            tasks: tasks.collect(),
            has_failed,
            interrupt,
            taken: 0,
            is_closed: false,
            xids: FxHashSet::default(),
            tables: FxHashSet::default(),
            tally: Tally::default(),
        }
    }

    pub fn owner(&self) -> Owner {
        self.owner
    }

    /// How many of the transaction's first changes were loaded, and what those have done.
    pub fn progress(&self) -> (usize, Tally) {
        (self.taken, self.tally.clone())
    }

    /// Whether a change may be loaded early, now that the stream has reached `lsn`.
    pub fn can_take(change: &Change, relations: &mut RelationMap, lsn: Lsn) -> Result<bool> {
        Ok(targets_of(change, relations, lsn)?.is_some())
    }

    /// Loads the transaction's next change, if it and all before it can be.
    pub fn apply(&mut self, change: &Change, relations: &mut RelationMap, lsn: Lsn) -> Result<()> {
        let tables = if self.is_closed { None } else { targets_of(change, relations, lsn)? };
        let is_parallel = self.queues.len() > 1;
        let mut steps = Vec::new();
        match (change, change.relations(), &tables) {
            (Change::Truncate(truncate), _, Some(tables)) if !is_parallel => {
                self.xids.insert(truncate.xid);
                steps.push((Some(0), Step::truncate(truncate, tables.clone())));
            }
            (Change::Truncate(_), ..) => {}
            (_, [relation], Some(_)) => {
                let changes = change.decode()?;
                if let Some(mapping) = relations.find(relation, lsn)?
                    && check_complete(&mapping, &changes).is_ok()
                {
                    self.xids.extend(changes.rows().owners());
                    let parts = self.router.split(&mapping, changes).into_iter();
                    steps.extend(
                        parts.map(|(connection, part)| {
                            (connection, Step::Rows(mapping.clone(), part))
                        }),
                    );
                }
            }
            _ => {}
        }
        if steps.is_empty() {
            self.is_closed = true;
            self.has_failed.fetch_or(is_parallel, Relaxed);
            return Ok(());
        }
        let sources = change.relations().iter().map(|relation| SourceOid(relation.oid));
        self.tables.extend(sources.zip(tables.iter().flatten().map(|table| table.oid)));
        self.taken += 1;
        steps.into_iter().try_for_each(|(connection, step)| {
            step.count(&mut self.tally);
            self.send(connection, Some(step))
        })
    }

    /// To the connection with this number, or else to the first that has room.
    fn send(&self, connection: Option<usize>, step: Option<Step>) -> Result<()> {
        let queues = connection.map_or(&self.queues[..], |at| &self.queues[at..=at]);
        let mut select = Select::new();
        for queue in queues {
            select.send(queue);
        }
        while !self.has_failed() {
            if let Ok(ready) = select.select_timeout(TICK) {
                let queue = &queues[ready.index()];
                // A connection that has ended has also set `has_failed`.
                let _ = ready.send(queue, step);
                break;
            }
            self.interrupt.check()?;
        }
        Ok(())
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// False if the table list has since given a loaded table another target, or a new copy.
    pub fn are_mappings_current(&self, relations: &RelationMap) -> bool {
        self.tables
            .iter()
            .all(|&(source, target)| relations.streaming_target(source) == Some(target))
    }

    pub fn has_loaded(&self, xid: u32) -> bool {
        self.xids.contains(&xid)
    }

    /// Waits for the load, and returns its connections, each in its open transaction.
    pub fn collect(self, commit: &Commit) -> Result<Vec<Writer>> {
        if self.has_failed() || !self.xids.iter().all(|&xid| commit.keeps(xid)) {
            return Err(Error::fatal("the early load cannot be used"));
        }
        (0..self.queues.len()).try_for_each(|connection| self.send(Some(connection), None))?;
        if self.has_failed() {
            return Err(Error::fatal("the early load has failed"));
        }
        self.tasks.into_iter().map(Task::join).collect()
    }
}

/// The target of each of the change's tables, if it may be loaded early.
fn targets_of(
    change: &Change,
    relations: &mut RelationMap,
    lsn: Lsn,
) -> Result<Option<Vec<Arc<TargetTable>>>> {
    let mut tables = Vec::new();
    for relation in change.relations() {
        let found = match change {
            _ if !relations.is_streaming(relation, lsn) => return Ok(None),
            Change::Truncate(_) => relations.find_table(relation, lsn),
            // A transaction that has used a temporary table cannot be prepared.
            _ => relations.find(relation, lsn).map(|found| {
                found.filter(|mapping| !mapping.is_restricted).map(|mapping| mapping.table.clone())
            }),
        };
        match found {
            // Triggers must see the other tables as they are at the commit.
            Ok(Some(table)) if !table.observes_order() => tables.push(table),
            Ok(_) => return Ok(None),
            // The transaction may still roll back, or the user may correct the table in time.
            Err(error) if error.is_of_this_transaction() => {
                relations.forget();
                return Ok(None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(Some(tables))
}

/// `tables` gets each table that it writes rows to.
fn load(
    mut writer: Writer,
    mut batcher: ChangeBatcher,
    queue: &Receiver<Option<Step>>,
    tables: &mut FxHashSet<TargetOid>,
    (own, outer): (&Interrupt, &Interrupt),
) -> Result<Writer> {
    writer.connection()?.interrupt_by(own);
    writer.queue("BEGIN")?;
    writer.limit_lock_waits()?;
    writer.expect_bulk_load()?;

    let mut poll = Every::new(BLOCKING_POLL);
    loop {
        own.check()?;
        match queue.recv_timeout(TICK) {
            Ok(Some(step)) => {
                if let Step::Rows(mapping, _) = &step {
                    tables.insert(mapping.table.oid);
                }
                batcher.add(&step, Lsn::default(), &mut writer)?;
            }
            Ok(None) => break,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::interrupted()),
            Err(RecvTimeoutError::Timeout) => batcher.write_most(&mut writer)?,
        }
        if poll.is_due() {
            let blocks = "EXISTS (SELECT FROM pg_catalog.pg_locks WHERE NOT granted \
                          AND pg_catalog.pg_backend_pid() = ANY (pg_catalog.pg_blocking_pids(pid)))";
            if writer.connection()?.holds(blocks)? {
                return Err(Error::fatal("another session waits for the early load"));
            }
        }
    }
    batcher.finish(&mut writer)?;
    writer.connection()?.interrupt_by(outer);
    Ok(writer)
}
