//! What the target's catalog says about its tables.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::error::Result;
use crate::pq::Connection;
use crate::sql::{self, TableName};
use crate::types::{self, Type};

#[derive(Debug, Deserialize)]
pub struct TargetColumn {
    pub name: String,
    pub type_oid: u32,
    pub type_name: String,
    pub is_generated: bool,
    pub is_always_identity: bool,
    /// NOT NULL, with no default.
    pub needs_value: bool,
    pub is_indexed: bool,
    #[serde(skip)]
    pub type_info: Type,
}

/// A unique or exclusion index.
#[derive(Debug, Deserialize)]
pub struct UniqueIndex {
    pub oid: u32,
    pub is_exclusion: bool,
    pub is_immediate: bool,
    /// `None` if it has an expression or a predicate.
    pub columns: Option<Vec<String>>,
}

#[derive(Debug, Deserialize)]
pub struct TargetTable {
    pub oid: u32,
    pub name: TableName,
    pub is_partitioned: bool,
    /// Triggers that fire for replicated rows, here or on a partition.
    pub has_triggers: bool,
    pub has_rules: bool,
    /// A partition has a unique index of its own.
    pub has_partition_keys: bool,
    pub columns: Vec<TargetColumn>,
    pub unique_indexes: Vec<UniqueIndex>,
}

impl TargetTable {
    pub fn own_rows(&self) -> String {
        self.name.own_rows(self.is_partitioned)
    }

    /// Whether code on the target can see in which order rows arrive.
    pub fn observes_order(&self) -> bool {
        self.has_triggers || self.has_rules
    }
}

/// The tables that have been looked up.
pub struct Catalog {
    tables: FxHashMap<TableName, Arc<TargetTable>>,
    source_major: i32,
}

impl Catalog {
    pub fn new(source_major: i32) -> Self {
        Self { tables: FxHashMap::default(), source_major }
    }

    pub fn get(&self, name: &TableName) -> Option<&Arc<TargetTable>> {
        self.tables.get(name)
    }

    pub fn forget(&mut self) {
        self.tables.clear();
    }

    pub fn find(
        &mut self,
        target: &mut Connection,
        name: &TableName,
    ) -> Result<Option<Arc<TargetTable>>> {
        if !self.tables.contains_key(name) {
            self.load(target, [name])?;
        }
        Ok(self.get(name).cloned())
    }

    /// Looks these tables up. Those that the target lacks are left out.
    pub fn load<'a>(
        &mut self,
        target: &mut Connection,
        names: impl IntoIterator<Item = &'a TableName>,
    ) -> Result<()> {
        let names = sql::json(&names.into_iter().collect::<Vec<_>>());
        let tables: Vec<TargetTable> =
            target.select(&format!(include_str!("table.sql"), names = names))?;
        let used: std::collections::BTreeSet<u32> =
            tables.iter().flat_map(|table| &table.columns).map(|column| column.type_oid).collect();
        let oids = format!("SELECT unnest(ARRAY[{}]::oid[])", sql::list(used));
        let types = types::by_oid(target.select(&types::query(&oids))?);
        // Before 17, the binary form of an infinite interval reads as a finite one.
        let misreads_intervals = self.source_major >= 17 && target.major_version() < 17;
        for mut table in tables {
            for column in &mut table.columns {
                column.type_info = types.get(&column.type_oid).cloned().unwrap_or_default();
                if misreads_intervals && column.type_info.shape.contains("interval") {
                    column.type_info.shape.clear();
                }
            }
            self.tables.insert(table.name.clone(), Arc::new(table));
        }
        Ok(())
    }
}
