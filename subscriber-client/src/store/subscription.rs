//! A subscription's row: its position, and the source that the position belongs to.

use std::sync::LazyLock;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Remedy, Result};
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::query::{Json, Query};
use pgmi_core::model::tally::Tally;
use pgmi_core::sql::count_check::counted;
use pgmi_wire::Lsn;
use serde::Deserialize;

use super::cutover::{self, IS_UNFINISHED, Phase};
use super::durable::run_durably;
use super::migration::{IS_PARTIAL, NEWEST_VERSION};
use super::schema;
use super::subscription_lock::SubscriptionLock;
use crate::pg::{Connection, Transaction};

/// A copy of the database has the same row, so its OID is a part of this.
const IDENTITY: &str =
    "id || '/' || (SELECT oid FROM pg_database WHERE datname = current_database())";

#[derive(Debug, Clone, Deserialize)]
pub struct FollowedSource {
    pub system_id: String,
    pub timeline: u32,
    pub is_standby: bool,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The position is in this server's WAL. Set by each session.
    Follows(FollowedSource),
    /// The next session takes the source as it finds it. Set by `pgmi resync --all`.
    StartsOver,
}

#[derive(Debug, Clone, Deserialize)]
pub struct SubscriptionRow {
    pub slot: String,
    pub origin: Origin,
    /// Every commit before this is applied.
    pub applied_lsn: Lsn,
    /// The end of the last commit that had changes.
    pub last_change_lsn: Option<Lsn>,
    /// The target has all that the source had at this time.
    pub source_time: Option<String>,
    /// The source had every row that the copied constraints allow by here. `None` until
    /// `--copy-schema` has stored its first plan.
    pub schema_lsn: Option<Lsn>,
    /// The prepared transactions that belong to the last commit.
    pub prepared: Vec<String>,
    pub options: SubscriptionOptions,
    pub conflicts: u64,
    pub missing_rows: u64,
    pub ddl_statements: u64,
    pub last_error: Option<String>,
    pub last_error_at: Option<String>,
    pub cutover: Option<Phase>,
    /// The drain point of a cutover that had no fence.
    pub cutover_lsn: Option<Lsn>,
    /// It is equal only for this subscription in this database.
    pub identity: String,
    /// The tables' records show every rewrite by a source transaction before this one.
    pub checked_xid: Option<u64>,
    /// Whether `migration::complete` has yet to run for its tables.
    pub has_partial_records: bool,
}

impl SubscriptionRow {
    pub fn load(target: &mut Connection, slot: &str) -> Result<Option<Self>> {
        let query = format!(
            "SELECT slot, lsn AS applied_lsn, nullif(applied_lsn, '0/0') AS last_change_lsn, source_time, prepared, \
                 settings AS options, conflicts, missing_rows, last_error, last_error_at, schema_lsn, ddl_statements, cutover, cutover_lsn, \
                 {IDENTITY} AS identity, checked_xid::text::int8, \
                 EXISTS (SELECT FROM pgmi.table_state WHERE slot = $1 AND {IS_PARTIAL}) AS has_partial_records, \
                 CASE WHEN system_id IS NULL THEN to_json('starts_over'::text) ELSE json_build_object('follows', \
                     json_build_object('system_id', system_id, 'timeline', timeline, 'is_standby', from_standby)) END AS origin \
             FROM pgmi.subscription s WHERE slot = $1"
        );
        schema::read(target, |target| target.select_one(bind!(query, slot)))
    }

    /// It costs the target far less than `load`, and so suits a wait.
    pub fn has_reached(target: &mut Connection, slot: &str, lsn: Lsn) -> Result<bool> {
        target.holds(bind!(
            "NOT EXISTS (SELECT FROM pgmi.subscription WHERE slot = $1 AND lsn < $2)",
            slot,
            lsn
        ))
    }

