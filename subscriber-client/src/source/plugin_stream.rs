//! The thread that reads the replication stream and answers the source. It never waits for the
//! target without also sending status, so a blocked target does not cost the connection.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crossbeam_channel::{RecvTimeoutError, SendTimeoutError, Sender};
use pgmi_wire::internal::Compression;
use pgmi_wire::{FORMAT_VERSION, Lsn};

use super::{ChangeStream, Event, PublicationMonitor, ReplicationConnection, slot};
use crate::model::error::{Error, Result, SqlState};
use crate::model::interrupt::{Interrupt, TICK, Task};
use crate::model::options::StreamOptions;
use crate::model::sql::{self, TableName, ident, literal};
use crate::pg::{Connection, CopyRead, Waker};
use crate::telemetry::Metrics;

const CHUNK_BYTES: usize = 256 << 10;
const QUEUED_CHUNKS: usize = 32;
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// While someone waits for a position, the source is asked for its own this often.
const EAGER_INTERVAL: Duration = Duration::from_millis(50);
/// Small messages that come faster than one per `BURST_GAP` are left to gather for `BURST_DELAY`, which
/// spares both sides a wake-up for each. A lone transaction is never delayed.
const BURST_GAP: Duration = Duration::from_micros(200);
const BURST_MESSAGES: u32 = 4;
const BURST_DELAY: Duration = Duration::from_millis(1);
const END_TIMEOUT: Duration = Duration::from_secs(2);
const BETWEEN_REPLIES: Duration = Duration::from_millis(5);

pub struct StreamRequest<'a> {
    pub slot: &'a str,
    pub start: Lsn,
    pub publications: Vec<String>,
    pub compression: Compression,
    pub options: &'a StreamOptions,
    pub read_ahead: bool,
    pub enum_hash_via_root: bool,
}

