//! Which plugin a new slot gets.

use super::session::Session;
use crate::model::error::Result;
use crate::model::options::Plugin;
use crate::source::{Snapshot, pgoutput_limits, slot};

impl Session {
    /// With no plugin `chosen`, it is pgmi's own if the source loads that.
    pub(super) fn create_slot(
        &mut self,
        chosen: Option<Plugin>,
        has_relay: bool,
    ) -> Result<Snapshot> {
        let name = self.target_session.slot.clone();
        let mut refusal = None;
        if chosen != Some(Plugin::Pgoutput) {
            match slot::create(&mut self.replication, &name, Plugin::PgmiOutput, &self.info) {
                Err(error) if chosen.is_none() && slot::may_be_of_plugin(&error) => {
                    refusal = Some(error)
                }
                outcome => return outcome.inspect(|_| self.info.set_plugin(Plugin::PgmiOutput)),
            }
        }
        self.check_suits_pgoutput()?;
        let snapshot = slot::create(&mut self.replication, &name, Plugin::Pgoutput, &self.info)?;
        self.info.set_plugin(Plugin::Pgoutput);
        if let Some(refusal) = refusal {
            log::warn!("{}", slot::cost_of_pgoutput(&refusal, has_relay));
        }
        Ok(snapshot)
    }

    pub(super) fn check_suits_pgoutput(&mut self) -> Result<()> {
        pgoutput_limits::find(&self.tables.published, &mut self.source)?
            .into_iter()
            .next()
            .map_or(Ok(()), Err)
    }
}
