//! The status in words.

use std::time::Duration;

use indicatif::{HumanBytes, HumanDuration};
use pgmi_core::model::activity::Pace;
use pgmi_core::model::progress::SyncProgress;
use pgmi_core::model::sql;

use super::reading::{Status, TableStatus};
use crate::store::cutover::Phase;
use crate::store::reverse;

const MAX_DIFFERENCES: usize = 10;

pub(super) fn lines(status: &Status) -> Vec<String> {
    let mut lines = Vec::new();
    let mut line = |label: &str, text: &str| lines.push(format!("{label:<14}{text}"));
    line("source", &status.source);
    line("target", &status.target);
    line("slot", &status.slot);
    line("publications", &sql::list(&status.publications));
    line("client", if status.running { "running" } else { "not running" });
    line("position", &status.lsn.to_string());
    let bytes =
        status.lag_bytes.map_or("unknown".to_owned(), |bytes| HumanBytes(bytes).to_string());
    let seconds = status.lag_seconds.map(|seconds| format!(", {seconds:.1} seconds"));
    line("lag", &(bytes + &seconds.unwrap_or_default()));
    status.activity.waiting_for.iter().for_each(|wait| line("waiting for", &wait.to_string()));
    let Pace { written_bytes_per_second, applied_bytes_per_second, seconds_to_catch_up, .. } =
        status.activity.pace;
    if let Some((written, applied)) = written_bytes_per_second.zip(applied_bytes_per_second) {
        let [written, applied] = [written, applied].map(HumanBytes);
        line(
            "rates",
            &format!("the source writes {written}/s of WAL, and the target applies {applied}/s"),
        );
        let outlook = match seconds_to_catch_up {
            Some(0) => "the stream keeps up".to_owned(),
            Some(seconds) => {
                format!("caught up in about {}", HumanDuration(Duration::from_secs(seconds)))
            }
            None => "falling behind".to_owned(),
        };
        line("outlook", &outlook);
    }
    if status.queue_bytes > 0 {
        let others = status
            .stream_lag_seconds
            .map(|seconds| format!("; streaming tables are {seconds:.1} seconds behind"));
        line("queue", &format!("{}{}", HumanBytes(status.queue_bytes), others.unwrap_or_default()));
    }
    if status.prefetch_jobs > 0 {
        let jobs = status.prefetch_jobs;
        line(
            "prefetch",
            &format!("{jobs} connection(s) read ahead, since the target waits for its disk"),
        );
    }
    line("retained WAL", &status.retention.to_string());
    if let Some(holder) = &status.retention.slot_held_by {
        line("held back by", &format!("an open transaction on the source: {holder}"));
    }
    line(
        "conflicts",
        &format!("{} resolved, {} rows not found", status.conflicts, status.missing_rows),
    );
    status
        .ddl_statements
        .iter()
        .for_each(|count| line("DDL", &format!("{count} statement(s) applied")));
    let differences = status.schema_differences.as_deref().unwrap_or_default();
    differences
        .iter()
        .take(MAX_DIFFERENCES)
        .for_each(|difference| line("schema drift", difference));
    if differences.len() > MAX_DIFFERENCES {
        line(
            "schema drift",
            &format!("and {} more, which pgmi verify lists", differences.len() - MAX_DIFFERENCES),
        );
    }
    status.cutover.iter().for_each(|&phase| line("cutover", &describe(status, phase)));
    if let Some(retained) = status.reverse_retained_wal_bytes {
        let slot = reverse::name(&status.slot);
        line(
            "way back",
            &format!("slot {slot} keeps {} of WAL on {}", HumanBytes(retained), status.target),
        );
    }
    let failure = status.last_error.as_ref().zip(status.last_error_at.as_ref());
    line(
        "last error",
        &failure.map_or("none".to_owned(), |(error, at)| format!("at {at}: {error}")),
    );
    status.source_error.iter().for_each(|error| line("source error", error));
    lines.push("tables".to_owned());
    lines.extend(status.tables.iter().map(line_of_table));
    lines
}

pub(super) fn line_of_table(table: &TableStatus) -> String {
    let TableStatus { schema, name, mapped_to, state, note, sync, .. } = table;
    let notes = sync.iter().map(SyncProgress::to_string).chain(note.clone());
    let note = sql::join(notes.map(|note| format!(" ({note})")), "");
    let mapped = mapped_to.as_ref().map(|name| format!(" as {name}")).unwrap_or_default();
    format!("  {state:<12}{}.{}{mapped}{note}", sql::pretty(schema), sql::pretty(name))
}

/// What `--check` finds, a line each.
pub(super) fn problems(status: &Status, max_lag: Duration) -> Vec<String> {
    let mut problems = Vec::new();
    if !status.running {
        let cause = status.last_error.as_ref().map(|error| format!("; its last error: {error}"));
        problems.push(format!("no client is running{}", cause.unwrap_or_default()));
    }
    problems.extend(status.source_error.clone());
    if let Some(lag) = status.lag_seconds.filter(|&lag| lag > max_lag.as_secs_f64()) {
        let cause =
            status.activity.waiting_for.as_ref().map(|wait| format!("; apply waits for {wait}"));
        let limit = humantime::format_duration(max_lag);
        problems.push(format!(
            "the lag of {lag:.1} seconds is over {limit}{}",
            cause.unwrap_or_default()
        ));
    }
    if status.retention.is_near_limit() {
        let holder = status
            .retention
            .slot_held_by
            .as_ref()
            .map(|holder| format!("; it is held back by {holder}"));
        problems.push(format!(
            "the slot is near its limit: it keeps {}{}",
            status.retention,
            holder.unwrap_or_default()
        ));
    }
    for TableStatus { schema, name, note, .. } in
        status.tables.iter().filter(|table| table.needs_attention)
    {
        let note = note.as_deref().unwrap_or_default();
        problems.push(format!(
            "{}.{} needs attention: {note}",
            sql::pretty(schema),
            sql::pretty(name)
        ));
    }
    problems.iter().map(|problem| sql::join(problem.lines().map(str::trim), " ")).collect()
}

fn describe(status: &Status, phase: Phase) -> String {
    const IF_KILLED: &str = "if it was killed, run it again, or pgmi cutover --abort";
    let Status { source, target, .. } = status;
    match phase {
        Phase::Complete | Phase::Finished if status.target_is_fenced => {
            format!("finished, and a rollback or a later cutover has since made {target} read-only")
        }
        Phase::Complete if status.changed_after_cutover => {
            format!(
                "complete, but the source has changed since; the target is the primary, at {target}"
            )
        }
        Phase::Complete => {
            format!("complete, with no fence; the target is the primary, at {target}")
        }
        Phase::Finished => format!("finished; the target is the primary, at {target}"),
        Phase::Preparing => format!("preparing; {IF_KILLED}"),
        Phase::Fenced => format!("writes are blocked on {source}; {IF_KILLED}"),
        Phase::ReversePreparing => "this is the way back from one that has not finished".to_owned(),
        Phase::ReverseReady => "this is the way back, and has not run yet".to_owned(),
    }
}
