//! A replicated table: which source table goes to which target table, and in what state.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use pgmi_wire::Lsn;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::model::fingerprint::Fingerprint;
use crate::model::gap::Gap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql::TableName;

/// Clones share their fields until one is changed. So an event that concerns one table does not copy all others.
#[derive(Debug, Clone)]
pub struct TableRecord(Arc<RecordFields>);

impl From<RecordFields> for TableRecord {
    fn from(fields: RecordFields) -> Self {
        Self(Arc::new(fields))
    }
}

impl Deref for TableRecord {
    type Target = RecordFields;

    fn deref(&self) -> &RecordFields {
        &self.0
    }
}

impl DerefMut for TableRecord {
    fn deref_mut(&mut self) -> &mut RecordFields {
        Arc::make_mut(&mut self.0)
    }
}

impl PartialEq for TableRecord {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct RecordFields {
    /// The source table's name when it was last published.
    pub name: TableName,
    pub source: Fingerprint,
    /// The record of a table that has left the publications stays, for its changes in the backlog.
    pub is_published: bool,
    /// `None` until the target has had a table for it. That table may since have been dropped.
    pub target: Option<TargetOid>,
    /// Its last name that matched the target table's. It tells on which side a rename happened.
    pub common_name: TableName,
    /// Only the registry, which is this folder, can assign it.
    pub(super) state: TableState,
    pub history: History,
}

/// The names that a table has given up. It matters who takes them next.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// Its name before the last rename that `--ddl` has replayed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub former_name: Option<TableName>,
    /// The source's columns that are gone. The target may still have them, with their old values.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub former_columns: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TableState {
    /// It is to be copied. Any rows in the target table are not pgmi's, so it is never emptied.
    New,
    /// It is being copied, and its changes go to the queue.
    Copying { previous_copy: Option<Lsn>, method: CopyMethod },
    /// It is to be copied again. The client stops at such a table if pgmi may not replace its rows.
    Stale { previous_copy: Option<Lsn>, method: CopyMethod },
    /// The stream's commits apply, from `copy_lsn` on. A table that came under `--no-copy` has no `copy_lsn`.
    Streaming { copy_lsn: Option<Lsn>, contents: Contents },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CopyMethod {
    /// Into the empty table, chunk by chunk. It is for a first copy, and for `pgmi resync`.
    Reload,
    /// Readers see the old rows until one transaction replaces those that differ.
    InPlace(Gap),
}

impl CopyMethod {
    pub fn gap(self) -> Option<Gap> {
        if let Self::InPlace(gap) = self { Some(gap) } else { None }
    }
}

/// What is known of a streaming table's rows.
#[derive(Debug, Clone, PartialEq)]
pub enum Contents {
    /// Nothing says that the stream has missed a row.
    InSync,
    /// The stream may have missed rows, and a comparison will tell.
    ToCompare(Gap),
}

impl TableState {
    /// The snapshot of the last copy that finished.
    pub fn copy_lsn(&self) -> Option<Lsn> {
        match *self {
            Self::New => None,
            Self::Copying { previous_copy, .. } | Self::Stale { previous_copy, .. } => {
                previous_copy
            }
            Self::Streaming { copy_lsn, .. } => copy_lsn,
        }
    }

    /// For a new slot or source, where the position of an earlier copy means nothing.
    pub fn forget_copy(&mut self) {
        match self {
            Self::New => {}
            Self::Copying { previous_copy: lsn, .. }
            | Self::Stale { previous_copy: lsn, .. }
            | Self::Streaming { copy_lsn: lsn, .. } => *lsn = None,
        }
    }

    /// The state after a copy at this snapshot.
    pub fn copied_at(lsn: Lsn) -> Self {
        Self::Streaming { copy_lsn: Some(lsn), contents: Contents::InSync }
    }

    /// Whether it waits for a copy that replaces pgmi's earlier rows by emptying the table.
    pub fn is_to_reload(&self) -> bool {
        *self != Self::New && self.copy_method() == Some(CopyMethod::Reload)
    }

    /// How the copy that it waits for is made. `None` if it streams.
    pub fn copy_method(&self) -> Option<CopyMethod> {
        match *self {
            Self::New => Some(CopyMethod::Reload),
            Self::Copying { method, .. } | Self::Stale { method, .. } => Some(method),
            Self::Streaming { .. } => None,
        }
    }

    /// The state after a gap that may have cost rows. A copy that has not ended is left to go on.
    pub fn to_compare(&self, gap: Gap) -> Self {
        let Self::Streaming { copy_lsn, .. } = *self else { return self.clone() };
        Self::Streaming { copy_lsn, contents: Contents::ToCompare(self.with_earlier(gap)) }
    }

