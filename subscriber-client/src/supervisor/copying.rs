//! A session's second step: the schema, and the tables that wait for a copy.

use std::sync::atomic::AtomicBool;

use super::Supervisor;
use super::session::Session;
use crate::model::error::{Error, Result};
use crate::model::interrupt::Task;
use crate::model::table::TableState;
use crate::schema::copy_schema;
use crate::source::{ReplicationConnection, Snapshot, SourceInfo, slot};
use crate::store::Subscription;
use crate::tablesync::{Copier, restore_indexes};

impl Supervisor {
    /// `snapshot` is the slot's own, if this session made the slot.
    pub(super) fn copy(
        &mut self,
        session: &mut Session,
        mut snapshot: Option<Snapshot>,
    ) -> Result<()> {
        let (source, slot) = (&self.endpoints.source, &self.endpoints.slot);
        restore_indexes(&mut session.catalog, slot, &mut session.control, &mut session.writer)?;
        let awaits_copy = session.tables.awaits_copy();
        // The snapshot lasts, and its temporary slot too, as long as this connection.
        let mut _exporter = None;
        if awaits_copy && snapshot.is_none() {
            let exporter = _exporter.insert(ReplicationConnection::open(source)?);
            let prefix = format!("pgmi_copy_{slot:.36}");
            slot::release_temporary(&mut session.source, &prefix)?;
            snapshot = Some(slot::temporary_snapshot(exporter, &prefix)?);
        }
        let tables = &session.tables;
        let is_new = snapshot.is_some() && !awaits_copy
            || tables.iter().any(|(_, record)| record.state == TableState::New);
        if tables.needs_schema() || tables.rules.copy_schema && is_new {
            tables.check_names_match()?;
            copy_schema(source, &session.target_session, &tables.published, snapshot.as_ref())?;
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
        )?;
        match snapshot {
            Some(snapshot) if session.tables.awaits_copy() => self.copy_tables(session, &snapshot),
            _ => Ok(()),
        }
    }

    fn copy_tables(&mut self, session: &mut Session, snapshot: &Snapshot) -> Result<()> {
        let (source, slot) = (&self.endpoints.source, &self.endpoints.slot);
        let reader = session.spare.take().map_or_else(|| source.connect(), Task::join)?;
        let copier = Copier {
            source,
            target_session: &session.target_session,
            options: &self.options,
            info: &session.info,
            published: &session.tables.published,
            snapshot,
            encoding: &session.encoding,
            metrics: &self.metrics,
            has_copied_any: AtomicBool::new(false),
        };
        let copied = copier.copy(
            session.tables.records(),
            &mut session.catalog,
            reader,
            &mut session.control,
            &mut session.writer,
        );
        self.progress.has_done_work |= copier.has_copied_any.into_inner();
        copied?;
        Subscription::make_durable(&mut session.control, slot, session.start_lsn)?;
        session.reload_tables()?;
        // The server would silently start from a slot that was moved during the copy.
        let found = SourceInfo::read(&mut session.source, slot)?.slot;
        if found.and_then(|found| found.confirmed).is_none_or(|lsn| lsn > session.start_lsn) {
            return Err(Error::transient(format!("slot {slot} changed during the copy")));
        }
        Ok(())
    }
}
