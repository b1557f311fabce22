//! The two things that a relay reads for the client: the stream, and the rows of copies.

use std::time::Duration;

use pgmi_core::model::error::Result;
use pgmi_wire::Lsn;
use pgmi_wire::internal::Compression;

use super::process::{Relay, RelayCommand, out_of_turn};
use super::protocol::{Packet, RelayJob, Request, Response};
use crate::pg::{Interrupt, TICK};
use crate::source::{Event, Feed, Feedback, Outlet, RowQuery, SourceInfo, StreamRequest};

pub struct RelayedStream {
    /// Of the walsender.
    backend_pid: i32,
    relay: Relay,
    sent: (Lsn, bool),
}

impl RelayedStream {
    pub fn start(
        command: &RelayCommand,
        info: &SourceInfo,
        request: &StreamRequest,
        timeout: Duration,
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let job = RelayJob::Stream { request: request.clone(), timeout };
        let (relay, opened) = command.open(job, Some(&info.database), interrupt)?;
        Ok(Self { backend_pid: opened.backend_pid, relay, sent: (request.start, false) })
    }

    pub fn backend_pid(&self) -> i32 {
        self.backend_pid
    }

    fn pass_on(&mut self, feedback: &Feedback) {
        let flushed_lsn = feedback.flushed_lsn();
        let is_eager = feedback.is_eager();
        if std::mem::replace(&mut self.sent, (flushed_lsn, is_eager)) != self.sent {
            self.relay.send(Request::Feedback { flushed_lsn, is_eager });
        }
    }
}

impl Feed for RelayedStream {
    fn run(&mut self, outlet: &Outlet) -> Result<()> {
        self.relay.interrupt_by(&outlet.interrupt);
        loop {
            outlet.check()?;
            self.pass_on(&outlet.feedback);
            let event = match self.relay.receive(TICK / 5)? {
                None => continue,
                Some(Packet::Frames { bytes, sent_at }) => Event::Frames { bytes, sent_at },
                Some(Packet::Message(Response::Position { lsn, wants_reply })) => {
                    Event::Position { lsn, wants_reply }
                }
                Some(Packet::Message(Response::NeedsOption(option))) => {
                    return outlet.deliver(Event::NeedsOption(option), || Ok(()));
                }
                Some(_) => return Err(out_of_turn()),
            };
            outlet.deliver(event, || {
                self.pass_on(&outlet.feedback);
                Ok(())
            })?;
        }
    }

    fn end(&mut self, feedback: &Feedback) -> Result<()> {
        self.pass_on(feedback);
        self.relay.close();
        Ok(())
    }
}

/// A relay's connection for `RowQuery`s.
pub struct RelayedRows {
    pub user: String,
    relay: Relay,
}

impl RelayedRows {
    /// The connection first runs `settings`. With `info`, it must be to that very database.
    pub fn open(
        command: &RelayCommand,
        info: Option<&SourceInfo>,
        (encoding, compression, settings): (&str, Compression, &str),
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let job =
            RelayJob::Rows { encoding: encoding.into(), compression, settings: settings.into() };
        let (relay, opened) = command.open(job, info.map(|info| &info.database[..]), interrupt)?;
        Ok(Self { user: opened.user, relay })
    }

    pub fn interrupt_by(&mut self, interrupt: &Interrupt) {
        self.relay.interrupt_by(interrupt);
    }

    /// Call `receive` for each, and then `finish`.
    pub fn start(&self, queries: Vec<RowQuery>) {
        self.relay.send(Request::Read(queries));
    }

    /// As `RowQuery::receive`, but `take` gets a whole stream of frames, in pieces.
    pub fn receive(&mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        loop {
            match self.relay.next()? {
                Packet::Frames { bytes, .. } => take(&bytes)?,
                Packet::Message(Response::EndOfRows(holds)) => return Ok(holds),
                _ => return Err(out_of_turn()),
            }
        }
    }

    pub fn finish(&mut self) -> Result<()> {
        if matches!(self.relay.next()?, Packet::Message(Response::Done)) {
            Ok(())
        } else {
            Err(out_of_turn())
        }
    }
}
