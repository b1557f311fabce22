//! What the target records of a source table, to tell later whether the stream has missed rows.
//!
//! The stream omits rows while a table is unpublished, unlogged or detached, and the values that an
//! ALTER TABLE computes. Each of those leaves a fact here that no later statement can erase.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::oid::SourceOid;
use super::sql::TableName;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub oid: SourceOid,
    pub memberships: Vec<Membership>,
    /// The first letters of the published actions.
    pub actions: String,
    pub row_filter: RowFilter,
    pub column_list: Option<Vec<i16>>,
    /// Those at every level, for a table that is published through its root.
    pub partitions: Vec<Partition>,
    pub storage: Storage,
    /// All its columns, published or not. It is `None` until a reading of the catalog has shown them.
    pub columns: Option<Vec<ColumnVersion>>,
    /// Set if only the stream has shown the table, under `--ddl`. The rest is then not known yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unlisted: Option<Unlisted>,
}

/// A column is known by its number, since another one can take its name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ColumnVersion {
    /// It is 0 for a column that only replayed DDL has shown.
    pub number: i16,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub type_version: Option<TypeVersion>,
}

/// An enum's label by its OID, or with OID 0 a composite type's list of attributes, and a hash of it.
pub type TypeMember = (u32, i64);

/// A digest of the members of a column's type, at any depth. ALTER TYPE changes stored values through them.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TypeVersion {
    newest_label: u32,
    digest: i64,
}

impl TypeVersion {
    /// `None` for a type that has no members.
    pub fn of(members: &[TypeMember]) -> Option<Self> {
        Some(Self::up_to(members.iter().map(|&(oid, _)| oid).max()?, members))
    }

    /// Whether the type has the same members now, but for labels that were added.
    pub fn holds_for(self, members: &[TypeMember]) -> bool {
        Self::up_to(self.newest_label, members) == self
    }

    fn up_to(newest_label: u32, members: &[TypeMember]) -> Self {
        let known = members.iter().filter(|&&(oid, _)| oid <= newest_label);
        Self { newest_label, digest: known.fold(0, |sum, &(_, hash)| sum.wrapping_add(hash)) }
    }
}

/// What has happened to a new table that bears on whether the stream has had all its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unlisted {
    /// If it is published, it has been since its creation.
    Created,
    /// A publication or the table's schema has changed.
    PerhapsPublishedLater,
    /// A table with rows was attached to it or detached from it.
    HasOtherPartitions,
    /// It had rows when it was attached or detached.
    Moved,
}

/// One way in which a publication covers the table.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    /// The kind and the OID of the catalog row. Adding the table again makes a new row.
    pub row: String,
    /// If that row names an ancestor, the `xmin` of each row of `pg_inherits` on the way up to it.
    pub attachments: String,
    /// The `xmin` of the publication's own row, which a rename or `publish =` rewrites. For a schema, it is
    /// followed by that of the table's dependency on the schema, which SET SCHEMA rewrites.
    pub version: String,
    pub actions: String,
    pub is_filtered: bool,
    /// For a publication of all tables that can have exceptions, the count of the rows ever added to `pg_publication_rel`.
    /// An exception that has ended leaves no other trace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exception_count: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowFilter {
    None,
    /// Of the stored expression, since printing that would wait for the table's lock.
    Digest(String),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub oid: SourceOid,
    /// The `xmin` of its row of `pg_inherits`.
    pub attached: String,
    /// It was created as a partition and never rewritten, so the stream has had all its rows.
    pub began_empty: bool,
    /// It is `None` in the record of a copy that was resumed.
    pub name: Option<TableName>,
    pub filenode: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Storage {
    pub filenode: u32,
    pub toast_table: Option<u32>,
    pub tablespace: u32,
    /// An index has the very next filenode. TRUNCATE numbers them so, and a rewrite never does,
    /// because it first takes two OIDs for the types of its transient table.
    pub is_from_truncate: bool,
}

impl Storage {
    /// Whether SET UNLOGGED or an ALTER TABLE that computes values may have run since `earlier`.
    fn may_hide_changes_since(&self, earlier: &Self) -> bool {
        // Both give the table a new TOAST table. VACUUM FULL, CLUSTER and TRUNCATE keep it.
        let kept_toast_table =
            self.toast_table.is_some() && self.toast_table == earlier.toast_table;
        // A TRUNCATE removes whatever the stream had missed before it.
        let was_truncated = self.is_from_truncate && self.tablespace == earlier.tablespace;
        self.filenode != earlier.filenode && !kept_toast_table && !was_truncated
    }
}

