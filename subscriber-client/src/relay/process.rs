//! A relay as the client sees it: a shell command, its pipes, and the ways in which it can fail.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use pgmi_core::model::error::{Error, ErrorKind, Result};
use rustix::process::{Pid, Signal, kill_process};

use super::protocol::{
    BETWEEN_HEARTBEATS, GREETING, Opening, Packet, RelayJob, Request, Response, VERSION,
};
use crate::pg::{Connection, Conninfo, Interrupt, TICK, holds_within, lock};
use crate::telemetry::Metrics;

/// ssh may be asking for a passphrase.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A relay sends heartbeats whatever it waits for, so this much silence means that it or its link is dead.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// The status of ssh when it cannot connect.
const UNREACHABLE: i32 = 255;
const MAX_LINE_BYTES: u64 = 500;
const KEPT_LINES: usize = 5;

/// Clones share what is known of it.
#[derive(Clone)]
pub struct RelayCommand {
    text: String,
    source: Arc<Mutex<Conninfo>>,
    has_worked: Arc<AtomicBool>,
    metrics: Metrics,
}

pub(super) struct Opened {
    pub backend_pid: i32,
    pub user: String,
}

/// Dropping it ends the command.
pub(super) struct Relay {
    child: Child,
    /// `None` once the relay has been told to end.
    requests: Option<Sender<Request>>,
    responses: Receiver<ReceivedPacket>,
    is_heard: Arc<AtomicBool>,
    silent_for: Duration,
    /// The last lines of its standard error, and the thread that reads them.
    complaints: (Arc<Mutex<VecDeque<String>>>, JoinHandle<()>),
    has_greeted: bool,
    has_worked: bool,
    interrupt: Interrupt,
}

enum ReceivedPacket {
    Greeting(Vec<u8>),
    Packet(io::Result<Packet<Response>>),
}

impl RelayCommand {
    pub fn new(text: &str, metrics: &Metrics) -> Self {
        Self {
            text: text.to_owned(),
            source: Arc::default(),
            has_worked: Arc::default(),
            metrics: metrics.clone(),
        }
    }

    /// From now on, relays connect as this connection did.
    pub fn connect_as(&self, source: &Connection) {
        *lock(&self.source) = source.conninfo_for_another_host();
    }

    /// `database` is as in `SourceInfo`.
    pub(super) fn open(
        &self,
        job: RelayJob,
        database: Option<&str>,
        interrupt: &Interrupt,
    ) -> Result<(Relay, Opened)> {
        let mut relay = self
            .spawn(interrupt)
            .map_err(|error| Error::fatal(error).context("cannot start a shell for --relay"))?;
        // Only a program that has greeted gets the password.
        while !relay.has_greeted {
            relay.receive(TICK)?;
        }
        let source = lock(&self.source).clone();
        let database = database.map(str::to_owned);
        relay.send(Request::Open(
            Opening { source, was_reached: relay.has_worked, database, job }.into(),
        ));
        let Packet::Message(Response::Opened { backend_pid, user }) = relay.next()? else {
            return Err(out_of_turn());
        };
        self.has_worked.store(true, Relaxed);
        Ok((relay, Opened { backend_pid, user }))
    }

    fn spawn(&self, interrupt: &Interrupt) -> io::Result<Relay> {
        let mut shell = Command::new("/bin/sh");
        // A relay on this host must not take the client's variable for its own.
        shell.arg("-c").arg(&self.text).env_remove("PGMI_SOURCE").env_remove("PGMI_TARGET");
        let mut child =
            shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut stdin, stdout), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let (requests, to_write) = crossbeam_channel::unbounded();
        let (sender, responses) = crossbeam_channel::bounded(1);
        let is_heard = Arc::<AtomicBool>::default();
        let lines = Arc::<Mutex<VecDeque<String>>>::default();
        let output =
            Watched { pipe: stdout, is_heard: is_heard.clone(), metrics: self.metrics.clone() };
        // No one waits for these threads, since a child of the command may keep its pipes open.
        thread::spawn(move || write_requests(&to_write, &mut stdin));
        thread::spawn(move || read_responses(BufReader::new(output), &sender));
        let kept = lines.clone();
        let reader = thread::spawn(move || {
            let mut stderr = BufReader::new(stderr);
            while let Some(line) = read_line(&mut stderr) {
                let line = printable(&line);
                let mut kept = lock(&kept);
                log::info!("the relay's command says: {line}");
                kept.push_front(line);
                kept.truncate(KEPT_LINES);
            }
        });
        Ok(Relay {
            child,
            requests: Some(requests),
            responses,
            is_heard,
            silent_for: Duration::ZERO,
            complaints: (lines, reader),
            has_greeted: false,
            has_worked: self.has_worked.load(Relaxed),
            interrupt: interrupt.clone(),
        })
    }
}

