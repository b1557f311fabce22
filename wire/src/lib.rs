//! The stream format of pgmi, for programs that read a `pgmi_output` slot.
//!
//! Push the slot's bytes into a [`Decoder`] and take [`Message`]s out. A [`Batch`] stays
//! compressed until you ask for its [`Rows`]. `docs/format.md` in the repository specifies the
//! bytes, and `examples/read_slot.rs` is a whole consumer.
//!
//! ```
//! use pgmi_wire::{Change, Decoder, Message};
//!
//! let mut decoder = Decoder::new();
//! decoder.push(include_bytes!("../tests/golden/v1.pgmi"));
//! while let Some(message) = decoder.next_message()? {
//!     if let Message::Change(Change::Batch(batch)) = message {
//!         for row in batch.decode()?.iter() {
//!             println!("{}: {:?}", batch.relation().name, row.cells().collect::<Vec<_>>());
//!         }
//!     }
//! }
//! decoder.finish()?;
//! # Ok::<(), pgmi_wire::Error>(())
//! ```
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod batch;
#[doc(hidden)]
mod buffers;
#[doc(hidden)]
mod builder;
#[doc(hidden)]
mod codec;
#[doc(hidden)]
mod column;
mod cursor;
mod decoder;
#[doc(hidden)]
mod encoder;
mod error;
mod frame;
mod limits;
mod lsn;
mod message;
mod mixed;
#[doc(hidden)]
mod names;
#[doc(hidden)]
mod pgoutput;
mod relation;
mod rows;

pub use batch::{Batch, ColumnReport, Operation};
pub use decoder::Decoder;
pub use error::Error;
pub use lsn::{Lsn, ParseLsnError};
pub use message::{Change, Commit, Header, Message, Truncate};
pub use mixed::{MixedBatch, RowChanges};
pub use relation::{Column, Identity, Layout, Relation};
pub use rows::{Cell, Row, Rows};

/// The newest format version that this crate reads.
pub const FORMAT_VERSION: u32 = 2;

/// What pgmi's own plugin and client share. Not part of the API: it may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::buffers::{Buffers, Destination};
    pub use crate::builder::{BatchBuilder, MixedBuilder};
    pub use crate::codec::block::Compression;
    pub use crate::column::ColumnData;
    pub use crate::encoder::Encoder;
    pub use crate::frame::write_frames;
    pub use crate::limits::{BATCH_BYTES, BATCH_ROWS};
    pub use crate::names::{
        MARKER_PREFIX, NameError, STATE_SCHEMA, STATE_TABLES, TEXT_ONLY_TYPES, parse_names,
        parse_qualified_names, quote_name,
    };
    pub use crate::pgoutput::{
        ColumnType, Form, PROTOCOL_VERSION, Source, Stop, Transcoder, TypeFacts,
    };
}
