//! The cutover's lock on the target, and the claim on the fence that only its holder can get.

use std::time::Duration;

use pgmi_core::model::error::{Error, Result};

use super::scope::{Rival, WholeMove};
use crate::pg::{Connection, Endpoints, TICK};
use crate::source::fence::{Claim, Fence};
use crate::store::moves::MoveLock;
use crate::store::{SubscriptionRow, cutover};

/// How long the connection of a command that was killed gets to go.
const RELEASE: Duration = Duration::from_secs(3);

/// A connection to the target that holds the cutover's lock.
pub(super) fn lock(endpoints: &Endpoints, rival: Rival) -> Result<Connection> {
    take(endpoints, rival, cutover::try_lock, cutover::end_holder)
}

/// The same for a whole move, in the database that has its row.
pub fn lock_of_move(endpoints: &Endpoints, rival: Rival) -> Result<Connection> {
    take(
        endpoints,
        rival,
        |target, slot| MoveLock::Cutover.try_lock(target, slot),
        |target, slot| MoveLock::Cutover.end_holder(target, slot),
    )
}

fn take(
    endpoints: &Endpoints,
    mut rival: Rival,
    try_lock: fn(&mut Connection, &str) -> Result<bool>,
    end_holder: fn(&mut Connection, &str) -> Result<()>,
) -> Result<Connection> {
    let mut target = endpoints.target.connect()?;
    while !endpoints
        .interrupt()
        .wait_for(TICK, RELEASE, || try_lock(&mut target, &endpoints.slot))?
    {
        if std::mem::replace(&mut rival, Rival::Stays) == Rival::IsEnded {
            log::info!("another cutover is running or suspended, so its connections are ended");
            end_holder(&mut target, &endpoints.slot)?;
        } else {
            return Err(Error::stop(
                format!("another pgmi cutover is running for slot {}", endpoints.slot),
                "let it end, or end it with pgmi cutover --abort, as the role that it has on the target",
            ));
        }
    }
    target.silence_event_triggers()?;
    Ok(target)
}

pub(super) fn connect_to_source(endpoints: &Endpoints) -> Result<Connection> {
    let mut source = endpoints.source.connect()?;
    source.silence_event_triggers()?;
    Ok(source)
}

/// `target` holds the cutover's lock. Reading the subscription after the fence is marked proves that it still does.
pub(super) fn claim(
    slot: &str,
    whole: Option<&dyn WholeMove>,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Claim> {
    let claim = Fence::of(slot).claim(source)?;
    let is_finished = SubscriptionRow::load(target, slot)?.is_some_and(|saved| saved.is_finished());
    if is_finished || whole.map(WholeMove::decision).transpose()?.flatten().is_some() {
        return Err(cutover::finished(slot));
    }
    Ok(claim)
}

/// A cutover of one database would leave the others of its move on the other side.
pub(super) fn check_is_whole(saved: &SubscriptionRow, whole: Option<&dyn WholeMove>) -> Result<()> {
    match saved.options.part_of.as_ref().filter(|_| whole.is_none()) {
        None => Ok(()),
        Some(part) => Err(Error::stop(
            format!(
                "slot {} is a part of the move {}, whose databases change sides together",
                saved.slot, part.slot
            ),
            "give the same --source, --target and --slot as to pgmi migrate",
        )),
    }
}
