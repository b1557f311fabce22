//! The source transactions that share one target transaction. They are kept for a retry until that has committed.

use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;
use pgmi_core::model::tally::Tally;
use pgmi_core::plan::Method;

use super::early_apply::EarlyApply;
use super::executor::{Executor, WriteRules};
use super::jobs::Jobs;
use super::position::Position;
use super::relation_map::RelationMap;
use super::shared_changes::SharedChanges;
use super::transaction::SourceTransaction;
use crate::target::Writer;

/// A group takes no more transactions past any of these, or past its share of the `Budget`.
const MAX_TRANSACTIONS: usize = 32_768;

/// The target cannot prune the versions of a row until they commit, and each lookup passes them all.
const MAX_UNCOLLAPSED: usize = 1000;
/// The rest of the target's lock table is for its other sessions.
const MAX_LOCK_SHARE: f64 = 0.25;
const MAX_AGE: Duration = Duration::from_millis(250);
/// Each table of a group costs a few statements, however few rows it has.
const MAX_AGE_IN_BACKLOG: Duration = Duration::from_secs(1);
/// How long a group waits for more of a backlog. Ending it early costs its tables' statements twice.
const BACKLOG_WAIT: Duration = Duration::from_millis(10);
const BACKLOG_WAIT_PER_TABLE: Duration = Duration::from_micros(100);

pub struct CommitGroup {
    transactions: Vec<SourceTransaction>,
    executor: Executor,
    /// While this is set, it has all the changes, and the executor has been given none.
    to_share: Option<SharedChanges>,
    /// How many of the transactions the executor has been given.
    written: usize,
    /// What it has done, once its commit is sent.
    tally: Tally,
    bytes: u64,
    rules: WriteRules,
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
            tally: Tally::default(),
            bytes: 0,
            rules: rules.clone(),
            to_share: (rules.budget.apply_jobs > 1 && !early_apply.is_open())
                .then(SharedChanges::default),
            written: 0,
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
        let is_shared = self
            .to_share
            .as_mut()
            .map_or(Ok(false), |shared| shared.add(&transaction, relations, &self.rules));
        self.bytes += transaction.spool.bytes();
        self.transactions.push(transaction);
        if is_shared? { Ok(()) } else { self.write_alone(relations, writer) }
    }

    fn write_alone(&mut self, relations: &mut RelationMap, writer: &mut Writer) -> Result<()> {
        self.to_share = None;
        let first = std::mem::replace(&mut self.written, self.transactions.len());
        self.transactions[first..]
            .iter()
            .try_for_each(|transaction| self.executor.add(transaction, relations, writer))
    }

    pub fn transaction_count(&self) -> usize {
        self.transactions.len()
    }

    pub fn is_worth_sharing(&self) -> bool {
        self.to_share.as_ref().is_some_and(SharedChanges::is_worth_sharing)
    }

    /// Writes the group over several connections, and commits it. Returns false if that was rolled back, and the group is
    /// left for `send_commit`. No other commit may be under way, and an error must end the session.
    pub fn commit_shared(
        &mut self,
        relations: &RelationMap,
        writer: &mut Writer,
        jobs: &mut Jobs,
        position: &mut Position,
    ) -> Result<bool> {
        let Some(shared) = self.to_share.take() else { return Ok(false) };
        match shared.write(writer, jobs) {
            Ok((followers, tally)) => {
                let commit = |prepared: &[String]| {
                    position.commit(writer, &self.transactions, relations, &tally, prepared)
                };
                if jobs.commit_together(followers, commit)? {
                    return Ok(true);
                }
            }
            Err(error) if error.is_interrupted() => return Err(error),
            Err(error) => log::debug!("writing the group again on one connection: {error}"),
        }
        writer.roll_back()?;
        writer.queue("BEGIN").map(|()| false)
    }

    /// Its share of what the `Budget` lets a group keep.
    pub fn fullness(&self) -> f64 {
        (self.bytes as f64 / self.rules.budget.commit_group_bytes as f64)
            .max(self.transactions.len() as f64 / MAX_TRANSACTIONS as f64)
    }

    pub fn is_full(&self) -> bool {
        self.fullness() >= 1.0
            || self
                .to_share
                .as_ref()
                .is_some_and(|shared| shared.is_full(self.rules.budget.write_set_bytes))
            || self.executor.batcher().uncollapsed() >= MAX_UNCOLLAPSED
            || self.executor.batcher().lock_share() >= MAX_LOCK_SHARE
            || self.executor.batcher().has_deferrable_trigger()
    }

    pub fn is_overdue(&self, has_backlog: bool) -> bool {
        self.began.elapsed() >= if has_backlog { MAX_AGE_IN_BACKLOG } else { MAX_AGE }
    }

    pub fn backlog_wait(&self) -> Duration {
        (BACKLOG_WAIT + BACKLOG_WAIT_PER_TABLE * self.executor.batcher().waiting_tables() as u32)
            .min(MAX_AGE)
    }

    pub fn send_commit(
        &mut self,
        relations: &mut RelationMap,
        writer: &mut Writer,
        position: &mut Position,
    ) -> Result<()> {
        self.write_alone(relations, writer)?;
        self.tally = self.executor.finish(writer)?;
        position.send_commit(writer, &self.transactions, relations, &self.tally, &[])
    }

    /// Call it once its commit has succeeded.
    pub fn confirm(mut self, position: &mut Position) {
        position.confirm(&self.transactions, &self.tally);
        self.executor.log_reports();
    }
}
