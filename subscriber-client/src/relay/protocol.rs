//! What the client and the relay say to each other. The relay first writes one line of greeting. Then
//! each side writes packets: a kind, a length of four bytes, and that many bytes.

use std::error::Error as _;
use std::io::{self, Read};
use std::time::Duration;

use pgmi_core::model::error::{Error, ErrorKind, Result, ServerError};
use pgmi_core::model::options::StreamOption;
use pgmi_wire::Lsn;
use pgmi_wire::internal::Compression;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::pg::Conninfo;
use crate::source::{RowQuery, StreamRequest};

/// The greeting is this, the version of the protocol, a space, and the relay's own version.
pub const GREETING: &str = "pgmi relay protocol ";
/// Raise it with any change to the types below, or to those that they hold.
pub const VERSION: u32 = 2;
pub const BETWEEN_HEARTBEATS: Duration = Duration::from_secs(1);

const HEARTBEAT: u8 = b'H';
const JSON: u8 = b'J';
const FRAMES: u8 = b'F';
/// Longer runs of frames are cut, since a decoder takes them in pieces of any size.
pub const MAX_FRAMES_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// It comes first, and only then.
    Open(Box<Opening>),
    Feedback {
        flushed_lsn: Lsn,
        is_eager: bool,
    },
    /// Each query's frames end with `EndOfRows`, and `Done` follows the last.
    Read(Vec<RowQuery>),
}

#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub source: Conninfo,
    /// Whether an earlier relay has connected with it, so that a failure now is no mistake in it.
    pub was_reached: bool,
    /// As in `SourceInfo`. The relay refuses to read another.
    pub database: Option<String>,
    pub job: RelayJob,
}

#[derive(Serialize, Deserialize)]
pub enum RelayJob {
    Stream { request: StreamRequest, timeout: Duration },
    Rows { encoding: String, compression: Compression, settings: String },
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    Opened {
        backend_pid: i32,

        user: String,
    },
    Position {
        lsn: Lsn,
        wants_reply: bool,
    },
    /// With the boolean of its `RowQuery`.
    EndOfRows(bool),
    Done,
    /// It ends a stream.
    NeedsOption(StreamOption),
    /// The relay exits after it.
    Failed(Failure),
}

pub enum Packet<T> {
    Heartbeat,
    Message(T),
    /// With the source's clock when it sent them, in a stream.
    Frames {
        bytes: Vec<u8>,
        sent_at: i64,
    },
}

impl<T: Serialize + DeserializeOwned> Packet<T> {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let (kind, body) = match self {
            Self::Heartbeat => (HEARTBEAT, Vec::new()),
            Self::Message(message) => (JSON, serde_json::to_vec(message)?),
            Self::Frames { bytes, sent_at } => {
                (FRAMES, [bytes, &sent_at.to_be_bytes()[..]].concat())
            }
        };
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        Ok([&[kind], &length.to_be_bytes()[..], &body].concat())
    }

    /// Its errors quote none of the input, which may hold a password.
    pub fn read(input: &mut impl Read) -> io::Result<Self> {
        let garbled =
            || io::Error::new(io::ErrorKind::InvalidData, "it holds bytes that pgmi did not write");
        let mut header = [0; 5];
        input.read_exact(&mut header)?;
        let [kind @ (HEARTBEAT | JSON | FRAMES), length @ ..] = header else {
            return Err(garbled());
        };
        let length = u32::from_be_bytes(length) as usize;
        if kind != JSON && length > MAX_FRAMES_BYTES + size_of::<i64>() {
            return Err(garbled());
        }
        let mut body = Vec::with_capacity(length.min(2 * MAX_FRAMES_BYTES));
        if input.take(length as u64).read_to_end(&mut body)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        match kind {
            HEARTBEAT => Ok(Self::Heartbeat),
            JSON => serde_json::from_slice(&body).map(Self::Message).map_err(|_| garbled()),
            _ => {
                let (bytes, time) = body.split_last_chunk().ok_or_else(garbled)?;
                let length = bytes.len();
                let sent_at = i64::from_be_bytes(*time);
                body.truncate(length);
                Ok(Self::Frames { bytes: body, sent_at })
            }
        }
    }
}

/// An error, with all that the client's decisions read of one.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    kind: ErrorKind,
    cause: FailureCause,
    context: Vec<String>,
    hint: Option<String>,
}

#[derive(Serialize, Deserialize)]
enum FailureCause {
    Server(ServerError),
    Other(String),
}

impl Failure {
    pub fn of(error: &Error) -> Self {
        let cause = match error.server() {
            Some(refusal) => FailureCause::Server(refusal.clone()),
            None => {
                FailureCause::Other(error.source().map(ToString::to_string).unwrap_or_default())
            }
        };
        let (context, hint) = error.context_and_hint();
        Self { kind: error.kind(), cause, context: context.into(), hint: hint.map(str::to_owned) }
    }

    pub fn into_result<T>(self) -> Result<T> {
        let error = match self.cause {
            FailureCause::Server(refusal) => Error::new(self.kind, refusal),

            FailureCause::Other(text) => Error::new(self.kind, text),
        };
        let error = self.context.iter().fold(error, Error::context).context("in the relay");
        Err(self.hint.iter().fold(error, Error::with_hint))
    }
}

#[cfg(test)]
mod tests {
    use pgmi_core::model::error::{Side, SqlState};

    use super::*;

    fn sent(packet: &Packet<Response>) -> Packet<Response> {
        Packet::read(&mut &packet.encode().unwrap()[..]).unwrap()
    }

    #[test]
    fn an_error_keeps_its_kind_its_sqlstate_and_its_fix() {
        let refusal = ServerError {
            side: Side::Source,
            ends_session: false,
            sqlstate: SqlState::LOCK_NOT_AVAILABLE,
            statement: 3,
            is_of_restricted_statement: false,
            constraint: None,
            column: None,
            file: String::new(),
            message: "locked".into(),
            notes: Vec::new(),
        };
        let error = Error::from(refusal).context("reading").with_hint("wait");
        let Packet::Message(Response::Failed(failure)) =
            sent(&Packet::Message(Response::Failed(Failure::of(&error))))
        else {
            panic!("another packet arrived");
        };
        let arrived = failure.into_result::<()>().unwrap_err();
        assert_eq!(
            (arrived.kind(), arrived.server().unwrap().statement),
            (ErrorKind::Transient, 3)
        );
        assert_eq!(arrived.to_string(), format!("in the relay: {error}"));
    }

    #[test]
    fn stray_or_missing_bytes_are_errors_that_quote_nothing() {
        let inputs: [&[u8]; 5] = [
            b"Welcome to",
            b"F\x7f\0\0\0",
            b"F\0\0\0\x02ab",
            b"J\0\0\0\x08\"secret\"",
            b"J\0\0\0\x09{",
        ];
        for input in inputs {
            let error = Packet::<Response>::read(&mut &input[..]).err().unwrap();
            assert!(!error.to_string().contains("secret"));
        }
    }
}
