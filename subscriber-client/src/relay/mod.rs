//! Reading the source through `pgmi relay`, a process near it that compresses what it reads.
//!
//! The client starts one for the stream, and one for each connection that copies rows. `process` and
//! `client` are its side, `serve` is the relay's, and `protocol` is what they say over the pipe.

mod client;
mod process;
mod protocol;
mod serve;

pub use client::{RelayedRows, RelayedStream};
pub use process::RelayCommand;
pub use serve::serve;
