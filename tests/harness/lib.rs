//! Throwaway PostgreSQL clusters, and a loopback link between them that can delay, cap, count and
//! cut. The tests and the benchmark share it.

pub mod citus;
mod cluster;
mod install;
mod link;
mod pooler;

pub use cluster::{Cluster, Role, connect, free_port};
pub use install::{Install, target_dir};
pub use link::{Link, Shape};
pub use pooler::Pooler;

use std::time::{Duration, Instant};

/// Polls until `is_done`, and fails after `timeout`.
pub fn wait_until(
    what: &str,
    timeout: Duration,
    mut is_done: impl FnMut() -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let began = Instant::now();
    while !is_done()? {
        anyhow::ensure!(began.elapsed() < timeout, "timed out waiting for {what}");
        // Quick at first, and never so quick that polling takes a core from the servers.
        std::thread::sleep(
            (began.elapsed() / 20).clamp(Duration::from_millis(1), Duration::from_millis(10)),
        );
    }
    Ok(())
}
