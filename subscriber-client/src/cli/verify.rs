//! `pgmi verify`: prints what the comparison of the tables finds.

use indicatif::{HumanCount, MultiProgress};
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::LeftBehind;
use pgmi_core::model::sql::TableName;
use serde::Serialize;
use serde_json::json;

use super::arguments::Verify;
use crate::pg::Endpoints;
use crate::server::Move;
use crate::source::leftovers::unstreamed_tables;
use crate::subscription::verdict::{self, Verdict};
use crate::subscription::{
    Role, SubscriptionHandle, VerifyRequest, find_table, schema_differences,
};
use crate::telemetry::say;
use crate::unstreamed::count_wrong_large_objects;

/// The JSON of one database. Fields may be added, and none may go.
#[derive(Serialize)]
struct Report {
    /// Only in a whole server's move.
    #[serde(skip_serializing_if = "Option::is_none")]
    database: Option<String>,
    #[serde(flatten)]
    verdict: Verdict,
    /// These two are only in a move.
    #[serde(skip_serializing_if = "Option::is_none")]
    large_objects: Option<LargeObjectCounts>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unstreamed_tables: Vec<TableName>,
}

#[derive(Serialize)]
struct LargeObjectCounts {
    equal: usize,
    different: usize,
    not_yet_copied: usize,
}

pub fn verify(endpoints: Endpoints, arguments: &Verify, terminal: &MultiProgress) -> Result<bool> {
    let endpoints = match Move::find(&endpoints)? {
        Some(moved) if moved.row.options.all_databases && arguments.tables.is_empty() => {
            return verify_all(&moved.current()?, arguments, terminal);
        }
        Some(moved) => moved.subscription_named_by(&endpoints.target)?,
        None => endpoints,
    };
    let report = compare(&endpoints, arguments, terminal)?;
    if arguments.json {
        say(serde_json::to_string_pretty(&report).map_err(Error::unexpected)?);
    }
    Ok(report.verdict.equal)
}

fn verify_all(moved: &Move, arguments: &Verify, terminal: &MultiProgress) -> Result<bool> {
    let (started, waiting) = moved.parts()?;
    let mut reports = Vec::new();
    for part in &started {
        let report = part.run(|endpoints| compare(endpoints, arguments, terminal))?;
        reports.push(Report { database: part.database.clone(), ..report });
    }
    let mut waiting: Vec<String> = waiting.into_iter().filter_map(|part| part.database).collect();
    waiting.extend(moved.newcomers()?);
    let different = reports.iter().filter(|report| !report.verdict.equal).count();
    let equal = different == 0 && waiting.is_empty();
    if arguments.json {
        let all = json!({ "equal": equal, "databases": reports, "waiting_databases": waiting });
        say(serde_json::to_string_pretty(&all).map_err(Error::unexpected)?);
    } else {
        waiting.iter().for_each(|name| {
            say(format!("{:<16}database {name} has not been copied yet", "DIFFERENT"))
        });
        say(format!(
            "{} database(s) equal, {} different",
            reports.len() - different,
            different + waiting.len()
        ));
    }
    Ok(equal)
}

/// Without `--json`, it prints each result as that comes.
fn compare(endpoints: &Endpoints, arguments: &Verify, terminal: &MultiProgress) -> Result<Report> {
    let client = &mut SubscriptionHandle::new(Role::StandInForVerify, endpoints.clone(), terminal)?;
    let mut request =
        VerifyRequest { tables: None, repairs: arguments.repair, jobs: arguments.jobs.into() };
    if !arguments.tables.is_empty() {
        let published = client.published(&mut endpoints.source.connect()?)?;
        let names: Vec<TableName> =
            published.tables.iter().map(|table| table.name.clone()).collect();
        let tables = arguments.tables.iter().map(|argument| find_table(argument, &names));
        request.tables = Some(tables.collect::<Result<_>>()?);
    }
    let verdict = match arguments.json {
        true => verdict::compare(client, &request, |_| {})?,
        false => verdict::compare_aloud(client, &request)?,
    };
    let mut report =
        Report { database: None, verdict, large_objects: None, unstreamed_tables: Vec::new() };
    if request.tables.is_some() {
        return Ok(report);
    }
    report.verdict.schema_differences = schema_differences::check(client)?;
    report.verdict.equal &= report.verdict.schema_differences.is_empty();
    let options = &client.saved().options;
    if options.part_of.is_some() {
        let mut source = endpoints.source.connect()?;
        report.unstreamed_tables =
            unstreamed_tables(&mut source, options)?.into_iter().map(|table| table.name).collect();
        if options.moves(LeftBehind::LargeObjects) {
            let [equal, different, not_yet_copied] = count_wrong_large_objects(
                (&endpoints.slot, options),
                &mut source,
                &mut endpoints.target.connect()?,
            )?;
            report.large_objects = Some(LargeObjectCounts { equal, different, not_yet_copied });
            report.verdict.equal &= different == 0;
        }
    }
    if !arguments.json {
        print_rest(&report);
    }
    Ok(report)
}

fn print_rest(report: &Report) {
    report
        .verdict
        .schema_differences
        .iter()
        .for_each(|what| say(format!("{:<16}{what}", "DIFFERENT")));
    for name in &report.unstreamed_tables {
        say(format!(
            "{:<16}{name} is not streamed, and the cutover brings it in step",
            "not compared"
        ));
    }
    if let Some(counts) = report
        .large_objects
        .as_ref()
        .filter(|own| own.equal + own.different + own.not_yet_copied > 0)
    {
        let [equal, different, late] = [counts.equal, counts.different, counts.not_yet_copied]
            .map(|count| HumanCount(count as u64));
        let (word, fix) = if counts.different == 0 {
            ("equal", "")
        } else {
            ("DIFFERENT", "; the cutover copies those again")
        };
        say(format!(
            "{word:<16}large objects: {equal} equal, {late} not yet copied, {different} different{fix}"
        ));
    }
}
