//! A subscription's prefetch, as its writers see it.

use std::sync::Arc;

use pgmi_core::model::budget::Budget;
use pgmi_core::model::error::Result;

use super::job::{JobSetup, ProbedTables};
use super::monitor;
use crate::pg::Task;
use crate::store::TargetSession;
use crate::target::feed::Feeds;
use crate::target::writer::Writer;
use crate::telemetry::Metrics;

/// Clones share it, and it ends with the last of them.
#[derive(Clone)]
pub struct Prefetcher {
    feeds: Feeds,
    bytes_per_writer: usize,
    /// `None` if the user has turned prefetch off.
    monitor: Option<Arc<Task<()>>>,
}

impl Prefetcher {
    pub fn start(
        session: &TargetSession,
        encoding: &str,
        budget: &Budget,
        metrics: &Metrics,
    ) -> Self {
        let feeds = Feeds::default();
        let setup = JobSetup {
            target: session.target.clone(),
            slot: session.slot.clone(),
            encoding: encoding.to_owned(),
            feeds: feeds.clone(),
            tables: ProbedTables::default(),
            metrics: metrics.clone(),
        };
        let most_jobs = budget.prefetch_jobs;
        let start = || {
            Task::spawn(&session.target.interrupt, move |own| monitor::run(&setup, most_jobs, &own))
        };
        Self {
            feeds,
            bytes_per_writer: budget.prefetch_bytes / budget.apply_jobs,
            monitor: (most_jobs > 0).then(start).map(Arc::new),
        }
    }

    /// From now on, it prefetches for this writer when that is worth it.
    pub fn serve(&self, mut writer: Writer) -> Result<Writer> {
        if self.monitor.is_some() {
            let pid = writer.connection()?.backend_pid();
            writer.pipeline().set_feed(self.feeds.open(pid, self.bytes_per_writer));
        }
        Ok(writer)
    }
}
