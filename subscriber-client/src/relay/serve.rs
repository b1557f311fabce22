//! `pgmi relay`: does one job for a client, over standard input and output. It keeps no state, and
//! acknowledges to the source only what the client has.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use pgmi_core::model::error::{Error, Result, Side};
use pgmi_wire::internal::{BatchBuilder, Compression, Encoder};
use pgmi_wire::{Column, FORMAT_VERSION, Layout, Operation, Relation};

use super::protocol::{
    BETWEEN_HEARTBEATS, Failure, GREETING, MAX_FRAMES_BYTES, Opening, Packet, RelayJob, Request,
    Response, VERSION,
};
use crate::pg::{Connection, Interrupt, Server, TICK, Task, lock};
use crate::source::{
    ChangeStream, Event, ReplicationConnection, Route, RowQuery, SourceInfo, StreamRequest,
    Walsender,
};
use crate::telemetry::Metrics;

/// A client that has sent no heartbeat for this long is gone, and must not keep the slot busy.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
const END_TIMEOUT: Duration = Duration::from_secs(2);

/// Standard output, without the buffer that flushes at each newline. Clones share it.
#[derive(Clone)]
struct Output(Arc<Mutex<File>>);

impl Output {
    fn write(&self, bytes: &[u8]) -> Result<()> {
        // With no one to read it, there is no one to tell either.
        lock(&self.0).write_all(bytes).map_err(|_| Error::interrupted())
    }

    fn send(&self, packet: &Packet<Response>) -> Result<()> {
        self.write(&packet.encode().map_err(Error::fatal)?)
    }

    fn respond(&self, response: Response) -> Result<()> {
        self.send(&Packet::Message(response))
    }

    fn send_frames(&self, frames: &[u8], sent_at: i64) -> Result<()> {
        (frames.chunks(MAX_FRAMES_BYTES))
            .try_for_each(|piece| self.send(&Packet::Frames { bytes: piece.into(), sent_at }))
    }
}

/// `own_source` replaces the client's connection string. Errors go to the client, and are returned
/// only if there is none.
pub fn serve(own_source: Option<&str>) -> Result<()> {
    let by_hand = || {
        Error::stop(
            "pgmi relay talks to a client over its standard input and output",
            "let pgmi start it, as in: pgmi run --relay 'ssh bastion pgmi relay'",
        )
    };
    if io::stdin().is_terminal() {
        return Err(by_hand());
    }
    let stdout = io::stdout().as_fd().try_clone_to_owned().map_err(Error::fatal)?;
    let output = Output(Arc::new(Mutex::new(stdout.into())));
    output.write(format!("{GREETING}{VERSION} {}\n", env!("CARGO_PKG_VERSION")).as_bytes())?;
    let is_closed = Interrupt::default();
    let packets = read_input(&is_closed);
    let Ok(Packet::Message(Request::Open(opening))) = packets.recv_timeout(SILENCE_TIMEOUT) else {
        return Err(by_hand());
    };
    let beating = output.clone();
    thread::spawn(move || {
        while beating.send(&Packet::Heartbeat).is_ok() {
            thread::sleep(BETWEEN_HEARTBEATS);
        }
    });
    match work(*opening, own_source, (&packets, &is_closed), &output) {
        Err(error) if !error.is_interrupted() => {
            output.respond(Response::Failed(Failure::of(&error))).or(Ok(()))
        }
        _ => Ok(()),
    }
}

fn read_input(is_closed: &Interrupt) -> Receiver<Packet<Request>> {
    let ((sender, packets), is_closed) = (crossbeam_channel::unbounded(), is_closed.clone());
    thread::spawn(move || {
        while Packet::read(&mut io::stdin().lock()).is_ok_and(|packet| sender.send(packet).is_ok())
        {
        }
        is_closed.raise();
    });
    packets
}

fn work(
    Opening { source, was_reached, database, job }: Opening,
    own_source: Option<&str>,
    (packets, is_closed): (&Receiver<Packet<Request>>, &Interrupt),
    output: &Output,
) -> Result<()> {
    let source = match own_source {
        Some(own) => Server::new(Side::Source, own, is_closed)
            .map_err(|error| error.context("PGMI_SOURCE"))?,
        None => Server::of(Side::Source, source, is_closed),
    };
    if was_reached {
        source.note_reached();
    }
    let check_database = |found: &str| match &database {
        Some(wanted) if wanted != found && own_source.is_some() => Err(Error::transient(
            "the relay's PGMI_SOURCE has reached another database than --source",
        )
        .with_hint("unless the source has just restarted, correct one of them")),
        Some(wanted) if wanted != found => Err(Error::transient(
            "the relay has reached another server than the client",
        )
        .with_hint("if the source has another address there, set PGMI_SOURCE for the relay")),
        _ => Ok(()),
    };
    match job {
        RelayJob::Stream { request, timeout } => {
            let replication = ReplicationConnection::open_for_stream(&source).join()?;
            check_database(&replication.database)?;
            relay_stream(replication, &source, (&request, timeout), packets, output)
        }
        RelayJob::Rows { encoding, compression, settings } => {
            let mut connection = source.connect_for_rows(&encoding)?;
            check_database(&SourceInfo::database_of(&mut connection)?)?;
            connection.execute(&settings)?;
            relay_rows(connection, compression, packets, output)
        }
    }
}

