//! `pgmi check`: all that can go wrong, found beforehand. It changes nothing on either server.

use std::time::Instant;

use pgmi_core::model::error::Result;

use super::copy_plan;
use super::run_arguments::Run;
use crate::pg::Endpoints;
use crate::preflight::{
    self, CopyPlan, Facts, Finding, Findings, SourceConnections, StartRequest, TargetState,
};
use crate::source::exclusions;
use crate::telemetry::say;

pub fn check(endpoints: &Endpoints, arguments: &Run) -> Result<bool> {
    let mut options = arguments.options()?;
    let source = SourceConnections::open(&endpoints.source);
    let target = endpoints
        .target
        .connect()
        .and_then(|connection| TargetState::read(connection, &endpoints.slot));
    let saved = target.as_ref().ok().and_then(|target| target.saved.as_ref());
    options.subscription.inherit(saved.map(|saved| &saved.options))?;

    let mut source = source.wait();
    if let Ok(connection) = &mut source.catalog {
        exclusions::resolve(&mut options.subscription, connection)?;
    }
    let request = StartRequest {
        endpoints,
        options: &options.subscription,
        apply_jobs: options.budget.apply_jobs,
        promises_schema: true,
        is_restart: false,
    };
    let mut findings = Findings::for_check(print);
    let facts = Facts::read(&request, source, target, false);
    let read_at = Instant::now();
    let outcome = facts.and_then(|facts| preflight::evaluate(facts, &request, &mut findings));
    endpoints.interrupt().check()?;
    if let Some(Some(start)) = findings.record(outcome) {
        let plan = CopyPlan::make(start, read_at, endpoints, &options);
        endpoints.interrupt().check()?;
        copy_plan::print(plan);
    }
    say(match findings.failures() {
        0 => format!("ready for pgmi run, with {} warning(s)", findings.shown_warnings()),
        failures => format!("not ready: {failures} check(s) failed"),
    });
    Ok(findings.failures() == 0)
}

fn print(finding: Finding) {
    let line = match finding {
        Finding::Passed(what) => format!("ok       {what}"),
        Finding::Warning(error) => format!("warning  {error}"),
        Finding::Failed(error) => format!("FAILED   {error}"),
    };
    say(line.replace('\n', "\n       "));
}
