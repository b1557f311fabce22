//! Compares what is published now with what the target has recorded. For each table it decides
//! which target table its rows go to (`targets`), and whether the stream still covers it (`gaps`).
//! Nothing here talks to a server.

use rustc_hash::{FxHashMap, FxHashSet};

use super::gaps;
use super::notice::Notice;
use super::published::{Published, Rules};
use super::record::{CopyMethod, History, RecordFields, TableRecord, TableState, TargetNames};
use super::targets::{Binding, Targets};
use crate::model::fingerprint::Fingerprint;
use crate::model::gap::Gap;
use crate::model::name_map::NameMap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql::TableName;

#[derive(Debug, Clone, Default)]
pub struct Reconciled {
    /// The published tables in the order given, then those that have left.
    pub records: Vec<TableRecord>,
    pub notices: Vec<Notice>,
    /// Target tables whose source table has another name.
    pub renames: Vec<Rename>,
    /// Tables that have no target, and whose name there belongs to another table's target.
    pub blocked: Vec<SourceOid>,
    /// Target tables that have taken another's place. What happens to each depends on `names.empty`.
    pub new_targets: Vec<TargetOid>,
    /// The targets of the tables that have a new column. What happens to each depends on `names.old_rows_values`.
    pub widened: Vec<TargetOid>,
    /// The target of each table that is published on its own since it was detached, and that of its former root.
    pub detached: Vec<(TargetOid, TargetOid)>,
    /// Whether a partition is new under a published root, and the target has no table of its name.
    pub lacks_partition: bool,
}

pub(super) fn reconcile(
    saved: &[TableRecord],
    published: &[Published],
    (names, map): (&TargetNames, &NameMap),
    rules: Rules,
) -> Reconciled {
    let by_oid: FxHashMap<SourceOid, &TableRecord> =
        saved.iter().map(|record| (record.oid(), record)).collect();
    let listed: FxHashSet<SourceOid> = published.iter().map(|table| table.source.oid).collect();
    let mut left: Vec<TableRecord> = saved
        .iter()
        .filter(|record| !listed.contains(&record.oid()) && record.source.unlisted.is_none())
        .cloned()
        .collect();
    let roots: FxHashMap<SourceOid, &TableRecord> = (saved.iter())
        .flat_map(|root| root.source.partitions.iter().map(move |partition| (partition.oid, root)))
        .collect();
    let mut targets = Targets::new(&by_oid, published, names, map);
    left.iter_mut().for_each(|record| targets.find_for_unpublished(record));
    let predecessors = latest_by_target(&left);

    let mut out = Reconciled::default();
    for &table in published {
        let old = by_oid.get(&table.source.oid).copied();
        let binding = targets.binding(table, old);
        let mut record = TableRecord::from(RecordFields {
            name: table.name.clone(),
            source: table.source.clone(),
            is_published: true,
            target: binding.target(),
            common_name: table.name.clone(),
            state: rules.first_state(),
            history: old.map(|old| history_after(old, table.source)).unwrap_or_default(),
        });
        let predecessor =
            record.target.and_then(|target| predecessors.get(&target)).map(|&at| &mut left[at]);
        match old.filter(|old| old.state != TableState::New) {
            Some(old) if old.source.unlisted.is_some() && old.target == record.target => {
                record.state = gaps::after_listing(old, table.source, rules);
            }
            Some(old) if table.is_detaching && old.is_published && old.target == record.target => {
                (record.source, record.state) = (old.source.clone(), old.state.clone());
            }
            None if let Some(root) = roots.get(&record.oid()) => {
                record.state = gaps::after_detach(root, rules);
                out.detached.extend(
                    record
                        .target
                        .zip(root.target)
                        .filter(|_| !rules.ddl && listed.contains(&root.oid())),
                );
            }
            Some(old) => out.carry_over(old, (table, &mut record), binding, names, rules),
            None => {
                if let Some(old) = predecessor.as_deref().filter(|old| old.name == record.name) {
                    record.state = gaps::after_replacement(old, rules);
                }
            }
        }
        out.notices.extend(gaps::notice(old.map(|old| &old.state), &record));
        // The copy holds all that the table should, so the predecessor's backlog must not follow it.
        // A table that is meant to keep rows which the source has lost needs that backlog.
        let is_replaced =
            record.awaits_copy() && !rules.no_copy && record.source.publishes_all_actions();
        if let Some(predecessor) = predecessor.filter(|_| is_replaced) {
            (predecessor.target, predecessor.state) = (None, TableState::New);
        }
        if binding == Binding::Blocked {
            out.blocked.push(record.oid());
        }
        if let Some(old) = old {
            out.compare_names(old, &mut record, (names, map), rules);
        }
        out.records.push(record);
    }
    out.keep_unpublished(left);
    out
}

fn history_after(old: &TableRecord, now: &Fingerprint) -> History {
    let mut history = old.history.clone();
    let present = now.columns.as_deref().unwrap_or_default();
    if !now.has_columns_of(&old.source) {
        history
            .former_columns
            .extend(old.source.columns.iter().flatten().map(|column| column.name.clone()));
        history.former_columns.retain(|name| present.iter().all(|column| column.name != *name));
    }
    history
}

/// Of the tables that have left, the last one to write to each target table, by its position.
fn latest_by_target(left: &[TableRecord]) -> FxHashMap<TargetOid, usize> {
    let mut order: Vec<usize> = (0..left.len()).collect();
    order.sort_by_key(|&at| (left[at].is_published, left[at].oid()));
    order.into_iter().filter_map(|at| Some((left[at].target?, at))).collect()
}

