//! Which of several connections takes which of a transaction's changes. This does no I/O.
//!
//! The connections cannot see each other's rows. So all changes to one row must go to one of them, and
//! so must all changes to a table in which one row can be in another's way.

use std::hash::{Hash, Hasher};

use pgmi_core::model::oid::TargetOid;
use pgmi_core::sql::RelationMapping;
use pgmi_core::sql::key_range::integer;
use pgmi_wire::{Cell, Operation, RowChanges};
use rustc_hash::{FxHashMap, FxHasher};

/// Integer keys that differ only in this many low bits stay together, as their rows mostly do.
const BLOCK_BITS: u32 = 12;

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
        let rules = mapping
            .rules
            .as_ref()
            .filter(|rules| rules.has_independent_keys() && rules.has_exact_keys(mapping))?;
        let is_integer: Vec<bool> = mapping
            .keys
            .iter()
            .map(|&at| !mapping.relation.text && mapping.column(at).is_integer())
            .collect();
        let mut parts = vec![RowChanges::default(); self.connections];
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
                match integer(old).filter(|_| is_integer[key_number]) {
                    Some(key) => blocks = blocks.wrapping_add(key >> BLOCK_BITS),
                    None => old.hash(&mut hasher),
                }
            }
            parts[hasher.finish().wrapping_add_signed(blocks) as usize % self.connections]
                .push(operation, row);
        }
        let parts = parts.into_iter().enumerate().filter(|(_, part)| !part.rows().is_empty());
        Some(parts.map(|(connection, part)| (Some(connection), part)).collect())
    }
}
