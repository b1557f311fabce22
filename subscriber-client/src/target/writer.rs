//! One connection that writes rows, with its transaction and its settings.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::query::{Query, ToSql};
use pgmi_core::model::settings::{self, Scope, ValueSetting};
use pgmi_core::model::tally::Growth;
use pgmi_core::model::{captured, sql};
use pgmi_core::plan::{InsertMethod, InsertRun};
use pgmi_core::sql::count_check::{WRONG_COUNT, check_count};
use pgmi_core::sql::{RelationMapping, TargetTable, UniqueExpressions};
use pgmi_wire::Rows;
use rustc_hash::{FxHashMap, FxHashSet};

use super::catalog::read_unique_expressions;
use super::dialect::{Workers, set_for};
use super::pipeline::{Expect, Pipeline};
use crate::pg::{Connection, Reply, Server, Task, Transaction, commit_everywhere};
use crate::store::{Advance, BulkWrites, TargetSession, row_counts};
use crate::telemetry::crash_point;

/// Without a sequential scan, a plan that was made while a table was empty stays good as it grows.
const SETTINGS: [(&str, &str); 4] = [
    ("session_replication_role", "replica"),
    ("enable_seqscan", "off"),
    ("enable_mergejoin", "off"),
    ("enable_hashjoin", "off"),
];
/// No deadlock detector sees a wait between two of pgmi's connections.
const SHORT_LOCK_TIMEOUT: &str = "250ms";
const UNDO_ATTEMPT: &str = "ROLLBACK TO attempt; RELEASE attempt";

/// Its session has the target's own settings, for the checks, defaults and triggers that it runs. So
/// all SQL on it must be safe under any `search_path`; see `settings::user_search_path`.
///
/// After an error, call `roll_back`, or drop the writer.
pub struct Writer {
    pipeline: Pipeline,
    /// The settings for which the target's own value is not pgmi's.
    differing: Vec<ValueSetting>,
    fixed: FixedSettings,
    /// The tables that the open transaction has written to, with the digests of their names.
    written: FxHashMap<TargetOid, i64>,
    /// Those whose code it has looked at, under a lock that it still holds.
    checked: FxHashSet<TargetOid>,
    /// Whether the target's own DateStyle prints a time with an offset, and not with a zone's ambiguous abbreviation.
    prints_offsets: bool,
    workers: Workers,
    /// By mapping, for the open transaction, whose locks keep them true.
    unique_expressions: FxHashMap<u64, Arc<UniqueExpressions>>,
    /// The mapping that the open transaction has last inserted rows with, and how many it has had in a row.
    last_inserts: Option<(u64, InsertRun)>,
}

/// Which settings have pgmi's value on the connection now.
#[derive(PartialEq)]
enum FixedSettings {
    NeverAny,
    These(Vec<ValueSetting>),
    /// A rollback may have undone the last change.
    Unknown,
}

impl Writer {
    pub fn connect(target_session: &TargetSession, encoding: &str) -> Result<Self> {
        let mut connection = target_session.target.connect_for_rows(encoding)?;
        Self::act_as_replica(&mut connection)?;
        target_session.join(&mut connection)?;
        Self::of(connection, target_session.bulk_writes.clone())
    }

    /// For a command that writes beside the client, and so is no part of its session.
    pub fn connect_alone(target: &Server, encoding: &str) -> Result<Self> {
        let mut connection = target.connect_for_rows(encoding)?;
        Self::act_as_replica(&mut connection)?;
        Self::of(connection, BulkWrites::default())
    }

