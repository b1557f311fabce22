//! How far a subscription's cutover has come.

use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::LeftBehind;
use pgmi_core::model::query::{Json, Query};
use pgmi_wire::Lsn;
use serde::{Deserialize, Serialize};

use super::durable::run_durably;
use super::locks::LockKind;
use crate::pg::{Connection, Transaction};

const END_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Set when `cutover --no-fence` hands over, and by a plain cutover of release 0.2. Nothing is applied afterwards.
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

impl Phase {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Complete | Self::Finished)
    }
}

/// A condition on a row of `pgmi.subscription`, that no cutover has finished it.
pub(super) const IS_UNFINISHED: &str = "coalesce(cutover, '') NOT IN ('complete', 'finished')";

pub fn set(target: &mut Connection, slot: &str, phase: Option<Phase>) -> Result<()> {
    let statement = format!(
        "UPDATE pgmi.subscription SET cutover = $2::json #>> '{{}}' WHERE slot = $1 AND {IS_UNFINISHED}"
    );
    change(target, bind!(statement, slot, Json(phase)))
}

/// Decides the cutover, once this transaction commits. `drained` is where one with no fence has found the source quiet.
pub fn finish(
    target: &mut Transaction,
    slot: &str,
    drained: Option<Lsn>,
    left_behind: &[LeftBehind],
) -> Result<()> {
    let phase = if drained.is_some() { Phase::Complete } else { Phase::Finished };
    let statement = format!(
        "UPDATE pgmi.subscription SET cutover = $2::json #>> '{{}}', cutover_lsn = $3, last_error = NULL, last_error_at = NULL, \
         settings = settings || jsonb_build_object('left_behind', $4::jsonb) WHERE slot = $1 AND {IS_UNFINISHED}"
    );
    change(target, bind!(statement, slot, Json(phase), drained, Json(left_behind)))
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

/// Ends the connection that holds that lock. If its command stands in for the client, its open writes end too.
pub fn end_holder(target: &mut Connection, slot: &str) -> Result<()> {
    let holders = format!(
        "{} UNION ({} UNION {}) EXCEPT ({2} AND NOT EXISTS ({1}))",
        LockKind::Cutover.holders(),
        LockKind::StandIn.holders(),
        LockKind::Session.holders()
    );
    target.end_backends(bind!(holders, slot), END_TIMEOUT)
}

/// For the holder of the cutover's lock. It ends the connections to the source that earlier attempts have left,
/// which may hold locks there, and marks this one for later attempts.
pub fn take_over_source(source: &mut Connection, slot: &str) -> Result<()> {
    source.end_backends(bind!(LockKind::CutoverSource.holders(), slot), END_TIMEOUT)?;
    source.execute(LockKind::CutoverSource.lock_shared(slot)).map(drop)
}

/// Whether a cutover has finished the subscription.
pub fn has_finished(target: &mut Connection, slot: &str) -> Result<bool> {
    target.holds(bind!(
        format!("EXISTS (SELECT FROM pgmi.subscription WHERE slot = $1 AND NOT {IS_UNFINISHED})"),
        slot
    ))
}

/// The refusal to write anything more for a subscription that a cutover has finished.
pub fn finished(slot: &str) -> Error {
    Error::fatal(format!(
        "a cutover has finished the subscription for slot {slot}, so the source's data is no longer written to the target"
    ))
}
