//! The description of a table on the target.

use std::sync::Arc;

use serde::Deserialize;

use super::code::{Code, Restriction};
use super::equality::Equality;
use super::row_version::RowVersionId;
use crate::model::dialect::Dialect;
use crate::model::error::{Error, Result};
use crate::model::oid::TargetOid;
use crate::model::sql::TableName;
use crate::model::types::Type;

#[derive(Debug, Deserialize)]
pub struct TargetColumn {
    pub table_oid: TargetOid,
    pub number: i16,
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
    pub collation: Option<String>,
    #[serde(skip)]
    pub type_info: Arc<Type>,
    /// `None` for a type that has no equality.
    #[serde(skip)]
    pub equality: Option<Equality>,
}

impl TargetColumn {
    pub fn is_integer(&self) -> bool {
        self.type_info.is_any_of(&["int2", "int4", "int8"])
    }

    /// The type that its values are stored as, without a domain's constraints.
    pub fn stored_type(&self) -> &str {
        let base = &self.type_info.base;
        if base.oid == self.type_oid { &self.type_name } else { &base.with_modifier }
    }
}

#[derive(Debug, PartialEq)]
pub struct IndexKey {
    pub column: String,
    /// The OID of its operator class.
    pub class: u32,
    pub collation: Option<String>,
    pub equality: Equality,
}

#[derive(Debug, PartialEq)]
pub struct Index {
    /// `None` for one that may stand for the indexes of several partitions. Unlike the OID, the name
    /// outlasts a reload.
    pub name: Option<String>,
    /// Unique, or an exclusion constraint.
    pub is_unique: bool,
    pub is_immediate: bool,
    /// The replica identity or the primary key.
    pub is_identity: bool,
    /// Whether a lookup finds just the rows that collide with an entry.
    pub can_be_searched: bool,
    /// The columns in its keys, expressions and predicate, with `None` for the whole row.
    pub columns: Vec<Option<String>>,
    /// `None` unless it is a valid B-tree or hash index on plain columns, with no predicate, and is no
    /// exclusion constraint.
    pub keys: Option<Vec<IndexKey>>,
}

impl Index {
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
#[derive(Debug)]
pub struct Member {
    /// As SQL writes it, with its schema.
    pub name: String,
    pub kind: MemberKind,
    pub is_unlogged: bool,
    /// A CHECK or NOT NULL constraint that is NOT VALID.
    pub has_not_valid: bool,
    /// The names of the generated columns.
    pub generated: Vec<String>,
    /// The columns that it is partitioned by, with `None` for an expression.
    pub partition_key: Vec<Option<String>>,
    pub is_hash_partitioned: bool,
    /// In a partitioned table: the columns of its replica identity index, or else of its primary key.
    pub identity_key: Option<Vec<String>>,
}

/// Which kinds there are among a table's triggers.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
pub struct Triggers {
    pub before_row: bool,
    /// For each row.
    pub after_insert: bool,
    pub deferrable: bool,
}

#[derive(Debug)]
pub struct TargetTable {
    pub oid: TargetOid,
    pub name: TableName,
    /// `NAME_DIGEST` when it had that name.
    pub name_digest: i64,
    pub is_partitioned: bool,
    /// For a partition, the table on which its columns must be altered.
    pub partition_root: Option<String>,
    /// The table itself, then its partitions, each after its parent.
    pub family: Vec<Member>,
    pub columns: Vec<TargetColumn>,
    /// With exclusion constraints. The replica identity comes first, then the primary key.
    pub unique_indexes: Vec<Index>,
    /// Its other indexes, and those that only partitions have.
    pub other_indexes: Vec<Index>,
    /// Triggers that fire for replicated rows, here or in a partition.
    pub triggers: Option<Triggers>,
    pub has_rules: bool,
    /// It has a BRIN index or is marked for CLUSTER, here or in a partition.
    pub relies_on_row_order: bool,
    /// How much of the server's lock table its partitions and their indexes take, if a statement locks them all.
    pub lock_share: f64,
    pub dialect: Dialect,
    /// `None` if no untrusted role owns anything in the database.
    pub code: Option<Code>,
}

impl TargetTable {
    /// An expression for the name of the table `wanted.id`. It is a number, so that it can be a
    /// parameter in any encoding, and it is safe under any `search_path`.
    pub const NAME_DIGEST: &str = "pg_catalog.hashtextextended(\
        (pg_catalog.pg_identify_object_as_address('pg_catalog.pg_class'::regclass, wanted.id, 0)).object_names::text, 0)";

