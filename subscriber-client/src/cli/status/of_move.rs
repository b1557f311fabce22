//! The status of a whole server's move: a line for each database, and what needs attention.

use std::time::Duration;

use indicatif::HumanBytes;
use pgmi_core::model::error::Result;
use pgmi_core::model::server_move::MoveOutcome;
use pgmi_core::model::sql::{self, pretty};
use serde::Serialize;

use super::reading::{self, Status};
use super::text;
use crate::cutover::Part;
use crate::server::Move;
use crate::store::cutover::Phase;
use crate::store::moves::MoveLock;

/// The JSON of `--json`. Fields may be added, and none may go.
#[derive(Serialize)]
pub(super) struct MoveStatus {
    source: String,
    target: String,
    pub slot: String,
    running: bool,
    /// The source is the new server, after a cutover.
    is_way_back: bool,
    outcome: Option<MoveOutcome>,
    /// The largest of any database.
    pub lag_seconds: Option<f64>,
    pub source_error: Option<String>,
    waiting_databases: Vec<String>,
    databases: Vec<DatabaseStatus>,
}

#[derive(Serialize)]
struct DatabaseStatus {
    database: String,
    #[serde(flatten)]
    status: Status,
}

impl MoveStatus {
    pub fn read(
        moved: &Move,
        (started, waiting): (&[Part], &[Part]),
        source_error: Option<String>,
    ) -> Result<Self> {
        let name = |part: &Part| moved.name_of(part);
        let read = |part: &Part| {
            Ok(DatabaseStatus { database: name(part), status: part.run(reading::read)? })
        };
        let databases: Vec<DatabaseStatus> = started.iter().map(read).collect::<Result<_>>()?;
        let all = || databases.iter().map(|own| &own.status);
        let newcomers = moved.newcomers();
        let source_error = source_error
            .or(newcomers.as_ref().err().map(ToString::to_string))
            .or(all().find_map(|own| own.source_error.clone()));
        Ok(Self {
            running: MoveLock::Client
                .is_held(&mut moved.homes.target.connect()?, &moved.row.slot)?,
            source: moved.homes.source.host_and_port(),
            target: moved.homes.target.host_and_port(),
            slot: moved.row.slot.clone(),
            is_way_back: moved.is_way_back(),
            outcome: moved.row.outcome,
            lag_seconds: all().filter_map(|own| own.lag_seconds).reduce(f64::max),
            source_error,
            waiting_databases: waiting
                .iter()
                .map(name)
                .chain(newcomers.unwrap_or_default())
                .collect(),
            databases,
        })
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let mut line = |label: &str, text: &str| lines.push(format!("{label:<14}{text}"));
        line("source", &self.source);
        line("target", &self.target);
        line(
            "move",
            &format!(
                "{}{}",
                self.slot,
                if self.is_way_back { ", the way back from a cutover" } else { "" }
            ),
        );
        line("client", if self.running { "running" } else { "not running" });

        let primary = match self.outcome {
            None => self.source.clone(),
            Some(MoveOutcome::Dropped) => {
                format!("{}; pgmi drop has begun to remove the move", self.source)
            }
            Some(_) => self.target.clone(),
        };
        line("primary", &primary);
        let mut phases = self.databases.iter().filter_map(|own| own.status.cutover);
        if phases.any(|phase| matches!(phase, Phase::Preparing | Phase::Fenced)) {
            line(
                "cutover",
                match self.outcome {
                    Some(_) => "decided, but not finished; if it was killed, run it again",
                    None => "has begun; if it was killed, run it again, or pgmi cutover --abort",
                },
            );
        }
        let retained =
            self.databases.iter().filter_map(|own| own.status.retention.retained_wal_bytes).max();
        retained.iter().for_each(|&bytes| line("retained WAL", &HumanBytes(bytes).to_string()));
        self.source_error.iter().for_each(|error| line("source error", error));
        lines.push("databases".to_owned());
        lines.extend(self.databases.iter().flat_map(DatabaseStatus::lines));
        lines.extend(
            self.waiting_databases
                .iter()
                .map(|name| format!("  {:<12}{}", "waiting", pretty(name))),
        );
        lines
    }

    pub fn problems(&self, max_lag: Duration) -> Vec<String> {
        let of_database = |own: &DatabaseStatus| -> Vec<String> {
            let problems = text::problems(&own.status, max_lag).into_iter();
            problems
                .map(|problem| format!("database {}: {problem}", pretty(&own.database)))
                .collect()
        };
        let waiting = self
            .waiting_databases
            .iter()
            .map(|name| format!("database {} has not begun to move", pretty(name)));
        self.databases.iter().flat_map(of_database).chain(waiting).collect()
    }
}

impl DatabaseStatus {
    /// Its own line, and one for each thing that is not simply streaming.
    fn lines(&self) -> Vec<String> {
        let status = &self.status;
        let is_copying =
            status.tables.iter().any(|table| ["waiting", "copying"].contains(&table.state));
        let state = match () {
            () if status.cutover.is_some_and(|phase| phase.is_finished()) => "finished",
            () if !status.running => "stopped",
            () if is_copying => "copying",
            () => "streaming",
        };
        let tables = status.tables.iter().filter(|table| table.state != "unpublished");
        let lag = status
            .lag_seconds
            .map(|seconds| format!(", {seconds:.1} seconds behind"))
            .unwrap_or_default();
        let own = format!(
            "  {state:<12}{} ({} table(s){lag})",
            pretty(&self.database),
            tables.clone().count()
        );
        let waits = status.activity.waiting_for.iter().map(|wait| format!("  waiting for {wait}"));
        let errors = status
            .last_error
            .iter()
            .map(|error| format!("  last error: {}", sql::join(error.lines(), "\n    ")));
        let drift = status
            .schema_differences
            .iter()
            .flatten()
            .take(1)
            .map(|first| format!("  schema drift: {first}"));
        let notable = tables
            .filter(|table| table.state == "copying" || table.note.is_some())
            .map(text::line_of_table);
        [own]
            .into_iter()
            .chain(waits.chain(errors).chain(drift).chain(notable).map(|line| format!("  {line}")))
            .collect()
    }
}
