//! How long a first copy will take, from its size and from short trials of its steps.

use std::fmt;

/// The real time lies between these shares of the estimate, unless the servers' load changes.
const RANGE: [f64; 2] = [0.6, 1.7];
/// A copy may be this much quicker than `--max-rate` says, since it does not wait after its last piece.
const LEAST_OF_PACING: f64 = 0.9;
/// The trials write temporary tables. A lasting one also has its pages written to the WAL.
const COST_OF_WAL: f64 = 1.5;
/// Setting up and ending a copy takes this long, and this many round trips to each server.
const SET_UP_SECONDS: f64 = 0.25;
const SET_UP_ROUND_TRIPS: f64 = 30.0;
const SECONDS_PER_TABLE: f64 = 0.004;

/// Each is the time that the whole copy would spend on one step, with one job.
#[derive(Debug, Clone, Copy, Default)]
pub struct StepSeconds {
    pub reading: f64,
    pub source_link: f64,
    pub target_link: f64,
    pub loading: f64,
    pub indexing: f64,
    /// What `--max-rate` allows.
    pub pacing: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Forecast {
    pub low: f64,
    pub high: f64,
    /// The step that takes the longest.
    pub limit: &'static str,
}

impl Forecast {
    /// `round_trips` is the sum of the seconds that one takes to each server.
    pub fn of(steps: StepSeconds, tables: usize, jobs: usize, round_trips: f64) -> Self {
        let loading = steps.loading * COST_OF_WAL;
        let indexing = steps.indexing * COST_OF_WAL;
        // No number of jobs makes these shorter.
        let floor = steps.source_link.max(steps.target_link).max(steps.pacing);
        // Nothing tells how many cores a server has, or whether both have the same ones.
        let side_by_side = floor.max(steps.reading.max(loading) / jobs as f64);
        let in_turn = floor.max(steps.reading + loading);
        let set_up =
            SET_UP_SECONDS + SET_UP_ROUND_TRIPS * round_trips + SECONDS_PER_TABLE * tables as f64;
        let estimate = set_up + (side_by_side * in_turn).sqrt() + indexing;
        let named = [
            (steps.reading, "reading the source"),
            (steps.source_link, "the link to the source"),
            (steps.target_link, "the link to the target"),
            (loading, "loading the target"),
            (indexing, "building the indexes"),
            (steps.pacing, "--max-rate"),
            (set_up, "setting up"),
        ];
        let limit =
            named.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).map_or("", |(_, name)| name);
        Self {
            low: (estimate * RANGE[0]).max(steps.pacing * LEAST_OF_PACING),
            high: estimate * RANGE[1],
            limit,
        }
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, seconds) = match self.low {
            ..120.0 => ("seconds", 1.0),
            ..7200.0 => ("minutes", 60.0),
            _ => ("hours", 3600.0),
        };
        let [low, high] = [self.low, self.high].map(|time| time / seconds);
        let digits = usize::from(low < 20.0) + usize::from(low < 2.0);
        write!(f, "{low:.digits$} to {high:.digits$} {unit}; the longest step is {}", self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_step_decides_and_jobs_shorten_only_the_servers_work() {
        let base = StepSeconds { reading: 100.0, loading: 200.0, ..StepSeconds::default() };
        for (steps, jobs, expected) in [
            (base, 1, "3.5 to 9.8 minutes; the longest step is loading the target"),
            (base, 4, "104 to 295 seconds; the longest step is loading the target"),
            (
                StepSeconds { source_link: 36_000.0, ..base },
                4,
                "6.0 to 17.0 hours; the longest step is the link to the source",
            ),
            (
                StepSeconds { pacing: 1000.0, ..base },
                1,
                "15.0 to 28.3 minutes; the longest step is --max-rate",
            ),
            (StepSeconds::default(), 1, "0.15 to 0.43 seconds; the longest step is setting up"),
        ] {
            let forecast = Forecast::of(steps, 1, jobs, 0.0);
            assert_eq!(forecast.to_string(), expected);
            assert!(forecast.high <= 3.0 * forecast.low);
        }
    }
}
