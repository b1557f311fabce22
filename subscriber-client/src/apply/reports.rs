//! Conflicts and missing rows: counted as they are resolved, and logged once they have committed.

use std::collections::BTreeMap;

use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::sql::{self, pretty};
use pgmi_core::model::tally::{Growth, Tally};
use pgmi_core::plan::Mismatch;
use pgmi_core::sql::RelationMapping;
use pgmi_wire::{Lsn, Operation};

/// Per source transaction. The rest are only counted.
const MAX_NAMED: usize = 10;

#[derive(Default)]
pub struct Reports {
    /// By commit LSN: how many there are, and the lines for the first ones.
    transactions: BTreeMap<Lsn, (usize, Vec<String>)>,
    tally: Tally,
}

impl Reports {
    /// Returns whether the change is to be named too.
    pub fn count(
        &mut self,
        lsn: Lsn,
        (table, operation): (TargetOid, Operation),
        finding: Mismatch,
    ) -> bool {
        match finding {
            Mismatch::Missing | Mismatch::MissingAndInserted => self.tally.missing_rows += 1,
            Mismatch::Skipped | Mismatch::Overwrote => self.tally.conflicts += 1,
        }
        // The row that stays is not pgmi's.
        if (finding, operation) == (Mismatch::Skipped, Operation::Insert) {
            self.tally.grow(table, Growth::by(-1));
        }
        let (count, _) = self.transactions.entry(lsn).or_default();
        *count += 1;
        *count <= MAX_NAMED
    }

    /// `change` is from `describe`.
    pub fn name(&mut self, lsn: Lsn, finding: Mismatch, change: &str) {
        let what = match finding {
            Mismatch::Missing => "found no row on the target",
            Mismatch::MissingAndInserted => {
                "found no row on the target, so the new row was inserted"
            }
            Mismatch::Skipped => "hit a conflict and was skipped",
            Mismatch::Overwrote => "hit a conflict and overwrote the target's row",
        };
        self.transactions
            .entry(lsn)
            .or_default()
            .1
            .push(format!("{change} {what} (commit LSN {lsn})"));
    }

    pub fn added_to(&self, tally: &Tally) -> Tally {
        let mut sum = tally.clone();
        sum += &self.tally;
        sum
    }

    pub fn log(&self) {
        for (lsn, (count, lines)) in &self.transactions {
            lines.iter().for_each(|line| log::warn!("{line}"));
            if let more @ 1.. = count.saturating_sub(lines.len()) {
                log::warn!("and {more} more such rows at commit LSN {lsn}");
            }
        }
    }
}

/// `key` is as the target prints it, since only the target knows the types.
pub fn describe(mapping: &RelationMapping, operation: Operation, key: Option<String>) -> String {
    let change = format!("{} on {}", format!("{operation:?}").to_uppercase(), mapping.table.name);
    let names = sql::list(mapping.relation.key_columns().map(|column| pretty(&column.name)));
    key.map_or(change.clone(), |values| format!("{change} with key ({names})={values}"))
}
