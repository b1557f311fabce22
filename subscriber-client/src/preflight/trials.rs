//! Short timed trials of the links and of a copy's steps. They leave nothing behind, and run no code of the user's.

use std::time::{Duration, Instant};

use pgmi_core::model::blocks::BlockRange;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql::{self, ident};
use pgmi_core::model::types::{FIRST_UNFIXED_OID, Types};
use pgmi_core::sql::{BINARY_HEADER, BINARY_TRAILER};
use pgmi_wire::internal::{BatchBuilder, Compression, Encoder};
use pgmi_wire::{Column, FORMAT_VERSION, Layout, Operation, Relation, Rows};

use crate::copy::TablePlan;
use crate::pg::{Begin, Connection};

/// A link is timed with more and more bytes, which also opens its TCP window, until one transfer takes this long.
const TRANSFER_TIME: Duration = Duration::from_millis(250);
const FIRST_TRANSFER_BYTES: usize = 64 << 10;
const MAX_TRANSFER_BYTES: usize = 16 << 20;
const INDEXED_ROWS: u32 = 50_000;

#[derive(Clone, Copy)]
pub struct LinkSpeed {
    pub bytes_per_second: f64,
    pub round_trip: Duration,
}

impl LinkSpeed {
    pub fn from_source(source: &mut Connection) -> Result<Self> {
        Self::measure(source, |source, bytes| {
            let began = Instant::now();
            // A tunnel may compress what it carries. Its window is too short to see this repeat.
            source.run(&format!(
                "COPY (SELECT noise FROM (SELECT string_agg(decode(md5(int4send(n)), 'hex'), '') FROM generate_series(1, {}) AS n) AS q (noise), \
                 generate_series(1, {})) TO STDOUT (FORMAT binary)",
                FIRST_TRANSFER_BYTES / 16,
                bytes / FIRST_TRANSFER_BYTES
            ))?;
            source.read_copy_rows(|_| Ok(()))?;
            source.replies().map(|_| began.elapsed())
        })
    }

    pub fn to_target(target: &mut Connection) -> Result<Self> {
        Self::measure(target, Connection::time_upload)
    }

    fn measure(
        server: &mut Connection,
        transfer: fn(&mut Connection, usize) -> Result<Duration>,
    ) -> Result<Self> {
        let round_trip = server.measure_distance()?;
        let mut bytes = FIRST_TRANSFER_BYTES;
        loop {
            let time = net_of(transfer(server, bytes)?, round_trip.as_secs_f64());
            if time > TRANSFER_TIME.max(3 * round_trip).as_secs_f64() || bytes >= MAX_TRANSFER_BYTES
            {
                return Ok(Self { bytes_per_second: bytes as f64 / time, round_trip });
            }
            bytes *= 4;
        }
    }

    /// What the link adds to a step that carries these bytes.
    fn seconds_for(self, bytes: usize, round_trips: u32) -> f64 {
        bytes as f64 / self.bytes_per_second + (self.round_trip * round_trips).as_secs_f64()
    }
}

/// A measured time without a part that is only estimated, and so may seem to be all of it.
fn net_of(measured: Duration, part: f64) -> f64 {
    (measured.as_secs_f64() - part).max(measured.as_secs_f64() / 100.0)
}

/// Some rows from the middle of a table.
pub struct Sample {
    pub rows: Rows,
    lengths: Vec<usize>,
    /// What they take in the table.
    pub table_bytes: u64,
    pub reading_seconds: f64,
    relation: Relation,
    /// A type for each column that takes its values and has no code of the user's.
    harmless_types: Vec<String>,
}

