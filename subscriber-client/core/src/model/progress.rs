//! How far the sync of a table is, as `status`, the metrics and the progress bar show it.

use std::fmt;
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount, HumanDuration};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SyncPhase {
    /// For a snapshot, or for the stream to reach one.
    #[default]
    Waiting,
    Copying,
    BuildingIndexes,
    CatchingUp,
}

impl SyncPhase {
    pub const ALL: [Self; 4] =
        [Self::Copying, Self::BuildingIndexes, Self::CatchingUp, Self::Waiting];

    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Copying => "copying",
            Self::BuildingIndexes => "building_indexes",
            Self::CatchingUp => "catching_up",
        }
    }
}

/// It is part of the JSON of `status`. Fields may be added, and none may go.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SyncProgress {
    pub phase: SyncPhase,
    pub rows: u64,
    pub estimated_rows: u64,
    /// Of the table's size on the source, without its indexes.
    pub bytes: u64,
    pub estimated_bytes: u64,
    /// These two are known only while rows are being copied.
    pub rows_per_second: Option<u64>,
    pub seconds_left: Option<u64>,
    pub queue_bytes: u64,
}

impl fmt::Display for SyncProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = HumanCount(self.rows);
        match self.phase {
            SyncPhase::Waiting => f.write_str("waiting for a snapshot")?,
            SyncPhase::Copying => write!(
                f,
                "copying: {}%, {rows} of about {} rows, {} of {}",
                self.bytes * 100 / self.estimated_bytes.max(1),
                HumanCount(self.estimated_rows),
                HumanBytes(self.bytes),
                HumanBytes(self.estimated_bytes)
            )?,
            SyncPhase::BuildingIndexes => write!(f, "building indexes: {rows} rows")?,
            SyncPhase::CatchingUp => write!(f, "catching up: {rows} rows")?,
        }
        if let Some((rate, left)) = self.rows_per_second.zip(self.seconds_left) {
            let left = HumanDuration(Duration::from_secs(left));
            write!(f, ", {} rows/s, {left} left", HumanCount(rate))?;
        }
        match self.queue_bytes {
            0 => Ok(()),
            bytes => write!(f, ", {} queued", HumanBytes(bytes)),
        }
    }
}
