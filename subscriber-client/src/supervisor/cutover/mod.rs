//! The steps of `cutover --fence`, and undoing them.
//!
//! Until one transaction on the target marks the subscription as finished, the source is the primary, and all can
//! be undone. From then on the target is.

mod pause;
mod preparation;
pub mod reverse;
mod undo;

use std::time::{Duration, Instant};

pub use self::preparation::{FencedCutover, Options};
pub use self::undo::{Undone, abort};
use crate::model::error::{Error, Result};
use crate::model::interrupt::TICK;
use crate::model::sql;
use crate::pg::{Connection, Endpoints, Transaction};
use crate::source::fence::{Fence, Others};
use crate::source::{ReplicationConnection, SourceInfo, slot, slot_owner};
use crate::store::cutover;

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
            None => slot::drop_slot(
                &mut ReplicationConnection::open(&endpoints.source)?,
                &endpoints.slot,
            )?,
            Some(pid) if began.elapsed() > RELEASE => {
                return Err(Error::fatal(format!(
                    "process {pid} is still reading slot {}",
                    endpoints.slot
                )));
            }
            Some(_) => endpoints.interrupt().sleep(TICK)?,
        }
    }
    slot_owner::remove(&mut source, &endpoints.slot)
}
