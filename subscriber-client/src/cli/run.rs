//! `pgmi run`.

use std::time::Instant;

use indicatif::MultiProgress;
use pgmi_core::model::budget::Budget;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::{DEFAULT_RETRY, RunOptions, SubscriptionOptions};

use super::arguments::Run;
use crate::pg::Endpoints;
use crate::subscription::{Role, Subscription};
use crate::telemetry::{Metrics, say, serve_metrics, show_progress, summary};

pub fn run(endpoints: Endpoints, arguments: &Run, terminal: &MultiProgress) -> Result<bool> {
    let options = RunOptions {
        subscription: SubscriptionOptions {
            on_conflict: arguments.on_conflict.into(),
            copy_jobs: arguments.copy_jobs.map(usize::from),
            no_read_ahead: arguments.no_read_ahead,
            ..arguments.scope.options()?
        },
        until: arguments.until,
        retry_for: arguments.retry_for.or(arguments.until.map(|_| DEFAULT_RETRY)),
        compression: arguments.compression,
        budget: Budget {
            apply_jobs: arguments.scope.apply_jobs.into(),
            prefetch_jobs: arguments
                .prefetch_jobs
                .map_or(Budget::default().prefetch_jobs, usize::from),
            ..Budget::default()
        },
        spool_dir: arguments.spool_dir.clone(),
    };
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
