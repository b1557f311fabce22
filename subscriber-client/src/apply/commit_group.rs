//! The source transactions that share one open target transaction. They are kept for a serial retry.

use std::time::{Duration, Instant};

use super::RelationMap;
use super::batcher::ChangeBatcher;
use super::early_apply::EarlyApply;
use super::early_load::SHORT_LOCK_TIMEOUT;
use super::position::Position;
use super::transaction::Transaction;
use crate::model::error::Result;
use crate::model::options::Ordering;
use crate::target::Writer;
use crate::telemetry::Tally;

/// A group takes no more transactions past any of these.
const MAX_TRANSACTIONS: usize = 10_000;
const MAX_BYTES: u64 = 8 << 20;
const MAX_AGE: Duration = Duration::from_millis(250);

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
        ordering: Ordering,
        early_apply: &EarlyApply,
    ) -> Result<Self> {
        writer.queue("BEGIN")?;
        if early_apply.is_open() {
            writer.queue(SHORT_LOCK_TIMEOUT)?;
        }
        Ok(Self {
            transactions: Vec::new(),
            batcher: ChangeBatcher::new(ordering),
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

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES || self.transactions.len() >= MAX_TRANSACTIONS
    }

    pub fn is_overdue(&self) -> bool {
        self.began.elapsed() >= MAX_AGE
    }

    pub fn commit(&mut self, writer: &mut Writer, position: &mut Position) -> Result<()> {
        self.batcher.flush(writer)?;
        let Some(last) = self.transactions.last() else { return Ok(()) };
        position.commit(writer, &last.commit, &self.tally, &[])
    }
}
