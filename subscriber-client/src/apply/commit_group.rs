//! The source transactions that share one open target transaction. They are kept for a retry.

use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;
use pgmi_core::plan::Method;

use super::early_apply::EarlyApply;
use super::executor::{Executor, WriteRules};
use super::position::Position;
use super::relation_map::RelationMap;
use super::transaction::SourceTransaction;
use crate::target::Writer;

/// A group takes no more transactions past any of these, or past its share of the `Budget`.
const MAX_TRANSACTIONS: usize = 32_768;

/// The target cannot prune the versions of a row until they commit, and each lookup passes them all.
const MAX_UNCOLLAPSED: usize = 1000;
const MAX_AGE: Duration = Duration::from_millis(250);
/// Each table of a group costs a few statements, however few rows it has.
const MAX_AGE_IN_BACKLOG: Duration = Duration::from_secs(1);
/// How long a group waits for more of a backlog. Ending it early costs its tables' statements twice.
const BACKLOG_WAIT: Duration = Duration::from_millis(10);
const BACKLOG_WAIT_PER_TABLE: Duration = Duration::from_micros(100);

pub struct CommitGroup {
    transactions: Vec<SourceTransaction>,
    executor: Executor,
    bytes: u64,
    max_bytes: u64,
    began: Instant,
}

impl CommitGroup {
    pub fn begin(
        writer: &mut Writer,
        rules: &WriteRules,
        early_apply: &EarlyApply,
    ) -> Result<Self> {
        writer.queue("BEGIN")?;
        if early_apply.is_open() {
            writer.limit_lock_waits()?;
        }
        Ok(Self {
            transactions: Vec::new(),
            executor: Executor::new(Method::Sets, rules),
            bytes: 0,
            max_bytes: rules.budget.commit_group_bytes,
            began: Instant::now(),
        })
    }

    pub fn into_transactions(self) -> Vec<SourceTransaction> {
        self.transactions
    }

    /// Keeps the transaction even if writing it fails.
    pub fn add(
        &mut self,
        transaction: SourceTransaction,
        relations: &mut RelationMap,
        writer: &mut Writer,
    ) -> Result<()> {
        let written = self.executor.add(&transaction, relations, writer);
        self.bytes += transaction.spool.bytes();
        self.transactions.push(transaction);
        written
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= self.max_bytes
            || self.transactions.len() >= MAX_TRANSACTIONS
            || self.executor.batcher().uncollapsed() >= MAX_UNCOLLAPSED
            || self.executor.batcher().has_deferrable_trigger()
    }

    pub fn is_overdue(&self, has_backlog: bool) -> bool {
        self.began.elapsed() >= if has_backlog { MAX_AGE_IN_BACKLOG } else { MAX_AGE }
    }

    pub fn backlog_wait(&self) -> Duration {
        (BACKLOG_WAIT + BACKLOG_WAIT_PER_TABLE * self.executor.batcher().waiting_tables() as u32)
            .min(MAX_AGE)
    }

    pub fn commit(
        &mut self,
        relations: &RelationMap,
        writer: &mut Writer,
        position: &mut Position,
    ) -> Result<()> {
        let tally = self.executor.finish(writer)?;
        position.commit(writer, &self.transactions, relations, &tally, &[])?;
        self.executor.log_reports();
        Ok(())
    }
}