fn relay_stream(
    replication: ReplicationConnection,
    source: &Server,
    (request, timeout): (&StreamRequest, Duration),
    packets: &Receiver<Packet<Request>>,
    output: &Output,
) -> Result<()> {
    let backend_pid = replication.backend_pid();
    let walsender = Walsender::start(
        replication,
        source,
        request,
        (Route::Relayed, timeout),
        &Metrics::default(),
    )?;
    output.respond(Response::Opened { backend_pid, user: String::new() })?;
    let mut stream = ChangeStream::spawn(walsender, request.start, None)?;
    let feedback = stream.feedback().clone();
    let output = output.clone();
    let task = Task::spawn(&Interrupt::default(), move |interrupt| {
        loop {
            interrupt.check()?;
            match stream.next(TICK / 5)? {
                Some(Event::Frames { bytes, sent_at }) => output.send_frames(&bytes, sent_at)?,
                Some(Event::Position { lsn, wants_reply }) => {
                    output.respond(Response::Position { lsn, wants_reply })?
                }
                Some(Event::NeedsOption(option)) => {
                    return output.respond(Response::NeedsOption(option));
                }
                None => {}
            }
        }
    });
    attend(task, packets, |request| {
        if let Request::Feedback { flushed_lsn, is_eager } = request {
            feedback.acknowledge(flushed_lsn);
            feedback.set_eager(is_eager);
        }
    })
}

fn relay_rows(
    mut source: Connection,
    compression: Compression,
    packets: &Receiver<Packet<Request>>,
    output: &Output,
) -> Result<()> {
    let backend_pid = source.backend_pid();
    let user = source.user();
    output.respond(Response::Opened { backend_pid, user })?;
    let ((sender, requests), output) =
        (crossbeam_channel::unbounded::<Vec<RowQuery>>(), output.clone());
    let task = Task::spawn(&Interrupt::default(), move |interrupt| {
        source.interrupt_by(&interrupt);
        for queries in requests {
            if !queries.is_empty() {
                RowQuery::start(&queries, &mut source)?;
                queries
                    .iter()
                    .try_for_each(|query| send_rows(query, compression, &mut source, &output))?;
                source.replies()?;
            }
            output.respond(Response::Done)?;
        }
        Ok(())
    });
    attend(task, packets, move |request| {
        if let Request::Read(queries) = request {
            drop(sender.send(queries));
        }
    })
}

/// The same frames as `pgmi_export` makes.
fn send_rows(
    query: &RowQuery,
    compression: Compression,
    source: &mut Connection,
    output: &Output,
) -> Result<()> {
    let mut relation = Relation::default();
    relation.text = query.is_text;
    for shape in &query.shapes {
        let mut column = Column::default();
        column.layout = if query.is_text { Layout::Bytes } else { Layout::of_shape(shape) };
        relation.columns.push(column);
    }
    let mut encoder = Encoder::new(FORMAT_VERSION, compression, &source.database_encoding());
    let mut builder = BatchBuilder::new(encoder.relation(&relation), &relation, Operation::Insert);
    let mut send = |builder: &mut BatchBuilder| {
        let mut sent = Ok(());
        encoder.batch(builder);
        encoder.drain_frames(|frame, _| {
            sent = std::mem::replace(&mut sent, Ok(())).and_then(|()| output.send_frames(frame, 0))
        });
        sent
    };
    let holds = RowQuery::receive(source, |row| {
        builder
            .push_copy_tuple(row)
            .map_err(|_| Error::concurrent_ddl("its columns changed during its copy".into()))?;
        if builder.is_full() { send(&mut builder) } else { Ok(()) }
    })?;
    send(&mut builder)?;
    output.respond(Response::EndOfRows(holds))
}

/// Hands the client's requests to `take`, until the task ends or the client does.
fn attend(
    task: Task<()>,
    packets: &Receiver<Packet<Request>>,
    mut take: impl FnMut(Request),
) -> Result<()> {
    let mut silent_for = Duration::ZERO;
    while !task.is_finished() && silent_for < SILENCE_TIMEOUT {
        let received = packets.recv_timeout(TICK / 5);
        silent_for = if received.is_ok() { Duration::ZERO } else { silent_for + TICK / 5 };
        match received {
            Ok(Packet::Message(request)) => take(request),
            Err(RecvTimeoutError::Disconnected) => break,
            _ => {}
        }
    }
    drop(take);
    task.interrupt();
    if !task.ends_within(END_TIMEOUT) {
        // It is blocked on a full pipe, and ends with the process.
        std::mem::forget(task);
        return Ok(());
    }
    task.join()
}