    fn of(mut connection: Connection, bulk_writes: BulkWrites) -> Result<Self> {
        let own = connection.query(&settings::user_settings(Scope::Session))?;
        let mut differing = Vec::new();
        for (index, setting) in ValueSetting::ALL.into_iter().enumerate() {
            if !setting.is_like_fixed(&own.get::<String>(index)?) {
                differing.push(setting);
            }
        }
        let prints_offsets = own.get::<String>(0)?.starts_with("ISO");
        let workers = Workers::new(connection.dialect());
        // The distance chooses the statements, and the pipeline seldom times another round trip.
        connection.measure_distance()?;

        let pipeline = Pipeline::new(connection, bulk_writes);
        Ok(Self {
            pipeline,
            differing,
            fixed: FixedSettings::NeverAny,
            written: FxHashMap::default(),
            checked: FxHashSet::default(),
            prints_offsets,
            workers,
            unique_expressions: FxHashMap::default(),
            last_inserts: None,
        })
    }

    pub fn connect_in_background(target_session: &TargetSession, encoding: &str) -> Task<Self> {
        let target_session = target_session.clone();
        let encoding = encoding.to_owned();
        Task::spawn(&target_session.target.interrupt.clone(), move |own| {
            Self::connect(&target_session.interrupted_by(&own), &encoding)
        })
    }

    /// Turns off foreign keys and ordinary triggers, which have already run on the source.
    pub fn act_as_replica(connection: &mut Connection) -> Result<()> {
        let side = connection.side();
        let fix = match connection.capabilities().has_parameter_grants {
            true => format!(
                "on the {side}, run: GRANT SET ON PARAMETER session_replication_role TO {};",
                connection.user()
            ),
            _ => format!("on PostgreSQL 14, only a superuser may set it; name one in --{side}"),
        };
        connection
            .execute(&sql::join(
                SETTINGS.map(|(name, value)| format!("SET {name} = {value}")),
                "; ",
            ))
            .map(drop)
            .map_err(|e| e.hint_for(SqlState::INSUFFICIENT_PRIVILEGE, fix))
    }

    /// The connection, once all that was queued has run.
    pub fn connection(&mut self) -> Result<&mut Connection> {
        self.pipeline.connection()
    }

    pub fn execute(&mut self, statements: &str) -> Result<u64> {
        self.connection()?.execute(statements)
    }

    /// Queues a statement that has no parameters.
    pub fn queue(&mut self, statement: &'static str) -> Result<()> {
        self.pipeline.queue_fixed(statement, &[], Expect::Anything)
    }

    /// Lets the rest of the transaction scan and hash this table too, and not only look its rows up.
    pub fn plan_freely(&mut self, table: &TargetTable) -> Result<()> {
        const SCANS: [(&str, &str); 3] =
            [("enable_seqscan", "on"), ("enable_hashjoin", "on"), ("enable_mergejoin", "on")];
        self.note_written(table)?;
        set_for(table, &SCANS)
            .into_iter()
            .try_for_each(|query| self.queue_query(query, Expect::Anything))
    }

    /// Cuts the open transaction's waits for locks short. Call it before any write.
    pub fn limit_lock_waits(&mut self) -> Result<()> {
        self.workers.limit_lock_waits(SHORT_LOCK_TIMEOUT);
        self.queue_query(
            bind!(format!("SET LOCAL lock_timeout = '{SHORT_LOCK_TIMEOUT}'")),
            Expect::Anything,
        )
    }

    /// Waits for all that was sent, and fails unless it reached the tables that it was meant for.
    pub fn finish_writing(&mut self) -> Result<()> {
        self.queue_name_check()?;
        self.finish().map(drop)
    }

    /// Commits a transaction that does not move the position.
    pub fn commit_copy(&mut self) -> Result<()> {
        self.fix_settings(&[])?;
        self.queue_name_check()?;
        self.end_with_commit()?;
        self.await_commit()
    }

    /// Waits for the one commit that is under way.
    pub fn await_commit(&mut self) -> Result<()> {
        self.read_commits(0)?;
        self.take_commits();
        Ok(())
    }

