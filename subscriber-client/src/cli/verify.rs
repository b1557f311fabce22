//! `pgmi verify`: prints what the comparison of the tables finds.

use indicatif::HumanCount;
use pgmi_wire::Lsn;
use serde::Serialize;
use serde_json::{Map, Value};

use super::arguments::Verify;
use super::manage::find_table;
use super::{say, schema_differences};
use crate::model::error::{Error, Result};
use crate::model::sql::{self, TableName};
use crate::supervisor::stand_in::Client;
use crate::supervisor::verify::{self, Named, Outcome, Request};
use crate::tablesync::compare::{Counts, Kind, how_unequal};

/// The JSON of `--json`. Fields may be added, and none may go.
#[derive(Serialize)]
struct Report {
    equal: bool,
    lsn: Lsn,
    tables: Vec<Table>,
    schema_differences: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Equal,
    Repaired,
    Different,
    Changing,
    NotComparable,
}

#[derive(Serialize)]
struct Table {
    #[serde(flatten)]
    name: TableName,
    status: Status,
    detail: String,
    source_rows: Option<u64>,
    target_rows: Option<u64>,
    #[serde(flatten)]
    counts: Option<Counts>,
    /// Whether more rows differ than are counted.
    partial: bool,
    keys: Vec<Key>,
    #[serde(skip)]
    is_renamed: bool,
}

#[derive(Serialize)]
struct Key {
    kind: Kind,
    key: Map<String, Value>,
    #[serde(skip)]
    line: String,
}

pub fn verify(client: &mut Client, arguments: &Verify) -> Result<bool> {
    let mut request =
        Request { tables: None, repairs: arguments.repair, jobs: arguments.jobs.into() };
    if !arguments.tables.is_empty() {
        let published = client.published(&mut client.endpoints.source.connect()?)?;
        let names: Vec<TableName> =
            published.tables.iter().map(|table| table.name.clone()).collect();
        let tables = arguments.tables.iter().map(|argument| find_table(argument, &names));
        request.tables = Some(tables.collect::<Result<_>>()?);
    }
    let check_schemas = |client: &mut Client| match request.tables {
        None => schema_differences::check(client),
        Some(_) => Ok(Vec::new()),
    };
    if arguments.json {
        let mut report = compare(client, &request, |_| {})?;
        report.schema_differences = check_schemas(client)?;
        report.equal &= report.schema_differences.is_empty();
        say(serde_json::to_string_pretty(&report).map_err(Error::unexpected)?);
        return Ok(report.equal);
    }
    let has_equal_rows = compare_rows(client, &request)?;
    let differences = check_schemas(client)?;
    differences.iter().for_each(|what| say(format!("{:<16}{what}", "DIFFERENT")));
    Ok(has_equal_rows && differences.is_empty())
}

/// Prints a line for each table, and returns whether all are equal.
pub fn compare_rows(client: &mut Client, request: &Request) -> Result<bool> {
    let terminal = client.terminal.clone();
    let Report { equal, lsn, tables, .. } =
        compare(client, request, |table| terminal.suspend(|| table.print()))?;
    let count = |status: Status| tables.iter().filter(|table| table.status == status).count();
    let others = [
        (Status::Repaired, "repaired"),
        (Status::Changing, "not compared"),
        (Status::NotComparable, "not comparable"),
    ];
    let others = others.iter().filter(|(status, _)| count(*status) > 0);
    say(format!(
        "at {lsn}: {} table(s) equal, {} different{}",
        count(Status::Equal),
        count(Status::Different),
        sql::join(others.map(|(status, word)| format!(", {} {word}", count(*status))), "")
    ));
    if tables.iter().any(|table| table.is_renamed) {
        say("pgmi check prints the statements that give the target's tables the source's names");
    }
    let different =
        tables.iter().filter(|table| table.status == Status::Different && !table.is_renamed);
    let names = |tables: &mut dyn Iterator<Item = &Table>| {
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
    Ok(equal)
}

fn compare(client: &mut Client, request: &Request, show: impl Fn(&Table)) -> Result<Report> {
    let mut tables = Vec::new();
    let lsn = verify::verify(client, request, &mut |name, outcome| {
        let table = Table::of(name, outcome);
        show(&table);
        tables.push(table);
    })?;
    tables.sort_by(|a, b| a.name.cmp(&b.name));
    let equal = tables.iter().all(|table| matches!(table.status, Status::Equal | Status::Repaired));
    Ok(Report { equal, lsn, tables, schema_differences: Vec::new() })
}

impl Table {
    fn of(name: &TableName, outcome: Outcome) -> Self {
        let is_renamed = matches!(outcome, Outcome::Renamed(_));
        let (status, detail, rows, named) = match outcome {
            Outcome::Equal { rows } => {
                (Status::Equal, format!("{} rows", HumanCount(rows)), Some((rows, rows)), None)
            }
            Outcome::Repaired { rows, was } => (
                Status::Repaired,
                format!("{} rows, equal now", HumanCount(rows)),
                Some((rows, rows)),
                Some(was),
            ),
            Outcome::Unequal { source_rows, target_rows, named } => (
                Status::Different,
                how_unequal(source_rows, target_rows),
                Some((source_rows, target_rows)),
                named,
            ),
            Outcome::Different(how) => (Status::Different, how, None, None),
            Outcome::Renamed(own) => {
                (Status::Different, format!("its rows are in the target's {own}"), None, None)
            }
            Outcome::KeptChanging => (
                Status::Changing,
                "it was truncated, altered or locked during each attempt".into(),
                None,
                None,
            ),
            Outcome::NotComparable(why) => (Status::NotComparable, why, None, None),
        };
        Self {
            name: name.clone(),
            status,
            detail,
            source_rows: rows.map(|(source, _)| source),
            target_rows: rows.map(|(_, target)| target),
            counts: named.as_ref().map(|named| named.counts),
            partial: named.as_ref().is_some_and(|named| named.is_partial),
            keys: named.as_ref().map(Key::all).unwrap_or_default(),
            is_renamed,
        }
    }

    fn print(&self) {
        let label = match self.status {
            Status::Equal => "equal",
            Status::Repaired => "repaired",
            Status::Different => "DIFFERENT",
            Status::Changing => "NOT COMPARED",
            Status::NotComparable => "NOT COMPARABLE",
        };
        say(format!("{label:<16}{}: {}", self.name, self.detail));
        let Some(counts) = self.counts else { return };
        let [missing, extra, different] =
            [counts.missing, counts.extra, counts.different].map(HumanCount);
        let at_least = if self.partial { "at least " } else { "" };
        let some = match counts.total() > self.keys.len() as u64 {
            true => format!("; up to {} of each follow", verify::MAX_KEYS_SHOWN),
            false => String::new(),
        };
        say(format!("  {at_least}{missing} missing, {extra} extra, {different} different{some}"));
        self.keys.iter().for_each(|key| say(&key.line));
    }
}

impl Key {
    fn all(named: &Named) -> Vec<Self> {
        let columns = sql::list(named.columns.iter().map(|name| sql::pretty(name)));
        let key = |(kind, values): &(Kind, Vec<Option<String>>)| {
            let label = match kind {
                Kind::Missing => "missing",
                Kind::Extra => "extra",
                Kind::Different => "different",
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
