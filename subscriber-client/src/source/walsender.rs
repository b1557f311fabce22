//! Reads a walsender's stream and answers it. It never waits for the target without also sending
//! status, so a blocked target does not cost the connection.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::options::{Plugin, StreamOption};
use pgmi_wire::Lsn;

use super::change_stream::{Event, Feed, Feedback, Outlet};
use super::pacing::Pacing;
use super::pgoutput::{Pgoutput, Route};
use super::replication::ReplicationConnection;
use super::slot;
use super::stream_request::StreamRequest;
use crate::pg::{Connection, CopyRead, Server, TICK};
use crate::telemetry::Metrics;

const UPGRADE_PLUGIN: &str = "install this release's plugin on the source's host, and run again; that needs no restart, and the slot stays";
const CHUNK_BYTES: usize = 256 << 10;
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// While someone waits for a position, the source is asked for its own this often.
const EAGER_INTERVAL: Duration = Duration::from_millis(50);
/// In a backlog, transactions wait this long for others to be compressed with.
const HOLD: Duration = Duration::from_millis(10);
const END_TIMEOUT: Duration = Duration::from_secs(2);
const BETWEEN_REPLIES: Duration = Duration::from_millis(5);

/// Microseconds since 2000-01-01, as the protocol counts time.
fn now_micros() -> i64 {
    const POSTGRES_EPOCH: Duration = Duration::from_secs(946_684_800);
    let since = SystemTime::now().duration_since(UNIX_EPOCH + POSTGRES_EPOCH);
    since.map_or(0, |since| since.as_micros() as i64)
}

/// What the plugin has sent, and has not been delivered.
enum Received {
    Frames(Vec<u8>),
    Pgoutput(Box<Pgoutput>),
}

enum Message<'a> {
    Data { payload: &'a [u8], sent_at: i64 },
    Keepalive { lsn: Lsn, wants_reply: bool },
}

/// What a message asks of the reader, beside keeping its data.
enum Signal {
    Keepalive { lsn: Lsn, wants_reply: bool },
    NeedsOption(StreamOption),
}

pub struct Walsender {
    connection: Connection,
    received: Received,
    /// The source's clock when it sent the last of that.
    sent_at: i64,
    pacing: Pacing,
    limit: Option<Lsn>,
    metrics: Metrics,
    timeout: Duration,
    last_status: Option<(Instant, Lsn)>,
    reported: (Lsn, bool),
}

impl Walsender {
    /// `timeout` is how long the source may be silent before the link counts as dead.
    pub fn start(
        mut replication: ReplicationConnection,
        source: &Server,
        request: &StreamRequest,
        (route, timeout): (Route, Duration),
        metrics: &Metrics,
    ) -> Result<Self> {
        let (received, pacing) = if request.plugin == Plugin::Pgoutput {
            let pacing = Pacing::of_pgoutput(&mut replication.connection)?;
            let pgoutput = Pgoutput::start(&mut replication, source, request, route)?;
            (Received::Pgoutput(pgoutput.into()), pacing)
        } else {
            let connection = &mut replication.connection;
            connection.execute(&request.pgmi_output_command()).map_err(|error| {
                match error.sqlstate() {
                    Some(SqlState::INVALID_PARAMETER_VALUE) => error
                        .context("the source's pgmi_output is too old for this client")
                        .with_hint(UPGRADE_PLUGIN),
                    _ => slot::explain(error, connection),
                }
            })?;
            (Received::Frames(Vec::new()), Pacing::of_frames())
        };
        Ok(Self {
            connection: replication.connection,
            received,
            sent_at: 0,
            pacing,
            limit: request.limit(),
            metrics: metrics.clone(),
            timeout,
            last_status: None,
            reported: (Lsn(0), false),
        })
    }

    /// Returns the option that a new stream needs, or `None` if the source has ended this one.
    fn receive(&mut self, outlet: &Outlet) -> Result<Option<StreamOption>> {
        let mut last_heard = Instant::now();
        loop {
            let (read, signal) = self.read_message(outlet)?;
            if read == CopyRead::Message && signal.is_none() && !self.is_full() {
                continue;
            }
            let (has_backlog, has_commit) = match &self.received {
                Received::Frames(_) => (false, false),
                Received::Pgoutput(pgoutput) => {
                    (pgoutput.has_backlog(self.sent_at), pgoutput.has_queued_commit())
                }
            };
            let holds = read == CopyRead::Nothing && has_backlog && has_commit;
            if !holds {
                self.deliver_frames(outlet)?;
            }
            match signal {
                Some(Signal::NeedsOption(option)) => return Ok(Some(option)),
                Some(Signal::Keepalive { lsn, .. })
                    if self.limit.is_some_and(|limit| lsn >= limit) =>
                {
                    return Ok(Some(StreamOption::PastLimit));
                }
                Some(Signal::Keepalive { lsn, wants_reply }) => {
                    self.on_keepalive(lsn, wants_reply, outlet)?
                }
                None => {}
            }
            if read == CopyRead::End {
                return self.read_end().map_err(|error| error.context("cannot read the slot"));
            }
            outlet.check()?;
            self.send_status_if_due(true, &outlet.feedback)?;
            if read == CopyRead::Message
                || self.pacing.pause(&mut self.connection, has_backlog)?
                || self.connection.wait_for(
                    false,
                    if holds { HOLD } else { TICK },
                    Some(&outlet.feedback.waker),
                )?
            {
                last_heard = Instant::now();
            } else if holds {
                self.deliver_frames(outlet)?;
            } else if last_heard.elapsed() > self.timeout {
                let seconds = self.timeout.as_secs();
                return Err(Error::transient(format!(
                    "the link to the source timed out: nothing came for {seconds} s"
                )));
            }
        }
    }

