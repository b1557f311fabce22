//! Applies a source transaction that has DDL: each statement at its place among the rows, all in one
//! target transaction with the table list and the position.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use pgmi_core::model::captured::LogEvent;
use pgmi_core::model::error::{Error, Remedy, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::OnConflict;
use pgmi_core::model::tally::Tally;
use pgmi_wire::{Cell, Change, Operation, Relation};

use super::command::{Command, Gatherer};
use super::replay::{DdlReplay, Prerequisite};
use crate::apply::{
    DroppedConstraints, RelationMap, Reports, SerialApply, SourceTransaction, Unready, failure_at,
};
use crate::target::Writer;
use crate::telemetry::crash_point;

/// What a row of the log asks for.
enum LogEntry {
    ExtensionStart,
    Command(Box<Command>),
}

pub struct DdlTransaction<'a, 'b> {
    pub transaction: &'a SourceTransaction,
    pub log: SourceOid,
    pub policy: OnConflict,
    pub replay: &'a mut DdlReplay<'b>,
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
fn read_log(transaction: &SourceTransaction, log: SourceOid) -> Result<VecDeque<Vec<LogEntry>>> {
    let mut gatherer = Gatherer::default();
    let mut all = VecDeque::<Vec<LogEntry>>::new();
    for change in transaction.spool.changes() {
        let change = change?;
        if !is_of(&change, log) {
            continue;
        }
        let mut rows = change.decode()?;
        all.push_back(Vec::new());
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
                LogEvent::ExtensionStart => add(LogEntry::ExtensionStart, 0, &mut all),
                event => {
                    if let Some(command) = gatherer.push(event) {
                        let followers = command.followers;
                        add(LogEntry::Command(command.into()), followers, &mut all);
                    }
                }
            }
        }
    }
    Ok(all)
}

/// Puts an entry before this many of the last commands.
fn add(entry: LogEntry, followers: u32, all: &mut VecDeque<Vec<LogEntry>>) {
    let commands = all.iter().enumerate().rev().flat_map(|(change, entries)| {
        let commands = entries
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, entry)| matches!(entry, LogEntry::Command(_)));
        commands.map(move |(index, _)| (change, index))
    });
    if let Some((change, index)) = commands.take(followers as usize).last() {
        all[change].insert(index, entry);
    } else if let Some(entries) = all.back_mut() {
        entries.push(entry);
    }
}

impl DdlTransaction<'_, '_> {
    /// Writes it inside the writer's transaction, which has to be rolled back if it needs something.
    pub fn write(mut self) -> Result<ControlFlow<Prerequisite, Tally>> {
        let mut tally = Tally { transactions: 1, ..Tally::default() };
        let need = match self.write_all(&mut tally) {
            Err(error)
                if let Some(Remedy::CopyAgain(table)) = error.remedy()
                    && self.replay.may_copy(table) =>
            {
                Some(Prerequisite::Copy(table))
            }
            outcome => {
                outcome.map_err(|error| error.context(failure_at(self.transaction.commit.lsn)))?
            }
        };
        Ok(need.map_or(ControlFlow::Continue(tally), ControlFlow::Break))
    }

    fn write_all(&mut self, tally: &mut Tally) -> Result<Option<Prerequisite>> {
        let transaction = self.transaction;
        let lsn = self.transaction.commit.lsn;
        let mut log = read_log(transaction, self.log)?;
        let mut is_in_extension = false;
        let mut dropped = DroppedConstraints::new(self.relations.source());
        for change in transaction.spool.changes() {
            let change = change?;
            if is_of(&change, self.log) {
                for entry in log.pop_front().unwrap_or_default() {
                    is_in_extension = matches!(entry, LogEntry::ExtensionStart);
                    let LogEntry::Command(command) = entry else { continue };
                    // The statement may need to know how many of a table's rows are pgmi's.
                    self.writer
                        .count_rows(self.replay.slot(), &std::mem::take(&mut tally.growth))?;
                    dropped.end_transaction(self.writer)?;
                    if let Some(need) = self.run_statement(&command)? {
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
        self.share_tables();
        tally.ddl_statements = self.replay.statements();
        self.writer.with_catalog(|target| self.replay.save(target)).map(|()| None)
    }

    fn knows(&self, relation: &Relation) -> bool {
        self.replay.tables().get(SourceOid(relation.oid)).is_some()
    }

    /// Has the next rows go to the tables as the statements so far have left them.
    fn share_tables(&mut self) {
        if !Arc::ptr_eq(self.relations.tables(), self.replay.tables()) {
            self.relations.set_tables(self.replay.tables());
        }
    }

    fn run_statement(&mut self, command: &Command) -> Result<Option<Prerequisite>> {
        let need = self.writer.with_catalog(|target| self.replay.replay(command, target))?;
        crash_point("after-replay-ddl");
        self.relations.forget();
        self.writer.forget_prepared().map(|()| need)
    }

    /// Only the writer's connection sees the tables as this transaction has made them.
    fn prepare(
        &mut self,
        wanted: &[Arc<Relation>],
        log: &VecDeque<Vec<LogEntry>>,
    ) -> Result<Option<Prerequisite>> {
        let lsn = self.transaction.commit.lsn;
        for relation in wanted.iter().filter(|relation| !self.knows(relation)).collect::<Vec<_>>() {
            let creates_it = |command: &&Command| {
                command.fills_new_table()
                    && command.facts.tables.iter().any(|table| table.oid.0 == relation.oid)
            };
            let mut commands = log.iter().flatten().filter_map(|entry| {
                if let LogEntry::Command(command) = entry { Some(&**command) } else { None }
            });
            match commands.find(creates_it) {
                Some(command) => {
                    if let Some(need) = self.run_statement(command)? {
                        return Ok(Some(need));
                    }
                }
                None if self.replay.takes_unlisted() => {
                    self.writer.with_catalog(|target| self.replay.adopt(relation, target))?
                }
                None => {}
            }
        }
        self.share_tables();
        let unread = self.relations.unread_targets(wanted);
        if !unread.is_empty() {
            self.writer.with_catalog(|target| self.relations.catalog().load(target, unread))?;
        }
        let known: Vec<&Arc<Relation>> =
            wanted.iter().filter(|relation| self.knows(relation)).collect();
        Ok(match self.relations.unready(known.into_iter(), lsn)? {
            Some(Unready::NeedsOption(option)) => Some(Prerequisite::StreamOption(option)),
            _ => None,
        })
    }
}
