//! Whether the source can continue exactly where the target stopped. A gap is never hidden.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::tables::TableRecord;
use pgmi_wire::Lsn;

use crate::source::{Identity, ReplicationConnection, SourceInfo};
use crate::store::{FollowedSource, Origin, SubscriptionRow};

#[derive(Clone, Copy)]
pub enum Continuity {
    Resume(Lsn),
    /// The stream starts wherever the slot is, because no table has rows that depend on a position.
    Anew,
}

fn gap(cause: String) -> Error {
    Error::stop(
        cause,
        "a resync is needed: pgmi resync --all empties the target's tables and copies them again",
    )
}

/// For a slot that was lost while this process was using it. Starting over could end the same way.
pub fn lost_slot(slot: &str) -> Error {
    gap(format!("the source has invalidated or dropped slot {slot}, so changes are lost")).extend_hint(
        "first read in the source's log why, and raise max_slot_wal_keep_size or idle_replication_slot_timeout",
    )
}

pub fn check_continuity(
    saved: &SubscriptionRow,
    tables: &[TableRecord],
    identity: &Identity,
    info: &SourceInfo,
    replication: &mut ReplicationConnection,
) -> Result<Continuity> {
    let Origin::Follows(followed) = &saved.origin else { return Ok(Continuity::Anew) };
    check_system_id(saved, identity)?;
    let position = position_in_history(saved, followed, tables, identity, info, replication)?;
    let mut published = tables.iter().filter(|table| table.is_published).peekable();
    let copies_all = published.peek().is_some() && published.all(TableRecord::awaits_copy);
    let slot = &saved.slot;
    let cause = match &info.slot {
        None => format!(
            "the source has no slot {slot} any more, so the changes since {position} are lost"
        ),
        Some(found) if found.is_invalid => {
            format!("the source invalidated slot {slot}, so the changes since {position} are lost")
        }
        Some(found) if let Some(confirmed) = found.confirmed.filter(|&lsn| lsn > position) => {
            format!(
                "slot {slot} is at {confirmed}, past the target's {position}, so the changes between are lost: \
             the slot was recreated or read by another client, or the target was restored from an older backup"
            )
        }
        Some(_) => return Ok(Continuity::Resume(position)),
    };
    if copies_all { Ok(Continuity::Anew) } else { Err(gap(cause)) }
}

pub(super) fn check_system_id(saved: &SubscriptionRow, identity: &Identity) -> Result<()> {
    match &saved.origin {
        Origin::Follows(FollowedSource { system_id, .. }) if *system_id != identity.system_id => {
            Err(Error::stop(
                format!(
                    "the source has system identifier {}, but the target follows {system_id} for slot {}",
                    identity.system_id, saved.slot
                ),
                "check --source; for a second source, choose another --slot; to replace the target's rows \
             with this source's, a resync is needed: pgmi resync --all",
            ))
        }
        _ => Ok(()),
    }
}

/// An idle position past a fork is harmless, and moves back to the fork. Rows past it are not.
fn position_in_history(
    saved: &SubscriptionRow,
    followed: &FollowedSource,
    tables: &[TableRecord],
    identity: &Identity,
    info: &SourceInfo,
    replication: &mut ReplicationConnection,
) -> Result<Lsn> {
    let newest_rows = tables
        .iter()
        .filter_map(|table| table.state().copy_lsn())
        .chain(saved.last_change_lsn)
        .max()
        .unwrap_or_default();
    // A standby's own slot exists nowhere else, so this is the same server, which followed its history.
    let is_same_standby =
        followed.is_standby && info.slot.is_some() && followed.timeline < identity.timeline;
    if followed.timeline == identity.timeline || is_same_standby {
        // A standby replays from its last restart point after a restart, and will get there again.
        if saved.applied_lsn > identity.wal_end && info.is_standby {
            return Err(Error::transient(format!(
                "the source has not yet replayed {}",
                saved.applied_lsn
            )));
        }
        if saved.applied_lsn > identity.wal_end {
            return Err(gap(format!(
                "the target, at {}, is ahead of the source, whose WAL ends at {}",
                saved.applied_lsn, identity.wal_end
            )));
        }
        return Ok(saved.applied_lsn);
    }
    match identity.fork_from(followed.timeline, replication)? {
        Some(fork) if newest_rows <= fork => Ok(saved.applied_lsn.min(fork)),
        Some(fork) => Err(gap(format!(
            "the target is ahead of the promoted source: it holds changes up to {newest_rows}, \
             and the source left timeline {} at {fork}",
            followed.timeline
        ))),
        None => Err(gap(format!(
            "the source is on timeline {}, which does not descend from the target's timeline {}",
            identity.timeline, followed.timeline
        ))),
    }
}

/// `saved` has the identity of this target's subscription, if it has one.
pub fn check_slot_owner(info: &SourceInfo, name: &str, saved: Option<&str>) -> Result<()> {
    let checked = info.slot.iter().try_for_each(|slot| slot.check_owner(name, saved));
    checked.map_err(|error: Error| {
        error.with_hint(
            "check --target, or choose another name with --slot. If whoever read that slot is gone for good, \
             take it over with pgmi run --adopt-slot",
        )
    })
}
