//! Which open transaction is applied before its commit, and what becomes of that at its end.

use pgmi_core::model::error::{Error, Result};

use pgmi_wire::{Change, Lsn};

use super::buffer::Owner;
use super::early_load::EarlyLoad;
use super::jobs::Jobs;
use super::position::Position;
use super::relation_map::RelationMap;
use super::spool::Spool;
use super::transaction::SourceTransaction;

use crate::target::Writer;
use crate::telemetry::Metrics;

/// A transaction that is not streamed is applied early from this many rows on.
const MIN_ROWS: usize = 8192;

/// At most one transaction is applied early at a time, and none is begun twice.
pub struct EarlyApply {
    open: Option<EarlyLoad>,

    /// Open transactions for which `should_begin` has been true.
    considered: Vec<Owner>,
    metrics: Metrics,
}

impl EarlyApply {
    pub fn new(metrics: &Metrics) -> Self {
        Self { open: None, considered: Vec::new(), metrics: metrics.clone() }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn is_on(&self, owner: Owner) -> bool {
        self.open.as_ref().is_some_and(|load| load.owner() == owner)
    }

    /// True once per transaction, when it is large enough to apply before its commit.
    pub fn should_begin(&mut self, owner: Owner, spool: &Spool) -> bool {
        let is_large = owner.is_some() || spool.rows() >= MIN_ROWS;
        if self.is_open() || !is_large || self.considered.contains(&owner) {
            return false;
        }
        self.considered.push(owner);
        true
    }

    /// Begins to apply what the transaction has spooled. All earlier commits must be applied.
    pub fn begin(
        &mut self,
        owner: Owner,
        spool: &Spool,
        relations: &mut RelationMap,
        jobs: &mut Jobs,
        lsn: Lsn,
    ) -> Result<()> {
        let Some(first) = spool.changes().next().transpose()? else { return Ok(()) };
        if !EarlyLoad::can_take(&first, relations, lsn)? {
            return Ok(());
        }
        self.open = Some(EarlyLoad::begin(owner, spool, jobs));
        spool.changes().try_for_each(|change| self.apply(&change?, relations, lsn))
    }

    pub fn apply(&mut self, change: &Change, relations: &mut RelationMap, lsn: Lsn) -> Result<()> {
        self.open.as_mut().map_or(Ok(()), |load| load.apply(change, relations, lsn))
    }

    /// Rolls back what was applied early, if anything was.
    pub fn abort(&mut self) {
        if self.open.take().is_some() {
            self.metrics.early_rollbacks.inc();
        }
    }

    /// Call it when tables stop streaming, since their changes then belong in the queue.
    pub fn abort_unless_current(&mut self, relations: &RelationMap) {
        if self.open.as_ref().is_some_and(|load| !load.are_mappings_current(relations)) {
            self.abort();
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

    /// Applies the rest of the transaction and commits. Returns false if it was rolled back instead.
    pub fn commit(
        &mut self,
        transaction: &SourceTransaction,
        relations: &mut RelationMap,
        jobs: &mut Jobs,
        position: &mut Position,
    ) -> Result<bool> {
        let Some(load) = self.open.take() else { return Ok(false) };
        let (taken, mut tally) = load.progress();
        let are_mappings_current = load.are_mappings_current(relations);
        let loaded = load.collect(&transaction.commit).and_then(|mut writers| {
            if !are_mappings_current {
                return Err(Error::fatal(
                    "a table has another target than when its rows were loaded",
                ));
            }
            let mut batcher = jobs.new_batcher();
            if let Some(leader) = writers.first_mut() {
                batcher.add_transaction(transaction, taken, relations, leader, &mut tally)?;
                batcher.finish(leader)?;
            }
            writers.iter_mut().try_for_each(Writer::finish_writing)?;
            Ok(writers)
        });
        let mut writers = match loaded {
            Ok(writers) => writers,
            Err(error) if error.is_interrupted() => return Err(error),
            Err(error) => {
                log::debug!("applying the transaction again from its spool: {error}");
                self.metrics.early_rollbacks.inc();
                return Ok(false);
            }
        };
        let followers = writers.split_off(writers.len().min(1));
        let mut leader = writers.pop().ok_or_else(Error::interrupted)?;
        let has_committed = jobs.commit_together(followers, |prepared| {
            position.commit(
                &mut leader,
                std::slice::from_ref(transaction),
                relations,
                &tally,
                prepared,
            )
        })?;
        if !has_committed {
            self.metrics.early_rollbacks.inc();
            return Ok(false);
        }
        jobs.release([leader]);
        self.metrics.early_applies.inc();
        Ok(true)
    }
}
