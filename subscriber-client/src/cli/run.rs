//! `pgmi run`.

use std::time::Instant;

use indicatif::MultiProgress;

use pgmi_core::model::error::{Error, Result};

use super::arguments::Run;
use crate::pg::Endpoints;
use crate::subscription::{Role, Subscription};
use crate::telemetry::{Metrics, say, serve_metrics, show_progress, summary};

pub fn run(endpoints: Endpoints, arguments: &Run, terminal: &MultiProgress) -> Result<bool> {
    let options = arguments.options()?;
    let metrics = Metrics::default();
    let began = Instant::now();
    if let Some(address) = &arguments.metrics {
        serve_metrics(address, &endpoints.slot, &metrics)?;
    }
    let progress = show_progress(&metrics, terminal);
    let outcome = Subscription::new(Role::Client, endpoints, options, &metrics, None)?.run();
    drop(progress);
    if outcome.as_ref().err().is_none_or(Error::is_interrupted) {
        say(summary(&metrics, began.elapsed()));
    }
    match outcome {
        Err(error) if error.is_interrupted() && arguments.until.is_some() => Err(Error::fatal(
            "interrupted before --until was reached; the same command goes on from here",
        )),
        Err(error) if error.is_interrupted() => {
            log::info!("stopped; the same command goes on from here");
            Ok(true)
        }
        outcome => outcome.map(|()| true),
    }
}
