//! Applies a table's changes from the queue. Each is removed in the transaction that applies it.

use pgmi_wire::internal::{Compression, Encoder};
use pgmi_wire::{Change, Commit, Decoder, FORMAT_VERSION, Lsn, Message};

use super::batcher::{Approach, ChangeBatcher};
use super::buffer::{StreamEvent, TransactionBuffer};
use super::mismatched::MismatchedTables;
use super::spool::SpoolDir;
use super::transaction::Transaction;
use super::{RelationMap, serial};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::oid::SourceOid;
use crate::model::options::OnConflict;
use crate::model::tally::Tally;
use crate::store::queue::{self, Key, Reading};
use crate::store::{Subscription, notes};
use crate::target::{Expect, Writer};
use crate::telemetry::Metrics;
use crate::telemetry::failpoint::crash_point;

/// The queue has values in binary form, and the target's types have since come to need text.
#[derive(Debug, thiserror::Error)]
#[error("its types on the target changed, and the queued values do not fit them")]
pub struct NeedsText;

/// The transactions in one row of the queue, each with its changes.
pub fn queued_changes(frames: &[u8]) -> Result<Vec<(Commit, Vec<Change>)>> {
    let read = || {
        let (mut decoder, mut changes, mut all) = (Decoder::with_mixed_batches(), vec![], vec![]);
        decoder.push(frames);
        while let Some(message) = decoder.next_message()? {
            match message {
                Message::Change(change) => changes.push(change),
                Message::Commit(commit) => all.push((commit, std::mem::take(&mut changes))),
                _ => {}
            }
        }
        decoder.finish().map(|()| all)
    };
    read().map_err(|error| {
        Error::from(error)
            .context("a row of pgmi.queue is damaged")
            .with_hint("copy the table again with pgmi resync")
    })
}

/// How the transactions of one reading are written. Each is tried if the one before has failed.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Sets,
    SetsAfterLookup,
    Serial,
}

/// What one transaction has taken from the queue.
#[derive(Default)]
pub struct Pass {
    pub bytes: usize,
    pub may_have_more: bool,
}

pub struct CatchUp {
    slot: String,
    table: SourceOid,
    policy: OnConflict,
    metrics: Metrics,
    mismatched: MismatchedTables,
    /// The last row that was applied.
    applied: Key,
    /// The last of its skipped transactions that the open one has passed over.
    skipped: Option<Lsn>,
    /// The rows are joined into one stream, so that they share its relations and their mappings.
    joiner: Encoder,
    buffer: TransactionBuffer,
}

impl CatchUp {
    pub fn new(
        slot: &str,
        table: SourceOid,
        policy: OnConflict,
        spool_dir: &SpoolDir,
        metrics: &Metrics,
    ) -> Self {
        Self {
            slot: slot.to_owned(),
            table,
            policy,
            metrics: metrics.clone(),
            mismatched: MismatchedTables::default(),
            applied: Key::default(),
            skipped: None,
            joiner: Encoder::new(FORMAT_VERSION, Compression::None, ""),
            buffer: TransactionBuffer::new(spool_dir.clone()),
        }
    }

    /// Applies the next rows in one transaction, which ends with one of the source's. `relations` must have the
    /// table as streaming from its snapshot. After an error, roll the writer back.
    pub fn apply_next(&mut self, relations: &mut RelationMap, writer: &mut Writer) -> Result<Pass> {
        let mut method = Method::Sets;
        loop {
            let error = match self.apply_by(method, relations, writer) {
                Ok(pass) => return Ok(pass),
                Err(error) => error,
            };
            method = match method {
                Method::Sets if MismatchedTables::may_explain(&error) => Method::SetsAfterLookup,
                _ if method != Method::Serial && error.is_of_this_transaction() => Method::Serial,
                _ => return Err(error),
            };
            writer.roll_back()?;
            relations.forget_target_of(self.table);
        }
    }

