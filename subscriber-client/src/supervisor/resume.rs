//! Whether the source can continue exactly where the target stopped. A gap is never hidden.

use pgmi_wire::Lsn;

use crate::model::error::{Error, Result};
use crate::source::{Identity, ReplicationConnection, SourceInfo};
use crate::store::Subscription;
use crate::store::tables::TableState;

fn gap(cause: String) -> Error {
    Error::stop(
        cause,
        "a resync is needed: pgmi resync --all empties the target's tables and copies them again",
    )
}

/// The position to resume from, or `None` if the subscription starts over, because every table
/// is to be copied anyway.
pub fn check_continuity(
    saved: &Subscription,
    tables: &[TableState],
    identity: &Identity,
    info: &SourceInfo,
    replication: &mut ReplicationConnection,
) -> Result<Option<Lsn>> {
    let Some(system_id) = &saved.system_id else { return Ok(None) };
    if *system_id != identity.system_id {
        return Err(Error::stop(
            format!(
                "the source has system identifier {}, but the target follows {system_id} for slot {}",
                identity.system_id, saved.slot
            ),
            "check --source; for a second source, choose another --slot; to replace the target's rows \
             with this source's, a resync is needed: pgmi resync --all",
        ));
    }
    let position = position_in_history(saved, tables, identity, info, replication)?;
    let mut published = tables.iter().filter(|table| table.is_published()).peekable();
    let copies_all = published.peek().is_some() && published.all(TableState::awaits_copy);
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
        Some(_) => return Ok(Some(position)),
    };
    if copies_all { Ok(None) } else { Err(gap(cause)) }
}

/// An idle position past a fork is harmless, and moves back to the fork. Rows past it are not.
fn position_in_history(
    saved: &Subscription,
    tables: &[TableState],
    identity: &Identity,
    info: &SourceInfo,
    replication: &mut ReplicationConnection,
) -> Result<Lsn> {
    let newest_rows =
        tables.iter().filter_map(|table| table.copy_lsn).fold(saved.applied_lsn, Lsn::max);
    // A standby's own slot exists nowhere else, so this is the same server, which followed its history.
    let is_same_standby =
        saved.from_standby && info.slot.is_some() && saved.timeline < identity.timeline;
    if saved.timeline == identity.timeline || is_same_standby {
        // A standby replays from its last restart point after a restart, and will get there again.
        if saved.lsn > identity.wal_end && info.is_standby {
            return Err(Error::Unavailable(format!(
                "the source has not yet replayed {}",
                saved.lsn
            )));
        }
        if saved.lsn > identity.wal_end {
            return Err(gap(format!(
                "the target, at {}, is ahead of the source, whose WAL ends at {}",
                saved.lsn, identity.wal_end
            )));
        }
        return Ok(saved.lsn);
    }
    match identity.fork_from(saved.timeline, replication)? {
        Some(fork) if newest_rows <= fork => Ok(saved.lsn.min(fork)),
        Some(fork) => Err(gap(format!(
            "the target is ahead of the promoted source: it holds changes up to {newest_rows}, \
             and the source left timeline {} at {fork}",
            saved.timeline
        ))),
        None => Err(gap(format!(
            "the source is on timeline {}, which does not descend from the target's timeline {}",
            identity.timeline, saved.timeline
        ))),
    }
}
