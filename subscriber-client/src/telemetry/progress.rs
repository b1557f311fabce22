//! Progress: a bar on a terminal, and a log line now and then elsewhere.

use std::time::{Duration, Instant};

use indicatif::{
    HumanBytes, HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle,
};

use super::metrics::Metrics;
use super::metrics_list::{ListedMetrics, MetricsList};
use crate::pg::{Every, Interrupt, Task};

const REDRAW: Duration = Duration::from_millis(200);
const BETWEEN_LINES: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum ShownPhase {
    Syncing,
    CatchingUp,
    Streaming,
}

impl ShownPhase {
    fn of(metrics: &Metrics) -> Option<Self> {
        match (metrics.syncs.total(), metrics.healthy.get(), metrics.end_lsn.get()) {
            (Some(_), _, _) => Some(Self::Syncing),
            (_, 0, _) => None,
            (_, _, 1..) => Some(Self::CatchingUp),
            _ => Some(Self::Streaming),
        }
    }
}

struct Display {
    phase: ShownPhase,
    bar: ProgressBar,
    began: Instant,
    first_rows: u64,
    first_lsn: u64,
    logged_rows: u64,
}

impl Display {
    fn new(phase: ShownPhase, metrics: &Metrics, terminal: &MultiProgress) -> Self {
        let template = match phase {
            ShownPhase::Syncing => "[{bar:16}] {msg}",
            ShownPhase::CatchingUp => "[{bar:24}] {percent:>3}%  {eta} left  {wide_msg}",
            ShownPhase::Streaming => "{spinner} {wide_msg}",
        };
        let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
        let bar = ProgressBar::new(1).with_style(style.progress_chars("=> "));
        let bar = terminal.add(bar.with_finish(ProgressFinish::AndClear));
        let first_rows = metrics.received_rows.get();
        let first_lsn = metrics.position.get();
        Self { phase, bar, began: Instant::now(), first_rows, first_lsn, logged_rows: first_rows }
    }

    fn redraw(&self, metrics: &Metrics) {
        let rows = metrics.received_rows.get();
        let since_start = |lsn: u64| lsn.saturating_sub(self.first_lsn);
        let (done, end, text) = match (self.phase, metrics.syncs.total()) {
            (ShownPhase::Syncing, Some((tables, total))) => {
                (total.bytes, total.estimated_bytes, format!("{total}; {tables} table(s) to go"))
            }
            (ShownPhase::CatchingUp, _) => {
                let seconds = self.began.elapsed().as_secs_f64().max(0.1);
                let rate = HumanCount(((rows - self.first_rows) as f64 / seconds) as u64);
                let text = format!("catching up: {} rows, {rate} rows/s", HumanCount(rows));
                (since_start(metrics.position.get()), since_start(metrics.end_lsn.get()), text)
            }
            _ => {
                let lag = HumanBytes(metrics.lag_bytes.get());
                (0, 0, format!("streaming: {} rows, {lag} behind", HumanCount(rows)))
            }
        };
        self.bar.set_length(end.max(done).max(1));
        self.bar.set_position(done);
        self.bar.set_message(text);
    }

    /// An idle stream logs nothing.
    fn log(&mut self, metrics: &Metrics) {
        let rows = metrics.received_rows.get();
        if std::mem::replace(&mut self.logged_rows, rows) != rows
            || self.phase == ShownPhase::Syncing
        {
            log::info!("{}", self.bar.message());
        }
    }
}

/// Shows progress until the task is dropped.
pub fn show_progress(metrics: &Metrics, terminal: &MultiProgress) -> Task<()> {
    let metrics = metrics.clone();
    let terminal = terminal.clone();
    Task::spawn(&Interrupt::default(), move |interrupt| {
        let mut display = None;
        let mut line = Every::new(BETWEEN_LINES);
        loop {
            interrupt.sleep(REDRAW)?;
            let phase = ShownPhase::of(&metrics);
            if phase != display.as_ref().map(|shown: &Display| shown.phase) {
                display = phase.map(|phase| Display::new(phase, &metrics, &terminal));
            }
            let Some(shown) = &mut display else { continue };
            shown.redraw(&metrics);
            if terminal.is_hidden() && line.is_due() {
                shown.log(&metrics);
            }
        }
    })
}

/// As `show_progress`, with one line for all the databases of a move.
pub fn show_progress_of_move(list: &MetricsList, terminal: &MultiProgress) -> Task<()> {
    let list = list.clone();
    let terminal = terminal.clone();
    Task::spawn(&Interrupt::default(), move |interrupt| {
        let bar = terminal.add(ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
        bar.set_style(
            ProgressStyle::with_template("{spinner} {wide_msg}")
                .unwrap_or(ProgressStyle::default_spinner()),
        );
        let mut line = Every::new(BETWEEN_LINES);
        let mut logged = String::new();
        loop {
            interrupt.sleep(REDRAW)?;
            let (text, lag) = of_move(&list.get());
            bar.set_message(format!("{text}; {} behind", HumanBytes(lag)));
            if terminal.is_hidden() && line.is_due() && text != logged {
                log::info!("{}", bar.message());
                logged = text;
            }
        }
    })
}

/// Also returns the largest lag in bytes.
fn of_move(all: &[ListedMetrics]) -> (String, u64) {
    let metrics = || all.iter().map(|own| &own.metrics);
    let streaming = metrics().filter(|own| own.has_copied.get() == 1 && own.healthy.get() == 1);
    let rows = HumanCount(metrics().map(|own| own.received_rows.get()).sum());
    let copies = all.iter().filter_map(|own| {
        let (_, total) = own.metrics.syncs.total()?;
        Some(format!("; {}: {total}", own.database))
    });
    let text =
        format!("{} of {} database(s) stream, {rows} rows so far", streaming.count(), all.len());
    (
        text + &copies.collect::<String>(),
        metrics().map(|own| own.lag_bytes.get()).max().unwrap_or(0),
    )
}

/// What a run did, for its last lines.
pub fn summary(list: &MetricsList, elapsed: Duration) -> String {
    let all = list.get();
    let sum =
        |figure: fn(&Metrics) -> u64| -> u64 { all.iter().map(|own| figure(&own.metrics)).sum() };
    let rows = sum(|own| own.row_bytes.get());
    let wire = sum(|own| own.wire_bytes.get());
    let mut text = format!(
        "copied {} rows and applied {} rows of {} transactions in {:.1} s\n\
         {} of rows crossed the link as {}: {} saved",
        HumanCount(sum(|own| own.copied_rows.get())),
        HumanCount(sum(Metrics::applied_rows)),
        HumanCount(sum(|own| own.transactions.get())),
        elapsed.as_secs_f64(),
        HumanBytes(rows),
        HumanBytes(wire),
        HumanBytes(rows.saturating_sub(wire)),
    );
    for (count, what) in [
        (sum(|own| own.conflicts.get()), "conflicts resolved"),
        (sum(|own| own.missing_rows.get()), "updates or deletes found no row"),
    ] {
        if count > 0 {
            text += &format!("\n{} {what}", HumanCount(count));
        }
    }
    text
}
