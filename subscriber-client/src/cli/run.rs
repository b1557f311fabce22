//! `pgmi run`.

use std::time::Instant;

use indicatif::MultiProgress;
use pgmi_core::model::error::{Error, Result};

use super::run_arguments::{Run, StreamArguments};
use crate::pg::Endpoints;
use crate::subscription::{Role, Subscription};
use crate::telemetry::{
    ListedMetrics, Metrics, MetricsList, say, serve_metrics, show_progress, summary,
};

pub fn run(endpoints: Endpoints, arguments: &Run, terminal: &MultiProgress) -> Result<bool> {
    let options = arguments.options()?;
    let metrics = Metrics::default();
    let list = MetricsList::default();
    list.set(vec![ListedMetrics {
        slot: endpoints.slot.clone(),
        database: String::new(),
        metrics: metrics.clone(),
    }]);
    replicate(&arguments.stream, &list, || {
        let _progress = show_progress(&metrics, terminal);
        Subscription::new(Role::Client, endpoints, options, &metrics, None)?.run()
    })
}

/// Serves the metrics while `work` replicates, and says how that has ended.
pub fn replicate(
    arguments: &StreamArguments,
    metrics: &MetricsList,
    work: impl FnOnce() -> Result<()>,
) -> Result<bool> {
    let began = Instant::now();
    if let Some(address) = &arguments.metrics {
        serve_metrics(address, metrics)?;
    }
    let outcome = work();
    if outcome.as_ref().err().is_none_or(Error::is_interrupted) {
        say(summary(metrics, began.elapsed()));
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