    /// Its `identity`, and where it is in words.
    pub fn describe(target: &mut Connection, slot: &str) -> Result<(String, String)> {
        let reply = target.query(bind!(
        format!(
            "SELECT {IDENTITY}, concat('database ', quote_ident(current_database()), ' at ' || host(inet_server_addr()), \
                 ', port ', current_setting('port')) FROM pgmi.subscription s WHERE slot = $1"
        ),
        slot
    ))?;
        Ok((reply.get(0)?, reply.get(1)?))
    }

    /// For commands that need an earlier `run`.
    pub fn require(target: &mut Connection, slot: &str) -> Result<Self> {
        Self::load(target, slot)?.ok_or_else(|| {
            Error::stop(
                format!("the target has no subscription for slot {slot}"),
                "start one with pgmi migrate or pgmi run, or name the target and the slot that those have",
            )
        })
    }

    /// As `require`, for a command that writes to the state, and so needs its newest version.
    pub fn require_current(target: &mut Connection, slot: &str) -> Result<Self> {
        if schema::version(target)?.is_none_or(|version| version == NEWEST_VERSION) {
            return Self::require(target, slot);
        }
        if SubscriptionLock::is_held_by_anyone(target, slot)? {
            return Err(Error::stop(
                format!("a client of an earlier release is running for slot {slot}"),
                "stop it, and start this release's pgmi run with the same flags",
            ));
        }
        schema::migrate(target)?;
        Self::require(target, slot)
    }

