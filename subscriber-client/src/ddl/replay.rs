//! Replays one DDL statement, and keeps the table list as of its place in the stream.
//!
//! The source's catalog is ahead of the stream, so under `--ddl` the statements themselves add, rename and
//! remove records, until the stream reaches a reading of that catalog.

use std::sync::Arc;

use pgmi_core::model::activity::ApplyPhase;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::gap::Gap;
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::options::{StreamOption, SubscriptionOptions};
use pgmi_core::model::sql::{self, TableName};
use pgmi_core::model::tally::Growth;
use pgmi_core::tables::{
    CopyMethod, DdlEvent, Notice, TableEvent, TableRecord, TableRegistry, TableSet, TableState,
    Transition,
};
use pgmi_wire::{Lsn, Relation};
use rustc_hash::FxHashSet;

use super::before::{self, Before};
use super::columns::Columns;
use super::command::Command;
use super::correcting::OutcomeCheck;
use super::own_rows::{self, OwnRows};
use super::run::Runner;
use super::set_aside::SetAside;
use super::{copies, excluded, outcome, own_objects};
use crate::pg::{Connection, Transaction};
use crate::source::{Unpublished, own_publication};
use crate::store::{SubscriptionRow, drift, refreshes, row_counts, table_sync, tables};
use crate::target::emptying::empty_each;
use crate::target::{read_names, replacement};
use crate::telemetry::Observations;

/// What has to happen outside the transaction, before it is applied again.
pub enum Prerequisite {
    /// No copy may be writing to these tables.
    StoppedCopies(Vec<SourceOid>),
    /// The indexes, keys and triggers that wait for the rows have to exist.
    WholeSchema,
    StreamOption(StreamOption),
    /// A change did not fit this table's rows, so it has to be copied again.
    Copy(SourceOid),
}

/// What the coordinator knows, and has done about each `Prerequisite`.
pub struct DdlSetup<'a> {
    pub slot: &'a str,
    pub options: &'a SubscriptionOptions,

    pub stopped_copies: &'a [SourceOid],
    pub has_whole_schema: bool,
    /// False for `pgmi verify`.
    pub may_empty: bool,
    /// The numbers of the statements that `pgmi skip` has named.
    pub skipped: &'a [u32],
    /// The tables of each `Prerequisite::Copy`.
    pub unfit: &'a [SourceOid],
    /// The source's table of this name, if it is not published.
    pub find_unpublished: &'a dyn Fn(&TableName) -> Result<Option<Unpublished>>,
    pub observations: &'a Observations,
}

pub struct DdlReplay<'a> {
    setup: &'a DdlSetup<'a>,
    lsn: Lsn,
    /// What the statements so far have done to the tables.
    transition: Transition,
    /// The numbers of the statements that have run. One that fills a new table runs ahead of its place.
    done: FxHashSet<u32>,
    /// The tables whose copy, if they had one, is void.
    restarted: Vec<SourceOid>,
    has_suspects: bool,
    has_dropped: bool,
    statements: u64,
    xid: Option<u64>,
}

/// What a transaction with DDL has done, for the caller to take in once that has committed.
pub struct Replayed {
    pub transition: Transition,
    /// `None` if no statement was reached.
    pub xid: Option<u64>,
    /// Whether a comparison that is running may be out of date.
    pub has_suspects: bool,
}

impl<'a> DdlReplay<'a> {
    pub fn new(setup: &'a DdlSetup, registry: &TableRegistry, lsn: Lsn) -> Self {
        let transition = registry.handle(TableEvent::Ddl(DdlEvent::DidNotFit(setup.unfit)));
        Self {
            setup,
            lsn,
            transition,
            done: FxHashSet::default(),
            restarted: Vec::new(),
            has_suspects: false,
            has_dropped: false,
            statements: 0,
            xid: None,
        }
    }

    pub fn finish(self) -> Replayed {
        Replayed { transition: self.transition, xid: self.xid, has_suspects: self.has_suspects }
    }

    pub fn tables(&self) -> &Arc<TableSet> {
        self.transition.tables()
    }

    pub fn statements(&self) -> u64 {
        self.statements
    }

