//! The SQL that writes a set of rows.
//!
//! No plan may depend on statistics, which can say that a large table has one row. The writer's
//! session has only nested loops and no sequential scans. What is left to prevent is a scan of a whole
//! index as the outer side, and the choice of a worse index than the key's.

use pgmi_wire::Cell;

use super::RelationMapping;
use super::row_lookup::Precision;
use super::row_set::{RowsFrom, SetStatement};
use super::statements::Builder;
use crate::model::sql;

/// How the rows of a set are found.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Target {
    Key,
    /// By the key, with this condition on the span of the keys, for a hash join.
    KeyInRange(String),
    /// By the place in each row's note. The old values at these places among the keys pick the partition.
    Place(Vec<usize>),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum SetWrite {
    /// Only for a mapping that takes arrays.
    Insert,
    Update {
        target: Target,
        changes_key: bool,
    },
    Delete(Target),
}

impl SetWrite {
    /// `row` is one of the set's rows. All have the same unchanged cells.
    /// If they are `sorted_by` the key column at this place, the plan has only their partitions.
    pub fn statement(
        &self,
        mapping: &RelationMapping,
        row: &[Cell],
        sorted_by: Option<usize>,
    ) -> SetStatement {
        let mut builder = Builder::for_set(mapping, row);
        let span = sorted_by.map(|place| builder.span(place)).unwrap_or_default();
        let table = mapping.table.own_rows();
        let sql = match self {
            Self::Insert => {
                let sql = builder.insert_arrays();
                return builder.finish_set(sql, RowsFrom::Arrays);
            }
            Self::Delete(target) => {
                let (from, found) = builder.join(target);
                format!("DELETE FROM {table} t USING {from} WHERE {found}")
            }
            Self::Update { target, changes_key } => builder.update_set(target, *changes_key),
        };
        builder.finish_set(sql + &span, RowsFrom::S)
    }
}

impl Builder<'_> {
    /// Without the alias, a table named `old` or `excluded` would clash with those of ON CONFLICT.
    pub(super) fn insert_arrays(&mut self) -> String {
        let mapping = self.mapping;
        let names = sql::list(mapping.assigned().map(|index| self.name(index)));
        let unnest = |index: usize| format!("pg_catalog.unnest({})", self.array(index));
        let (table, values) =
            (mapping.table.name.quoted(), sql::list(mapping.assigned().map(unnest)));
        format!("INSERT INTO {table} AS t ({names}) OVERRIDING SYSTEM VALUE SELECT {values}")
    }

    fn update_set(&mut self, target: &Target, changes_key: bool) -> String {
        let (table, (from, found)) = (self.mapping.table.own_rows(), self.join(target));
        let (assignments, conditions) = self.assignments(changes_key);
        let conditions = sql::join([found].into_iter().chain(conditions), " AND ");
        if assignments.is_empty() {
            return format!("SELECT FROM {table} t, {from} WHERE {conditions}");
        }
        format!("UPDATE {table} t SET {} FROM {from} WHERE {conditions}", sql::list(assignments))
    }

    /// What an update assigns, and the conditions that stand in for what it cannot.
    pub(super) fn assignments(&mut self, changes_key: bool) -> (Vec<String>, Vec<String>) {
        let (mapping, mut conditions) = (self.mapping, Vec::new());
        let mut assignments = Vec::new();
        for at in mapping.assigned().filter(|&at| self.row[at] != Cell::Unchanged) {
            if !changes_key && mapping.is_kept_with_key(at) {
                continue;
            }
            let (name, value) = (self.name(at), self.value(at));
            // SQL cannot assign to such a column. A row whose value changed is not found, and is left
            // to the statement for one row.
            if mapping.column(at).is_always_identity {
                conditions.push(format!("(t.{name} = {value}) IS TRUE"));
            } else {
                assignments.push(format!("{name} = {value}"));
            }
        }
        (assignments, conditions)
    }

    /// A further condition, by which the planner prunes partitions. With its OR only a bitmap scan
    /// could use it, and those are off.
    fn span(&mut self, place: usize) -> String {
        let column = self.mapping.column(self.mapping.keys[place]);
        let stored = format!("t.{}::{}", sql::ident(&column.name), column.type_info.base.name);
        let array = self.array(self.mapping.width() + place);
        self.needs_plain_scans = true;
        format!(
            " AND ({stored} BETWEEN ({array})[1] AND ({array})[pg_catalog.cardinality({array})] OR {stored} IS NULL)"
        )
    }

    /// What the table `t` is joined to, and on which condition.
    fn join(&mut self, target: &Target) -> (String, String) {
        let mapping = self.mapping;
        let condition = match target {
            Target::KeyInRange(range) => {
                format!("{} AND {range}", self.find_row(Precision::AsSent))
            }
            Target::Key if self.needs_ordered_search() => {
                let search = self.search_by_key("t.ctid");
                return (
                    format!("s, LATERAL ({search}) AS found"),
                    "t.ctid = found.ctid".to_owned(),
                );
            }
            Target::Key => self.find_row_by_index(),
            Target::Place(pruning) => {
                let note = self.text(mapping.note_cell());
                let part = |at: usize| format!("pg_catalog.split_part({note}, ' ', {at})");
                let mut conditions = vec![format!(
                    "t.tableoid = {}::oid AND t.ctid = {}::tid AND t.xmin = {}::xid",
                    part(1),
                    part(2),
                    part(3)
                )];
                conditions.extend(pruning.iter().filter_map(|&place| self.prune_by(place)));
                sql::join(conditions, " AND ")
            }
        };
        ("s".to_owned(), condition)
    }

    /// A condition on a column of the partition key, with which only one partition is searched.
    pub(super) fn prune_by(&mut self, place: usize) -> Option<String> {
        let index = self.mapping.keys[place];
        let column = self.mapping.column(index);
        let (stored, sent) =
            (format!("t.{}", self.name(index)), self.value(self.mapping.width() + place));
        Some(column.equality.as_ref()?.compare_for_index(&stored, &sent, &column.type_info))
    }
}
