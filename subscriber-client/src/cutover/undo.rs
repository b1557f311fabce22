//! Undoing a cutover that has not finished.

use pgmi_core::model::error::{Error, Result};

use super::hooks::Hooks;
use super::lock::{Rival, claim, connect_to_source, lock};
use super::reverse_setup;
use crate::pg::Endpoints;
use crate::source::fence::Fence;
use crate::store::{SubscriptionRow, cutover, reverse};

#[derive(PartialEq)]
pub enum Undone {
    Nothing,
    Preparations,
    Fence,
    /// The subscription has finished, so nothing was undone.
    TooLate,
}

/// With no subscription on the target, it lifts the fence that one has left. The clients go on as soon as the source
/// takes writes.
pub fn abort(endpoints: &Endpoints, rival: Rival, hooks: &mut Hooks) -> Result<Undone> {
    let slot = &endpoints.slot;
    let fence = Fence::of(&endpoints.slot);
    let mut target = lock(endpoints, rival).map_err(|error| {
        error.context("only the target knows whether the cutover has finished").with_hint(format!(
            "if the application has not moved to the target, then on the source, run: {}",
            fence.statements_to_lift()
        ))
    })?;
    let saved = SubscriptionRow::load(&mut target, slot)?;
    if saved.as_ref().is_some_and(SubscriptionRow::is_finished) {
        return Ok(Undone::TooLate);
    }
    let mut source = connect_to_source(endpoints)?;
    if saved.is_none() && reverse::is_live(slot, &mut source)? {
        return Ok(Undone::TooLate);
    }
    cutover::take_over_source(&mut source, slot)?;
    let mut was_up = false;
    if fence.is_up(&mut source)?.is_some() {
        let lifted = claim(slot, &mut source, &mut target)?.lift(&mut source)?;
        was_up = lifted.ok_or_else(|| {
            Error::stop("another command has taken the fence over", "run this one again")
        })?;
    }
    hooks.resume();
    let has_begun = saved.as_ref().is_some_and(SubscriptionRow::is_in_cutover);
    if has_begun {
        reverse_setup::remove(endpoints, &mut source, &mut target)?;
    }
    fence.remove(&mut source)?;
    if has_begun {
        cutover::set(&mut target, slot, None)?;
    }
    Ok(match (was_up, has_begun) {
        (true, _) => Undone::Fence,
        (false, true) => Undone::Preparations,
        (false, false) => Undone::Nothing,
    })
}
