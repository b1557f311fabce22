//! One attempt to sync one table, and what all attempts share.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::options::RunOptions;
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::{CaughtUp, CopyMethod, TableRecord};
use pgmi_wire::Lsn;

use crate::apply::SpoolDir;
use crate::pg::{Connection, Interrupt, Server, TICK, lock};
use crate::relay::RelayCommand;
use crate::store::{SubscriptionRow, TargetSession};
use crate::target::Prefetcher;
use crate::telemetry::{Metrics, SyncMeter};

#[derive(Clone)]
pub struct SyncSetup {
    pub source: Server,
    pub relay: Option<RelayCommand>,
    pub target_session: TargetSession,
    pub prefetcher: Prefetcher,
    pub options: RunOptions,
    pub encoding: String,
    pub spool_dir: SpoolDir,
    pub metrics: Metrics,
}

/// What the threads of all groups tell the coordinator and each other.
#[derive(Default)]
pub(super) struct Shared {
    /// The latest snapshot's LSN. The stream has to get that far.
    pub latest_snapshot: AtomicU64,
    /// A group sets it, and waits until the next stream has cleared it.
    pub needs_new_stream: AtomicBool,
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

    /// Waits until the stream is applied up to `lsn`. Returns false if it `gives_up` before that.
    pub(super) fn wait_for_stream(
        &self,
        lsn: Lsn,
        control: &mut Connection,
        gives_up: impl Fn() -> bool,
    ) -> Result<bool> {
        let mut is_there = false;
        self.interrupt().wait_until(TICK, || {
            is_there = SubscriptionRow::require(control, self.slot())?.applied_lsn >= lsn;
            Ok(is_there || gives_up())
        })?;
        Ok(is_there)
    }

    pub(super) fn slot(&self) -> &str {
        &self.target_session.slot
    }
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
    is_cancelled: AtomicBool,
    /// Until this is set, no thread touches the target table for it.
    is_at_work: AtomicBool,
    has_begun: AtomicBool,
    has_copied_rows: AtomicBool,
    /// Once it is set, no thread touches the table for this attempt.
    outcome: Mutex<Option<Result<CaughtUp>>>,
}

impl Attempt {
    pub fn new(
        record: TableRecord,
        (target, target_name): (TargetOid, TableName),
        is_new: bool,
        is_retry: bool,
        meter: SyncMeter,
    ) -> Self {
        Self {
            record,
            target,
            target_name,
            is_new,
            is_retry,
            meter,
            is_cancelled: false.into(),
            is_at_work: false.into(),
            has_begun: false.into(),
            has_copied_rows: false.into(),
            outcome: Mutex::default(),
        }
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
    }

    pub fn is_at_work(&self) -> bool {
        self.is_at_work.load(SeqCst)
    }

    /// Call it once the target table may hold rows of this copy.
    pub fn note_begun(&self) {
        self.has_begun.store(true, SeqCst);
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(SeqCst)
    }

    pub fn note_copied_rows(&self) {
        self.has_copied_rows.store(true, SeqCst);
    }

    pub fn has_copied_rows(&self) -> bool {
        self.has_copied_rows.load(SeqCst)
    }

    pub fn take_outcome(&self) -> Option<Result<CaughtUp>> {
        lock(&self.outcome).take()
    }

    pub fn oid(&self) -> SourceOid {
        self.record.oid()
    }

    pub fn method(&self) -> CopyMethod {
        self.record.state().copy_method().unwrap_or(CopyMethod::Reload)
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
