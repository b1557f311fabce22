//! Which target table a source table's rows go to.
//!
//! A table keeps the target that it has, whatever either is called now. Its name decides only when
//! it has none, or when the target alone has given that name to another table.

use rustc_hash::{FxHashMap, FxHashSet};

use super::published::Published;
use super::record::{TableRecord, TableState, TargetNames};
use crate::model::name_map::NameMap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql::TableName;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Binding {
    /// The table that its rows have gone to so far, or its first.
    Same(TargetOid),
    /// Another table has the name that its target had.
    Other(TargetOid),
    Missing,
    /// The table of its name is another published table's target.
    Blocked,
}

impl Binding {
    pub fn target(self) -> Option<TargetOid> {
        match self {
            Self::Same(target) | Self::Other(target) => Some(target),
            Self::Missing | Self::Blocked => None,
        }
    }
}

pub(super) struct Targets<'a> {
    names: &'a TargetNames,
    map: &'a NameMap,
    /// No two published tables get the same target.
    taken: FxHashSet<TargetOid>,
    settled: FxHashMap<SourceOid, Binding>,
}

impl<'a> Targets<'a> {
    /// Settles the tables that have a claim on a target, before any table gets one by its name.
    pub fn new(
        saved: &FxHashMap<SourceOid, &TableRecord>,
        published: &[Published],
        names: &'a TargetNames,
        map: &'a NameMap,
    ) -> Self {
        let mut targets =
            Self { names, map, taken: FxHashSet::default(), settled: FxHashMap::default() };
        let mut known: Vec<(Published, &TableRecord)> = published
            .iter()
            .filter_map(|&table| Some((table, *saved.get(&table.source.oid)?)))
            .collect();
        // A table that comes back may find that its replacement has its target.
        known.sort_by_key(|(_, old)| !old.is_published);
        for (_, old) in &known {
            if let Some(target) = old.target.filter(|&target| names.name_of(target).is_some()) {
                targets.claim(old.oid(), Binding::Same(target));
            }
        }
        targets
    }

    /// The target's table for a name on the source.
    fn named(&self, name: &TableName) -> Option<TargetOid> {
        self.names.named(&self.map.apply(name))
    }

    fn claim(&mut self, table: SourceOid, binding: Binding) {
        if binding.target().is_some_and(|target| self.taken.insert(target)) {
            self.settled.insert(table, binding);
        }
    }

    /// Finds the target for the backlog of a table that has left, if none was recorded.
    pub fn find_for_unpublished(&self, record: &mut TableRecord) {
        if record.target.is_some() || record.state == TableState::New {
            return;
        }
        match self.named(&record.name) {
            Some(target) if self.taken.contains(&target) => record.state = TableState::New,
            target => record.target = target,
        }
    }

    pub fn binding(&mut self, table: Published, old: Option<&TableRecord>) -> Binding {
        let settled = self.settled.get(&table.source.oid).copied();
        let was_renamed_on_source = old.is_some_and(|old| old.common_name != *table.name);
        if let Some(settled) = settled.filter(|_| was_renamed_on_source) {
            return settled;
        }
        match self.named(table.name) {
            Some(named) if self.taken.insert(named) => {
                if old.is_some_and(|old| old.target.is_some()) {
                    Binding::Other(named)
                } else {
                    Binding::Same(named)
                }
            }
            Some(_) => settled.unwrap_or(Binding::Blocked),
            None => settled.unwrap_or(Binding::Missing),
        }
    }
}
