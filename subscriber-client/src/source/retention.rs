//! The WAL that the slot keeps, and what keeps it from being freed.

use pgmi_core::model::activity::Retention;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::literal;
use serde::Deserialize;

use super::info::WAL_END;
use crate::pg::Connection;

#[derive(Default, Deserialize)]
pub struct SlotUse {
    #[serde(flatten)]
    pub retention: Retention,
    /// The wait event of the walsender that reads the slot.
    pub sender_event: Option<String>,
}

impl SlotUse {
    /// A query for one value, which is a JSON array of this, or an empty one if there is no such slot.
    pub(super) fn query(slot: &str) -> String {
        let row = format!(include_str!("retention.sql"), wal_end = WAL_END, slot = literal(slot));
        format!("SELECT coalesce(json_agg(own), '[]') FROM ({row}) AS own")
    }

    pub fn read(source: &mut Connection, slot: &str) -> Result<Self> {
        Ok(source.query(&Self::query(slot))?.json()?.pop().unwrap_or_default())
    }
}
