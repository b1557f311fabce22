//! The query that reads the pages which a write to one row will need. Its result is of no use.
//!
//! For an old row, that is the lookup which the write makes. For a new one, it descends each B-tree and hash index to
//! where the row's entry will go.

use pgmi_wire::Cell;
use serde::Deserialize;

use super::access::Access;
use super::builder::Builder;
use super::collisions::KeyExpression;
use super::mapping::RelationMapping;
use super::row_lookup;
use super::set_lookups::Candidates;
use super::set_statements::prune_by;
use super::statements::Statement;
use crate::model::sql::{self, ident};

/// Of the rows that share a key which is not unique, this many are read.
const EQUAL_ROWS: usize = 8;

/// What the target's catalog and statistics say of a table.
#[derive(Deserialize)]
pub struct ProbedTable {
    /// Those that all of its rows are subject to, whatever their partition.
    indexes: Vec<ProbedIndex>,
    /// Nearly all of its updates so far have left its indexes alone.
    has_hot_updates: bool,
}

#[derive(Deserialize)]
struct ProbedIndex {
    keys: Vec<KeyExpression>,
    predicate: Option<String>,
}

impl ProbedTable {
    /// `None` if no page can be found without a scan. The `rows` are some of those that the statement is for.
    pub fn statement(
        &self,
        mapping: &RelationMapping,
        access: Access,
        rows: &[&[Cell]],
    ) -> Option<Statement> {
        let mut builder = Builder::for_row(mapping, &[]);
        let mut probes = Vec::new();
        if access != Access::NewEntries {
            probes.extend(old_row(&mut builder, rows));
        }
        let partition_columns =
            mapping.table.family.iter().flat_map(|member| &member.partition_key);
        let partition_cells: Option<Vec<usize>> =
            partition_columns.map(|name| mapping.cell_of(name.as_ref()?)).collect();
        let writes_entries =
            access == Access::NewEntries || access == Access::Update && !self.has_hot_updates;
        if let Some(mut cells) = partition_cells.filter(|_| writes_entries) {
            cells.sort_unstable();
            cells.dedup();
            let is_needed = |index: &&ProbedIndex| {
                access == Access::NewEntries || !index.finds_rows_of(mapping)
            };
            probes.extend(
                self.indexes
                    .iter()
                    .filter(is_needed)
                    .map(|index| index.new_entry(&mut builder, &cells)),
            );
        }
        (!probes.is_empty()).then(|| {
            builder.finish(format!(
                "SELECT {}",
                sql::list(probes.iter().map(|probe| format!("({probe})")))
            ))
        })
    }
}

/// Asking for the `ctid` rules out a scan of the index alone.
fn old_row(builder: &mut Builder, rows: &[&[Cell]]) -> Option<String> {
    let mapping = builder.mapping();
    if mapping.lookup_index().is_some() {
        return Some(row_lookup::search_by_key(builder, "t.ctid"));
    }
    let all_keys: Vec<usize> = (0..mapping.keys.len()).collect();
    let Candidates::Indexed(keys) = Candidates::choose(mapping, &all_keys, rows) else {
        return None;
    };
    let mut conditions = Vec::new();
    for (key_number, key) in keys {
        let cell = mapping.keys[key_number];
        let stored = format!("t.{}", builder.name(cell));
        let sent = builder.value(mapping.width() + key_number);
        conditions.push(key.equality.compare(
            &stored,
            &sent,
            Some(&mapping.column(cell).type_info.base.name),
        ));
    }
    conditions.extend(
        mapping.pruning_keys().into_iter().filter_map(|key_number| prune_by(builder, key_number)),
    );
    Some(format!(
        "SELECT pg_catalog.count(*) FILTER (WHERE version IS NULL) FROM (SELECT t.ctid AS version FROM {} t WHERE {} LIMIT {EQUAL_ROWS}) AS found",
        mapping.table.own_rows(),
        sql::join(conditions, " AND ")
    ))
}

impl ProbedIndex {
    fn finds_rows_of(&self, mapping: &RelationMapping) -> bool {
        let own = self.keys.iter().map(|key| key.column(&mapping.table).map(|column| &column.name));
        let keys = mapping.lookup_index().and_then(|index| index.keys.as_ref());
        keys.is_some_and(|keys| own.eq(keys.iter().map(|key| Some(&key.column))))
    }

