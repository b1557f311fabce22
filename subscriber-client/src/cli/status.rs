//! `pgmi status`.

use indicatif::HumanBytes;
use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::name_map::NameMap;
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::progress::SyncProgress;
use pgmi_core::model::sql::{self, TableName};
use pgmi_core::tables::{CopyMethod, TableRecord, TableState, TargetNames};
use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::cutover::afterwards;
use crate::pg::{Connection, Endpoints};
use crate::source::SourceInfo;
use crate::source::fence::Fence;
use crate::store::cutover::Phase;
use crate::store::queue::{self, Backlog};
use crate::store::{
    SubscriptionLock, SubscriptionRow, drift, notes, prefetch_jobs, reverse, schema, table_sync,
    tables,
};
use crate::target::read_names;
use crate::telemetry::say;

const MAX_DIFFERENCES: usize = 10;

/// The JSON of `--json`. Fields may be added, and none may go.
#[derive(Serialize)]
struct Status {
    source: String,
    target: String,
    slot: String,
    publications: Vec<String>,
    running: bool,
    streaming: bool,
    lsn: Lsn,
    source_lsn: Option<Lsn>,
    lag_bytes: Option<u64>,
    lag_seconds: Option<f64>,
    stream_lag_seconds: Option<f64>,
    queue_bytes: u64,
    prefetch_jobs: u64,
    retained_wal_bytes: Option<u64>,
    conflicts: u64,
    missing_rows: u64,
    /// Only under `--ddl`.
    #[serde(skip_serializing_if = "Option::is_none")]
    ddl_statements: Option<u64>,
    /// Only under `--ddl`, once the schemas have been compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    schema_differences: Option<Vec<String>>,
    cutover: Option<Phase>,
    changed_after_cutover: bool,
    /// A rollback or a later cutover has put a fence on the target.
    target_is_fenced: bool,
    /// Only while there is a way back.
    reverse_retained_wal_bytes: Option<u64>,
    last_error: Option<String>,
    last_error_at: Option<String>,
    source_error: Option<String>,
    tables: Vec<TableStatus>,
}

#[derive(Serialize)]
struct TableStatus {
    schema: String,
    name: String,
    /// Only if `--map` gives it another name.
    #[serde(skip_serializing_if = "Option::is_none")]
    mapped_to: Option<TableName>,
    state: &'static str,
    copy_lsn: Option<Lsn>,
    note: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sync: Option<SyncProgress>,
}

/// What the target has of the tables that are being synced.
#[derive(Default)]
struct Syncs {
    progress: FxHashMap<SourceOid, SyncProgress>,
    backlogs: FxHashMap<SourceOid, Backlog>,
}

impl Syncs {
    fn read(target: &mut Connection, slot: &str, is_running: bool) -> Result<Self> {
        let mut progress = table_sync::progress(target, slot)?;
        for progress in progress.values_mut().filter(|_| !is_running) {
            (progress.rows_per_second, progress.seconds_left) = (None, None);
        }
        Ok(Self { progress, backlogs: queue::backlogs(target, slot)? })
    }

    fn has_not_begun(&self, table: SourceOid) -> bool {
        !self.progress.contains_key(&table)
    }

    fn of(&self, record: &TableRecord) -> Option<SyncProgress> {
        if !record.awaits_copy() {
            return None;
        }
        let progress = self.progress.get(&record.oid()).filter(|_| record.is_syncing());
        let queue_bytes = self.backlogs.get(&record.oid()).map_or(0, |backlog| backlog.bytes);
        Some(SyncProgress { queue_bytes, ..progress.cloned().unwrap_or_default() })
    }
}

impl TableStatus {
    fn of(
        record: &TableRecord,
        (names, map): (&TargetNames, &NameMap),
        syncs: &Syncs,
        skipped: Option<&String>,
    ) -> Self {
        let state = match record.state() {
            _ if !record.is_published => "unpublished",
            TableState::New | TableState::Stale { .. } => "waiting",
            TableState::Copying { .. } if syncs.has_not_begun(record.oid()) => "waiting",
            TableState::Copying { .. } => "copying",
            TableState::Streaming { .. } => "streaming",
        };
        let name = &record.name;
        let mapped = map.apply(&record.name);
        let mut notes = Vec::new();
        match record.target.filter(|_| record.is_published).map(|target| names.name_of(target)) {
            Some(None) => notes.push("its target table was dropped".to_owned()),
            Some(Some(other)) if *other != *mapped => {
                notes.push(format!("its rows go to the target's {other}"))
            }
            _ => {}
        }
        notes.extend(skipped.map(|note| {
            format!("{note}; to repair it: pgmi verify --repair {}", sql::shell_word(name))
        }));
        if let Some(gap) = record.state().possible_gap().filter(|_| record.is_published) {
            notes.push(format!("{gap}, and is not yet compared with the source"));
        }
        if let Some(CopyMethod::InPlace(gap)) =
            record.state().copy_method().filter(|_| record.is_published)
        {
            notes.push(format!(
                "{gap}; readers see its old rows, and its changes are late until it is copied again"
            ));
        }
        let note = if notes.is_empty() { None } else { Some(notes.join("; ")) };
        Self {
            schema: name.schema.clone(),
            name: name.name.clone(),
            mapped_to: Some(mapped.into_owned()).filter(|mapped| mapped != name),
            state,
            copy_lsn: record.state().copy_lsn(),
            note,
            sync: syncs.of(record),
        }
    }