    /// Ends a transaction that has written nothing, in the same round trip as its statements.
    pub(super) fn end_reading(&mut self) -> Result<()> {
        self.written.clear();
        self.checked.clear();
        self.workers.end_transaction();
        self.queue("COMMIT")?;
        self.finish().map(drop)
    }

    /// Comes before the statements that prefetch is to read the pages for.
    pub fn prefetch_for(&mut self, mapping: &Arc<RelationMapping>) {
        self.pipeline.feed().into_iter().for_each(|feed| feed.expect(mapping));
    }

    /// Stores the position and commits. `read_commits` waits for the outcome, and `take_commits` tells it.
    pub fn send_commit(&mut self, advance: &Advance) -> Result<()> {
        // Deferred triggers run at the commit.
        self.fix_settings(&[])?;
        self.queue_name_check()?;
        self.count_rows(advance.slot, &advance.tally.growth)?;
        self.pipeline.queue_fixed(Advance::statement(), &advance.parameters(), Expect::Anything)?;
        crash_point("before-commit");
        self.end_with_commit()?;
        crash_point("after-send-commit");
        Ok(())
    }

    /// Reads the answers to commits that have arrived, and waits until no more than `most_open` lack one.
    pub fn read_commits(&mut self, most_open: usize) -> Result<()> {
        self.pipeline.read_commits(most_open)
    }

    /// How many commits of `send_commit` have succeeded since the last call. Any error may be that of the next one.
    pub fn take_commits(&mut self) -> usize {
        self.pipeline.take_commits()
    }

    /// The time of a round trip, or zero if the target is near.
    pub fn distance(&self) -> Duration {
        self.pipeline.distance()
    }

    /// Whether this table's statements check their own row counts. That is more work for the target, and spares the
    /// commit a round trip.
    pub(super) fn leaves_counts_to_target(&self, mapping: &RelationMapping) -> bool {
        !self.distance().is_zero()
            && self.workers.allow_pipelined_commit()
            && !mapping.is_restricted
            && !mapping.table.has_rules
    }

    /// Queues the statement that records how many rows this transaction has added to each table.
    pub fn count_rows(&mut self, slot: &str, growth: &BTreeMap<TargetOid, Growth>) -> Result<()> {
        if growth.is_empty() {
            return Ok(());
        }
        self.pipeline.queue_fixed(
            row_counts::GROW,
            &row_counts::grow(slot, growth).parameters,
            Expect::Anything,
        )
    }

    fn end_with_commit(&mut self) -> Result<()> {
        self.workers.end_transaction();
        if self.workers.allow_pipelined_commit() {
            return self.pipeline.send_commit();
        }
        commit_everywhere(self.connection()?)?;
        self.pipeline.count_commit();
        Ok(())
    }

    /// Inside a transaction, lends the connection out for DDL and for reading the catalog.
    pub fn with_catalog<T>(
        &mut self,
        work: impl FnOnce(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        // The tables that were written to may be renamed or dropped next.
        self.finish_writing()?;
        Transaction::with_initial_settings(self.connection()?, &captured::SETTINGS, work)
    }

    /// Call it after DDL.
    pub fn forget_prepared(&mut self) -> Result<()> {
        self.pipeline.forget_prepared()
    }

    pub fn roll_back(&mut self) -> Result<()> {
        self.undo("ROLLBACK")?;
        self.written.clear();
        self.workers.end_transaction();
        // The error may have come from a statement that no longer matches its table.
        self.pipeline.forget_prepared()
    }

    /// Runs `work` so that a fatal error inside it undoes only its own changes, and is the inner error.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<Result<T>> {
        let outcome = self.try_after_savepoint(work)?;
        if outcome.is_ok() { self.queue("RELEASE attempt") } else { self.undo(UNDO_ATTEMPT) }?;
        Ok(outcome)
    }

    /// As `attempt`, but the changes are undone even if it succeeds.
    pub fn try_and_undo<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Result<T>> {
        let outcome = self.try_after_savepoint(work)?;
        self.undo(UNDO_ATTEMPT).map(|()| outcome)
    }

