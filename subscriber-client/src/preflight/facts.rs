//! What both servers say before a run. They are read side by side, and nothing on them changes.

use std::sync::Arc;

use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::{Plugin, SubscriptionOptions};
use pgmi_core::tables::TableRecord;
use pgmi_wire::Lsn;

use crate::pg::{Connection, Endpoints, Server, Task};
use crate::source::{
    Identity, PublishedTables, ReplicationConnection, SourceInfo, SourceTable, mark_queries, marked,
};
use crate::store::{SubscriptionRow, tables};
use crate::target::Catalog;

/// The run that is to be judged.
pub struct StartRequest<'a> {
    pub endpoints: &'a Endpoints,
    /// These include what the stored subscription has passed on.
    pub options: &'a SubscriptionOptions,
    pub apply_jobs: usize,
    /// A run that ends promises a target with the source's schema, if it copies that.
    pub promises_schema: bool,
    /// This process has already run the subscription, and is reconnecting.
    pub is_restart: bool,
}

/// The connections to the source, while they are being opened.
pub struct SourceConnections {
    catalog: Task<Connection>,
    replication: Task<ReplicationConnection>,
}

/// The same, once the first one is open or has failed.
pub struct ConnectedSource {
    pub catalog: Result<Connection>,
    pub replication: Task<ReplicationConnection>,
}

impl SourceConnections {
    pub fn open(source: &Server) -> Self {
        Self {
            catalog: source.in_background(Server::connect),
            replication: ReplicationConnection::open_for_stream(source),
        }
    }

    pub fn wait(self) -> ConnectedSource {
        ConnectedSource { catalog: self.catalog.join(), replication: self.replication }
    }
}

pub struct TargetState {
    pub connection: Connection,
    pub saved: Option<SubscriptionRow>,
}

impl TargetState {
    pub fn read(mut connection: Connection, slot: &str) -> Result<Self> {
        Ok(Self { saved: SubscriptionRow::load(&mut connection, slot)?, connection })
    }
}

pub struct SourceFacts {
    pub connection: Connection,
    pub info: SourceInfo,
    /// A position past every commit so far, if one was asked for.
    pub mark: Option<Lsn>,
    pub published: Result<Arc<PublishedTables>>,
    pub replication: Result<(ReplicationConnection, Identity)>,
}

pub struct TargetFacts {
    pub connection: Connection,
    pub saved: Option<SubscriptionRow>,
    pub records: Vec<TableRecord>,
    /// It has described the recorded tables.
    pub catalog: Catalog,
    /// What `migration::complete` needs, if the records are those of an earlier release.
    pub earlier_tables: Option<Vec<Arc<SourceTable>>>,
}

/// A server that cannot be read is a finding too.
pub struct Facts {
    pub source: Result<SourceFacts>,
    pub target: Result<TargetFacts>,
}

impl Facts {
    /// It fails only if it is interrupted.
    pub fn read(
        request: &StartRequest,
        source: ConnectedSource,
        target: Result<TargetState>,
        needs_mark: bool,
    ) -> Result<Self> {
        let endpoints = request.endpoints;
        let ConnectedSource { catalog: connection, replication } = source;
        let capabilities = connection.as_ref().ok().map(Connection::capabilities);
        let slot = endpoints.slot.clone();
        let options = request.options.clone();
        let interrupt = endpoints.interrupt().clone();
        let reading = Task::spawn(endpoints.interrupt(), move |own| {
            let identifying = Task::spawn(&own, move |_| {
                let mut replication = replication.join()?;
                Identity::read(&mut replication).map(|identity| (replication, identity))
            });
            let mut connection = connection?;
            connection.interrupt_by(&own);
            let (mark, info, published) =
                read_source(&mut connection, &slot, &options, needs_mark)?;
            connection.interrupt_by(&interrupt);
            Ok(SourceFacts { connection, info, mark, published, replication: identifying.join() })
        });
        let target = target.and_then(|target| read_target(target, endpoints, capabilities));
        let facts = Self { source: reading.join(), target };
        endpoints.interrupt().check().map(|()| facts)
    }
}

/// It takes one round trip, unless a publication is missing.
fn read_source(
    source: &mut Connection,
    slot: &str,
    options: &SubscriptionOptions,
    needs_mark: bool,
) -> Result<(Option<Lsn>, SourceInfo, Result<Arc<PublishedTables>>)> {
    let mut queries = if needs_mark { mark_queries().to_vec() } else { Vec::new() };
    let info_at = queries.len();
    queries.push(SourceInfo::query(slot, source.capabilities()));
    queries.extend(PublishedTables::request(source.capabilities(), options));
    let replies = source.run_all(queries)?;
    let mark = needs_mark.then(|| marked(&replies)).transpose()?;
    let info = SourceInfo::parse(
        replies.get(info_at).ok_or_else(|| Error::unexpected("too few results"))?,
    )?;
    Ok((mark, info, PublishedTables::resolve(source, options, &replies).map(Arc::new)))
}

/// `source` is `None` if that server cannot be reached.
fn read_target(
    state: TargetState,
    endpoints: &Endpoints,
    source: Option<Capabilities>,
) -> Result<TargetFacts> {
    let TargetState { mut connection, saved } = state;
    let mut earlier_tables = None;
    let records = match &saved {
        None => Vec::new(),
        Some(saved) if saved.has_partial_records && source.is_some() => {
            let published =
                match PublishedTables::read(&mut endpoints.source.connect()?, &saved.options) {
                    // Without its publications, the missing facts stay unknown.
                    Err(error) if error.is_fatal() => Vec::new(),
                    published => published?.tables,
                };
            tables::load_completed(&mut connection, &saved.slot, earlier_tables.insert(published))?
        }
        Some(saved) => tables::load(&mut connection, &saved.slot)?,
    };
    let mut catalog = Catalog::new(source.unwrap_or(connection.capabilities()));
    catalog.load(
        &mut connection,
        records.iter().filter(|record| record.is_published).filter_map(|record| record.target),
    )?;
    Ok(TargetFacts { connection, saved, records, catalog, earlier_tables })
}

pub struct CheckedSource {
    pub connection: Connection,
    pub info: SourceInfo,
    pub published: Arc<PublishedTables>,
    /// Only `check` goes on without it.
    pub replication: Option<(ReplicationConnection, Identity)>,
    /// Only `check` finds out which plugin a new slot would get.
    pub plugin: Plugin,
}
