//! Early and parallel apply: loads a transaction's changes into open target transactions before
//! its commit arrives. The spool stays the truth, so losing the bet costs only time.
//!
//! Updates and deletes may go early too. The source's row locks keep every transaction that commits
//! meanwhile off those rows, so any that does meet them on the target waits, and the bet is lost.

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
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::interrupt::{Every, Interrupt, TICK, Task};
use crate::store::TargetSession;
use crate::target::{RelationMapping, Writer};
use crate::telemetry::Tally;

/// No deadlock detector sees a wait between two of our connections, so every wait is cut short.
pub const SHORT_LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '250ms'";
/// How often a loader looks whether anyone waits for its locks.
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

type Load = (Arc<RelationMapping>, Operation, Rows);

/// Connections between bets.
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
    pub tally: Tally,
}

impl EarlyLoad {
    /// Only inserts are spread over several connections, which cannot see each other's rows.
    pub fn begin(owner: Owner, has_only_inserts: bool, loaders: &mut Loaders) -> Self {
        let (loads, queue) = crossbeam_channel::bounded(1);
        let has_failed = Arc::new(AtomicBool::new(false));
        let interrupt = loaders.target_session.target.interrupt.clone();
        let tasks = (0..if has_only_inserts { loaders.jobs } else { 1 }).map(|_| {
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
            tally: Tally::default(),
        }
    }

    /// The route by which a change may be loaded early, now that the stream has reached `lsn`.
    pub fn mapping_for(
        change: &Change,
        relations: &mut RelationMap,
        lsn: Lsn,
    ) -> Result<Option<Arc<RelationMapping>>> {
        let Change::Batch(batch) = change else { return Ok(None) };
        if !relations.is_settled(batch.relation(), lsn) {
            return Ok(None);
        }
        match relations.find(batch.relation(), lsn) {
            Ok(mapping) => Ok(mapping.filter(|mapping| !mapping.table.observes_order())),
            // The transaction may still roll back, or the user may mend the table in time.
            Err(error) if error.kind() == ErrorKind::Fatal => {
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
        let (_, operation, rows) = &load;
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

    pub fn has_loaded(&self, xid: u32) -> bool {
        self.xids.contains(&xid)
    }

    /// Waits for the load, and returns its connections, each in its open transaction.
    pub fn collect(self, commit: &Commit) -> Result<Vec<Writer>> {
        if self.has_failed() || !self.xids.iter().all(|&xid| commit.keeps(xid)) {
            return Err(Error::Stop("the early load cannot be used".into()));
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
    let mut batcher = ChangeBatcher::new(false);
    let mut look = Every::new(BETWEEN_LOOKS);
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
        if look.is_due() {
            let blocks = "EXISTS (SELECT FROM pg_catalog.pg_locks WHERE NOT granted \
                          AND pg_catalog.pg_backend_pid() = ANY (pg_catalog.pg_blocking_pids(pid)))";
            if writer.connection()?.holds(blocks)? {
                return Err(Error::Stop("another session waits for the early load".into()));
            }
        }
    }
    writer.connection()?.interrupt_by(outer);
    Ok(writer)
}
