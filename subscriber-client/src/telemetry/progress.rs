//! Progress: a bar on a terminal, and a log line now and then elsewhere.

use std::time::{Duration, Instant};

use indicatif::{
    HumanBytes, HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle,
};

use super::Metrics;
use crate::model::interrupt::{Every, Interrupt, Task};

const REDRAW: Duration = Duration::from_millis(200);
const BETWEEN_LINES: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Copying,
    CatchingUp,
    Streaming,
}

impl Phase {
    fn of(metrics: &Metrics) -> Option<Self> {
        match (metrics.healthy.get(), metrics.copy_estimate.get(), metrics.end_lsn.get()) {
            (0, _, _) => None,
            (_, 1.., _) => Some(Self::Copying),
            (_, _, 1..) => Some(Self::CatchingUp),
            _ => Some(Self::Streaming),
        }
    }

    /// The rows so far, then how far the phase is and where it ends, in its own unit.
    fn reading(self, metrics: &Metrics) -> (u64, u64, u64) {
        let copied = metrics.copied_rows.get();
        match self {
            Self::Copying => (copied, copied, metrics.copy_estimate.get()),
            _ => (metrics.received_rows.get(), metrics.position.get(), metrics.end_lsn.get()),
        }
    }
}

struct Display {
    phase: Phase,
    bar: ProgressBar,
    began: Instant,
    first_rows: u64,
    origin: u64,
}

impl Display {
    fn new(phase: Phase, metrics: &Metrics, terminal: &MultiProgress) -> Self {
        let template = match phase {
            Phase::Streaming => "{spinner} {wide_msg}",
            _ => "[{bar:24}] {percent:>3}%  {eta} left  {wide_msg}",
        };
        let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
        let bar = ProgressBar::new(1).with_style(style.progress_chars("=> "));
        let bar = terminal.add(bar.with_finish(ProgressFinish::AndClear));
        let (first_rows, origin, _) = phase.reading(metrics);
        Self { phase, bar, began: Instant::now(), first_rows, origin }
    }

    /// Redraws, and returns the rows so far with their description.
    fn update(&self, metrics: &Metrics) -> (u64, String) {
        let (rows, done, end) = self.phase.reading(metrics);
        let rate = (rows - self.first_rows) as f64 / self.began.elapsed().as_secs_f64().max(0.1);
        let counts = format!("{} rows, {} rows/s", HumanCount(rows), HumanCount(rate as u64));
        let text = match self.phase {
            Phase::Copying => format!("copying: {counts}"),
            Phase::CatchingUp => format!("catching up: {counts}"),
            Phase::Streaming => format!(
                "streaming: {} rows, {} behind",
                HumanCount(rows),
                HumanBytes(metrics.lag_bytes.get())
            ),
        };
        self.bar.set_length(end.max(done).saturating_sub(self.origin).max(1));
        self.bar.set_position(done.saturating_sub(self.origin));
        self.bar.set_message(text.clone());
        (rows, text)
    }
}

/// Shows progress until the task is dropped.
pub fn show_progress(metrics: &Metrics, terminal: &MultiProgress) -> Task<()> {
    let (metrics, terminal) = (metrics.clone(), terminal.clone());
    Task::spawn(&Interrupt::default(), move |interrupt| {
        let (mut display, mut line, mut logged_rows) = (None, Every::new(BETWEEN_LINES), 0);
        loop {
            interrupt.sleep(REDRAW)?;
            let phase = Phase::of(&metrics);
            if phase != display.as_ref().map(|shown: &Display| shown.phase) {
                display = phase.map(|phase| Display::new(phase, &metrics, &terminal));
            }
            let Some((rows, text)) = display.as_ref().map(|shown| shown.update(&metrics)) else {
                continue;
            };
            if terminal.is_hidden()
                && line.is_due()
                && std::mem::replace(&mut logged_rows, rows) != rows
            {
                log::info!("{text}");
            }
        }
    })
}

/// What a run did, for its last lines.
pub fn summary(metrics: &Metrics, elapsed: Duration) -> String {
    let (rows, wire) = (metrics.row_bytes.get(), metrics.wire_bytes.get());
    let mut text = format!(
        "copied {} rows and applied {} rows of {} transactions in {:.1} s\n\
         {} of rows crossed the link as {}: {} saved",
        HumanCount(metrics.copied_rows.get()),
        HumanCount(metrics.applied_rows()),
        HumanCount(metrics.transactions.get()),
        elapsed.as_secs_f64(),
        HumanBytes(rows),
        HumanBytes(wire),
        HumanBytes(rows.saturating_sub(wire)),
    );
    for (counter, what) in [
        (&metrics.conflicts, "conflicts resolved"),
        (&metrics.missing_rows, "updates or deletes found no row"),
    ] {
        if counter.get() > 0 {
            text += &format!("\n{} {what}", HumanCount(counter.get()));
        }
    }
    text
}
