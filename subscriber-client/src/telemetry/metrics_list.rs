//! The metrics of all the subscriptions of one process.

use std::sync::{Arc, Mutex};

use super::metrics::Metrics;
use crate::pg::lock;

#[derive(Clone)]
pub struct ListedMetrics {
    pub slot: String,
    pub database: String,
    pub metrics: Metrics,
}

/// Clones share one list.
#[derive(Clone, Default)]
pub struct MetricsList(Arc<Mutex<Vec<ListedMetrics>>>);

impl MetricsList {
    pub fn set(&self, all: Vec<ListedMetrics>) {
        *lock(&self.0) = all;
    }

    pub fn get(&self) -> Vec<ListedMetrics> {
        lock(&self.0).clone()
    }

    pub(super) fn is_healthy(&self) -> bool {
        let all = self.get();
        !all.is_empty() && all.iter().all(|own| own.metrics.healthy.get() == 1)
    }

    /// As OpenMetrics text.
    pub(super) fn encode(&self) -> String {
        let encode = |ListedMetrics { slot, metrics, .. }: ListedMetrics| {
            metrics.renew_lag();
            let mut text = String::new();
            let _ = prometheus_client::encoding::text::encode_registry(
                &mut text,
                &metrics.registry(&slot),
            );
            text
        };
        merge(&self.get().into_iter().map(encode).collect::<String>())
    }
}

/// The format wants all samples of a family under one heading.
fn merge(text: &str) -> String {
    let mut families: Vec<(&str, String)> = Vec::new();
    let mut current = 0;
    let mut is_first = true;
    for line in text.split_inclusive('\n') {
        if line.starts_with("# HELP ") {
            let known = families.iter().position(|(heading, _)| *heading == line);
            is_first = known.is_none();
            current = known.unwrap_or(families.len());
            families.extend(is_first.then(|| (line, String::new())));
        }
        if let Some((_, family)) =
            families.get_mut(current).filter(|_| is_first || !line.starts_with('#'))
        {
            family.push_str(line);
        }
    }
    families.into_iter().map(|(_, family)| family).chain(["# EOF\n".to_owned()]).collect()
}
