//! Stopping a move whose source cannot capture DDL, once the source's schema is no longer the target's.

use std::time::{Duration, Instant};

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::sql;

use super::unexpected_differences::unexpected;
use crate::pg::{Endpoints, Task};
use crate::schema::compare::Difference;

const SHORTEST_REST: Duration = Duration::from_secs(3);
/// After a comparison, this many times its duration pass before the next, which bounds their load.
const REST_FACTOR: u32 = 50;
const MAX_NAMED: usize = 5;

pub(super) struct SchemaFreeze {
    running: Option<(Task<()>, Instant)>,
    not_before: Instant,
}

impl SchemaFreeze {
    pub fn new() -> Self {
        Self { running: None, not_before: Instant::now() }
    }

    /// Begins a comparison if one is due, and fails if one has found DDL. Call it only while the target has the whole schema.
    pub fn poll(&mut self, endpoints: &Endpoints, options: &SubscriptionOptions) -> Result<()> {
        if let Some((task, began)) = self.running.take_if(|(task, _)| task.is_finished()) {
            self.not_before = Instant::now() + SHORTEST_REST.max(began.elapsed() * REST_FACTOR);
            // A table that is locked is no reason to end the stream.
            return task.join().or_else(|error| if error.is_fatal() { Err(error) } else { Ok(()) });
        }
        if self.running.is_none() && Instant::now() >= self.not_before {
            let endpoints = endpoints.clone();
            let options = options.clone();
            let task = Task::spawn(&endpoints.interrupt().clone(), move |own| {
                check(&endpoints.interrupted_by(&own), &options)
            });
            self.running = Some((task, Instant::now()));
        }
        Ok(())
    }
}

pub(super) fn check(endpoints: &Endpoints, options: &SubscriptionOptions) -> Result<()> {
    let mut source = endpoints.source.connect()?;
    let mut target = endpoints.target.connect()?;
    let mut differences = unexpected((&mut source, &mut target), &endpoints.slot, options, &[])?;
    // The database's own properties change with no DDL, and the cutover sees to them.
    differences.retain(|own| {
        !own.is_of_database
            && (own.makes_target_wrong()
                || options.part_of.as_ref().is_some_and(|part| part.is_made))
    });
    if differences.is_empty() {
        return Ok(());
    }
    let named = || differences.iter().take(MAX_NAMED);
    Err(Error::stop(
        format!(
            "the schema has changed, and pgmi cannot follow DDL on PostgreSQL 10: {}",
            sql::join(named().map(|own: &Difference| &own.what), "; ")
        ),
        format!(
            "undo that on the source, or make the same change on the target, and run pgmi migrate again. This would do it there:\n  {}",
            sql::join(named().map(|own| &own.statements), " ")
        ),
    ))
}
