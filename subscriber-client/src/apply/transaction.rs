//! A committed source transaction, and the steps that apply it.

use std::sync::Arc;

use pgmi_core::model::dialect::IdentityColumns;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql::TableName;
use pgmi_core::model::tally::{Growth, Tally};
use pgmi_core::sql::{RelationMapping, TargetTable};
use pgmi_wire::{Cell, Change, Commit, Identity, Operation, RowChanges, Truncate};

use super::relation_map::{RelationMap, Unready};
use super::spool::Spool;

pub struct SourceTransaction {
    pub commit: Commit,
    pub spool: Spool,
}

pub enum Step {
    Rows(Arc<RelationMapping>, RowChanges),
    Truncate { tables: Vec<Arc<TargetTable>>, identity: IdentityColumns },
}

impl Step {
    pub fn truncate(truncate: &Truncate, tables: Vec<Arc<TargetTable>>) -> Self {
        let identity = if truncate.restart_identity {
            IdentityColumns::Restart
        } else {
            IdentityColumns::Continue
        };
        Self::Truncate { tables, identity }
    }

    pub fn count(&self, tally: &mut Tally) {
        match self {
            Self::Rows(mapping, changes) => tally.add_rows(mapping.table.oid, changes),
            Self::Truncate { tables, .. } => {
                tables.iter().for_each(|table| tally.grow(table.oid, Growth::to(0)))
            }
        }
    }
}

impl SourceTransaction {
    /// The first thing that keeps it from being applied as the stream now is.
    pub fn unready(&self, relations: &mut RelationMap) -> Result<Option<Unready>> {
        relations.unready(self.spool.relations(), self.commit.lsn)
    }

    /// What a change asks of the target. `None` if it rolled back, or is left to a copy or the queue.
    pub fn step(&self, change: &Change, relations: &mut RelationMap) -> Result<Option<Step>> {
        let commit = &self.commit;
        if let Change::Truncate(truncate) = change {
            let mut tables = Vec::new();
            for relation in truncate.relations.iter().filter(|_| commit.keeps(truncate.xid)) {
                tables.extend(relations.find_table(relation, commit.lsn)?);
            }
            return Ok((!tables.is_empty()).then(|| Step::truncate(truncate, tables)));
        }
        if change.relations().iter().any(|relation| relations.is_syncing(relation)) {
            return Ok(None);
        }
        let mut changes = change.decode()?;
        changes.retain_owners(|xid| commit.keeps(xid));
        let ([relation], false) = (change.relations(), changes.rows().is_empty()) else {
            return Ok(None);
        };
        let Some(mapping) = relations.find(relation, commit.lsn)? else { return Ok(None) };
        check_complete(&mapping, &changes)?;
        Ok(Some(Step::Rows(mapping, changes)))
    }

    /// Calls `apply` with each step, after the first `skip` changes.
    pub fn for_each_step(
        &self,
        skip: usize,
        relations: &mut RelationMap,
        mut apply: impl FnMut(Step) -> Result<()>,
    ) -> Result<()> {
        for (index, change) in self.spool.changes().enumerate() {
            let change = change?;
            if index >= skip
                && let Some(step) = self.step(&change, relations)?
            {
                apply(step)?;
            }
        }
        Ok(())
    }
}

/// Fails if the source did not log enough to apply these rows.
pub fn check_complete(mapping: &RelationMapping, changes: &RowChanges) -> Result<()> {
    let name = TableName::of(&mapping.relation);
    let only = changes.only_operation();
    let lacks_values = |wanted: Operation| {
        only.is_none_or(|only| only == wanted)
            && changes.rows().has_unchanged()
            && changes.iter().any(|(operation, row)| {
                operation == wanted && row.cells().any(|cell| cell == Cell::Unchanged)
            })
    };
    let cause = if lacks_values(Operation::Insert) {
        format!(
            "an UPDATE moved a row of {name} into its row filter, and the source did not log the row's large values"
        )
    } else if (mapping.relation.identity == Identity::Nothing && only != Some(Operation::Insert))
        || lacks_values(Operation::Delete)
    {
        format!("a row of {name} changed while the table had no replica identity")
    } else {
        return Ok(());
    };
    Err(Error::stop(
        cause,
        format!(
            "only a new copy can help; on the source, run ALTER TABLE {name} REPLICA IDENTITY FULL; then {}",
            name.resync_command()
        ),
    ))
}
