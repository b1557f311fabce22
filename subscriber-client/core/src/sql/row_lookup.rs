//! The condition that finds the one row that an update or a delete is meant for.
//!
//! - With a unique index on the key, its operator classes and collations decide what is equal. The
//!   type's own `=` can be coarser, and would then match several rows.
//! - With none, only a row that is identical in the key's columns can be the right one.
//! - Under REPLICA IDENTITY FULL, the target's identity index or primary key decides, as in native
//!   replication. Without one, an identical row is taken first, and then an equal one.

use pgmi_wire::Identity;

use super::builder::Builder;
use super::column_map::wider_type;
use super::equality::Equality;
use super::table::{Index, IndexKey, MemberKind, TargetColumn, TargetTable, is_exact};
use crate::model::sql;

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
struct LookupKey<'a> {
    column: &'a TargetColumn,
    index: usize,
    cell: usize,
}

pub fn find_row(builder: &mut Builder, precision: Precision) -> String {
    find_row_with(builder, precision, Search::Plain)
}

pub fn find_row_by_index(builder: &mut Builder) -> String {
    find_row_with(builder, Precision::AsSent, Search::ForIndex)
}

/// Whether the planner could take a worse index than the key's, or scan a whole one.
pub fn needs_ordered_search(builder: &Builder) -> bool {
    let table = &builder.mapping().table;
    let Some(own) = builder
        .mapping()
        .lookup_index()
        .filter(|_| !table.is_partitioned && table.dialect.keeps_plans())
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
pub fn search_by_key(builder: &mut Builder, what: &str) -> String {
    let mut order = String::new();
    let is_ordered = needs_ordered_search(builder);
    if is_ordered {
        builder.require_plain_scans();
    }
    let search = if is_ordered { Search::InOrder(&mut order) } else { Search::Plain };
    let found = find_row_with(builder, Precision::AsSent, search);
    let table = &builder.mapping().table;
    format!("SELECT {what} FROM {} t WHERE {found} {order} {}", table.own_rows(), first_only(table))
}

fn find_row_with(builder: &mut Builder, precision: Precision, mut search: Search) -> String {
    let mapping = builder.mapping();
    let keys: Vec<LookupKey> = (mapping.keys.iter().zip(mapping.width()..))
        .map(|(&index, cell)| LookupKey { column: mapping.column(index), index, cell })
        .collect();
    let index = mapping.lookup_index();
    let is_full = mapping.relation.identity == Identity::Full;
    if is_full && index.is_none() {
        return find_whole_row(builder, &keys, precision);
    }
    let mut conditions = Vec::from_iter(in_its_shard(builder));
    let mut unindexed = Vec::new();
    let indexed = index.and_then(|index| index.keys.as_deref()).unwrap_or_default();
    for (at, IndexKey { column, equality, .. }) in indexed.iter().enumerate() {
        let Some(&key) = keys.iter().find(|key| key.column.name == *column) else { continue };
        let stored = format!("t.{}", builder.name(key.index));
        let sent = builder.value(key.cell);
        let kind = &key.column.type_info;
        let special = match &mut search {
            Search::ForIndex if at == 0 => Some(equality.compare_for_index(&stored, &sent, kind)),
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
                .extend([condition].into_iter().chain(survives_input(builder, key, &stored))),
            None => conditions.push(equal(builder, key, equality, precision)),
        }
    }
    for &key in keys.iter().filter(|_| !is_full) {
        if !index.is_some_and(|index| index.has_column(&key.column.name)) {
            unindexed.push(key);
            conditions
                .extend(key.column.equality.as_ref().map(|e| equal(builder, key, e, precision)));
        }
    }
    // Without this comparison, a key that matches several rows is still an error.
    if mapping.table.dialect.compares_text_in_writes() {
        conditions
            .extend(identical(builder, unindexed.into_iter().filter(|key| !is_exact(key.column))));
    }
    sql::join(conditions, " AND ")
}

/// A condition so plain that the whole statement goes to one shard of a distributed table.
fn in_its_shard(builder: &mut Builder) -> Option<String> {
    let key_number = builder.mapping().distribution_key()?;
    let column = builder.mapping().table.distribution_column()?;
    let name = sql::ident(&column.name);
    let sent = builder.value(builder.mapping().width() + key_number);
    Some(format!("t.{name} {} {sent}", column.equality.as_ref()?.operator()))
}

/// Several rows may be equal, and only one of them is taken.
fn find_whole_row<'a>(
    builder: &mut Builder<'a>,
    keys: &[LookupKey<'a>],
    precision: Precision,
) -> String {
    let table = &builder.mapping().table;
    // The target computes these from the others, and may compute another value than the source.
    let keys: Vec<LookupKey> =
        keys.iter().copied().filter(|key| !table.is_computed(&key.column.name)).collect();
    let mut choices = Vec::new();
    let equal = equal_or_null(builder, &keys, precision);
    if keys.iter().any(|key| key.column.equality.is_some() && !is_exact(key.column)) {
        let identical =
            identical(builder, keys.iter().copied().filter(|key| !is_exact(key.column)));
        choices.push(format!("{equal} AND {}", identical.unwrap_or_default()));
    }
    choices.push(equal);
    if let Some(keys) = keys_of_partitions(builder, &keys) {
        choices.push(equal_or_null(builder, &keys, Precision::AsSent));
    }
    let version_id = match (table.is_partitioned, table.dialect.joins_on_row_versions()) {
        (false, _) => "t.ctid".to_owned(),
        (true, true) => "t.tableoid, t.ctid".to_owned(),
        (true, false) => table.version_id(),
    };
    let rows = table.own_rows();
    let shard = in_its_shard(builder).map(|shard| shard + " AND ").unwrap_or_default();
    let selects = (choices.iter()).map(|condition| {
        format!("(SELECT {version_id} FROM {rows} t WHERE {shard}{condition} LIMIT 1)")
    });
    format!(
        "{shard}({version_id}) = (SELECT * FROM ({}) AS found LIMIT 1)",
        sql::join(selects, " UNION ALL ")
    )
}

/// If every partition has a key of its own, the columns that pick a partition and a row in it.
fn keys_of_partitions<'a>(
    builder: &Builder<'a>,
    keys: &[LookupKey<'a>],
) -> Option<Vec<LookupKey<'a>>> {
    let table = &builder.mapping().table;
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
    let found: Option<Vec<LookupKey>> = names.into_iter().map(find).collect();
    found.filter(|found| !found.is_empty() && table.has_partition_keys())
}

