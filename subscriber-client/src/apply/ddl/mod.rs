//! Replays one DDL statement, and keeps the table list as of its place in the stream.
//!
//! The source's catalog is ahead of the stream, so under `--ddl` the statements themselves add, rename and
//! remove records, until the stream reaches a reading of that catalog.

mod copies;
mod own_rows;
mod records;
mod transaction;

use std::sync::Arc;

use pgmi_wire::{Lsn, Relation};
use rustc_hash::FxHashSet;

pub(super) use self::transaction::DdlTransaction;
use super::RelationMap;
use crate::model::error::{Error, Result, SqlState};
use crate::model::gap::Gap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::{StreamOption, SubscriptionOptions};
use crate::model::sql::{self, TableName};
use crate::model::table::{TableRecord, TargetNames};
use crate::pg::{Connection, Transaction};
use crate::schema::replay::columns::Columns;
use crate::schema::replay::own_objects;
use crate::schema::replay::run::Runner;
use crate::schema::replay::set_aside::SetAside;
use crate::schema::replay::{Command, outcome};
use crate::source::Unpublished;
use crate::store::{Subscription, row_counts, table_sync, tables};
use crate::target::{Catalog, TargetTable};

/// What has to happen outside the transaction, before it is applied again.
pub enum Need {
    /// No copy may be writing to these tables.
    StoppedCopies(Vec<SourceOid>),
    /// The indexes, keys and triggers that wait for the rows have to exist.
    WholeSchema,
    StreamOption(StreamOption),
    /// A change did not fit this table's rows, so it has to be copied again.
    Copy(SourceOid),
}

/// What the supervisor knows, and has done about each `Need`.
pub struct DdlSetup<'a> {
    pub slot: &'a str,
    pub options: &'a SubscriptionOptions,
    pub records: &'a [TableRecord],
    pub names: &'a TargetNames,
    pub stopped_copies: &'a [SourceOid],
    pub has_whole_schema: bool,
    /// False for `pgmi verify`.
    pub may_empty: bool,
    /// The numbers of the statements that `pgmi skip` has named.
    pub skipped: &'a [u32],
    /// The tables of each `Need::Copy`.
    pub unfit: &'a [SourceOid],
    /// The source's table of this name, if it is not published.
    pub find_unpublished: &'a dyn Fn(&TableName) -> Result<Option<Unpublished>>,
}

pub struct DdlTables<'a> {
    setup: &'a DdlSetup<'a>,
    lsn: Lsn,
    pub records: Vec<TableRecord>,
    pub names: TargetNames,
    /// Whether the `RelationMap` lacks a change to those two.
    has_changed: bool,
    /// The numbers of the statements that have run. One that fills a new table runs ahead of its place.
    done: FxHashSet<u32>,
    /// The tables whose copy, if they had one, is void.
    restarted: Vec<SourceOid>,
    /// Whether a comparison that is running may be out of date.
    pub has_suspects: bool,
    pub statements: u64,
    pub xid: Option<u64>,
    /// To log once the transaction has committed.
    pub notes: Vec<(log::Level, String)>,
}

/// A statement's tables on the target, before it runs.
#[derive(Default)]
struct Before {
    /// Those whose rows it may read or change, with the published tables above them.
    concerned: Vec<TargetOid>,
    /// Those that it alters, and their columns.
    altered: Vec<TargetOid>,
    columns: Columns,
    partition: Option<TargetOid>,
    /// It names tables, and the subscription neither follows one of them nor has it.
    is_of_other_tables: bool,
}

impl<'a> DdlTables<'a> {
    pub fn new(setup: &'a DdlSetup, lsn: Lsn) -> Self {
        let mut tables = Self {
            has_suspects: false,
            setup,
            lsn,
            records: setup.records.to_vec(),
            names: setup.names.clone(),
            has_changed: false,
            done: FxHashSet::default(),
            restarted: Vec::new(),
            statements: 0,
            xid: None,
            notes: Vec::new(),
        };
        tables.mark_unfit();
        tables
    }

