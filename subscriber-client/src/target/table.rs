//! What the target's catalog says about its tables.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::equality::{self, DefaultEquality, Equality};
use crate::model::error::{Error, Result};
use crate::model::sql::{self, TableName};
use crate::pg::types::{self, Type};
use crate::pg::{Connection, as_json};

#[derive(Debug, Deserialize)]
pub struct TargetColumn {
    pub name: String,
    pub type_oid: u32,
    pub type_name: String,
    pub is_generated: bool,
    pub is_virtual: bool,
    pub is_always_identity: bool,
    /// NOT NULL, with no default.
    pub needs_value: bool,
    /// False for a collation under which different strings can be equal.
    pub is_deterministic: bool,
    pub is_indexed: bool,
    #[serde(skip)]
    pub type_info: Type,
    /// `None` for a type that has no equality.
    #[serde(skip)]
    pub equality: Option<Equality>,
}

impl TargetColumn {
    /// The type that its values are stored as, without a domain's constraints.
    pub fn stored_type(&self) -> &str {
        let base = &self.type_info.base;
        if base.oid == self.type_oid { &self.type_name } else { &base.with_modifier }
    }
}

#[derive(Debug, Deserialize)]
pub struct IndexKey {
    pub column: String,
    pub equality: Equality,
}

/// A unique or exclusion index.
#[derive(Debug, Deserialize)]
pub struct UniqueIndex {
    pub is_immediate: bool,
    /// The replica identity or the primary key.
    pub is_identity: bool,
    /// `None` if it has an expression or a predicate, is not valid, or is an exclusion constraint.
    pub keys: Option<Vec<IndexKey>>,
}

impl UniqueIndex {
    pub fn has_column(&self, name: &str) -> bool {
        self.keys.iter().flatten().any(|key| key.column == name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
pub enum MemberKind {
    #[serde(rename = "r")]
    Ordinary,
    #[serde(rename = "p")]
    Partitioned,
    #[serde(rename = "f")]
    Foreign,
}

/// A table, or one of its partitions at any level.
#[derive(Debug, Deserialize)]
pub struct Member {
    /// As SQL writes it, with its schema.
    pub name: String,
    pub kind: MemberKind,
    pub is_unlogged: bool,
    /// Triggers that fire for replicated rows.
    has_triggers: bool,
    has_rules: bool,
    /// A CHECK or NOT NULL constraint that is NOT VALID.
    has_not_valid: bool,
    /// A partition with a unique index that its parent does not have.
    has_own_key: bool,
    /// The names of the generated columns.
    pub generated: Vec<String>,
    /// The columns that it is partitioned by, with `None` for an expression.
    pub partition_key: Vec<Option<String>>,
    /// The columns of its replica identity index, or else of its primary key.
    pub identity_key: Option<Vec<String>>,
}

#[derive(Debug, Deserialize)]
pub struct TargetTable {
    pub oid: u32,
    pub name: TableName,
    pub is_partitioned: bool,
    /// For a partition, the table on which its columns must be altered.
    partition_root: Option<String>,
    /// The table itself, then its partitions, each after its parent.
    pub family: Vec<Member>,
    pub columns: Vec<TargetColumn>,
    /// The replica identity comes first, then the primary key.
    pub unique_indexes: Vec<UniqueIndex>,
    #[serde(skip)]
    pub has_triggers: bool,
    #[serde(skip)]
    pub has_rules: bool,
}

impl TargetTable {
    pub fn own_rows(&self) -> String {
        self.name.own_rows(self.is_partitioned)
    }

    /// The name for an ALTER TABLE that changes a column.
    pub fn name_for_alter(&self) -> String {
        self.partition_root.clone().unwrap_or_else(|| self.name.to_string())
    }

    pub fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Whether code on the target can see in which order rows arrive.
    pub fn observes_order(&self) -> bool {
        self.has_triggers || self.has_rules
    }

    /// Whether a partition has a unique index of its own.
    pub fn has_partition_keys(&self) -> bool {
        self.family.iter().any(|member| member.has_own_key)
    }

    /// False if no NOT VALID constraint can apply to its rows.
    pub fn may_have_not_valid(&self) -> bool {
        self.family.iter().any(|member| member.has_not_valid) || self.domains().next().is_some()
    }

    /// The OIDs of the domains in its columns' types.
    pub fn domains(&self) -> impl Iterator<Item = u32> {
        self.columns.iter().flat_map(|column| column.type_info.domains.iter().copied())
    }

    pub fn members_of_kind(&self, kind: MemberKind) -> impl Iterator<Item = &Member> {
        self.family.iter().filter(move |member| member.kind == kind)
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
        let query = format!(
            include_str!("table.sql"),
            names = names,
            index_equality = include_str!("index_equality.sql")
        );
        // The catalogs' statistics are often out of date, and a scan for each table is quadratic.
        let by_index = "SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; \
                        SET LOCAL enable_mergejoin = off";
        let as_before = by_index.replace("= off", "TO DEFAULT");
        let replies = target.run(&format!("{by_index}; {}; {as_before}", as_json(&query)))?;
        let tables: Vec<TargetTable> =
            replies.get(3).ok_or_else(|| Error::unexpected("too few results"))?.json()?;
        let used: std::collections::BTreeSet<u32> =
            tables.iter().flat_map(|table| &table.columns).map(|column| column.type_oid).collect();
        let oids = format!("SELECT unnest(ARRAY[{}]::oid[])", sql::list(used));
        let types = types::by_oid(target.select(&types::query(&oids))?);
        let defaults: Vec<DefaultEquality> = target.select(equality::DEFAULTS_QUERY)?;
        let defaults = defaults.into_iter().map(|found| (found.type_oid, found.equality)).collect();
        // Before 17, the binary form of an infinite interval reads as a finite one.
        let misreads_intervals = self.source_major >= 17 && target.major_version() < 17;
        for mut table in tables {
            for column in &mut table.columns {
                column.type_info = types.get(&column.type_oid).cloned().unwrap_or_default();
                column.equality = Equality::default_of(&column.type_info, &defaults);
                if misreads_intervals && column.type_info.contains_any_of(&["interval"]) {
                    column.type_info.is_portable = false;
                }
            }
            table.has_triggers = table.family.iter().any(|member| member.has_triggers);
            table.has_rules = table.family.iter().any(|member| member.has_rules);
            self.tables.insert(table.name.clone(), Arc::new(table));
        }
        Ok(())
    }
}