    fn apply_by(
        &mut self,
        method: Method,
        relations: &mut RelationMap,
        writer: &mut Writer,
    ) -> Result<Pass> {
        let (mut last, mut rows) = (self.applied, 0);
        let (mut pass, mut tally) = (Pass::default(), Tally::default());
        let mut batcher = ChangeBatcher::new(Approach {
            mismatched: self.mismatched.clone(),
            looks_up_all: method == Method::SetsAfterLookup,
            policy: Some(self.policy),
        });
        loop {
            let reading = queue::read(&mut relations.control, &self.slot, self.table, last)?;
            if reading.count() == 0 && rows == 0 {
                return Ok(pass);
            }
            if rows == 0 {
                writer.queue("BEGIN")?;
            }
            for transaction in self.decode(&reading, &mut last, relations)? {
                if method == Method::Serial {
                    tally += &serial::write(
                        &transaction,
                        self.policy,
                        relations,
                        writer,
                        &mut batcher.reports,
                    )?;
                } else {
                    batcher.add_transaction(&transaction, 0, relations, writer, &mut tally)?;
                }
                // Such a trigger must not see the rows of a later transaction.
                if std::mem::take(&mut batcher.has_deferrable_trigger) {
                    batcher.finish(writer)?;
                    writer.queue("SET CONSTRAINTS ALL IMMEDIATE")?;
                    writer.queue("SET CONSTRAINTS ALL DEFERRED")?;
                }
            }
            rows += reading.count() as u64;
            pass = Pass { bytes: pass.bytes + reading.bytes(), may_have_more: reading.is_full() };
            if !reading.is_full()
                || !queue::is_split_after(&mut relations.control, &self.slot, self.table, last)?
            {
                break;
            }
        }
        batcher.finish(writer)?;
        let tally = batcher.reports.added_to(&tally);
        writer.queue_query(
            queue::removal(&self.slot, self.table, self.applied, last),
            Expect::Rows(rows),
        )?;
        if let Some(lsn) = self.skipped {
            writer.queue_query(notes::of_skip(&self.slot, &[self.table], lsn), Expect::Anything)?;
        }
        writer.count_rows(&self.slot, &tally.growth)?;
        writer.queue_query(Subscription::counting(&self.slot, &tally), Expect::Anything)?;
        writer.commit_copy()?;
        crash_point("after-apply-queue");
        (self.applied, self.skipped) = (last, None);
        // The transactions were counted when they were queued.
        self.metrics.record(&Tally { transactions: 0, ..tally });
        batcher.reports.log();
        Ok(pass)
    }

    /// Sets `last` to the key of the last row.
    fn decode(
        &mut self,
        reading: &Reading,
        last: &mut Key,
        relations: &mut RelationMap,
    ) -> Result<Vec<Transaction>> {
        let skipped = Subscription::skipped_lsns(&mut relations.control, &self.slot)?;
        let mut transactions = Vec::new();
        for row in reading.iter() {
            let (key, frames) = row?;
            for (commit, changes) in queued_changes(frames)? {
                if skipped.contains(&commit.lsn) {
                    let mut changed = changes.iter().flat_map(Change::relations);
                    if changed.any(|relation| relations.is_streaming(relation, commit.lsn)) {
                        self.skipped = Some(commit.lsn);
                    }
                    continue;
                }
                commit.streamed_xid.into_iter().for_each(|xid| self.joiner.stream_start(xid));
                changes.iter().try_for_each(|change| self.joiner.forward(change))?;
                self.joiner.stream_stop();
                self.joiner.commit(&commit);
            }
            self.joiner.drain_frames(|frame, _| self.buffer.push(frame));
            while let Some(event) = self.buffer.next()? {
                if let StreamEvent::Commit(transaction) = event {
                    transactions.push(transaction);
                }
            }
            *last = key;
        }
        for Transaction { commit, spool } in &transactions {
            for relation in spool.relations() {
                if relations.needs_text(relation, commit.lsn)? {
                    return Err(Error::new(ErrorKind::ConcurrentDdl, NeedsText));
                }
            }
        }
        Ok(transactions)
    }
}
