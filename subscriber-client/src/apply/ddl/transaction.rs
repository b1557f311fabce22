//! Applies a source transaction that has DDL: each statement at its place among the rows, all in one
//! target transaction with the table list and the position.

use std::collections::VecDeque;
use std::sync::Arc;

use pgmi_wire::{Cell, Change, Operation, Relation};

use super::{DdlTables, Need};
use crate::apply::RelationMap;
use crate::apply::old_rows::DroppedConstraints;
use crate::apply::relation_map::Obstacle;
use crate::apply::reports::Reports;
use crate::apply::serial::{SerialApply, failure_at};
use crate::apply::transaction::Transaction;
use crate::model::captured::Event;
use crate::model::error::{Error, Result};
use crate::model::gap::NeedsCopy;
use crate::model::oid::SourceOid;
use crate::model::options::OnConflict;
use crate::model::tally::Tally;
use crate::schema::replay::{Command, Gatherer};
use crate::target::Writer;
use crate::telemetry::failpoint::crash_point;

/// What a row of the log asks for.
enum Entry {
    ExtensionStart,
    Command(Box<Command>),
}

pub struct DdlTransaction<'a, 'b> {
    pub transaction: &'a Transaction,
    pub log: SourceOid,
    pub policy: OnConflict,
    pub tables: &'a mut DdlTables<'b>,
    pub relations: &'a mut RelationMap,
    pub writer: &'a mut Writer,
    pub reports: &'a mut Reports,
}

/// Whether a change is to the log.
fn is_of(change: &Change, log: SourceOid) -> bool {
    matches!(change.relations(), [relation] if relation.oid == log.0)
        && !matches!(change, Change::Truncate(_))
}

/// A bytea from its text form.
fn from_hex(text: &[u8]) -> Result<Vec<u8>> {
    faster_hex::hex_decode_vec(text.strip_prefix(b"\\x").unwrap_or(text)).map_err(Error::unexpected)
}

/// For each change to the log, the entries of its rows that were not rolled back.
fn read_log(transaction: &Transaction, log: SourceOid) -> Result<VecDeque<Vec<Entry>>> {
    let (mut gatherer, mut all) = (Gatherer::default(), VecDeque::new());
    for change in transaction.spool.changes() {
        let change = change?;
        if !is_of(&change, log) {
            continue;
        }
        let (mut rows, mut entries) = (change.decode()?, Vec::new());
        rows.retain_owners(|xid| transaction.commit.keeps(xid));
        for (_, row) in rows.iter().filter(|(operation, _)| *operation == Operation::Insert) {
            let Some(Cell::Value(json)) = row.cells().nth(2) else {
                return Err(Error::unexpected("a row of pgmi_ddl.log has no event"));
            };
            let is_text = change.relations().iter().any(|relation| relation.text);
            let json = if is_text { &from_hex(json)? } else { json };
            // The error would quote the text, which may hold secrets.
            let event = serde_json::from_slice(json).map_err(|_| {
                let fix = format!(
                    "run it on the target by hand, and then: pgmi skip --lsn {}",
                    transaction.commit.lsn
                );
                Error::stop(
                    "it has DDL that is not valid UTF-8, or that another release has captured",
                    fix,
                )
            })?;
            match event {
                Event::ExtensionStart => entries.push(Entry::ExtensionStart),
                event => entries
                    .extend(gatherer.push(event).map(|command| Entry::Command(command.into()))),
            }
        }
        all.push_back(entries);
    }
    Ok(all)
}

impl DdlTransaction<'_, '_> {
    /// Writes it inside the writer's transaction, which has to be rolled back if it needs something.
    pub fn write(mut self) -> Result<std::result::Result<Tally, Need>> {
        let mut tally = Tally { transactions: 1, ..Tally::default() };
        let need = match self.write_all(&mut tally) {
            Err(error)
                if let Some(&NeedsCopy(table)) = error.cause()
                    && self.tables.may_copy(table) =>
            {
                Some(Need::Copy(table))
            }
            outcome => {
                outcome.map_err(|error| error.context(failure_at(self.transaction.commit.lsn)))?
            }
        };
        Ok(need.map_or(Ok(tally), Err))
    }

