//! The condition that finds the one row that an update or a delete is meant for.
//!
//! - With a unique index on the key, its operator classes and collations decide what is equal. The
//!   type's own `=` can be coarser, and would then match several rows.
//! - With none, only a row that is identical in the key's columns can be the right one.
//! - Under REPLICA IDENTITY FULL, the target's identity index or primary key decides, as in native
//!   replication. Without one, an identical row is taken first, and then an equal one.

use pgmi_wire::Identity;

use super::equality::Equality;
use super::statements::Builder;
use super::table::{MemberKind, TargetColumn};
use crate::model::sql;

/// Types whose `=` is true only for values that are the same in every way, given a deterministic
/// collation.
const EXACT_TYPES: [&str; 14] = [
    "bool",
    "int2",
    "int4",
    "int8",
    "oid",
    "uuid",
    "date",
    "time",
    "timestamp",
    "timestamptz",
    "bytea",
    "enum",
    "text",
    "varchar",
];

/// What a key is compared as, where the target's column is narrower than the source's.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    /// The source's value. Rounded, it could be the key of another row.
    AsSent,
    /// What an INSERT of it would store.
    AsStored,
}

/// A key column, and the cell that holds its old value.
#[derive(Clone, Copy)]
struct Key<'a> {
    column: &'a TargetColumn,
    index: usize,
    cell: usize,
}

impl<'a> Builder<'a> {
    pub(super) fn find_row(&mut self, precision: Precision) -> String {
        let mapping = self.mapping;
        let keys: Vec<Key> = (mapping.keys.iter().zip(mapping.width()..))
            .map(|(&index, cell)| Key { column: mapping.column(index), index, cell })
            .collect();
        let (index, is_full) =
            (mapping.lookup_index(), mapping.relation.identity == Identity::Full);
        if is_full && index.is_none() {
            return self.find_whole_row(&keys, precision);
        }
        let (mut conditions, mut unindexed) = (Vec::new(), Vec::new());
        for &key in &keys {
            let indexed = index.iter().flat_map(|index| index.keys.iter().flatten());
            let equalities: Vec<&Equality> = indexed
                .filter(|indexed| indexed.column == key.column.name)
                .map(|indexed| &indexed.equality)
                .collect();
            if equalities.is_empty() && !is_full {
                unindexed.push(key);
                conditions
                    .extend(key.column.equality.as_ref().map(|e| self.equal(key, e, precision)));
            }
            conditions.extend(equalities.into_iter().map(|e| self.equal(key, e, precision)));
        }
        conditions
            .extend(self.identical(unindexed.into_iter().filter(|key| !is_exact(key.column))));
        sql::join(conditions, " AND ")
    }

