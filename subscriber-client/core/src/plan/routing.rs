//! Which of several connections takes which changes. A `Router` decides as a large transaction arrives, and `share`
//! divides changes that are all known.
//!
//! The connections cannot see each other's rows. So all changes to one row must go to one of them, and
//! so must all changes to a table in which one row can be in another's way.

use std::cmp::Reverse;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use pgmi_wire::{Cell, Operation, RowChanges};
use rustc_hash::{FxHashMap, FxHasher};

use crate::model::oid::TargetOid;
use crate::sql::RelationMapping;
use crate::sql::key_range::integer;

/// Integer keys that differ only in this many low bits stay together, as their rows mostly do.
const BLOCK_BITS: u32 = 12;
/// A table is divided only if each connection gets this many of its changes.
const MIN_PART_ROWS: usize = 8;

/// The changes to one table, in their order.
pub type TablePart = (Arc<RelationMapping>, RowChanges);

/// What becomes of integer keys that are close to each other.
#[derive(Clone, Copy, PartialEq)]
enum NearKeys {
    Together,
    /// Ordinary traffic is often on the newest rows, which would all go to one connection.
    Apart,
}

#[derive(Clone, Copy, PartialEq)]
enum TableRoute {
    /// It has had only inserts, each batch on any connection.
    Any,
    /// For the mapping with this id.
    ByKey(u64),
    First,
}

pub struct Router {
    connections: usize,
    /// Whether the transaction began with nothing but inserts.
    is_load: bool,
    routes: FxHashMap<TargetOid, TableRoute>,
}

impl Router {
    pub fn new(connections: usize, is_load: bool) -> Self {
        Self { connections, is_load, routes: FxHashMap::default() }
    }

    /// The parts, each with its connection, or `None` for any. There are none if the changes may depend
    /// on rows of another connection.
    pub fn split(
        &mut self,
        mapping: &RelationMapping,
        changes: RowChanges,
    ) -> Vec<(Option<usize>, RowChanges)> {
        if self.connections == 1 {
            return vec![(Some(0), changes)];
        }
        let is_insert = changes.only_operation() == Some(Operation::Insert);
        let known = self.routes.get(&mapping.table.oid).copied();
        let (route, parts) = match known {
            None | Some(TableRoute::Any) if is_insert && self.is_load => {
                (TableRoute::Any, vec![(None, changes)])
            }
            Some(TableRoute::First) => (TableRoute::First, vec![(Some(0), changes)]),
            None => match self.by_key(mapping, &changes) {
                Some(parts) => (TableRoute::ByKey(mapping.id), parts),
                None => (TableRoute::First, vec![(Some(0), changes)]),
            },
            Some(route) if route == TableRoute::ByKey(mapping.id) => {
                (route, self.by_key(mapping, &changes).unwrap_or_default())
            }
            Some(route) => (route, Vec::new()),
        };
        self.routes.insert(mapping.table.oid, route);
        parts
    }

    fn by_key(
        &self,
        mapping: &RelationMapping,
        changes: &RowChanges,
    ) -> Option<Vec<(Option<usize>, RowChanges)>> {
        let parts = by_key(mapping, changes, self.connections, NearKeys::Together)?;
        let parts = parts.into_iter().enumerate().filter(|(_, part)| !part.rows().is_empty());
        Some(parts.map(|(connection, part)| (Some(connection), part)).collect())
    }
}

/// Divides the changes of some tables into at most `connections` shares of about one size. Each table is named once.
pub fn share(mut tables: Vec<TablePart>, connections: usize) -> Vec<Vec<TablePart>> {
    tables.sort_by_key(|(_, changes)| Reverse(changes.rows().len()));
    let mut shares: Vec<(usize, Vec<TablePart>)> = vec![(0, Vec::new()); connections];
    for (mapping, changes) in tables {
        let divided = match changes.only_operation() {
            _ if changes.rows().len() < MIN_PART_ROWS * connections => None,
            Some(Operation::Insert) => Some(in_runs(&changes, connections)),
            _ => by_key(&mapping, &changes, connections, NearKeys::Apart),
        };
        shares.sort_by_key(|(rows, _)| *rows);
        for ((rows, share), part) in shares.iter_mut().zip(divided.unwrap_or_else(|| vec![changes]))
        {
            *rows += part.rows().len();
            share.extend((!part.rows().is_empty()).then(|| (mapping.clone(), part)));
        }
    }
    shares.into_iter().map(|(_, share)| share).filter(|share| !share.is_empty()).collect()
}