    /// The state after a gap that only a copy can close. A copy that has not ended starts again.
    pub fn to_copy_again(&self, gap: Gap) -> Self {
        let method = self.copy_method().unwrap_or(CopyMethod::InPlace(self.with_earlier(gap)));
        Self::Stale { previous_copy: self.copy_lsn(), method }
    }

    fn with_earlier(&self, gap: Gap) -> Gap {
        self.possible_gap().map_or(gap, |earlier| earlier.followed_by(gap))
    }

    /// The gap for which it is compared, or copied in place.
    pub fn gap(&self) -> Option<Gap> {
        self.copy_method().map_or(self.possible_gap(), CopyMethod::gap)
    }

    pub fn is_streaming(&self) -> bool {
        matches!(self, Self::Streaming { .. })
    }

    /// Whether a commit at `lsn` is to be applied. Otherwise a copy holds it, or will.
    pub fn applies_at(&self, lsn: Lsn) -> bool {
        self.is_streaming() && self.copy_lsn().is_none_or(|copied| lsn >= copied)
    }

    pub fn possible_gap(&self) -> Option<Gap> {
        match self {
            Self::Streaming { contents: Contents::ToCompare(gap), .. } => Some(*gap),
            _ => None,
        }
    }
}

impl TableRecord {
    /// For a table that only the stream has shown. `created_at` is `None` if the target had it before.
    pub(super) fn unlisted(
        oid: SourceOid,
        name: TableName,
        target: TargetOid,
        created_at: Option<Lsn>,
    ) -> Self {
        Self::from(RecordFields {
            common_name: name.clone(),
            name,
            source: Fingerprint::unlisted(oid),
            is_published: true,
            target: Some(target),
            state: TableState::Streaming { copy_lsn: created_at, contents: Contents::InSync },
            history: History::default(),
        })
    }

    /// The table's rows stay for their readers, and are replaced if it is published again.
    pub(super) fn unpublish(&mut self) {
        self.is_published = false;
        if self.state != TableState::New {
            self.state = self.state.to_copy_again(Gap::Republished);
        }
    }

    pub fn oid(&self) -> SourceOid {
        self.source.oid
    }

    pub fn awaits_copy(&self) -> bool {
        self.is_published && !self.state.is_streaming()
    }

    pub fn is_syncing(&self) -> bool {
        self.is_published && matches!(self.state, TableState::Copying { .. })
    }

    /// Whether its copy may begin by emptying the target table.
    pub fn awaits_emptying(&self) -> bool {
        self.is_published && self.state.is_to_reload()
    }

    pub fn awaits_comparison(&self) -> bool {
        self.is_published && self.state.possible_gap().is_some()
    }

    pub fn state(&self) -> &TableState {
        &self.state
    }
}

/// The target's tables that have a published table's name, or are recorded as one's target.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct TargetNames {
    by_name: FxHashMap<Arc<TableName>, TargetOid>,
    by_oid: FxHashMap<TargetOid, Arc<TableName>>,
    /// Only tables that may become a record's new target are tested for this.
    pub empty: FxHashSet<TargetOid>,
    /// By table and column, the value that ADD COLUMN gave the rows that were there. It is read only for the
    /// tables to which the source has added a column, and lacks the columns that the target lacks.
    pub old_rows_values: FxHashMap<(TargetOid, String), Option<String>>,
}

impl TargetNames {
    pub fn named(&self, name: &TableName) -> Option<TargetOid> {
        self.by_name.get(name).copied()
    }

    pub fn insert(&mut self, oid: TargetOid, name: TableName) {
        let name = Arc::new(name);
        if let Some(former) = self.by_oid.insert(oid, name.clone())
            && self.by_name.get(&former) == Some(&oid)
        {
            self.by_name.remove(&former);
        }
        self.by_name.insert(name, oid);
    }

    pub fn iter(&self) -> impl Iterator<Item = (TargetOid, &TableName)> {
        self.by_oid.iter().map(|(&oid, name)| (oid, &**name))
    }

    /// `None` if the table was dropped.
    pub fn name_of(&self, oid: TargetOid) -> Option<&TableName> {
        self.by_oid.get(&oid).map(|name| &**name)
    }
}

impl FromIterator<(TargetOid, TableName)> for TargetNames {
    fn from_iter<T: IntoIterator<Item = (TargetOid, TableName)>>(tables: T) -> Self {
        let by_oid: FxHashMap<TargetOid, Arc<TableName>> =
            tables.into_iter().map(|(oid, name)| (oid, Arc::new(name))).collect();
        let by_name = by_oid.iter().map(|(&oid, name)| (name.clone(), oid)).collect();
        Self { by_name, by_oid, ..Self::default() }
    }
}
