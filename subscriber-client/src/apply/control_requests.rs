//! What other commands and the target's DBA ask of the running client, read from the target.

use std::time::Duration;

use pgmi_wire::Lsn;

use crate::model::error::{Error, Result};
use crate::model::interrupt::Every;
use crate::model::sql::literal;
use crate::pg::Connection;
use crate::store::{TargetSession, pause};

const POLL: Duration = Duration::from_millis(200);
const SLOW_POLL: Duration = Duration::from_secs(1);

pub struct ControlRequests {
    target_session: TargetSession,
    poll: Every,
    slow_poll: Every,
    /// No commit at or after this may be applied.
    pub pause: Option<Lsn>,
    /// The transaction to pass over.
    pub skip: Option<Lsn>,
    triggers: Option<String>,
}

impl ControlRequests {
    pub fn read(target_session: &TargetSession, control: &mut Connection) -> Result<Self> {
        let (poll, slow_poll) = (Every::new(POLL), Every::new(SLOW_POLL));
        let mut requests = Self {
            target_session: target_session.clone(),
            poll,
            slow_poll,
            pause: None,
            skip: None,
            triggers: None,
        };
        requests.read_requests(control)?;
        requests.have_triggers_changed(control)?;
        Ok(requests)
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
        self.target_session.check(control)?;
        self.have_triggers_changed(control)
    }

    fn read_requests(&mut self, control: &mut Connection) -> Result<()> {
        let reply = control.query(&format!(
            "SELECT EXISTS (SELECT FROM pgmi.table_state WHERE slot = {slot} AND state = 'stale' \
                 AND source->'memberships' <> '[]')::text, \
             EXISTS (SELECT FROM pgmi.hold WHERE slot = {slot})::text, \
             (SELECT skip_lsn FROM pgmi.subscription WHERE slot = {slot})",
            slot = literal(&self.target_session.slot)
        ))?;
        if reply.get(0)? {
            return Err(Error::Restart("a table is to be copied again".into()));
        }
        self.pause =
            if reply.get(1)? { pause::take(control, &self.target_session.slot)? } else { None };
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