    pub fn slot(&self) -> &'a str {
        self.setup.slot
    }

    /// The table as this transaction has left it so far.
    fn describe(
        &self,
        table: TargetOid,
        target: &mut Connection,
    ) -> Result<Option<Arc<TargetTable>>> {
        let described = Catalog::new(target.major_version()).find(target, table)?;
        // Reading the catalog has turned scans off.
        target.execute("SET LOCAL enable_seqscan = on").map(|_| described)
    }

    pub fn has(&self, table: SourceOid) -> bool {
        self.records.iter().any(|record| record.oid() == table)
    }

    /// Whether a new copy is the answer to a change that does not fit the table.
    pub fn may_copy(&self, table: SourceOid) -> bool {
        !self.setup.unfit.contains(&table)
    }

    pub fn hand_to(&mut self, relations: &mut RelationMap) {
        if std::mem::take(&mut self.has_changed) {
            relations.set_tables(&self.records, &self.names);
        }
    }

    /// With `--no-copy`, no copy would bring the rows of a table that is not listed yet.
    pub fn takes_unlisted(&self) -> bool {
        self.setup.options.no_copy
    }

    pub fn adopt(&mut self, relation: &Relation, target: &mut Connection) -> Result<()> {
        self.add(SourceOid(relation.oid), &TableName::of(relation), None, target)
    }

    pub fn save(&self, target: &mut Transaction) -> Result<()> {
        let slot = self.setup.slot;
        tables::save(target, slot, self.setup.records, &self.records)?;
        if !self.restarted.is_empty() {
            table_sync::discard(target, slot, &self.restarted)?;
        }
        target.execute(row_counts::removal_of_dropped(slot))?;
        Subscription::count_statements(target, slot, self.statements)
    }

    pub fn replay(&mut self, command: &Command, target: &mut Transaction) -> Result<Option<Need>> {
        if !self.done.insert(command.number) {
            return Ok(None);
        }
        self.xid = Some(command.xid);
        self.replay_new(command, target).map_err(|error| {
            if !error.is_fatal() {
                return error;
            }
            let Command { tag, number, facts, drops, .. } = command;
            let dropped = drops
                .objects
                .iter()
                .filter(|object| object.is_named)
                .map(|object| object.identity.clone());
            let objects =
                sql::list(facts.tables.iter().map(|table| table.name.to_string()).chain(dropped));
            let on = if objects.is_empty() { String::new() } else { format!(" on {objects}") };
            let skip = format!("pgmi skip --lsn {} --statement {number}", self.lsn);
            error
                .context(format!("its DDL statement {number}, {tag}{on}, failed"))
                .with_hint("this needs a person")
                .extend_hint(format!(
                    "To do without it, or after you have run it on the target by hand: {skip}"
                ))
        })
    }

    fn replay_new(&mut self, command: &Command, target: &mut Transaction) -> Result<Option<Need>> {
        if command.is_about_publications() {
            self.doubt(|_| true);
        }
        let (options, is_skipped) =
            (self.setup.options.schema, self.setup.skipped.contains(&command.number));
        let sql = if is_skipped { None } else { command.sql(options, self.schema_of(command))? };
        if sql.is_none() && !is_skipped {
            return Ok(None);
        }
        let before = self.read_before(command, target)?;
        let only_adds = command.is_grant()
            || command.tag.starts_with("CREATE ")
                && before.concerned.is_empty()
                && !command.has_words("partition of")
                && !command.has_words("replace");
        if !self.setup.has_whole_schema && !only_adds {
            return Ok(Some(Need::WholeSchema));
        }
        if let Some(need) = self.end_copies(command, &before, target)? {
            return Ok(Some(need));
        }
        let Some(sql) = sql else {
            self.notes.push((
                log::Level::Warn,
                format!(
                    "skipped DDL statement {} at commit LSN {}, as asked",
                    command.number, self.lsn
                ),
            ));
            self.suspect(&before.concerned, Gap::SkippedDdl);
            self.follow(command, &before, target)?;
            self.follow_columns(command, &before.columns, &before.columns);
            return Ok(None);
        };
        let runner = Runner { slot: self.setup.slot, options, command };
        let replicated: Vec<TargetOid> =
            self.records.iter().filter_map(|record| record.target).collect();
        own_objects::check(&runner, &sql, &replicated, target)?;
        self.check_dropped_rows(command, target)?;
        self.count_moved_rows(command, &before, target)?;
        let mut set_aside = SetAside::default();
        while let Err(error) = runner.run(&sql, target)? {
            if !self.setup.has_whole_schema {
                return Ok(Some(Need::WholeSchema));
            }
            if before.is_of_other_tables
                && error.is_any_of(&[SqlState::UNDEFINED_TABLE, SqlState::INVALID_SCHEMA_NAME])
            {
                self.notes.push((
                    log::Level::Warn,
                    format!("left out {} of a table that is not published: {error}", command.tag),
                ));
                return Ok(None);
            }
            let named = Self::tables_of_foreign_key(&error, command, target)?;
            let in_the_way = self.tables_in_the_way(&error, command, &named);
            if !in_the_way.is_empty() {
                match self.start_again(
                    &in_the_way,
                    "has rows that keep a DDL statement from running",
                    target,
                )? {
                    None => continue,
                    need => return Ok(need),
                }
            }
            if set_aside.is_empty() && named.iter().any(|table| replicated.contains(table)) {
                set_aside = SetAside::take(&named, target)?;
                if !set_aside.is_empty() {
                    continue;
                }
            }
            return Err(self.blame_gaps(runner.explain(error, &sql, target), &before));
        }
        let had_no_rows = !set_aside.is_empty();
        set_aside.put_back(target)?;
        self.take_outcome(command, &before, had_no_rows, target).map(|()| None)
    }

    /// Checks what a statement has done, and gives that to the table list. `had_no_rows` says that they were set aside.
    fn take_outcome(
        &mut self,
        command: &Command,
        before: &Before,
        had_no_rows: bool,
        target: &mut Transaction,
    ) -> Result<()> {
        let (tables, after) = (&command.facts.tables, Columns::read(&before.altered, target)?);
        let attached =
            command.facts.last_attached.iter().filter(|_| command.has_words("attach partition"));
        tables.iter().chain(attached).try_for_each(|table| outcome::check(table, target))?;
        let adds_column = tables.iter().flat_map(|table| &table.columns).any(|column| {
            !column.is_generated && !after.tables_with_new(&column.name, &before.columns).is_empty()
        });
        let mut may_differ = had_no_rows && (adds_column || !command.rewrites.is_empty());
        if command.rewrites.is_empty() {
            for table in tables {
                may_differ |= !after.copy_old_rows_values(table, &before.columns, target)?;
            }
        } else {
            // Of a table that had no rows, the stream brings all.
            may_differ |= command.computes_values(adds_column)
                && command.rewrites.iter().any(|rewrite| !rewrite.is_empty);
        }
        outcome::add_checks(command, target)?;
        self.statements += 1;
        self.follow(command, before, target)?;
        self.follow_columns(command, &before.columns, &after);
        if may_differ {
            self.suspect(&before.concerned, Gap::ComputedValues);
        }
        Ok(())
    }

    /// pgmi does not empty a table that has readers, even if its old rows are what fails a statement.
    fn blame_gaps(&self, error: Error, before: &Before) -> Error {
        let has_gap = |record: &&TableRecord| {
            (!record.state.is_streaming() || record.awaits_comparison())
                && record.target.is_some_and(|table| before.concerned.contains(&table))
        };
        let names = sql::join(
            self.records.iter().filter(has_gap).map(|record| sql::shell_word(&record.name)),
            " ",
        );
        if names.is_empty() {
            return error;
        }
        error.extend_hint(format!("If the cause is in rows that pgmi has yet to copy again, empty them with: pgmi resync {names}"))
    }

    /// Where the target has the statement's table, if a path of several schemas leaves that open.
    fn schema_of(&self, command: &Command) -> Option<&str> {
        let table = command.facts.tables.first().filter(|_| command.session.path.len() > 1)?;
        let record = self.records.iter().find(|record| record.oid() == table.oid)?;
        Some(&self.names.name_of(record.target?)?.schema)
    }

    fn read_before(&mut self, command: &Command, target: &mut Transaction) -> Result<Before> {
        let (facts, mut before) = (
            &command.facts,
            Before { partition: outcome::partition(command, target)?, ..Before::default() },
        );
        let reads_rows = command.tag == "CREATE INDEX" && command.has_words("unique");
        let named = facts
            .tables
            .iter()
            .filter(|table| !table.is_created)
            .map(|table| (table.oid, &table.name, table.is_altered || reads_rows));
        let dropped = command
            .drops
            .objects
            .iter()
            .filter_map(|object| Some((object.oid, object.table.as_ref()?, true)));
        let rewritten = command.rewrites.iter().map(|rewrite| (rewrite.oid, &rewrite.name, true));
        let (mut concerned, mut count, mut found) = (Vec::new(), 0, 0);
        for (oid, name, is_concerned) in named.chain(dropped).chain(rewritten) {
            if is_concerned && self.takes_unlisted() && !self.has(oid) {
                self.add(oid, name, None, target)?;
            }
            let own = self.records.iter().find(|record| record.oid() == oid);
            (count, found) = (count + 1, found + usize::from(own.is_some()));
            let Some(table) = own
                .and_then(|record| record.target)
                .map_or_else(|| outcome::find(name, target), |table| Ok(Some(table)))?
            else {
                continue;
            };
            found += 1;
            concerned.extend(is_concerned.then_some(table));
            if facts.tables.iter().any(|altered| altered.oid == oid && altered.is_altered) {
                before.altered.push(table);
            }
        }
        before.columns = Columns::read(&before.altered, target)?;
        before.is_of_other_tables = count > 0 && found == 0;
        let has_copies = self.records.iter().any(TableRecord::awaits_copy);
        concerned.extend(outcome::users_of_types(
            command,
            if has_copies { &before.altered } else { &[] },
            target,
        )?);
        before.concerned = match before.partition {
            Some(partition) => outcome::family(&[partition], &concerned, target)?,
            None => outcome::family(&concerned, &[], target)?,
        };
        Ok(before)
    }
}
