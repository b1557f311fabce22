//! Prints the plan of the first copy, for `pgmi check`.

use indicatif::{HumanBytes, HumanCount};
use pgmi_core::model::error::Result;
use pgmi_core::model::sql;

use crate::preflight::{CopyPlan, LinkSpeed, Timing};
use crate::telemetry::say;

const LARGEST_TABLES: usize = 5;

fn line(label: &str, text: impl AsRef<str>) {
    say(format!("  {label:<13}{}", text.as_ref().replace('\n', "\n               ")));
}

/// A run needs no plan, so one that cannot be made is no failure.
pub fn print(plan: Result<Option<CopyPlan>>) {
    let plan = match plan {
        Ok(Some(plan)) => plan,
        Ok(None) => return say("plan: no table has to be copied"),
        Err(error) => return say(format!("plan: the tables could not be measured: {error}")),
    };
    let rows = HumanCount(plan.tables.iter().map(|(_, amount)| amount.rows).sum());
    let bytes: u64 = plan.tables.iter().map(|(_, amount)| amount.bytes).sum();
    say("plan:");
    line(
        "to copy",
        format!("{} table(s), about {rows} rows, {}", plan.tables.len(), HumanBytes(bytes)),
    );
    if !plan.locked.is_empty() {
        line("not counted", format!("{}, locked on the source", sql::list(&plan.locked)));
    }
    let largest = plan.tables.iter().take(LARGEST_TABLES).map(|(name, amount)| {
        format!("{name}: about {} rows, {}", HumanCount(amount.rows), HumanBytes(amount.bytes))
    });
    line("largest", sql::join(largest, "\n"));
    let wal = &plan.wal;
    let average = wal.average.map(|rate| format!(", and {}/s on average", HumanBytes(rate)));
    line(
        "source's WAL",
        format!(
            "{}/s in the last {:.1} s{}",
            HumanBytes(wal.now),
            wal.measured_seconds,
            average.unwrap_or_default()
        ),
    );
    line("source link", describe(plan.source_link));
    line("target link", describe(plan.target_link));
    line(
        "connections",
        format!(
            "up to {} to the source and {} to the target, with {} copy job(s); prefetch adds spare ones",
            plan.source_connections, plan.target_connections, plan.jobs
        ),
    );
    let queue = plan.timing.iter().map(|timing| {
        let bytes = wal.now.max(wal.average.unwrap_or(0)) as f64 * timing.forecast.high;
        format!(", and up to {} for changes that wait during the copy", HumanBytes(bytes as u64))
    });
    line(
        "disk",
        format!(
            "about {} on the target with the indexes{}",
            HumanBytes(bytes + plan.index_bytes),
            sql::join(queue, "")
        ),
    );
    match &plan.timing {
        Ok(Timing { forecast, wire_bytes, sampled_bytes }) => {
            line("to transfer", format!("about {} from the source", HumanBytes(*wire_bytes)));
            line("time", forecast.to_string());
            line(
                "method",
                format!(
                    "pgmi timed both links, read {} of the largest tables, loaded that into a temporary\n\
                     table on the target, and built an index there. It scaled these times to the tables' sizes.\n\
                     A busy server, a slow disk, triggers or indexes other than B-trees can make the copy slower.",
                    HumanBytes(*sampled_bytes)
                ),
            );
        }
        Err(error) => line("time", format!("unknown, since a trial failed: {error}")),
    }
}

fn describe(link: LinkSpeed) -> String {
    let round_trip = match link.round_trip.as_millis() {
        0 => "under 1".to_owned(),
        milliseconds => milliseconds.to_string(),
    };
    format!(
        "{}/s over one connection, and {round_trip} ms for a round trip",
        HumanBytes(link.bytes_per_second as u64)
    )
}
