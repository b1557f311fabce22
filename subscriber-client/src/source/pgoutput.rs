//! A stream of PostgreSQL's own plugin. `pgmi-wire` turns it into frames, and what that has to ask goes
//! to the source over a second connection.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::options::StreamOption;
use pgmi_core::model::query::Query;
use pgmi_core::model::sql::{self, TableName};
use pgmi_core::model::types::{self, Type};
use pgmi_wire::FORMAT_VERSION;
use pgmi_wire::internal::{ColumnType, Encoder, Form, Source, Stop, Transcoder, TypeFacts};
use rustc_hash::{FxHashMap, FxHashSet};

use super::info::SourceInfo;
use super::replication::ReplicationConnection;
use super::stream_request::StreamRequest;
use crate::pg::{Connection, Interrupt, Server, take_warnings};

/// As in the plugin.
const SEND_BYTES: usize = 32 << 10;

/// Where the frames go.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    ThisProcess,
    /// Small transactions are then compressed together.
    Relayed,
}

pub(super) struct Pgoutput {
    transcoder: Transcoder,
    catalog: TypeCatalog,
    form: Form,
    route: Route,
}

/// It is the source's catalog of today, and not that of the rows.
struct TypeCatalog {
    connection: Connection,
    types: FxHashMap<ColumnType, TypeFacts>,
}

impl Pgoutput {
    pub fn start(
        replication: &mut ReplicationConnection,
        source: &Server,
        request: &StreamRequest,
        route: Route,
    ) -> Result<Self> {
        let mut connection = source.connect()?;
        // Another server of several would know other transactions.
        replication.check_is_on(&SourceInfo::database_of(&mut connection)?)?;
        let mut catalog = TypeCatalog { connection, types: FxHashMap::default() };
        // Strings are converted to the client's encoding even in binary form, and not all survive that.
        let encoding = catalog.connection.database_encoding();
        let capabilities = catalog.connection.capabilities();
        let form = request.form(capabilities);
        let command =
            catalog.connection.in_database_encoding(&request.pgoutput_command(capabilities))?;
        replication
            .connection
            .execute(&format!("SET client_encoding = {}", sql::literal(&encoding)))?;
        take_warnings();
        replication.connection.execute_encoded(command)?;
        // libpq may have parsed the stream's first warning along with the command's reply.
        Self::check_warnings()?;
        catalog.read_types(&catalog_types())?;
        let encoder = Encoder::new(FORMAT_VERSION, request.compression, &encoding);
        let ordered = request.options.ordered_relations.iter().cloned();
        let ordered = ordered.map(|TableName { schema, name }| (schema, name));
        let mut transcoder = Transcoder::new(encoder, form, ordered, request.limit());
        if !capabilities.has_pgoutput_options {
            transcoder.keep_empty_transactions();
        }
        Ok(Self { transcoder, catalog, form, route })
    }

    pub fn interrupt_by(&mut self, interrupt: &Interrupt) {
        self.catalog.connection.interrupt_by(interrupt);
    }

    /// Returns the option that a new stream needs, if this one cannot go on.
    #[inline]
    pub fn push(&mut self, message: &[u8]) -> Result<Option<StreamOption>> {
        let Err(stop) = self.transcoder.push(message, &mut self.catalog) else { return Ok(None) };
        Ok(Some(match stop {
            Stop::Malformed(error) => {
                return Err(Error::unexpected(error).context("cannot read pgoutput's stream"));
            }
            Stop::Source(error) => return Err(error),
            Stop::NeedsText { schema, table, column } => {
                let column = column
                    .map_or("a column".to_owned(), |name| format!("column {}", sql::pretty(&name)));
                let table = TableName { schema, name: table };
                StreamOption::AllText(format!(
                    "{column} of {table} has no binary form that another server can read"
                ))
            }
            Stop::NeedsWholeTransaction(end) => StreamOption::WholeUntil(end),
            Stop::ReachedLimit => StreamOption::PastLimit,
        }))
    }

    pub fn is_full(&self) -> bool {
        self.transcoder.queued_bytes() >= SEND_BYTES
    }

    /// Whether the source is sending old commits, or a transaction that is still open. `sent_at` is its clock.
    pub fn has_backlog(&self, sent_at: i64) -> bool {
        super::has_backlog(sent_at, self.transcoder.commit_time())
    }

    pub fn has_queued_commit(&self) -> bool {
        self.transcoder.has_queued_commit()
    }

    pub fn take_frames(&mut self) -> Vec<u8> {
        if self.route == Route::Relayed {
            self.transcoder.group();
        }
        let mut frames = Vec::new();
        self.transcoder.drain(&mut frames);
        frames
    }

