//! Which open transaction is loaded early, and what becomes of that load at its end.

use pgmi_wire::{Change, Lsn};

use super::RelationMap;
use super::batcher::ChangeBatcher;
use super::buffer::Owner;
use super::early_load::{EarlyLoad, Loaders};
use super::position::Position;
use super::spool::Spool;
use super::transaction::Transaction;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::sql::literal;
use crate::store::prepared;
use crate::target::Writer;
use crate::telemetry::Metrics;
use crate::telemetry::failpoint::crash_point;

/// A transaction that is sent whole is worth a bet from this many rows on.
const MIN_ROWS: usize = 8192;

/// At most one bet is open, and no transaction gets a second.
pub struct EarlyApply {
    open: Option<EarlyLoad>,
    loaders: Loaders,
    /// Open transactions that have had their chance.
    considered: Vec<Owner>,
    metrics: Metrics,
}

impl EarlyApply {
    pub fn new(loaders: Loaders, metrics: &Metrics) -> Self {
        Self { open: None, loaders, considered: Vec::new(), metrics: metrics.clone() }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn is_on(&self, owner: Owner) -> bool {
        self.open.as_ref().is_some_and(|load| load.owner == owner)
    }

    /// Whether this transaction's one chance has come.
    pub fn should_begin(&mut self, owner: Owner, spool: &Spool) -> bool {
        let has_come = !self.is_open()
            && (owner.is_some() || spool.rows >= MIN_ROWS)
            && !self.considered.contains(&owner);
        self.considered.extend(has_come.then_some(owner));
        has_come
    }

    /// Begins to load what the transaction has spooled. All earlier commits must be applied.
    pub fn begin(
        &mut self,
        owner: Owner,
        spool: &Spool,
        relations: &mut RelationMap,
        lsn: Lsn,
    ) -> Result<()> {
        self.open = Some(EarlyLoad::begin(owner, spool.has_only_inserts, &mut self.loaders));
        spool.changes().try_for_each(|change| self.apply(&change?, relations, lsn))
    }

    pub fn apply(&mut self, change: &Change, relations: &mut RelationMap, lsn: Lsn) -> Result<()> {
        self.open.as_mut().map_or(Ok(()), |load| load.apply(change, relations, lsn))
    }

    /// Rolls the open bet back, if there is one.
    pub fn abort(&mut self) {
        if self.open.take().is_some() {
            self.metrics.early_rollbacks.inc();
        }
    }

    pub fn abort_if_failed(&mut self) {
        if self.open.as_ref().is_some_and(EarlyLoad::has_failed) {
            self.abort();
        }
    }

    pub fn on_abort(&mut self, xid: u32, subxid: u32) {
        let has_loaded = self.open.as_ref().is_some_and(|load| load.has_loaded(subxid));
        if self.is_on(Some(xid)) && (xid == subxid || has_loaded) {
            self.abort();
        }
        if xid == subxid {
            self.forget(Some(xid));
        }
    }

    /// For a transaction that has ended.
    pub fn forget(&mut self, owner: Owner) {
        self.considered.retain(|&other| other != owner);
    }

    /// Loads the rest of the transaction and commits. Returns false if it was rolled back instead.
    pub fn commit(
        &mut self,
        transaction: &Transaction,
        relations: &mut RelationMap,
        position: &mut Position,
    ) -> Result<bool> {
        let Some(load) = self.open.take() else { return Ok(false) };
        let (taken, mut tally) = (load.taken, load.tally);
        let loaded = load.collect(&transaction.commit).and_then(|mut writers| {
            let mut batcher = ChangeBatcher::new(relations.options.ordered);
            if let Some(leader) = writers.first_mut() {
                batcher.add_transaction((transaction, taken), relations, leader, &mut tally)?;
                batcher.flush(leader)?;
                leader.finish()?;
            }
            Ok(writers)
        });
        let mut writers = match loaded {
            Ok(writers) => writers,
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Restart) => {
                return Err(error);
            }
            Err(error) => {
                log::debug!("replaying from the spool: {error}");
                self.metrics.early_rollbacks.inc();
                return Ok(false);
            }
        };
        commit_together(&mut writers, &self.loaders.target_session.slot, |leader, prepared| {
            position.commit(leader, &transaction.commit, &tally, prepared)
        })?;
        self.metrics.early_applies.inc();
        self.loaders.idle = writers;
        Ok(true)
    }
}

/// Commits the loaders' transactions as one. The others prepare, and the first stores their names
/// with the progress. A failure ends the session, and the next one settles what was prepared.
fn commit_together(
    writers: &mut [Writer],
    slot: &str,
    commit_leader: impl FnOnce(&mut Writer, &[String]) -> Result<()>,
) -> Result<()> {
    let (leader, followers) = writers.split_first_mut().ok_or(Error::Interrupted)?;
    let names: Vec<String> = followers.iter().map(|_| prepared::new_name(slot)).collect();
    for (follower, name) in followers.iter_mut().zip(&names) {
        let prepare = follower.execute(&format!("PREPARE TRANSACTION {}", literal(name)));
        prepare.map_err(|error| error.while_doing("--apply-jobs cannot prepare a transaction"))?;
        crash_point("after-prepare");
    }
    commit_leader(leader, &names)?;
    for (follower, name) in followers.iter_mut().zip(&names) {
        follower.execute(&format!("COMMIT PREPARED {}", literal(name)))?;
        crash_point("after-commit-prepared");
    }
    Ok(())
}
