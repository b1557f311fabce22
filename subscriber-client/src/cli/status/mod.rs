//! `pgmi status`: once, as a check for a monitor, or again and again.

mod of_move;
mod reading;
mod text;

use std::time::Duration;

use console::{Term, truncate_str};
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql;
use serde::Serialize;

use self::of_move::MoveStatus;
use self::reading::Status;
use super::arguments::StatusArguments;
use crate::pg::Endpoints;
use crate::server::Move;
use crate::telemetry::say;

const BETWEEN_READINGS: Duration = Duration::from_secs(2);

#[derive(Serialize)]
#[serde(untagged)]
enum AnyStatus {
    One(Box<Status>),
    Whole(MoveStatus),
}

impl AnyStatus {
    fn read(endpoints: &Endpoints) -> Result<Self> {
        let one = |endpoints: &Endpoints| Ok(Self::One(reading::read(endpoints)?.into()));
        let Some(moved) = Move::find(endpoints)? else { return one(endpoints) };
        let (moved, source_error) = match moved.way_back() {
            Ok(back) => (back.unwrap_or(moved), None),
            Err(error) => (moved, Some(error.to_string())),
        };
        let (started, waiting) = moved.parts()?;
        match started.as_slice() {
            [only] if !moved.row.options.all_databases => one(&only.endpoints),
            _ => MoveStatus::read(&moved, (&started, &waiting), source_error).map(Self::Whole),
        }
    }

    fn lines(&self) -> Vec<String> {
        match self {
            Self::One(status) => text::lines(status),
            Self::Whole(status) => status.lines(),
        }
    }

    fn problems(&self, max_lag: Duration) -> Vec<String> {
        match self {
            Self::One(status) => text::problems(status, max_lag),
            Self::Whole(status) => status.problems(max_lag),
        }
    }

    /// The slot, the lag in seconds, and whether the source has told its part.
    fn summary(&self) -> (&str, Option<f64>, bool) {
        match self {
            Self::One(status) => (&status.slot, status.lag_seconds, status.source_error.is_none()),
            Self::Whole(status) => {
                (&status.slot, status.lag_seconds, status.source_error.is_none())
            }
        }
    }
}

#[derive(Serialize)]
struct Checked<'a> {
    #[serde(flatten)]
    status: &'a AnyStatus,
    /// Only under `--check`.
    #[serde(skip_serializing_if = "Option::is_none")]
    problems: Option<&'a [String]>,
}

/// It fails only after printing what the target knows, if the source cannot tell the rest.
pub fn status(endpoints: &Endpoints, arguments: &StatusArguments) -> Result<bool> {
    if arguments.watch {
        return watch(endpoints, arguments.json);
    }
    let status = AnyStatus::read(endpoints)?;
    let (slot, lag, has_source_answered) = status.summary();
    let problems = arguments.check.then(|| status.problems(arguments.max_lag));
    match problems.as_deref() {
        problems if arguments.json => {
            say(serde_json::to_string_pretty(&Checked { status: &status, problems })
                .map_err(Error::unexpected)?)
        }
        Some([]) => say(format!("ok: slot {slot} is {:.1} seconds behind", lag.unwrap_or(0.0))),
        Some(problems) => problems.iter().for_each(|problem| say(format!("PROBLEM: {problem}"))),
        None => status.lines().iter().for_each(say),
    }
    Ok(has_source_answered && problems.is_none_or(|problems| problems.is_empty()))
}

/// It outlasts a server that is away, and ends at a signal or when no one reads its output.
fn watch(endpoints: &Endpoints, json: bool) -> Result<bool> {
    let terminal = Term::stdout();
    let mut has_shown = false;
    loop {
        let text = match AnyStatus::read(endpoints) {
            Ok(status) if json => serde_json::to_string(&status).map_err(Error::unexpected)?,
            Ok(status) => status.lines().join("\n") + "\n",
            Err(error) if error.is_interrupted() => return Ok(true),
            Err(error) if error.is_fatal() && !has_shown => return Err(error),
            Err(error) if json => serde_json::json!({ "error": error.to_string() }).to_string(),
            Err(error) => format!("error: {error}\n"),
        };
        has_shown = true;
        let shown = match terminal.size_checked().filter(|_| !json) {
            Some(size) => {
                terminal.clear_screen().and_then(|()| terminal.write_line(&fitted(&text, size)))
            }
            None => terminal.write_line(&text),
        };
        if shown.is_err() || endpoints.interrupt().sleep(BETWEEN_READINGS).is_err() {
            return Ok(true);
        }
    }
}

/// The first lines of the text, so that none scrolls off a screen of these rows and columns.
fn fitted(text: &str, (rows, columns): (u16, u16)) -> String {
    let lines = text.lines().take(usize::from(rows).saturating_sub(1));
    sql::join(lines.map(|line| truncate_str(line, columns.into(), "...")), "\n")
}