    /// Whether no plan can have all its partitions. Each row then gets a plan of its own, which has only its partition.
    pub fn exceeds_lock_table(&self) -> bool {
        self.lock_share >= 1.0
    }

    /// For such a table, what an update or a delete may add to the transaction's locks.
    pub fn lock_share_of_row(&self) -> f64 {
        if self.exceeds_lock_table() { self.lock_share / self.family.len() as f64 } else { 0.0 }
    }

    /// The error for a table that is no longer as described.
    pub fn changed(&self) -> Error {
        Error::concurrent_ddl(format!("the target's table {} changed", self.name))
    }

    pub fn own_rows(&self) -> String {
        self.name.own_rows(self.is_partitioned)
    }

    pub fn distribution_column(&self) -> Option<&TargetColumn> {
        self.column(self.dialect.distribution_column()?)
    }

    /// The expression for the `RowVersionId` of the row `t`.
    pub fn version_id(&self) -> String {
        self.dialect.row_version_id().unwrap_or_else(|| RowVersionId::OF_ROW.to_owned())
    }

    /// A condition for the rows at these version ids, which needs no scan.
    pub fn is_at<'a>(&self, version_ids: impl Iterator<Item = &'a str> + Clone) -> String {
        RowVersionId::is_any(&self.version_id(), version_ids)
    }

    /// Whether UPDATE refuses to assign the column.
    pub fn is_fixed(&self, column: &TargetColumn) -> bool {
        column.is_always_identity
            || self.distribution_column().is_some_and(|own| own.number == column.number)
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
        self.triggers.is_some() || self.has_rules
    }

    /// For writes that give a value to the columns that meet `is_sent`. It fails if no role is safe to write as.
    pub fn restriction(&self, is_sent: impl Fn(&str) -> bool) -> Result<Option<Restriction>> {
        let Some(code) = &self.code else { return Ok(None) };
        let name = self.name.to_string();
        let is_sent = |number: i16| {
            self.columns.iter().any(|column| column.number == number && is_sent(&column.name))
        };
        let restriction = code.restriction(&name, is_sent)?;
        if restriction.is_some() {
            self.dialect.check_can_restrict(&self.name, code.owner_name())?;
        }
        Ok(restriction)
    }

    /// Whether reading a value of this column's type runs code of an untrusted role, even without the column's own domain.
    pub fn runs_code_on_input(&self, column: &TargetColumn) -> bool {
        self.code.as_ref().is_some_and(|code| code.is_nested_in(column.number))
    }

    /// Whether code on the target can change or drop a row as it arrives.
    pub fn alters_rows(&self) -> bool {
        self.triggers.is_some_and(|triggers| triggers.before_row) || self.has_rules
    }

    /// The stored columns that the source does not send.
    pub fn own_columns(
        &self,
        is_sent: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = &TargetColumn> {
        self.columns
            .iter()
            .filter(move |column| !self.is_computed(&column.name) && !is_sent(&column.name))
    }

    /// Whether a partition has a unique index of its own.
    pub fn has_partition_keys(&self) -> bool {
        self.other_indexes.iter().any(|index| index.is_unique)
    }

    pub fn indexes(&self) -> impl Iterator<Item = &Index> {
        self.unique_indexes.iter().chain(&self.other_indexes)
    }

    /// Whether an index of the table itself, and not only of a partition, depends on the column.
    pub fn is_indexed(&self, column: &str) -> bool {
        self.indexes().any(|index| {
            index.name.is_some() && index.columns.iter().flatten().any(|name| name == column)
        })
    }

    /// Whether the target computes the column from the others, here or in a partition.
    pub fn is_computed(&self, column: &str) -> bool {
        self.family.iter().any(|member| member.generated.iter().any(|name| name == column))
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

pub fn is_exact(column: &TargetColumn) -> bool {
    column.is_deterministic && column.type_info.is_any_of(&EXACT_TYPES)
}
