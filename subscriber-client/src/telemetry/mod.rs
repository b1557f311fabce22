//! What a person or a monitor sees: logs, progress and metrics.

pub mod failpoint;
mod http;
mod metrics;
mod progress;
mod sync_meters;

use std::io::Write;

pub use http::serve_metrics;
use indicatif::MultiProgress;
use log::{Level, LevelFilter};
pub use metrics::{Metrics, Moment};
pub use progress::{show_progress, summary};
pub use sync_meters::{Amount, SyncMeter};

use crate::model::read_only;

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
            writeln!(out, "{} {level}{message}", out.timestamp_seconds())
        })
        .build();
    let (terminal, filter) = (MultiProgress::new(), logger.filter());
    if indicatif_log_bridge::LogWrapper::new(terminal.clone(), logger).try_init().is_ok() {
        log::set_max_level(filter);
    }
    terminal
}
