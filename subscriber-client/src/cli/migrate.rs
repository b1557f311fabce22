//! `pgmi migrate`: prints the plan, and then follows the source.

use std::cell::Cell;

use indicatif::MultiProgress;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::{self, pretty};

use super::run::replicate;
use super::run_arguments::Migrate;
use crate::pg::Endpoints;
use crate::server::plan::{MovePlan, Survey};
use crate::server::{self, Move};
use crate::telemetry::{MetricsList, say, say_servers, show_progress_of_move};

pub fn migrate(
    mut endpoints: Endpoints,
    arguments: &Migrate,
    terminal: &MultiProgress,
) -> Result<bool> {
    let request = arguments.request();
    endpoints.source.limit_rate(request.run.subscription.max_rate);
    let is_ready = Cell::new(false);
    let started = server::start(&endpoints, &request, |moved, plan| {
        is_ready.set(print(moved, plan, request.is_dry_run));
        is_ready.get() && !request.is_dry_run
    })?;
    let Some(moved) = started else { return Ok(is_ready.get()) };
    let metrics = MetricsList::default();
    replicate(&arguments.stream, &metrics, || {
        let _progress = show_progress_of_move(&metrics, terminal);
        server::follow(moved, &request, &metrics)
    })
}

/// Returns whether nothing is in the way.
fn print(moved: &Move, plan: &MovePlan, is_dry_run: bool) -> bool {
    say_servers(moved.homes.source.host_and_port(), moved.homes.target.host_and_port());
    if !moved.row.databases.is_empty() {
        say(format!(
            "already moving: {}",
            sql::list(moved.row.databases.iter().map(|own| pretty(&own.name)))
        ));
    }
    for (database, survey) in &plan.databases {
        print_survey(&format!("database {}", pretty(&database.name)), survey);
    }
    print_survey("the servers", &plan.servers);
    let surveys = plan.databases.iter().map(|(_, survey)| survey).chain([&plan.servers]);
    let warnings: usize = surveys.map(|survey| survey.warnings.len()).sum();
    let obstacles = plan.obstacles().count();
    say(match obstacles {
        0 if is_dry_run => {
            format!("ready for pgmi migrate, with {warnings} warning(s); nothing was changed")
        }
        0 => format!("no obstacle, and {warnings} warning(s), so the move begins"),
        _ => format!("not ready: {obstacles} obstacle(s); nothing was changed"),
    });
    obstacles == 0
}

fn print_survey(heading: &str, Survey { notes, warnings, obstacles }: &Survey) {
    let notes = notes.iter().map(|note| format!("  {note}"));
    let warnings = warnings.iter().map(|warning| format!("  warning: {warning}"));
    let obstacles = obstacles.iter().map(|obstacle| format!("  OBSTACLE: {obstacle}"));
    let lines: Vec<String> = notes.chain(warnings).chain(obstacles).collect();
    if !lines.is_empty() {
        say(format!("{heading}:"));
        lines.iter().for_each(|line| say(line.replace('\n', "\n  ")));
    }
}