    /// Fails if a cutover has ended the subscription, or has not yet given it a position.
    pub fn check_may_run(&self) -> Result<()> {
        match self.cutover {
            Some(phase) if phase.is_finished() => Err(cutover::finished(&self.slot).with_hint(
                "remove it with pgmi drop, or after cutover --reverse go back with pgmi rollback",
            )),
            Some(Phase::ReversePreparing) => Err(Error::stop(
                format!(
                    "slot {} is for the way back from a cutover that has not finished",
                    self.slot
                ),
                "finish that one with pgmi cutover --fence --reverse, or undo it with pgmi cutover --abort",
            )),
            _ => Ok(()),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.cutover.is_some_and(Phase::is_finished)
    }

    pub fn starts_over(&self) -> bool {
        matches!(self.origin, Origin::StartsOver)
    }

    /// Whether the target needs all DDL that the source has run since its position.
    pub fn relies_on_capture(&self) -> bool {
        self.options.ddl && matches!(self.origin, Origin::Follows(_))
    }

    /// Whether `cutover --fence` has begun, and has neither finished nor been undone.
    pub fn is_in_cutover(&self) -> bool {
        matches!(self.cutover, Some(Phase::Preparing | Phase::Fenced))
    }

    pub fn check_not_in_cutover(&self) -> Result<()> {
        if !self.is_in_cutover() {
            return Ok(());
        }
        Err(Error::stop(
            "a pgmi cutover --fence is running, or was killed",
            "run it again, or undo it with pgmi cutover --abort",
        ))
    }

    /// Stores what a session starts from, and makes the transaction's commit durable.
    pub fn save(
        target: &mut Transaction,
        slot: &str,
        source: &FollowedSource,
        (applied_lsn, last_change_lsn): (Lsn, Option<Lsn>),
        options: &SubscriptionOptions,
    ) -> Result<()> {
        let statement = bind!(
            "INSERT INTO pgmi.subscription (slot, system_id, timeline, from_standby, lsn, applied_lsn, settings) \
             VALUES ($1, $2, $3, $4, $5, coalesce($6::pg_lsn, '0/0'), $7) ON CONFLICT (slot) DO UPDATE SET \
             (system_id, timeline, from_standby, lsn, applied_lsn, settings) = (excluded.system_id, \
             excluded.timeline, excluded.from_standby, excluded.lsn, excluded.applied_lsn, excluded.settings), \
             cutover = nullif(subscription.cutover, 'reverse_ready')",
            slot,
            source.system_id,
            source.timeline,
            source.is_standby,
            applied_lsn,
            last_change_lsn,
            Json(options),
        );
        run_durably(target, statement).map(drop)
    }

    /// Makes every earlier commit durable. Fails unless the stored position is at least `lsn`.
    pub fn make_durable(target: &mut Connection, slot: &str, lsn: Lsn) -> Result<()> {
        let touch = bind!(
            "UPDATE pgmi.subscription SET lsn = lsn WHERE slot = $1 AND lsn >= $2",
            slot,
            lsn
        );
        if run_durably(target, touch)? == 1 { Ok(()) } else { Err(Advance::conflict()) }
    }

    pub fn start_over(target: &mut Transaction, slot: &str) -> Result<()> {
        let statement =
            "UPDATE pgmi.subscription SET system_id = NULL, skip_lsn = NULL WHERE slot = $1";
        run_durably(target, bind!(statement, slot)).map(drop)
    }

    pub fn set_schema_lsn(target: &mut Transaction, slot: &str, lsn: Lsn) -> Result<()> {
        let statement = "UPDATE pgmi.subscription SET schema_lsn = $2 WHERE slot = $1";
        target.execute(bind!(statement, slot, lsn)).map(drop)
    }

    pub fn set_checked_xid(target: &mut Transaction, slot: &str, xid: Option<u64>) -> Result<()> {
        let statement = "UPDATE pgmi.subscription SET checked_xid = $2::xid8 WHERE slot = $1";
        target.execute(bind!(statement, slot, xid)).map(drop)
    }

    /// Fails if another subscription replays DDL into this database, since each would run every statement.
    pub fn check_alone_with_ddl(target: &mut Connection, slot: &str) -> Result<()> {
        let others: Vec<String> = schema::read(target, |target| {
            target.column(bind!(format!("SELECT slot FROM pgmi.subscription WHERE slot <> $1 AND settings->'ddl' = 'true' AND {IS_UNFINISHED}"), slot))
        })?;
        let Some(other) = others.first() else { return Ok(()) };
        Err(Error::stop(
            format!(
                "the subscription for slot {other} already replays DDL into this database, and two would run each statement twice"
            ),
            "add this publication to that subscription's --publication, or run this one with --no-ddl",
        ))
    }

    pub fn request_skip(target: &mut Connection, slot: &str, lsn: Lsn) -> Result<()> {
        let statement = "UPDATE pgmi.subscription SET skip_lsn = CASE WHEN $2::pg_lsn >= lsn THEN $2 ELSE skip_lsn END, \
            skipped_lsns = skipped_lsns || $2 WHERE slot = $1";
        run_durably(target, bind!(statement, slot, lsn)).map(drop)
    }

    /// Every commit LSN that `pgmi skip` has named.
    pub fn skipped_lsns(target: &mut Connection, slot: &str) -> Result<Vec<Lsn>> {
        target.column(bind!(
            "SELECT unnest(skipped_lsns) FROM pgmi.subscription WHERE slot = $1",
            slot
        ))
    }

    pub fn request_skip_of_statement(
        target: &mut Connection,
        slot: &str,
        lsn: Lsn,
        number: u32,
    ) -> Result<()> {
        let statement = "UPDATE pgmi.subscription SET skipped_statements = skipped_statements || $2::text WHERE slot = $1";
        run_durably(target, bind!(statement, slot, format!("{lsn} {number}"))).map(drop)
    }

    /// The numbers of those DDL statements of one transaction that `pgmi skip` has named.
    pub fn skipped_statements(target: &mut Connection, slot: &str, lsn: Lsn) -> Result<Vec<u32>> {
        let query = "SELECT split_part(skipped, ' ', 2)::int8 FROM pgmi.subscription, unnest(skipped_statements) AS skipped \
                     WHERE slot = $1 AND split_part(skipped, ' ', 1) = $2";
        target.column(bind!(query, slot, lsn))
    }

    pub fn count_statements(target: &mut Transaction, slot: &str, count: u64) -> Result<()> {
        let statement =
            "UPDATE pgmi.subscription SET ddl_statements = ddl_statements + $2 WHERE slot = $1";
        target.execute(bind!(statement, slot, count)).map(drop)
    }

    /// For a new slot or source, where those LSNs mean nothing.
    pub fn forget_skipped(target: &mut Transaction, slot: &str) -> Result<()> {
        let statement = "UPDATE pgmi.subscription SET skipped_lsns = '{}', skipped_statements = '{}' WHERE slot = $1";
        target.execute(bind!(statement, slot)).map(drop)
    }

    /// The statement that counts what applying the queue has met. It is safe under any `search_path`.
    pub fn counting(slot: &str, tally: &Tally) -> Query<'static> {
        bind!(
            "UPDATE pgmi.subscription SET conflicts = conflicts + $2, missing_rows = missing_rows + $3 \
             WHERE slot = $1 AND $2::int8 + $3::int8 > 0::int8",
            slot,
            tally.conflicts,
            tally.missing_rows
        )
    }

