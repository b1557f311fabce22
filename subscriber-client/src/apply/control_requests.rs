//! What other commands and the target's DBA ask of the running worker, read from the target.

use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;
use pgmi_wire::Lsn;

use super::relation_map::RelationMap;
use crate::pg::{Connection, Every, TICK};
use crate::store::pause::{self, Pause};
use crate::store::{SubscriptionRow, TargetSession};

const POLL: Duration = Duration::from_millis(200);
const SLOW_POLL: Duration = Duration::from_secs(1);

/// After each reading, apply gets this many times as long as it took. So a distant target is asked less often.
const REST_FACTOR: u32 = 8;

pub struct ControlRequests {
    target_session: TargetSession,
    next_poll: Instant,
    slow_poll: Every,
    pause: Option<Pause>,
    /// The commit LSN of the transaction to pass over.
    skip: Option<Lsn>,
}

impl ControlRequests {
    pub fn read(target_session: &TargetSession, relations: &mut RelationMap) -> Result<Self> {
        let mut requests = Self {
            target_session: target_session.clone(),
            next_poll: Instant::now() + POLL,
            slow_poll: Every::new(SLOW_POLL),
            pause: None,
            skip: None,
        };
        requests.read_requests(relations.connection())?;
        Ok(requests)
    }

    pub fn pause(&self) -> Option<Pause> {
        self.pause
    }

    /// Whether `pgmi skip` has named the transaction that commits here.
    pub fn skips(&self, commit_lsn: Lsn) -> bool {
        self.skip == Some(commit_lsn)
    }

    /// Reads them again if it is time. Returns whether the target's replica triggers have changed.
    pub fn refresh(&mut self, relations: &mut RelationMap) -> Result<bool> {
        let began = Instant::now();
        if began < self.next_poll {
            return Ok(false);
        }
        self.read_requests(relations.connection())?;
        let took = began.elapsed();
        // Whoever has asked for a pause is waiting, so those readings come closer together.
        let rest = if self.pause.is_some_and(|pause| pause != Pause::NEVER) {
            TICK.max(took)
        } else {
            POLL.max(took * REST_FACTOR)
        };
        let mut have_triggers_changed = false;
        if self.pause.is_none() && self.slow_poll.is_due() {
            self.target_session.check(relations.connection())?;
            have_triggers_changed = relations.have_triggers_changed()?;
        }
        self.next_poll = Instant::now() + rest;
        Ok(have_triggers_changed)
    }

    fn read_requests(&mut self, control: &mut Connection) -> Result<()> {
        let slot = &self.target_session.slot;
        let has_pauses;
        (self.skip, has_pauses) = SubscriptionRow::requests(control, slot)?;
        self.pause = if has_pauses { pause::take(control, slot)? } else { None };
        Ok(())
    }
}
