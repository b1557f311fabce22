//! What other commands and the target's DBA ask of the running client, read from the target.

use std::time::Duration;

use pgmi_wire::Lsn;

use crate::error::{Error, Result};
use crate::interrupt::Every;
use crate::pq::Connection;
use crate::sql::literal;
use crate::state::{Fence, hold};

const POLL: Duration = Duration::from_millis(200);
const SLOW_POLL: Duration = Duration::from_secs(1);

pub struct Orders {
    fence: Fence,
    poll: Every,
    slow_poll: Every,
    /// No commit at or after this may be applied.
    pub hold: Option<Lsn>,
    /// The transaction to pass over.
    pub skip: Option<Lsn>,
    triggers: Option<String>,
}

impl Orders {
    pub fn read(fence: &Fence, control: &mut Connection) -> Result<Self> {
        let (poll, slow_poll) = (Every::new(POLL), Every::new(SLOW_POLL));
        let mut orders =
            Self { fence: fence.clone(), poll, slow_poll, hold: None, skip: None, triggers: None };
        orders.read_requests(control)?;
        orders.have_triggers_changed(control)?;
        Ok(orders)
    }

    /// Reads them again if it is time. Returns whether the target's replica triggers have changed.
    pub fn refresh(&mut self, control: &mut Connection) -> Result<bool> {
        if !self.poll.is_due() {
            return Ok(false);
        }
        self.read_requests(control)?;
        if !self.slow_poll.is_due() {
            return Ok(false);
        }
        self.fence.check(control)?;
        self.have_triggers_changed(control)
    }

    fn read_requests(&mut self, control: &mut Connection) -> Result<()> {
        let reply = control.query(&format!(
            "SELECT EXISTS (SELECT FROM pgmi.table_state WHERE slot = {slot} AND state = 'stale' \
                 AND source->'memberships' <> '[]')::text, \
             EXISTS (SELECT FROM pgmi.hold WHERE slot = {slot})::text, \
             (SELECT skip_lsn FROM pgmi.subscription WHERE slot = {slot})",
            slot = literal(&self.fence.slot)
        ))?;
        if reply.get(0)? {
            return Err(Error::Restart("a table is to be copied again".into()));
        }
        self.hold = if reply.get(1)? { hold::take(control, &self.fence.slot)? } else { None };
        self.skip = reply.get(2).ok();
        Ok(())
    }

    fn have_triggers_changed(&mut self, control: &mut Connection) -> Result<bool> {
        let now = control.query(
            "SELECT concat((SELECT sum(oid::int8) FROM pg_trigger WHERE tgenabled IN ('R', 'A')), ' ', \
             (SELECT sum(oid::int8) FROM pg_rewrite WHERE ev_enabled IN ('R', 'A')))",
        )?;
        let now: String = now.get(0)?;
        Ok(self.triggers.replace(now.clone()).is_some_and(|before| before != now))
    }
}
