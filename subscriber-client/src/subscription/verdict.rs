//! The verdict of a verification, as lines for people and as JSON. `verify` and `cutover` both give it.

use indicatif::HumanCount;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::{self, TableName};
use pgmi_wire::Lsn;
use serde::Serialize;
use serde_json::{Map, Value};

use super::handle::SubscriptionHandle;
use super::verification::{self, Named, TableOutcome, VerifyRequest};
use crate::telemetry::say;
use crate::verify::{Counts, WrongKind, how_unequal};

/// The JSON of `--json`. Fields may be added, and none may go.
#[derive(Serialize)]
pub struct Verdict {
    pub equal: bool,
    lsn: Lsn,
    tables: Vec<TableVerdict>,
    pub schema_differences: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum VerdictKind {
    Equal,
    Repaired,
    Different,
    Changing,
    NotComparable,
}

#[derive(Serialize)]
pub struct TableVerdict {
    #[serde(flatten)]
    name: TableName,
    status: VerdictKind,
    detail: String,
    source_rows: Option<u64>,
    target_rows: Option<u64>,
    #[serde(flatten)]
    counts: Option<Counts>,
    /// Whether more rows differ than are counted.
    partial: bool,
    keys: Vec<WrongKey>,
    #[serde(skip)]
    is_renamed: bool,
}

#[derive(Serialize)]
struct WrongKey {
    kind: WrongKind,
    key: Map<String, Value>,
    #[serde(skip)]
    line: String,
}

/// Prints a line for each table, and what to do about those that differ.
pub fn compare_aloud(client: &mut SubscriptionHandle, request: &VerifyRequest) -> Result<Verdict> {
    let terminal = client.terminal().clone();
    let verdict = compare(client, request, |table| terminal.suspend(|| table.print()))?;
    let Verdict { lsn, tables, .. } = &verdict;
    let count = |status: VerdictKind| tables.iter().filter(|table| table.status == status).count();
    let others = [
        (VerdictKind::Repaired, "repaired"),
        (VerdictKind::Changing, "not compared"),
        (VerdictKind::NotComparable, "not comparable"),
    ];
    let others = others.iter().filter(|(status, _)| count(*status) > 0);
    say(format!(
        "at {lsn}: {} table(s) equal, {} different{}",
        count(VerdictKind::Equal),
        count(VerdictKind::Different),
        sql::join(others.map(|(status, word)| format!(", {} {word}", count(*status))), "")
    ));
    if tables.iter().any(|table| table.is_renamed) {
        say("pgmi check prints the statements that give the target's tables the source's names");
    }
    let different =
        tables.iter().filter(|table| table.status == VerdictKind::Different && !table.is_renamed);
    let names = |tables: &mut dyn Iterator<Item = &TableVerdict>| {
        sql::join(tables.map(|table| sql::shell_word(&table.name)), " ")
    };
    let to_repair =
        names(&mut different.clone().filter(|table| table.counts.is_some() && !request.repairs));
    if !to_repair.is_empty() {
        say(format!("to repair those rows: pgmi verify --repair {to_repair}"));
    }
    let to_copy = names(&mut { different });
    if !to_copy.is_empty() {
        say(format!("to copy them again: pgmi resync {to_copy}"));
    }
    Ok(verdict)
}

pub fn compare(
    client: &mut SubscriptionHandle,
    request: &VerifyRequest,
    show: impl Fn(&TableVerdict),
) -> Result<Verdict> {
    let mut tables = Vec::new();
    let lsn = verification::verify(client, request, &mut |name, outcome| {
        let table = TableVerdict::of(name, outcome);
        show(&table);
        tables.push(table);
    })?;
    tables.sort_by(|a, b| a.name.cmp(&b.name));
    let equal = tables
        .iter()
        .all(|table| matches!(table.status, VerdictKind::Equal | VerdictKind::Repaired));
    Ok(Verdict { equal, lsn, tables, schema_differences: Vec::new() })
}

impl TableVerdict {
    fn of(name: &TableName, outcome: TableOutcome) -> Self {
        let is_renamed = matches!(outcome, TableOutcome::Renamed(_));
        let (status, detail, rows, named) = match outcome {
            TableOutcome::Equal { rows } => {
                (VerdictKind::Equal, format!("{} rows", HumanCount(rows)), Some((rows, rows)), None)
            }
            TableOutcome::Repaired { rows, was } => (
                VerdictKind::Repaired,
                format!("{} rows, equal now", HumanCount(rows)),
                Some((rows, rows)),
                Some(was),
            ),
            TableOutcome::Unequal { source_rows, target_rows, named } => (
                VerdictKind::Different,
                how_unequal(source_rows, target_rows),
                Some((source_rows, target_rows)),
                named,
            ),
            TableOutcome::Different(how) => (VerdictKind::Different, how, None, None),
            TableOutcome::Renamed(own) => {
                (VerdictKind::Different, format!("its rows are in the target's {own}"), None, None)
            }
            TableOutcome::KeptChanging => (
                VerdictKind::Changing,
                "it was truncated, altered or locked during each attempt".into(),
                None,
                None,
            ),
            TableOutcome::NotComparable(why) => (VerdictKind::NotComparable, why, None, None),
        };
        Self {
            name: name.clone(),
            status,
            detail,
            source_rows: rows.map(|(source, _)| source),
            target_rows: rows.map(|(_, target)| target),
            counts: named.as_ref().map(|named| named.counts),
            partial: named.as_ref().is_some_and(|named| named.is_partial),
            keys: named.as_ref().map(WrongKey::all).unwrap_or_default(),
            is_renamed,
        }
    }

    fn print(&self) {
        let label = match self.status {
            VerdictKind::Equal => "equal",
            VerdictKind::Repaired => "repaired",
            VerdictKind::Different => "DIFFERENT",
            VerdictKind::Changing => "NOT COMPARED",
            VerdictKind::NotComparable => "NOT COMPARABLE",
        };
        say(format!("{label:<16}{}: {}", self.name, self.detail));
        let Some(counts) = self.counts else { return };
        let [missing, extra, different] =
            [counts.missing, counts.extra, counts.different].map(HumanCount);
        let at_least = if self.partial { "at least " } else { "" };
        let some = match counts.total() > self.keys.len() as u64 {
            true => format!("; up to {} of each follow", verification::MAX_KEYS_SHOWN),
            false => String::new(),
        };
        say(format!("  {at_least}{missing} missing, {extra} extra, {different} different{some}"));
        self.keys.iter().for_each(|key| say(&key.line));
    }
}

impl WrongKey {
    fn all(named: &Named) -> Vec<Self> {
        let columns = sql::list(named.columns.iter().map(|name| sql::pretty(name)));
        let key = |(kind, values): &(WrongKind, Vec<Option<String>>)| {
            let label = match kind {
                WrongKind::Missing => "missing",
                WrongKind::Extra => "extra",
                WrongKind::Different => "different",
            };
            // A value must not be able to pass for another line, or to steer the terminal.
            let shown = values
                .iter()
                .map(|value| value.as_deref().unwrap_or("null").replace(char::is_control, " "));
            Self {
                kind: *kind,
                key: named
                    .columns
                    .iter()
                    .cloned()
                    .zip(values.iter().cloned().map(Value::from))
                    .collect(),
                line: format!("  {label:<11}({columns})=({})", sql::list(shown)),
            }
        };
        named.keys.iter().map(key).collect()
    }
}
