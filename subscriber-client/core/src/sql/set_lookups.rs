//! The SQL that finds where the rows of a set are. Each statement returns no row if it finds nothing.
//! Otherwise it returns one text: a row's number, a space and a version id, with `;` between such entries.

use pgmi_wire::Cell;
use rustc_hash::FxHashSet;

use super::access::Access;
use super::builder::Builder;
use super::collisions::UniqueExpression;
use super::mapping::RelationMapping;
use super::row_lookup::{self, Precision, first_only};
use super::row_set::{RowsFrom, SetStatement};
use super::set_statements;
use super::table::IndexKey;
use crate::model::sql::{self, ident};

/// Whether a row is in its own way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Holders {
    All,
    OtherThanOwn,
}

fn entries(from: &str) -> String {
    format!(
        "SELECT pg_catalog.string_agg(pg_catalog.concat(n, ' ', version_id), ';') FROM {from} \
         HAVING pg_catalog.count(*) > 0"
    )
}

/// Finds the rows that have the old keys, by the key's unique index.
pub fn find_keys(mapping: &RelationMapping) -> SetStatement {
    let mut builder = Builder::for_set(mapping, &[]);
    let search = row_lookup::search_by_key(&mut builder, &mapping.table.version_id());
    builder.finish_set(
        entries(&format!("s, LATERAL ({search}) AS found (version_id)")),
        RowsFrom::NumberedS,
        Some(Access::OldRow),
    )
}

/// Finds the rows that a unique index has in the way of the new values.
pub fn find_holders(
    mapping: &RelationMapping,
    unique: &UniqueExpression,
    cells: &[usize],
    holders: Holders,
) -> SetStatement {
    let mut builder = Builder::for_set(mapping, &[]);
    let columns = sql::list(cells.iter().map(|&cell| {
        let column = mapping.column(cell);
        let collate = column.collation.as_ref().map(|name| format!(" COLLATE {name}"));
        format!("{}{} AS {}", builder.value(cell), collate.unwrap_or_default(), ident(&column.name))
    }));
    let UniqueExpression { keys, predicate, .. } = unique;
    let values =
        sql::list(keys.iter().enumerate().map(|(at, key)| format!("{} AS k{at}", key.expression)));
    let mut conditions = vec![format!("({predicate})")];
    let mut order = String::new();
    for (at, key) in keys.iter().enumerate() {
        let value = format!("entry.k{at}");
        let base_type = key.base_type(&mapping.table);
        let is_ordered = at + 1 == keys.len()
            && !mapping.table.is_partitioned
            && mapping.table.dialect.keeps_plans();
        match key
            .equality
            .search_in_order(&key.expression, &value, base_type)
            .filter(|_| is_ordered)
        {
            Some((condition, by)) => {
                conditions.push(condition);
                order = by;
                builder.require_plain_scans();
            }
            None => conditions.push(key.equality.compare(&key.expression, &value, base_type)),
        }
    }
    if holders == Holders::OtherThanOwn && !mapping.keys.is_empty() {
        conditions.push(format!(
            "({}) IS NOT TRUE",
            row_lookup::find_row(&mut builder, Precision::AsSent)
        ));
    }
    let from = format!(
        "s, LATERAL (SELECT {values} FROM (SELECT {columns}) AS new_row WHERE {predicate} OFFSET 0) AS entry, \
         LATERAL (SELECT {} FROM {} t WHERE {} {order} {}) AS found (version_id)",
        mapping.table.version_id(),
        mapping.table.own_rows(),
        sql::join(conditions, " AND "),
        first_only(&mapping.table)
    );
    builder.finish_set(entries(&from), RowsFrom::NumberedS, Some(Access::NewEntries))
}