impl Reconciled {
    /// Sets the state of a table that has had rows applied or copied.
    fn carry_over(
        &mut self,
        old: &TableRecord,
        (table, record): (Published, &mut TableRecord),
        binding: Binding,
        names: &TargetNames,
        rules: Rules,
    ) {
        let (target, gap) = match binding {
            Binding::Same(target) => {
                let last_column =
                    |table: &Fingerprint| Some(table.columns.as_ref()?.last()?.number);
                let is_wider = last_column(&old.source)
                    .is_some_and(|last| last_column(table.source) > Some(last));
                self.widened.extend((is_wider && !rules.ddl).then_some(target));
                record.state = gaps::next_state(old, table, names, rules);
                return;
            }
            Binding::Missing | Binding::Blocked => {
                // Nothing has to stop until a change needs the table that was dropped.
                let is_dropped = old.target.is_some_and(|target| names.name_of(target).is_none());
                if is_dropped && !rules.copy_schema || rules.no_copy {
                    record.target = old.target.filter(|_| is_dropped);
                    record.state = gaps::next_state(old, table, names, rules);
                }
                return;
            }
            Binding::Other(target) => (target, Gap::TargetReplaced),
        };
        self.new_targets.push(target);
        let name = &record.name;
        let needs_copy =
            !rules.no_copy && (names.empty.contains(&target) || !old.state.is_streaming());
        let former = old.target.and_then(|oid| names.name_of(oid));
        let former = former.map_or(String::new(), |former| {
            format!("; the earlier one, now {former}, gets no more rows")
        });
        let next = if needs_copy { "it is copied" } else { "its changes go there" };
        let named = names.name_of(target).unwrap_or(name);
        self.notices.push(Notice::Warning(format!(
            "the target has another table named {named}, so {next}{former}"
        )));
        if !needs_copy {
            record.state = gaps::next_state(old, table, names, rules);
            record.state = match record.state {
                TableState::Streaming { .. } => record.state.to_compare(gap),
                // These rows are not pgmi's to remove.
                _ => TableState::New,
            };
        }
    }

    fn compare_names(
        &mut self,
        old: &TableRecord,
        record: &mut TableRecord,
        (names, map): (&TargetNames, &NameMap),
        rules: Rules,
    ) {
        let wanted = map.apply(&record.name);
        if let Some(table) = record.target
            && let Some(from) = names.name_of(table).filter(|name| **name != *wanted)
        {
            self.renames.push(Rename { table, from: from.clone(), to: wanted.into_owned() });
            record.common_name = old.common_name.clone();
        }
        if !rules.copy_schema || rules.ddl {
            return;
        }
        let before: FxHashMap<SourceOid, &Option<TableName>> = old
            .source
            .partitions
            .iter()
            .map(|partition| (partition.oid, &partition.name))
            .collect();
        for partition in &mut record.source.partitions {
            let Some(to) = partition.name.clone().filter(|name| names.named(name).is_none()) else {
                continue;
            };
            match before.get(&partition.oid) {
                None => self.lacks_partition = true,
                // A schema copy would create the partition a second time.
                Some(Some(from)) if let Some(table) = names.named(from) => {
                    partition.name = Some(from.clone());
                    self.renames.push(Rename { table, from: from.clone(), to });
                }
                Some(_) => {}
            }
        }
    }

    /// A table that has left keeps its record, since its earlier changes may still be in the stream.
    /// Of tables that had the same name, only the last to leave does, which bounds their number.
    fn keep_unpublished(&mut self, left: Vec<TableRecord>) {
        let published: FxHashSet<TableName> =
            self.records.iter().map(|record| record.name.clone()).collect();
        let leaving: FxHashSet<TableName> = left
            .iter()
            .filter(|record| record.is_published)
            .map(|record| record.name.clone())
            .collect();
        for mut record in left {
            if !record.is_published && leaving.contains(&record.name) {
                continue;
            }
            if record.is_published && !published.contains(&record.name) {
                self.notices.push(Notice::Info(format!(
                    "{} is no longer published; its rows stay on the target",
                    record.name
                )));
            }
            record.is_published = false;
            self.records.push(record);
        }
    }
}

/// For `pgmi resync --all`, after which the source may be another server, with other OIDs. Gives the
/// records that a published table has the name of, as that table's.
pub fn match_by_name(saved: &[TableRecord], published: &[Published]) -> Vec<TableRecord> {
    let mut by_name: Vec<&TableRecord> = saved.iter().collect();
    by_name.sort_by_key(|record| record.is_published);
    let by_name: FxHashMap<&TableName, &TableRecord> =
        by_name.into_iter().map(|record| (&record.name, record)).collect();
    let adopt = |table: &Published| {
        let old = *by_name.get(table.name)?;
        let state = if old.state == TableState::New {
            TableState::New
        } else {
            TableState::Stale { previous_copy: None, method: CopyMethod::Reload }
        };
        Some(TableRecord::from(RecordFields {
            source: table.source.clone(),
            is_published: true,
            state,
            ..(**old).clone()
        }))
    };
    published.iter().filter_map(adopt).collect()
}

/// A target table whose source table has another name.
#[derive(Debug, Clone, PartialEq)]
pub struct Rename {
    pub table: TargetOid,
    pub from: TableName,
    pub to: TableName,
}
