//! Finding a subscription's way back: its name, its publication and its stored state.

use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::server_move::slot_of;

use super::cutover::Phase;
use super::subscription::SubscriptionRow;
use crate::pg::Connection;
use crate::source::SourceInfo;
use crate::source::own_publication::Publication;

const SUFFIX: &str = "_reverse";

/// The name of the way back's slot, which its publication has too.
pub fn name(slot: &str) -> String {
    format!("{slot}{SUFFIX}")
}

/// Whether `slot` is the way back of one database of the move whose way back is `of_move`. It has the OID that the
/// database had on the old server.
pub fn is_part_of(slot: &str, of_move: &str) -> bool {
    let Some((slot, of_move)) = slot.strip_suffix(SUFFIX).zip(of_move.strip_suffix(SUFFIX)) else {
        return false;
    };
    slot.rsplit('_')
        .next()
        .and_then(|oid| oid.parse().ok())
        .is_some_and(|oid| slot == slot_of(of_move, oid))
}

pub fn is_name(slot: &str) -> bool {
    slot.ends_with(SUFFIX)
}

pub fn publication(slot: &str) -> Publication {
    Publication { name: name(slot) }
}

/// How many bytes of the target's WAL the way back keeps, if there is one.
pub fn retained_wal(slot: &str, target: &mut Connection) -> Result<Option<u64>> {
    if !publication(slot).exists(target)? {
        return Ok(None);
    }
    let info = SourceInfo::read(target, &name(slot))?;
    Ok(info
        .slot
        .map(|slot| slot.restart.map_or(0, |restart| info.wal_end.0.saturating_sub(restart.0))))
}

/// The source's role needs no privilege on pgmi's schema there unless it has made a reverse subscription.
pub fn saved(slot: &str, source: &mut Connection) -> Result<Option<SubscriptionRow>> {
    match SubscriptionRow::load(source, &name(slot)) {
        Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => Ok(None),
        outcome => outcome,
    }
}

pub fn is_live(slot: &str, source: &mut Connection) -> Result<bool> {
    Ok(saved(slot, source)?.is_some_and(|saved| !saved.is_finished()))
}

pub fn is_unused(saved: &SubscriptionRow) -> bool {
    saved.is_finished()
        || matches!(saved.cutover, Some(Phase::ReversePreparing | Phase::ReverseReady))
}
