//! Keeping a slot to one target.

use super::Supervisor;
use super::session::Session;
use crate::model::error::{Error, Result};
use crate::source::{SourceInfo, slot_owner};
use crate::store::Subscription;

/// `saved` has the identity of this target's subscription, if it has one.
pub fn check_slot_owner(info: &SourceInfo, name: &str, saved: Option<Option<&str>>) -> Result<()> {
    let checked = info.slot.iter().try_for_each(|slot| slot.check_owner(name, saved));
    checked.map_err(|error: Error| {
        error.with_hint(
            "check --target, or choose another name with --slot. If whoever read that slot is gone for good, \
             take it over with pgmi run --adopt-slot",
        )
    })
}

impl Supervisor {
    /// Call it once the state is saved, and before any position is acknowledged.
    pub(super) fn claim_slot(
        &self,
        session: &mut Session,
        saved: Option<&Subscription>,
        is_new: bool,
    ) -> Result<()> {
        let (name, slot) = (&self.endpoints.slot, session.info.slot.as_ref().filter(|_| !is_new));
        let known = saved.and_then(|saved| saved.identity.as_deref());
        if !session.info.may_create
            || slot.zip(known).is_some_and(|(slot, identity)| slot.is_recorded_for(identity))
        {
            return Ok(());
        }
        let (identity, database) = Subscription::describe(&mut session.control, name)?;
        slot_owner::record(&mut session.source, name, &identity, &database)
    }
}
