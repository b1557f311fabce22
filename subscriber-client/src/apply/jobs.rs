//! The connections that write beside the applier's own, and how their transactions commit as one.

use pgmi_core::model::error::Result;
use pgmi_core::model::sql::literal;
use std::time::{Duration, Instant};

use super::batcher::{ChangeBatcher, LookupPolicy};
use super::executor::WriteRules;
use crate::pg::{Connection, Interrupt, Waits};
use crate::store::{TargetSession, prepared};
use crate::target::{Prefetcher, Writer};
use crate::telemetry::crash_point;

const BETWEEN_COUNTS: Duration = Duration::from_secs(2);

/// They are kept from one transaction to the next.
pub struct Jobs {
    target_session: TargetSession,
    encoding: String,
    rules: WriteRules,
    prefetcher: Prefetcher,
    idle: Vec<Writer>,
    waits: Waits,
    /// How many may write now. It is less than the `Budget` allows while the target is short of prepared transactions.
    count: usize,
    counted_at: Option<Instant>,
}

impl Jobs {
    pub fn new(
        target_session: &TargetSession,
        encoding: &str,
        rules: &WriteRules,
        prefetcher: &Prefetcher,
        waits: &Waits,
    ) -> Self {
        Self {
            target_session: target_session.clone(),
            encoding: encoding.to_owned(),
            rules: rules.clone(),
            prefetcher: prefetcher.clone(),
            idle: Vec::new(),
            waits: waits.clone(),
            count: 1,
            counted_at: None,
        }
    }

    pub fn rules(&self) -> &WriteRules {
        &self.rules
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Asks now and then how many transactions the target can prepare, since others use them too.
    pub fn recount(&mut self, control: &mut Connection) -> Result<()> {
        let wanted = self.rules.budget.apply_jobs;
        if wanted > 1 && self.counted_at.is_none_or(|at| at.elapsed() > BETWEEN_COUNTS) {
            self.count = wanted.min(1 + prepared::room(control)?);
            self.counted_at = Some(Instant::now());
        }
        Ok(())
    }

    pub fn interrupt(&self) -> &Interrupt {
        &self.target_session.target.interrupt
    }

    /// It resolves no conflict, since the source's locks do not cover a row that only the target has.
    pub fn new_batcher(&self) -> ChangeBatcher {
        let lookup_policy =
            LookupPolicy { mismatched: self.rules.mismatched.clone(), ..LookupPolicy::default() };
        ChangeBatcher::new(lookup_policy, &self.rules.budget)
    }

    /// Returns a function that gives a job's own thread an idle connection, or opens one.
    pub fn reserve(&mut self) -> impl FnOnce(&Interrupt) -> Result<Writer> + Send + use<> {
        let idle = self.idle.pop();
        let target_session = self.target_session.clone();
        let encoding = self.encoding.clone();
        let prefetcher = self.prefetcher.clone();
        let waits = self.waits.clone();
        move |interrupt| {
            let connect = || {
                let mut writer =
                    Writer::connect(&target_session.interrupted_by(interrupt), &encoding)?;
                writer.connection()?.report_waits_to(&waits);
                prefetcher.serve(writer)
            };
            idle.map_or_else(connect, Ok)
        }
    }

    /// Takes back connections that have no open transaction.
    pub fn release(&mut self, writers: impl IntoIterator<Item = Writer>) {
        self.idle.extend(writers);
    }

    /// Commits the followers' transactions with the leader's. They prepare, and `commit_leader` stores their names with
    /// the position. Returns false if one could not prepare, and then the caller has to roll the leader back. A failure
    /// must end the session, and the next one resolves what was prepared.
    pub fn commit_together(
        &mut self,
        mut followers: Vec<Writer>,
        commit_leader: impl FnOnce(&[String]) -> Result<()>,
    ) -> Result<bool> {
        let names: Vec<String> =
            followers.iter().map(|_| prepared::new_name(&self.target_session.slot)).collect();
        let outcomes = run_on_each(&mut followers, "PREPARE TRANSACTION", &names, "after-prepare")?;
        if outcomes.iter().any(Result::is_err) {
            for ((writer, name), outcome) in followers.iter_mut().zip(&names).zip(outcomes) {
                match outcome {
                    Ok(()) => {
                        writer.execute(&format!("ROLLBACK PREPARED {}", literal(name))).map(drop)?
                    }
                    Err(error) if error.is_fatal() => {
                        log::debug!("a job cannot prepare its transaction: {error}")
                    }
                    Err(error) => return Err(error),
                }
            }
            self.counted_at = None;
            self.count = 1;
            return Ok(false);
        }
        commit_leader(&names)?;
        let outcomes =
            run_on_each(&mut followers, "COMMIT PREPARED", &names, "after-commit-prepared")?;
        outcomes.into_iter().collect::<Result<()>>()?;
        self.release(followers);
        Ok(true)
    }
}

/// Each of these commands waits for the disk, so all are sent before any answer is read.
fn run_on_each(
    writers: &mut [Writer],
    command: &str,
    names: &[String],
    point: &str,
) -> Result<Vec<Result<()>>> {
    for (writer, name) in writers.iter_mut().zip(names) {
        writer.connection()?.start(&format!("{command} {}", literal(name)))?;
        crash_point(point);
    }
    Ok(writers.iter_mut().map(|writer| writer.connection()?.replies().map(drop)).collect())
}
