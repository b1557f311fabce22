//! The condition that finds the one row that an update or a delete is meant for.
//!
//! - With a unique index on the key, its operator classes and collations decide what is equal. The
//!   type's own `=` can be coarser, and would then match several rows.
//! - With none, only a row that is identical in the key's columns can be the right one.
//! - Under REPLICA IDENTITY FULL, the target's identity index or primary key decides, as in native
//!   replication. Without one, an identical row is taken first, and then an equal one.

use pgmi_wire::Identity;

use super::RelationMapping;
use super::TargetTable;
use super::equality::Equality;
use super::statements::Builder;
use super::table::{Index, IndexKey, MemberKind, TargetColumn};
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

/// How the condition on the key's unique index is written.
enum Search<'a> {
    Plain,
    /// So that only an index lookup can serve it.
    ForIndex,
    /// So that the index's order is of use. This gets the ORDER BY.
    InOrder(&'a mut String),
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
        self.find_row_with(precision, Search::Plain)
    }

    pub(super) fn find_row_by_index(&mut self) -> String {
        self.find_row_with(Precision::AsSent, Search::ForIndex)
    }

    /// Whether the planner could take a worse index than the key's, or scan a whole one.
    pub(super) fn needs_ordered_search(&self) -> bool {
        let table = &self.mapping.table;
        let Some(own) =
            self.mapping.lookup_index().filter(|_| !table.is_partitioned && !table.is_of_citus())
        else {
            return false;
        };
        let names = || own.keys.iter().flatten().map(|key| &key.column);
        let is_rival = |index: &Index| {
            let leading = index.keys.iter().flatten().map(|key| &key.column).take(names().count());
            index.columns.iter().flatten().any(|name| own.has_column(name)) && !leading.eq(names())
        };
        table.indexes().any(is_rival)
            || names().take(1).filter_map(|name| table.column(name)).any(|c| c.type_info.is_array())
    }

    /// A query for `what` of the row with the key, through the key's unique index.
    pub(super) fn search_by_key(&mut self, what: &str) -> String {
        let mut order = String::new();
        self.needs_plain_scans = self.needs_ordered_search();
        let search =
            if self.needs_plain_scans { Search::InOrder(&mut order) } else { Search::Plain };
        let found = self.find_row_with(Precision::AsSent, search);
        let table = &self.mapping.table;
        format!(
            "SELECT {what} FROM {} t WHERE {found} {order} {}",
            table.own_rows(),
            first_only(table)
        )
    }

    fn find_row_with(&mut self, precision: Precision, mut search: Search) -> String {
        let mapping = self.mapping;
        let keys: Vec<Key> = (mapping.keys.iter().zip(mapping.width()..))
            .map(|(&index, cell)| Key { column: mapping.column(index), index, cell })
            .collect();
        let (index, is_full) =
            (mapping.lookup_index(), mapping.relation.identity == Identity::Full);
        if is_full && index.is_none() {
            return self.find_whole_row(&keys, precision);
        }
        let (mut conditions, mut unindexed) = (Vec::from_iter(self.in_its_shard()), Vec::new());
        let indexed = index.and_then(|index| index.keys.as_deref()).unwrap_or_default();
        for (at, IndexKey { column, equality, .. }) in indexed.iter().enumerate() {
            let Some(&key) = keys.iter().find(|key| key.column.name == *column) else { continue };
            let (stored, sent) = (format!("t.{}", self.name(key.index)), self.value(key.cell));
            let kind = &key.column.type_info;
            let special = match &mut search {
                Search::ForIndex if at == 0 => {
                    Some(equality.compare_for_index(&stored, &sent, kind))
                }
                Search::InOrder(order) if at + 1 == indexed.len() => equality
                    .search_in_order(&stored, &sent, Some(&kind.base.name))
                    .map(|(range, by)| {
                        **order = by;
                        range
                    }),
                _ => None,
            };
            match special {
                Some(condition) => conditions
                    .extend([condition].into_iter().chain(self.survives_input(key, &stored))),
                None => conditions.push(self.equal(key, equality, precision)),
            }
        }
        for &key in keys.iter().filter(|_| !is_full) {
            if !index.is_some_and(|index| index.has_column(&key.column.name)) {
                unindexed.push(key);
                conditions
                    .extend(key.column.equality.as_ref().map(|e| self.equal(key, e, precision)));
            }
        }
        // Citus refuses that comparison in a write. A key that matches several rows is still an error.
        if !mapping.table.is_of_citus() {
            conditions
                .extend(self.identical(unindexed.into_iter().filter(|key| !is_exact(key.column))));
        }
        sql::join(conditions, " AND ")
    }

    /// A condition so plain that Citus sends the whole statement to one shard.
    fn in_its_shard(&mut self) -> Option<String> {
        let (place, column) =
            (self.mapping.distribution_key()?, self.mapping.table.distribution_column()?);
        let (name, sent) = (sql::ident(&column.name), self.value(self.mapping.width() + place));
        Some(format!("t.{name} {} {sent}", column.equality.as_ref()?.operator()))
    }

    /// Several rows may be equal, and only one of them is taken.
    fn find_whole_row(&mut self, keys: &[Key<'a>], precision: Precision) -> String {
        let table = &self.mapping.table;
        // The target computes these from the others, and may compute another value than the source.
        let keys: Vec<Key> =
            keys.iter().copied().filter(|key| !table.is_computed(&key.column.name)).collect();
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
        let place = match (table.is_partitioned, table.is_of_citus()) {
            (false, _) => "t.ctid".to_owned(),
            (true, false) => "t.tableoid, t.ctid".to_owned(),
            // Citus garbles the comparison of a row with a subquery in a write.
            (true, true) => table.place(),
        };
        let (rows, shard) = (
            table.own_rows(),
            self.in_its_shard().map(|shard| shard + " AND ").unwrap_or_default(),
        );
        let selects = (choices.iter()).map(|condition| {
            format!("(SELECT {place} FROM {rows} t WHERE {shard}{condition} LIMIT 1)")
        });
        format!(
            "{shard}({place}) = (SELECT * FROM ({}) AS found LIMIT 1)",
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
        let (via, wider) = wider_type(self.mapping, key.index)?;
        Some(format!("{stored}{via}::{wider} = {}::{wider}", self.text(key.cell)))
    }
}

/// A cast on the way to a type that holds all of the source's value, and that type.
fn wider_type(mapping: &RelationMapping, index: usize) -> Option<(&'static str, &'static str)> {
    let (source, target) = (&mapping.relation.columns[index], &mapping.column(index).type_info);
    let [target] = target.parts.as_slice() else { return None };
    if !mapping.relation.text || source.type_shape == *target {
        return None;
    }
    Some(match target.as_str() {
        "float4" | "float8" => ("::text", "numeric"),
        "money" => ("", "numeric"),
        "date" => ("", "timestamp"),
        "name" | "char" => ("", "text"),
        "time" | "timetz" if source.type_shape.starts_with("timest") => ("", "text"),
        "time" if source.type_shape == "timetz" => ("", "text"),
        _ => return None,
    })
}

pub(super) fn is_rounded_by_input(mapping: &RelationMapping, index: usize) -> bool {
    wider_type(mapping, index).is_some()
}

/// The end of a lateral subquery that finds one row at most. It keeps the planner from making that a join, and
/// Citus refuses it.
pub(super) fn first_only(table: &TargetTable) -> &'static str {
    if table.is_of_citus() { "" } else { "LIMIT 1" }
}

pub fn is_exact(column: &TargetColumn) -> bool {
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
