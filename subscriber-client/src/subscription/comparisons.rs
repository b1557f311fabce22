//! When to compare the tables that may have missed rows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::Until;
use pgmi_core::model::sql;
use pgmi_core::tables::{Compared, TableRecord, TableSet};

use crate::pg::{Backoff, Endpoints, Task};
use crate::source::PublishedTables;
use crate::verify::{Effort, compare_in_background};

const MIN_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(30);
/// After a comparison, this many times its duration pass before the next, which bounds their load.
const REST_FACTOR: u32 = 4;

/// How many comparisons of a session may end with no result.
#[derive(Clone, Copy, PartialEq)]
enum Attempts {
    Unlimited,
    AtMost(u32),
}

pub struct Comparisons {
    running: Option<(Task<Vec<Compared>>, Instant)>,
    attempts: Attempts,
    effort: Effort,
    not_before: Instant,
    backoff: Backoff,
}

impl Comparisons {
    /// A comparison has apply go up to a new snapshot, which may lie past `--until LSN`.
    pub fn new(until: Option<Until>) -> Self {
        let (attempts, effort) = match until {
            Some(Until::Lsn(_)) => (Attempts::AtMost(1), Effort::SourceOnly),
            Some(Until::Now) => (Attempts::AtMost(3), Effort::Whole),
            None => (Attempts::Unlimited, Effort::Whole),
        };
        Self {
            running: None,
            attempts,
            effort,
            not_before: Instant::now(),
            backoff: Backoff::new(2 * MIN_DELAY, MAX_DELAY),
        }
    }

    /// Whether one is running, or will.
    pub fn are_pending(&self, tables: &TableSet) -> bool {
        self.running.is_some()
            || self.attempts != Attempts::AtMost(0)
                && tables.records().iter().any(TableRecord::awaits_comparison)
    }

    pub fn start_if_due(
        &mut self,
        tables: &TableSet,
        published: &Arc<PublishedTables>,
        endpoints: &Endpoints,
    ) {
        if self.running.is_some() || Instant::now() < self.not_before || !self.are_pending(tables) {
            return;
        }
        // Under --ddl, a result counts only for a table as the source's catalog has it.
        if !tables.is_listed() && self.effort == Effort::Whole {
            return;
        }
        let suspects =
            tables.records().iter().filter(|record| record.awaits_comparison()).cloned().collect();
        self.running = Some((
            compare_in_background(endpoints, published.clone(), suspects, self.effort),
            Instant::now(),
        ));
    }

    /// For DDL that may have changed rows since the running one began.
    pub fn cancel(&mut self) {
        self.running = None;
    }

    /// The results of a comparison that has ended since the last call.
    pub fn take_results(&mut self) -> Result<Vec<Compared>> {
        let Some((task, began)) = self.running.take_if(|(task, _)| task.is_finished()) else {
            return Ok(Vec::new());
        };
        let results = match task.join() {
            Ok(results) => results,
            Err(error) if error.is_interrupted() => return Err(error),
            Err(error) => {
                log::info!("the comparison has to be made again: {error}");
                Vec::new()
            }
        };
        if let (Attempts::AtMost(left), true) = (&mut self.attempts, results.is_empty()) {
            *left = left.saturating_sub(1);
        }
        let rest = if results.is_empty() {
            self.backoff.next_delay()
        } else {
            self.backoff.reset();
            MIN_DELAY.max(began.elapsed() * REST_FACTOR)
        };
        self.not_before = Instant::now()
            + if self.attempts == Attempts::Unlimited { rest } else { Duration::ZERO };
        Ok(results)
    }
}

/// A run that has reached its end may not say so of a table that could lack rows.
pub fn check_all_compared(tables: &TableSet) -> Result<()> {
    let mut suspects = tables.records().iter().filter(|record| record.is_published);
    let Some((name, gap)) =
        suspects.find_map(|record| Some((&record.name, record.state().possible_gap()?)))
    else {
        return Ok(());
    };
    Err(Error::stop(
        format!("{name} {gap}, and is not yet compared with the source"),
        format!(
            "run again with --until now or with no --until, since a comparison applies later changes too\n  \
             or, to take its rows as they are: pgmi skip --table {}",
            sql::shell_word(name)
        ),
    ))
}