    /// One for each name. A table that has left is not shown if another has its name.
    fn all(target: &mut Connection, saved: &SubscriptionRow, syncs: &Syncs) -> Result<Vec<Self>> {
        let mut records = tables::load(target, &saved.slot)?;
        records.dedup_by(|next, kept| {
            let is_same = next.name == kept.name;
            if is_same && next.is_published {
                std::mem::swap(next, kept);
            }
            is_same
        });
        let targets: Vec<TargetOid> = records.iter().filter_map(|record| record.target).collect();
        let names = read_names(target, std::iter::empty(), &targets)?;
        let notes = notes::load(target, &saved.slot)?;
        Ok(records
            .iter()
            .map(|record| {
                Self::of(record, (&names, &saved.options.map), syncs, notes.get(&record.oid()))
            })
            .collect())
    }
}

/// Fails only after printing what the target knows, if the source cannot tell the rest.
pub fn status(endpoints: &Endpoints, json: bool) -> Result<bool> {
    let mut target = endpoints.target.connect()?;
    let saved = SubscriptionRow::require(&mut target, &endpoints.slot)?;
    let running = SubscriptionLock::is_held_by_anyone(&mut target, &endpoints.slot)?;
    let (syncs, tables) = schema::read(&mut target, |target| {
        let syncs = Syncs::read(target, &endpoints.slot, running)?;
        TableStatus::all(target, &saved, &syncs).map(|tables| (syncs, tables))
    })?;
    let change = (saved.cutover == Some(Phase::Complete) && !running)
        .then(|| afterwards::change_since_cutover(endpoints, &saved, &mut target));
    let mut status = Status {
        source: String::new(),
        target: endpoints.target.to_string(),
        target_is_fenced: Fence::is_any_up(&mut target)?,
        reverse_retained_wal_bytes: reverse::retained_wal(&saved.slot, &mut target)?,
        running,
        tables,
        stream_lag_seconds: None,
        prefetch_jobs: prefetch_jobs::count(&mut target, &endpoints.slot)?,
        queue_bytes: syncs.backlogs.values().map(|backlog| backlog.bytes).sum(),
        ddl_statements: saved.options.ddl.then_some(saved.ddl_statements),
        schema_differences: drift::load(&mut target, &endpoints.slot)?
            .filter(|_| saved.options.ddl),
        cutover: saved.cutover,
        changed_after_cutover: saved.cutover_lsn.is_some()
            && saved.last_change_lsn > saved.cutover_lsn
            || matches!(change, Some(Ok(Some(_)))),
        slot: saved.slot,
        publications: saved.options.publications,
        streaming: false,
        lsn: saved.applied_lsn,
        source_lsn: None,
        lag_bytes: None,
        lag_seconds: None,
        retained_wal_bytes: None,
        conflicts: saved.conflicts,
        missing_rows: saved.missing_rows,
        last_error: saved.last_error,
        last_error_at: saved.last_error_at,
        source_error: None,
    };
    let oldest = syncs.backlogs.into_values().min_by_key(|backlog| backlog.lsn);
    if status.cutover != Some(Phase::Finished) {
        let asked = status.ask_source(endpoints, saved.source_time, oldest);
        status.source_error =
            asked.err().or(change.and_then(Result::err)).map(|error| error.to_string());
    }
    status.source = endpoints.source.to_string();
    if json {
        say(serde_json::to_string_pretty(&status).map_err(Error::unexpected)?);
    } else {
        status.print();
    }
    Ok(status.source_error.is_none())
}

