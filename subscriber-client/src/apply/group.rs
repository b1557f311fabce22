//! The source transactions that share one open target transaction. They are kept for a replay.

use std::time::{Duration, Instant};

use super::Routes;
use super::bet::IMPATIENT;
use super::merge::Merger;
use super::progress::Progress;
use super::transaction::Transaction;
use crate::error::Result;
use crate::load::Writer;
use crate::watch::Tally;

/// A group takes no more transactions past any of these.
const MOST_TRANSACTIONS: usize = 10_000;
const MOST_BYTES: u64 = 8 << 20;
const LONGEST: Duration = Duration::from_millis(250);

pub struct Group {
    pub transactions: Vec<Transaction>,
    merger: Merger,
    tally: Tally,
    bytes: u64,
    began: Instant,
}

impl Group {
    pub fn begin(writer: &mut Writer, ordered: bool, is_beside_bet: bool) -> Result<Self> {
        writer.queue("BEGIN")?;
        if is_beside_bet {
            writer.queue(IMPATIENT)?;
        }
        Ok(Self {
            transactions: Vec::new(),
            merger: Merger::new(ordered),
            tally: Tally::default(),
            bytes: 0,
            began: Instant::now(),
        })
    }

    /// Keeps the transaction even if writing it fails.
    pub fn add(
        &mut self,
        transaction: Transaction,
        routes: &mut Routes,
        writer: &mut Writer,
    ) -> Result<()> {
        let written =
            self.merger.add_transaction((&transaction, 0), routes, writer, &mut self.tally);
        self.bytes += transaction.spool.bytes();
        self.transactions.push(transaction);
        written
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MOST_BYTES || self.transactions.len() >= MOST_TRANSACTIONS
    }

    pub fn is_overdue(&self) -> bool {
        self.began.elapsed() >= LONGEST
    }

    pub fn commit(&mut self, writer: &mut Writer, progress: &mut Progress) -> Result<()> {
        self.merger.flush(writer)?;
        let Some(last) = self.transactions.last() else { return Ok(()) };
        progress.commit(writer, &last.commit, &self.tally, &[])
    }
}
