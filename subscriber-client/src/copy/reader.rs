//! The thread of one copy job that asks the source for chunks, and decodes them.
//!
//! Each request is sized to take a fraction of a second. So little is on its way at any time: the stream
//! does not queue behind it on a slow link, and no table stays locked for long. The next request is
//! sent on a second connection while one is read, so the link never waits for a round trip.
//!
//! A source before 14 would scan the whole table for each request. So it is asked for a table once, and this thread
//! cuts the rows into chunks as they arrive.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::source::RowQuery;
use crossbeam_channel::{Receiver, SendTimeoutError, Sender};
use pgmi_core::model::blocks::BlockRange;
use pgmi_core::model::error::{Error, ErrorKind, Result};
use pgmi_core::model::scan::{Cut, Scan};
use pgmi_wire::Rows;

use super::attempt::SyncSetup;
use super::chunk::{self, Selection};
use super::job::CopyJob;
use super::row_source::{Producer, RowSource};
use super::schedule::{CHUNK_OVERHEAD, Chunk, Schedule};
use crate::pg::{TICK, Task};
use crate::source::Snapshot;

const REQUEST_TIME: Duration = Duration::from_millis(300);
pub(super) const MIN_REQUEST_BYTES: u64 = 256 << 10;
const MAX_REQUEST_BYTES: u64 = 256 << 20;
const MAX_GROWTH: u64 = 4;
/// A request that waited longer could deadlock with the other one, whose rows are not being read.
const LOCK_TIMEOUT: &str = "SET lock_timeout = '500ms'";

/// What a loader gets for each chunk. If `parts` closes before `End`, the chunk has failed.
pub struct Delivery {
    pub job: Arc<CopyJob>,
    pub blocks: BlockRange,
    pub parts: Receiver<Part>,
}

pub enum Part {
    Rows(Rows),
    End,
}

struct ChunkRequest {
    source: RowSource,
    chunks: VecDeque<Chunk>,
}

pub struct ChunkReader<'a> {
    setup: &'a SyncSetup,
    schedule: &'a Schedule,
    loader: Sender<Delivery>,
    producer: Producer,
    idle: Vec<RowSource>,
    sent: VecDeque<ChunkRequest>,
    second: Second,
    round_trip: Duration,
    request_bytes: u64,
}

enum Second {
    NotAsked,
    Connecting(Task<RowSource>),
    /// It is in use, or the source had no room for it.
    Settled,
}

/// The size of the next request, after one of `bytes` has taken `elapsed`.
pub(super) fn next_request_bytes(
    limit: u64,
    bytes: u64,
    elapsed: Duration,
    round_trip: Duration,
) -> u64 {
    let wanted = REQUEST_TIME.max(round_trip * 3 / 2);
    let fitting = (bytes as f64 * wanted.as_secs_f64() / elapsed.as_secs_f64()) as u64;
    // A short request that was quick says nothing of how fast a full one would be.
    let lowest = if elapsed < wanted { limit } else { 0 };
    fitting.min(bytes * MAX_GROWTH).max(lowest).clamp(MIN_REQUEST_BYTES, MAX_REQUEST_BYTES)
}

fn query_for(chunk: &Chunk) -> RowQuery {
    let selection = Selection::of_blocks(&chunk.job, chunk.blocks);
    if chunk.blocks_per_commit().is_some() { selection.scan_query() } else { selection.row_query() }
}

impl<'a> ChunkReader<'a> {
    pub fn new(
        setup: &'a SyncSetup,
        schedule: &'a Schedule,
        producer: Producer,
        loader: Sender<Delivery>,
    ) -> Self {
        Self {
            setup,
            schedule,
            loader,
            producer,
            idle: Vec::new(),
            sent: VecDeque::new(),
            second: Second::NotAsked,
            round_trip: Duration::ZERO,
            request_bytes: 2 * MIN_REQUEST_BYTES,
        }
    }

    /// The source's errors go to the tables that they concern, so it fails only if it is interrupted.
    pub fn run(mut self) -> Result<()> {
        loop {
            self.setup.interrupt().check()?;
            if self.idle.is_empty()
                && self.sent.is_empty()
                && let Err(error) = self.connect()
            {
                self.schedule.fail_all(error);
                return Ok(());
            }
            self.send_requests();
            match self.sent.pop_front() {
                Some(request) => self.receive(request),
                None if self.schedule.wait() => {}
                None => return Ok(()),
            }
        }
    }

    fn connect(&mut self) -> Result<()> {
        let (source, round_trip) = RowSource::connect(self.setup, self.producer, LOCK_TIMEOUT)?;
        (self.round_trip, self.second) = (round_trip, Second::NotAsked);
        self.idle.push(source);
        Ok(())
    }

