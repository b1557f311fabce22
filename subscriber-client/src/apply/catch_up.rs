//! Applies a table's changes from the queue. Each is removed in the transaction that applies it.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::RunOptions;
use pgmi_core::model::tally::Tally;
use pgmi_core::plan::Method;
use pgmi_wire::internal::{Compression, Encoder};
use pgmi_wire::{Change, Commit, Decoder, FORMAT_VERSION, Lsn, Message};

use super::buffer::{StreamEvent, TransactionBuffer};
use super::executor::{Executor, WriteRules};
use super::relation_map::RelationMap;
use super::spool::SpoolDir;
use super::transaction::SourceTransaction;
use crate::store::queue::{self, QueueBatch, QueueKey};
use crate::store::{SubscriptionRow, notes};
use crate::target::{Expect, Writer};
use crate::telemetry::{Metrics, crash_point};

/// The transactions in one row of the queue, each with its changes.
pub fn queued_changes(frames: &[u8]) -> Result<Vec<(Commit, Vec<Change>)>> {
    let read = || {
        let mut decoder = Decoder::with_mixed_batches();
        let mut changes = vec![];
        let mut all = vec![];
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

/// What one transaction has taken from the queue.
#[derive(Default)]
pub struct Pass {
    pub bytes: usize,
    pub may_have_more: bool,
}

pub enum PassOutcome {
    Applied(Pass),
    /// The queue has values in binary form, and the target's types have since come to need text.
    NeedsText,
}

pub struct CatchUp {
    slot: String,
    table: SourceOid,
    rules: WriteRules,
    metrics: Metrics,
    /// The last row that was applied.
    applied: QueueKey,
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
        options: &RunOptions,
        spool_dir: &SpoolDir,
        metrics: &Metrics,
    ) -> Self {
        Self {
            slot: slot.to_owned(),
            table,
            rules: WriteRules::of(options),
            metrics: metrics.clone(),
            applied: QueueKey::default(),
            skipped: None,
            joiner: Encoder::new(FORMAT_VERSION, Compression::None, ""),
            buffer: TransactionBuffer::new(spool_dir.clone()),
        }
    }

    /// Applies the next rows in one transaction, which ends with one of the source's. `relations` must have the
    /// table as streaming from its snapshot. After an error, roll the writer back.
    pub fn apply_next(
        &mut self,
        relations: &mut RelationMap,
        writer: &mut Writer,
    ) -> Result<PassOutcome> {
        let mut method = Method::Sets;
        loop {
            let error = match self.apply_by(method, relations, writer) {
                Ok(pass) => return Ok(pass),
                Err(error) => error,
            };
            method = method.after(&error).ok_or(error)?;
            writer.roll_back()?;
            relations.forget_target_of(self.table);
        }
    }

    fn apply_by(
        &mut self,
        method: Method,
        relations: &mut RelationMap,
        writer: &mut Writer,
    ) -> Result<PassOutcome> {
        let mut last = self.applied;
        let mut rows = 0;
        let mut pass = Pass::default();
        let mut executor = Executor::new(method, &self.rules);
        loop {
            let reading = queue::read(relations.connection(), &self.slot, self.table, last)?;
            if reading.count() == 0 && rows == 0 {
                return Ok(PassOutcome::Applied(pass));
            }
            if rows == 0 {
                writer.queue("BEGIN")?;
            }
            let transactions = self.decode(&reading, &mut last, relations)?;
            if need_text(&transactions, relations)? {
                return writer.roll_back().map(|()| PassOutcome::NeedsText);
            }
            for transaction in &transactions {
                executor.add(transaction, relations, writer)?;
            }
            rows += reading.count() as u64;
            pass = Pass { bytes: pass.bytes + reading.bytes(), may_have_more: reading.is_full() };
            if !reading.is_full()
                || !queue::is_split_after(relations.connection(), &self.slot, self.table, last)?
            {
                break;
            }
        }
        let tally = executor.finish(writer)?;
        writer.queue_query(
            queue::removal(&self.slot, self.table, self.applied, last),
            Expect::Rows(rows),
        )?;
        if let Some(lsn) = self.skipped {
            writer.queue_query(notes::of_skip(&self.slot, &[self.table], lsn), Expect::Anything)?;
        }
        writer.count_rows(&self.slot, &tally.growth)?;
        writer.queue_query(SubscriptionRow::counting(&self.slot, &tally), Expect::Anything)?;
        writer.commit_copy()?;
        crash_point("after-apply-queue");
        (self.applied, self.skipped) = (last, None);
        // The transactions were counted when they were queued.
        self.metrics.record(&Tally { transactions: 0, ..tally });
        executor.log_reports();
        Ok(PassOutcome::Applied(pass))
    }

    /// Sets `last` to the key of the last row.
    fn decode(
        &mut self,
        reading: &QueueBatch,
        last: &mut QueueKey,
        relations: &mut RelationMap,
    ) -> Result<Vec<SourceTransaction>> {
        let skipped = SubscriptionRow::skipped_lsns(relations.connection(), &self.slot)?;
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
        Ok(transactions)
    }
}

fn need_text(transactions: &[SourceTransaction], relations: &mut RelationMap) -> Result<bool> {
    for SourceTransaction { commit, spool } in transactions {
        for relation in spool.relations() {
            if relations.needs_text(relation, commit.lsn)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
