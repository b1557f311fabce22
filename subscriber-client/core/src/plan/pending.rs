//! One table's changes that wait to be written.

use pgmi_wire::{Cell, Lsn, Operation, Row, RowChanges};

use crate::sql::RelationMapping;

/// The first changes are sent soon, so that the target works while more are decoded. Later sets are
/// larger, which costs less for each row.
const FIRST_LIMIT: usize = 2048;
const LAST_LIMIT: usize = 32_768;
/// What planning takes for a change, beside its cells.
const PLANNING_BYTES: usize = 128;

pub(super) struct PendingChanges {
    changes: RowChanges,
    /// The first change of each source transaction, with its commit LSN.
    lsns: Vec<(usize, Lsn)>,
    overhead_bytes: usize,
    limit: usize,
}

impl PendingChanges {
    pub(super) fn new(mapping: &RelationMapping) -> Self {
        // Such a set may cost a scan of the table.
        let needs_version_ids =
            mapping.rules.as_ref().is_some_and(|rules| rules.needs_version_ids());
        Self {
            changes: RowChanges::default(),
            lsns: Vec::new(),
            overhead_bytes: PLANNING_BYTES + mapping.note_cell() * size_of::<Cell>(),
            limit: if needs_version_ids {
                LAST_LIMIT
            } else {
                FIRST_LIMIT.max(32 * mapping.min_set_rows())
            },
        }
    }

    /// The memory that they take while they are planned.
    pub(super) fn bytes(&self) -> usize {
        let rows = self.changes.rows();
        rows.copy_tuples().len() + rows.len() * self.overhead_bytes
    }

    /// Has it gather as many as it ever does.
    pub(super) fn expect_many(&mut self) {
        self.limit = self.limit.max(LAST_LIMIT);
    }

    pub(super) fn is_full(&self) -> bool {
        self.changes.rows().len() >= self.limit
    }

    /// How many changes wait, if all are inserts.
    pub(super) fn only_inserts(&self) -> Option<usize> {
        (self.changes.only_operation() == Some(Operation::Insert))
            .then(|| self.changes.rows().len())
    }

    /// Takes changes until it is full or has grown by `room` bytes. Returns by how much it has.
    pub(super) fn take_from<'a>(
        &mut self,
        changes: &mut impl Iterator<Item = (Operation, Row<'a>)>,
        lsn: Lsn,
        room: usize,
    ) -> usize {
        let before = self.bytes();
        for (operation, row) in changes {
            if self.lsns.last().is_none_or(|&(_, last)| last != lsn) {
                self.lsns.push((self.changes.rows().len(), lsn));
            }
            self.changes.push(operation, row);
            if self.is_full() || self.bytes() - before >= room {
                break;
            }
        }
        self.bytes() - before
    }

    pub(super) fn take(&mut self) -> (RowChanges, Vec<(usize, Lsn)>) {
        // Inserts are taken before they are full, ahead of another table's set, and must grow with it.
        if 2 * self.changes.rows().len() >= self.limit {
            self.limit = self.limit.max(LAST_LIMIT.min(2 * self.limit));
        }
        (std::mem::take(&mut self.changes), std::mem::take(&mut self.lsns))
    }
}
