//! Which server the source is, and which history it has.

use pgmi_core::model::error::Result;
use pgmi_wire::Lsn;

use super::replication::ReplicationConnection;
use crate::pg::Connection;

pub struct Identity {
    pub system_id: String,
    pub timeline: u32,
    /// The end of the source's durable WAL.
    pub wal_end: Lsn,
}

impl Identity {
    pub fn read(replication: &mut ReplicationConnection) -> Result<Self> {
        let reply = replication.connection.query("IDENTIFY_SYSTEM")?;
        Ok(Self { system_id: reply.get(0)?, timeline: reply.get(1)?, wal_end: reply.get(2)? })
    }

    /// The `system_id` of a server to which only an ordinary connection is open.
    pub fn system_id_of(server: &mut Connection) -> Result<String> {
        server.query("SELECT system_identifier FROM pg_control_system()")?.get(0)
    }

    /// Where the source left an earlier timeline, or `None` if it was never on it.
    pub fn fork_from(
        &self,
        earlier: u32,
        replication: &mut ReplicationConnection,
    ) -> Result<Option<Lsn>> {
        if earlier >= self.timeline {
            return Ok(None);
        }
        let history: String =
            replication.connection.query(&format!("TIMELINE_HISTORY {}", self.timeline))?.get(1)?;
        Ok(history.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            (words.next()?.parse() == Ok(earlier)).then(|| words.next()?.parse().ok())?
        }))
    }
}
