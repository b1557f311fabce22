//! When to compare the tables that may have missed rows.

use std::time::{Duration, Instant};

use super::table_list::TableList;
use crate::model::error::{Error, Result};
use crate::model::interrupt::Task;
use crate::model::sql;
use crate::model::table::TableRecord;
use crate::pg::Endpoints;
use crate::tablesync::{Compared, Effort, compare_in_background};

const MIN_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(30);
/// After a comparison, this many times its duration pass before the next, which bounds their load.
const REST_FACTOR: u32 = 4;

/// How many comparisons of a session may end with no result.
#[derive(Clone, Copy, PartialEq)]
pub enum Attempts {
    Unlimited,
    AtMost(u32),
}

pub struct Comparisons {
    running: Option<(Task<Vec<Compared>>, Instant)>,
    attempts: Attempts,
    effort: Effort,
    not_before: Instant,
    delay: Duration,
}

impl Comparisons {
    pub fn new(attempts: Attempts, effort: Effort) -> Self {
        Self { running: None, attempts, effort, not_before: Instant::now(), delay: MIN_DELAY }
    }

    /// Whether one is running, or will.
    pub fn are_pending(&self, tables: &TableList) -> bool {
        self.running.is_some()
            || self.attempts != Attempts::AtMost(0)
                && tables.records().iter().any(TableRecord::awaits_comparison)
    }

    pub fn start_if_due(&mut self, tables: &TableList, endpoints: &Endpoints) {
        if self.running.is_some() || Instant::now() < self.not_before || !self.are_pending(tables) {
            return;
        }
        // Under --ddl, a result counts only for a table as the source's catalog has it.
        if !tables.is_listed && self.effort == Effort::Whole {
            return;
        }
        let suspects =
            tables.records().iter().filter(|record| record.awaits_comparison()).cloned().collect();
        self.running = Some((
            compare_in_background(endpoints, tables.published.clone(), suspects, self.effort),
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
        self.delay = if results.is_empty() { (self.delay * 2).min(MAX_DELAY) } else { MIN_DELAY };
        let rest = if results.is_empty() {
            self.delay
        } else {
            self.delay.max(began.elapsed() * REST_FACTOR)
        };
        self.not_before = Instant::now()
            + if self.attempts == Attempts::Unlimited { rest } else { Duration::ZERO };
        Ok(results)
    }
}

/// A run that has reached its end may not say so of a table that could lack rows.
pub fn check_all_compared(tables: &TableList) -> Result<()> {
    let mut suspects = tables.records().iter().filter(|record| record.is_published);
    let Some((name, gap)) =
        suspects.find_map(|record| Some((&record.name, record.state.possible_gap()?)))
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
