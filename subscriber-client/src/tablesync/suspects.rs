//! Compares the tables that may have missed rows, on a thread beside the stream.

use std::sync::Arc;

use super::compare::{self, ComparedPair, ConsistentPoint, Depth, Finding, Plan, Waiter};
use super::find_mapping;
use crate::model::error::Result;
use crate::model::fingerprint::Fingerprint;
use crate::model::interrupt::{Interrupt, TICK, Task};
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::table::TableRecord;
use crate::pg::{Connection, Endpoints};
use crate::source::{PublishedTables, RowFilters};
use crate::store::tables;
use crate::target::{Catalog, NotValid, TargetTable};

pub enum Comparison {
    Equal,
    Different { how: String },
    NotComparable { why: String },
}

pub struct Compared {
    /// The pair that was compared. If either has changed since, the result says nothing.
    pub source: Fingerprint,
    pub target: TargetOid,
    pub comparison: Comparison,
    /// Whether a new copy would leave the target as the stream alone should have.
    pub can_be_reloaded: bool,
}

struct Polling<'a>(&'a Interrupt);

impl Waiter for Polling<'_> {
    fn wait_until(&mut self, _: &str, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        while !is_done()? {
            self.0.sleep(TICK)?;
        }
        Ok(())
    }
}

/// A table that is missing from the result has to be compared again.
pub fn compare_in_background(
    endpoints: &Endpoints,
    published: Arc<PublishedTables>,
    suspects: Vec<TableRecord>,
) -> Task<Vec<Compared>> {
    let endpoints = endpoints.clone();
    Task::spawn(&endpoints.interrupt().clone(), move |interrupt| {
        match compare(&endpoints.interrupted_by(&interrupt), &published, &suspects) {
            Err(error) if error.is_fatal() => {
                let failed = |record: TableRecord| {
                    let comparison = Comparison::NotComparable { why: error.to_string() };
                    Some(Compared {
                        target: record.target?,
                        source: record.source,
                        comparison,
                        can_be_reloaded: false,
                    })
                };
                Ok(suspects.into_iter().filter_map(failed).collect())
            }
            outcome => outcome,
        }
    })
}

fn compare(
    endpoints: &Endpoints,
    published: &PublishedTables,
    suspects: &[TableRecord],
) -> Result<Vec<Compared>> {
    let control = &mut endpoints.target.connect()?;
    let Some(mut point) = ConsistentPoint::make(endpoints, &mut Polling(endpoints.interrupt()))?
    else {
        return Ok(Vec::new());
    };
    let oids: Vec<SourceOid> = suspects.iter().map(TableRecord::oid).collect();
    let at_point = published.read_some(&mut point.source, &oids)?;
    let mut catalog = Catalog::new(point.source.major_version());
    let mut pairs = Vec::new();
    for table in &at_point.tables {
        let Some(target) = suspects
            .iter()
            .find(|record| record.oid() == table.oid())
            .and_then(|record| record.target)
        else {
            continue;
        };
        let Some(copy) = catalog.find(control, target)? else { continue };
        // A migration may be about to add the column on the target too.
        if find_mapping(table, &at_point.types, &copy).is_none() {
            continue;
        }
        let filters = RowFilters::read(&[table], &mut point.source)?;
        pairs.extend(ComparedPair::new((table, &copy), (&at_point.types, &filters), &point)?);
    }
    let (plan, mut results) = (Plan { pairs: &pairs, jobs: 1, depth: Depth::Tables }, Vec::new());
    compare::compare_all(point, endpoints, &plan, |step| {
        let Some((at, finding)) = step.finding else { return Ok(()) };
        let comparison = match finding {
            Finding::Equal { .. } => Comparison::Equal,
            Finding::Unequal(unequal) => Comparison::Different {
                how: compare::how_unequal(unequal.source_rows, unequal.target_rows),
            },
            Finding::Changed => return Ok(()),
            Finding::Failed(error) => Comparison::NotComparable { why: error.to_string() },
        };
        let ComparedPair { table, copy, .. } = &pairs[at];
        let can_be_reloaded = matches!(comparison, Comparison::Different { .. })
            && can_be_reloaded(copy, &endpoints.slot, control)?;
        results.push(Compared {
            source: table.fingerprint.clone(),
            target: copy.oid,
            comparison,
            can_be_reloaded,
        });
        Ok(())
    })?;
    Ok(results)
}

/// Replica triggers and other subscriptions can make a table differ on purpose.
fn can_be_reloaded(table: &TargetTable, slot: &str, control: &mut Connection) -> Result<bool> {
    if table.observes_order() || !tables::shared(control, slot, &[table.oid])?.is_empty() {
        return Ok(false);
    }
    match NotValid::check_reloadable(table, control) {
        Err(error) if !error.is_fatal() => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}
