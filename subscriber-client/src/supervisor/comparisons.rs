//! When to compare the tables that may have missed rows.

use std::time::{Duration, Instant};

use super::table_list::TableList;
use crate::model::error::Result;
use crate::model::interrupt::Task;
use crate::model::table::{TableRecord, may_differ};
use crate::pg::Endpoints;
use crate::tablesync::{Compared, compare_in_background};

const MIN_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(30);
/// After a comparison, this many times its duration pass before the next, which bounds their load.
const REST_FACTOR: u32 = 4;

/// How many comparisons a session may begin.
#[derive(Clone, Copy, PartialEq)]
pub enum Attempts {
    Unlimited,
    AtMost(u32),
}

pub struct Comparisons {
    running: Option<(Task<Vec<Compared>>, Instant)>,
    attempts: Attempts,
    not_before: Instant,
    delay: Duration,
}

impl Comparisons {
    pub fn new(attempts: Attempts) -> Self {
        Self { running: None, attempts, not_before: Instant::now(), delay: MIN_DELAY }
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
        if let Attempts::AtMost(left) = &mut self.attempts {
            *left -= 1;
        }
        let suspects =
            tables.records().iter().filter(|record| record.awaits_comparison()).cloned().collect();
        self.running = Some((
            compare_in_background(endpoints, tables.published.clone(), suspects),
            Instant::now(),
        ));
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

/// For a run that ends before these tables were compared.
pub fn warn_of_suspects(tables: &TableList) {
    for (table, record) in tables.iter() {
        if let Some(suspicion) = record.state.suspicion() {
            log::warn!(
                "{} is not yet compared with the source, and {}",
                table.name,
                may_differ(&table.name, suspicion)
            );
        }
    }
}
