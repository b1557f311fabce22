//! A session's second step: the schema, and the tables that wait for a copy.

use super::Runner;
use super::session::Session;
use crate::copy::{Copier, copy_schema, restore_indexes};
use crate::error::{Error, Result};
use crate::interrupt::Task;
use crate::load::warnings;
use crate::source::{ReplicationConnection, Snapshot, Survey, slot};
use crate::state::Subscription;
use crate::state::tables::{self, State, TableState};

impl Runner {
    /// `snapshot` is the slot's own, if this session made the slot.
    pub(super) fn copy(
        &mut self,
        session: &mut Session,
        mut snapshot: Option<Snapshot>,
    ) -> Result<()> {
        let (source, slot) = (&self.pair.source, &self.pair.slot);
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
            session.listing.tables.iter().any(|table| session.catalog.get(&table.name).is_none());
        let is_new = snapshot.is_some() && !awaits_copy
            || session.tables.iter().any(|t| t.awaits_copy() && t.state == State::New);
        if self.settings.remembered.copy_schema && (lacks_table || is_new) {
            copy_schema(source, &session.fence, &session.listing, snapshot.as_ref())?;
            session.load_catalog()?;
            self.check_tables(session, false)?;
        }
        let found = warnings::find(
            &session.listing,
            &session.catalog,
            &mut session.source,
            &mut session.control,
        )?;
        found.into_iter().for_each(|warning| self.warn_once(warning));
        let (source, slot) = (&self.pair.source, &self.pair.slot);
        if let Some(snapshot) = snapshot.as_ref().filter(|_| awaits_copy) {
            let copier = Copier {
                source,
                fence: &session.fence,
                settings: &self.settings,
                survey: &session.survey,
                listing: &session.listing,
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
            let found = Survey::read(&mut session.source, slot)?.slot;
            if found.and_then(|found| found.confirmed).is_none_or(|lsn| lsn > session.start) {
                return Err(Error::Restart(format!("slot {slot} changed during the copy")));
            }
        }
        Ok(())
    }
}
