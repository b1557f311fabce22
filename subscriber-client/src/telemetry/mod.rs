//! What a person or a monitor sees: results, logs, progress bars and metrics.
//!
//! Results go to standard output through `say`, and all else to standard error. `Metrics` are counters that any thread
//! updates, and their clones share them. One thread draws the progress bars, and another serves the metrics over HTTP.
//! No result depends on any of this, though a copy's meter says which tables are small enough to finish together.

mod failpoint;
mod http;
mod metrics;
mod metrics_list;
mod moment;
mod observations;
mod output;
mod progress;
mod sync_meters;

use std::io::Write;

use indicatif::MultiProgress;
use log::{Level, LevelFilter};

use crate::pg::{label, read_only};

pub use self::failpoint::{crash_point, is_forced};
pub use self::http::serve_metrics;
pub use self::metrics::Metrics;
pub use self::metrics_list::{ListedMetrics, MetricsList};
pub use self::moment::Moment;
pub use self::observations::{Observations, SourceReading};
pub use self::output::{say, say_servers};
pub use self::progress::{show_progress, show_progress_of_move, summary};
pub use self::sync_meters::{Amount, SyncMeter};

/// Sends logs to standard error, above the progress bar if there is one.
pub fn start_logging() -> MultiProgress {
    let logger = env_logger::Builder::new()
        .filter_level(LevelFilter::Off)
        .filter_module("pgmi", LevelFilter::Info)
        .parse_env("PGMI_LOG")
        .format(|out, record| {
            let level = match record.level() {
                Level::Error => "error: ",
                Level::Warn => "warning: ",
                _ => "",
            };
            let message = read_only::adapt_fixes(record.args().to_string());
            writeln!(out, "{} {level}{}{message}", out.timestamp_seconds(), label::prefix())
        })
        .build();
    let terminal = MultiProgress::new();
    let filter = logger.filter();
    if indicatif_log_bridge::LogWrapper::new(terminal.clone(), logger).try_init().is_ok() {
        log::set_max_level(filter);
    }
    terminal
}
