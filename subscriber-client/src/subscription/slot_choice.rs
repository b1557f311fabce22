//! Taking the slot that the source has, or making one.

use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::Plugin;
use pgmi_wire::Lsn;

use crate::pg::{Connection, Endpoints};
use crate::preflight::Continuity;
use crate::source::slot::{self, PluginTrial};
use crate::source::{
    PublishedTables, ReplicationConnection, Snapshot, SourceInfo, pgoutput_limits, slot_owner,
};
use crate::telemetry::crash_point;

/// If the source has a valid slot of this name, returns where its stream starts.
pub(super) fn adopt(
    info: &SourceInfo,
    source: Capabilities,
    continuity: Continuity,
    name: &str,
    replication: &mut ReplicationConnection,
) -> Result<Option<Lsn>> {
    let Some(found) = info.slot.as_ref().filter(|found| !found.is_invalid) else { return Ok(None) };
    if source.has_failover_slots && !found.failover && !info.is_standby {
        slot::enable_failover(replication, name)?;
    }
    let start = match continuity {
        Continuity::Resume(lsn) => Some(lsn),
        Continuity::Anew => found.confirmed,
    };
    start.map(Some).ok_or_else(|| Error::transient(format!("slot {name} is still being created")))
}

/// Drops the slot that `adopt` has passed over, if there is one and it `is_own`. Returns its plugin.
pub(super) fn drop_invalid(
    info: &SourceInfo,
    name: &str,
    is_own: bool,
    replication: &mut ReplicationConnection,
) -> Result<Option<Plugin>> {
    let Some(lost) = &info.slot else { return Ok(None) };
    if !is_own {
        return Err(Error::stop(
            format!("the source invalidated slot {name}, so it cannot be read"),
            "remove it with pgmi drop, then run again",
        ));
    }
    slot::drop_slot(replication, name).map(|()| lost.known_plugin())
}

pub(super) fn create(
    chosen: Option<Plugin>,
    endpoints: &Endpoints,
    published: &PublishedTables,
    info: &mut SourceInfo,
    source: &mut Connection,
    replication: &mut ReplicationConnection,
) -> Result<Snapshot> {
    let name = &endpoints.slot;
    let PluginTrial { plugin, outcome, refusal } =
        slot::with_best_plugin(chosen, source.capabilities(), |plugin| {
            if plugin == Plugin::Pgoutput {
                check_suits_pgoutput(published, source)?;
            }
            if info.may_create {
                slot_owner::announce(source, name)?;
            }
            slot::create(replication, name, plugin, info)
        });
    let snapshot = outcome?;
    info.set_plugin(plugin);
    if let Some(refusal) = refusal {
        log::warn!("{}", slot::cost_of_pgoutput(&refusal, endpoints.relay.is_some()));
    }
    log::info!(
        "created slot {name} at {}; it keeps WAL on the source until pgmi drop",
        snapshot.lsn
    );
    crash_point("after-create-slot");
    Ok(snapshot)
}

pub(super) fn check_suits_pgoutput(
    published: &PublishedTables,
    source: &mut Connection,
) -> Result<()> {
    pgoutput_limits::find(published, source)?.into_iter().next().map_or(Ok(()), Err)
}