    fn try_after_savepoint<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Result<T>> {
        self.queue("SAVEPOINT attempt")?;
        match work(self).and_then(|value| self.finish().map(|_| value)) {
            Err(error) if !error.is_undone_by_savepoint() => Err(error),
            outcome => Ok(outcome),
        }
    }

    /// Waits for all that was sent, and returns the replies that were to be kept.
    pub fn take_kept(&mut self) -> Result<Vec<Reply>> {
        self.pipeline.take_kept()
    }

    pub(super) fn unique_expressions(
        &mut self,
        mapping: &RelationMapping,
    ) -> Result<Arc<UniqueExpressions>> {
        if let Some(known) = self.unique_expressions.get(&mapping.id) {
            return Ok(known.clone());
        }
        let read = Arc::new(read_unique_expressions(&mapping.table, self.connection()?)?);
        self.unique_expressions.insert(mapping.id, read.clone());
        Ok(read)
    }

    /// Drops or restores a constraint or an index, under the settings that printed it.
    pub fn alter<T>(
        &mut self,
        object: &T,
        alter: fn(&T, &mut Connection) -> Result<()>,
    ) -> Result<()> {
        self.fix_settings(&ValueSetting::ALL)?;
        alter(object, self.connection()?)
    }

    /// Waits for all that was sent, and returns the last reply.
    pub fn finish(&mut self) -> Result<Reply> {
        self.pipeline.finish()
    }

    /// Comes before every statement on the mapping's table.
    pub(super) fn prepare_for(&mut self, mapping: &RelationMapping) -> Result<()> {
        if mapping.is_restricted && !self.prints_offsets {
            return self.prepare_with_settings(
                mapping,
                &[&mapping.fixed_settings[..], &[ValueSetting::DateStyle]].concat(),
            );
        }
        self.prepare_with_settings(mapping, &mapping.fixed_settings)
    }

    pub fn prepare_with_settings(
        &mut self,
        mapping: &RelationMapping,
        fixed: &[ValueSetting],
    ) -> Result<()> {
        self.note_written(&mapping.table)?;
        self.fix_settings(fixed)
    }

    pub(super) fn note_written(&mut self, table: &TargetTable) -> Result<()> {
        self.written.insert(table.oid, table.name_digest);
        self.check_for_new_code(table)?;
        if self.workers.prepare_for(table, &SETTINGS, &mut self.pipeline)?
            && !self.differing.is_empty()
        {
            self.fixed = FixedSettings::Unknown;
        }
        Ok(())
    }

    /// A statement finds its table by name, and another table may have taken that name. The one that
    /// was written to is now locked, so if the intended one still has the name, they are the same.
    fn queue_name_check(&mut self) -> Result<()> {
        static CHECK: LazyLock<String> = LazyLock::new(|| {
            let unchanged = format!(
                "ROWS FROM (pg_catalog.unnest($1::oid[]), pg_catalog.unnest($2::int8[])) AS wanted (id, digest) WHERE {} = digest",
                TargetTable::NAME_DIGEST
            );
            check_count(&unchanged, "pg_catalog.cardinality($1)", WRONG_COUNT)
        });
        self.workers.queue_check(&mut self.pipeline)?;
        self.last_inserts = None;
        self.checked.clear();
        self.unique_expressions.clear();
        if self.written.is_empty() {
            return Ok(());
        }
        let (oids, digests): (Vec<TargetOid>, Vec<i64>) = self.written.drain().unzip();
        self.pipeline.queue_fixed(&CHECK, &[oids.to_sql(), digests.to_sql()], Expect::Anything)
    }

    fn undo(&mut self, rollback: &str) -> Result<()> {
        self.pipeline.abandon()?;
        self.checked.clear();
        self.workers.forget_setup();
        self.unique_expressions.clear();
        if self.fixed != FixedSettings::NeverAny {
            self.fixed = FixedSettings::Unknown;
        }
        self.execute(rollback).map(drop)
    }

