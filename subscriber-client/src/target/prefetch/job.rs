//! One connection that prefetches. It is a `Writer` whose transactions are read-only, so that it reads values under the
//! same settings, and runs the user's code under the same rights.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::plan::RowsToPrefetch;
use pgmi_core::sql::{ProbedTable, RelationMapping, equality, values};
use pgmi_wire::Cell;
use rustc_hash::FxHashMap;

use crate::pg::{Interrupt, Server, lock};
use crate::store::prefetch_jobs;
use crate::target::feed::Feeds;
use crate::target::pipeline::{Expect, StatementKey};
use crate::target::rows::queue_restricted;
use crate::target::writer::Writer;
use crate::telemetry::Metrics;

/// A job takes as many rows at once as it reads in this time, beside the round trip.
const SLICE_TIME: Duration = Duration::from_millis(30);
const FIRST_SLICE_ROWS: usize = 4;
/// More would not fit into one restricted operation.
const MAX_SLICE_ROWS: usize = 96;
/// A plan that is kept locks every partition. With more than this, each row gets a plan for its own partition.
const MAX_PLANNED_PARTITIONS: usize = 8;

const INDEXES_KEPT_FOR: Duration = Duration::from_secs(30);
/// A table that has failed is left alone for this long. It is most likely locked, or has just been altered.
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(2);

/// The empty range of a probe must not be noticed by the planner, and only the index itself gives its order.
const SETTINGS: &str = "SET lock_timeout = '5ms'; SET statement_timeout = '1s'; SET constraint_exclusion = off; \
    SET enable_sort = off; SET enable_bitmapscan = off; SET plan_cache_mode = force_generic_plan";

/// What all jobs share.
#[derive(Clone)]
pub(super) struct JobSetup {
    pub target: Server,
    pub slot: String,
    pub encoding: String,
    pub feeds: Feeds,
    pub tables: ProbedTables,
    pub metrics: Metrics,
}

/// What is known of a mapping's table, with `None` after a failure, and until when that holds.
type Known = (Option<Arc<ProbedTable>>, Instant);

/// By the id of the mapping. Clones share them.
#[derive(Clone, Default)]
pub(super) struct ProbedTables(Arc<Mutex<FxHashMap<u64, Known>>>);

impl ProbedTables {
    fn get(&self, mapping: &RelationMapping) -> Option<Option<Arc<ProbedTable>>> {
        let all = lock(&self.0);
        all.get(&mapping.id)
            .filter(|(_, until)| Instant::now() < *until)
            .map(|(known, _)| known.clone())
    }

    fn set(&self, mapping: &RelationMapping, known: Option<Arc<ProbedTable>>, kept_for: Duration) {
        let now = Instant::now();
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, (_, until)| now < *until);
        }
        all.insert(mapping.id, (known, now + kept_for));
    }
}

/// Ends only with an error. It sets `pid` once it has a connection.
pub(super) fn run(setup: &JobSetup, pid: &AtomicI32, interrupt: &Interrupt) -> Result<()> {
    let mut writer =
        Writer::connect_alone(&setup.target.interrupted_by(interrupt), &setup.encoding)?;
    let connection = writer.connection()?;
    connection.execute(SETTINGS)?;
    prefetch_jobs::join(connection, &setup.slot)?;
    pid.store(connection.backend_pid(), Relaxed);
    let mut most_rows = FIRST_SLICE_ROWS;
    let mut has_prefetched = false;
    loop {
        interrupt.check()?;
        let Some(slice) = setup.feeds.take(most_rows) else { continue };
        let began = Instant::now();
        match prefetch(&slice, &setup.tables, &mut writer) {
            Ok(false) => continue,
            Ok(true) => {
                setup.metrics.prefetched_rows.inc_by(slice.rows.len() as u64);
                if !std::mem::replace(&mut has_prefetched, true) {
                    log::debug!("a job has begun to prefetch, for {}", slice.mapping.table.name);
                }
            }
            Err(error) => {
                interrupt.check()?;
                log::debug!("cannot prefetch for {} now: {error}", slice.mapping.table.name);
                setup.tables.set(&slice.mapping, None, FAILURE_KEPT_FOR);
                writer.roll_back()?;
            }
        }
        let distance = writer.distance();
        let each = began.elapsed().saturating_sub(distance).as_secs_f64() / slice.rows.len() as f64;
        most_rows = (((SLICE_TIME + 2 * distance).as_secs_f64() / each) as usize)
            .clamp(1, MAX_SLICE_ROWS.min(4 * most_rows));
    }
}

/// Returns false if there is nothing that it can read for these rows.
fn prefetch(slice: &RowsToPrefetch, tables: &ProbedTables, writer: &mut Writer) -> Result<bool> {
    let mapping = &slice.mapping;
    let restriction = mapping.restriction()?;
    let probed = match tables.get(mapping) {
        // The writer gets past forced row security by an exclusive lock.
        _ if restriction.as_ref().is_some_and(|own| own.forced_table.is_some()) => {
            return Ok(false);
        }
        Some(None) => return Ok(false),
        Some(Some(probed)) => probed,
        None => {
            let probed = Arc::new(read_indexes(mapping, writer)?);
            tables.set(mapping, Some(probed.clone()), INDEXES_KEPT_FOR);
            probed
        }
    };
    let cells = slice.cells();
    let rows: Vec<&[Cell]> = cells.chunks(mapping.note_cell()).collect();
    let Some(statement) = probed.statement(mapping, slice.access, &rows) else { return Ok(false) };
    let key = StatementKey::Probe(mapping.id, statement.sql.as_str().into());

    // A restricted operation needs temporary objects, so it is made read-only from the inside.
    writer.queue(if restriction.is_some() { "BEGIN" } else { "BEGIN READ ONLY" })?;
    if mapping.table.family.len() > 1 + MAX_PLANNED_PARTITIONS {
        writer.queue("SET LOCAL plan_cache_mode = force_custom_plan")?;
    }
    writer.prepare_for(mapping)?;
    for row in rows {
        if let Some(restriction) = &restriction {
            writer.pipeline().store_read_only(restriction)?;
            queue_restricted(
                writer,
                (mapping, restriction),
                Some(key.clone()),
                || statement.clone(),
                row,
                Expect::Anything,
            )?;
        } else {
            let build = || ((statement.sql.clone(), statement.types()), Vec::new());
            let prepared = writer.pipeline().prepare(key.clone(), build)?;
            let values: Vec<Option<&[u8]>> = values(&statement.parameters, row).collect();
            writer.pipeline().send(
                &prepared.name,
                &values,
                !mapping.relation.text,
                Expect::Anything,
            )?;
        }
    }
    writer.end_reading().map(|()| true)
}

/// The expressions will run, so they are read under the lock that proves them to be those which the mapping knows.
fn read_indexes(mapping: &RelationMapping, writer: &mut Writer) -> Result<ProbedTable> {
    let equality = equality::of_class("classes[k]", "nullif(collations[k], 0)::regcollation");
    let query = format!(include_str!("indexes.sql"), equality = equality);
    writer.queue("BEGIN READ ONLY")?;
    writer.prepare_for(mapping)?;
    let probed =
        writer.with_catalog(|catalog| catalog.select_one(bind!(query, mapping.table.oid)))?;
    writer.end_reading()?;
    probed.ok_or_else(|| Error::unexpected("no row"))
}
