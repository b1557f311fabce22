//! What the checks have found, and what becomes of a failure.

use pgmi_core::model::error::{Error, ErrorKind, Result, Warning};
use pgmi_core::model::oid::SourceOid;

pub enum Finding {
    Passed(String),
    Warning(Error),
    Failed(String),
}

/// `check` is shown every finding. `run` stops at the first failure, and keeps the warnings.
#[derive(Default)]
pub struct Findings {
    show: Option<fn(Finding)>,
    failures: usize,
    warnings: Vec<Warning>,
    shown_warnings: usize,
    unfit: Vec<SourceOid>,
}

impl Findings {
    pub fn for_run() -> Self {
        Self::default()
    }

    pub fn for_check(show: fn(Finding)) -> Self {
        Self { show: Some(show), ..Self::default() }
    }

    /// Whether to go on after a failure, and to probe what a run finds out only by doing it.
    pub(super) fn is_check(&self) -> bool {
        self.show.is_some()
    }

    pub fn failures(&self) -> usize {
        self.failures
    }

    pub fn shown_warnings(&self) -> usize {
        self.shown_warnings
    }

    /// The warnings for a run.
    pub fn take_warnings(&mut self) -> Vec<Warning> {
        std::mem::take(&mut self.warnings)
    }

    /// The tables that were refused. They may already have lost rows.
    pub fn unfit_tables(&self) -> &[SourceOid] {
        &self.unfit
    }

    /// For a check that both commands make. It fails for `run`, and gives `check` a `None` to go on with.
    pub(super) fn require<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        if self.is_check() { Ok(self.record(outcome)) } else { outcome.map(Some) }
    }

    /// As `require`, and says so if it has passed.
    pub(super) fn require_as<T>(&mut self, passed: &str, outcome: Result<T>) -> Result<Option<T>> {
        Ok(self.require(outcome)?.inspect(|_| self.pass(passed)))
    }

    /// As `require`, for each table that was refused.
    pub(super) fn refuse(&mut self, refusals: Vec<(SourceOid, Error)>) -> Result<()> {
        self.unfit.extend(refusals.iter().map(|&(table, _)| table));
        refusals.into_iter().try_for_each(|(_, error)| self.require::<()>(Err(error)).map(drop))
    }

    /// For a probe, which only `check` makes.
    pub fn record<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.fail(&error)).ok()
    }

    /// As `record`, and says so if it has passed.
    pub(super) fn record_as<T>(&mut self, passed: &str, outcome: Result<T>) -> Option<T> {
        self.record(outcome).inspect(|_| self.pass(passed))
    }

    pub(super) fn pass(&mut self, what: &str) {
        self.tell(Finding::Passed(what.to_owned()));
    }

    pub(super) fn fail(&mut self, error: &Error) {
        self.failures += 1;
        let is_unreachable =
            error.kind() == ErrorKind::Transient && error.context_and_hint().1.is_none();
        let fix = if is_unreachable {
            "\n  fix: check that the server is up, and its host and port"
        } else {
            ""
        };
        self.tell(Finding::Failed(format!("{error}{fix}")));
    }

    pub(super) fn warn(&mut self, what: &str, fix: &str) {
        self.warnings.push(Warning { what: what.to_owned(), fix: fix.to_owned() });
        self.warn_of(Error::stop(what, fix));
    }

    pub(super) fn warn_of(&mut self, error: Error) {
        self.shown_warnings += 1;
        self.tell(Finding::Warning(error));
    }

    fn tell(&self, finding: Finding) {
        if let Some(show) = self.show {
            show(finding);
        }
    }
}
