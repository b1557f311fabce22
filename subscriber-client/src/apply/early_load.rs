//! Writes a transaction's changes into open target transactions before its commit arrives. The spool
//! keeps every change, so rolling this back costs only time.
//!
//! Updates and deletes may go early too. The source's row locks keep every transaction that commits
//! meanwhile off those rows. So if one does meet them on the target, it waits, and this is rolled back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, SendTimeoutError, Sender};
use pgmi_wire::{Change, Commit, Lsn, Operation, Rows};
use rustc_hash::FxHashSet;

use super::RelationMap;
use super::batcher::ChangeBatcher;
use super::buffer::Owner;
use super::transaction::check_complete;
use crate::model::error::{Error, Result};
use crate::model::interrupt::{Every, Interrupt, TICK, Task};
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::Ordering;
use crate::store::TargetSession;
use crate::target::{RelationMapping, Writer};
use crate::telemetry::Tally;

/// No deadlock detector sees a wait between two of our connections, so every wait is cut short.
pub const SHORT_LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '250ms'";
/// How often a loader checks whether anyone waits for its locks.
const BLOCKING_POLL: Duration = Duration::from_secs(1);

type Load = (Arc<RelationMapping>, Operation, Rows);

/// The connections of early apply, kept from one transaction to the next.
pub struct Loaders {
    pub target_session: TargetSession,
    pub encoding: String,
    pub jobs: usize,
    pub idle: Vec<Writer>,
}

/// Dropping it rolls the load back.
pub struct EarlyLoad {
    pub owner: Owner,
    loads: Sender<Load>,
    tasks: Vec<Task<Writer>>,
    has_failed: Arc<AtomicBool>,
    interrupt: Interrupt,
    /// How many of the transaction's first changes were loaded.
    pub taken: usize,
    /// Set at the first change that cannot be loaded early. The rest waits for the commit.
    is_closed: bool,
    xids: FxHashSet<u32>,
    tables: FxHashSet<(SourceOid, TargetOid)>,
    pub tally: Tally,
}

impl EarlyLoad {
    pub fn begin(owner: Owner, connections: usize, loaders: &mut Loaders) -> Self {
        let (loads, queue) = crossbeam_channel::bounded(1);
        let has_failed = Arc::new(AtomicBool::new(false));
        let interrupt = loaders.target_session.target.interrupt.clone();
        let tasks = (0..connections).map(|_| {
            let (idle, queue, has_failed) = (loaders.idle.pop(), queue.clone(), has_failed.clone());
            let (target_session, encoding, outer) =
                (loaders.target_session.clone(), loaders.encoding.clone(), interrupt.clone());
            Task::spawn(&interrupt, move |own| {
                let connect = || Writer::connect(&target_session.interrupted_by(&own), &encoding);
                let writer = idle.map_or_else(connect, Ok);
                let outcome = writer.and_then(|writer| load(writer, &queue, &own, &outer));
                has_failed.fetch_or(outcome.is_err(), Relaxed);
                outcome
            })
        });
        Self {
            owner,
            loads,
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

    /// The mapping by which a change may be loaded early, now that the stream has reached `lsn`.
    pub fn mapping_for(
        change: &Change,
        relations: &mut RelationMap,
        lsn: Lsn,
    ) -> Result<Option<Arc<RelationMapping>>> {
        let Change::Batch(batch) = change else { return Ok(None) };
        if !relations.is_streaming(batch.relation(), lsn) {
            return Ok(None);
        }
        match relations.find(batch.relation(), lsn) {
            Ok(mapping) => Ok(mapping.filter(|mapping| !mapping.table.observes_order())),
            // The transaction may still roll back, or the user may correct the table in time.
            Err(error) if error.is_of_this_transaction() => {
                relations.forget();
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Loads the transaction's next change, if it and all before it can be.
    pub fn apply(&mut self, change: &Change, relations: &mut RelationMap, lsn: Lsn) -> Result<()> {
        let mapping =
            if self.is_closed { None } else { Self::mapping_for(change, relations, lsn)? };
        let is_parallel = self.tasks.len() > 1;
        let load = match (mapping, change) {
            (Some(mapping), Change::Batch(batch))
                if !is_parallel || batch.operation() == Operation::Insert =>
            {
                Some((mapping, batch.operation(), batch.decode()?))
            }
            _ => None,
        };
        let is_complete =
            |(mapping, operation, rows): &Load| check_complete(mapping, *operation, rows).is_ok();
        let Some(mut load) = load.filter(is_complete) else {
            self.is_closed = true;
            self.has_failed.fetch_or(is_parallel, Relaxed);
            return Ok(());
        };
        let (mapping, operation, rows) = &load;
        self.tables.insert((SourceOid(mapping.relation.oid), mapping.table.oid));
        self.xids.extend(rows.owners());
        self.tally.add_rows(*operation, rows);
        self.taken += 1;
        while !self.has_failed() {
            match self.loads.send_timeout(load, TICK) {
                Err(SendTimeoutError::Timeout(unsent)) => load = unsent,
                Ok(()) | Err(SendTimeoutError::Disconnected(_)) => break,
            }
            self.interrupt.check()?;
        }
        Ok(())
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// False if the table list has since given a loaded table another target.
    pub fn are_mappings_current(&self, relations: &RelationMap) -> bool {
        self.tables.iter().all(|&(source, target)| relations.target_of(source) == Some(target))
    }

    pub fn has_loaded(&self, xid: u32) -> bool {
        self.xids.contains(&xid)
    }

    /// Waits for the load, and returns its connections, each in its open transaction.
    pub fn collect(self, commit: &Commit) -> Result<Vec<Writer>> {
        if self.has_failed() || !self.xids.iter().all(|&xid| commit.keeps(xid)) {
            return Err(Error::fatal("the early load cannot be used"));
        }
        drop(self.loads);
        self.tasks.into_iter().map(Task::join).collect()
    }
}

fn load(
    mut writer: Writer,
    queue: &Receiver<Load>,
    own: &Interrupt,
    outer: &Interrupt,
) -> Result<Writer> {
    writer.connection()?.interrupt_by(own);
    writer.execute(&format!("BEGIN; {SHORT_LOCK_TIMEOUT}"))?;
    // No table whose triggers could see the order is loaded early.
    let mut batcher = ChangeBatcher::new(Ordering::WithinTables);
    let mut poll = Every::new(BLOCKING_POLL);
    loop {
        own.check()?;
        match queue.recv_timeout(TICK) {
            Ok((mapping, operation, rows)) => {
                batcher.add_rows(&mapping, operation, &rows, &mut writer)?;
                batcher.flush(&mut writer)?;
            }
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {}
        }
        if poll.is_due() {
            let blocks = "EXISTS (SELECT FROM pg_catalog.pg_locks WHERE NOT granted \
                          AND pg_catalog.pg_backend_pid() = ANY (pg_catalog.pg_blocking_pids(pid)))";
            if writer.connection()?.holds(blocks)? {
                return Err(Error::fatal("another session waits for the early load"));
            }
        }
    }
    writer.connection()?.interrupt_by(outer);
    Ok(writer)
}