impl StreamRequest<'_> {
    /// Starts the stream before anyone reads it. A refusal is left for `PluginStream::start` to meet.
    pub fn send_ahead(&self, replication: &mut ReplicationConnection) -> Result<()> {
        let command = self.command(FORMAT_VERSION);
        match replication.connection.execute(&command) {
            Ok(_) => replication.stream = Some(command),
            Err(error) if error.server().is_some_and(|error| !error.ends_session) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn was_sent_ahead(&self, replication: &ReplicationConnection) -> bool {
        replication.stream == Some(self.command(FORMAT_VERSION))
    }

    /// Asks for the newest format version, and then for the one that every plugin has. Returns the
    /// one that it got.
    fn send(&self, connection: &mut Connection) -> Result<u32> {
        match connection.execute(&self.command(FORMAT_VERSION)) {
            Err(error) if error.sqlstate() == Some(SqlState::INVALID_PARAMETER_VALUE) => {
                connection.execute(&self.command(1))?;
                log::info!(
                    "the source's pgmi_output writes only format version 1; a newer one is faster and sends less"
                );
                Ok(1)
            }
            outcome => outcome.map(|_| FORMAT_VERSION),
        }
    }

    fn command(&self, version: u32) -> String {
        let names =
            |tables: &BTreeSet<TableName>| literal(sql::list(tables.iter().map(TableName::quoted)));
        let ordered = &self.options.ordered_relations;
        // A plugin that has only version 1 can keep the order of all tables, or of none.
        let order = match version {
            1 => format!("ordered '{}'", !ordered.is_empty()),
            _ => format!(
                "ordered_relations {}, enum_hash_via_root '{}'",
                names(ordered),
                self.enum_hash_via_root
            ),
        };
        format!(
            "START_REPLICATION SLOT {} LOGICAL {} (publication_names {}, format_version '{version}', \
             compression '{}', streaming 'on', {order}, text_relations {}{})",
            ident(self.slot),
            self.start,
            literal(sql::list(self.publications.iter().map(|name| ident(name)))),
            self.compression.name(),
            names(&self.options.text_relations),
            // An older plugin refuses the option, even at its default.
            if self.read_ahead { "" } else { ", read_ahead 'off'" },
        )
    }
}

/// Microseconds since 2000-01-01, as the protocol counts time.
fn now_micros() -> i64 {
    const POSTGRES_EPOCH: Duration = Duration::from_secs(946_684_800);
    let since = SystemTime::now().duration_since(UNIX_EPOCH + POSTGRES_EPOCH);
    since.map_or(0, |since| since.as_micros() as i64)
}

struct Feedback {
    flushed_lsn: AtomicU64,
    is_eager: AtomicBool,
    /// Tells the thread to look at these, and at its interrupt.
    waker: Waker,
}

/// The stream of a slot that uses `pgmi_output`.
pub struct PluginStream {
    /// Of the format.
    pub version: u32,
    events: crossbeam_channel::Receiver<Event>,
    feedback: Arc<Feedback>,
    task: Option<Task<()>>,
}

impl PluginStream {
    /// `request.start` must be durable on the target, since it is acknowledged at once. `timeout` is
    /// how long the source may be silent before the link counts as dead.
    pub fn start(
        ReplicationConnection { mut connection, stream, .. }: ReplicationConnection,
        request: &StreamRequest,
        timeout: Duration,
        monitor: &PublicationMonitor,
        metrics: &Metrics,
    ) -> Result<Self> {
        let version = match stream {
            Some(_) => FORMAT_VERSION,
            None => request
                .send(&mut connection)
                .map_err(|error| slot::explain(error, &mut connection))?,
        };
        let (sender, events) = crossbeam_channel::bounded(QUEUED_CHUNKS);
        let feedback = Arc::new(Feedback {
            flushed_lsn: request.start.0.into(),
            is_eager: false.into(),
            waker: Waker::new()?,
        });
        let mut link = Link {
            connection,
            events: sender,
            feedback: feedback.clone(),
            monitor: monitor.clone(),
            metrics: metrics.clone(),
            timeout,
            last_status: None,
            reported: (Lsn(0), false),
        };
        // It has no parent, so that a signal leaves it time to acknowledge what was just applied.
        let task = Task::spawn(&Interrupt::default(), move |interrupt| {
            link.connection.interrupt_by(&interrupt);
            let outcome = link.receive(&interrupt);
            if outcome.as_ref().is_err_and(Error::is_interrupted) {
                let _ = link.end_stream();
            }
            outcome
        });
        Ok(Self { version, events, feedback, task: Some(task) })
    }
}

impl ChangeStream for PluginStream {
    fn next(&mut self, timeout: Duration) -> Result<Option<Event>> {
        match self.events.recv_timeout(timeout) {
            Ok(event) => Ok(Some(event)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                self.task.take().map_or(Ok(()), Task::join)?;
                Err(Error::transient("the source ended the stream"))
            }
        }
    }

    fn acknowledge(&self, lsn: Lsn) {
        self.feedback.flushed_lsn.fetch_max(lsn.0, SeqCst);
        self.feedback.waker.wake();
    }

    fn set_eager(&self, is_eager: bool) {
        if self.feedback.is_eager.swap(is_eager, SeqCst) != is_eager {
            self.feedback.waker.wake();
        }
    }
}

impl Drop for PluginStream {
    fn drop(&mut self) {
        self.task.iter().for_each(Task::interrupt);
        self.feedback.waker.wake();
    }
}

struct Link {
    connection: Connection,
    events: Sender<Event>,
    feedback: Arc<Feedback>,
    monitor: PublicationMonitor,
    metrics: Metrics,
    timeout: Duration,
    last_status: Option<(Instant, u64)>,
    reported: (Lsn, bool),
}

impl Link {
    fn receive(&mut self, interrupt: &Interrupt) -> Result<()> {
        let (mut frames, mut sent_at) = (Vec::new(), 0);
        let mut last_heard = Instant::now();
        let (mut burst_began, mut burst) = (last_heard, 0);
        loop {
            let mut keepalive = Ok(None);
            let read = self.connection.read_copy(|message| {
                self.metrics.count_message(message);
                keepalive = parse(message, &mut frames, &mut sent_at);
            })?;
            let keepalive = keepalive?;
            burst += u32::from(read == CopyRead::Message);
            if read == CopyRead::Message && keepalive.is_none() && frames.len() < CHUNK_BYTES {
                continue;
            }
            if !frames.is_empty() {
                self.deliver(
                    Event::Frames { bytes: std::mem::take(&mut frames), sent_at },
                    interrupt,
                )?;
                last_heard = Instant::now();
            }
            if let Some((lsn, wants_reply)) = keepalive {
                self.on_keepalive(lsn, wants_reply, interrupt)?;
                last_heard = Instant::now();
            }
            if read == CopyRead::End {
                return self
                    .connection
                    .replies()
                    .map(drop)
                    .map_err(|e| e.context("cannot read the slot"));
            }
            self.send_status_if_due(true)?;
            if read == CopyRead::Nothing {
                if burst >= BURST_MESSAGES {
                    let is_fast = burst_began.elapsed() < BURST_GAP * burst;
                    (burst_began, burst) = (Instant::now(), 0);
                    if is_fast && !self.connection.wait_for(false, Duration::ZERO, None)? {
                        std::thread::sleep(BURST_DELAY);
                    }
                    continue;
                }
                if self.connection.wait_for(false, TICK, Some(&self.feedback.waker))? {
                    last_heard = Instant::now();
                } else if last_heard.elapsed() > self.timeout {
                    let seconds = self.timeout.as_secs();
                    return Err(Error::transient(format!(
                        "the link to the source timed out: nothing came for {seconds} s"
                    )));
                }
            }
        }
    }

    fn on_keepalive(&mut self, lsn: Lsn, wants_reply: bool, interrupt: &Interrupt) -> Result<()> {
        if wants_reply {
            // A source that is shutting down asks again at once, until all is acknowledged.
            if self.reported == (lsn, true) {
                interrupt.sleep(BETWEEN_REPLIES)?;
            }
            self.send_status(false)?;
        }
        if (lsn, wants_reply) > self.reported {
            self.reported = (lsn, wants_reply);
            self.deliver(Event::Position { lsn, wants_reply }, interrupt)?;
        }
        Ok(())
    }

    fn deliver(&mut self, mut event: Event, interrupt: &Interrupt) -> Result<()> {
        loop {
            match self.events.send_timeout(event, TICK) {
                Ok(()) => return Ok(()),
                Err(SendTimeoutError::Timeout(unsent)) => event = unsent,
                Err(SendTimeoutError::Disconnected(_)) => return Err(Error::interrupted()),
            }
            interrupt.check()?;
            self.send_status_if_due(false)?;
        }
    }

    fn send_status_if_due(&mut self, is_reading: bool) -> Result<()> {
        self.monitor.check()?;
        let is_eager = is_reading && self.feedback.is_eager.load(SeqCst);
        let interval =
            if is_eager { EAGER_INTERVAL } else { STATUS_INTERVAL.min(self.timeout / 20) };
        let durable = self.feedback.flushed_lsn.load(SeqCst);
        if self.last_status.is_none_or(|(at, sent)| at.elapsed() >= interval || sent != durable) {
            self.send_status(is_reading)?;
        }
        Ok(())
    }

    fn send_status(&mut self, wants_reply: bool) -> Result<()> {
        let durable = self.feedback.flushed_lsn.load(SeqCst);
        let mut message = vec![b'r'];
        // Written, flushed and applied: only what is durable counts as any of them.
        message.extend([durable.to_be_bytes(); 3].as_flattened());
        message.extend(now_micros().to_be_bytes());
        message.push(wants_reply.into());
        self.last_status = Some((Instant::now(), durable));
        self.connection.write_copy(&message)
    }

    /// Waits for the source to take the last status and release the slot.
    fn end_stream(&mut self) -> Result<()> {
        self.connection.limit_to(END_TIMEOUT);
        self.send_status(false)?;
        self.connection.end_copy(false)?;
        loop {
            match self.connection.read_copy(|_| {})? {
                CopyRead::Message => {}
                CopyRead::Nothing => self.connection.wait(false)?,
                CopyRead::End => return self.connection.replies().map(drop),
            }
        }
    }
}

/// Appends the payload of XLogData to `frames` and notes its time, or returns the contents of a keepalive.
fn parse(message: &[u8], frames: &mut Vec<u8>, sent_at: &mut i64) -> Result<Option<(Lsn, bool)>> {
    const XLOG_HEADER_BYTES: usize = 24;
    match message {
        [b'w', rest @ ..]
            if let Some((header, payload)) = rest.split_at_checked(XLOG_HEADER_BYTES) =>
        {
            *sent_at = header.last_chunk().map_or(0, |time| i64::from_be_bytes(*time));
            frames.extend_from_slice(payload);
            Ok(None)
        }
        [b'k', fields @ .., wants_reply] if let ([lsn, _time], []) = fields.as_chunks() => {
            Ok(Some((Lsn(u64::from_be_bytes(*lsn)), *wants_reply != 0)))
        }
        _ => Err(Error::unexpected("a message that is not of the replication protocol")),
    }
}
