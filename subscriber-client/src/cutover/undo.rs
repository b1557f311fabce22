//! Undoing a cutover that has not finished.

use std::time::Duration;

use pgmi_core::model::error::{Error, Result};

use super::hooks::Hooks;
use super::lock::{check_is_whole, claim, connect_to_source, lock};
use super::reverse_setup;
use super::scope::{CutoverScope, Rival, WholeMove};
use crate::pg::{Connection, Endpoints, own_backend};
use crate::source::fence::{Claim, Fence};
use crate::store::{SubscriptionRow, cutover, reverse};

const END_TIMEOUT: Duration = Duration::from_secs(5);

/// Of several subscriptions, the last in this order counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Undone {
    Nothing,
    Preparations,
    Fence,
    /// The subscription has finished, so nothing was undone.
    TooLate,
}

/// What is left of an attempt on one subscription, once it has closed its connections.
pub(super) struct Abandoned {
    pub source_pid: i32,
    pub target_pid: i32,
    pub claim: Option<Claim>,
    pub is_resumed: bool,
    pub may_have_finished: bool,
}

impl Abandoned {
    /// Lifts the fence if that is safe without the target. Returns whether it was up, once it is known to be down.
    fn lift(&self, endpoints: &Endpoints) -> Result<Option<bool>> {
        let Some(claim) = &self.claim else { return Ok((!self.is_resumed).then_some(false)) };
        let mut source = connect_to_source(endpoints)?;
        // It may still hold the lock of a table, or wait for one.
        source.end_backends(own_backend(self.source_pid), END_TIMEOUT)?;
        claim.lift(&mut source)
    }
}

/// After an error or a signal. The fences are lifted first, and without the target if that is safe.
pub(super) fn undo_own(
    scope: &CutoverScope,
    attempts: &[Abandoned],
    is_fenced: bool,
    hooks: &mut Hooks,
) -> Result<Undone> {
    let scope = &scope.uninterrupted();
    let each = || scope.parts.iter().zip(attempts);
    let may_have_finished = scope.whole.is_some_and(WholeMove::may_have_decided)
        || attempts.iter().any(|own| own.may_have_finished);
    let mut lifted = None;
    if !may_have_finished {
        // One database that cannot be reached must not keep the others behind their fences.
        let outcomes: Vec<Result<Option<bool>>> =
            each().map(|(part, own)| part.run(|endpoints| own.lift(endpoints))).collect();
        let all: Option<Vec<bool>> = outcomes.into_iter().collect::<Result<_>>()?;
        lifted = all.map(|were_up| were_up.contains(&true));
    }
    if lifted.is_some() {
        hooks.resume();
    }
    let undone = scope.servers.target.connect().and_then(|mut target| {
        attempts
            .iter()
            .try_for_each(|own| target.end_backends(own_backend(own.target_pid), END_TIMEOUT))?;
        if is_fenced || scope.whole.is_some() {
            return abort(scope, Rival::Stays, hooks);
        }
        let saved = SubscriptionRow::require(
            &mut lock(&scope.servers, Rival::Stays)?,
            &scope.servers.slot,
        )?;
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

/// A subscription whose fence is down, with its cutover's lock.
struct Lifted {
    source: Connection,
    target: Connection,
    was_up: bool,
    has_begun: bool,
}

/// With no subscription on the target, it lifts the fence that one has left. The clients go on as soon as the source
/// takes writes.
pub fn abort(scope: &CutoverScope, rival: Rival, hooks: &mut Hooks) -> Result<Undone> {
    if let Some(whole) = scope.whole {
        whole.lock(rival)?;
        if whole.decision()?.is_some() {
            return Ok(Undone::TooLate);
        }
    }
    let mut all = Vec::new();
    for part in &scope.parts {
        match part.run(|endpoints| lift(endpoints, scope.whole, rival))? {
            Some(lifted) => all.push(lifted),
            None => return Ok(Undone::TooLate),
        }
    }
    hooks.resume();
    let mut undone = Undone::Nothing;
    for (part, lifted) in scope.parts.iter().zip(all) {
        undone = undone.max(part.run(|endpoints| remove_preparations(endpoints, lifted))?);
    }
    scope.whole.map_or(Ok(()), WholeMove::undo).map(|()| undone)
}

/// `None` if it is too late.
fn lift(
    endpoints: &Endpoints,
    whole: Option<&dyn WholeMove>,
    rival: Rival,
) -> Result<Option<Lifted>> {
    let slot = &endpoints.slot;
    let fence = Fence::of(slot);
    let mut target = lock(endpoints, rival).map_err(|error| {
        error.context("only the target knows whether the cutover has finished").with_hint(format!(
            "if the application has not moved to the target, then on the source, run: {}",
            fence.statements_to_lift()
        ))
    })?;
    let saved = SubscriptionRow::load(&mut target, slot)?;
    if saved.as_ref().is_some_and(SubscriptionRow::is_finished) {
        return Ok(None);
    }
    saved.iter().try_for_each(|saved| check_is_whole(saved, whole))?;
    let mut source = connect_to_source(endpoints)?;
    if saved.is_none() && reverse::is_live(slot, &mut source)? {
        return Ok(None);
    }
    cutover::take_over_source(&mut source, slot)?;
    let mut was_up = false;
    if fence.is_up(&mut source)?.is_some() {
        let lifted = claim(slot, whole, &mut source, &mut target)?.lift(&mut source)?;
        was_up = lifted.ok_or_else(|| {
            Error::stop("another command has taken the fence over", "run this one again")
        })?;
    }
    let has_begun = saved.as_ref().is_some_and(SubscriptionRow::is_in_cutover);
    Ok(Some(Lifted { source, target, was_up, has_begun }))
}

fn remove_preparations(endpoints: &Endpoints, lifted: Lifted) -> Result<Undone> {
    let Lifted { mut source, mut target, was_up, has_begun } = lifted;
    if has_begun {
        reverse_setup::remove(endpoints, &mut source, &mut target)?;
    }
    Fence::of(&endpoints.slot).remove(&mut source)?;
    if has_begun {
        cutover::set(&mut target, &endpoints.slot, None)?;
    }
    Ok(match (was_up, has_begun) {
        (true, _) => Undone::Fence,
        (false, true) => Undone::Preparations,
        (false, false) => Undone::Nothing,
    })
}
