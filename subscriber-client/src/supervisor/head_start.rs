//! What begins while a session is still listing the published tables: the stream, and the reading of the
//! target's catalog.
//!
//! Most sessions resume a stream and need no option for it. So such a stream is requested as soon as
//! the slot is known to be right. Nothing is read from it or acknowledged until the session has opened,
//! and if the session turns out to need an option, it is ended unused.

use pgmi_wire::Lsn;

use super::Supervisor;
use super::session::Session;
use crate::model::error::Result;
use crate::model::options::Plugin;
use crate::model::sql::TableName;
use crate::model::table::TableRecord;
use crate::pg::Connection;
use crate::source::{PublishedTables, ReplicationConnection, SourceInfo, StreamRequest, capture};
use crate::target::{Catalog, read_names};

impl Supervisor {
    /// With that of the DDL log.
    pub(super) fn publications_to_name(&self, publications: &[String]) -> Vec<String> {
        let of_log =
            self.options.subscription.ddl.then(|| capture::publication(&self.endpoints.slot));
        publications.iter().cloned().chain(of_log).collect()
    }

    pub(super) fn stream_request(
        &self,
        plugin: Plugin,
        start: Lsn,
        publications: &[String],
    ) -> StreamRequest {
        let options = &self.options.subscription;
        let late = || options.late_publications.iter().filter(|late| late.lsn > start);
        let mut publications = self.publications_to_name(publications);
        publications.retain(|name| late().all(|late| late.name != *name));
        let former = || options.former_publications.iter().filter(|former| former.lsn > start);
        publications.extend(former().map(|former| former.name.clone()));
        StreamRequest {
            slot: self.endpoints.slot.clone(),
            plugin,
            start,
            publications,
            compression: self.options.compression,
            options: self.stream_options.clone(),
            read_ahead: !options.no_read_ahead,
            enum_hash_via_root: options.enum_hash_via_root,
            next_publication: late().chain(former()).map(|limit| limit.lsn).min(),
        }
    }

    pub(super) fn take_head_start(
        &mut self,
        replication: &mut ReplicationConnection,
        start: Lsn,
    ) -> Result<()> {
        self.walsender = Some(replication.backend_pid());
        let publications = PublishedTables::likely_names(&self.options.subscription.publications);
        self.stream_request(Plugin::PgmiOutput, start, &publications).send_ahead(replication)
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

/// Describes the target's tables that are recorded, or have these names.
pub(super) fn describe_targets(
    names: &[TableName],
    records: &[TableRecord],
    catalog: &mut Catalog,
    target: &mut Connection,
) -> Result<()> {
    let found =
        if names.is_empty() { Default::default() } else { read_names(target, names.iter(), &[])? };
    let recorded =
        records.iter().filter(|record| record.is_published).filter_map(|record| record.target);
    catalog.load(target, recorded.chain(names.iter().filter_map(|name| found.named(name))))
}
