//! One attempt to sync one table, and what all attempts share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use pgmi_wire::Lsn;

use crate::apply::SpoolDir;
use crate::model::error::{Error, Result};
use crate::model::fingerprint::Fingerprint;
use crate::model::interrupt::{Interrupt, lock};
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::RunOptions;
use crate::model::sql::TableName;
use crate::model::table::{CopyMethod, TableRecord};
use crate::pg::Server;
use crate::relay::RelayCommand;
use crate::store::TargetSession;
use crate::telemetry::{Metrics, SyncMeter};

#[derive(Clone)]
pub struct SyncSetup {
    pub source: Server,
    pub relay: Option<RelayCommand>,
    pub target_session: TargetSession,
    pub options: RunOptions,
    pub encoding: String,
    pub spool_dir: SpoolDir,
    pub metrics: Metrics,
}

/// What the threads of all groups tell the supervisor and each other.
#[derive(Default)]
pub(super) struct Shared {
    /// The latest snapshot's LSN. The stream has to get that far.
    pub latest_snapshot: AtomicU64,
    /// Tables can share a constraint, through a domain or a parent.
    pub dropping_constraints: Mutex<()>,
}

impl SyncSetup {
    pub(super) fn interrupted_by(&self, interrupt: &Interrupt) -> Self {
        Self {
            source: self.source.interrupted_by(interrupt),
            target_session: self.target_session.interrupted_by(interrupt),
            ..self.clone()
        }
    }

    pub(super) fn interrupt(&self) -> &Interrupt {
        &self.source.interrupt
    }

    pub(super) fn slot(&self) -> &str {
        &self.target_session.slot
    }
}

/// A table that has its rows and indexes, and little left in the queue.
pub struct CaughtUp {
    pub snapshot_lsn: Lsn,
    /// As it was at the snapshot, so that what has happened to it since can be found.
    pub source: Fingerprint,
    pub rows: u64,
}

pub(super) struct Attempt {
    pub record: TableRecord,
    pub target: TargetOid,
    pub target_name: TableName,
    /// No copy has touched the target table, so rows in it are not pgmi's to remove.
    pub is_new: bool,
    /// An earlier attempt has failed.
    pub is_retry: bool,
    pub meter: SyncMeter,
    pub is_cancelled: AtomicBool,
    /// Until this is set, no thread touches the target table for it.
    pub is_at_work: AtomicBool,
    pub has_begun: AtomicBool,
    pub has_copied_rows: AtomicBool,
    /// Once it is set, no thread touches the table for this attempt.
    pub outcome: Mutex<Option<Result<CaughtUp>>>,
}

impl Attempt {
    pub fn oid(&self) -> SourceOid {
        self.record.oid()
    }

    pub fn method(&self) -> CopyMethod {
        self.record.state.copy_method().unwrap_or(CopyMethod::Reload)
    }

    pub fn check(&self) -> Result<()> {
        if self.is_cancelled.load(SeqCst) { Err(Error::interrupted()) } else { Ok(()) }
    }

    /// Call it before the first work on the target table. It ends an attempt that is cancelled.
    pub fn may_start_work(&self) -> bool {
        self.is_at_work.store(true, SeqCst);
        self.check().map_err(|error| self.end(Err(error))).is_ok()
    }

    pub fn end(&self, outcome: Result<CaughtUp>) {
        lock(&self.outcome).get_or_insert(outcome);
    }

    pub fn end_all<'a>(attempts: impl IntoIterator<Item = &'a Arc<Self>>, error: &Error) {
        attempts.into_iter().for_each(|attempt| attempt.end(Err(error.repeated())));
    }
}