impl Fingerprint {
    pub fn unlisted(oid: SourceOid) -> Self {
        Self {
            oid,
            memberships: Vec::new(),
            actions: "iudt".into(),
            row_filter: RowFilter::None,
            column_list: None,
            partitions: Vec::new(),
            storage: Storage::default(),
            columns: None,
            unlisted: Some(Unlisted::Created),
        }
    }

    /// Whether a publication of all tables has it.
    pub fn is_published_with_all(&self) -> bool {
        self.memberships.iter().any(|membership| membership.row.starts_with("all "))
    }

    pub fn publishes_all_actions(&self) -> bool {
        self.actions == "iudt"
    }

    /// The table and its partitions.
    pub fn oids(&self) -> impl Iterator<Item = SourceOid> + Clone {
        self.partitions.iter().map(|partition| partition.oid).chain([self.oid])
    }

    /// Whether the memberships that have not changed since `earlier` publish all that is published now.
    pub fn stayed_published_since(&self, earlier: &Self) -> bool {
        let continues = |now: &&Membership| {
            earlier.memberships.iter().any(|then| {
                now.row == then.row
                    && now.attachments == then.attachments
                    && now.version == then.version
            })
        };
        let kept: Vec<&Membership> = self.memberships.iter().filter(continues).collect();
        let is_covered =
            |action: char| kept.iter().any(|own| !own.is_filtered && own.actions.contains(action));
        kept.len() == self.memberships.len() || self.actions.chars().all(is_covered)
    }

    /// Whether a publication may have had an exception for it since `earlier`.
    pub fn may_have_been_excepted_since(&self, earlier: &Self) -> bool {
        let count = |table: &Self| table.memberships.iter().find_map(|own| own.exception_count);
        count(self).zip(count(earlier)).is_some_and(|(now, then)| now != then)
    }

    /// Whether the same rows and columns are published as at `earlier`.
    pub fn selects_as(&self, earlier: &Self) -> bool {
        self.row_filter == earlier.row_filter && self.column_list == earlier.column_list
    }

    pub fn may_be_rewritten_since(&self, earlier: &Self) -> bool {
        self.storage.may_hide_changes_since(&earlier.storage)
    }

    /// Whether a partition may have brought, taken or lost rows. Under its root, even a TRUNCATE of
    /// it is not in the stream.
    pub fn partitions_may_differ_since(&self, earlier: &Self) -> bool {
        let mut before: rustc_hash::FxHashMap<SourceOid, &Partition> =
            earlier.partitions.iter().map(|partition| (partition.oid, partition)).collect();
        let differs = |now: &Partition| match before.remove(&now.oid) {
            Some(then) => now.attached != then.attached || now.filenode != then.filenode,
            None => !now.began_empty,
        };
        self.partitions.iter().any(differs) || !before.is_empty()
    }

    /// Whether it has the columns of `earlier`, and their types the same members.
    pub fn has_columns_of(&self, earlier: &Self) -> bool {
        earlier.columns.is_none() || self.columns == earlier.columns
    }

    /// Whether the table is published as at `earlier`, and has been throughout.
    pub fn is_published_as(&self, earlier: &Self) -> bool {
        self.oid == earlier.oid
            && self.actions == earlier.actions
            && self.selects_as(earlier)
            && self.stayed_published_since(earlier)
    }

    /// As `is_published_as`, and it has the same partitions.
    pub fn has_terms_of(&self, earlier: &Self) -> bool {
        self.is_published_as(earlier) && self.oids().eq(earlier.oids())
    }

    /// As `has_terms_of`, and no partition, file or column has changed either.
    pub fn is_unchanged_since(&self, earlier: &Self) -> bool {
        self.has_terms_of(earlier)
            && self.storage.filenode == earlier.storage.filenode
            && !self.partitions_may_differ_since(earlier)
            && self.has_columns_of(earlier)
    }
}

/// What tells whether a change to a table's columns has changed its rows. Each map is by a column's name.
#[derive(Debug, Default)]
pub struct ColumnFacts {
    /// The value that ADD COLUMN gave the rows that were there, if it had a default and no rewrite.
    pub old_rows_values: FxHashMap<String, String>,
    pub type_members: FxHashMap<String, Vec<TypeMember>>,
}