impl Relay {
    /// If the relay is gone, the next `receive` says so.
    pub fn send(&self, request: Request) {
        self.requests
            .iter()
            .zip([request])
            .for_each(|(requests, request)| drop(requests.send(request)));
    }

    pub fn next(&mut self) -> Result<Packet<Response>> {
        loop {
            if let Some(packet) = self.receive(TICK)? {
                return Ok(packet);
            }
        }
    }

    /// The next frames or response, if one comes within `timeout`.
    pub fn receive(&mut self, timeout: Duration) -> Result<Option<Packet<Response>>> {
        let received = self.responses.recv_timeout(timeout);
        // Ctrl-C reaches the command too, and its end is then no news.
        self.interrupt.check()?;
        // Only time spent waiting counts, so a client that was suspended does not blame the relay.
        self.silent_for =
            if self.is_heard.swap(false, Relaxed) { Duration::ZERO } else { self.silent_for };
        match received {
            Ok(ReceivedPacket::Greeting(line)) => {
                check_greeting(&line).map(|()| self.has_greeted = true)?
            }
            Ok(ReceivedPacket::Packet(Ok(Packet::Message(Response::Failed(failure))))) => {
                return failure.into_result();
            }
            Ok(ReceivedPacket::Packet(Ok(packet))) => return Ok(Some(packet)),
            Ok(ReceivedPacket::Packet(Err(error)))
                if error.kind() == io::ErrorKind::InvalidData =>
            {
                return Err(Error::transient(error)
                    .context("cannot read the relay's output")
                    .with_hint(KEEP_PIPE_CLEAN));
            }
            Ok(ReceivedPacket::Packet(Err(_))) | Err(RecvTimeoutError::Disconnected) => {
                return Err(self.explain_exit());
            }
            Err(RecvTimeoutError::Timeout) => self.silent_for += timeout,
        }
        let limit = if self.has_greeted { SILENCE_TIMEOUT } else { START_TIMEOUT };
        if self.silent_for > limit {
            return Err(Error::transient(format!(
                "the relay has stalled: nothing came for {} s",
                limit.as_secs()
            )));
        }
        Ok(None)
    }

    /// Closes its input, which tells it to end, and waits a moment for that.
    pub fn close(&mut self) {
        self.requests = None;
        let began = Instant::now();
        while began.elapsed() < EXIT_TIMEOUT
            && !matches!(self.responses.recv_timeout(TICK), Err(RecvTimeoutError::Disconnected))
        {
        }
    }

    fn explain_exit(&mut self) -> Error {
        self.requests = None;
        let (lines, reader) = &self.complaints;
        holds_within(EXIT_TIMEOUT, || {
            reader.is_finished() && matches!(self.child.try_wait(), Ok(Some(_)))
        });
        let status = self.child.try_wait().ok().flatten();
        let how =
            status.map_or("closed its output".to_owned(), |status| format!("ended ({status})"));
        let said: String = lock(lines).iter().rev().map(|line| format!("\n  {line}")).collect();
        if self.has_greeted {
            return Error::transient(format!("the relay {how}{said}"));
        }
        let code = status.and_then(|status| status.code());
        let is_mistake = !self.has_worked && code.is_some_and(|code| code != UNREACHABLE);
        let kind = if is_mistake { ErrorKind::Fatal } else { ErrorKind::Transient };
        Error::new(kind, format!("the command of --relay {how} before a relay had started{said}")).with_hint(format!(
            "run that command by hand; it has to start pgmi relay, of version {}, with no prompt",
            env!("CARGO_PKG_VERSION")
        ))
    }

    pub fn interrupt_by(&mut self, interrupt: &Interrupt) {
        self.interrupt = interrupt.clone();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.requests = None;
        if matches!(self.child.try_wait(), Ok(None)) {
            kill_with_descendants(Pid::from_child(&self.child));
        }
        // A process that could not be killed must not hold the client up.
        holds_within(EXIT_TIMEOUT, || !matches!(self.child.try_wait(), Ok(None)));
    }
}

