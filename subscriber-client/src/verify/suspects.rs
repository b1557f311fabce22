//! Compares the tables that may have missed rows, on a thread beside the stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::gap::Gap;
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::tables::{Compared, Comparison, TableRecord};

use super::jobs::{ComparisonPlan, Depth, TableResult};
use super::pair::ComparedPair;
use super::pause::Waiter;
use super::point::ConsistentPoint;
use crate::pg::{Connection, Endpoints, Interrupt, TICK, Task};
use crate::schema::{find_mapping, mapping_for_copy};
use crate::source::{PublishedTables, RowFilters, SourceInfo};
use crate::store::SubscriptionRow;
use crate::target::Catalog;
use crate::verify;

/// How long a migration that has added a column on the source gets to add it on the target too.
const MIGRATION_WAIT: Duration = Duration::from_secs(5);

/// How far a comparison may go.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    Whole,
    /// Comparing rows has apply go up to a new snapshot, so this only looks for what the source alone can tell.
    SourceOnly,
}

struct Polling<'a>(&'a Interrupt);

impl Waiter for Polling<'_> {
    fn wait_until(&mut self, _: &str, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        self.0.wait_until(TICK, is_done)
    }
}

fn result_for(record: &TableRecord, comparison: Comparison) -> Option<Compared> {
    Some(Compared { target: record.target?, source: record.source.clone(), comparison })
}

/// A table that is missing from the result has to be compared again.
pub fn compare_in_background(
    endpoints: &Endpoints,
    published: Arc<PublishedTables>,
    suspects: Vec<TableRecord>,
    effort: Effort,
) -> Task<Vec<Compared>> {
    let endpoints = endpoints.clone();
    Task::spawn(&endpoints.interrupt().clone(), move |interrupt| {
        let endpoints = &endpoints.interrupted_by(&interrupt);
        let control = &mut endpoints.target.connect()?;
        let checked_xid = SubscriptionRow::require(control, &endpoints.slot)?.checked_xid;
        let not_comparable = |record: &TableRecord, why: String| {
            result_for(record, Comparison::NotComparable { why })
        };
        let mut results = Vec::new();
        let mut left = Vec::new();
        let mut source = endpoints.source.connect()?;
        let may_overlook = SourceInfo::read(&mut source, &endpoints.slot)?
            .may_overlook_tables(source.capabilities());
        for record in suspects {
            let was_out = record.state().possible_gap() == Some(Gap::PublicationChanged)
                && record.state().copy_lsn().is_some();
            if was_only_vacuumed(&record, checked_xid, &mut source)? {
                results.extend(result_for(&record, Comparison::Vacuumed));
            } else if !record.source.publishes_all_actions() {
                results.extend(not_comparable(&record, "it may differ on purpose".into()));
            } else if was_out && may_overlook {
                // A copy begins a new stream first.
                results.extend(not_comparable(
                    &record,
                    "this release of PostgreSQL may go on leaving its changes out".into(),
                ));
            } else {
                left.push(record);
            }
        }
        drop(source);
        if left.is_empty() || effort == Effort::SourceOnly {
            return Ok(results);
        }
        match compare(endpoints, &published, &left, control) {
            Ok(compared) => results.extend(compared),
            Err(error) if error.is_fatal() => {
                results.extend(
                    left.iter().filter_map(|record| not_comparable(record, error.to_string())),
                );
            }
            Err(error) => return Err(error),
        }
        Ok(results)
    })
}

