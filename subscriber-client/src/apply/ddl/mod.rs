//! Replays one DDL statement, and keeps the table list as of its place in the stream.
//!
//! The source's catalog is ahead of the stream, so under `--ddl` the statements themselves add, rename and
//! remove records, until the stream reaches a reading of that catalog.

mod copies;
mod records;
mod transaction;

use pgmi_wire::{Lsn, Relation};
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) use self::transaction::DdlTransaction;
use super::RelationMap;
use crate::model::error::{Result, SqlState};
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::{StreamOption, SubscriptionOptions};
use crate::model::sql::{self, TableName};
use crate::model::table::{TableRecord, TargetNames};
use crate::pg::{Connection, Transaction};
use crate::schema::replay::run::Runner;
use crate::schema::replay::{Command, outcome};
use crate::store::{Subscription, table_sync, tables};

/// What has to happen outside the transaction, before it is applied again.
pub enum Need {
    /// No copy may be writing to these tables.
    StoppedCopies(Vec<SourceOid>),
    /// The indexes, keys and triggers that wait for the rows have to exist.
    WholeSchema,
    StreamOption(StreamOption),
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
    /// For each altered table, the names of its columns.
    columns: FxHashMap<SourceOid, Vec<String>>,
    partition: Option<TargetOid>,
    /// It names tables, and the subscription neither follows one of them nor has it.
    is_of_other_tables: bool,
}

impl<'a> DdlTables<'a> {
    pub fn new(setup: &'a DdlSetup, lsn: Lsn) -> Self {
        Self {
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
        }
    }

    pub fn has(&self, table: SourceOid) -> bool {
        self.records.iter().any(|record| record.oid() == table)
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
        if let Some(need) = self.make_room(command, &before, is_skipped, target)? {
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
            self.suspect(&before.concerned);
            return self.follow(command, &before, target).map(|()| None);
        };
        let runner = Runner { slot: self.setup.slot, options, command };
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
            let in_the_way = self.tables_in_the_way(&error, command, target)?;
            if in_the_way.is_empty() {
                return Err(runner.explain(error, &sql, target));
            }
            if let Some(need) = self.copy_again(
                &in_the_way,
                "has rows that keep a DDL statement from running",
                target,
            )? {
                return Ok(Some(need));
            }
        }
        let attached =
            command.facts.last_attached.iter().filter(|_| command.has_words("attach partition"));
        for table in command.facts.tables.iter().chain(attached) {
            outcome::check(table, target)?;
            if let Some(columns) =
                before.columns.get(&table.oid).filter(|_| command.rewrites.is_empty())
            {
                outcome::copy_old_rows_values(table, columns, target)?;
            }
        }
        outcome::add_checks(command, target)?;
        self.statements += 1;
        self.follow(command, &before, target).map(|()| None)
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
            if facts.tables.iter().any(|altered| altered.oid == oid && altered.is_altered)
                && !before.columns.contains_key(&oid)
            {
                before.columns.insert(oid, outcome::column_names(table, target)?);
            }
        }
        before.is_of_other_tables = count > 0 && found == 0;
        // A new label does not concern the rows that are on their way.
        let users = self.records.iter().filter(|record| {
            facts.users_of_type.contains(&record.oid()) && !command.has_words("add value")
        });
        concerned.extend(users.filter_map(|record| record.target));
        before.concerned = match before.partition {
            Some(partition) => outcome::family(&[partition], &concerned, target)?,
            None => outcome::family(&concerned, &[], target)?,
        };
        Ok(before)
    }
}
