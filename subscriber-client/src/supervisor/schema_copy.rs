//! When `--copy-schema` runs, and the statements that wait for the rows.

use super::Supervisor;
use super::session::Session;
use super::streaming::Streaming;
use super::table_list::TableList;
use crate::model::error::Result;
use crate::schema::copy_schema;
use crate::source::Snapshot;
use crate::store::deferred::{self, Stage};
use crate::store::{Subscription, TargetSession};

impl Supervisor {
    /// A session's second step. `snapshot` is the slot's own, if this session made the slot.
    pub(super) fn prepare_schema(
        &mut self,
        session: &mut Session,
        snapshot: Option<&Snapshot>,
    ) -> Result<()> {
        let tables = &session.tables;
        if tables.needs_schema()
            || tables.rules.copy_schema && snapshot.is_some() && !tables.awaits_copy()
        {
            self.copy_schema(tables, &session.target_session, snapshot)?;
            session.catalog.forget_all();
            session.reload_tables()?;
            session.check_copies()?;
        }
        self.inspect(
            &session.tables,
            &mut session.inspected,
            &mut session.catalog,
            &mut session.source,
            &mut session.control,
        )
    }

    pub(super) fn copy_schema(
        &self,
        tables: &TableList,
        session: &TargetSession,
        snapshot: Option<&Snapshot>,
    ) -> Result<()> {
        tables.check_names_match()?;
        copy_schema(&self.endpoints.source, session, &tables.published, snapshot)?;
        deferred::run_for_streaming(&mut session.connect()?, &session.slot)
    }
}

impl Streaming {
    /// Runs as much of it as may run now.
    pub(super) fn run_deferred_ddl(&mut self) -> Result<()> {
        let applied_lsn = self.worker.applied_lsn();
        let stage = if applied_lsn < self.tables.consistent_lsn() {
            Stage::AllCopied
        } else {
            Stage::CaughtUp
        };
        if self.deferred_stage >= Some(stage) || self.tables.awaits_copy() {
            return Ok(());
        }
        let slot = &self.target_session.slot;
        if !deferred::pending(&mut self.worker.relations.control, slot, stage)?.is_empty() {
            self.worker.prepare_for_ddl();
            deferred::run(&mut self.target_session.connect()?, slot, stage)?;
            Subscription::make_durable(&mut self.worker.relations.control, slot, applied_lsn)?;
        }
        self.deferred_stage = Some(stage);
        Ok(())
    }
}
