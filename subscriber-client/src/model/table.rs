//! A replicated table: which source table goes to which target table, and in what state.

use std::fmt;

use pgmi_wire::Lsn;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::oid::{SourceOid, TargetOid};
use super::sql::TableName;

#[derive(Debug, Clone, PartialEq)]
pub struct TableRecord {
    /// The source table's name when it was last published.
    pub name: TableName,
    pub source: Fingerprint,
    /// The record of a table that has left the publications stays, for its changes in the backlog.
    pub is_published: bool,
    /// `None` until the target has had a table for it. That table may since have been dropped.
    pub target: Option<TargetOid>,
    /// Its last name that matched the target table's. It tells on which side a rename happened.
    pub common_name: TableName,
    pub state: TableState,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TableState {
    /// To be copied. Any rows in the target table are not pgmi's, so it is never emptied. Set by
    /// `reconcile`, for a newly published table or a new, empty target table.
    New,
    /// It is being synced, and its changes go to the queue. Any rows in the target table are pgmi's.
    /// Set by the supervisor, which takes `New` and `Stale` here before it applies another commit.
    Copying { previous_copy: Option<Lsn> },
    /// To be emptied and copied again. Set by `pgmi resync`, and by `reconcile` or after a comparison
    /// where a new copy is allowed.
    Stale { previous_copy: Option<Lsn> },
    /// The stream's commits apply, from `copy_lsn` on. Set by the supervisor when a sync has caught up,
    /// or with no `copy_lsn` by `reconcile` under `--no-copy`.
    Streaming { copy_lsn: Option<Lsn>, contents: Contents },
}

/// What is known of a streaming table's rows.
#[derive(Debug, Clone, PartialEq)]
pub enum Contents {
    /// Nothing says that the stream has missed a row. Set by a copy, and by a comparison that agrees.
    InStep,
    /// The stream may have missed rows, and a comparison will tell. Set by `reconcile`.
    ToCompare(Suspicion),
    /// Why it may differ until `pgmi resync`. Set by `reconcile` or after a comparison, where pgmi
    /// may not empty the table unasked.
    MayDiffer(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Suspicion {
    Rewritten,
    PartitionsChanged,
    RenamedUnseen,
    TargetReplaced,
}

impl Suspicion {
    /// Whether the target table may hold rows that pgmi did not put there.
    pub fn concerns_target(self) -> bool {
        matches!(self, Self::RenamedUnseen | Self::TargetReplaced)
    }
}

impl fmt::Display for Suspicion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rewritten => "was rewritten, as by ALTER TABLE, SET LOGGED or VACUUM FULL",
            Self::PartitionsChanged => {
                "had a partition attached, detached, dropped, truncated or rewritten"
            }
            Self::RenamedUnseen => "was renamed before pgmi had recorded its target table",
            Self::TargetReplaced => "has a new target table, which pgmi did not fill",
        })
    }
}

/// The note that `status` shows until the table is copied again.
pub fn may_differ(name: &TableName, change: impl fmt::Display) -> String {
    format!(
        "{change}; the stream does not carry what that does to existing rows, so if they differ, \
         only a new copy can help: {}",
        name.resync_command()
    )
}

impl TableState {
    /// The snapshot of the last copy that finished.
    pub fn copy_lsn(&self) -> Option<Lsn> {
        match *self {
            Self::New => None,
            Self::Copying { previous_copy } | Self::Stale { previous_copy } => previous_copy,
            Self::Streaming { copy_lsn, .. } => copy_lsn,
        }
    }

    /// For a new slot or source, where the position of an earlier copy means nothing.
    pub fn forget_copy(&mut self) {
        match self {
            Self::New => {}
            Self::Copying { previous_copy: lsn }
            | Self::Stale { previous_copy: lsn }
            | Self::Streaming { copy_lsn: lsn, .. } => *lsn = None,
        }
    }

    /// The state after a copy at this snapshot.
    pub fn copied_at(lsn: Lsn) -> Self {
        Self::Streaming { copy_lsn: Some(lsn), contents: Contents::InStep }
    }

    pub fn is_streaming(&self) -> bool {
        matches!(self, Self::Streaming { .. })
    }

    /// Whether a commit at `lsn` is to be applied. Otherwise a copy holds it, or will.
    pub fn applies_at(&self, lsn: Lsn) -> bool {
        self.is_streaming() && self.copy_lsn().is_none_or(|copied| lsn >= copied)
    }

    pub fn suspicion(&self) -> Option<Suspicion> {
        match self {
            Self::Streaming { contents: Contents::ToCompare(suspicion), .. } => Some(*suspicion),
            _ => None,
        }
    }
}

impl TableRecord {
    /// For a table that only the stream has shown. `created_at` is `None` if the target had it before.
    pub fn unlisted(
        oid: SourceOid,
        name: TableName,
        target: TargetOid,
        created_at: Option<Lsn>,
    ) -> Self {
        Self {
            common_name: name.clone(),
            name,
            source: Fingerprint::unlisted(oid),
            is_published: true,
            target: Some(target),
            state: TableState::Streaming { copy_lsn: created_at, contents: Contents::InStep },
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
        self.awaits_copy() && self.state != TableState::New
    }

    pub fn awaits_comparison(&self) -> bool {
        self.is_published && self.state.suspicion().is_some()
    }
}

/// The target's tables that have a published table's name, or are recorded as one's target.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct TargetNames {
    by_name: FxHashMap<TableName, TargetOid>,
    by_oid: FxHashMap<TargetOid, TableName>,
    /// Only tables that may become a record's new target are tested for this.
    pub empty: FxHashSet<TargetOid>,
}

impl TargetNames {
    pub fn named(&self, name: &TableName) -> Option<TargetOid> {
        self.by_name.get(name).copied()
    }

    pub fn insert(&mut self, oid: TargetOid, name: TableName) {
        self.by_name.insert(name.clone(), oid);
        self.by_oid.insert(oid, name);
    }

    /// `None` if the table was dropped.
    pub fn name_of(&self, oid: TargetOid) -> Option<&TableName> {
        self.by_oid.get(&oid)
    }
}

impl FromIterator<(TargetOid, TableName)> for TargetNames {
    fn from_iter<T: IntoIterator<Item = (TargetOid, TableName)>>(tables: T) -> Self {
        let by_oid: FxHashMap<TargetOid, TableName> = tables.into_iter().collect();
        let by_name = by_oid.iter().map(|(&oid, name)| (name.clone(), oid)).collect();
        Self { by_name, by_oid, empty: FxHashSet::default() }
    }
}
