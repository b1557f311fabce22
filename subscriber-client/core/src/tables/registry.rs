//! The one owner of the tables' states.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::ddl_events::follow_ddl;
use super::event::{DdlEvent, TableEvent};
use super::gaps::after_comparison;
use super::notice::Notice;
use super::published::{Published, Rules};
use super::reconcile::{Reconciled, match_by_name, reconcile};
use super::record::{Contents, CopyMethod, TableRecord, TableState};
use super::set::TableSet;
use super::stored::StoredRecord;
use crate::model::fingerprint::Fingerprint;
use crate::model::gap::Gap;
use crate::model::oid::SourceOid;
use crate::model::options::SubscriptionOptions;

/// It holds the tables as the target has stored them.
pub struct TableRegistry {
    tables: Arc<TableSet>,
}

/// The way from the stored tables to those after some events. Store `changed` and `gone`, and then commit it.
#[derive(Clone)]
pub struct Transition {
    before: Arc<TableSet>,
    after: Arc<TableSet>,
    notices: Vec<Notice>,
    requests_taken: Vec<SourceOid>,
}

impl TableRegistry {
    pub fn restore(records: Vec<TableRecord>, options: &SubscriptionOptions) -> Self {
        let mut tables =
            TableSet { rules: Rules::of(options), map: options.map.clone(), ..TableSet::default() };
        tables.reconciled.records = records;
        tables.positions = positions_of(tables.records());
        Self { tables: Arc::new(tables) }
    }

    pub fn tables(&self) -> &Arc<TableSet> {
        &self.tables
    }

    /// A transition that has no event yet.
    pub fn begin(&self) -> Transition {
        Transition {
            before: self.tables.clone(),
            after: self.tables.clone(),
            notices: Vec::new(),
            requests_taken: Vec::new(),
        }
    }

    pub fn handle(&self, event: TableEvent) -> Transition {
        let mut transition = self.begin();
        transition.then(event);
        transition
    }

    /// Call it once the transition's records have committed. It logs the notices.
    pub fn commit(&mut self, transition: Transition) {
        transition.notices.iter().for_each(Notice::log);
        self.tables = transition.after;
    }
}

fn positions_of(records: &[TableRecord]) -> FxHashMap<SourceOid, usize> {
    records.iter().enumerate().map(|(position, record)| (record.oid(), position)).collect()
}

