//! Reading a subscription's status from both servers.

use pgmi_core::bind;
use pgmi_core::model::activity::{Activity, Retention};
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
use crate::source::fence::Fence;
use crate::source::{SlotUse, SourceInfo};
use crate::store::cutover::Phase;
use crate::store::queue::{self, Backlog};
use crate::store::{
    SubscriptionLock, SubscriptionRow, activity, drift, notes, prefetch_jobs, reverse, schema,
    table_sync, tables,
};
use crate::target::read_names;

/// The JSON of `--json`. Fields may be added, and none may go.
#[derive(Serialize)]
pub(super) struct Status {
    pub source: String,
    pub target: String,
    pub slot: String,
    pub publications: Vec<String>,
    pub running: bool,
    pub streaming: bool,
    pub lsn: Lsn,
    pub source_lsn: Option<Lsn>,
    pub lag_bytes: Option<u64>,
    pub lag_seconds: Option<f64>,
    pub stream_lag_seconds: Option<f64>,
    pub queue_bytes: u64,
    pub prefetch_jobs: u64,
    #[serde(flatten)]
    pub activity: Activity,
    #[serde(flatten)]
    pub retention: Retention,
    pub conflicts: u64,
    pub missing_rows: u64,
    /// Only under `--ddl`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ddl_statements: Option<u64>,
    /// Only under `--ddl`, once the schemas have been compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema_differences: Option<Vec<String>>,
    pub cutover: Option<Phase>,
    pub changed_after_cutover: bool,
    /// A rollback or a later cutover has put a fence on the target.
    pub target_is_fenced: bool,
    /// Only while there is a way back.
    pub reverse_retained_wal_bytes: Option<u64>,
    pub last_error: Option<String>,
    pub last_error_at: Option<String>,
    pub source_error: Option<String>,
    pub tables: Vec<TableStatus>,
}

#[derive(Serialize)]
pub(super) struct TableStatus {
    pub schema: String,
    pub name: String,
    /// Only if `--map` gives it another name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mapped_to: Option<TableName>,
    pub state: &'static str,
    pub copy_lsn: Option<Lsn>,
    pub note: Option<String>,
    /// Whether its note is of something that does not pass by itself.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_attention: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sync: Option<SyncProgress>,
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
        let needs_attention = record.is_published && !notes.is_empty();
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
            needs_attention,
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

/// If the source cannot tell its part, the status says why.
pub(super) fn read(endpoints: &Endpoints) -> Result<Status> {
    let mut target = endpoints.target.connect()?;
    let saved = SubscriptionRow::require(&mut target, &endpoints.slot)?;
    let running = SubscriptionLock::is_held_by_anyone(&mut target, &endpoints.slot)?;
    let (syncs, tables) = schema::read(&mut target, |target| {
        let syncs = Syncs::read(target, &endpoints.slot, running)?;
        TableStatus::all(target, &saved, &syncs).map(|tables| (syncs, tables))
    })?;
    let reported = match running {
        true => schema::read(&mut target, |target| activity::load(target, &endpoints.slot))?,
        false => None,
    };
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
        activity: reported.unwrap_or_default(),
        retention: Retention::default(),
        conflicts: saved.conflicts,
        missing_rows: saved.missing_rows,
        last_error: saved.last_error,
        last_error_at: saved.last_error_at,
        source_error: None,
    };
    let oldest = syncs.backlogs.into_values().min_by_key(|backlog| backlog.lsn);
    if status.cutover != Some(Phase::Finished) {
        // A client whose very first commit is still held up is behind since its start at least.
        let complete_at = match saved.source_time {
            None => activity::connected_at(&mut target, &endpoints.slot)?,
            known => known,
        };
        let asked = status.ask_source(endpoints, complete_at, oldest);
        status.source_error =
            asked.err().or(change.and_then(Result::err)).map(|error| error.to_string());
    }
    status.source = endpoints.source.to_string();
    Ok(status)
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
            "SELECT round(extract(epoch FROM now() - $1::timestamptz)::numeric, 3), \
             round(extract(epoch FROM now() - '2000-01-01 00:00+00')::numeric - $2::int8 / 1e6, 3)",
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
        self.retention = SlotUse::read(&mut source, &endpoints.slot)?.retention;
        Ok(())
    }
}
