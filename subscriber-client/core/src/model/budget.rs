//! The limits on one subscription's memory and connections.

use std::time::Duration;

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
    /// The checks that a subscription makes again and again are this many times as far apart as usual.
    pub rest_factor: u32,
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
            rest_factor: 1,
        }
    }
}

impl Budget {
    /// The part of it for one of a move's `databases`, which has this `fraction` of their bytes.
    pub fn share(self, fraction: f64, databases: usize) -> Self {
        // Up to this many idle subscriptions cost the servers little.
        const DATABASES_PER_REST: usize = 10;
        // A few databases may each have all that one could use.
        const WHOLE_SHARES: f64 = 4.0;
        const LEAST_BYTES: usize = 1 << 20;
        let of_memory = |bytes: usize| {
            ((bytes as f64 * (fraction * WHOLE_SHARES).min(1.0)) as usize).max(LEAST_BYTES)
        };
        Self {
            apply_jobs: self.apply_jobs,
            rest_factor: databases.div_ceil(DATABASES_PER_REST).max(1) as u32,
            prefetch_jobs: (self.prefetch_jobs as f64 * fraction.min(1.0)) as usize,
            prefetch_bytes: of_memory(self.prefetch_bytes),
            copy_groups: ((self.copy_groups as f64 * fraction.min(1.0)).round() as usize).max(1),
            write_set_bytes: of_memory(self.write_set_bytes),
            commit_group_bytes: of_memory(self.commit_group_bytes as usize) as u64,
            queue_bytes: of_memory(self.queue_bytes),
        }
    }
}

/// How many of a server's `free` connections pgmi takes for speed alone. It leaves the others half, and at least five.
pub fn share_of_connections(free: usize) -> usize {
    (free / 2).min(free.saturating_sub(5))
}

/// What a server has to offer to a copy.
#[derive(Debug, Clone, Copy)]
pub struct ServerRoom {
    /// Its `max_parallel_workers`. No setting tells the number of cores, but larger servers have this one raised.
    pub parallel_workers: usize,
    pub free_connections: usize,
    /// The time of a round trip, or zero if it is near.
    pub distance: Duration,
}

/// From this round trip on, waiting for a server's answers takes longer than its work does.
pub const FAR: Duration = Duration::from_millis(5);

/// How many jobs a copy gets if the user has named no number.
pub fn copy_jobs(servers: [ServerRoom; 2]) -> usize {
    const WORKERS_PER_JOB: usize = 4;
    const CONNECTIONS_PER_JOB: usize = 3;
    const MOST_JOBS: usize = 8;

    // A job then spends much of its time waiting, and one connection cannot fill the link.
    let factor = if servers.iter().any(|server| server.distance >= FAR) { 2 } else { 1 };
    let of_server = |server: &ServerRoom| {
        let wanted = factor * (server.parallel_workers / WORKERS_PER_JOB).max(1);
        // The first job has its connections already.
        wanted.min(1 + share_of_connections(server.free_connections) / CONNECTIONS_PER_JOB)
    };
    servers.iter().map(of_server).fold(MOST_JOBS, usize::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn databases_share_a_budget_by_their_sizes() {
        for (fraction, databases, expected) in [
            (1.0, 1, (32, 16, 1)),
            (0.25, 10, (8, 16, 1)),
            (0.125, 11, (4, 8, 2)),
            (0.001, 50, (0, 1, 5)),
        ] {
            let share = Budget::default().share(fraction, databases);
            assert_eq!(
                (share.prefetch_jobs, share.write_set_bytes >> 20, share.rest_factor),
                expected
            );
        }
    }

    #[test]
    fn connections_are_left_to_others() {
        assert_eq!([0, 5, 6, 10, 90].map(share_of_connections), [0, 0, 1, 5, 45]);
    }

    #[test]
    fn a_copy_gets_more_jobs_from_larger_servers_and_a_longer_link() {
        let server = |(parallel_workers, free_connections, milliseconds)| ServerRoom {
            parallel_workers,
            free_connections,
            distance: Duration::from_millis(milliseconds),
        };
        for (source, target, expected) in [
            ((8, 90, 0), (8, 90, 0), 2),
            ((8, 90, 30), (8, 90, 0), 4),
            ((64, 500, 0), (16, 500, 0), 4),
            ((64, 500, 0), (64, 500, 20), 8),
            ((0, 90, 0), (8, 90, 0), 1),
            ((64, 500, 0), (64, 6, 20), 1),
        ] {
            assert_eq!(copy_jobs([source, target].map(server)), expected, "{source:?} {target:?}");
        }
    }
}