impl Status {
    /// `queued` has the oldest change in the queue, which counts as not applied.
    fn ask_source(
        &mut self,
        endpoints: &Endpoints,
        complete_at: Option<String>,
        queued: Option<Backlog>,
    ) -> Result<()> {
        let mut source = endpoints.source.connect()?;
        let info = SourceInfo::read(&mut source, &endpoints.slot)?;
        let applied = queued.map_or(self.lsn, |queued| queued.lsn.min(self.lsn));
        (self.source_lsn, self.lag_bytes) =
            (Some(info.wal_end), Some(info.wal_end.0.saturating_sub(applied.0)));
        let ages = source.query(bind!(
            "SELECT round(extract(epoch FROM now() - $1::timestamptz), 3), \
             round(extract(epoch FROM now() - '2000-01-01 00:00+00') - $2::int8 / 1e6, 3)",
            complete_at,
            queued.map(|queued| queued.time)
        ))?;
        let [of_stream, of_queue] =
            [0, 1].map(|at| ages.get::<f64>(at).ok().map(|seconds| seconds.max(0.0)));
        self.stream_lag_seconds = if info.wal_end <= self.lsn { Some(0.0) } else { of_stream };
        self.lag_seconds = self.stream_lag_seconds.into_iter().chain(of_queue).reduce(f64::max);
        let lost = || {
            Error::stop(
                format!("slot {} is gone or invalidated", endpoints.slot),
                "pgmi resync --all",
            )
        };
        let slot = info.slot.filter(|slot| !slot.is_invalid).ok_or_else(lost)?;
        self.streaming = self.running && slot.active_pid.is_some();
        self.retained_wal_bytes =
            slot.restart.map(|restart| info.wal_end.0.saturating_sub(restart.0));
        Ok(())
    }

    fn describe(&self, phase: Phase) -> String {
        const IF_KILLED: &str = "if it was killed, run it again, or pgmi cutover --abort";
        let Self { source, target, .. } = self;
        match phase {
            Phase::Complete | Phase::Finished if self.target_is_fenced => {
                format!(
                    "finished, and a rollback or a later cutover has since made {target} read-only"
                )
            }
            Phase::Complete if self.changed_after_cutover => {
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
            Phase::ReversePreparing => {
                "this is the way back from one that has not finished".to_owned()
            }
            Phase::ReverseReady => "this is the way back, and has not run yet".to_owned(),
        }
    }

    fn print(&self) {
        let bytes =
            |bytes: Option<u64>| bytes.map_or("unknown".to_owned(), |b| HumanBytes(b).to_string());
        let line = |label: &str, text: &str| say(format!("{label:<14}{text}"));
        line("source", &self.source);
        line("target", &self.target);
        line("slot", &self.slot);
        line("publications", &sql::list(&self.publications));
        line("client", if self.running { "running" } else { "not running" });
        line("position", &self.lsn.to_string());
        let seconds = self.lag_seconds.map(|seconds| format!(", {seconds:.1} seconds"));
        line("lag", &(bytes(self.lag_bytes) + &seconds.unwrap_or_default()));
        if self.queue_bytes > 0 {
            let others = self
                .stream_lag_seconds
                .map(|seconds| format!("; streaming tables are {seconds:.1} seconds behind"));
            line("queue", &(bytes(Some(self.queue_bytes)) + &others.unwrap_or_default()));
        }
        if self.prefetch_jobs > 0 {
            line(
                "prefetch",
                &format!(
                    "{} connection(s) read ahead, since the target waits for its disk",
                    self.prefetch_jobs
                ),
            );
        }
        line("retained WAL", &bytes(self.retained_wal_bytes));
        line(
            "conflicts",
            &format!("{} resolved, {} rows not found", self.conflicts, self.missing_rows),
        );
        self.ddl_statements
            .iter()
            .for_each(|count| line("DDL", &format!("{count} statement(s) applied")));
        let differences = self.schema_differences.as_deref().unwrap_or_default();
        differences
            .iter()
            .take(MAX_DIFFERENCES)
            .for_each(|difference| line("schema drift", difference));
        if differences.len() > MAX_DIFFERENCES {
            line(
                "schema drift",
                &format!(
                    "and {} more, which pgmi verify lists",
                    differences.len() - MAX_DIFFERENCES
                ),
            );
        }
        self.cutover.iter().for_each(|&phase| line("cutover", &self.describe(phase)));
        if let Some(retained) = self.reverse_retained_wal_bytes {
            let slot = reverse::name(&self.slot);
            line(
                "way back",
                &format!("slot {slot} keeps {} of WAL on {}", HumanBytes(retained), self.target),
            );
        }
        let failure = self.last_error.as_ref().zip(self.last_error_at.as_ref());
        line(
            "last error",
            &failure.map_or("none".to_owned(), |(error, at)| format!("at {at}: {error}")),
        );
        self.source_error.iter().for_each(|error| line("source error", error));
        say("tables");
        for TableStatus { schema, name, mapped_to, state, note, sync, .. } in &self.tables {
            let notes = sync.iter().map(SyncProgress::to_string).chain(note.clone());
            let note = sql::join(notes.map(|note| format!(" ({note})")), "");
            let mapped = mapped_to.as_ref().map(|name| format!(" as {name}")).unwrap_or_default();
            say(format!(
                "  {state:<12}{}.{}{mapped}{note}",
                sql::pretty(schema),
                sql::pretty(name)
            ));
        }
    }
}