fn in_runs(changes: &RowChanges, count: usize) -> Vec<RowChanges> {
    let mut parts = vec![RowChanges::default(); count];
    for (at, (operation, row)) in changes.iter().enumerate() {
        parts[at * count / changes.rows().len()].push(operation, row);
    }
    parts
}

/// `None` if a key changes, or one row can be in another's way.
fn by_key(
    mapping: &RelationMapping,
    changes: &RowChanges,
    count: usize,
    near_keys: NearKeys,
) -> Option<Vec<RowChanges>> {
    let rules = mapping
        .rules
        .as_ref()
        .filter(|rules| rules.has_independent_keys() && rules.has_exact_keys(mapping))?;
    let goes_by_block = |&at: &usize| {
        near_keys == NearKeys::Together && !mapping.relation.text && mapping.column(at).is_integer()
    };
    let goes_by_block: Vec<bool> = mapping.keys.iter().map(goes_by_block).collect();
    let mut parts = vec![RowChanges::default(); count];
    let mut cells = Vec::new();
    for (operation, row) in changes.iter() {
        mapping.spread(operation, row, &mut cells);
        let mut hasher = FxHasher::default();
        let mut blocks = 0i64;
        for &key_number in &rules.identifying {
            let new = cells[mapping.keys[key_number]];
            let old = cells[mapping.width() + key_number];
            if new != Cell::Unchanged && new != old {
                return None;
            }
            match integer(old).filter(|_| goes_by_block[key_number]) {
                Some(key) => blocks = blocks.wrapping_add(key >> BLOCK_BITS),
                None => old.hash(&mut hasher),
            }
        }
        parts[hasher.finish().wrapping_add_signed(blocks) as usize % count].push(operation, row);
    }
    Some(parts)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::fixtures;

    /// Each change has an operation, a new key and an old one.
    fn table(changes: impl Iterator<Item = (Operation, u32, u32)>) -> TablePart {
        let mut rows = RowChanges::default();
        for (operation, new, old) in changes {
            let [new, old] = [new, old].map(u32::to_be_bytes);
            let cells = [Cell::Value(&new), Cell::Null, Cell::Value(&old)];
            rows.push_cells(
                operation,
                cells.into_iter().take(if operation == Operation::Update { 3 } else { 2 }),
            );
        }
        (Arc::new(fixtures::mapping(fixtures::table())), rows)
    }

    fn sizes(tables: Vec<TablePart>) -> Vec<usize> {
        let rows = |share: Vec<TablePart>| share.iter().map(|(_, part)| part.rows().len()).sum();
        let mut sizes: Vec<usize> = share(tables, 4).into_iter().map(rows).collect();
        sizes.sort_unstable();
        sizes
    }

    #[test]
    fn inserts_are_divided_evenly_and_a_table_whose_keys_change_stays_whole() {
        let inserts = |count: u32| table((0..count).map(|n| (Operation::Insert, n, n)));
        let moves = || table((0..100).map(|n| (Operation::Update, n + 1, n)));
        assert_eq!(sizes(vec![inserts(100)]), [25; 4]);
        assert_eq!(sizes(vec![inserts(10)]), [10]);
        assert_eq!(sizes(vec![moves()]), [100]);
        assert_eq!(
            sizes(vec![moves(), inserts(10), moves(), inserts(5), inserts(3)]),
            [8, 10, 100, 100]
        );
    }

    #[test]
    fn all_changes_to_a_key_go_to_one_share() {
        let changes = (0..3000).map(|n| {
            (
                if n < 1000 { Operation::Insert } else { Operation::Update },
                n % 1000 * 4,
                n % 1000 * 4,
            )
        });
        let shares = share(vec![table(changes)], 4);
        assert_eq!(shares.len(), 4);
        for (_, part) in shares.iter().flatten() {
            let mut counts = FxHashMap::<Option<Cell>, usize>::default();
            part.iter().for_each(|(_, row)| *counts.entry(row.cells().next()).or_default() += 1);
            assert!(
                counts.len() > 200 && counts.values().all(|&count| count == 3),
                "{}",
                counts.len()
            );
        }
    }
}
