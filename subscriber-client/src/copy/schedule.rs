//! Which blocks a group's readers take next: those of the first table in `copy_order` that can be read now.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use pgmi_core::model::blocks::BlockRange;
use pgmi_core::model::error::{Error, SqlState};

use super::job::CopyJob;
use crate::pg::{Backoff, TICK, lock};

/// A kill loses the chunks that are on their way, so a table has at least this many unless it is small.
const MIN_CHUNKS: u64 = 16;
const MIN_CHUNK_BYTES: u64 = 512 << 10;
/// What a chunk costs beside its rows, counted in bytes of rows.
pub const CHUNK_OVERHEAD: u64 = 16 << 10;
/// A kill loses no more than this of one scan.
const MAX_SCANNED_BYTES: u64 = 64 << 20;
const MAX_CHUNKS_PER_REQUEST: usize = 100;
/// A table whose reading fails this often in a row, and not for a lock, gets a new snapshot.
const MAX_FAILURES: u32 = 4;

const MAX_DELAY: Duration = Duration::from_secs(10);

pub struct Chunk {
    pub job: Arc<CopyJob>,
    pub blocks: BlockRange,
    /// How often reading it has failed.
    failures: u32,
}

impl Chunk {
    /// If it is read in one scan that commits in several ranges, the number of blocks in each.
    pub fn blocks_per_commit(&self) -> Option<u32> {
        let plan = &self.job.plan;
        let relation = plan
            .relation(self.blocks.relation)
            .filter(|_| plan.can_be_split && !plan.reads_ranges())?;
        let count = chunk_blocks(MAX_SCANNED_BYTES, plan.total().bytes, relation.bytes_per_block);
        (self.blocks.count() > count).then_some(count)
    }

    /// The blocks before this one have been delivered.
    pub fn advance_to(&mut self, first: u32) {
        self.blocks.first = first;
        self.failures = 0;
    }
}

struct Waiting {
    job: Arc<CopyJob>,
    table_bytes: u64,
    ranges: VecDeque<BlockRange>,
    failures: u32,
    not_before: Instant,
}

#[derive(Default)]
struct ScheduleState {
    /// By the turns of their jobs.
    waiting: VecDeque<Waiting>,
    is_closed: bool,
    /// Why no chunk can be read any more.
    failure: Option<Error>,
}

#[derive(Default)]
pub struct Schedule {
    state: Mutex<ScheduleState>,
    changed: Condvar,
}

/// How many of a relation's blocks the next chunk takes, if the request has `room` bytes left.
fn chunk_blocks(room: u64, table_bytes: u64, bytes_per_block: u64) -> u32 {
    let bytes = room.min((table_bytes / MIN_CHUNKS).max(MIN_CHUNK_BYTES));
    (bytes / bytes_per_block.max(1)).clamp(1, u32::MAX.into()) as u32
}

impl Schedule {
    pub fn add(&self, job: Arc<CopyJob>, ranges: Vec<BlockRange>) {
        job.expect_blocks(ranges.iter().map(|range| u64::from(range.count())).sum());
        ranges
            .into_iter()
            .rev()
            .for_each(|blocks| self.give_back(Chunk { job: job.clone(), blocks, failures: 0 }));
    }

