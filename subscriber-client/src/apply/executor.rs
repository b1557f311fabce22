//! Writes source transactions into one open target transaction, by one `Method`.
//!
//! The stream and the queue both write through it. After a failure, each rolls back and asks `Method::after` what to
//! try next. A transaction that has DDL starts with the last method.

use pgmi_core::model::budget::Budget;
use pgmi_core::model::error::Result;
use pgmi_core::model::options::{OnConflict, RunOptions};
use pgmi_core::model::tally::Tally;
use pgmi_core::plan::Method;

use super::batcher::{ChangeBatcher, LookupPolicy};
use super::mismatched::MismatchedTables;
use super::relation_map::RelationMap;
use super::serial;
use super::transaction::SourceTransaction;
use crate::target::Writer;

/// What every executor of a subscription is given.
#[derive(Clone)]
pub struct WriteRules {
    pub on_conflict: OnConflict,
    pub mismatched: MismatchedTables,
    pub budget: Budget,
}

impl WriteRules {
    pub fn of(options: &RunOptions) -> Self {
        Self {
            on_conflict: options.subscription.on_conflict,
            mismatched: MismatchedTables::default(),
            budget: options.budget,
        }
    }
}

pub struct Executor {
    method: Method,
    on_conflict: OnConflict,
    batcher: ChangeBatcher,
    tally: Tally,
}

impl Executor {
    /// The caller begins the target's transaction, and commits it after `finish`.
    pub fn new(method: Method, rules: &WriteRules) -> Self {
        let lookup_policy = LookupPolicy {
            mismatched: rules.mismatched.clone(),
            looks_up_all: method == Method::SetsAfterLookup,
            policy: Some(rules.on_conflict),
        };
        Self {
            method,
            on_conflict: rules.on_conflict,
            batcher: ChangeBatcher::new(lookup_policy, &rules.budget),
            tally: Tally::default(),
        }
    }

    pub fn batcher(&self) -> &ChangeBatcher {
        &self.batcher
    }

    pub fn add(
        &mut self,
        transaction: &SourceTransaction,
        relations: &mut RelationMap,
        writer: &mut Writer,
    ) -> Result<()> {
        self.batcher.run_deferred_triggers(writer)?;
        if self.method != Method::Serial {
            return self.batcher.add_transaction(
                transaction,
                0,
                relations,
                writer,
                &mut self.tally,
            );
        }
        self.tally += &serial::write(
            transaction,
            self.on_conflict,
            relations,
            writer,
            self.batcher.reports(),
        )?;
        Ok(())
    }

    /// Writes all that still waits. Returns what the target's transaction has done.
    pub fn finish(&mut self, writer: &mut Writer) -> Result<Tally> {
        self.batcher.finish(writer)?;
        Ok(self.batcher.reports().added_to(&self.tally))
    }

    /// Call it once the target's transaction has committed.
    pub fn log_reports(&mut self) {
        self.batcher.reports().log();
    }
}
