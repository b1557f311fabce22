//! A session's second step: the schema, and the tables that wait for a copy.

use super::Supervisor;
use super::session::Session;
use crate::model::error::{Error, Result};
use crate::model::interrupt::Task;
use crate::schema::copy_schema;
use crate::schema::warnings;
use crate::source::{ReplicationConnection, Snapshot, SourceInfo, slot};
use crate::store::Subscription;
use crate::store::tables::{self, State, TableState};
use crate::tablesync::{Copier, restore_indexes};

impl Supervisor {
    /// `snapshot` is the slot's own, if this session made the slot.
    pub(super) fn copy(
        &mut self,
        session: &mut Session,
        mut snapshot: Option<Snapshot>,
    ) -> Result<()> {
        let (source, slot) = (&self.endpoints.source, &self.endpoints.slot);
        let spare = session.spare.take();
        if restore_indexes(&session.catalog, slot, &mut session.control, &mut session.writer)? {
            session.load_catalog()?;
        }
        let awaits_copy = session.tables.iter().any(TableState::awaits_copy);
        // The snapshot lasts, and its temporary slot too, as long as this connection.
        let mut _exporter = None;
        if awaits_copy && snapshot.is_none() {
            let exporter = _exporter.insert(ReplicationConnection::open(source)?);
            let prefix = format!("pgmi_copy_{slot:.36}");
            slot::release_temporary(&mut session.source, &prefix)?;
            snapshot = Some(slot::temporary_snapshot(exporter, &prefix)?);
        }
        let lacks_table =
            session.published.tables.iter().any(|table| session.catalog.get(&table.name).is_none());
        let is_new = snapshot.is_some() && !awaits_copy
            || session.tables.iter().any(|t| t.awaits_copy() && t.state == State::New);
        if self.settings.subscription.copy_schema && (lacks_table || is_new) {
            copy_schema(source, &session.target_session, &session.published, snapshot.as_ref())?;
            session.load_catalog()?;
            self.check_tables(session, false)?;
        }
        let found = warnings::find(
            &session.published,
            &session.catalog,
            &mut session.source,
            &mut session.control,
        )?;
        found.into_iter().for_each(|warning| self.warn_once(warning));
        let (source, slot) = (&self.endpoints.source, &self.endpoints.slot);
        if let Some(snapshot) = snapshot.as_ref().filter(|_| awaits_copy) {
            let copier = Copier {
                source,
                target_session: &session.target_session,
                settings: &self.settings,
                info: &session.info,
                published: &session.published,
                catalog: &session.catalog,
                snapshot,
                encoding: &session.encoding,
                metrics: &self.metrics,
            };
            let reader = spare.map_or_else(|| source.connect(), Task::join)?;
            copier.copy(&session.tables, reader, &mut session.control, &mut session.writer)?;
            Subscription::make_durable(&mut session.control, slot, session.start)?;
            session.load_catalog()?;
            session.tables = tables::load(&mut session.control, slot)?;
            // The server would silently start from a slot that was moved during the copy.
            let found = SourceInfo::read(&mut session.source, slot)?.slot;
            if found.and_then(|found| found.confirmed).is_none_or(|lsn| lsn > session.start) {
                return Err(Error::Restart(format!("slot {slot} changed during the copy")));
            }
        }
        Ok(())
    }
}
