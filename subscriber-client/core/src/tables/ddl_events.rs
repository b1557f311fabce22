//! What a replayed DDL statement does to the records.

use std::sync::Arc;

use super::event::DdlEvent;
use super::notice::Notice;
use super::record::{TableRecord, TableState, TargetNames};
use crate::model::fingerprint::{ColumnVersion, Unlisted};
use crate::model::gap::Gap;
use crate::model::oid::TargetOid;

pub(super) fn follow_ddl(
    event: DdlEvent,
    records: &mut Vec<TableRecord>,
    names: &mut Arc<TargetNames>,
    notices: &mut Vec<Notice>,
) {
    let has_target_in = |record: &TableRecord, tables: &[TargetOid]| {
        record.target.is_some_and(|table| tables.contains(&table))
    };
    match event {
        DdlEvent::TableSeen { table, name, target, created_at } => {
            if created_at.is_none()
                && records.iter().any(|record| record.is_published && record.target == Some(target))
            {
                return;
            }
            records.retain(|record| record.oid() != table);
            let mut record = TableRecord::unlisted(table, name.clone(), target, created_at);
            record.source.columns = created_at.map(|_| Vec::new());
            records.push(record);
            Arc::make_mut(names).insert(target, name.clone());
        }
        DdlEvent::Dropped(tables) => records.retain_mut(|record| {
            let is_dropped = tables.contains(&record.oid());
            if is_dropped {
                record.is_published = false;
            }
            // Only a root's record tells that pgmi filled the partitions which were detached from it.
            !is_dropped || !record.source.partitions.is_empty()
        }),
        DdlEvent::SetUnlogged(tables) => {
            for record in records
                .iter_mut()
                .filter(|record| record.is_published && tables.contains(&record.oid()))
            {
                record.source.unlisted = None;
                record.unpublish();
            }
        }
        DdlEvent::Renamed(now) => {
            let before = names.clone();
            now.iter().for_each(|(table, name)| Arc::make_mut(names).insert(table, name.clone()));
            for record in records {
                let Some(target) = record.target else { continue };
                let Some(name) =
                    now.name_of(target).filter(|&name| before.name_of(target) != Some(name))
                else {
                    continue;
                };
                if name.schema != record.name.schema {
                    raise_doubt(record, Unlisted::PerhapsPublishedLater);
                }
                record.history.former_name =
                    Some(std::mem::replace(&mut record.name, name.clone()));
                record.common_name = name.clone();
            }
        }
        DdlEvent::ColumnsChanged { table, gone, present } => {
            let record = records.iter_mut().find(|record| record.oid() == table);
            let Some(columns) = record.and_then(|record| record.source.columns.as_mut()) else {
                return;
            };
            columns.retain(|column| !gone.contains(&column.name));
            for name in present {
                if columns.iter().all(|column| column.name != *name) {
                    columns.push(ColumnVersion {
                        number: 0,
                        name: name.clone(),
                        type_version: None,
                    });
                }
            }
        }
        DdlEvent::PartitionMoved { family, parents } => {
            for record in records.iter_mut().filter(|record| has_target_in(record, family)) {
                let is_parent = parents.contains(&record.oid());
                raise_doubt(
                    record,
                    if is_parent { Unlisted::HasOtherPartitions } else { Unlisted::Moved },
                );
            }
        }
        DdlEvent::PublicationsChanged => records
            .iter_mut()
            .for_each(|record| raise_doubt(record, Unlisted::PerhapsPublishedLater)),
        DdlEvent::MayDiffer(tables, gap) => {
            for record in records.iter_mut().filter(|record| has_target_in(record, tables)) {
                if record.is_published && record.state.is_streaming() {
                    notices.push(Notice::Info(format!(
                        "{} {gap}, so it is compared with the source",
                        record.name
                    )));
                }
                record.state = record.state.to_compare(gap);
            }
        }
        DdlEvent::DidNotFit(tables) => {
            for record in records.iter_mut().filter(|record| {
                tables.contains(&record.oid()) && record.state.possible_gap().is_some()
            }) {
                record.state = record.state.to_copy_again(Gap::RowMissing);
            }
        }
        DdlEvent::CopyRestarted { table, method } => {
            for record in records.iter_mut().filter(|record| record.oid() == table) {
                record.state = TableState::Stale { previous_copy: record.state.copy_lsn(), method };
            }
        }
    }
}

/// Notes why the stream may lack rows of a table, if only the stream has shown that table so far.
fn raise_doubt(record: &mut TableRecord, reason: Unlisted) {
    record.source.unlisted = record.source.unlisted.map(|earlier| earlier.max(reason));
}