    pub fn save(&self, target: &mut Transaction) -> Result<()> {
        let slot = self.setup.slot;
        tables::save(target, slot, &self.transition)?;
        if !self.restarted.is_empty() {
            table_sync::discard(target, slot, &self.restarted)?;
        }
        if self.has_dropped {
            target.execute(row_counts::removal_of_dropped(slot))?;
        }
        SubscriptionRow::count_statements(target, slot, self.statements)
    }

    fn happened(&mut self, event: DdlEvent) {
        self.transition.then(TableEvent::Ddl(event));
    }

    fn own_rows(&self) -> OwnRows<'_> {
        OwnRows {
            tables: self.tables(),
            slot: self.setup.slot,
            find_unpublished: self.setup.find_unpublished,
        }
    }

    pub fn slot(&self) -> &'a str {
        self.setup.slot
    }

    /// Whether a new copy is the answer to a change that does not fit the table.
    pub fn may_copy(&self, table: SourceOid) -> bool {
        !self.setup.unfit.contains(&table)
    }

    /// With `--no-copy`, no copy would bring the rows of a table that is not listed yet.
    pub fn takes_unlisted(&self) -> bool {
        self.setup.options.no_copy
    }

    pub fn adopt(&mut self, relation: &Relation, target: &mut Connection) -> Result<()> {
        self.add(SourceOid(relation.oid), &TableName::of(relation), None, target)
    }

    pub fn replay(
        &mut self,
        command: &Command,
        target: &mut Transaction,
    ) -> Result<Option<Prerequisite>> {
        if !self.done.insert(command.number) {
            return Ok(None);
        }
        self.xid = Some(command.xid);
        let Command { tag, number, facts, drops, .. } = command;
        let dropped = drops
            .objects
            .iter()
            .filter(|object| object.is_named)
            .map(|object| object.identity.clone());
        let objects =
            sql::list(facts.tables.iter().map(|table| table.name.to_string()).chain(dropped));
        let on = if objects.is_empty() { String::new() } else { format!(" on {objects}") };
        self.setup.observations.set_phase(ApplyPhase::Ddl(format!("{tag}{on}")));
        let replayed = self.replay_new(command, target);
        self.setup.observations.set_phase(ApplyPhase::Writing);
        let replayed =
            replayed.and_then(|need| self.note_for_later(command, target).map(|()| need));
        replayed.map_err(|error| {
            if !error.is_fatal() {
                return error;
            }
            let skip = format!("pgmi skip --lsn {} --statement {number}", self.lsn);
            error
                .context(format!("its DDL statement {number}, {tag}{on}, failed"))
                .with_hint("this needs a person")
                .extend_hint(format!(
                    "To do without it, or after you have run it on the target by hand: {skip}"
                ))
        })
    }

    /// Stores what the work beside the stream has to know of a statement.
    fn note_for_later(&self, command: &Command, target: &mut Transaction) -> Result<()> {
        let slot = self.setup.slot;
        if let Some((index, table)) = command.facts.index.as_ref().zip(command.facts.tables.first())
        {
            drift::add_known_index(target, slot, &drift::index_key(table.oid, index))?;
        }
        match command.refreshed_view().filter(|_| !self.setup.skipped.contains(&command.number)) {
            Some(view) if command.kind.has_no_data => refreshes::withdraw(target, slot, view),
            Some(view) => {
                refreshes::request(target, slot, view, self.lsn, command.kind.is_concurrent)
            }
            None => Ok(()),
        }
    }

    fn replay_new(
        &mut self,
        command: &Command,
        target: &mut Transaction,
    ) -> Result<Option<Prerequisite>> {
        if command.is_about_publications() {
            self.happened(DdlEvent::PublicationsChanged);
        }
        let options = self.setup.options.schema;
        let is_skipped = self.setup.skipped.contains(&command.number);
        let sql = if is_skipped { None } else { command.sql(options, self.schema_of(command))? };
        let exclusions = &self.setup.options.exclusions;
        if sql.is_none() && !is_skipped
            || excluded::has_all_objects(command, exclusions, self.tables())
        {
            return Ok(None);
        }
        if let Some(schema) = outcome::absent_schema(command, target)? {
            self.transition.note(Notice::Warning(format!(
                "left out {} in schema {}, which the target does not have",
                command.tag,
                sql::pretty(&schema)
            )));
            return Ok(None);
        }
        for (table, name, is_concerned) in before::tables_named(command) {
            if is_concerned && self.takes_unlisted() && self.tables().get(table).is_none() {
                self.add(table, name, None, target)?;
            }
        }
        let before = Before::read(command, self.tables(), target)?;
        let only_adds = command.is_grant()
            || command.tag.starts_with("CREATE ")
                && before.concerned.is_empty()
                && !command.kind.creates_partition
                && !command.kind.may_replace;
        if !self.setup.has_whole_schema && !only_adds {
            return Ok(Some(Prerequisite::WholeSchema));
        }
        if let Some(need) = self.end_copies(command, &before, target)? {
            return Ok(Some(need));
        }
        let Some(sql) = sql else {
            self.transition.note(Notice::Warning(format!(
                "skipped DDL statement {} at commit LSN {}, as asked",
                command.number, self.lsn
            )));
            self.suspect(&before.concerned, Gap::SkippedDdl);
            self.follow(command, &before, target)?;
            self.follow_columns(command, &before.columns, &before.columns);
            return Ok(None);
        };
        let runner = Runner { slot: self.setup.slot, options, command };
        let replicated = self.tables().targets();
        let mut unstreamed = before.concerned.clone();
        unstreamed
            .retain(|&table| self.tables().of_target(table).is_none_or(|own| !own.is_published));
        own_rows::empty_unstreamed(&unstreamed, (self.setup.slot, self.setup.options), target)?;
        own_objects::check(&runner, &sql, &replicated, target)?;
        self.own_rows().check_dropped_rows(command, target)?;
        self.own_rows().count_moved_rows(command, &before, target)?;
        let trusts_recent = self.setup.skipped.is_empty();
        let check = OutcomeCheck::begin(&runner, trusts_recent, exclusions, target)?;
        let mut set_aside = SetAside::default();
        while let Err(error) = runner.run(&sql, target)? {
            if !self.setup.has_whole_schema {
                return Ok(Some(Prerequisite::WholeSchema));
            }
            if before.is_of_other_tables
                && error.is_any_of(&[SqlState::UNDEFINED_TABLE, SqlState::INVALID_SCHEMA_NAME])
            {
                self.transition.note(Notice::Warning(format!(
                    "left out {} of a table that is not published: {error}",
                    command.tag
                )));
                return Ok(None);
            }
            if excluded::may_explain(&error, command, exclusions) {
                self.transition.note(Notice::Info(format!(
                    "left out {}, which needs an excluded table: {error}",
                    command.tag
                )));
                return Ok(None);
            }
            let named = copies::tables_of_foreign_key(&error, command, target)?;
            let mut in_the_way = copies::tables_in_the_way(self.tables(), &error, command, &named);
            in_the_way.retain(|table| !self.restarted.contains(table));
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
            // The typed text may need what only its session had, but no definition helps against rows or a name that is taken.
            let may_help = error
                .sqlstate()
                .is_some_and(|state| !state.is_in_class("23") && !state.means_duplicate());
            if let Some(check) = check.as_ref().filter(|_| may_help)
                && check.build_instead(target)?
            {
                break;
            }
            return Err(self.blame_gaps(runner.explain(error, &sql, target), &before));
        }
        check.map_or(Ok(()), |check| check.finish(target))?;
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
        let tables = &command.facts.tables;
        let after = Columns::read(&before.altered, target)?;
        let attached =
            command.facts.last_attached.iter().filter(|_| command.kind.attaches_partition);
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
        if self.setup.options.way_back.is_some() && !tables.is_empty() {
            let names: Vec<String> = tables.iter().map(|table| table.name.quoted()).collect();
            for statements in own_publication::allowing_updates(&names, target)? {
                own_publication::allow_updates(&statements, target)?;
            }
        }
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
            (!record.state().is_streaming() || record.awaits_comparison())
                && record.target.is_some_and(|table| before.concerned.contains(&table))
        };
        let names = sql::join(
            self.tables()
                .records()
                .iter()
                .filter(has_gap)
                .map(|record| sql::shell_word(&record.name)),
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
        let record = self.tables().get(table.oid)?;
        Some(&self.tables().names().name_of(record.target?)?.schema)
    }

    /// The statement may have given these tables' rows other values than the source's.
    fn suspect(&mut self, tables: &[TargetOid], gap: Gap) {
        self.has_suspects = true;
        self.happened(DdlEvent::MayDiffer(tables, gap));
        self.happened(DdlEvent::DidNotFit(self.setup.unfit));
    }

    /// Keeps the names of the source's columns in each record, by which the target's own are known.
    fn follow_columns(&mut self, command: &Command, before: &Columns, after: &Columns) {
        let mut changes = Vec::new();
        let altered = before.tables();
        let is_touched = |record: &&TableRecord| {
            record.target.is_some_and(|table| altered.contains(&table))
                || command.facts.tables.iter().any(|table| table.oid == record.oid())
        };
        for record in self.tables().records().iter().filter(is_touched) {
            let Some(table) = record.target else { continue };
            let described = command.facts.tables.iter().filter(|table| table.oid == record.oid());
            let changed = described.flat_map(|table| &table.columns).map(|column| &column.name);
            let gone: Vec<String> = before.names_unlike(after, table).cloned().collect();
            let present: Vec<String> =
                after.names_unlike(before, table).chain(changed).cloned().collect();
            if !gone.is_empty() || !present.is_empty() {
                changes.push((record.oid(), gone, present));
            }
        }
        for (table, gone, present) in &changes {
            self.happened(DdlEvent::ColumnsChanged { table: *table, gone, present });
        }
    }

    /// Tells the registry what the statement has done.
    fn follow(
        &mut self,
        command: &Command,
        before: &Before,
        target: &mut Transaction,
    ) -> Result<()> {
        let Command { facts, kind, .. } = command;
        let dropped: Vec<SourceOid> = command
            .drops
            .objects
            .iter()
            .filter(|object| object.kind == "table")
            .map(|object| object.oid)
            .collect();
        let unlogged: Vec<SourceOid> =
            facts.tables.iter().filter(|table| !table.is_logged).map(|table| table.oid).collect();
        self.happened(DdlEvent::SetUnlogged(&unlogged));
        self.happened(DdlEvent::Dropped(&dropped));
        self.has_dropped |= !dropped.is_empty();
        self.restarted.extend(dropped);
        for table in facts.tables.iter().filter(|table| table.is_created && table.is_logged) {
            self.add(table.oid, &table.name, Some(self.lsn), target)?;
            // A move publishes a table when the statement ends, so the rows that it was made with are not in the stream.
            if self.setup.options.part_of.is_some() && command.fills_new_table() {
                let method = CopyMethod::InPlace(Gap::PublishedLate);
                self.happened(DdlEvent::CopyRestarted { table: table.oid, method });
            }
        }
        if before.partition.is_some() && !(kind.attaches_partition && facts.is_attached_empty) {
            let family = outcome::family(before.partition.as_slice(), &[], target)?;
            let parents: Vec<SourceOid> = facts.tables.iter().map(|table| table.oid).collect();
            self.happened(DdlEvent::PartitionMoved { family: &family, parents: &parents });
        }
        let moves_many = ["ALTER SCHEMA", "ALTER EXTENSION"].contains(&command.tag.as_str());
        if command.statement.is_none() || kind.renames_object || kind.sets_schema {
            let named =
                facts.tables.iter().filter_map(|table| self.tables().get(table.oid)?.target);
            let moved = if moves_many { self.tables().targets() } else { named.collect() };
            self.follow_names(&moved, target)?;
        }
        // Another table may take a name in a later transaction than the one that freed it.
        for table in facts
            .tables
            .iter()
            .filter(|table| table.is_created || kind.renames_object || kind.sets_schema)
        {
            let had_name = |record: &&TableRecord| {
                record.oid() != table.oid
                    && record.history.former_name.as_ref() == Some(&table.name)
            };
            for former in
                self.tables().published().filter(had_name).filter_map(|record| record.target)
            {
                self.own_rows().check_no_stand_in([Some(&table.name)], former, target)?;
            }
        }
        Ok(())
    }

    fn follow_names(&mut self, moved: &[TargetOid], target: &mut Transaction) -> Result<()> {
        let before = self.tables().clone();
        self.happened(DdlEvent::Renamed(read_names(target, std::iter::empty(), moved)?));
        for record in before.published() {
            let Some(table) = record.target else { continue };
            let name = self.tables().names().name_of(table);
            if name.is_some() && name != before.names().name_of(table) {
                self.own_rows().check_no_stand_in([Some(&record.name)], table, target)?;
            }
        }
        Ok(())
    }

    /// `created_at` is `None` for a table that the target had before.
    fn add(
        &mut self,
        table: SourceOid,
        name: &TableName,
        created_at: Option<Lsn>,
        target: &mut Connection,
    ) -> Result<()> {
        let found = outcome::find(name, target)?;
        let Some(found) = found.filter(|_| !self.setup.options.exclusions.has_table(name)) else {
            return Ok(());
        };
        if created_at.is_some() {
            target.execute(row_counts::grow_one(self.setup.slot, found, Growth::to(0)))?;
        }
        self.happened(DdlEvent::TableSeen { table, name, target: found, created_at });
        Ok(())
    }

    /// Call it before the statement runs. It ends the copies of the tables that the statement concerns.
    fn end_copies(
        &mut self,
        command: &Command,
        before: &Before,
        target: &mut Transaction,
    ) -> Result<Option<Prerequisite>> {
        let is_unfinished = |record: &&TableRecord| {
            record.awaits_copy()
                && *record.state() != TableState::New
                && record.target.is_some_and(|table| before.concerned.contains(&table))
        };
        let unfinished: Vec<SourceOid> =
            self.tables().records().iter().filter(is_unfinished).map(TableRecord::oid).collect();
        if let Some(need) =
            self.start_again(&unfinished, "was changed by DDL before its copy had ended", target)?
        {
            return Ok(Some(need));
        }
        let attaches_rows = command.kind.attaches_partition && !command.facts.is_attached_empty;
        if !attaches_rows || !self.setup.may_empty || self.takes_unlisted() {
            return Ok(None);
        }
        let attached = copies::attached_to_unknown_root(self.tables(), before, target)?;
        self.start_again(&attached, "", target)
    }

    /// Has these tables copied anew. Those that have no readers yet are emptied, so that their rows fail no statement.
    fn start_again(
        &mut self,
        oids: &[SourceOid],
        why: &str,
        target: &mut Transaction,
    ) -> Result<Option<Prerequisite>> {
        let is_wanted = |record: &&TableRecord| {
            oids.contains(&record.oid()) && !self.restarted.contains(&record.oid())
        };
        let wanted: Vec<TableRecord> =
            self.tables().records().iter().filter(is_wanted).cloned().collect();
        // A copy may still be running for a table that `resync` has marked since.
        let running = wanted.iter().filter(|record| record.awaits_copy()).map(TableRecord::oid);
        let running: Vec<SourceOid> =
            running.filter(|oid| !self.setup.stopped_copies.contains(oid)).collect();
        if !running.is_empty() {
            return Ok(Some(Prerequisite::StoppedCopies(running)));
        }
        for old in wanted {
            let method = match old.state().copy_method().filter(|_| old.is_published) {
                Some(method @ CopyMethod::InPlace(_)) => method,
                _ => self.empty(&old, target)?,
            };
            if !why.is_empty() && old.is_syncing() {
                self.transition
                    .note(Notice::Info(format!("{} {why}, so it is copied again", old.name)));
            }
            self.happened(DdlEvent::CopyRestarted { table: old.oid(), method });
            self.restarted.push(old.oid());
        }
        Ok(None)
    }

    /// Empties the table if pgmi may, and returns how it is to be copied.
    fn empty(&self, record: &TableRecord, target: &mut Transaction) -> Result<CopyMethod> {
        let slot = self.setup.slot;
        let Some(table) =
            record.target.map(|oid| outcome::describe(oid, target)).transpose()?.flatten()
        else {
            return Ok(CopyMethod::Reload);
        };
        // An unknown count stands for a request of the user only in a table that waits to be reloaded.
        let may_ask = record.state().is_to_reload()
            || row_counts::written_rows(target, slot, table.oid)?.is_some();
        if !may_ask || !replacement::may_empty(record, &table, slot, target)? {
            return Ok(CopyMethod::InPlace(Gap::CopyRestarted));
        }
        if !self.setup.may_empty {
            return Err(Error::stop(
                format!("{} needs a new copy, and verify does not empty a table", record.name),
                "start pgmi run or pgmi migrate, which copies it, and then verify again",
            ));
        }
        empty_each(&[table.oid], target)?;
        target.execute(row_counts::grow_one(slot, table.oid, Growth::to(0)))?;
        Ok(CopyMethod::Reload)
    }
}