    /// Takes in the next message, if one has arrived.
    fn read_message(&mut self, outlet: &Outlet) -> Result<(CopyRead, Option<Signal>)> {
        let mut outcome = Ok(None);
        let read = self.connection.read_copy(|message| {
            self.metrics.count_message(message);
            outcome = parse(message).and_then(|message| match message {
                Message::Keepalive { lsn, wants_reply } => {
                    Ok(Some(Signal::Keepalive { lsn, wants_reply }))
                }
                Message::Data { payload, sent_at } => {
                    self.sent_at = sent_at;
                    self.pacing.count_message(sent_at);
                    match &mut self.received {
                        Received::Frames(frames) => frames.extend_from_slice(payload),
                        Received::Pgoutput(pgoutput) => {
                            return Ok(pgoutput.push(payload)?.map(Signal::NeedsOption));
                        }
                    }
                    Ok(None)
                }
            });
        })?;
        // The message that came after such a warning may be a commit that lacks rows.
        if let Received::Pgoutput(_) = self.received {
            Pgoutput::check_warnings()?;
        }
        if outcome.is_err() {
            self.deliver_frames(outlet)?;
        }
        Ok((read, outcome?))
    }

    fn is_full(&self) -> bool {
        match &self.received {
            Received::Frames(frames) => frames.len() >= CHUNK_BYTES,
            Received::Pgoutput(pgoutput) => pgoutput.is_full(),
        }
    }

    fn read_end(&mut self) -> Result<Option<StreamOption>> {
        match (self.connection.replies(), &self.received) {
            (Ok(_), _) => Ok(None),
            (Err(error), Received::Frames(_)) => Err(error),
            (Err(error), Received::Pgoutput(pgoutput)) => pgoutput.explain(error).map(Some),
        }
    }

    fn on_keepalive(&mut self, lsn: Lsn, wants_reply: bool, outlet: &Outlet) -> Result<()> {
        if wants_reply {
            // A source that is shutting down asks again at once, until all is acknowledged.
            if self.reported == (lsn, true) {
                outlet.interrupt.sleep(BETWEEN_REPLIES)?;
            }
            self.send_status(false, &outlet.feedback)?;
        }
        if (lsn, wants_reply) > self.reported {
            self.reported = (lsn, wants_reply);
            self.deliver(Event::Position { lsn, wants_reply }, outlet)?;
        }
        Ok(())
    }

    fn deliver_frames(&mut self, outlet: &Outlet) -> Result<()> {
        let bytes = match &mut self.received {
            Received::Frames(frames) => std::mem::take(frames),
            Received::Pgoutput(pgoutput) => pgoutput.take_frames(),
        };
        if bytes.is_empty() {
            Ok(())
        } else {
            self.deliver(Event::Frames { bytes, sent_at: self.sent_at }, outlet)
        }
    }

    fn deliver(&mut self, event: Event, outlet: &Outlet) -> Result<()> {
        outlet.deliver(event, || self.send_status_if_due(false, &outlet.feedback))
    }

    fn send_status_if_due(&mut self, is_reading: bool, feedback: &Feedback) -> Result<()> {
        let is_eager = is_reading && feedback.is_eager();
        let interval =
            if is_eager { EAGER_INTERVAL } else { STATUS_INTERVAL.min(self.timeout / 20) };
        let durable = feedback.flushed_lsn();
        if self.last_status.is_none_or(|(at, sent)| at.elapsed() >= interval || sent != durable) {
            self.send_status(is_reading, feedback)?;
        }
        Ok(())
    }

    fn send_status(&mut self, wants_reply: bool, feedback: &Feedback) -> Result<()> {
        let durable = feedback.flushed_lsn();
        let mut message = vec![b'r'];
        // Written, flushed and applied: only what is durable counts as any of them.
        message.extend([durable.0.to_be_bytes(); 3].as_flattened());
        message.extend(now_micros().to_be_bytes());
        message.push(wants_reply.into());
        self.last_status = Some((Instant::now(), durable));
        self.connection.write_copy(&message)
    }
}

impl Feed for Walsender {
    fn run(&mut self, outlet: &Outlet) -> Result<()> {
        self.connection.interrupt_by(&outlet.interrupt);
        if let Received::Pgoutput(pgoutput) = &mut self.received {
            pgoutput.interrupt_by(&outlet.interrupt);
        }
        let Some(option) = self.receive(outlet)? else { return Ok(()) };
        // The target stores the limit, and no later position, so that the next stream starts there.
        if let (StreamOption::PastLimit, Some(lsn)) = (&option, self.limit) {
            self.deliver(Event::Position { lsn, wants_reply: true }, outlet)?;
        }
        self.deliver(Event::NeedsOption(option), outlet)
    }

    fn end(&mut self, feedback: &Feedback) -> Result<()> {
        self.connection.limit_to(END_TIMEOUT);
        self.send_status(false, feedback)?;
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

fn parse(message: &[u8]) -> Result<Message<'_>> {
    const XLOG_HEADER_BYTES: usize = 24;
    match message {
        [b'w', rest @ ..]
            if let Some((header, payload)) = rest.split_at_checked(XLOG_HEADER_BYTES) =>
        {
            let sent_at = header.last_chunk().map_or(0, |time| i64::from_be_bytes(*time));
            Ok(Message::Data { payload, sent_at })
        }
        [b'k', fields @ .., wants_reply] if let ([lsn, _time], []) = fields.as_chunks() => {
            Ok(Message::Keepalive {
                lsn: Lsn(u64::from_be_bytes(*lsn)),
                wants_reply: *wants_reply != 0,
            })
        }
        _ => Err(Error::unexpected("a message that is not of the replication protocol")),
    }
}
