//! Builds the indexes of a table that was truncated and is being loaded after its rows.
//!
//! The indexes are dropped and built inside the target transaction that holds the lock of TRUNCATE. So
//! no other session sees them missing, and a failure leaves nothing to restore.

use std::sync::Arc;

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::sql::TargetTable;
use rustc_hash::FxHashMap;

use crate::target::{RebuildableIndex, Writer};

/// A smaller load does not repay the DDL.
const MIN_ROWS: usize = 16_384;

enum Reload {
    Counting(usize),
    Dropped(Arc<TargetTable>, Vec<RebuildableIndex>),
}

#[derive(Default)]
pub struct Reloads(FxHashMap<TargetOid, Reload>);

impl Reloads {
    pub fn begin(&mut self, table: &TargetTable) {
        self.0.insert(table.oid, Reload::Counting(0));
    }

    pub fn before_inserts(
        &mut self,
        table: &Arc<TargetTable>,
        rows: usize,
        writer: &mut Writer,
    ) -> Result<()> {
        let Some(Reload::Counting(count)) = self.0.get_mut(&table.oid) else { return Ok(()) };
        *count += rows;
        if *count < MIN_ROWS {
            return Ok(());
        }
        let mut dropped = Vec::new();
        for index in RebuildableIndex::of_locked(table, writer.connection()?)? {
            match writer.attempt(|writer| writer.alter(&index, RebuildableIndex::drop))? {
                Ok(()) => dropped.push(index),
                Err(error) => log::debug!("an index of {} stays in place: {error}", table.name),
            }
        }
        self.0.insert(table.oid, Reload::Dropped(table.clone(), dropped));
        Ok(())
    }

    /// Call it before anything that needs the table's indexes.
    pub fn end(&mut self, table: TargetOid, writer: &mut Writer) -> Result<()> {
        self.0.remove(&table).map_or(Ok(()), |reload| reload.end(writer))
    }

    pub fn end_all(&mut self, writer: &mut Writer) -> Result<()> {
        self.0.drain().try_for_each(|(_, reload)| reload.end(writer))
    }
}

impl Reload {
    fn end(self, writer: &mut Writer) -> Result<()> {
        let Self::Dropped(table, indexes) = self else { return Ok(()) };
        indexes.iter().try_for_each(|index| {
            log::debug!("building an index of {} after its rows", table.name);
            writer.alter(index, RebuildableIndex::restore)
        })
    }
}
