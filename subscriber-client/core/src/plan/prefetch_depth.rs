//! When to prefetch, and over how many connections.
//!
//! It goes by samples of what the target's backends wait for, since counts of buffer misses cannot tell a disk from the
//! operating system's cache. Prefetch begins once the writers mostly wait for reads. It then hides those waits, so it goes
//! on for as long as its own connections mostly wait for reads. It doubles while the writers still wait, and takes a step
//! back that has gained nothing.

use std::time::Duration;

/// Prefetch begins once half of the last this many samples of busy writers found them waiting.
const HISTORY: u32 = 24;
const FIRST_JOBS: usize = 8;
const FEWEST_JOBS: usize = 2;

/// Each decision rests on a period that is at least this long, and has this many samples.
const PERIOD: Duration = Duration::from_millis(100);
const PERIOD_SAMPLES: u32 = 10;
const PERIODS_UNTIL_USELESS: u32 = 3;
const PERIODS_UNTIL_FEWER: u32 = 20;
const IDLE_UNTIL_OFF: Duration = Duration::from_secs(5);
/// Twice as many connections must read this many times as fast to stay.
const MIN_GAIN: f64 = 1.15;
const BETWEEN_STEPS: Duration = Duration::from_secs(3);
/// After prefetch has proved useless, it rests. Each rest is twice as long as the one before it.
const FIRST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(8);

/// How many backends of one kind a sample has found at work, and how many of those were waiting for a page.
#[derive(Debug, Clone, Copy, Default)]
pub struct Backends {
    pub busy: u32,
    pub reading: u32,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Sample {
    /// Since the sample before it.
    pub elapsed: Duration,
    pub writers: Backends,
    pub jobs: Backends,
    /// The jobs that have a connection, and the rows that they have prefetched since the sample before it.
    pub connected: usize,
    pub rows: u64,
}

#[derive(Default)]
struct Period {
    samples: u32,
    sum: Sample,
}

#[derive(Default)]
pub struct PrefetchDepth {
    jobs: usize,
    /// One bit for each of the last samples of busy writers.
    history: u32,
    period: Period,
    useless_periods: u32,
    slack_periods: u32,
    idle_for: Duration,
    /// The number of jobs before the last step up, and their rows a second, until that step has been judged.
    before_step: Option<(usize, f64)>,
    /// It neither begins nor grows until this has passed.
    resting_for: Duration,
    last_rest: Duration,
}

impl PrefetchDepth {
    /// Zero while prefetch is off.
    pub fn jobs(&self) -> usize {
        self.jobs
    }

    /// Whether the next sample should come soon.
    pub fn is_alert(&self) -> bool {
        self.jobs > 0 || self.history & 0b11 != 0
    }

    /// `most` is the number of jobs that there is room for.
    pub fn observe(&mut self, sample: Sample, most: usize) {
        self.resting_for = self.resting_for.saturating_sub(sample.elapsed);
        self.jobs = self.jobs.min(most);
        if self.jobs == 0 {
            return self.observe_while_off(sample.writers, most);
        }
        let is_idle = sample.jobs.busy == 0 && sample.rows == 0;
        self.idle_for = if is_idle { self.idle_for + sample.elapsed } else { Duration::ZERO };
        if self.idle_for >= IDLE_UNTIL_OFF {
            *self = Self::default();
        } else if sample.connected != self.jobs {
            self.period = Period::default();
        } else if let Some(period) = self.period.add(sample) {
            self.decide(&period, most);
        }
    }

    fn observe_while_off(&mut self, writers: Backends, most: usize) {
        if !self.resting_for.is_zero() {
            return;
        }
        if writers.busy > 0 {
            self.history = (self.history << 1 | u32::from(2 * writers.reading >= writers.busy))
                & ((1 << HISTORY) - 1);
        }
        if 2 * self.history.count_ones() >= HISTORY {
            *self =
                Self { jobs: FIRST_JOBS.min(most), last_rest: self.last_rest, ..Self::default() };
        }
    }

