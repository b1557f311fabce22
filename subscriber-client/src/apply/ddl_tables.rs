//! Replays one DDL statement, and keeps the table list as of its place in the stream.
//!
//! The source's catalog is ahead of the stream, so under `--ddl` the statements themselves add, rename and
//! remove records, until the stream reaches a reading of that catalog.

use pgmi_wire::{Lsn, Relation};
use rustc_hash::{FxHashMap, FxHashSet};

use super::RelationMap;
use crate::model::error::{Error, Result, SqlState};
use crate::model::fingerprint::Unlisted;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::{StreamOption, SubscriptionOptions};
use crate::model::sql::{self, TableName};
use crate::model::table::{Contents, Suspicion, TableRecord, TableState, TargetNames, may_differ};
use crate::pg::{Connection, Transaction};
use crate::schema::replay::run::Runner;
use crate::schema::replay::{Command, outcome};
use crate::store::{Subscription, table_sync, tables};
use crate::target::read_names;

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
            let dropped = drops.objects.iter().filter(|object| object.is_named).map(|object| object.identity.clone());
            let objects = sql::list(facts.tables.iter().map(|table| table.name.to_string()).chain(dropped));
            let on = if objects.is_empty() { String::new() } else { format!(" on {objects}") };
            error.context(format!("its DDL statement {number}, {tag}{on}, failed")).with_hint("this needs a person").extend_hint(format!(
                "To do without it, or after you have run it on the target by hand: pgmi skip --lsn {} --statement {number}",
                self.lsn
            ))
        })
    }

    fn replay_new(&mut self, command: &Command, target: &mut Transaction) -> Result<Option<Need>> {
        if command.is_about_publications() {
            self.doubt(|_| true);
        }
        let (options, is_skipped) =
            (self.setup.options.schema, self.setup.skipped.contains(&command.number));
        let sql = if is_skipped { None } else { command.sql(options)? };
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

    /// Empties the tables that need a new copy after the statement, and those that hold part of one.
    fn make_room(
        &mut self,
        command: &Command,
        before: &Before,
        is_skipped: bool,
        target: &mut Transaction,
    ) -> Result<Option<Need>> {
        let concerned = |keep: &dyn Fn(&TableRecord) -> bool| -> Vec<SourceOid> {
            let is_concerned = |record: &&TableRecord| {
                record.target.is_some_and(|table| before.concerned.contains(&table))
            };
            self.records
                .iter()
                .filter(is_concerned)
                .filter(|record| record.is_published && keep(record))
                .map(TableRecord::oid)
                .collect()
        };
        let (unfinished, streaming) = (
            concerned(&TableRecord::awaits_emptying),
            concerned(&|record| record.state.is_streaming()),
        );
        if let Some(need) =
            self.copy_again(&unfinished, "was changed by DDL before its copy had ended", target)?
        {
            return Ok(Some(need));
        }
        let adds_column = command.facts.tables.iter().any(|table| {
            let is_new = |name: &String| {
                is_skipped || before.columns.get(&table.oid).is_none_or(|old| !old.contains(name))
            };
            table.columns.iter().any(|column| !column.is_generated && is_new(&column.name))
        });
        if !command.computes_values(adds_column) {
            return Ok(None);
        }
        // Of a table that had no rows, the stream brings all, unless it was unlogged until now.
        let is_unlogged = command.facts.tables.iter().any(|table| !table.is_logged);
        if command.rewrites.iter().all(|rewrite| rewrite.is_empty) && !is_unlogged {
            return Ok(None);
        }
        let mut allowed = Vec::new();
        for oid in streaming {
            if self.may_copy_again(oid, target)? {
                allowed.push(oid);
            } else if let Some(TableRecord {
                name,
                state: TableState::Streaming { contents, .. },
                ..
            }) = self.records.iter_mut().find(|r| r.oid() == oid)
            {
                let note = may_differ(name, "was rewritten by DDL that computes values");
                self.notes.push((log::Level::Warn, format!("{name} {note}")));
                *contents = Contents::MayDiffer(note);
            }
        }
        self.copy_again(
            &allowed,
            if is_unlogged { "" } else { "was rewritten by DDL that computes values" },
            target,
        )
    }

    /// Emptying a table is safe only if all its rows came from the source and should mirror it.
    fn may_copy_again(&self, oid: SourceOid, target: &mut Connection) -> Result<bool> {
        let own = self.records.iter().find(|record| record.oid() == oid);
        match own
            .filter(|record| {
                record.state.copy_lsn().is_some() && record.source.publishes_all_actions()
            })
            .and_then(|record| record.target)
        {
            Some(table) => Ok(tables::shared(target, self.setup.slot, &[table])?.is_empty()),
            None => Ok(false),
        }
    }

    /// Tables whose rows are not yet as the source's were, or refer to one such, and that can be emptied.
    fn tables_in_the_way(
        &self,
        error: &Error,
        command: &Command,
        target: &mut Connection,
    ) -> Result<Vec<SourceOid>> {
        let is_foreign_key = error.sqlstate() == Some(SqlState::FOREIGN_KEY_VIOLATION);
        let mut tables = Vec::new();
        if is_foreign_key {
            let name = error.server().and_then(|error| error.constraint.as_deref());
            tables = outcome::with_foreign_key(name.unwrap_or_default(), target)?;
            for table in &command.facts.tables {
                tables.extend(outcome::find(&table.name, target)?);
            }
            tables = outcome::family(&tables, &[], target)?;
        }
        let is_about_rows = error.sqlstate().is_some_and(|state| state.is_in_class("23"));
        let mut found = Vec::new();
        for record in self
            .records
            .iter()
            .filter(|record| record.is_published && !self.restarted.contains(&record.oid()))
        {
            let is_named = record.target.is_some_and(|table| tables.contains(&table));
            // A new partition or a domain's constraint reads the rows of tables that it does not name.
            let may_be_read = is_about_rows
                && !is_foreign_key
                && command.has_words("partition")
                && record.awaits_emptying();
            if may_be_read
                || is_named
                    && (record.awaits_emptying() || self.may_copy_again(record.oid(), target)?)
            {
                found.push(record.oid());
            }
        }
        Ok(found)
    }

    fn copy_again(
        &mut self,
        oids: &[SourceOid],
        why: &str,
        target: &mut Transaction,
    ) -> Result<Option<Need>> {
        let is_wanted = |record: &TableRecord| {
            oids.contains(&record.oid()) && !self.restarted.contains(&record.oid())
        };
        let wanted: Vec<&TableRecord> =
            self.records.iter().filter(|record| is_wanted(record)).collect();
        // A copy may still be running for a table that `resync` has marked since.
        let running =
            wanted.iter().filter(|record| record.awaits_copy()).map(|record| record.oid());
        let running: Vec<SourceOid> =
            running.filter(|oid| !self.setup.stopped_copies.contains(oid)).collect();
        if !running.is_empty() {
            return Ok(Some(Need::StoppedCopies(running)));
        }
        if let Some(record) = wanted.first().filter(|_| !self.setup.may_empty) {
            return Err(Error::stop(
                format!("{} needs a new copy, and verify does not empty a table", record.name),
                "start pgmi run, which copies it, then verify again",
            ));
        }
        outcome::empty(
            &wanted.iter().filter_map(|record| record.target).collect::<Vec<_>>(),
            target,
        )?;
        let wanted: Vec<SourceOid> = wanted.into_iter().map(TableRecord::oid).collect();
        for record in self.records.iter_mut().filter(|record| wanted.contains(&record.oid())) {
            if !why.is_empty() && !matches!(record.state, TableState::Stale { .. }) {
                self.notes.push((
                    log::Level::Info,
                    format!("{} {why}, so it is copied again", record.name),
                ));
            }
            record.state = TableState::Stale { previous_copy: record.state.copy_lsn() };
            self.has_changed = true;
        }
        self.restarted.extend(wanted);
        Ok(None)
    }

    /// A statement that was run by hand may have given rows other values.
    fn suspect(&mut self, tables: &[TargetOid]) {
        for record in self
            .records
            .iter_mut()
            .filter(|record| record.target.is_some_and(|table| tables.contains(&table)))
        {
            if let TableState::Streaming { contents: contents @ Contents::InStep, .. } =
                &mut record.state
            {
                *contents = Contents::ToCompare(Suspicion::Rewritten);
            }
        }
    }

    /// These new tables may have been published only now, and have had rows before.
    fn doubt(&mut self, is_meant: impl Fn(&TableRecord) -> bool) {
        for record in self
            .records
            .iter_mut()
            .filter(|record| record.source.unlisted.is_some() && is_meant(record))
        {
            record.source.unlisted =
                record.source.unlisted.max(Some(Unlisted::PerhapsPublishedLater));
        }
    }

    /// Gives the table list what the statement has done.
    fn follow(
        &mut self,
        command: &Command,
        before: &Before,
        target: &mut Transaction,
    ) -> Result<()> {
        let facts = &command.facts;
        let dropped = command
            .drops
            .objects
            .iter()
            .filter(|object| object.kind == "table")
            .map(|object| object.oid);
        let unlogged = facts.tables.iter().filter(|table| !table.is_logged).map(|table| table.oid);
        let gone: Vec<SourceOid> = dropped.chain(unlogged).collect();
        self.records.retain(|record| !gone.contains(&record.oid()));
        self.restarted.extend(&gone);
        self.has_changed |= !gone.is_empty();
        for table in facts.tables.iter().filter(|table| table.is_created && table.is_logged) {
            self.add(table.oid, &table.name, Some(self.lsn), target)?;
        }
        if before.partition.is_some()
            && !(command.has_words("attach partition") && facts.is_attached_empty)
        {
            let moved = outcome::family(before.partition.as_slice(), &[], target)?;
            let parents = facts.tables.iter().map(|table| table.oid).collect::<Vec<_>>();
            let is_moved = |record: &&mut TableRecord| {
                record.target.is_some_and(|table| moved.contains(&table))
            };
            for record in self
                .records
                .iter_mut()
                .filter(is_moved)
                .filter(|record| record.source.unlisted.is_some())
            {
                let is_parent = parents.contains(&record.oid());
                record.source.unlisted =
                    Some(if is_parent { Unlisted::HasOtherPartitions } else { Unlisted::Moved })
                        .max(record.source.unlisted);
            }
        }
        if command.statement.is_none()
            || command.has_words("rename")
            || command.has_words("set schema")
        {
            self.follow_names(target)?;
        }
        Ok(())
    }

    fn follow_names(&mut self, target: &mut Connection) -> Result<()> {
        let tables: Vec<TargetOid> =
            self.records.iter().filter_map(|record| record.target).collect();
        let old =
            std::mem::replace(&mut self.names, read_names(target, std::iter::empty(), &tables)?);
        let mut moved = Vec::new();
        for record in &mut self.records {
            let Some((table, name)) =
                record.target.and_then(|table| Some((table, self.names.name_of(table)?)))
            else {
                continue;
            };
            if old.name_of(table) != Some(name) {
                moved.extend((name.schema != record.name.schema).then_some(record.oid()));
                (record.name, record.common_name) = (name.clone(), name.clone());
            }
        }
        self.doubt(|record| moved.contains(&record.oid()));
        self.has_changed = true;
        Ok(())
    }

    /// `created_at` is `None` for a table that the target had before.
    fn add(
        &mut self,
        oid: SourceOid,
        name: &TableName,
        created_at: Option<Lsn>,
        target: &mut Connection,
    ) -> Result<()> {
        let Some(table) = outcome::find(name, target)? else { return Ok(()) };
        if created_at.is_none()
            && self.records.iter().any(|record| record.is_published && record.target == Some(table))
        {
            return Ok(());
        }
        self.records.retain(|record| record.oid() != oid);
        self.records.push(TableRecord::unlisted(oid, name.clone(), table, created_at));
        self.names.insert(table, name.clone());
        self.has_changed = true;
        Ok(())
    }
}
