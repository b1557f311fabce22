//! What other commands and the target's DBA ask of the running worker, read from the target.

use std::time::Duration;

use pgmi_wire::Lsn;

use super::RelationMap;
use crate::model::error::Result;
use crate::model::interrupt::{Every, TICK};
use crate::pg::Connection;
use crate::store::pause::{self, Pause};
use crate::store::{Subscription, TargetSession};

const POLL: Duration = Duration::from_millis(200);
const SLOW_POLL: Duration = Duration::from_secs(1);

pub struct ControlRequests {
    target_session: TargetSession,
    poll: Every,
    paused_poll: Every,
    slow_poll: Every,
    pub pause: Option<Pause>,
    /// The commit LSN of the transaction to pass over.
    pub skip: Option<Lsn>,
}

impl ControlRequests {
    pub fn read(target_session: &TargetSession, relations: &mut RelationMap) -> Result<Self> {
        let (poll, slow_poll) = (Every::new(POLL), Every::new(SLOW_POLL));
        let mut requests = Self {
            target_session: target_session.clone(),
            poll,
            paused_poll: Every::new(TICK),
            slow_poll,
            pause: None,
            skip: None,
        };
        requests.read_requests(&mut relations.control)?;
        Ok(requests)
    }

    /// Reads them again if it is time. Returns whether the target's replica triggers have changed.
    pub fn refresh(&mut self, relations: &mut RelationMap) -> Result<bool> {
        if !(self.poll.is_due() || self.pause.is_some() && self.paused_poll.is_due()) {
            return Ok(false);
        }
        self.read_requests(&mut relations.control)?;
        if !self.slow_poll.is_due() {
            return Ok(false);
        }
        self.target_session.check(&mut relations.control)?;
        relations.catalog.have_triggers_changed(&mut relations.control)
    }

    fn read_requests(&mut self, control: &mut Connection) -> Result<()> {
        let slot = &self.target_session.slot;
        self.pause =
            if pause::is_requested(control, slot)? { pause::take(control, slot)? } else { None };
        self.skip = Subscription::skip_lsn(control, slot)?;
        Ok(())
    }
}
