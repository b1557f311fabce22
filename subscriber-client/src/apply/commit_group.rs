//! The source transactions that share one open target transaction. They are kept for a retry.

use std::time::{Duration, Instant};

use super::RelationMap;
use super::batcher::{Approach, ChangeBatcher};
use super::early_apply::EarlyApply;
use super::position::Position;
use super::transaction::Transaction;
use crate::model::error::Result;
use crate::model::tally::Tally;
use crate::target::Writer;

/// A group takes no more transactions past any of these.
const MAX_TRANSACTIONS: usize = 32_768;
const MAX_BYTES: u64 = 8 << 20;
/// The target cannot prune the versions of a row until they commit, and each lookup passes them all.
const MAX_UNCOLLAPSED: usize = 1000;
const MAX_AGE: Duration = Duration::from_millis(250);
/// Each table of a group costs a few statements, however few rows it has.
const MAX_AGE_IN_BACKLOG: Duration = Duration::from_secs(1);
/// How long a group waits for more of a backlog. Ending it early costs its tables' statements twice.
const BACKLOG_WAIT: Duration = Duration::from_millis(10);
const BACKLOG_WAIT_PER_TABLE: Duration = Duration::from_micros(100);

pub struct CommitGroup {
    pub transactions: Vec<Transaction>,
    batcher: ChangeBatcher,
    tally: Tally,
    bytes: u64,
    began: Instant,
}

impl CommitGroup {
    pub fn begin(
        writer: &mut Writer,
        approach: Approach,
        early_apply: &EarlyApply,
    ) -> Result<Self> {
        writer.queue("BEGIN")?;
        if early_apply.is_open() {
            writer.limit_lock_waits()?;
        }
        Ok(Self {
            transactions: Vec::new(),
            batcher: ChangeBatcher::new(approach),
            tally: Tally::default(),
            bytes: 0,
            began: Instant::now(),
        })
    }

    /// Keeps the transaction even if writing it fails.
    pub fn add(
        &mut self,
        transaction: Transaction,
        relations: &mut RelationMap,
        writer: &mut Writer,
    ) -> Result<()> {
        let written =
            self.batcher.add_transaction(&transaction, 0, relations, writer, &mut self.tally);
        self.bytes += transaction.spool.bytes();
        self.transactions.push(transaction);
        written
    }

    /// Writes and commits the transactions of a group that failed. It keeps them all if it fails too.
    pub fn apply_all(
        &mut self,
        transactions: Vec<Transaction>,
        relations: &mut RelationMap,
        writer: &mut Writer,
        position: &mut Position,
    ) -> Result<()> {
        self.transactions = transactions;
        for transaction in &self.transactions {
            self.batcher.add_transaction(transaction, 0, relations, writer, &mut self.tally)?;
        }
        self.commit(relations, writer, position)
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
            || self.transactions.len() >= MAX_TRANSACTIONS
            || self.batcher.uncollapsed >= MAX_UNCOLLAPSED
            || self.batcher.has_deferrable_trigger
    }

    pub fn is_overdue(&self, has_backlog: bool) -> bool {
        self.began.elapsed() >= if has_backlog { MAX_AGE_IN_BACKLOG } else { MAX_AGE }
    }

    pub fn backlog_wait(&self) -> Duration {
        (BACKLOG_WAIT + BACKLOG_WAIT_PER_TABLE * self.batcher.waiting_tables() as u32).min(MAX_AGE)
    }

    pub fn commit(
        &mut self,
        relations: &RelationMap,
        writer: &mut Writer,
        position: &mut Position,
    ) -> Result<()> {
        self.batcher.finish(writer)?;
        let reports = &self.batcher.reports;
        position.commit(
            writer,
            &self.transactions,
            relations,
            &reports.added_to(&self.tally),
            &[],
        )?;
        reports.log();
        Ok(())
    }
}
