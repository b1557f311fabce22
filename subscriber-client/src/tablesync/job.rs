//! The copy of one table at one snapshot.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crossbeam_channel::Sender;

use super::attempt::{Attempt, Shared, SyncSetup};
use super::plan::TablePlan;
use crate::model::error::{Error, Result};
use crate::model::interrupt::lock;
use crate::schema::mismatch;
use crate::source::{HeldSnapshot, Snapshot};
use crate::store::table_sync::TableSync;
use crate::target::{NotValid, RelationMapping, Writer};

/// Each chunk holds it. When the last has been loaded or given up, the table goes on to be finished, or
/// its attempt ends. When the last job goes, so does the snapshot.
pub struct Job {
    pub attempt: Arc<Attempt>,
    pub setup: Arc<SyncSetup>,
    pub shared: Arc<Shared>,
    pub held: Arc<HeldSnapshot>,
    /// Without the extension, rows cross as plain binary COPY.
    pub export_schema: Option<String>,
    pub plan: TablePlan,
    pub mapping: RelationMapping,
    pub has_not_valid: bool,
    /// It is not 0 until the copy has begun, and all its blocks have committed.
    pub blocks_left: AtomicU64,
    pub failure: Mutex<Option<Error>>,
    pub to_finish: Sender<Arc<Attempt>>,
}

impl Job {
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
        lock(&self.failure).get_or_insert(error);
    }

    pub fn is_over(&self) -> bool {
        lock(&self.failure).is_some() || self.attempt.check().is_err()
    }

    /// Runs `work` in a transaction of its own, in which old rows get past NOT VALID constraints. After
    /// an error, roll the writer back.
    pub fn write<T>(
        &self,
        writer: &mut Writer,
        work: impl FnOnce(&mut Writer) -> Result<T>,
    ) -> Result<T> {
        let _turn = self.has_not_valid.then(|| lock(&self.shared.dropping_constraints));
        let (table, user) = (&self.mapping.table, writer.connection()?.user());
        writer.queue("BEGIN")?;
        let constraints = if self.has_not_valid {
            NotValid::of(table, writer.connection()?)?
        } else {
            Vec::new()
        };
        let (dropped, kept): (Vec<NotValid>, Vec<NotValid>) =
            constraints.into_iter().partition(NotValid::can_be_dropped);
        let write = |writer: &mut Writer| {
            dropped.iter().try_for_each(|constraint| writer.alter(constraint, NotValid::drop))?;
            let value = work(writer)?;
            dropped
                .iter()
                .try_for_each(|constraint| writer.alter(constraint, NotValid::restore))?;
            writer.commit_copy().map(|()| value)
        };
        write(writer).map_err(|error| {
            if let Some(constraint) = kept.iter().find(|constraint| constraint.raised(&error)) {
                return constraint.refusal(table, &user);
            }
            match mismatch::hint_for_row(&self.mapping, &error, &[]) {
                Some(hint) => error.with_hint(hint),
                None => error,
            }
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let unfinished = (self.blocks_left.load(SeqCst) > 0).then(Error::interrupted);
        match lock(&self.failure).take().or(unfinished) {
            Some(error) => self.attempt.end(Err(error)),
            // If no one receives it, the whole group has failed.
            None => drop(self.to_finish.send(self.attempt.clone())),
        }
    }
}
