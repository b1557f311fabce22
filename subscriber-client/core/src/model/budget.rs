//! The limits on one subscription's memory and connections.

/// Whoever starts a subscription passes this in, so that several subscriptions can divide one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Budget {
    /// The connections that share the writes.
    pub apply_jobs: usize,
    /// The most connections that prefetch.
    pub prefetch_jobs: usize,
    /// The rows that the writers keep for them, all together.
    pub prefetch_bytes: usize,
    /// How many groups of tables are copied at once. Each has a snapshot and connections of its own.
    pub copy_groups: usize,
    /// The decoded changes that wait to be written.
    pub write_set_bytes: usize,
    /// The compressed transactions that a commit group keeps for a retry.
    pub commit_group_bytes: u64,
    /// The rows of the queue that wait to be written.
    pub queue_bytes: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            apply_jobs: 1,
            prefetch_jobs: 32,
            prefetch_bytes: 12 << 20,
            copy_groups: 4,
            write_set_bytes: 16 << 20,
            commit_group_bytes: 8 << 20,
            queue_bytes: 8 << 20,
        }
    }
}
