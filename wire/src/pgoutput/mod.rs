//! Turns the messages of PostgreSQL's own plugin, pgoutput, into pgmi's stream. It does no I/O.

mod message;
mod tables;
mod transcoder;

pub use tables::{ColumnType, TypeFacts};
pub use transcoder::{Form, Source, Stop, Transcoder};

/// The version of pgoutput's protocol that is read. It is the first with streaming, and 14 has it.
pub const PROTOCOL_VERSION: u32 = 2;
