//! `pgmi check`: all that can go wrong, found beforehand. It changes nothing on either server.

mod citus;
mod ddl;
mod plugin;
mod schema;
mod source;
mod target;

use super::say;
use crate::cli::arguments::Scope;
use crate::model::error::{Error, ErrorKind, Result};
use crate::pg::Endpoints;
use crate::store::Subscription;

#[derive(Default)]
struct Report {
    failures: usize,
    warnings: usize,
}

impl Report {
    /// Prints how one check went, and gives its value if it passed.
    fn check<T>(&mut self, passed: &str, outcome: Result<T>) -> Option<T> {
        let value = self.require(outcome);
        value.inspect(|_| say(format!("ok       {passed}")))
    }

    /// As `check`, but silent on success.
    fn require<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.fail(&error)).ok()
    }

    fn fail(&mut self, error: &Error) {
        self.failures += 1;
        let unreachable = error.kind() == ErrorKind::Transient;
        let fix = if unreachable {
            "\n  fix: check that the server is up, and its host and port"
        } else {
            ""
        };
        say(format!("FAILED   {error}{fix}").replace('\n', "\n       "));
    }

    fn warn(&mut self, what: &str, fix: &str) {
        self.warn_of(Error::stop(what, fix));
    }

    fn warn_of(&mut self, error: Error) {
        self.warnings += 1;
        say(format!("warning  {error}").replace('\n', "\n       "));
    }
}

pub fn check(endpoints: &Endpoints, scope: &Scope) -> Result<bool> {
    let (report, mut options) = (&mut Report::default(), scope.options()?);
    // The target's checks report why it cannot be read.
    let saved = endpoints
        .target
        .connect()
        .and_then(|mut target| Subscription::load(&mut target, &endpoints.slot));
    let options = &mut options;
    options.inherit(saved.ok().flatten().map(|saved| saved.options).as_ref())?;
    let mut source = source::check(endpoints, options, report);
    endpoints.interrupt().check()?;
    let outcome =
        target::check(endpoints, (scope.apply_jobs.into(), options), source.as_mut(), report);
    report.require(outcome);
    endpoints.interrupt().check()?;
    say(match report.failures {
        0 => format!("ready for pgmi run, with {} warning(s)", report.warnings),
        failures => format!("not ready: {failures} check(s) failed"),
    });
    Ok(report.failures == 0)
}