impl Transition {
    /// The tables as they will be.
    pub fn tables(&self) -> &Arc<TableSet> {
        &self.after
    }

    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Adds something to say once the records have committed.
    pub fn note(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    pub fn changed(&self) -> Vec<StoredRecord> {
        let records =
            self.after.records().iter().filter(|_| !Arc::ptr_eq(&self.before, &self.after));
        records
            .filter(|&record| self.before.get(record.oid()) != Some(record))
            .map(StoredRecord::from)
            .collect()
    }

    pub fn gone(&self) -> Vec<SourceOid> {
        self.before
            .records()
            .iter()
            .map(TableRecord::oid)
            .filter(|&table| self.after.get(table).is_none())
            .collect()
    }

    /// Another command may ask for a copy at any time, and that request outlasts every write but those of these tables.
    pub fn requests_taken(&self) -> &[SourceOid] {
        &self.requests_taken
    }

    /// Has the events that follow decided under other rules.
    pub fn set_rules(&mut self, rules: Rules) {
        Arc::make_mut(&mut self.after).rules = rules;
    }

    pub fn then(&mut self, event: TableEvent) {
        let may_move_records = match &event {
            TableEvent::Ddl(
                DdlEvent::DidNotFit([]) | DdlEvent::Dropped([]) | DdlEvent::SetUnlogged([]),
            ) => return,
            TableEvent::Ddl(event) => {
                matches!(event, DdlEvent::TableSeen { .. } | DdlEvent::Dropped(_))
            }
            event => !matches!(event, TableEvent::ListingOutdated),
        };
        let tables = Arc::make_mut(&mut self.after);
        let notices = &mut self.notices;
        let records = &mut tables.reconciled.records;
        match event {
            TableEvent::Listed { published, names } => {
                tables.reconciled =
                    reconcile(records, published, (&names, &tables.map), tables.rules);
                notices.append(&mut tables.reconciled.notices);
                tables.names = Arc::new(names);
                tables.is_listed = true;
            }
            TableEvent::TargetNamesRead(names) => {
                for record in records
                    .iter_mut()
                    .filter(|record| record.target.is_none() && record.is_published)
                {
                    record.target = names.named(&record.name);
                }
                tables.reconciled =
                    Reconciled { records: std::mem::take(records), ..Reconciled::default() };
                tables.names = Arc::new(names);
                tables.is_listed = false;
            }
            TableEvent::ListingOutdated => tables.is_listed = false,
            TableEvent::PartitionsCreated => tables.reconciled.lacks_partition = false,
            TableEvent::StartedOver(published) => {
                *records = match_by_name(records, published);
                // A stored request may be under the OID that another table has now.
                self.requests_taken.extend(records.iter().map(TableRecord::oid));
            }
            TableEvent::PublicationsSwitched { former, new } => {
                switch_publications(records, former, new, notices)
            }
            TableEvent::PositionLost => {
                records.iter_mut().for_each(|record| record.state.forget_copy())
            }
            TableEvent::ProvedEqual(lsn) => {
                records.iter_mut().for_each(|record| record.state = TableState::copied_at(lsn))
            }
            TableEvent::CopiesRequested { tables: wanted, method } => {
                // A request that is waiting gives way only to one of `pgmi resync`.
                let gives_way = |record: &TableRecord| {
                    method == CopyMethod::Reload
                        || !matches!(record.state, TableState::Stale { .. })
                };
                for record in records
                    .iter_mut()
                    .filter(|record| wanted.contains(&record.oid()) && gives_way(record))
                {
                    record.state =
                        TableState::Stale { previous_copy: record.state.copy_lsn(), method };
                    self.requests_taken.push(record.oid());
                }
            }
            TableEvent::RequestsFound(found) => {
                for stored in found {
                    if let (Some(&position), Some(method)) =
                        (tables.positions.get(&stored.oid()), stored.state.copy_method())
                    {
                        let state = &mut records[position].state;
                        *state = TableState::Stale { previous_copy: state.copy_lsn(), method };
                    }
                }
            }
            TableEvent::CopiesBegin => {
                for record in
                    records.iter_mut().filter(|record| record.awaits_copy() && !record.is_syncing())
                {
                    let method = record.state.copy_method().unwrap_or(CopyMethod::Reload);
                    record.state =
                        TableState::Copying { previous_copy: record.state.copy_lsn(), method };
                    self.requests_taken.push(record.oid());
                }
            }
            TableEvent::CopiesCaughtUp(copies) => {
                for copy in copies {
                    if let Some(&position) = tables.positions.get(&copy.source.oid) {
                        records[position].state = TableState::copied_at(copy.snapshot_lsn);
                        records[position].source = copy.source.clone();
                    }
                }
            }
            TableEvent::CopyGivenUp { table, copy_lsn } => {
                if let Some(record) = find(records, table)
                    && let Some(CopyMethod::InPlace(gap)) = record.state.copy_method()
                {
                    record.state = TableState::copied_at(copy_lsn).to_compare(gap);
                }
            }
            TableEvent::RowMissing(table) => {
                if let Some(record) = find(records, table) {
                    record.state = record.state.to_copy_again(Gap::RowMissing);
                    if let Some(CopyMethod::InPlace(gap)) = record.state.copy_method() {
                        notices.push(Notice::Info(format!(
                            "{} {gap}, so it has to be copied again",
                            record.name
                        )));
                    }
                }
            }
            TableEvent::TargetsUnfit(unfit) => {
                for record in records.iter_mut().filter(|record| unfit.contains(&record.oid())) {
                    record.state = record.state.to_compare(Gap::TargetWasUnfit);
                }
            }
            TableEvent::Compared(results) => {
                for compared in results {
                    if let Some(record) = find(records, compared.source.oid)
                        && let Some(state) = after_comparison(record, compared, notices)
                    {
                        record.state = state;
                    }
                }
            }
            TableEvent::GapAccepted(table) => {
                if let Some(record) = find(records, table) {
                    record.state = after_accepted_gap(record);
                    self.requests_taken.push(table);
                }
            }
            TableEvent::Ddl(event) => follow_ddl(event, records, &mut tables.names, notices),
        }
        if may_move_records {
            tables.positions = positions_of(tables.records());
        }
    }
}

fn find(records: &mut [TableRecord], table: SourceOid) -> Option<&mut TableRecord> {
    records.iter_mut().find(|record| record.oid() == table)
}

/// Changes wait in the queue for a copy that has begun, so that copy has to end. It then keeps the rows that the source lacks.
fn after_accepted_gap(record: &TableRecord) -> TableState {
    let copy_lsn = record.state.copy_lsn();
    if record.is_syncing()
        || matches!(
            record.state.gap(),
            Some(Gap::CopyRestarted | Gap::RepairRequested | Gap::ExtraRowsKept)
        )
    {
        TableState::Stale {
            previous_copy: copy_lsn,
            method: CopyMethod::InPlace(Gap::ExtraRowsKept),
        }
    } else {
        TableState::Streaming { copy_lsn, contents: Contents::InSync }
    }
}

fn switch_publications(
    records: &mut [TableRecord],
    former: &[Published],
    new: &[Published],
    notices: &mut Vec<Notice>,
) {
    let [former, new] = [former, new].map(|tables| {
        tables
            .iter()
            .map(|table| (table.source.oid, table.source))
            .collect::<FxHashMap<SourceOid, &Fingerprint>>()
    });
    for record in records.iter_mut().filter(|record| record.is_published) {
        match (former.get(&record.oid()), new.get(&record.oid())) {
            (Some(then), Some(now)) if then.is_published_as(&record.source) => {
                record.source.memberships.clone_from(&now.memberships)
            }
            // Its changes are still in the stream, and must not be applied.
            (Some(_), None) => {
                notices.push(Notice::Info(format!(
                    "{} is no longer published; its rows stay on the target",
                    record.name
                )));
                record.unpublish();
            }
            _ => {}
        }
    }
}
