//! Reading the pages that the writers will need, over other connections, while the writers wait for a slow disk.
//!
//! A writer puts the rows that it sends into its `Feed`. The `monitor` is one thread, which samples what the writers wait
//! for and keeps as many jobs running as `PrefetchDepth` asks. Each `job` is a thread with a read-only connection. It takes
//! a few rows at a time from the feeds, and looks them up.
//!
//! No writer ever waits for prefetch, and no error of prefetch leaves this folder. A job holds its locks for about
//! `job::SLICE_TIME`, and gives up at once if it has to wait for one.

mod job;
mod monitor;
mod prefetcher;

pub use self::prefetcher::Prefetcher;
