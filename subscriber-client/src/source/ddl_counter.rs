//! Telling whether DDL has run on a source that captures it.

use std::time::Duration;

use pgmi_core::model::error::{Error, Result};

use crate::pg::{Connection, Every, Interrupt, TICK};

const BETWEEN_NOTES: Duration = Duration::from_secs(10);

/// If two of these are equal, no DDL has committed between them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DdlCounter(i64);

impl DdlCounter {
    /// `None` while a transaction that has run DDL is open. Such a one has locked the log before it
    /// changed the sequence, and keeps the lock until its commit can be seen.
    pub fn read(source: &mut Connection) -> Result<Option<Self>> {
        let last_change = source.query("SELECT last_value FROM pgmi_ddl.last_change")?.get(0)?;
        let is_open = source.holds(
            "EXISTS (SELECT FROM pg_locks WHERE relation = 'pgmi_ddl.log'::regclass AND mode = 'RowExclusiveLock' \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))",
        )?;
        Ok((!is_open).then_some(Self(last_change)))
    }

    pub fn wait(source: &mut Connection, interrupt: &Interrupt) -> Result<Self> {
        let mut note = Every::new(BETWEEN_NOTES);
        let mut counter = None;
        interrupt.wait_until(TICK, || { counter = Self::read(source)?; if counter.is_none() && note.is_due() {
                log::info!(
                    "waiting for a transaction on the source that has run DDL, before the schema is read"
                );
            }
            Ok(counter.is_some()) })?;
        counter.ok_or_else(Error::interrupted)
    }
}
