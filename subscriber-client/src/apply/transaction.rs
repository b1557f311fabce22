//! A committed source transaction, and the steps that apply it.

use std::sync::Arc;

use pgmi_wire::{Change, Commit, Identity, Operation, Rows};

use super::RelationMap;
use super::relation_map::Obstacle;
use super::spool::Spool;
use crate::model::error::{Error, Result};
use crate::target::{IdentityColumns, RelationMapping, TargetTable};

pub struct Transaction {
    pub commit: Commit,
    pub spool: Spool,
}

pub enum Step {
    Rows(Arc<RelationMapping>, Operation, Rows),
    Truncate { tables: Vec<Arc<TargetTable>>, identity: IdentityColumns },
}

impl Transaction {
    /// The first thing that keeps it from being applied as the stream now is.
    pub fn obstacle(&self, relations: &mut RelationMap) -> Result<Option<Obstacle>> {
        relations.obstacle(self.spool.relations(), self.commit.lsn)
    }

    /// What a change asks of the target. `None` if it rolled back, or a copy already holds it.
    fn step(&self, change: &Change, relations: &mut RelationMap) -> Result<Option<Step>> {
        let commit = &self.commit;
        match change {
            Change::Batch(batch) => {
                let mut rows = batch.decode()?;
                rows.retain_owners(|xid| commit.keeps(xid));
                if rows.is_empty() {
                    return Ok(None);
                }
                let Some(mapping) = relations.find(batch.relation(), commit.lsn)? else {
                    return Ok(None);
                };
                check_complete(&mapping, batch.operation(), &rows)?;
                Ok(Some(Step::Rows(mapping, batch.operation(), rows)))
            }
            Change::Truncate(truncate) if commit.keeps(truncate.xid) => {
                let mut tables = Vec::new();
                for relation in &truncate.relations {
                    tables.extend(relations.find_table(relation, commit.lsn)?);
                }
                let identity = if truncate.restart_identity {
                    IdentityColumns::Restart
                } else {
                    IdentityColumns::Continue
                };
                Ok((!tables.is_empty()).then_some(Step::Truncate { tables, identity }))
            }
            _ => Ok(None),
        }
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
pub fn check_complete(mapping: &RelationMapping, operation: Operation, rows: &Rows) -> Result<()> {
    let name = &mapping.table.name;
    let cause = match operation {
        Operation::Insert if rows.has_unchanged() => format!(
            "an UPDATE moved a row of {name} into its row filter, and the source did not log the row's large values"
        ),
        Operation::Update | Operation::Delete
            if mapping.relation.identity == Identity::Nothing
                || (operation == Operation::Delete && rows.has_unchanged()) =>
        {
            format!("a row of {name} changed while the table had no replica identity")
        }
        _ => return Ok(()),
    };
    Err(Error::stop(
        cause,
        format!(
            "only a new copy can help; on the source, run ALTER TABLE {name} REPLICA IDENTITY FULL; then {}",
            name.resync_command()
        ),
    ))
}
