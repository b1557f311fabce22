//! When `--copy-schema` runs, and the statements that wait for the rows.

use pgmi_wire::Lsn;

use super::Supervisor;
use super::session::Session;
use super::streaming::Streaming;
use super::table_list::TableList;
use crate::model::ddl::Stage;
use crate::model::error::Result;
use crate::schema::{SchemaCopy, execute};
use crate::source::Snapshot;
use crate::source::capture::Lull;
use crate::store::{Subscription, TargetSession, access, deferred};
use crate::target::Writer;

impl Supervisor {
    /// A session's second step. `snapshot` is the slot's own, if this session made the slot.
    pub(super) fn prepare_schema(
        &mut self,
        session: &mut Session,
        snapshot: Option<&Snapshot>,
    ) -> Result<()> {
        if self.create_schema(session, snapshot)? {
            // The database may have other settings now, which the tables' code expects.
            let writer = Writer::connect_in_background(&session.target_session, &session.encoding);
            session.control = session.target_session.connect()?;
            session.catalog.forget_all();
            session.reload_tables(&self.endpoints.source, &self.options.subscription)?;
            session.check_copies(&self.endpoints.source)?;
            session.writer = writer.join()?;
            self.inspect(
                &session.tables,
                &mut session.inspected,
                &mut session.catalog,
                &mut session.source,
                &mut session.control,
            )?;
        }
        Ok(())
    }

    /// Returns whether there was anything to create.
    fn create_schema(&self, session: &mut Session, snapshot: Option<&Snapshot>) -> Result<bool> {
        if !self.needs_schema(session, snapshot.is_some())? {
            return Ok(false);
        }
        let (slot, listed) = (&self.endpoints.slot, &session.tables);
        let lsn = match (session.log, session.schema_lsn) {
            (None, _) => self.copy_schema(listed, &session.target_session, snapshot, None)?,
            // The stream brings all DDL since the stored plan, so that is finished as it is.
            (Some(_), Some(lsn)) if !listed.is_listed => {
                execute::run(&mut session.target_session.connect()?, slot, Stage::BeforeRows)
                    .map(|_| lsn)?
            }
            (Some(_), _) => {
                let lull = Lull::wait(&mut session.source, self.endpoints.interrupt())?;
                let (published, catalog) = (listed.published.clone(), &mut session.catalog);
                let tables = TableList::read(
                    listed.records(),
                    published,
                    &self.options.subscription,
                    catalog,
                    &mut session.control,
                )?;
                self.copy_schema(&tables, &session.target_session, None, Some(lull))?
            }
        };
        session.schema_lsn = Some(lsn);
        Ok(true)
    }

    fn needs_schema(&self, session: &mut Session, has_new_slot: bool) -> Result<bool> {
        let (tables, slot) = (&session.tables, &self.endpoints.slot);
        Ok(tables.rules.copy_schema
            && (session.schema_lsn.is_none()
                || tables.needs_schema()
                || has_new_slot && !tables.awaits_copy()
                || !deferred::pending(&mut session.control, slot, Stage::BeforeRows)?.is_empty()))
    }

    /// Returns the position that the stream must reach before the rest of the schema is created.
    pub(super) fn copy_schema(
        &self,
        tables: &TableList,
        session: &TargetSession,
        snapshot: Option<&Snapshot>,
        lull: Option<Lull>,
    ) -> Result<Lsn> {
        tables.check_names_match()?;
        let (source, slot) = (&self.endpoints.source, &self.endpoints.slot);
        let options = self.options.subscription.schema;
        SchemaCopy { source, slot, options, records: tables.records(), snapshot, lull }.run(session)
    }
}

impl Streaming {
    /// Runs as much of it as may run now.
    pub(super) fn run_deferred_ddl(&mut self) -> Result<()> {
        let applied_lsn = self.worker.applied_lsn();
        let stage = match applied_lsn {
            lsn if lsn < self.schema_lsn || !self.tables.is_listed => return Ok(()),
            _ if self.tables.awaits_copy() => Stage::BeforeRows,
            lsn if lsn < self.tables.consistent_lsn() => Stage::AllCopied,
            _ => Stage::CaughtUp,
        };
        if self.deferred_stage >= Some(stage) {
            return Ok(());
        }
        let (slot, control) = (&self.target_session.slot, &mut self.worker.relations.control);
        let due = match stage {
            Stage::BeforeRows => deferred::pending_for_streaming(control, slot)?,
            stage => deferred::pending(control, slot, stage)?,
        };
        if !due.is_empty() {
            self.worker.prepare_for_ddl();
            execute::run_these(&mut self.target_session.connect()?, slot, &due)?;
            // The database may have another owner now.
            access::adjust(&mut self.worker.relations.control)?;
            Subscription::make_durable(&mut self.worker.relations.control, slot, applied_lsn)?;
        }
        self.deferred_stage = Some(stage);
        Ok(())
    }
}
