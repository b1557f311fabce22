//! The SQL that writes a set of rows.
//!
//! No plan may depend on statistics, which can say that a large table has one row. The writer's
//! session has only nested loops and no sequential scans. What is left to prevent is a scan of a whole
//! index as the outer side, and the choice of a worse index than the key's.

use pgmi_wire::Cell;

use super::access::Access;
use super::builder::Builder;
use super::mapping::RelationMapping;
use super::row_lookup::{self, Precision};
use super::row_set::{RowsFrom, SetStatement};
use crate::model::sql;

/// How the rows of a set are found.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Target {
    Key,
    /// By the key, with this condition on the span of the keys, for a hash join.
    KeyInRange(String),
    /// By the version id in each row's note. The old values at these numbers among the keys pick the partition.
    RowVersionId(Vec<usize>),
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
    /// If they are `sorted_by` the key column at this number, the plan has only their partitions.
    pub fn statement(
        &self,
        mapping: &RelationMapping,
        row: &[Cell],
        sorted_by: Option<usize>,
    ) -> SetStatement {
        let mut builder = Builder::for_set(mapping, row);
        let span = sorted_by.map(|key_number| span(&mut builder, key_number)).unwrap_or_default();
        let table = mapping.table.own_rows();
        let sql = match self {
            Self::Insert => {
                let sql = insert_arrays(&mut builder);
                return builder.finish_set(sql, RowsFrom::Arrays, self.access());
            }
            Self::Delete(target) => {
                let (from, found) = join(&mut builder, target);
                format!("DELETE FROM {table} t USING {from} WHERE {found}")
            }
            Self::Update { target, changes_key } => update_set(&mut builder, target, *changes_key),
        };
        builder.finish_set(sql + &span, RowsFrom::S, self.access())
    }

    /// A row that is written by its version id has just been looked up.
    fn access(&self) -> Option<Access> {
        match self {
            Self::Insert | Self::Update { target: Target::RowVersionId(_), .. } => {
                Some(Access::NewEntries)
            }
            Self::Update { .. } => Some(Access::Update),
            Self::Delete(Target::RowVersionId(_)) => None,
            Self::Delete(_) => Some(Access::OldRow),
        }
    }
}

/// Without the alias, a table named `old` or `excluded` would clash with those of ON CONFLICT.
pub fn insert_arrays(builder: &mut Builder) -> String {
    let mapping = builder.mapping();
    let names = sql::list(mapping.assigned().map(|index| builder.name(index)));
    let unnest = |index: usize| format!("pg_catalog.unnest({})", builder.array(index));
    let table = mapping.table.name.quoted();
    let values = sql::list(mapping.assigned().map(unnest));
    format!("INSERT INTO {table} AS t ({names}) OVERRIDING SYSTEM VALUE SELECT {values}")
}

fn update_set(builder: &mut Builder, target: &Target, changes_key: bool) -> String {
    let (table, (from, found)) = (builder.mapping().table.own_rows(), join(builder, target));
    let (assignments, conditions) = assignments(builder, changes_key);
    let conditions = sql::join([found].into_iter().chain(conditions), " AND ");
    if assignments.is_empty() {
        return format!("SELECT FROM {table} t, {from} WHERE {conditions}");
    }
    format!("UPDATE {table} t SET {} FROM {from} WHERE {conditions}", sql::list(assignments))
}

/// What an update assigns, and the conditions that stand in for what it cannot.
pub fn assignments(builder: &mut Builder, changes_key: bool) -> (Vec<String>, Vec<String>) {
    let mapping = builder.mapping();
    let mut conditions = Vec::new();
    let mut assignments = Vec::new();
    let row = builder.row();
    for at in mapping.assigned().filter(|&at| row[at] != Cell::Unchanged) {
        if !changes_key && mapping.is_kept_with_key(at) {
            continue;
        }
        let name = builder.name(at);
        let value = builder.value(at);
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
fn span(builder: &mut Builder, key_number: usize) -> String {
    let column = builder.mapping().column(builder.mapping().keys[key_number]);
    let stored = format!("t.{}::{}", sql::ident(&column.name), column.type_info.base.name);
    let array = builder.array(builder.mapping().width() + key_number);
    builder.require_plain_scans();
    format!(
        " AND ({stored} BETWEEN ({array})[1] AND ({array})[pg_catalog.cardinality({array})] OR {stored} IS NULL)"
    )
}

/// What the table `t` is joined to, and on which condition.
fn join(builder: &mut Builder, target: &Target) -> (String, String) {
    let mapping = builder.mapping();
    let condition = match target {
        Target::KeyInRange(range) => {
            format!("{} AND {range}", row_lookup::find_row(builder, Precision::AsSent))
        }
        Target::Key if row_lookup::needs_ordered_search(builder) => {
            let search = row_lookup::search_by_key(builder, "t.ctid");
            return (format!("s, LATERAL ({search}) AS found"), "t.ctid = found.ctid".to_owned());
        }
        Target::Key => row_lookup::find_row_by_index(builder),
        Target::RowVersionId(pruning) => {
            let note = builder.text(mapping.note_cell());
            let part = |at: usize| format!("pg_catalog.split_part({note}, ' ', {at})");
            let mut conditions = vec![format!(
                "t.tableoid = {}::oid AND t.ctid = {}::tid AND t.xmin = {}::xid",
                part(1),
                part(2),
                part(3)
            )];
            conditions
                .extend(pruning.iter().filter_map(|&key_number| prune_by(builder, key_number)));
            sql::join(conditions, " AND ")
        }
    };
    ("s".to_owned(), condition)
}

/// A condition on a column of the partition key, with which only one partition is searched.
pub fn prune_by(builder: &mut Builder, key_number: usize) -> Option<String> {
    let index = builder.mapping().keys[key_number];
    let column = builder.mapping().column(index);
    let stored = format!("t.{}", builder.name(index));
    let sent = builder.value(builder.mapping().width() + key_number);
    Some(column.equality.as_ref()?.compare_for_index(&stored, &sent, &column.type_info))
}
