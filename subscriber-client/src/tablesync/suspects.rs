//! Compares the tables that may have missed rows, on a thread beside the stream.

use std::sync::Arc;
use std::time::Duration;

use super::{Comparison, ConsistentPoint, PauseLimit, Waiter, find_mapping};
use crate::model::error::Result;
use crate::model::fingerprint::Fingerprint;
use crate::model::interrupt::{Interrupt, TICK, Task};
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::table::TableRecord;
use crate::pg::{Connection, Endpoints};
use crate::source::PublishedTables;
use crate::store::tables;
use crate::target::{Catalog, NotValid, TargetTable};

const MAX_PAUSE: Duration = Duration::from_secs(1);

pub struct Compared {
    /// The pair that was compared. If either has changed since, the result says nothing.
    pub source: Fingerprint,
    pub target: TargetOid,
    pub comparison: Comparison,
    /// Whether a new copy would leave the target as the stream alone should have.
    pub can_be_reloaded: bool,
}

struct Polling {
    control: Connection,
    interrupt: Interrupt,
}

impl Waiter for Polling {
    fn control(&mut self) -> &mut Connection {
        &mut self.control
    }

    fn wait_until(
        &mut self,
        _: &str,
        is_done: &mut dyn FnMut(&mut Connection) -> Result<bool>,
    ) -> Result<()> {
        while !is_done(&mut self.control)? {
            self.interrupt.sleep(TICK)?;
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
    let mut waiter =
        Polling { control: endpoints.target.connect()?, interrupt: endpoints.interrupt().clone() };
    let Some(mut point) =
        ConsistentPoint::make(endpoints, &mut waiter, PauseLimit::AtMost(MAX_PAUSE))?
    else {
        return Ok(Vec::new());
    };
    let control = &mut waiter.control;
    let oids: Vec<SourceOid> = suspects.iter().map(TableRecord::oid).collect();
    let at_point = published.read_some(&mut point.source, &oids)?;
    let mut catalog = Catalog::new(point.source.major_version());
    let mut results = Vec::new();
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
        let comparison = match point.compare(table, &at_point.types, &copy) {
            Ok(comparison) => comparison,
            Err(error) if error.is_fatal() => Comparison::NotComparable { why: error.to_string() },
            Err(error) => return Err(error),
        };
        let can_be_reloaded = matches!(comparison, Comparison::Different { .. })
            && can_be_reloaded(&copy, &endpoints.slot, control)?;
        results.push(Compared {
            source: table.fingerprint.clone(),
            target,
            comparison,
            can_be_reloaded,
        });
    }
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
