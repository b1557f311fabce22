//! What a subscription was asked to do.

use std::path::PathBuf;
use std::time::Duration;

use pgmi_wire::Lsn;
use pgmi_wire::internal::Compression;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OnConflict {
    /// Stop before the transaction that has the conflict
    #[default]
    Stop,
    /// Keep the target's row
    Skip,
    /// Take the source's row
    Overwrite,
}

#[derive(Debug, Clone, Copy)]
pub enum Until {
    Now,
    Lsn(Lsn),
}

/// The target stores these, so that another command can stand in for the last `run`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SubscriptionOptions {
    pub publications: Vec<String>,
    pub no_copy: bool,
    pub copy_schema: bool,
    pub on_conflict: OnConflict,
    pub copy_jobs: usize,
    pub no_read_ahead: bool,
    /// The last `run` had no `--until` and has not said that it ended, so it may be waiting to retry.
    pub keeps_running: bool,
}

#[derive(Debug, Clone)]
pub struct RunOptions {
    pub subscription: SubscriptionOptions,
    pub until: Option<Until>,
    /// `None` retries for good.
    pub retry_for: Option<Duration>,
    pub compression: Compression,
    pub apply_jobs: usize,
    pub spool_dir: Option<PathBuf>,
}

/// How long a command that is meant to end keeps trying to reach a server.
pub const DEFAULT_RETRY: Duration = Duration::from_secs(30);
