//! A connection to a walsender, on which no query can be run.
//!
//! A walsender decodes old WAL with whatever its caches hold. A query that opens a user's table or
//! looks up a name leaves today's definition there, and a plugin could then
//! misread rows. So catalogs are read on ordinary connections.

use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, Result};

use super::info::{SourceInfo, THIS_DATABASE};
use crate::pg::{Connection, Interrupt, Server, Task};

/// Smaller blocks reach the target sooner, and this still fills a batch.
const DECODING_MEMORY_KB: u32 = 8 << 10;

pub struct ReplicationConnection {
    pub(super) connection: Connection,
    /// As in `SourceInfo`.
    pub database: String,
}

impl ReplicationConnection {
    pub fn open(source: &Server) -> Result<Self> {
        Ok(Self { connection: source.connect_for_replication()?, database: String::new() })
    }

    /// Opens the connection that will stream, while the caller goes on.
    pub fn open_for_stream(source: &Server) -> Task<Self> {
        let server = source.clone();
        Task::spawn(&source.interrupt, move |own: Interrupt| {
            let mut connection = server.interrupted_by(&own).connect_for_replication()?;
            let reply = connection.query(&format!(
                "SELECT {THIS_DATABASE}, (SELECT set_config(name, least(setting::int, {DECODING_MEMORY_KB})::text, false) \
                 FROM pg_settings WHERE name = 'logical_decoding_work_mem')"
            ))?;
            Ok(Self { connection, database: reply.get(0)? })
        })
    }

    /// With several hosts in a connection string, two connections can reach different servers.
    pub fn check_same_server(&self, info: &SourceInfo) -> Result<()> {
        self.check_is_on(&info.database)
    }

    pub(super) fn check_is_on(&self, database: &str) -> Result<()> {
        if self.database == database {
            return Ok(());
        }
        Err(Error::transient("two connections to the source reached different servers"))
    }

    pub fn interrupt_by(&mut self, interrupt: &Interrupt) {
        self.connection.interrupt_by(interrupt);
    }

    pub fn capabilities(&self) -> Capabilities {
        self.connection.capabilities()
    }

    pub fn backend_pid(&self) -> i32 {
        self.connection.backend_pid()
    }
}