/// How the rows that may be identical to those of a set are read.
pub enum Candidates<'a> {
    /// Through an index. Each key comes with its number among the relation's keys.
    Indexed(Vec<(usize, &'a IndexKey)>),
    /// By one scan. Only rows whose value in this key column is among the set's are compared.
    Scanned(Option<usize>),
}

/// Types whose default equality has a hash function, and is true for identical values.
const HASHED_TYPES: [&str; 15] = [
    "int2",
    "int4",
    "int8",
    "uuid",
    "date",
    "time",
    "timestamp",
    "timestamptz",
    "bytea",
    "text",
    "varchar",
    "bpchar",
    "numeric",
    "float4",
    "float8",
];

impl<'a> Candidates<'a> {
    /// Takes the index, or else the column, that best tells the set's rows apart.
    pub fn choose(mapping: &'a RelationMapping, identifying: &[usize], rows: &[&[Cell]]) -> Self {
        const SAMPLE_ROWS: usize = 256;
        let distinct = |key_numbers: &[usize]| {
            let sample = rows.iter().step_by(rows.len().div_ceil(SAMPLE_ROWS).max(1));
            let key = |row: &&[Cell<'_>]| {
                let cells: Vec<Cell> = key_numbers
                    .iter()
                    .map(|key_number| row[mapping.width() + key_number])
                    .collect();
                std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, cells)
            };
            sample.map(key).collect::<FxHashSet<u64>>().len()
        };
        let key_number_of = |key: &'a IndexKey| {
            let is_it =
                |&&key_number: &&usize| mapping.column(mapping.keys[key_number]).name == key.column;
            Some((*identifying.iter().find(is_it)?, key))
        };
        let table = &mapping.table;
        let prefixes = table
            .indexes()
            .map(|index| index.keys.iter().flatten().map_while(key_number_of).collect::<Vec<_>>())
            .filter(|prefix| !prefix.is_empty());
        let rank = |prefix: &Vec<(usize, &IndexKey)>| {
            (
                distinct(&prefix.iter().map(|(key_number, _)| *key_number).collect::<Vec<_>>()),
                prefix.len(),
            )
        };
        if let Some(best) = prefixes.max_by_key(rank) {
            return Self::Indexed(best);
        }
        let is_hashed = |&key_number: &usize| {
            mapping.column(mapping.keys[key_number]).type_info.is_any_of(&HASHED_TYPES)
        };
        Self::Scanned(
            identifying
                .iter()
                .copied()
                .filter(is_hashed)
                .max_by_key(|&key_number| distinct(&[key_number])),
        )
    }
}

/// Finds the rows that are identical to the old ones in the `identifying` columns. Each table row is
/// read once, and the two sides meet in an aggregate, so no join can go wrong.
///
/// A row's note holds how many rows it wants, a space, and `t` if its values are to be searched for.
/// All rows are NULL in the same columns of the index and of `pruning`, as `row` is.
pub fn find_identical(
    mapping: &RelationMapping,
    identifying: &[usize],
    (candidates, pruning): (&Candidates, &[usize]),
    row: &[Cell],
) -> SetStatement {
    let mut builder = Builder::for_set(mapping, row);
    let width = mapping.width();
    let table = mapping.table.own_rows();
    let stored =
        |key_number: usize| format!("t.{}", ident(&mapping.column(mapping.keys[key_number]).name));
    let sent = sql::list(identifying.iter().map(|key_number| builder.value(width + key_number)));
    let columns = format!(
        "ROW({})::text COLLATE \"C\" AS image, {} AS version_id",
        sql::list(identifying.iter().map(|&key_number| stored(key_number))),
        mapping.table.version_id()
    );
    let note = builder.text(mapping.note_cell());
    let found = match candidates {
        Candidates::Indexed(keys) => {
            let mut conditions = Vec::new();
            for &(key_number, key) in keys {
                let base_type = &mapping.column(mapping.keys[key_number]).type_info.base.name;
                conditions.push(match row[width + key_number] {
                    Cell::Null => format!("{} IS NULL", stored(key_number)),
                    _ => key.equality.compare(
                        &stored(key_number),
                        &builder.value(width + key_number),
                        Some(base_type),
                    ),
                });
            }
            let pruning =
                pruning.iter().filter(|&key_number| row[width + key_number] != Cell::Null);
            conditions.extend(
                pruning
                    .filter_map(|&key_number| set_statements::prune_by(&mut builder, key_number)),
            );
            format!(
                "(SELECT * FROM s WHERE pg_catalog.split_part({note}, ' ', 2) = 't' OFFSET 0) AS s, \
                 LATERAL (SELECT {columns} FROM {table} t WHERE {} {}) AS found",
                sql::join(conditions, " AND "),
                mapping.table.dialect.planner_fence("OFFSET 0")
            )
        }
        Candidates::Scanned(filter) => {
            let condition = filter.map_or("true".to_owned(), |key_number| {
                let base_type = &mapping.column(mapping.keys[key_number]).type_info.base.name;
                let stored = stored(key_number);
                let sent = builder.value(width + key_number);
                // Under OR the list is hashed once, and is never made a join.
                format!("{stored} IS NULL OR {stored}::{base_type} IN (SELECT {sent} FROM s)")
            });
            format!("(SELECT {columns} FROM {table} t WHERE {condition}) AS found")
        }
    };
    let from = format!(
        "(SELECT pg_catalog.min(n) AS n, pg_catalog.unnest(\
            (pg_catalog.array_agg(version_id) FILTER (WHERE n IS NULL))[1:pg_catalog.max(wanted)]) AS version_id \
          FROM (SELECT ROW({sent})::text COLLATE \"C\" AS image, n, \
                    pg_catalog.split_part({note}, ' ', 1)::int4 AS wanted, NULL::text AS version_id FROM s \
                UNION ALL SELECT image, NULL, NULL, version_id FROM {found}) AS both_sides \
          GROUP BY image HAVING pg_catalog.count(n) > 0) AS matched"
    );
    let access = matches!(candidates, Candidates::Indexed(_)).then_some(Access::OldRow);
    builder.finish_set(entries(&from), RowsFrom::NumberedS, access)
}