    /// Several rows may be equal, and only one of them is taken.
    fn find_whole_row(&mut self, keys: &[Key<'a>], precision: Precision) -> String {
        let table = &self.mapping.table;
        // The target computes these from the others, and may compute another value than the source.
        let is_computed = |key: &Key| {
            table.family.iter().any(|member| member.generated.contains(&key.column.name))
        };
        let keys: Vec<Key> = keys.iter().copied().filter(|key| !is_computed(key)).collect();
        let mut choices = Vec::new();
        let equal = self.equal_or_null(&keys, precision);
        if keys.iter().any(|key| key.column.equality.is_some() && !is_exact(key.column)) {
            let identical =
                self.identical(keys.iter().copied().filter(|key| !is_exact(key.column)));
            choices.push(format!("{equal} AND {}", identical.unwrap_or_default()));
        }
        choices.push(equal);
        if let Some(keys) = self.keys_of_partitions(&keys) {
            choices.push(self.equal_or_null(&keys, Precision::AsSent));
        }
        let place = if table.is_partitioned { "t.tableoid, t.ctid" } else { "t.ctid" };
        let rows = table.own_rows();
        let selects = (choices.iter())
            .map(|condition| format!("(SELECT {place} FROM {rows} t WHERE {condition} LIMIT 1)"));
        format!(
            "({place}) = (SELECT * FROM ({}) AS found LIMIT 1)",
            sql::join(selects, " UNION ALL ")
        )
    }

    /// If every partition has a key of its own, the columns that pick a partition and a row in it.
    fn keys_of_partitions(&self, keys: &[Key<'a>]) -> Option<Vec<Key<'a>>> {
        let table = &self.mapping.table;
        let mut names = std::collections::BTreeSet::new();
        for member in table.family.iter().filter(|_| table.is_partitioned) {
            if member.kind == MemberKind::Partitioned {
                names.extend(member.partition_key.iter().map(Option::as_ref));
            } else {
                names.extend(member.identity_key.as_ref()?.iter().map(Some));
            }
        }
        let find =
            |name: Option<&String>| keys.iter().copied().find(|key| Some(&key.column.name) == name);
        let found: Option<Vec<Key>> = names.into_iter().map(find).collect();
        found.filter(|found| !found.is_empty() && table.has_partition_keys())
    }

    /// A column with no equality must be identical. One outside all unique indexes is compared as it
    /// was stored, since rows that differ only in what was rounded off are the same on the target.
    fn equal_or_null(&mut self, keys: &[Key<'a>], precision: Precision) -> String {
        let mut conditions = vec!["true".to_owned()];
        for &key in keys {
            let Some(equality) = &key.column.equality else { continue };
            let indexes = &self.mapping.table.unique_indexes;
            let is_unique = indexes.iter().any(|index| index.has_column(&key.column.name));
            let equal =
                self.equal(key, equality, if is_unique { precision } else { Precision::AsStored });
            // IS NULL would also be true for a composite value whose fields are all null.
            let (name, value) = (self.name(key.index), self.value(key.cell));
            conditions.push(format!(
                "({equal} OR t.{name} IS NOT DISTINCT FROM NULL AND {value} IS NOT DISTINCT FROM NULL)"
            ));
        }
        conditions.extend(
            self.identical(keys.iter().copied().filter(|key| key.column.equality.is_none())),
        );
        sql::join(conditions, " AND ")
    }

    /// Text tells 2.5 from 2.50 and 0 from -0, and works for types that have no equality.
    fn identical(&mut self, keys: impl Iterator<Item = Key<'a>>) -> Option<String> {
        let (stored, sent): (Vec<String>, Vec<String>) =
            keys.map(|key| (format!("t.{}", self.name(key.index)), self.as_stored(key))).unzip();
        if stored.is_empty() {
            return None;
        }
        Some(format!(
            "ROW({})::text COLLATE \"C\" = ROW({})::text",
            sql::list(stored),
            sql::list(sent)
        ))
    }

    fn as_stored(&mut self, key: Key) -> String {
        format!("{}::{}", self.value(key.cell), key.column.stored_type())
    }

    fn equal(&mut self, key: Key, equality: &Equality, precision: Precision) -> String {
        let (stored, sent) = (format!("t.{}", self.name(key.index)), self.value(key.cell));
        let (value, guard) = match precision {
            Precision::AsSent => (sent, self.survives_input(key, &stored)),
            Precision::AsStored => (self.as_stored(key), fits_length(key.column, &sent)),
        };
        let equal = equality.compare(&stored, &value, Some(&key.column.type_info.base.name));
        sql::join([equal].into_iter().chain(guard), " AND ")
    }

    /// The input functions of some types round or cut the text of another type. For those, this
    /// compares the key once more, in a type that holds all of it.
    fn survives_input(&mut self, key: Key, stored: &str) -> Option<String> {
        let (source, target) = (&self.mapping.relation.columns[key.index], &key.column.type_info);
        let [target] = target.parts.as_slice() else { return None };
        if !self.mapping.relation.text || source.type_shape == *target {
            return None;
        }
        let (via, wider) = match target.as_str() {
            "float4" | "float8" => ("::text", "numeric"),
            "money" => ("", "numeric"),
            "date" => ("", "timestamp"),
            "name" | "char" => ("", "text"),
            "time" | "timetz" if source.type_shape.starts_with("timest") => ("", "text"),
            "time" if source.type_shape == "timetz" => ("", "text"),
            _ => return None,
        };
        Some(format!("{stored}{via}::{wider} = {}::{wider}", self.text(key.cell)))
    }
}

fn is_exact(column: &TargetColumn) -> bool {
    column.is_deterministic && column.type_info.is_any_of(&EXACT_TYPES)
}

/// A cast cuts a string that is too long, where an INSERT fails unless only spaces are lost.
fn fits_length(column: &TargetColumn, value: &str) -> Option<String> {
    let parts: Vec<&str> = column.type_info.parts.iter().map(String::as_str).collect();
    let unlimited = match parts.as_slice() {
        _ if column.stored_type() == column.type_info.base.name => return None,
        ["varchar" | "bpchar"] => "bpchar",
        ["array", "varchar" | "bpchar"] => "bpchar[]",
        ["bit" | "varbit"] => "varbit",
        ["array", "bit" | "varbit"] => "varbit[]",
        _ => return None,
    };
    let stored = column.stored_type();
    Some(format!("{value}::{unlimited} OPERATOR(pg_catalog.=) {value}::{stored}::{unlimited}"))
}