    /// The commit LSN that `pgmi skip` has named, and whether a pause may have been asked for.
    pub fn requests(target: &mut Connection, slot: &str) -> Result<(Option<Lsn>, bool)> {
        let reply = target.query(bind!(
        "SELECT max(skip_lsn), EXISTS (SELECT FROM pgmi.hold WHERE slot = $1)::text FROM pgmi.subscription WHERE slot = $1",
        slot
    ))?;
        Ok((reply.get(0).ok(), reply.get(1)?))
    }

    /// Says that the client has ended, and will not come back after a delay.
    pub fn record_exit(target: &mut Connection, slot: &str) -> Result<()> {
        let statement =
            "UPDATE pgmi.subscription SET settings = settings - 'keeps_running' WHERE slot = $1";
        run_durably(target, bind!(statement, slot)).map(drop)
    }

    pub fn record_error(target: &mut Connection, slot: &str, error: &str) -> Result<()> {
        if schema::version(target)? == Some(NEWEST_VERSION) {
            // What a client meets once a cutover has finished is no fault.
            let statement = format!(
                "UPDATE pgmi.subscription SET last_error = $2, last_error_at = now() WHERE slot = $1 AND {IS_UNFINISHED}"
            );
            run_durably(target, bind!(statement, slot, error))?;
        }
        Ok(())
    }
}

/// One step of the position. It commits with the rows that it stands for.
pub struct Advance<'a> {
    pub slot: &'a str,
    pub from: Lsn,
    pub to: Lsn,
    /// `None` if the step has no changes.
    pub last_change_lsn: Option<Lsn>,
    pub source_time: Option<i64>,
    pub prepared: &'a [String],
    pub tally: &'a Tally,
}

impl Advance<'_> {
    /// The error of `statement` has these words.
    pub const COMPLAINT: &'static str = "pgmi expected another stored position, and counted";

    /// It runs under the user's `search_path`, so each operator has operands of its exact types.
    const UPDATE: &'static str = "UPDATE pgmi.subscription SET lsn = $3, \
        applied_lsn = greatest(applied_lsn, $4), \
        source_time = coalesce('2000-01-01 00:00+00'::timestamptz + $5::float8 * interval '1 us', source_time), \
        prepared = $6, conflicts = conflicts + $7, missing_rows = missing_rows + $8, \
        skip_lsn = CASE WHEN skip_lsn >= $3 THEN skip_lsn END, last_error = NULL, last_error_at = NULL \
        WHERE slot = $1 AND lsn = $2 AND cutover IS DISTINCT FROM 'finished'::text AND cutover IS DISTINCT FROM 'complete'::text";

    /// It fails if the position is not `from`, or a cutover has finished.
    pub fn statement() -> &'static str {
        static STATEMENT: LazyLock<String> =
            LazyLock::new(|| format!("WITH {}", counted(Advance::UPDATE, "1", Advance::COMPLAINT)));
        &STATEMENT
    }

    pub fn parameters(&self) -> Vec<Option<String>> {
        let Self { slot, from, to, last_change_lsn, source_time, prepared, tally } = self;
        bind!(
            Self::UPDATE,
            slot,
            from,
            to,
            last_change_lsn,
            source_time,
            prepared,
            tally.conflicts,
            tally.missing_rows
        )
        .parameters
    }

    pub fn conflict() -> Error {
        Error::transient("something else changed the position stored on the target")
            .with_remedy(Remedy::ReadSubscription)
    }
}
