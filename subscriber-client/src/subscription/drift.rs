//! Finds what the source has done to its schema with no event trigger, by comparing the schemas from time to time.
//!
//! A comparison counts only if the stream has passed all DDL that it shows. So it begins at a listing of the tables, and is
//! void if the source has run DDL since. Two kinds of difference come from ordinary maintenance, and are corrected: the
//! mark that CLUSTER sets, and an index whose concurrent build failed, which REINDEX has made valid since.

use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::SubscriptionOptions;
use rustc_hash::FxHashSet;

use super::unexpected_differences::{correct, unexpected};
use crate::pg::{Connection, Endpoints, Task};
use crate::schema::compare::Difference;
use crate::source::DdlCounter;
use crate::store::{TargetSession, drift};
use crate::telemetry::{Metrics, is_forced};

const FIRST_DELAY: Duration = Duration::from_secs(10);
const SHORTEST_REST: Duration = Duration::from_secs(60);
/// After a comparison, this many times its duration pass before the next, which bounds their load.
const REST_FACTOR: u32 = 200;
/// It must give way to DDL on either server, and long before a deadlock is looked for.
const LOCK_TIMEOUT: &str = "SET lock_timeout = '100ms'";

const VALID_INDEXES: &str = "SELECT json_build_array(indrelid::int8, relname, indexrelid::regclass) FROM pg_index JOIN pg_class c ON c.oid = indexrelid \
    WHERE indrelid >= 16384 AND indisvalid AND relpersistence <> 't' AND relnamespace <> 'pg_toast'::regnamespace \
        AND NOT relispartition AND NOT indisprimary ORDER BY indexrelid";

pub(super) struct Drift {
    differences: Vec<Difference>,
    /// Each valid index of the source: its table, its name, and that as SQL writes it with its schema.
    indexes: Vec<(SourceOid, String, String)>,
}

pub(super) enum Found {
    Drift(Drift),
    /// The source has run DDL since the listing, or has rolled some back.
    ListingOutdated,
}

pub(super) struct DriftWatch {
    running: Option<(Task<Found>, Instant)>,
    not_before: Instant,
}

impl DriftWatch {
    pub fn new() -> Self {
        Self { running: None, not_before: Instant::now() + FIRST_DELAY }
    }

    pub fn note_ddl(&mut self) {
        self.running = None;
    }

    /// Begins a comparison if one is due, and returns the result of one that has ended. Call it only while the target
    /// has the whole schema.
    pub fn poll(
        &mut self,
        counter: Option<DdlCounter>,
        endpoints: &Endpoints,
        options: &SubscriptionOptions,
    ) -> Result<Option<Found>> {
        if let Some((task, began)) = self.running.take_if(|(task, _)| task.is_finished()) {
            let found = unless_failed(task.join())?;
            if matches!(found, Some(Found::Drift(_))) {
                self.not_before = Instant::now() + SHORTEST_REST.max(began.elapsed() * REST_FACTOR);
            }
            return Ok(found);
        }
        if self.running.is_some() || Instant::now() < self.not_before && !is_forced("drift") {
            return Ok(None);
        }
        self.not_before = Instant::now() + FIRST_DELAY;
        let Some(counter) = counter else { return Ok(Some(Found::ListingOutdated)) };
        let endpoints = endpoints.clone();
        let options = options.clone();
        let task = Task::spawn(&endpoints.interrupt().clone(), move |own| {
            compare(&endpoints.interrupted_by(&own), &options, counter)
        });
        self.running = Some((task, Instant::now()));
        Ok(None)
    }
}

/// For a run that ends.
pub(super) fn compare_now(
    counter: Option<DdlCounter>,
    endpoints: &Endpoints,
    options: &SubscriptionOptions,
) -> Result<Option<Found>> {
    counter.map_or(Ok(Some(Found::ListingOutdated)), |counter| {
        unless_failed(compare(endpoints, options, counter))
    })
}

fn unless_failed(outcome: Result<Found>) -> Result<Option<Found>> {
    match outcome {
        Err(error) if !error.is_interrupted() => {
            log::info!("the schemas cannot be compared now: {error}");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

fn compare(
    endpoints: &Endpoints,
    options: &SubscriptionOptions,
    counter: DdlCounter,
) -> Result<Found> {
    let mut source = endpoints.source.connect()?;
    if DdlCounter::read(&mut source)? != Some(counter) {
        return Ok(Found::ListingOutdated);
    }
    let mut target = endpoints.target.connect()?;
    source.execute(LOCK_TIMEOUT)?;
    target.execute(LOCK_TIMEOUT)?;
    // One that becomes valid during the comparison must not count as known yet.
    let indexes = source.column(VALID_INDEXES)?;
    let differences = unexpected((&mut source, &mut target), &endpoints.slot, options, &[])?;
    let is_current = DdlCounter::read(&mut source)? == Some(counter);
    Ok(if is_current {
        Found::Drift(Drift { differences, indexes })
    } else {
        Found::ListingOutdated
    })
}

impl Drift {
    /// Corrects what it may, and stores the rest for `status`. It calls `before_ddl` before it alters a table.
    pub fn settle(
        self,
        session: &TargetSession,
        control: &mut Connection,
        metrics: &Metrics,
        mut before_ddl: impl FnMut(),
    ) -> Result<()> {
        let slot = &session.slot;
        let keys: Vec<String> =
            self.indexes.iter().map(|(table, name, _)| drift::index_key(*table, name)).collect();
        // The target may lack any other index on purpose.
        let known: FxHashSet<String> =
            drift::known_indexes(control, slot)?.unwrap_or(keys.clone()).into_iter().collect();
        let unseen = self.indexes.iter().zip(&keys).filter(|(_, key)| !known.contains(*key));
        let unseen: FxHashSet<String> =
            unseen.map(|((.., name), _)| format!("the target lacks index {name}")).collect();
        let mut left = Vec::new();
        for difference in self.differences {
            let is_corrected = (unseen.contains(&difference.what) || difference.is_cluster_mark())
                && {
                    before_ddl();
                    correct(&difference, &mut session.connect()?)?
                };
            if !is_corrected {
                left.push(difference);
            }
        }
        let earlier = drift::load(control, slot)?.unwrap_or_default();
        for Difference { what, .. } in
            left.iter().filter(|own| own.makes_target_wrong() && !earlier.contains(&own.what))
        {
            log::warn!(
                "the schemas have drifted apart: {what}\n  fix: pgmi verify prints the statement that mends it"
            );
        }
        let left: Vec<String> = left.into_iter().map(|difference| difference.what).collect();
        metrics.schema_differences.set(left.len() as i64);
        drift::save(control, slot, &left, &keys)
    }
}