    fn new_entry(&self, builder: &mut Builder, partition_cells: &[usize]) -> String {
        let mapping = builder.mapping();
        let mut conditions = Vec::new();
        if let Some(predicate) = &self.predicate {
            conditions.extend([format!("({predicate})"), of_new_row(builder, predicate)]);
        }
        for &cell in partition_cells {
            let column = mapping.column(cell);
            let stored = format!("t.{}", builder.name(cell));
            let sent = builder.value(cell);
            conditions.extend(column.equality.iter().map(|equality| {
                equality.compare(&stored, &sent, Some(&column.type_info.base.name))
            }));
        }
        let mut order = String::new();
        for (at, key) in self.keys.iter().enumerate() {
            let cell = key.column(&mapping.table).and_then(|column| mapping.cell_of(&column.name));
            let value = match cell {
                Some(cell) => builder.value(cell),
                None => of_new_row(builder, &key.expression),
            };
            let base_type = key.base_type(&mapping.table);
            // Beside the equality that picks the partition, the server would see that the range is empty.
            let picks_partition = cell.is_some_and(|cell| partition_cells.contains(&cell));
            let range = key.equality.search_after(&key.expression, &value, base_type);
            match range.filter(|_| at + 1 == self.keys.len() && !picks_partition) {
                Some((condition, by)) => {
                    conditions.push(condition);
                    order = by;
                }
                None => conditions.push(key.equality.compare(&key.expression, &value, base_type)),
            }
        }
        format!(
            "SELECT 1 FROM {} t WHERE {} {order} LIMIT 1",
            mapping.table.own_rows(),
            sql::join(conditions, " AND ")
        )
    }
}

/// The value of an index's expression for the new row. A column that the source does not send counts as NULL.
fn of_new_row(builder: &mut Builder, expression: &str) -> String {
    let mapping = builder.mapping();
    let is_in_expression = |name: &String| {
        mapping.table.indexes().any(|index| {
            index.keys.is_none() && index.columns.iter().flatten().any(|own| own == name)
        })
    };
    let columns = mapping.table.columns.iter().filter(|column| {
        is_in_expression(&column.name)
            || ident(&column.name) == expression
            || column.name == expression
    });
    let columns = sql::list(columns.map(|column| {
        let value = mapping.cell_of(&column.name).map_or_else(
            || format!("NULL::{}", column.type_info.base.name),
            |cell| builder.value(cell),
        );
        let collate = column.collation.as_ref().map(|name| format!(" COLLATE {name}"));
        format!("{value}{} AS {}", collate.unwrap_or_default(), ident(&column.name))
    }));
    format!("(SELECT {expression} FROM (SELECT {columns}) AS new_row)")
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::sql::fixtures;

    fn probes(
        access: Access,
        has_hot_updates: bool,
        partition_key: Vec<Option<String>>,
    ) -> Option<String> {
        let index = |expression: &str| ProbedIndex {
            keys: vec![KeyExpression {
                expression: expression.into(),
                equality: fixtures::btree_equality(),
            }],
            predicate: None,
        };
        let mut table = fixtures::table();
        table.family[0].partition_key = partition_key;
        let probed = ProbedTable { indexes: vec![index("id"), index("v")], has_hot_updates };
        let sql = probed.statement(&fixtures::mapping(table), access, &[])?.sql;
        Some(
            sql.replace("OPERATOR(pg_catalog.", "")
                .replace(['(', ')', '"'], "")
                .replace("::int4", "")
                .replace("::text", ""),
        )
    }

    #[test]
    fn each_write_reads_its_old_row_or_the_places_of_its_new_entries() {
        for (access, has_hot_updates, expected) in [
            (Access::OldRow, false, [true, false, false]),
            (Access::NewEntries, true, [false, true, true]),
            (Access::Update, false, [true, false, true]),
            (Access::Update, true, [true, false, false]),
        ] {
            let sql = probes(access, has_hot_updates, Vec::new()).unwrap();
            let reads = ["t.ctid", "id > $", "v > $"].map(|words| sql.contains(words));
            assert_eq!(reads, expected, "{access:?}: {sql}");
        }
    }

    #[test]
    fn an_entry_is_looked_for_in_its_own_partition_or_not_at_all() {
        let sql = probes(Access::NewEntries, false, vec![Some("id".into())]).unwrap();
        assert!(
            sql.contains("WHERE t.id = $1 AND id = $1  LIMIT 1")
                && sql.contains("WHERE t.id = $1 AND v > $2 AND v <= $2 ORDER BY v"),
            "{sql}"
        );
        assert_eq!(probes(Access::NewEntries, false, vec![None]), None);
    }
}