    /// No more tables will be added.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.changed.notify_all();
    }

    /// For a chunk that has not been read.
    pub fn give_back(&self, chunk: Chunk) {
        self.put(chunk, Duration::ZERO);
    }

    /// For a chunk whose reading has failed in a way that time may cure.
    pub fn postpone(&self, mut chunk: Chunk, error: Error) {
        let is_locked = error.sqlstate() == Some(SqlState::LOCK_NOT_AVAILABLE);
        chunk.failures += 1;
        if !is_locked && chunk.failures >= MAX_FAILURES {
            return chunk.job.fail(error);
        }
        if chunk.failures == 1 {
            let why =
                if is_locked { "it is locked on the source".to_owned() } else { error.to_string() };
            log::info!("the copy of {} has to wait: {why}", chunk.job.plan.table.name);
        }
        let delay = Backoff::delay_after(chunk.failures, MAX_DELAY);
        self.put(chunk, delay);
    }

    fn put(&self, Chunk { job, blocks, failures }: Chunk, delay: Duration) {
        let mut state = lock(&self.state);
        if let Some(error) = &state.failure {
            return job.fail(error.repeated());
        }
        let not_before = Instant::now() + delay;
        if let Some(own) = state.waiting.iter_mut().rev().find(|own| Arc::ptr_eq(&own.job, &job)) {
            own.ranges.push_front(blocks);
            (own.failures, own.not_before) =
                (own.failures.max(failures), own.not_before.max(not_before));
        } else {
            let table_bytes = job.plan.total().bytes;
            let index = state.waiting.partition_point(|other| other.job.turn <= job.turn);
            state.waiting.insert(
                index,
                Waiting { job, table_bytes, ranges: [blocks].into(), failures, not_before },
            );
        }
        self.changed.notify_all();
    }

    /// Ends every copy that still has blocks to read.
    pub fn fail_all(&self, error: Error) {
        let mut state = lock(&self.state);
        state.waiting.drain(..).for_each(|waiting| waiting.job.fail(error.repeated()));
        state.failure = Some(error);
    }

    /// The chunks for one request of about this many bytes.
    pub fn take(&self, mut room: u64) -> Vec<Chunk> {
        let mut state = lock(&self.state);
        let mut chunks = Vec::new();
        let now = Instant::now();
        let mut at = 0;
        while room > 0 && chunks.len() < MAX_CHUNKS_PER_REQUEST {
            let Some(waiting) = state.waiting.get_mut(at) else { break };
            let job = waiting.job.clone();
            if waiting.not_before > now && !job.is_over() {
                at += 1;
                continue;
            }
            if let Some(mut blocks) = waiting.ranges.pop_front().filter(|_| !job.is_over()) {
                if let Some(relation) =
                    job.plan.relation(blocks.relation).filter(|_| job.plan.reads_ranges())
                {
                    let most = chunk_blocks(room, waiting.table_bytes, relation.bytes_per_block);
                    if blocks.count() > most {
                        waiting
                            .ranges
                            .push_front(BlockRange { first: blocks.first + most, ..blocks });
                        blocks.end = blocks.first + most;
                    }
                }
                room = room.saturating_sub(job.plan.bytes_in(blocks) + CHUNK_OVERHEAD);
                let failures = std::mem::take(&mut waiting.failures);
                chunks.push(Chunk { job: job.clone(), blocks, failures });
            }
            if waiting.ranges.is_empty() || job.is_over() {
                state.waiting.remove(at);
            }
        }
        chunks
    }

    pub fn has_waiting(&self) -> bool {
        !lock(&self.state).waiting.is_empty()
    }

    /// Waits a moment for more chunks. Returns false if there will be none.
    pub fn wait(&self) -> bool {
        let state = lock(&self.state);
        if state.failure.is_some() || state.is_closed && state.waiting.is_empty() {
            return false;
        }
        if state.waiting.iter().all(|waiting| waiting.not_before > Instant::now()) {
            drop(self.changed.wait_timeout(state, TICK));
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_fits_the_request_and_is_a_small_share_of_its_table() {
        const MB: u64 = 1 << 20;
        for (room, table_bytes, bytes_per_block, blocks) in [
            (64 * MB, 64 * MB, 8192, 512),
            (MB, 1 << 40, 8192, 128),
            (64 * MB, MB, 8192, 64),
            // The TOASTed values of one block's rows are more than the request has room for.
            (MB, 1 << 40, 100 * MB, 1),
        ] {
            assert_eq!(chunk_blocks(room, table_bytes, bytes_per_block), blocks);
        }
    }
}
