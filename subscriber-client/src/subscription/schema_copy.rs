//! Running `--copy-schema`, and the statements of it that wait for the rows.

use pgmi_core::model::activity::ApplyPhase;
use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::options::RunOptions;
use pgmi_core::tables::TableSet;
use pgmi_wire::Lsn;

use super::setup::Setup;
use crate::apply::Applier;
use crate::pg::{Connection, Endpoints};
use crate::preflight::ListedTables;
use crate::schema::{SchemaCopy, execute};
use crate::source::{DdlCounter, PublishedTables, Snapshot};
use crate::store::{SubscriptionRow, TargetSession, access, deferred};

/// The moment at which the source's schema is read.
#[derive(Clone, Copy)]
pub(super) enum SchemaMoment<'a> {
    Now,
    At(&'a Snapshot),
    /// It is read now, and counts only if no DDL has run since the counter was read.
    WithoutDdlSince(DdlCounter),
}

/// Returns the position that the stream must reach before the rest of the schema is created.
pub(super) fn run(
    setup: &Setup,
    options: &RunOptions,
    published: &PublishedTables,
    tables: &TableSet,
    session: &TargetSession,
    moment: SchemaMoment,
) -> Result<Lsn> {
    ListedTables::of(published, tables).map_or(Ok(()), ListedTables::check_names_match)?;
    let (snapshot, ddl_counter) = match moment {
        SchemaMoment::Now => (None, None),
        SchemaMoment::At(snapshot) => (Some(snapshot), None),
        SchemaMoment::WithoutDdlSince(counter) => (None, Some(counter)),
    };
    let Endpoints { source, slot, .. } = &setup.endpoints;
    SchemaCopy {
        source,
        slot,
        options: options.subscription.schema,
        exclusions: &options.subscription.exclusions,
        records: tables.records(),
        snapshot,
        ddl_counter,
    }
    .run(session)
}

/// A value of type `regclass` may name an index that waits for its table's rows. For the error of such a value, this
/// creates all that waits, and returns one after which the subscription tries again.
pub(super) fn create_if_named(error: Error, session: &TargetSession) -> Error {
    let create = || -> Result<bool> {
        let mut target = session.connect()?;
        let is_waiting = !deferred::pending_named(&mut target, &session.slot)?.is_empty();
        if is_waiting {
            execute::run_ahead(&mut target, &session.slot)?;
        }
        Ok(is_waiting)
    };
    if error.is_fatal()
        && error.sqlstate() == Some(SqlState::UNDEFINED_TABLE)
        && create().unwrap_or(false)
    {
        return Error::concurrent_ddl("a value names a relation that was not created yet".into());
    }
    error
}

/// How far the statements that wait have been run.
pub(super) struct DeferredSchema {
    /// None of them runs before the stream is here.
    schema_lsn: Lsn,
    /// The stage up to which they have run, since the last one was added.
    done: Option<Stage>,
}

impl DeferredSchema {
    pub fn new(schema_lsn: Lsn) -> Self {
        Self { schema_lsn, done: None }
    }

    pub fn schema_lsn(&self) -> Lsn {
        self.schema_lsn
    }

    /// Whether every table has its rows, and all has run that does not wait for the cutover.
    pub fn is_complete(&self) -> bool {
        self.done == Some(Stage::CaughtUp)
    }

    /// Call it when statements for the later stages may have been added, or may have to wait longer.
    pub fn reopen(&mut self) {
        self.done = self.done.min(Some(Stage::BeforeRows));
    }

    /// Runs as many of them as may run now.
    pub fn run_due(
        &mut self,
        tables: &TableSet,
        applier: &mut Applier,
        session: &TargetSession,
        control: &mut Connection,
    ) -> Result<()> {
        let applied_lsn = applier.applied_lsn();
        let stage = match applied_lsn {
            lsn if lsn < self.schema_lsn || !tables.is_listed() => return Ok(()),
            _ if tables.awaits_copy() => Stage::BeforeRows,
            lsn if lsn < tables.consistent_lsn() => Stage::AllCopied,
            _ => Stage::CaughtUp,
        };
        if self.done >= Some(stage) {
            return Ok(());
        }
        let slot = &session.slot;
        let due = match stage {
            Stage::BeforeRows => deferred::pending_for_streaming(control, slot)?,
            stage => deferred::pending(control, slot, stage)?,
        };
        if !due.is_empty() {
            applier.prepare_for_ddl();
            applier.set_phase(ApplyPhase::Ddl(
                "the indexes and constraints that --copy-schema has left for after the rows".into(),
            ));
            execute::run_these(&mut session.connect()?, slot, &due)?;
            applier.set_phase(ApplyPhase::Writing);
            // The database may have another owner now.
            access::adjust(control)?;
            SubscriptionRow::make_durable(control, slot, applied_lsn)?;
        }
        self.done = Some(stage);
        Ok(())
    }
}