    fn decide(&mut self, Period { samples, sum }: &Period, most: usize) {
        let share = |part: u32, whole: u32| f64::from(part) / f64::from(whole.max(1));
        if sum.jobs.busy >= PERIOD_SAMPLES {
            let is_useless = share(sum.jobs.reading, sum.jobs.busy) < 1.0 / 3.0;
            self.useless_periods = if is_useless { self.useless_periods + 1 } else { 0 };
            if !is_useless {
                self.last_rest /= 2;
            }
        }
        if self.useless_periods >= PERIODS_UNTIL_USELESS {
            let rest = (2 * self.last_rest).clamp(FIRST_REST, LONGEST_REST);
            *self = Self { resting_for: rest, last_rest: rest, ..Self::default() };
            return;
        }
        let load = share(sum.jobs.busy, *samples) / self.jobs as f64;
        let rate = sum.rows as f64 / sum.elapsed.as_secs_f64();
        self.slack_periods = if load < 0.25 { self.slack_periods + 1 } else { 0 };
        let writers_wait = share(sum.writers.reading, sum.writers.busy) >= 0.25;
        match self.before_step.take() {
            Some((jobs, before)) if rate < before * MIN_GAIN => {
                self.jobs = jobs;
                self.resting_for = BETWEEN_STEPS;
            }
            _ if writers_wait
                && load >= 0.5
                && self.useless_periods == 0
                && self.resting_for.is_zero()
                && self.jobs < most =>
            {
                self.before_step = Some((self.jobs, rate));
                self.jobs = most.min(2 * self.jobs);
            }
            _ if self.slack_periods >= PERIODS_UNTIL_FEWER => {
                self.jobs = (self.jobs / 2).max(FEWEST_JOBS).min(self.jobs);
                self.slack_periods = 0;
            }
            _ => {}
        }
    }
}

impl Period {
    /// Returns the period once it is long enough, and begins the next.
    fn add(&mut self, sample: Sample) -> Option<Self> {
        self.samples += 1;
        self.sum.elapsed += sample.elapsed;
        self.sum.rows += sample.rows;
        for (sum, found) in
            [(&mut self.sum.writers, sample.writers), (&mut self.sum.jobs, sample.jobs)]
        {
            sum.busy += found.busy;
            sum.reading += found.reading;
        }
        (self.samples >= PERIOD_SAMPLES && self.sum.elapsed >= PERIOD).then(|| std::mem::take(self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A server whose disk takes this many reads at once, and whose backends wait for it in this many samples of 100.
    struct Server {
        parallel_reads: usize,
        writer_waits: u32,
        jobs_wait: u32,
        is_written_to: bool,
    }

    const SLOW: Server =
        Server { parallel_reads: 1000, writer_waits: 93, jobs_wait: 90, is_written_to: true };

    /// The number of jobs after each of ten seconds' samples.
    fn run(depth: &mut PrefetchDepth, server: &Server, most: usize) -> Vec<usize> {
        let at_work = u32::from(server.is_written_to);
        let step = |n: u32| {
            let waits = |percent: u32| u32::from(n * 37 % 100 < percent);
            let jobs = depth.jobs() as u32 * at_work;
            let sample = Sample {
                elapsed: Duration::from_millis(5),
                writers: Backends { busy: at_work, reading: at_work * waits(server.writer_waits) },
                jobs: Backends { busy: jobs, reading: jobs * waits(server.jobs_wait) },
                connected: depth.jobs(),
                rows: 10 * server.parallel_reads.min(jobs as usize) as u64,
            };
            depth.observe(sample, most);
            depth.jobs()
        };
        (0..2000).map(step).collect()
    }

    fn most_common(jobs: &[usize]) -> usize {
        (0..=64).max_by_key(|count| jobs.iter().filter(|jobs| *jobs == count).count()).unwrap()
    }

    #[test]
    fn it_settles_on_what_the_disk_and_the_limit_allow() {
        for (server, most, expected) in [
            (SLOW, 32, 32),
            (SLOW, 3, 3),
            (SLOW, 0, 0),
            (Server { parallel_reads: 16, ..SLOW }, 64, 16),
            (Server { parallel_reads: 4, ..SLOW }, 32, 8),
            (Server { jobs_wait: 10, ..SLOW }, 32, 0),
        ] {
            assert_eq!(most_common(&run(&mut PrefetchDepth::default(), &server, most)), expected);
        }
    }

    #[test]
    fn it_never_begins_for_a_target_that_is_cached() {
        let cached = Server { writer_waits: 11, ..SLOW };
        assert!(run(&mut PrefetchDepth::default(), &cached, 32).iter().all(|&jobs| jobs == 0));
    }

    #[test]
    fn it_goes_on_while_it_hides_the_waits_and_ends_once_it_finds_the_pages_cached_or_has_no_work()
    {
        for (later, is_on) in [
            (Server { writer_waits: 0, ..SLOW }, true),
            (Server { writer_waits: 0, jobs_wait: 5, ..SLOW }, false),
            (Server { is_written_to: false, ..SLOW }, false),
        ] {
            let mut depth = PrefetchDepth::default();
            run(&mut depth, &SLOW, 32);
            run(&mut depth, &later, 32);
            assert_eq!(depth.jobs() > 0, is_on);
        }
    }
}
