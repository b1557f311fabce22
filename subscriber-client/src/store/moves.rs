//! The rows of `pgmi.move`, and the locks that go with them.

use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::query::Json;
use pgmi_core::model::server_move::MoveRow;

use super::durable::run_durably;
use super::locks::LockKind;
use super::migration::NEWEST_VERSION;
use super::schema;
use crate::pg::{Connection, Transaction};

const SELECT: &str = "SELECT settings || jsonb_build_object('slot', slot, 'outcome', outcome) FROM pgmi.move WHERE slot = $1";

fn has_table(target: &mut Connection) -> Result<bool> {
    Ok(schema::version(target)? == Some(NEWEST_VERSION))
}

pub fn load(target: &mut Connection, slot: &str) -> Result<Option<MoveRow>> {
    if !has_table(target)? {
        return Ok(None);
    }
    Ok(target.column(bind!(SELECT, slot))?.pop())
}

/// Nobody else can change the row until the transaction ends.
pub fn load_for_update(target: &mut Transaction, slot: &str) -> Result<MoveRow> {
    let row = target.column(bind!(format!("{SELECT} FOR UPDATE"), slot))?.pop();
    row.ok_or_else(|| Error::fatal(format!("pgmi drop has removed the move {slot}")))
}

/// The transaction's commit is then durable.
pub fn save(target: &mut Transaction, row: &MoveRow) -> Result<()> {
    let statement = "INSERT INTO pgmi.move SELECT own->>'slot', own->>'outcome', own - 'slot' - 'outcome' FROM CAST($1 AS jsonb) AS own \
        ON CONFLICT (slot) DO UPDATE SET outcome = excluded.outcome, settings = excluded.settings";
    run_durably(target, bind!(statement, Json(row))).map(drop)
}

/// If this database is a part of the move, the name of the one that has its row.
pub fn home_of(target: &mut Connection, slot: &str) -> Result<Option<String>> {
    if !has_table(target)? {
        return Ok(None);
    }
    let query = "SELECT settings->'part_of'->>'home' FROM pgmi.subscription WHERE settings->'part_of'->>'slot' = $1";
    Ok(target.column(bind!(query, slot))?.pop())
}

/// Each of these lasts as long as its connection.
#[derive(Clone, Copy)]
pub enum MoveLock {
    /// That of `pgmi migrate`.
    Client,
    /// Only its holder decides the outcome, or lifts a fence.
    Cutover,
    /// It is taken in each database, for its subscription's slot.
    Unstreamed,
}

impl MoveLock {
    fn kind(self) -> LockKind {
        match self {
            Self::Client => LockKind::Move,
            Self::Cutover => LockKind::MoveCutover,
            Self::Unstreamed => LockKind::Unstreamed,
        }
    }

    pub fn try_lock(self, target: &mut Connection, slot: &str) -> Result<bool> {
        self.kind().try_lock(target, slot)
    }

    pub fn is_held(self, target: &mut Connection, slot: &str) -> Result<bool> {
        self.kind().is_held(target, slot)
    }

    pub fn end_holder(self, target: &mut Connection, slot: &str) -> Result<()> {
        target.end_backends(bind!(self.kind().holders(), slot), Duration::from_secs(5))
    }
}