    fn write_all(&mut self, tally: &mut Tally) -> Result<Option<Need>> {
        let (transaction, lsn) = (self.transaction, self.transaction.commit.lsn);
        let (mut log, mut is_in_extension) = (read_log(transaction, self.log)?, false);
        let mut dropped = DroppedConstraints::new(&self.relations.source);
        for change in transaction.spool.changes() {
            let change = change?;
            if is_of(&change, self.log) {
                for entry in log.pop_front().unwrap_or_default() {
                    is_in_extension = matches!(entry, Entry::ExtensionStart);
                    let Entry::Command(command) = entry else { continue };
                    // The statement may need to know how many of a table's rows are pgmi's.
                    self.writer
                        .count_rows(self.tables.slot(), &std::mem::take(&mut tally.growth))?;
                    dropped.end_transaction(self.writer)?;
                    if let Some(need) = self.replay(&command)? {
                        return Ok(Some(need));
                    }
                }
                continue;
            }
            // The target's own run of the script writes these rows.
            if is_in_extension {
                continue;
            }
            if let Some(need) = self.prepare(change.relations(), &log)? {
                return Ok(Some(need));
            }
            if let Some(step) = transaction.step(&change, self.relations)? {
                step.count(tally);
                SerialApply {
                    writer: self.writer,
                    dropped: &mut dropped,
                    policy: self.policy,
                    lsn,
                    reports: self.reports,
                }
                .apply(step)?;
            }
        }
        dropped.end_transaction(self.writer)?;
        self.tables.hand_to(self.relations);
        tally.ddl_statements = self.tables.statements;
        self.writer.with_catalog(|target| self.tables.save(target)).map(|()| None)
    }

    fn replay(&mut self, command: &Command) -> Result<Option<Need>> {
        let need = self.writer.with_catalog(|target| self.tables.replay(command, target))?;
        crash_point("after-replay-ddl");
        self.relations.forget();
        self.writer.forget_prepared().map(|()| need)
    }

    /// Only the writer's connection sees the tables as this transaction has made them.
    fn prepare(
        &mut self,
        wanted: &[Arc<Relation>],
        log: &VecDeque<Vec<Entry>>,
    ) -> Result<Option<Need>> {
        let lsn = self.transaction.commit.lsn;
        for relation in wanted
            .iter()
            .filter(|relation| !self.tables.has(SourceOid(relation.oid)))
            .collect::<Vec<_>>()
        {
            let creates_it = |command: &&Command| {
                command.fills_new_table()
                    && command.facts.tables.iter().any(|table| table.oid.0 == relation.oid)
            };
            let mut commands = log.iter().flatten().filter_map(|entry| {
                if let Entry::Command(command) = entry { Some(&**command) } else { None }
            });
            match commands.find(creates_it) {
                Some(command) => {
                    if let Some(need) = self.replay(command)? {
                        return Ok(Some(need));
                    }
                }
                None if self.tables.takes_unlisted() => {
                    self.writer.with_catalog(|target| self.tables.adopt(relation, target))?
                }
                None => {}
            }
        }
        self.tables.hand_to(self.relations);
        let unread = self.relations.unread_targets(wanted);
        if !unread.is_empty() {
            self.writer.with_catalog(|target| self.relations.catalog.load(target, unread))?;
        }
        let known = wanted.iter().filter(|relation| self.tables.has(SourceOid(relation.oid)));
        Ok(match self.relations.obstacle(known, lsn)? {
            Some(Obstacle::NeedsOption(option)) => Some(Need::StreamOption(option)),
            _ => None,
        })
    }
}
