//! The span of a set's keys. Where they lie close together, scanning that span once costs the
//! target much less than looking each key up.

use pgmi_wire::Cell;

use super::RelationMapping;
use crate::model::sql::ident;

/// The span may hold this many possible keys for each one in the set, which bounds the scan.
const MAX_KEYS_PER_ROW: u64 = 4;
const MIN_ROWS: usize = 256;

pub struct KeyRange<'a> {
    mapping: &'a RelationMapping,
    /// `None` unless the key is one integer.
    bounds: Option<(i64, i64)>,
}

impl<'a> KeyRange<'a> {
    pub fn of(mapping: &'a RelationMapping) -> Self {
        let is_integer =
            |key: usize| mapping.column(key).type_info.is_any_of(&["int2", "int4", "int8"]);
        // Under another equality, a key could match a row outside the span.
        let mut index_keys =
            mapping.lookup_index().into_iter().flat_map(|index| index.keys.iter().flatten());
        let fits = matches!(mapping.keys[..], [key] if is_integer(key))
            && index_keys.all(|key| key.equality.is_built_in());
        Self { mapping, bounds: fits.then_some((i64::MAX, i64::MIN)) }
    }

    /// Takes a row as `RelationMapping::spread` lays it out.
    pub fn add(&mut self, cells: &[Cell]) {
        self.bounds = self.bounds.and_then(|(low, high)| {
            let Some(Cell::Value([first, rest @ ..])) = cells.last() else { return None };
            let key =
                rest.iter().fold(i64::from(*first as i8), |key, &byte| key << 8 | i64::from(byte));
            Some((low.min(key), high.max(key)))
        });
    }

    pub fn condition_if_dense(&self, rows: usize) -> Option<String> {
        let (low, high) = self.bounds?;
        let name = ident(&self.mapping.column(*self.mapping.keys.first()?).name);
        (rows >= MIN_ROWS && high.abs_diff(low) < MAX_KEYS_PER_ROW * rows as u64)
            .then(|| format!("t.{name} OPERATOR(pg_catalog.>=) '{low}'::int8 AND t.{name} OPERATOR(pg_catalog.<=) '{high}'::int8"))
    }
}
