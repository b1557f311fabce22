//! The commit groups whose COMMIT is on its way, and when the next one may follow them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;

use super::commit_group::CommitGroup;
use super::position::Position;
use super::transaction::SourceTransaction;
use crate::target::Writer;

/// A commit costs the target far more than a row does. So the transactions of a busy stream gather for this long.
const BETWEEN_COMMITS: Duration = Duration::from_millis(8);
/// After a group of this many, a longer wait saves more. A slower stream would only be delayed by it.
const MANY_TRANSACTIONS: usize = 8;
const AFTER_MANY_TRANSACTIONS: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct SentGroups {
    groups: VecDeque<CommitGroup>,
    gather_until: Option<Instant>,
}

impl SentGroups {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn push(&mut self, group: CommitGroup) {
        let has_many = group.transaction_count() >= MANY_TRANSACTIONS;
        let wait = if has_many { AFTER_MANY_TRANSACTIONS } else { BETWEEN_COMMITS };
        self.gather_until = Some(Instant::now() + wait);
        self.groups.push_back(group);
    }

    /// How long the open group still waits for more transactions. After a quiet time, it does not wait.
    pub fn time_to_gather(&self) -> Duration {
        self.gather_until
            .map_or(Duration::ZERO, |end| end.saturating_duration_since(Instant::now()))
    }

    /// Confirms those that have committed. It waits while more are under way than it takes to fill the link, so that the
    /// groups for a slow target grow instead. A near target answers at once, and so has none under way.
    pub fn confirm_arrived(&mut self, writer: &mut Writer, position: &mut Position) -> Result<()> {
        let to_fill_link =
            (2 * writer.distance()).div_duration_f64(BETWEEN_COMMITS).ceil() as usize;
        let mut fullness = 0.0;
        let within_budget = self.groups.iter().rev().take_while(|group| {
            let has_room = fullness < 1.0;
            fullness += group.fullness();
            has_room
        });
        self.confirm(within_budget.count().min(to_fill_link), writer, position)
    }

    pub fn confirm_all(&mut self, writer: &mut Writer, position: &mut Position) -> Result<()> {
        self.confirm(0, writer, position)
    }

    /// Call it after an error, and then `confirm_all`. Returns the transactions that have not committed.
    pub fn take_failed(&mut self, position: &mut Position) -> Vec<SourceTransaction> {
        position.forget_sent();
        self.groups.drain(..).flat_map(CommitGroup::into_transactions).collect()
    }

    /// Confirms those whose answers have arrived, and waits for none.
    pub fn confirm_without_waiting(
        &mut self,
        writer: &mut Writer,
        position: &mut Position,
    ) -> Result<()> {
        self.confirm(usize::MAX, writer, position)
    }

    fn confirm(
        &mut self,
        most_open: usize,
        writer: &mut Writer,
        position: &mut Position,
    ) -> Result<()> {
        let outcome = writer.read_commits(most_open);

        let count = writer.take_commits().min(self.groups.len());
        self.groups.drain(..count).for_each(|group| group.confirm(position));
        outcome
    }
}
