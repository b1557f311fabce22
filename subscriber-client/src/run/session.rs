//! One session, from connecting to the end of the stream. Each starts from the target's state, so
//! a first run, a restart and a recovery are the same thing.

use pgmi_wire::Lsn;

use super::Runner;
use crate::error::Result;
use crate::interrupt::Task;
use crate::load::{Catalog, Writer};
use crate::pq::Connection;
use crate::source::{Listing, ReplicationConnection, Survey};
use crate::state::Fence;
use crate::state::tables::TableState;

pub(super) struct Session {
    pub fence: Fence,
    pub control: Connection,
    pub writer: Writer,
    pub replication: ReplicationConnection,
    /// For the source's catalog.
    pub source: Connection,
    /// A connection to the source that is being opened for a copy.
    pub spare: Option<Task<Connection>>,
    pub encoding: String,
    pub survey: Survey,
    pub listing: Listing,
    pub catalog: Catalog,
    pub tables: Vec<TableState>,
    pub start: Lsn,
}

impl Session {
    /// Looks the published tables up on the target, as they are now.
    pub fn load_catalog(&mut self) -> Result<()> {
        self.catalog.load(&mut self.control, self.listing.names())
    }
}

impl Runner {
    pub(super) fn session(&mut self) -> Result<()> {
        let (mut session, snapshot) = self.open()?;
        self.metrics.healthy.set(1);
        self.copy(&mut session, snapshot)?;
        self.stream(session)
    }
}