/// A rewrite by ALTER TABLE gives every row its own `xmin`, and VACUUM FULL keeps each row's. So one row that is
/// older than any rewrite which pgmi has not dealt with rules out the first.
fn was_only_vacuumed(
    record: &TableRecord,
    checked_xid: Option<u64>,
    source: &mut Connection,
) -> Result<bool> {
    let Some(xid) = checked_xid.filter(|_| record.state().possible_gap() == Some(Gap::Rewritten))
    else {
        return Ok(false);
    };
    // Ages can be compared only within half the range of a transaction ID.
    let probe = bind!(
        format!(
            "SELECT FROM {} WHERE tableoid = $1 AND pg_catalog.age(xmin) > pg_catalog.age(pg_catalog.mod($2::int8, 4294967296::int8)::text::xid) \
             AND pg_catalog.txid_snapshot_xmax(pg_catalog.txid_current_snapshot()) - $2::int8 < 1000000000::int8 LIMIT 1",
            record.name.own_rows(false)
        ),
        record.oid(),
        xid
    );
    let user_path = bind!(format!("SELECT {}", settings::user_search_path(Scope::Transaction)));
    match source.run_all([user_path, probe]) {
        Ok(replies) => Ok(replies.last().is_some_and(|reply| reply.rows == 1)),
        Err(error) if error.is_fatal() => Ok(false),
        Err(error) => Err(error),
    }
}

fn compare(
    endpoints: &Endpoints,
    published: &PublishedTables,
    suspects: &[TableRecord],
    control: &mut Connection,
) -> Result<Vec<Compared>> {
    let Some(mut point) = ConsistentPoint::make(endpoints, &mut Polling(endpoints.interrupt()))?
    else {
        return Ok(Vec::new());
    };
    let oids: Vec<SourceOid> = suspects.iter().map(TableRecord::oid).collect();
    let at_point = published.read_some(&mut point.source, &oids)?;
    let mut catalog = Catalog::new(point.source.capabilities());
    let mut pairs = Vec::new();
    let mut lacking_columns = Vec::new();
    let mut results = Vec::new();
    for table in at_point.tables.iter().filter(|table| table.pending_detach.is_none()) {
        let Some(record) = suspects.iter().find(|record| record.oid() == table.oid()) else {
            continue;
        };
        let Some(copy) =
            record.target.map(|target| catalog.find(control, target)).transpose()?.flatten()
        else {
            results.extend(result_for(
                record,
                Comparison::NotComparable { why: "its target table was dropped".into() },
            ));
            continue;
        };
        if find_mapping(table, &at_point.types, &copy).is_none() {
            lacking_columns.push((table, record, copy.oid));
            continue;
        }
        let filters = RowFilters::read(&[table], &mut point.source)?;
        pairs.extend(ComparedPair::new((table, &copy), (&at_point.types, &filters), &point)?);
    }
    let plan = ComparisonPlan { pairs: &pairs, jobs: 1, depth: Depth::Tables };
    let targets: Vec<TargetOid> = pairs.iter().map(|pair| pair.copy.oid).collect();
    let counts = point.row_counts(&targets, &endpoints.slot)?;
    verify::compare_all(point, endpoints, &plan, |step| {
        let Some((at, finding)) = step.finding else { return Ok(()) };
        let comparison = match finding {
            TableResult::Equal { rows } => {
                counts
                    .settle(targets[at], rows)
                    .map(|statement| control.execute(statement))
                    .transpose()?;
                Comparison::Equal
            }
            TableResult::Unequal(unequal) => Comparison::Different {
                how: verify::how_unequal(unequal.source_rows, unequal.target_rows),
            },
            TableResult::Changed => return Ok(()),
            TableResult::Failed(error) => Comparison::NotComparable { why: error.to_string() },
        };
        let ComparedPair { table, copy, .. } = &pairs[at];
        results.push(Compared { source: table.fingerprint.clone(), target: copy.oid, comparison });
        Ok(())
    })?;

    let began = Instant::now();
    for (table, record, target) in lacking_columns {
        let mut lacking = || {
            catalog.forget(target);
            let copy = catalog.find(control, target)?;
            Ok::<Option<Error>, Error>(copy.and_then(|copy| {
                mapping_for_copy(table, &at_point.types, &copy, &endpoints.source).err()
            }))
        };
        let mut error = None;
        endpoints.interrupt().wait_for(
            MIGRATION_WAIT / 10,
            MIGRATION_WAIT.saturating_sub(began.elapsed()),
            || {
                error = lacking()?;
                Ok(error.is_none())
            },
        )?;
        results.extend(error.and_then(|error| result_for(record, Comparison::Blocked(error))));
    }
    Ok(results)
}
