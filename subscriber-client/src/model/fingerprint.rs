//! What the target records of a source table, to tell later whether the stream still covers it.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub oid: u32,
    /// The transaction that attached it.
    attached: String,
    began_empty: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fingerprint {
    pub oid: u32,
    /// The catalog rows that publish the table. Empty once it has left the publications.
    pub memberships: Vec<String>,
    /// The first letters of the published actions.
    pub actions: String,
    pub filter: Option<String>,
    pub column_list: Option<Vec<i16>>,
    pub partitions: Vec<Partition>,
    pub filenode: u32,
    pub last_column: i16,
}

impl Fingerprint {
    pub fn publishes_all_actions(&self) -> bool {
        self.actions == "iudt"
    }

    /// Whether the table is published in the same way, whatever became of its storage and columns.
    pub fn has_terms_of(&self, other: &Self) -> bool {
        Self { filenode: other.filenode, last_column: other.last_column, ..self.clone() } == *other
    }

    /// The table and its partitions.
    pub fn oids(&self) -> impl Iterator<Item = u32> {
        self.partitions.iter().map(|partition| partition.oid).chain([self.oid])
    }

    /// Whether one catalog row has published the table all along since `earlier`.
    pub fn continues(&self, earlier: &Self) -> bool {
        self.memberships.iter().any(|membership| earlier.memberships.contains(membership))
    }

    /// Whether rows came or went with a partition, which the stream does not show.
    pub fn moved_partitions(&self, earlier: &Self) -> bool {
        let is_in = |partition: &Partition, other: &Self| {
            other
                .partitions
                .iter()
                .any(|p| p.oid == partition.oid && p.attached == partition.attached)
        };
        self.partitions.iter().any(|new| !new.began_empty && !is_in(new, earlier))
            || earlier.partitions.iter().any(|old| !is_in(old, self))
    }
}
