//! When a reading of the source's catalog may be given to the registry.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_wire::Lsn;

use crate::source::{CatalogSnapshot, DdlCounter, PublicationMonitor};

/// A commit can be in the stream before sessions see it, while it waits for a standby. So a snapshot has to show this
/// many of the last transactions with DDL.
const REMEMBERED_XIDS: usize = 256;

const REST_FACTOR: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(2);

pub(super) enum SchemaTracking {
    /// A reading counts at once, since the stream says nothing of DDL.
    Polled,
    /// Under `--ddl`, a reading counts only at the place in the stream that it shows.
    Captured {
        log: SourceOid,
        /// A reading that the stream has not reached yet.
        pending: Option<CatalogSnapshot>,
        /// The transactions with DDL that this attempt has applied last.
        xids: VecDeque<u64>,
        /// The source's counter at the last reading that the stream has reached, unless DDL has been replayed since.
        counter: Option<DdlCounter>,
        /// The next reading waits until then, so that many statements share one.
        not_before: Instant,
    },
}

/// What the stream has reached.
pub(super) enum Reached {
    Nothing,
    Snapshot(CatalogSnapshot),
    /// The reading lacks DDL that has been applied, so another has to be made.
    OutdatedSnapshot,
}

impl SchemaTracking {
    pub fn new(ddl_log: Option<SourceOid>) -> Self {
        ddl_log.map_or(Self::Polled, |log| Self::Captured {
            log,
            pending: None,
            xids: VecDeque::new(),
            counter: None,
            not_before: Instant::now(),
        })
    }

    pub fn ddl_log(&self) -> Option<SourceOid> {
        if let Self::Captured { log, .. } = self { Some(*log) } else { None }
    }

    pub fn is_captured(&self) -> bool {
        self.ddl_log().is_some()
    }

    /// Where the stream has to be for the reading that waits.
    pub fn pending_lsn(&self) -> Option<Lsn> {
        if let Self::Captured { pending: Some(snapshot), .. } = self {
            Some(snapshot.lsn)
        } else {
            None
        }
    }

    /// While the source's counter equals this, the target has had all its DDL.
    pub fn counter(&self) -> Option<DdlCounter> {
        if let Self::Captured { counter, .. } = self { *counter } else { None }
    }

    pub fn note_replayed(&mut self, xid: u64) {
        if let Self::Captured { xids, counter, .. } = self {
            *counter = None;
            xids.push_front(xid);
            xids.truncate(REMEMBERED_XIDS);
        }
    }

    /// For a client that keeps running. A listing takes the longer, the more tables there are.
    pub fn rest_after_listing(&mut self, took: Duration) {
        if let Self::Captured { not_before, .. } = self {
            *not_before = Instant::now() + (REST_FACTOR * took).min(LONGEST_REST);
        }
    }

    /// Reads the catalog unless the tables are current or a reading waits.
    pub fn advance(
        &mut self,
        monitor: &PublicationMonitor,
        are_tables_current: bool,
        applied_lsn: Lsn,
    ) -> Result<Reached> {
        let Self::Captured { pending, xids, counter, not_before, .. } = self else {
            return Ok(Reached::Nothing);
        };
        if pending.is_none() && !are_tables_current && Instant::now() >= *not_before {
            *pending = Some(monitor.snapshot()?);
        }
        Ok(match pending.take_if(|snapshot| snapshot.lsn <= applied_lsn) {
            None => Reached::Nothing,
            Some(snapshot) if xids.iter().all(|&xid| snapshot.shows(xid)) => {
                *counter = snapshot.ddl_counter;
                Reached::Snapshot(snapshot)
            }
            Some(_) => Reached::OutdatedSnapshot,
        })
    }
}
