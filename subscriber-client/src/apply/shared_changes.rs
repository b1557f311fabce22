//! Under `--apply-jobs`, a commit group's changes wait here until it is closed, and are then written side by side.

use std::thread;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::tally::Tally;
use pgmi_core::plan::routing::{self, TablePart};
use pgmi_wire::{Lsn, RowChanges};
use rustc_hash::FxHashMap;

use super::batcher::ChangeBatcher;
use super::executor::WriteRules;
use super::jobs::Jobs;
use super::relation_map::RelationMap;
use super::transaction::{SourceTransaction, Step};
use crate::pg::joined;
use crate::target::Writer;

/// Fewer changes do not repay a commit in two phases.
const MIN_ROWS: usize = 128;
const MAX_ROWS: usize = 65_536;

#[derive(Default)]
pub struct SharedChanges {
    tables: FxHashMap<TargetOid, TablePart>,
    rows: usize,
    tally: Tally,
}

impl SharedChanges {
    /// Returns false if one connection has to write the transaction. This is then of no more use.
    pub fn add(
        &mut self,
        transaction: &SourceTransaction,
        relations: &mut RelationMap,
        rules: &WriteRules,
    ) -> Result<bool> {
        self.tally.transactions += 1;
        for change in transaction.spool.changes() {
            let Some(step) = transaction.step(&change?, relations)? else { continue };
            step.count(&mut self.tally);
            let Step::Rows(mapping, changes) = step else { return Ok(false) };
            let table = mapping.table.oid;
            let (first, waiting) = self
                .tables
                .entry(table)
                .or_insert_with(|| (mapping.clone(), RowChanges::default()));
            // A table has no rules for sets if its code can see the other tables, or must run as another role.
            if mapping.rules.is_none()
                || first.id != mapping.id
                || waiting.rows().is_empty() && rules.mismatched.contains(table)
                || self.tally.row_bytes > 2 * rules.budget.write_set_bytes as u64
            {
                return Ok(false);
            }
            changes.iter().for_each(|(operation, row)| waiting.push(operation, row));
            self.rows += changes.rows().len();
        }
        Ok(true)
    }

    pub fn is_full(&self, max_bytes: usize) -> bool {
        self.rows >= MAX_ROWS || self.tally.row_bytes >= max_bytes as u64
    }

    pub fn is_worth_sharing(&self) -> bool {
        self.rows >= MIN_ROWS
    }

    /// The `leader` writes one share in its open transaction. Returns the connections that have the others in theirs.
    pub fn write(self, leader: &mut Writer, jobs: &mut Jobs) -> Result<(Vec<Writer>, Tally)> {
        let mut shares = routing::share(self.tables.into_values().collect(), jobs.count());
        log::debug!("sharing {} changes among {} connection(s)", self.rows, shares.len());
        let own = shares.pop().ok_or_else(Error::interrupted)?;
        let interrupt = &jobs.interrupt().clone();
        thread::scope(|scope| {
            let start = |share: Vec<TablePart>| {
                let connect = jobs.reserve();
                let batcher = jobs.new_batcher();
                scope.spawn(move || {
                    let mut writer = connect(interrupt)?;
                    writer.queue("BEGIN")?;
                    write_share(&share, batcher, &mut writer).map(|()| writer)
                })
            };
            let threads: Vec<_> = shares.into_iter().map(start).collect();
            let written = write_share(&own, jobs.new_batcher(), leader);
            let followers: Vec<Result<Writer>> =
                threads.into_iter().map(|thread| joined(thread.join())).collect();
            written?;
            Ok((followers.into_iter().collect::<Result<_>>()?, self.tally))
        })
    }
}

fn write_share(share: &[TablePart], mut batcher: ChangeBatcher, writer: &mut Writer) -> Result<()> {
    writer.limit_lock_waits()?;
    for (mapping, changes) in share {
        batcher.add_rows(mapping, changes, Lsn::default(), writer)?;
    }
    batcher.finish(writer)?;
    writer.finish_writing()
}
