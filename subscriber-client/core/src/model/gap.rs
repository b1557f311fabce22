//! The reasons why a table on the target may lack changes of the source.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Each is displayed as the rest of a sentence that begins with the table's name.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gap {
    /// Only its file has changed, so this may have been a harmless VACUUM FULL.
    Rewritten,
    PartitionsChanged,
    ColumnsChanged,
    TypeChanged,
    PublicationChanged,
    ActionsAdded,
    OtherFilter,
    Republished,
    PublishedLate,
    SourceReplaced,
    Detached,
    ComputedValues,
    SkippedDdl,
    RowMissing,
    TargetWasUnfit,
    RenamedUnseen,
    TargetReplaced,
    CopyRestarted,
    /// The user has asked for the source's rows, with `pgmi verify --repair`.
    RepairRequested,
    /// The user has asked to keep the rows that the source lacks, with `pgmi skip --table`.
    ExtraRowsKept,
}

impl Gap {
    /// Whether the target's rows may differ on purpose, or may not be pgmi's at all.
    pub fn may_be_intended(self) -> bool {
        matches!(self, Self::RenamedUnseen | Self::TargetReplaced | Self::ActionsAdded)
    }

    /// The gap to record for a table that has this one, and then gets a `later` one too.
    pub fn followed_by(self, later: Self) -> Self {
        if self == Self::Rewritten || later.may_be_intended() { later } else { self }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rewritten => "was rewritten, as by ALTER TABLE, SET LOGGED, VACUUM FULL or a TRUNCATE on PostgreSQL 10",
            Self::PartitionsChanged => {
                "had a partition attached, detached, dropped, truncated or rewritten"
            }
            Self::ColumnsChanged => "had a column added, replaced or renamed",
            Self::TypeChanged => "has a column whose type was altered",
            Self::PublicationChanged => "may have been out of the publications for a while",
            Self::ActionsAdded => "publishes more kinds of change than before",
            Self::OtherFilter => "has another row filter or column list",
            Self::Republished => "left the publication and came back",
            Self::PublishedLate => "may have had rows before it was published",
            Self::SourceReplaced => "was replaced by another table of the same name",
            Self::Detached => "was detached from its parent",
            Self::ComputedValues => "was altered by DDL that computes values",
            Self::SkippedDdl => "was altered by DDL that was skipped",
            Self::RowMissing => "lacks a row that the source has updated",
            Self::TargetWasUnfit => "had a target table that could not keep all its changes",
            Self::RenamedUnseen => "was renamed before pgmi had recorded its target table",
            Self::TargetReplaced => "has a new target table, which pgmi did not fill",
            Self::CopyRestarted => "has to start its copy again",
            Self::RepairRequested => "is being repaired",
            Self::ExtraRowsKept => "may have missed changes",
        })
    }
}
