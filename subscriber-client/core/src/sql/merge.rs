//! The statements that write a set to the shards of a distributed table.

use pgmi_wire::Cell;

use super::builder::Builder;
use super::mapping::RelationMapping;
use super::row_lookup::{self, Precision};
use super::row_set::{RowsFrom, SetStatement};
use super::set_statements::{self, SetWrite, Target};
use super::table::is_exact;
use crate::model::sql::{self, literal};

/// Citus sends a smaller set whole to every shard, which then costs less than splitting it.
const MIN_MERGED_ROWS: usize = 400;

/// A set as a MERGE, whose rows Citus splits among the shards. It would also send all parameters to each shard,
/// and it refuses a function that reads them from elsewhere. So the target prints them as constants, by `store`.
pub struct Merge {
    pub store: SetStatement,
    pub merge: String,
}

impl Merge {
    pub fn of(mapping: &RelationMapping, write: &SetWrite, rows: &[&[Cell]]) -> Option<Self> {
        // MERGE needs the distribution column's own type on both sides.
        let column = mapping.table.distribution_column()?;
        let is_plain = is_exact(column)
            && column.type_info.domains.is_empty()
            && mapping.distribution_key().is_some();
        let mut builder = Builder::for_set(
            mapping,
            rows.first().filter(|_| is_plain && rows.len() >= MIN_MERGED_ROWS)?,
        );
        let (action, conditions) = match write {
            SetWrite::Delete(Target::Key) => ("DELETE".to_owned(), Vec::new()),
            SetWrite::Update { target: Target::Key, changes_key: false } => {
                let (assignments, conditions) = set_statements::assignments(&mut builder, false);
                (
                    format!(
                        "UPDATE SET {}",
                        sql::list(Some(assignments).filter(|all| !all.is_empty())?)
                    ),
                    conditions,
                )
            }
            _ => return None,
        };
        let found = sql::join(
            [row_lookup::find_row(&mut builder, Precision::AsSent)].into_iter().chain(conditions),
            " AND ",
        );
        let types = builder.type_names()?;
        let table = mapping.table.own_rows();
        let columns = types.iter().zip(1..).map(|(kind, at)| {
            format!("pg_catalog.unnest(%L::{}[]) AS c{at}", kind.replace('%', "%%"))
        });
        let arrays =
            types.iter().zip(1..).map(|(kind, at)| format!("pg_catalog.array_agg(c{at}::{kind})"));
        let store = format!(
            "SELECT pg_catalog.set_config('pgmi.set', pg_catalog.format({}, {}), true) IS NULL FROM s",
            literal(sql::list(columns)),
            sql::list(arrays)
        );
        let before =
            literal(format!("MERGE INTO {table} t USING (WITH s AS MATERIALIZED (SELECT "));
        // The source must name a table of Citus. By reading several shards, it also stays on the coordinator.
        let after = literal(format!(
            ") SELECT * FROM s WHERE NOT EXISTS (SELECT 1 FROM {table} WHERE ctid = '(0,0)'::tid)) AS s ON {found} WHEN MATCHED THEN {action}"
        ));
        let block = format!(
            "DECLARE count int8; BEGIN EXECUTE pg_catalog.concat({before}, pg_catalog.current_setting('pgmi.set'), {after}); \
             GET DIAGNOSTICS count = ROW_COUNT; PERFORM pg_catalog.set_config('pgmi.set', count::text, true); END"
        );
        Some(Self {
            store: builder.finish_set(store, RowsFrom::S, None),
            merge: format!("DO {}", literal(block)),
        })
    }
}
