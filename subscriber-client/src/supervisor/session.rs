//! One session, from connecting to the end of the stream. Each starts from the target's state, so
//! a first run, a restart and a recovery are the same thing.

use pgmi_wire::Lsn;

use super::Supervisor;
use crate::model::error::Result;
use crate::model::interrupt::Task;
use crate::pg::Connection;
use crate::source::{PublishedTables, ReplicationConnection, SourceInfo};
use crate::store::TargetSession;
use crate::store::tables::TableState;
use crate::target::{Catalog, Writer};

pub(super) struct Session {
    pub target_session: TargetSession,
    pub control: Connection,
    pub writer: Writer,
    pub replication: ReplicationConnection,
    /// For the source's catalog.
    pub source: Connection,
    /// A connection to the source that is being opened for a copy.
    pub spare: Option<Task<Connection>>,
    pub encoding: String,
    pub info: SourceInfo,
    pub published: PublishedTables,
    pub catalog: Catalog,
    pub tables: Vec<TableState>,
    pub start: Lsn,
}

impl Session {
    /// Looks the published tables up on the target, as they are now.
    pub fn load_catalog(&mut self) -> Result<()> {
        self.catalog.load(&mut self.control, self.published.names())
    }
}

impl Supervisor {
    pub(super) fn session(&mut self) -> Result<()> {
        let (mut session, snapshot) = self.open()?;
        self.metrics.healthy.set(1);
        self.copy(&mut session, snapshot)?;
        self.stream(session)
    }
}
