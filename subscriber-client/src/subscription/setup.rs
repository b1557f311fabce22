//! What a subscription is given, which no attempt changes.

use std::time::Duration;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::Until;
use pgmi_core::tables::TableRecord;

use crate::apply::SpoolDir;
use crate::pg::Endpoints;
use crate::relay::RelayCommand;
use crate::store::Holder;
use crate::telemetry::Metrics;

/// On whose behalf a subscription replicates.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// `pgmi run`.
    Client,
    /// `cutover` or `resync`, while no client runs.
    StandIn,
    /// `verify`, while no client runs. It never empties a table.
    StandInForVerify,
}

impl Role {
    pub(super) fn holder(self) -> Holder {
        if self == Self::Client { Holder::Client } else { Holder::StandIn }
    }

    pub(super) fn check_may_empty(self, tables: &[TableRecord]) -> Result<()> {
        match tables.iter().find(|table| table.awaits_emptying()) {
            Some(table) if self == Self::StandInForVerify => Err(Error::stop(
                format!("{} needs a new copy, and verify does not empty a table", table.name),
                "start pgmi run or pgmi migrate, which copies it, and then verify again",
            )),
            _ => Ok(()),
        }
    }
}

pub(super) struct Setup {
    pub role: Role,
    pub endpoints: Endpoints,
    pub relay: Option<RelayCommand>,
    pub until: Option<Until>,
    pub metrics: Metrics,
    pub spool_dir: SpoolDir,
}

impl Setup {
    pub fn keeps_running(&self) -> bool {
        self.role == Role::Client && self.until.is_none()
    }

    /// For a migration that has reached only one server so far. A running client gives it a moment to reach the other,
    /// and calls `is_settled` until it has.
    pub fn wait_for_migration(&self, is_settled: impl FnMut() -> Result<bool>) -> Result<()> {
        const POLL: Duration = Duration::from_millis(200);
        let limit = if self.keeps_running() { Duration::from_secs(5) } else { Duration::ZERO };
        self.endpoints.interrupt().wait_for(POLL, limit, is_settled).map(drop)
    }
}