/// The shell may run the command as its child. A process group of their own would be simpler to end, but
/// ssh could then not ask for a passphrase.
fn kill_with_descendants(pid: Pid) {
    let listed = fs::read_to_string(format!("/proc/{0}/task/{0}/children", pid.as_raw_nonzero()));
    // It fails only if the process has ended, or runs as another user and is left to see its input close.
    let _ = kill_process(pid, Signal::KILL);
    let children = listed.iter().flat_map(|pids| pids.split_whitespace());
    children.filter_map(|child| Pid::from_raw(child.parse().ok()?)).for_each(kill_with_descendants);
}

pub(super) fn out_of_turn() -> Error {
    Error::fatal("the relay answered out of turn; please report this")
}

const KEEP_PIPE_CLEAN: &str = "keep the shell's start-up files on that host from printing when there is no terminal, \
    and give ssh the flag -T, not -t";

fn check_greeting(line: &[u8]) -> Result<()> {
    let greeting =
        str::from_utf8(line).ok().and_then(|line| line.strip_suffix('\n')?.strip_prefix(GREETING));
    // A terminal in the way turns the line's end into two characters, and would alter the frames too.
    match greeting.filter(|rest| !rest.ends_with('\r')).and_then(|rest| rest.split_once(' ')) {
        Some((version, _)) if version.parse() == Ok(VERSION) => Ok(()),
        Some((version, release)) => Err(Error::stop(
            format!(
                "the relay is pgmi {}, which speaks version {} of their protocol, and this pgmi speaks version {VERSION}",
                printable(release.as_bytes()),
                printable(version.as_bytes())
            ),
            format!("install pgmi {} on the relay's host", env!("CARGO_PKG_VERSION")),
        )),
        None => Err(Error::stop(
            format!(
                "the command of --relay wrote {:?} in place of the relay's greeting",
                String::from_utf8_lossy(line)
            ),
            KEEP_PIPE_CLEAN,
        )),
    }
}

fn printable(line: &[u8]) -> String {
    String::from_utf8_lossy(line).trim_end().replace(char::is_control, " ")
}

/// `None` at the end of the input.
fn read_line(input: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    input
        .take(MAX_LINE_BYTES)
        .read_until(b'\n', &mut line)
        .ok()
        .filter(|&length| length > 0)
        .map(|_| line)
}

/// Heartbeats begin only after the first request, since a prompt could be reading the pipe until then.
fn write_requests(requests: &Receiver<Request>, pipe: &mut impl Write) -> io::Result<()> {
    let mut next = requests.recv().map_err(RecvTimeoutError::from);
    while !matches!(next, Err(RecvTimeoutError::Disconnected)) {
        pipe.write_all(&next.map_or(Packet::Heartbeat, Packet::Message).encode()?)?;
        next = requests.recv_timeout(BETWEEN_HEARTBEATS);
    }
    Ok(())
}

fn read_responses(mut pipe: impl BufRead, sender: &Sender<ReceivedPacket>) {
    let mut next = read_line(&mut pipe).map(ReceivedPacket::Greeting);
    while let Some(received) = next.take() {
        let is_last = matches!(received, ReceivedPacket::Packet(Err(_)));
        let is_heartbeat = matches!(received, ReceivedPacket::Packet(Ok(Packet::Heartbeat)));
        if (is_heartbeat || sender.send(received).is_ok()) && !is_last {
            next = Some(ReceivedPacket::Packet(Packet::read(&mut pipe)));
        }
    }
}

/// Notes each read, since on a slow link one packet can take longer than the timeout.
struct Watched {
    pipe: ChildStdout,
    is_heard: Arc<AtomicBool>,
    metrics: Metrics,
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.pipe.read(buffer)?;
        self.is_heard.store(true, Relaxed);
        self.metrics.wire_bytes.inc_by(length as u64);
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_greeting_of_this_version_passes() {
        for (line, complaint) in [
            ("pgmi relay protocol 2 9.9.9\n", None),
            ("pgmi relay protocol 77 9.9.9\n", Some("is pgmi 9.9.9, which speaks version 77")),
            ("pgmi relay protocol 2 9.9.9\r\n", Some("-T")),
            ("Welcome!\x1b[0m\n", Some(r#"wrote "Welcome!\u{1b}[0m\n""#)),
        ] {
            let error = check_greeting(line.as_bytes()).err().map(|error| error.to_string());
            assert_eq!(error.is_some(), complaint.is_some(), "{line}");
            assert!(error.unwrap_or_default().contains(complaint.unwrap_or_default()), "{line}");
        }
    }
}
