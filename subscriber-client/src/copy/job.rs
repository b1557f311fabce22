//! The copy of one table at one snapshot.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use crossbeam_channel::Sender;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::tally::Growth;
use pgmi_core::sql::RelationMapping;
use pgmi_wire::Rows;

use super::attempt::{Attempt, Shared, SyncSetup};
use super::plan::TablePlan;
use crate::pg::lock;
use crate::schema::mismatch;
use crate::source::{HeldSnapshot, Snapshot};
use crate::store::table_sync::TableSync;
use crate::target::{Writer, not_valid};

/// Each chunk holds it. When the last has been loaded or given up, the table goes on to be finished, or
/// its attempt ends. When the last job goes, so does the snapshot.
pub struct CopyJob {
    pub attempt: Arc<Attempt>,
    pub setup: Arc<SyncSetup>,
    pub shared: Arc<Shared>,
    pub held: Arc<HeldSnapshot>,
    /// Without the extension, rows cross as plain binary COPY.
    pub export_schema: Option<String>,
    pub plan: TablePlan,
    pub mapping: RelationMapping,
    pub has_not_valid: bool,
    /// Its place in the group's `copy_order`.
    pub turn: usize,
    pub state: JobState,
}

/// What the threads that share a job have made of it.
pub struct JobState {
    /// It is not 0 until the copy has begun, and all its blocks have committed.
    blocks_left: AtomicU64,
    failure: Mutex<Option<Error>>,
    to_finish: Sender<Arc<Attempt>>,
}

impl JobState {
    pub fn new(to_finish: &Sender<Arc<Attempt>>) -> Self {
        Self {
            blocks_left: u64::MAX.into(),
            failure: Mutex::default(),
            to_finish: to_finish.clone(),
        }
    }
}

impl CopyJob {
    pub fn snapshot(&self) -> &Snapshot {
        &self.held.snapshot
    }

    /// The record of a copy that has no rows yet.
    pub fn new_sync(&self) -> TableSync {
        TableSync {
            target: self.attempt.target,
            snapshot_lsn: self.snapshot().lsn,
            source: self.plan.table.fingerprint.clone(),
            blocks: self.plan.blocks(),
            copied: Vec::new(),
            progress: self.attempt.meter.progress(),
        }
    }

    /// Only the first failure is kept.
    pub fn fail(&self, error: Error) {
        lock(&self.state.failure).get_or_insert(error);
    }

    pub fn is_over(&self) -> bool {
        lock(&self.state.failure).is_some() || self.attempt.check().is_err()
    }

    /// Runs `work` in a transaction of its own, in which old rows get past NOT VALID constraints. After
    /// an error, roll the writer back.
    pub fn write<T>(
        &self,
        writer: &mut Writer,
        work: impl FnOnce(&mut Writer) -> Result<T>,
    ) -> Result<T> {
        self.in_transaction(writer, |writer| self.past_not_valid(writer, work))
    }

    pub fn in_transaction<T>(
        &self,
        writer: &mut Writer,
        work: impl FnOnce(&mut Writer) -> Result<T>,
    ) -> Result<T> {
        let _turn = self.has_not_valid.then(|| lock(&self.shared.dropping_constraints));
        writer.queue("BEGIN")?;
        let written = work(writer).and_then(|value| writer.commit_copy().map(|()| value));
        written.map_err(|error| match mismatch::hint_for_row(&self.mapping, &error, &[]) {
            Some(hint) => error.with_hint(hint),
            None => error,
        })
    }

    pub fn past_not_valid<T>(
        &self,
        writer: &mut Writer,
        work: impl FnOnce(&mut Writer) -> Result<T>,
    ) -> Result<T> {
        if self.has_not_valid {
            not_valid::past_not_valid(writer, &self.mapping.table, work)
        } else {
            work(writer)
        }
    }

    /// Queues the statement that records how many of the table's rows are pgmi's after this transaction.
    pub fn count_rows(&self, growth: Growth, writer: &mut Writer) -> Result<()> {
        writer.count_rows(self.setup.slot(), &[(self.attempt.target, growth)].into())
    }

    pub fn count_copied(&self, rows: &Rows) {
        self.setup.metrics.copied_rows.inc_by(rows.len() as u64);
        self.setup.metrics.row_bytes.inc_by(rows.copy_tuples().len() as u64);
    }

    pub fn expect_blocks(&self, count: u64) {
        self.state.blocks_left.store(count, SeqCst);
    }

    pub fn note_committed_blocks(&self, count: u64) {
        self.state.blocks_left.fetch_sub(count, SeqCst);
        self.attempt.note_copied_rows();
    }
}

impl Drop for CopyJob {
    fn drop(&mut self) {
        let unfinished = (self.state.blocks_left.load(SeqCst) > 0).then(Error::interrupted);
        match lock(&self.state.failure).take().or(unfinished) {
            Some(error) => self.attempt.end(Err(error)),
            // If no one receives it, the whole group has failed.
            None => drop(self.state.to_finish.send(self.attempt.clone())),
        }
    }
}
