//! The steps of `cutover --fence`, and undoing them.
//!
//! Until one transaction on the target marks the subscription as finished, the source is the primary, and all can
//! be undone. From then on the target is.

mod pause;
mod preparation;
pub mod reverse;

use std::time::{Duration, Instant};

pub use self::preparation::{FencedCutover, Options};
use crate::model::error::{Error, Result};
use crate::model::interrupt::TICK;
use crate::model::sql;
use crate::pg::{Connection, Endpoints, Transaction};
use crate::source::fence::{Fence, Others};
use crate::source::{ReplicationConnection, SourceInfo, slot};
use crate::store::Subscription;
use crate::store::cutover::{self, Phase};

/// How long the connection of a command that was killed, or the walsender of a client that is ending, gets to go.
const RELEASE: Duration = Duration::from_secs(3);

/// A connection to the target that holds the cutover's lock.
fn lock(endpoints: &Endpoints) -> Result<Connection> {
    let (mut target, began) = (endpoints.target.connect()?, Instant::now());
    while !cutover::try_lock(&mut target, &endpoints.slot)? {
        if began.elapsed() > RELEASE {
            return Err(Error::stop(
                format!("another pgmi cutover is running for slot {}", endpoints.slot),
                "let it end, or stop it with Ctrl-C",
            ));
        }
        endpoints.interrupt().sleep(TICK)?;
    }
    target.silence_event_triggers()?;
    Ok(target)
}

fn connect_to_source(endpoints: &Endpoints) -> Result<Connection> {
    let mut source = endpoints.source.connect()?;
    source.silence_event_triggers()?;
    Ok(source)
}

/// Lifts these fences in one transaction with `more`, and ends the sessions that they have made read-only.
/// Returns whether any was up.
fn lift_with(
    fences: &[Fence],
    server: &mut Connection,
    more: impl FnOnce(&mut Transaction) -> Result<()>,
) -> Result<bool> {
    let (mut transaction, mut was_up) = (server.begin()?, false);
    for fence in fences {
        was_up |= fence.lift(&mut transaction)?;
    }
    more(&mut transaction)?;
    let read_only = was_up.then(|| Others::read(&mut transaction)).transpose()?;
    transaction.commit()?;
    let Some(read_only) = read_only else { return Ok(false) };
    read_only.end(server)?;
    let roles = read_only.lasting_roles();
    if !roles.is_empty() {
        let (side, roles) = (server.side(), sql::list(roles));
        log::warn!(
            "sessions of {roles} on the {side} that began behind the fence stay read-only until they reconnect"
        );
    }
    Ok(true)
}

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

/// After a cutover has finished: frees the source's WAL, and removes the fences that were lifted on the target.
pub fn clean_up(endpoints: &Endpoints) -> Result<()> {
    let mut target = endpoints.target.connect()?;
    target.silence_event_triggers()?;
    for fence in Fence::all(&mut target)? {
        fence.remove(&mut target)?;
    }
    let (mut source, began) = (endpoints.source.connect()?, Instant::now());
    while let Some(found) = SourceInfo::read(&mut source, &endpoints.slot)?.slot {
        found.check_ours(&endpoints.slot, None)?;
        match found.active_pid {
            None => {
                return slot::drop_slot(
                    &mut ReplicationConnection::open(&endpoints.source)?,
                    &endpoints.slot,
                );
            }
            Some(pid) if began.elapsed() > RELEASE => {
                return Err(Error::fatal(format!(
                    "process {pid} is still reading slot {}",
                    endpoints.slot
                )));
            }
            Some(_) => endpoints.interrupt().sleep(TICK)?,
        }
    }
    Ok(())
}
