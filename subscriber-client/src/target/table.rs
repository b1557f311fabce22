//! The description of a table on the target.

use std::sync::Arc;

use serde::Deserialize;

use super::code::{Code, Restriction};
use super::distribution::Distribution;
use super::equality::Equality;
use super::row_set::Place;
use crate::model::error::Error;
use crate::model::error::Result;
use crate::model::oid::TargetOid;
use crate::model::sql::TableName;
use crate::model::sql::ident;
use crate::model::sql::literal;
use crate::pg::settings::Scope;
use crate::pg::types::Type;
use crate::pg::{Connection, settings};

#[derive(Debug, Deserialize)]
pub struct TargetColumn {
    pub(super) table_oid: TargetOid,
    pub(super) number: i16,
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
    pub(super) class: u32,
    pub(super) collation: Option<String>,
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
    pub(super) has_not_valid: bool,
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
    pub(super) name_digest: i64,
    pub is_partitioned: bool,
    /// For a partition, the table on which its columns must be altered.
    pub(super) partition_root: Option<String>,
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
    /// `None` unless Citus manages it.
    pub distribution: Option<Distribution>,
    /// `None` if no untrusted role owns anything in the database.
    pub code: Option<Code>,
}

impl TargetTable {
    /// An expression for the name of the table `wanted.id`. It is a number, so that it can be a
    /// parameter in any encoding, and it is safe under any `search_path`.
    pub(super) const NAME_DIGEST: &str = "pg_catalog.hashtextextended(\
        (pg_catalog.pg_identify_object_as_address('pg_catalog.pg_class'::regclass, wanted.id, 0)).object_names::text, 0)";

    /// The error for a table that is no longer as described.
    pub fn changed(&self) -> Error {
        Error::concurrent_ddl(format!("the target's table {} changed", self.name))
    }

    pub fn own_rows(&self) -> String {
        self.name.own_rows(self.is_partitioned)
    }

    pub fn is_of_citus(&self) -> bool {
        self.distribution.is_some()
    }

    pub fn check_distribution(&self) -> Result<()> {
        if self.distribution != Some(Distribution::Unsupported) {
            return Ok(());
        }
        Err(Error::stop(
            format!(
                "the target's {} is distributed by range or append, or has several copies of each shard",
                self.name
            ),
            format!(
                "on the target, run undistribute_table({}), and distribute it by hash, with citus.shard_replication_factor = 1",
                literal(&self.name)
            ),
        ))
    }

    pub fn distribution_column(&self) -> Option<&TargetColumn> {
        let Some(Distribution::ByColumn(name)) = &self.distribution else { return None };
        self.column(name)
    }

    /// The expression for the `Place` of the row `t`. Shards on two workers can have the same OID, so the hash
    /// that picks the shard is added. Citus allows only immutable functions in the condition of a write.
    pub fn place(&self) -> String {
        if !self.is_of_citus() {
            return Place::OF_ROW.to_owned();
        }
        let shard = self.distribution_column().map(|column| {
            format!(
                " || ' '::text || pg_catalog.hash_array(ARRAY[t.{}])::text",
                ident(&column.name)
            )
        });
        format!(
            "(t.tableoid::text || ' '::text || t.ctid::text || ' '::text || t.xmin::text{})",
            shard.unwrap_or_default()
        )
    }

    /// A condition for the rows at these places, which needs no scan.
    pub fn is_at<'a>(&self, places: impl Iterator<Item = &'a str> + Clone) -> String {
        Place::is_any(&self.place(), places)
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
        match code.restriction(&name, is_sent)? {
            Some(_) if self.is_of_citus() => Err(code.refusal_under_citus(&name)),
            restriction => Ok(restriction),
        }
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

    /// It runs under the user's `search_path`, since planning can inline the function of an index.
    pub fn count_rows(&self, target: &mut Connection) -> Result<u64> {
        let user_path = settings::user_search_path(Scope::Transaction);
        let count = format!("SELECT pg_catalog.count(*) FROM {}", self.own_rows());
        let replies =
            target.run(&format!("SELECT {user_path}; {count}; SET LOCAL search_path = ''"))?;
        replies.get(1).ok_or_else(|| Error::unexpected("too few results"))?.get(0)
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
