//! The steps of a cutover, and undoing them.
//!
//! Until one transaction on the target marks the subscription as finished, the source is the primary, and all can
//! be undone. From then on the target is. Only a connection that holds the cutover's lock runs that transaction.
//!
//! An attempt lifts the fence only under a `Claim`, which it gets by marking the fence as its own and then seeing,
//! under that lock, that the subscription has not finished. Any later attempt marks the fence before it can finish.
//! So an attempt that was suspended and has lost the lock finds the fence another's, and leaves it.

mod afterwards;
mod hooks;
mod pause;
mod preparation;
pub mod reverse;
mod undo;

use std::time::{Duration, Instant};

pub use self::afterwards::{change_since_cutover, clean_up, end_read_only_sessions};
pub use self::hooks::Hooks;

pub use self::preparation::{Cutover, Options};
pub use self::undo::{Undone, abort};
use crate::model::error::{Error, Result};
use crate::model::interrupt::TICK;
use crate::pg::{Connection, Endpoints};
use crate::source::fence::{Claim, Fence};
use crate::store::{Subscription, cutover};

/// How long the connection of a command that was killed, or the walsender of a client that is ending, gets to go.
const RELEASE: Duration = Duration::from_secs(3);

/// What becomes of another command that keeps the cutover's lock.
#[derive(Clone, Copy, PartialEq)]
pub enum Rival {
    Stays,
    IsEnded,
}

/// A connection to the target that holds the cutover's lock.
fn lock(endpoints: &Endpoints, mut rival: Rival) -> Result<Connection> {
    let (mut target, mut began) = (endpoints.target.connect()?, Instant::now());
    while !cutover::try_lock(&mut target, &endpoints.slot)? {
        if began.elapsed() <= RELEASE {
            endpoints.interrupt().sleep(TICK)?;
        } else if rival == Rival::IsEnded {
            log::info!("another cutover is running or suspended, so its connections are ended");
            cutover::end_holder(&mut target, &endpoints.slot)?;
            (rival, began) = (Rival::Stays, Instant::now());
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

fn connect_to_source(endpoints: &Endpoints) -> Result<Connection> {
    let mut source = endpoints.source.connect()?;
    source.silence_event_triggers()?;
    Ok(source)
}

/// `target` holds the cutover's lock. Reading the subscription after the fence is marked proves that it still does.
fn claim(slot: &str, source: &mut Connection, target: &mut Connection) -> Result<Claim> {
    let claim = Fence::of(slot).claim(source)?;
    match Subscription::load(target, slot)? {
        Some(saved) if saved.is_finished() => Err(Error::fatal(cutover::Finished(slot.to_owned()))),
        _ => Ok(claim),
    }
}