    /// Gives these settings pgmi's values for the statements that follow, and the rest the target's.
    pub(super) fn fix_settings(&mut self, wanted: &[ValueSetting]) -> Result<()> {
        let wanted = self.differing.iter().copied().filter(|setting| wanted.contains(setting));
        let is_so = match &self.fixed {
            FixedSettings::NeverAny => wanted.clone().next().is_none(),
            FixedSettings::These(fixed) => wanted.clone().eq(fixed.iter().copied()),
            FixedSettings::Unknown => false,
        };
        if is_so {
            return Ok(());
        }
        let wanted: Vec<ValueSetting> = wanted.collect();
        let statement = settings::value_settings(&wanted, Scope::Session);
        self.fixed = FixedSettings::These(wanted);
        self.queue_query(bind!(statement), Expect::Anything)
    }

    /// Queues a statement whose parameters must be ASCII.
    pub fn queue_query(&mut self, query: Query, expect: Expect) -> Result<()> {
        self.pipeline.queue_query(query, expect)
    }

    /// Queues a statement that is run often, with parameters in binary form.
    pub fn queue_binary(&mut self, sql: &'static str, parameters: &[Vec<u8>]) -> Result<()> {
        self.pipeline.queue_binary(sql, parameters)
    }

    /// Whether more inserts with this mapping would go on with an open COPY.
    pub fn is_copying(&self, mapping: &RelationMapping) -> bool {
        self.pipeline.open_copy().is_some_and(|copy| copy.mapping == mapping.id)
    }

    /// Call it once for all rows that are inserted.
    pub(super) fn cheapest_insert(
        &mut self,
        mapping: &RelationMapping,
        rows: &Rows,
    ) -> InsertMethod {
        let distance = self.distance();
        // Near the target, a wrong guess costs too little to be worth remembering the run.
        let is_continued = |(id, _): &(u64, InsertRun)| *id == mapping.id && !distance.is_zero();
        let (_, mut run) = self.last_inserts.filter(is_continued).unwrap_or_default();
        run.rows += rows.len();
        run.bytes += rows.copy_tuples().len();
        let method =
            InsertMethod::choose(run, mapping.rules.is_some() && mapping.takes_arrays(), distance);
        self.last_inserts = (method != InsertMethod::Copy).then_some((mapping.id, run));
        method
    }

    /// Lends the pipeline out for statements on a table. Call `prepare_for` first.
    pub(super) fn pipeline(&mut self) -> &mut Pipeline {
        &mut self.pipeline
    }

    pub fn capabilities(&self) -> Capabilities {
        self.pipeline.capabilities()
    }

    /// Tells the open transaction that it is a bulk load.
    pub fn expect_bulk_load(&mut self) -> Result<()> {
        self.workers.bulk_load_setup().map_or(Ok(()), |setup| self.queue(setup))
    }

    /// The table's owner could give it code at any time, which would then run as pgmi's role. So the first write of each
    /// transaction takes the lock that keeps such DDL out, and looks.
    pub(super) fn check_for_new_code(&mut self, table: &TargetTable) -> Result<()> {
        let Some(code) = table.code.as_ref().filter(|_| self.checked.insert(table.oid)) else {
            return Ok(());
        };
        let Some((check, parameters)) = code.check() else { return Ok(()) };
        if table.dialect.stores_rows_in_relation() {
            let lock = format!(
                "LOCK {} IN ROW EXCLUSIVE MODE",
                if code.has_members() {
                    table.own_rows()
                } else {
                    format!("ONLY {}", table.name.quoted())
                }
            );
            self.queue_query(bind!(lock), Expect::Anything)?;
        }
        self.pipeline.queue_fixed(check, &parameters, Expect::Anything)
    }
}