    fn send_requests(&mut self) {
        self.second = match std::mem::replace(&mut self.second, Second::Settled) {
            Second::Connecting(task) if task.is_finished() => {
                self.idle.extend(task.join().ok());
                self.idle.iter_mut().for_each(|source| source.interrupt_by(self.setup.interrupt()));
                Second::Settled
            }
            second => second,
        };
        while let Some(mut source) = self.idle.pop() {
            let throttle = self.setup.source.throttle();
            // A request that has been sent holds its table's lock until it is read, so that comes before any wait.
            let is_scanning = self
                .sent
                .iter()
                .flat_map(|request| &request.chunks)
                .any(|chunk| chunk.blocks_per_commit().is_some());
            let may_send = self.sent.is_empty() || throttle.is_ready() && !is_scanning;
            let room = self.request_bytes.min(throttle.piece_bytes().unwrap_or(u64::MAX));
            let chunks = if may_send { self.schedule.take(room) } else { Vec::new() };
            if chunks.is_empty() {
                self.idle.push(source);
                return;
            }
            let paced =
                chunks.iter().try_for_each(|chunk| chunk::wait_for_turn(&chunk.job, chunk.blocks));
            let queries = chunks.iter().map(query_for).collect();
            chunks.iter().for_each(|chunk| chunk.job.attempt.meter.request_rows());
            match paced.and_then(|()| source.start(queries)) {
                Ok(()) => self.sent.push_back(ChunkRequest { source, chunks: chunks.into() }),
                Err(error) => self.give_up(chunks.into(), error),
            }
        }
        if matches!(self.second, Second::NotAsked) && self.schedule.has_waiting() {
            let setup = self.setup.clone();
            let producer = self.producer;
            self.second = Second::Connecting(Task::spawn(self.setup.interrupt(), move |own| {
                Ok(RowSource::connect(&setup.interrupted_by(&own), producer, LOCK_TIMEOUT)?.0)
            }));
        }
    }

    fn receive(&mut self, ChunkRequest { mut source, mut chunks }: ChunkRequest) {
        let began = Instant::now();
        let mut bytes = 0;
        while let Some(chunk) = chunks.front_mut() {
            bytes += chunk.job.plan.bytes_in(chunk.blocks) + CHUNK_OVERHEAD;
            let received = match chunk.blocks_per_commit() {
                Some(count) => self.deliver_scan(chunk, count, &mut source),
                None => self.deliver(chunk, &mut source),
            };
            if let Err(error) = received {
                return self.give_up(chunks, error);
            }
            chunks.pop_front();
        }
        if source.finish().is_ok() {
            self.idle.push(source);
        }
        self.request_bytes =
            next_request_bytes(self.request_bytes, bytes, began.elapsed(), self.round_trip);
    }

    /// Returns where the loader takes the rows of these blocks from.
    fn begin_delivery(&self, job: &Arc<CopyJob>, blocks: BlockRange) -> Result<Sender<Part>> {
        let (sender, parts) = crossbeam_channel::bounded(1);
        self.send(&self.loader, Delivery { job: job.clone(), blocks, parts }).map(|()| sender)
    }

    fn deliver(&self, Chunk { job, blocks, .. }: &Chunk, source: &mut RowSource) -> Result<()> {
        let parts = self.begin_delivery(job, *blocks)?;
        chunk::receive(job, source, |rows| self.send(&parts, Part::Rows(rows)))?;
        self.send(&parts, Part::End)
    }

    /// After an error, the chunk has only the blocks that were not delivered.
    fn deliver_scan(
        &self,
        chunk: &mut Chunk,
        blocks_per_commit: u32,
        source: &mut RowSource,
    ) -> Result<()> {
        let job = chunk.job.clone();
        let mut scan = Scan::new(chunk.blocks, blocks_per_commit);
        let mut parts = self.begin_delivery(&job, scan.current())?;
        let mut pass_on = |cut: Cut| match cut {
            Cut::Rows(rows) => self.send(&parts, Part::Rows(rows)),
            Cut::Next(blocks) => {
                self.send(&parts, Part::End)?;
                chunk.advance_to(blocks.first);
                job.attempt.meter.request_rows();
                self.begin_delivery(&job, blocks).map(|next| parts = next)
            }
        };
        chunk::receive(&job, source, |rows| {
            scan.cut(&rows)?.into_iter().try_for_each(&mut pass_on)
        })?;
        if scan.rest().count() > 0 {
            pass_on(Cut::Next(scan.rest()))?;
        }
        self.send(&parts, Part::End)
    }

    /// A loader that has failed may leave a delivery in its channel, whose own channel then stays open.
    fn send<T>(&self, sender: &Sender<T>, mut message: T) -> Result<()> {
        loop {
            match sender.send_timeout(message, TICK) {
                Ok(()) => return Ok(()),
                Err(SendTimeoutError::Timeout(unsent)) => message = unsent,
                Err(SendTimeoutError::Disconnected(_)) => return Err(Error::interrupted()),
            }
            self.setup.interrupt().check()?;
        }
    }

    /// The error is the first chunk's. Their connection is closed.
    fn give_up(&mut self, mut chunks: VecDeque<Chunk>, error: Error) {
        let failed = chunks.pop_front();
        chunks.into_iter().rev().for_each(|chunk| self.schedule.give_back(chunk));
        self.second = Second::NotAsked;
        let Some(failed) = failed else { return };
        match error.kind() {
            ErrorKind::Transient if Snapshot::is_gone(&error) => {
                failed.job.fail(error.repeated());
                self.schedule.fail_all(error);
            }
            ErrorKind::Transient => self.schedule.postpone(failed, error),
            // If the loader has given the chunk up, its error is already the job's.
            _ => failed.job.fail(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_sized_to_take_a_fraction_of_a_second_or_more_than_a_round_trip() {
        const MB: u64 = 1 << 20;
        let ms = Duration::from_millis;
        for (limit, bytes, elapsed, round_trip, next) in [
            (MB, MB, 1, 0, 4 * MB),
            (8 * MB, 8 * MB, 600, 0, 4 * MB),
            (8 * MB, 8 * MB, 600, 800, 16 * MB),
            (8 * MB, 8192, 140, 140, 8 * MB),
            (MB, MB, 60_000, 0, MIN_REQUEST_BYTES),
            (200 * MB, 200 * MB, 0, 0, MAX_REQUEST_BYTES),
        ] {
            let size = next_request_bytes(limit, bytes, ms(elapsed), ms(round_trip));
            assert!(size.abs_diff(next) <= 1, "{size} after {bytes} in {elapsed} ms");
        }
    }
}
