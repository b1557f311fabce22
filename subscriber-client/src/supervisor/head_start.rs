//! Letting the source decode while a session is still reading the catalogs.
//!
//! Most sessions resume a stream and need no option for it. So such a stream is requested as soon as
//! the slot is known to be right. Nothing is read from it or acknowledged until the session has opened,
//! and if the session turns out to need an option, it is ended unused.

use pgmi_wire::Lsn;

use super::Supervisor;
use super::session::Session;
use crate::model::error::Result;
use crate::source::{PublishedTables, ReplicationConnection, SourceInfo, StreamRequest, capture};

impl Supervisor {
    pub(super) fn stream_request(&self, start: Lsn, publications: &[String]) -> StreamRequest<'_> {
        let of_log =
            self.options.subscription.ddl.then(|| capture::publication(&self.endpoints.slot));
        StreamRequest {
            slot: &self.endpoints.slot,
            start,
            publications: publications.iter().cloned().chain(of_log).collect(),
            compression: self.options.compression,
            options: &self.stream_options,
            read_ahead: !self.options.subscription.no_read_ahead,
            enum_hash_via_root: self.options.subscription.enum_hash_via_root,
        }
    }

    pub(super) fn take_head_start(
        &mut self,
        replication: &mut ReplicationConnection,
        start: Lsn,
    ) -> Result<()> {
        self.walsender = Some(replication.backend_pid());
        let publications = PublishedTables::likely_names(&self.options.subscription.publications);
        self.stream_request(start, &publications).send_ahead(replication)
    }

    /// Gives the session a connection on which no stream has been requested.
    pub(super) fn give_up_head_start(&mut self, session: &mut Session) -> Result<()> {
        if !session.replication.has_stream() {
            return Ok(());
        }
        session.replication =
            ReplicationConnection::open_for_stream(&self.endpoints.source).join()?;
        session.replication.check_same_server(&session.info)?;
        self.walsender = None;
        let info = SourceInfo::read(&mut session.source, &self.endpoints.slot)?;
        self.wait_for_slot(&mut session.source, info).map(drop)
    }
}