    /// From 18 on, a missing publication is only a warning, and its changes are left out. Call this on
    /// the thread that reads the stream.
    #[inline]
    pub fn check_warnings() -> Result<()> {
        if !take_warnings().has_one_of_pgoutput {
            return Ok(());
        }
        Err(missing_publication(Error::fatal("the source has passed over a publication")))
    }

    /// For the error with which the source has ended the stream. Returns the option that avoids it, if one does.
    pub fn explain(&self, error: Error) -> Result<StreamOption> {
        match error.sqlstate() {
            // An array's type has a send function even if that of its elements has none.
            Some(SqlState::UNDEFINED_FUNCTION) if self.form == Form::Binary => {
                let cause = error.server().map(|error| error.message.clone()).unwrap_or_default();
                Ok(StreamOption::AllText(format!("the source says \"{cause}\"")))
            }
            Some(SqlState::UNDEFINED_OBJECT) => Err(missing_publication(error)),
            _ => Err(error),
        }
    }
}

fn missing_publication(error: Error) -> Error {
    error.context("pgoutput needs each publication to have existed at every change in the slot").with_hint(
        "a resync is needed: with no client running, pgmi resync --all empties the target's tables and copies them again\n  \
         or, if that publication is new: run without it, with --until now, and then add it",
    )
}

/// One query for the types of all tables spares a round trip for each.
fn catalog_types() -> Query<'static> {
    "SELECT DISTINCT atttypid, atttypmod FROM pg_attribute WHERE attrelid >= 16384 AND attnum > 0"
        .into()
}

impl TypeCatalog {
    /// `wanted` selects OIDs and modifiers.
    fn read_types(&mut self, wanted: &Query) -> Result<()> {
        let select = |columns: &str| Query {
            text: format!("SELECT {columns} FROM ({}) AS wanted (oid, modifier)", wanted.text)
                .into(),
            parameters: wanted.parameters.clone(),
        };
        let names = select("json_build_array(oid::int8, modifier, format_type(oid, modifier))");
        let replies = self.connection.run_all([
            names.column_as_json(),
            types::query(select("oid"), self.connection.capabilities()),
        ])?;
        let [names, found] = replies.as_slice() else {
            return Err(Error::unexpected("too few results"));
        };
        let found = types::by_oid(found.json()?);
        for (oid, modifier, name) in names.json::<(u32, i32, String)>()? {
            let shape = found.get(&oid).map(Type::binary_signature).unwrap_or_default();
            self.types.insert(ColumnType { oid, modifier }, TypeFacts { name, shape });
        }
        Ok(())
    }
}

impl Source for TypeCatalog {
    type Error = Error;

    fn types(&mut self, wanted: &[ColumnType]) -> Result<Vec<TypeFacts>> {
        let unknown = wanted.iter().filter(|kind| !self.types.contains_key(kind));
        let (oids, modifiers): (Vec<u32>, Vec<i32>) =
            unknown.map(|kind| (kind.oid, kind.modifier)).unzip();
        if !oids.is_empty() {
            self.read_types(&bind!(
                "SELECT * FROM unnest($1::oid[], $2::int4[])",
                oids,
                modifiers
            ))?;
        }
        Ok(wanted.iter().map(|kind| self.types.get(kind).cloned().unwrap_or_default()).collect())
    }

    fn to_utf8(&mut self, name: &[u8]) -> Result<String> {
        if name.is_ascii()
            || matches!(self.connection.database_encoding().as_str(), "UTF8" | "SQL_ASCII")
        {
            return Ok(String::from_utf8_lossy(name).into_owned());
        }
        let converted = "SELECT convert_from(decode($1, 'hex'), getdatabaseencoding())";
        self.connection.query(bind!(converted, faster_hex::hex_string(name)))?.get(0)
    }

    fn survivors(&mut self, xid: u32, mut subxids: Vec<u32>) -> Result<Option<Vec<u32>>> {
        let all: Vec<u32> = subxids.iter().copied().chain([xid]).collect();
        let statuses: Vec<(u32, Option<String>)> =
            match self.connection.column(bind!(include_str!("aborted_xids.sql"), all)) {
                Ok(statuses) => statuses,
                Err(error) if error.is_fatal() => {
                    log::warn!("cannot ask which subtransactions rolled back: {error}");
                    return Ok(None);
                }
                Err(error) => return Err(error),
            };
        if statuses.iter().any(|(other, status)| *other == xid || status.is_none()) {
            return Ok(None);
        }
        let aborted: FxHashSet<u32> = statuses.into_iter().map(|(subxid, _)| subxid).collect();
        subxids.retain(|subxid| !aborted.contains(subxid));
        Ok(Some(subxids))
    }
}