/// A column with no equality must be identical. One outside all unique indexes is compared as it
/// was stored, since rows that differ only in what was rounded off are the same on the target.
fn equal_or_null<'a>(
    builder: &mut Builder<'a>,
    keys: &[LookupKey<'a>],
    precision: Precision,
) -> String {
    let mut conditions = vec!["true".to_owned()];
    for &key in keys {
        let Some(equality) = &key.column.equality else { continue };
        let indexes = &builder.mapping().table.unique_indexes;
        let is_unique = indexes.iter().any(|index| index.has_column(&key.column.name));
        let equal =
            equal(builder, key, equality, if is_unique { precision } else { Precision::AsStored });
        // IS NULL would also be true for a composite value whose fields are all null.
        let name = builder.name(key.index);
        let value = builder.value(key.cell);
        conditions.push(format!(
            "({equal} OR t.{name} IS NOT DISTINCT FROM NULL AND {value} IS NOT DISTINCT FROM NULL)"
        ));
    }
    conditions.extend(identical(
        builder,
        keys.iter().copied().filter(|key| key.column.equality.is_none()),
    ));
    sql::join(conditions, " AND ")
}

/// Text tells 2.5 from 2.50 and 0 from -0, and works for types that have no equality.
fn identical<'a>(
    builder: &mut Builder<'a>,
    keys: impl Iterator<Item = LookupKey<'a>>,
) -> Option<String> {
    let (stored, sent): (Vec<String>, Vec<String>) =
        keys.map(|key| (format!("t.{}", builder.name(key.index)), as_stored(builder, key))).unzip();
    if stored.is_empty() {
        return None;
    }
    Some(format!("ROW({})::text COLLATE \"C\" = ROW({})::text", sql::list(stored), sql::list(sent)))
}

fn as_stored(builder: &mut Builder, key: LookupKey) -> String {
    format!("{}::{}", builder.value(key.cell), key.column.stored_type())
}

fn equal(
    builder: &mut Builder,
    key: LookupKey,
    equality: &Equality,
    precision: Precision,
) -> String {
    let stored = format!("t.{}", builder.name(key.index));
    let sent = builder.value(key.cell);
    let (value, guard) = match precision {
        Precision::AsSent => (sent, survives_input(builder, key, &stored)),
        Precision::AsStored => (as_stored(builder, key), fits_length(key.column, &sent)),
    };
    let equal = equality.compare(&stored, &value, Some(&key.column.type_info.base.name));
    sql::join([equal].into_iter().chain(guard), " AND ")
}

/// The input functions of some types round or cut the text of another type. For those, this
/// compares the key once more, in a type that holds all of it.
fn survives_input(builder: &mut Builder, key: LookupKey, stored: &str) -> Option<String> {
    let (via, wider) = wider_type(builder.mapping(), key.index)?;
    Some(format!("{stored}{via}::{wider} = {}::{wider}", builder.text(key.cell)))
}

/// The end of a lateral subquery that finds one row at most. It keeps the planner from making that a join.
pub fn first_only(table: &TargetTable) -> &'static str {
    table.dialect.planner_fence("LIMIT 1")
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
