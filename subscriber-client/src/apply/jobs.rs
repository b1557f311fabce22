//! The connections that write beside the applier's own, and how their transactions commit as one.

use pgmi_core::model::budget::Budget;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::literal;

use super::batcher::{ChangeBatcher, LookupPolicy};
use super::executor::WriteRules;
use crate::pg::Interrupt;
use crate::store::{TargetSession, prepared};
use crate::target::{Prefetcher, Writer};
use crate::telemetry::crash_point;

/// They are kept from one transaction to the next.
pub struct Jobs {
    target_session: TargetSession,
    encoding: String,
    rules: WriteRules,
    prefetcher: Prefetcher,
    idle: Vec<Writer>,
}

impl Jobs {
    pub fn new(
        target_session: &TargetSession,
        encoding: &str,
        rules: &WriteRules,
        prefetcher: &Prefetcher,
    ) -> Self {
        Self {
            target_session: target_session.clone(),
            encoding: encoding.to_owned(),
            rules: rules.clone(),
            prefetcher: prefetcher.clone(),
            idle: Vec::new(),
        }
    }

    pub fn rules(&self) -> &WriteRules {
        &self.rules
    }

    pub fn budget(&self) -> &Budget {
        &self.rules.budget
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
        move |interrupt| {
            let connect = || {
                prefetcher
                    .serve(Writer::connect(&target_session.interrupted_by(interrupt), &encoding)?)
            };
            idle.map_or_else(connect, Ok)
        }
    }

    /// Takes back connections that have no open transaction.
    pub fn release(&mut self, writers: impl IntoIterator<Item = Writer>) {
        self.idle.extend(writers);
    }

    /// Commits the followers' transactions with the leader's. They prepare, and `commit_leader` stores their names with
    /// the position. A failure must end the session, and the next one resolves what was prepared.
    pub fn commit_together(
        &mut self,
        mut followers: Vec<Writer>,
        commit_leader: impl FnOnce(&[String]) -> Result<()>,
    ) -> Result<()> {
        let names: Vec<String> =
            followers.iter().map(|_| prepared::new_name(&self.target_session.slot)).collect();
        run_on_each(&mut followers, "PREPARE TRANSACTION", &names, "after-prepare")
            .map_err(|error| error.context("--apply-jobs cannot prepare a transaction"))?;
        commit_leader(&names)?;
        run_on_each(&mut followers, "COMMIT PREPARED", &names, "after-commit-prepared")?;
        self.release(followers);
        Ok(())
    }
}

/// Each of these commands waits for the disk, so all are sent before any answer is read.
fn run_on_each(writers: &mut [Writer], command: &str, names: &[String], point: &str) -> Result<()> {
    for (writer, name) in writers.iter_mut().zip(names) {
        writer.connection()?.start(&format!("{command} {}", literal(name)))?;
        crash_point(point);
    }
    writers.iter_mut().try_for_each(|writer| writer.connection()?.replies().map(drop))
}
