//! Commits transactions in groups, and applies those of a failed group again by slower methods.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::plan::Method;

use super::{Applier, ApplyOutcome, Exit, Flow};
use crate::apply::commit_group::CommitGroup;
use crate::apply::executor::Executor;
use crate::apply::serial::failure_at;
use crate::apply::transaction::SourceTransaction;

impl Applier {
    pub(super) fn add_to_group(&mut self, transaction: SourceTransaction) -> Flow {
        let mut group = match self.group.take() {
            Some(group) => group,
            None => CommitGroup::begin(&mut self.writer, &self.rules, &self.early_apply)?,
        };
        self.position.advance_received(transaction.commit.end_lsn);
        let added = group.add(transaction, &mut self.relations, &mut self.writer);
        let group = self.group.insert(group);
        match added {
            Err(error) => self.abort_group(error),
            Ok(()) if group.is_full() => self.send_group(),
            Ok(()) => Ok(()),
        }
    }

    /// Sends the open group's commit, and goes on without its answer.
    pub(super) fn send_group(&mut self) -> Flow {
        if self.group.as_ref().is_some_and(CommitGroup::is_worth_sharing) {
            self.confirm_sent()?;
            if let Some(group) = &mut self.group
                && group.commit_shared(
                    &self.relations,
                    &mut self.writer,
                    &mut self.jobs,
                    &mut self.position,
                )?
            {
                self.metrics.shared_commits.inc();
                self.group = None;
            }
        }
        if let Some(group) = &mut self.group
            && let Err(error) =
                group.send_commit(&mut self.relations, &mut self.writer, &mut self.position)
        {
            return self.abort_group(error);
        }
        self.group.take().into_iter().for_each(|group| self.sent.push(group));
        let confirmed = self.sent.confirm_arrived(&mut self.writer, &mut self.position);
        confirmed.or_else(|error| self.abort_group(error))
    }

    /// Returns once all that was taken is applied.
    pub(super) fn commit_group(&mut self) -> Flow {
        self.send_group()?;
        self.confirm_sent()
    }

    fn confirm_sent(&mut self) -> Flow {
        let confirmed = self.sent.confirm_all(&mut self.writer, &mut self.position);
        confirmed.or_else(|error| self.abort_group(error))
    }

    /// Rolls back every group that has not committed, and applies their transactions again by the next method that may help.
    fn abort_group(&mut self, mut error: Error) -> Flow {
        // The error may be of the open group alone, and those before it may succeed, or fail for a reason of their own.
        if let Err(earlier) = self.sent.confirm_all(&mut self.writer, &mut self.position) {
            error = earlier;
        }
        let mut transactions = self.sent.take_failed(&mut self.position);
        transactions.extend(self.group.take().into_iter().flat_map(CommitGroup::into_transactions));
        let mut method = Method::Sets;
        loop {
            let Some(next) = method.after(&error) else { return Err(error.into()) };
            method = next;
            self.writer.roll_back()?;
            self.early_apply.abort();
            if method == Method::Serial {
                break;
            }
            log::debug!("retrying with a lookup of the rows: {error}");
            match self.write_and_commit(&transactions, method) {
                Ok(()) => return Ok(()),
                Err(again) => error = again,
            }
        }
        log::debug!("retrying one transaction at a time: {error}");
        self.metrics.replays.inc();
        self.relations.forget();
        self.to_retry.extend(transactions);
        self.retry_serially()
    }

    fn write_and_commit(
        &mut self,
        transactions: &[SourceTransaction],
        method: Method,
    ) -> Result<()> {
        let mut executor = Executor::new(method, &self.rules);
        self.writer.queue("BEGIN")?;
        for transaction in transactions {
            executor.add(transaction, &mut self.relations, &mut self.writer)?;
        }
        let tally = executor.finish(&mut self.writer)?;
        let committed =
            self.position.commit(&mut self.writer, transactions, &self.relations, &tally, &[]);
        committed.map_err(|error| match transactions {
            [only] => error.context(failure_at(only.commit.lsn)),
            _ => error,
        })?;
        executor.log_reports();
        Ok(())
    }

    /// `received_lsn` is past these transactions, so nothing may be flushed until all are applied.
    pub(super) fn retry_serially(&mut self) -> Flow {
        while let Some(transaction) = self.to_retry.front() {
            if let Some(unready) = transaction.unready(&mut self.relations)? {
                return Err(unready.into());
            }
            let Some(transaction) = self.to_retry.pop_front() else { break };
            if let Err(error) =
                self.write_and_commit(std::slice::from_ref(&transaction), Method::Serial)
            {
                self.to_retry.push_front(transaction);
                if error.is_of_this_transaction() && self.writer.roll_back().is_ok() {
                    return Err(Exit::Outcome(ApplyOutcome::Failed(error)));
                }
                return Err(error.into());
            }
        }
        Ok(())
    }
}
