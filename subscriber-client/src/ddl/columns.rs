//! The target's columns around a statement. They are known by their numbers, since one statement can drop a column
//! and add another of the same name.

use std::collections::BTreeMap;

use pgmi_core::bind;
use pgmi_core::model::captured::CapturedTable;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::sql::{self, ident};
use rustc_hash::FxHashSet;

use crate::pg::Connection;
use crate::target::code;

/// The names of some tables' columns, by table and number.
#[derive(Default)]
pub struct Columns(BTreeMap<(TargetOid, i16), String>);

impl Columns {
    /// Of these tables, and of all that inherit from them.
    pub fn read(tables: &[TargetOid], target: &mut Connection) -> Result<Self> {
        if tables.is_empty() {
            return Ok(Self::default());
        }
        let found: Vec<(TargetOid, i16, String)> = target.column(bind!(
            "WITH RECURSIVE below (oid) AS (SELECT unnest($1::oid[]) UNION SELECT inhrelid FROM below JOIN pg_inherits ON inhparent = below.oid) \
             SELECT json_build_array(oid::int8, attnum, attname) FROM below, \
                 LATERAL (SELECT attnum, attname FROM pg_attribute WHERE attrelid = oid AND attnum > 0 AND NOT attisdropped OFFSET 0) AS a",
            tables
        ))?;
        Ok(Self(found.into_iter().map(|(table, number, name)| ((table, number), name)).collect()))
    }

    pub fn tables(&self) -> FxHashSet<TargetOid> {
        self.0.keys().map(|&(table, _)| table).collect()
    }

    /// The names in one table that the other reading does not have for the same column. There are none if that reading
    /// lacks the table, as it does a partition that has been attached or detached between the two.
    pub fn names_unlike(&self, other: &Self, table: TargetOid) -> impl Iterator<Item = &String> {
        let columns = (table, 0)..=(table, i16::MAX);
        let is_in_both = other.0.range(columns.clone()).next().is_some();
        self.0
            .range(columns)
            .filter(move |(column, name)| is_in_both && other.0.get(column) != Some(name))
            .map(|(_, name)| name)
    }

    /// The tables in which the column of this name is new since `before`.
    pub fn tables_with_new(&self, name: &str, before: &Self) -> Vec<TargetOid> {
        let is_new = |(column, own): &(&(TargetOid, i16), &String)| {
            *own == name && !before.0.contains_key(column)
        };
        self.0.iter().filter(is_new).map(|(&(table, _), _)| table).collect()
    }

    /// A default such as `now()` gives the old rows one value, and each server computes its own. This gives them the
    /// source's. It returns false if that is not known for certain.
    pub fn copy_old_rows_values(
        &self,
        table: &CapturedTable,
        before: &Self,
        target: &mut Connection,
    ) -> Result<bool> {
        let mut is_certain = true;
        for column in table.columns.iter().filter(|column| !column.is_generated) {
            // A child that had such a column already keeps its values.
            let tables = self.tables_with_new(&column.name, before);
            if tables.is_empty() {
                continue;
            }
            let differing: Vec<(TargetOid, String, bool)> = target.column(bind!(
                "SELECT json_build_array(c.oid::int8, c.oid::regclass, atthasmissing) FROM pg_class c JOIN pg_attribute ON attrelid = c.oid \
                 WHERE c.oid = ANY ($1) AND relkind = 'r' AND attname = $2 AND (attmissingval::text::text[])[1] IS DISTINCT FROM $3",
                tables,
                column.name,
                column.old_rows_value
            ))?;
            // If the new column has no default, the value that the source has recorded is that child's.
            let had_child =
                self.0.iter().any(|(own, name)| *name == column.name && before.0.contains_key(own));
            for (oid, name, has_default) in differing {
                if had_child && !has_default {
                    is_certain = false;
                    continue;
                }
                let value = sql::nullable(column.old_rows_value.as_ref());
                code::execute_on(
                    oid,
                    vec![format!("UPDATE ONLY {name} SET {} = {value}", ident(&column.name))],
                    target,
                )?;
            }
        }
        Ok(is_certain)
    }
}
