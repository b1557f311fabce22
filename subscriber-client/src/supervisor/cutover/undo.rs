//! Undoing a fenced cutover that has not finished.

use std::time::Duration;

use super::{FencedCutover, connect_to_source, lift_with, lock, reverse};
use crate::model::error::{Error, Result};
use crate::model::interrupt::Interrupt;
use crate::pg::{Endpoints, own_backend};
use crate::source::fence::Fence;
use crate::store::Subscription;
use crate::store::cutover::{self, Phase};

#[derive(PartialEq)]
pub enum Undone {
    Nothing,
    Preparations,
    Fence,
}

/// Undoes a cutover that has not finished. With no subscription on the target, it lifts the fence that one has left.
pub fn abort(endpoints: &Endpoints) -> Result<Undone> {
    let (slot, fence) = (&endpoints.slot, Fence::of(&endpoints.slot));
    let mut target = lock(endpoints).map_err(|error| {
        error.context("only the target knows whether the cutover has finished").with_hint(format!(
            "if the application has not moved to the target, then on the source, run: {}",
            fence.statements_to_lift()
        ))
    })?;
    let (saved, mut source) =
        (Subscription::load(&mut target, slot)?, connect_to_source(endpoints)?);
    let phase = saved.as_ref().and_then(|saved| saved.cutover);
    if phase == Some(Phase::Finished) || saved.is_none() && reverse::is_live(slot, &mut source)? {
        return Err(Error::stop(
            "the cutover has finished, so the target may hold writes that the source lacks",
            format!(
                "after --reverse, roll back with pgmi cutover --fence --slot {} and the servers swapped;\n  \
                 or, to give those writes up, run pgmi drop for each slot, and then pgmi cutover --abort again",
                reverse::name(slot)
            ),
        ));
    }
    let was_up = lift_with(std::slice::from_ref(&fence), &mut source, |_| Ok(()))?;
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

impl FencedCutover {
    /// After an error or a signal. The fence is lifted first, and without the target if that is safe.
    pub fn undo(self) -> Result<Undone> {
        let endpoints = self.endpoints.interrupted_by(&Interrupt::default());
        let (pid, may_have_finished) = (self.source.backend_pid(), self.may_have_finished);
        let target_pid = self.target.backend_pid();
        let fence = self.fence;
        drop((self.source, self.target));
        let mut was_up = false;
        if !may_have_finished {
            let mut source = connect_to_source(&endpoints)?;
            // A statement that raises the fence may still be on its way.
            source.end_backends(own_backend(pid), Duration::from_secs(5))?;
            was_up = lift_with(&[fence], &mut source, |_| Ok(()))?;
        }
        let undone = endpoints.target.connect().and_then(|mut target| {
            target.end_backends(own_backend(target_pid), Duration::from_secs(5))?;
            abort(&endpoints)
        });
        match undone {
            Ok(_) if was_up => Ok(Undone::Fence),
            Err(error) if !may_have_finished => {
                log::warn!(
                    "{}",
                    Error::stop(format!("could not clean up: {error}"), "run pgmi cutover --abort")
                );
                Ok(if was_up { Undone::Fence } else { Undone::Nothing })
            }
            undone => undone,
        }
    }
}