impl Sample {
    /// `source` is inside a transaction.
    pub fn read(
        plan: &TablePlan,
        types: &Types,
        wanted_bytes: u64,
        (source, link): (&mut Connection, LinkSpeed),
    ) -> Result<Self> {
        let largest =
            plan.relations.iter().max_by_key(|own| u64::from(own.blocks) * own.bytes_per_block);
        let largest = largest.ok_or_else(|| Error::unexpected("a table has no relation"))?;
        let count = (wanted_bytes / largest.bytes_per_block).clamp(1, largest.blocks.into()) as u32;
        let first = (largest.blocks - count) / 2;
        let blocks = BlockRange { relation: largest.oid, first, end: first + count };

        let mut relation = Relation::default();
        let mut values = Vec::new();
        let mut harmless_types = Vec::new();
        for (own, sent) in plan.table.columns.iter().zip(plan.table.relation(types).columns) {
            let is_binary = !sent.type_shape.is_empty();
            let name = ident(&own.name);
            values.push(if is_binary { name } else { sql::printed(&name) });
            let is_built_in = is_binary && own.type_oid < FIRST_UNFIXED_OID;
            harmless_types.push(if is_built_in {
                own.type_name.clone()
            } else {
                "bytea".to_owned()
            });
            let mut column = Column::default();
            column.layout = Layout::of_shape(&sent.type_shape);
            relation.columns.push(column);
        }
        let is_root = plan.table.is_partitioned && largest.oid == plan.table.oid();
        let (sampling, condition) = match plan.reads_ranges() {
            true => (String::new(), blocks.condition()),
            false => {
                (sql::sampling(blocks.count().into(), largest.blocks.into()), "true".to_owned())
            }
        };
        let began = Instant::now();
        // Planning can inline the function of an index, which expects the user's path.
        source.run(&format!(
            "SELECT {}; COPY (SELECT {} FROM {} {sampling} WHERE ({}) AND {condition}) TO STDOUT (FORMAT binary); SET LOCAL search_path = ''",
            settings::user_search_path(Scope::Transaction),
            sql::list(values),
            largest.name.own_rows(is_root),
            plan.filter
        ))?;
        let mut lengths = Vec::new();
        let mut rows = Rows::default();
        source.read_copy_rows(|row| {
            lengths.push(row.len());
            rows.push_copy_tuple(row);
            Ok(())
        })?;
        source.replies()?;
        let reading_seconds =
            net_of(began.elapsed(), link.seconds_for(rows.copy_tuples().len(), 1));
        Ok(Self {
            rows,
            lengths,
            table_bytes: plan.bytes_in(blocks),
            reading_seconds,
            relation,
            harmless_types,
        })
    }

    /// Returns their size on the link, and the time that compressing them takes here.
    pub fn compress(&self, compression: Compression) -> Result<(usize, f64)> {
        let began = Instant::now();
        let mut encoder = Encoder::new(FORMAT_VERSION, compression, "");
        let mut builder =
            BatchBuilder::new(encoder.relation(&self.relation), &self.relation, Operation::Insert);
        let mut rest = self.rows.copy_tuples();
        for &length in &self.lengths {
            builder.push_copy_tuple(rest.split_off(..length).unwrap_or_default())?;
            if builder.is_full() {
                encoder.batch(&mut builder);
            }
        }
        encoder.batch(&mut builder);
        Ok((encoder.queued_bytes(), began.elapsed().as_secs_f64()))
    }

    /// The time that the target takes to load them into a temporary table.
    pub fn time_loading(&self, target: &mut Connection, link: LinkSpeed) -> Result<f64> {
        let columns =
            self.harmless_types.iter().enumerate().map(|(at, kind)| format!("c{at} {kind}"));
        let mut target = target.begin()?;
        target.execute_without_event_triggers(&format!(
            "CREATE TEMPORARY TABLE pgmi_trial ({})",
            sql::list(columns)
        ))?;
        target.execute("COPY pg_temp.pgmi_trial FROM STDIN (FORMAT binary)")?;
        let began = Instant::now();
        let parts = [BINARY_HEADER, self.rows.copy_tuples(), BINARY_TRAILER];
        parts.into_iter().try_for_each(|part| target.write_copy(part))?;
        target.end_copy(false)?;
        // The target loads while the rows arrive, so only a link that takes longer than that adds to the time.
        let on_link = if link.round_trip.is_zero() {
            0.0
        } else {
            link.seconds_for(self.rows.copy_tuples().len(), 1)
        };
        Ok(net_of(began.elapsed(), on_link))
    }
}

/// The seconds that the target takes to build one byte of a B-tree.
pub fn time_indexing(target: &mut Connection, link: LinkSpeed) -> Result<f64> {
    let mut target = target.begin()?;
    target.without_event_triggers(|target| {
        target.execute(&format!("CREATE TEMPORARY TABLE pgmi_trial AS SELECT generate_series(1, {INDEXED_ROWS}::int8) AS n"))?;
        let began = Instant::now();
        let reply = target.query("CREATE INDEX ON pg_temp.pgmi_trial (n); SELECT pg_indexes_size('pg_temp.pgmi_trial')")?;
        Ok(net_of(began.elapsed(), link.seconds_for(0, 1)) / reply.get::<f64>(0)?)
    })
}
