//! How far a subscription's cutover has come.

use pgmi_wire::Lsn;
use serde::{Deserialize, Serialize};

use super::locks::LockKind;
use super::subscription::run_durably;
use crate::model::error::{Error, Result};
use crate::pg::{Connection, Json, Query, bind};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Set by a plain `cutover`, after which replication goes on.
    Complete,
    /// Set by `cutover --fence` before it changes anything on the source.
    Preparing,
    /// Set just before it blocks writes.
    Fenced,
    /// Set when it hands over. Nothing is applied afterwards.
    Finished,
    /// These two are of the subscription that `--reverse` makes. Its position is right only in the second,
    /// which lasts until its first run.
    ReversePreparing,
    ReverseReady,
}

/// The cause of an error about a subscription in `Phase::Finished`.
#[derive(Debug, thiserror::Error)]
#[error(
    "pgmi cutover --fence has finished the subscription for slot {0}, so the target is the primary now"
)]
pub struct Finished(pub String);

pub fn set(target: &mut Connection, slot: &str, phase: Option<Phase>) -> Result<()> {
    let statement = "UPDATE pgmi.subscription SET cutover = $2::json #>> '{}', cutover_lsn = NULL \
                     WHERE slot = $1 AND cutover IS DISTINCT FROM 'finished'";
    change(target, bind!(statement, slot, Json(phase)))
}

/// For a plain cutover that has drained up to `lsn`.
pub fn set_complete(target: &mut Connection, slot: &str, lsn: Lsn) -> Result<()> {
    let statement = "UPDATE pgmi.subscription SET cutover = 'complete', cutover_lsn = $2 \
                     WHERE slot = $1 AND coalesce(cutover, 'complete') = 'complete'";
    run_durably(target, bind!(statement, slot, lsn)).map(drop)
}

/// Has the reverse subscription start at `lsn`.
pub fn set_reverse_ready(target: &mut Connection, slot: &str, lsn: Lsn) -> Result<()> {
    let statement =
        "UPDATE pgmi.subscription SET cutover = 'reverse_ready', lsn = $2 WHERE slot = $1";
    change(target, bind!(statement, slot, lsn))
}

fn change(target: &mut Connection, statement: Query) -> Result<()> {
    match run_durably(target, statement)? {
        1 => Ok(()),
        _ => Err(Error::fatal("something else changed the subscription during the cutover")),
    }
}

/// One command at a time may move a cutover on or undo it. The lock lasts as long as the connection.
pub fn try_lock(target: &mut Connection, slot: &str) -> Result<bool> {
    LockKind::Cutover.try_lock(target, slot)
}

/// For the running client. Fails once a cutover has finished. Returns the drain point of a plain one, if changes
/// have been applied since.
pub fn watch(target: &mut Connection, slot: &str) -> Result<Option<Lsn>> {
    let reply = target.query(bind!(
        "SELECT max(cutover), max(cutover_lsn) FILTER (WHERE applied_lsn > cutover_lsn) FROM pgmi.subscription WHERE slot = $1",
        slot
    ))?;
    if reply.get::<String>(0)? == "finished" {
        return Err(Error::fatal(Finished(slot.to_owned())));
    }
    Ok(reply.get(1).ok())
}
