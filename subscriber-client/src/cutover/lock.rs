//! The cutover's lock on the target, and the claim on the fence that only its holder can get.

use std::time::Duration;

use pgmi_core::model::error::{Error, Result};

use crate::pg::{Connection, Endpoints, TICK};
use crate::source::fence::{Claim, Fence};
use crate::store::{SubscriptionRow, cutover};

/// How long the connection of a command that was killedgets to go.
const RELEASE: Duration = Duration::from_secs(3);

/// What becomes of another command that keeps the cutover's lock.
#[derive(Clone, Copy, PartialEq)]
pub enum Rival {
    Stays,
    IsEnded,
}

/// A connection to the target that holds the cutover's lock.
pub(super) fn lock(endpoints: &Endpoints, mut rival: Rival) -> Result<Connection> {
    let mut target = endpoints.target.connect()?;
    while !endpoints
        .interrupt()
        .wait_for(TICK, RELEASE, || cutover::try_lock(&mut target, &endpoints.slot))?
    {
        if std::mem::replace(&mut rival, Rival::Stays) == Rival::IsEnded {
            log::info!("another cutover is running or suspended, so its connections are ended");
            cutover::end_holder(&mut target, &endpoints.slot)?;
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
pub(super) fn claim(slot: &str, source: &mut Connection, target: &mut Connection) -> Result<Claim> {
    let claim = Fence::of(slot).claim(source)?;
    match SubscriptionRow::load(target, slot)? {
        Some(saved) if saved.is_finished() => Err(cutover::finished(slot)),
        _ => Ok(claim),
    }
}
