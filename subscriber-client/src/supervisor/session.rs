//! One session, from connecting to the end of the stream. Each starts from the target's state, so
//! a first run, a restart and a recovery are the same thing.

use std::sync::Arc;
use std::time::Instant;

use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;

use super::Supervisor;
use super::table_list::TableList;
use crate::model::error::Result;
use crate::model::interrupt::Task;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::StreamOption;
use crate::model::options::SubscriptionOptions;
use crate::pg::{Connection, Server};
use crate::source::{HeldSnapshot, PublishedTables, ReplicationConnection, SourceInfo};
use crate::store::{TargetSession, tables};
use crate::target::{Catalog, Writer};

pub(super) struct Session {
    pub target_session: TargetSession,
    pub control: Connection,
    pub writer: Writer,
    pub replication: ReplicationConnection,
    /// For the source's catalog.
    pub source: Connection,
    /// A connection to the source that is being opened to hold a new slot's snapshot.
    pub spare: Option<Task<Connection>>,
    pub encoding: String,
    pub info: SourceInfo,
    pub tables: TableList,
    pub catalog: Catalog,
    pub inspected: Inspected,
    pub start_lsn: Lsn,
    /// The table in which the source captures its DDL, under `--ddl`.
    pub log: Option<SourceOid>,
    /// Whether this session has installed that capture.
    pub is_capture_new: bool,
    /// As in `Subscription`.
    pub schema_lsn: Option<Lsn>,
}

/// The tables that have been looked at for refusals and stream options, each with its target and its digest then.
pub(super) type Inspected = FxHashMap<SourceOid, (Option<TargetOid>, i64)>;

/// What a session that ended without an error leaves to the next, which then reads only what changed.
pub(super) struct Descriptions {
    pub published: Arc<PublishedTables>,
    pub catalog: Catalog,
    pub inspected: Inspected,
}

/// How a session ended, if not with an error.
pub(super) enum SessionEnd {
    /// `--until` is reached.
    Finished,
    /// Another session follows, whose stream has it.
    StreamOptionNeeded(StreamOption),
}

impl Session {
    /// Takes in what a copy of the schema has done on the target.
    pub fn reload_tables(&mut self, source: &Server, options: &SubscriptionOptions) -> Result<()> {
        if !self.tables.is_listed {
            return Ok(());
        }
        let (slot, control) = (&self.target_session.slot, &mut self.control);
        let saved = tables::load(control, slot)?;
        self.tables = TableList::read(
            &saved,
            self.tables.published.clone(),
            options,
            &mut self.catalog,
            control,
        )?;
        self.tables.check_not_blocked(source)?;
        self.tables.commit(control, slot, &saved)
    }
}

impl Supervisor {
    pub(super) fn session(&mut self) -> Result<SessionEnd> {
        let (mut session, snapshot) = self.open()?;
        self.progress.opened_at = Some(Instant::now());
        self.metrics.healthy.set(1);
        self.prepare_schema(&mut session, snapshot.as_ref())?;
        let spare = session.spare.take();
        let held = match snapshot.filter(|_| session.tables.awaits_copy() && session.log.is_none())
        {
            Some(snapshot) => {
                let mut holder =
                    spare.map_or_else(|| self.endpoints.source.connect(), Task::join)?;
                holder.interrupt_by(self.endpoints.interrupt());
                Some(HeldSnapshot::new(&snapshot, holder)?)
            }
            None => None,
        };
        self.stream(session, held)
    }
}
