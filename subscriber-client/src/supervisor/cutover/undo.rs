//! Undoing a cutover that has not finished.

use std::time::Duration;

use super::{Cutover, Hooks, Rival, claim, connect_to_source, lock, reverse};
use crate::model::error::{Error, Result};
use crate::model::interrupt::Interrupt;
use crate::pg::{Endpoints, own_backend};
use crate::source::fence::Fence;
use crate::store::{Subscription, cutover};

const END_TIMEOUT: Duration = Duration::from_secs(5);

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
    let (slot, fence) = (&endpoints.slot, Fence::of(&endpoints.slot));
    let mut target = lock(endpoints, rival).map_err(|error| {
        error.context("only the target knows whether the cutover has finished").with_hint(format!(
            "if the application has not moved to the target, then on the source, run: {}",
            fence.statements_to_lift()
        ))
    })?;
    let saved = Subscription::load(&mut target, slot)?;
    if saved.as_ref().is_some_and(Subscription::is_finished) {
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
    let has_begun = saved.as_ref().is_some_and(Subscription::is_in_cutover);
    if has_begun {
        reverse::remove(endpoints, &mut source, &mut target)?;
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

impl Cutover {
    /// After an error or a signal. The fence is lifted first, and without the target if that is safe.
    pub fn undo(self, hooks: &mut Hooks) -> Result<Undone> {
        let Self {
            endpoints, options, source, target, claim, is_resumed, may_have_finished, ..
        } = self;
        let endpoints = endpoints.interrupted_by(&Interrupt::default());
        let (source_pid, target_pid) = (source.backend_pid(), target.backend_pid());
        drop((source, target));
        // This is whether the fence was up, once it is known to be down.
        let mut lifted = (claim.is_none() && !is_resumed && !may_have_finished).then_some(false);
        if let Some(claim) = claim.filter(|_| !may_have_finished) {
            let mut source = connect_to_source(&endpoints)?;
            // It may still hold the lock of a table, or wait for one.
            source.end_backends(own_backend(source_pid), END_TIMEOUT)?;
            lifted = claim.lift(&mut source)?;
        }
        if lifted.is_some() {
            hooks.resume();
        }
        let undone = endpoints.target.connect().and_then(|mut target| {
            target.end_backends(own_backend(target_pid), END_TIMEOUT)?;
            if options.is_fenced {
                return abort(&endpoints, Rival::Stays, hooks);
            }
            let saved =
                Subscription::require(&mut lock(&endpoints, Rival::Stays)?, &endpoints.slot)?;
            Ok(if saved.is_finished() { Undone::TooLate } else { Undone::Nothing })
        });
        match (undone, lifted) {
            (Ok(Undone::TooLate), _) => Ok(Undone::TooLate),
            (Ok(_), Some(true)) => Ok(Undone::Fence),
            (Err(error), Some(was_up)) => {
                log::warn!(
                    "{}",
                    Error::stop(format!("could not clean up: {error}"), "run pgmi cutover --abort")
                );
                Ok(if was_up { Undone::Fence } else { Undone::Nothing })
            }
            (undone, _) => undone,
        }
    }
}
