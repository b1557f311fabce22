//! A subscription's row: its progress, and the source that the progress belongs to.

use pgmi_wire::Lsn;
use serde::Deserialize;

use super::schema;
use crate::model::error::{Error, Result};
use crate::model::options::SubscriptionOptions;
use crate::model::sql::{self, literal};
use crate::pg::Connection;
use crate::telemetry::Tally;

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Subscription {
    pub slot: String,
    pub system_id: Option<String>,
    pub timeline: u32,
    pub from_standby: bool,
    pub lsn: Lsn,
    pub applied_lsn: Lsn,
    pub source_time: Option<String>,
    pub prepared: Vec<String>,
    pub settings: SubscriptionOptions,
    pub conflicts: u64,
    pub missing_rows: u64,
    pub last_error: Option<String>,
    pub last_error_at: Option<String>,
}

/// Makes the transaction's commit wait for the disk, and for standbys if the server's would. It also
/// runs on connections that have the user's `search_path`.
const DURABLY: &str = "SET LOCAL search_path = ''; SELECT set_config(name, CASE reset_val WHEN 'off' THEN 'local' ELSE reset_val END, \
                       true) FROM pg_settings WHERE name = 'synchronous_commit'";

impl Subscription {
    pub fn load(target: &mut Connection, slot: &str) -> Result<Option<Self>> {
        if !schema::exists(target)? {
            return Ok(None);
        }
        target
            .select_one(&format!("SELECT * FROM pgmi.subscription WHERE slot = {}", literal(slot)))
    }

    /// For commands that need an earlier `run`.
    pub fn require(target: &mut Connection, slot: &str) -> Result<Self> {
        Self::load(target, slot)?.ok_or_else(|| {
            Error::stop(
                format!("the target has no subscription for slot {slot}"),
                "start one with pgmi run, or check --target and --slot",
            )
        })
    }

    /// Stores what a session starts from. Call it inside a transaction.
    pub fn save(&self, target: &mut Connection) -> Result<()> {
        let statement = format!(
            "INSERT INTO pgmi.subscription \
             (slot, system_id, timeline, from_standby, lsn, applied_lsn, settings) \
             VALUES ({}, {}, {}, {}, '{}', '{}', {}) ON CONFLICT (slot) DO UPDATE SET \
             (system_id, timeline, from_standby, lsn, applied_lsn, settings) = (excluded.system_id, \
             excluded.timeline, excluded.from_standby, excluded.lsn, excluded.applied_lsn, excluded.settings)",
            literal(&self.slot),
            sql::nullable(self.system_id.as_ref()),
            self.timeline,
            self.from_standby,
            self.lsn,
            self.applied_lsn,
            sql::json(&self.settings),
        );
        target.execute(&statement).map(drop)
    }

    /// Runs one `SET` list on the row, durably.
    pub fn set(target: &mut Connection, slot: &str, assignments: &str) -> Result<u64> {
        let slot = literal(slot);
        target.execute(&format!(
            "{DURABLY}; UPDATE pgmi.subscription SET {assignments} WHERE slot = {slot}"
        ))
    }

    /// Makes every earlier commit durable. Fails unless the stored position is at least `lsn`.
    pub fn make_durable(target: &mut Connection, slot: &str, lsn: Lsn) -> Result<()> {
        let slot = literal(slot);
        let touch = format!(
            "UPDATE pgmi.subscription SET lsn = lsn WHERE slot = {slot} AND lsn >= '{lsn}'"
        );
        match target.execute(&format!("{DURABLY}; {touch}"))? {
            1 => Ok(()),
            _ => Err(Advance::lost_race()),
        }
    }

    /// Says that the client has ended, and will not come back after a delay.
    pub fn record_exit(target: &mut Connection, slot: &str) -> Result<()> {
        Self::set(target, slot, "settings = settings - 'keeps_running'").map(drop)
    }

    pub fn record_error(target: &mut Connection, slot: &str, error: &str) -> Result<()> {
        if schema::exists(target)? {
            Self::set(
                target,
                slot,
                &format!("last_error = {}, last_error_at = now()", literal(error)),
            )?;
        }
        Ok(())
    }
}

/// One step of progress. It commits with the rows that it stands for.
pub struct Advance<'a> {
    pub slot: &'a str,
    pub from: Lsn,
    pub to: Lsn,
    pub applied: Lsn,
    pub source_time: Option<i64>,
    pub prepared: &'a [String],
    pub tally: &'a Tally,
}

impl Advance<'_> {
    /// It matches no row if another client has moved the position, and must then be rolled back.
    /// It runs under the user's `search_path`, so each operator has operands of its exact types.
    pub const STATEMENT: &'static str = "UPDATE pgmi.subscription SET lsn = $3, \
        applied_lsn = greatest(applied_lsn, $4), \
        source_time = coalesce('2000-01-01 00:00+00'::timestamptz + $5::float8 * interval '1 us', source_time), \
        prepared = $6, conflicts = conflicts + $7, missing_rows = missing_rows + $8, \
        skip_lsn = CASE WHEN skip_lsn >= $3 THEN skip_lsn END, last_error = NULL, last_error_at = NULL \
        WHERE slot = $1 AND lsn = $2";

    pub fn parameters(&self) -> [Option<String>; 8] {
        [
            Some(self.slot.to_owned()),
            Some(self.from.to_string()),
            Some(self.to.to_string()),
            Some(self.applied.to_string()),
            self.source_time.map(|time| time.to_string()),
            Some(format!("{{{}}}", sql::join(self.prepared, ","))),
            Some(self.tally.conflicts.to_string()),
            Some(self.tally.missing_rows.to_string()),
        ]
    }

    pub fn lost_race() -> Error {
        Error::Unavailable("something else changed the position stored on the target".into())
    }
}
