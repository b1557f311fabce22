//! Reading the source through `pgmi relay`, a process near it that compresses what it reads.
//!
//! The client starts one for the stream, and one for each connection that copies rows. `process` and
//! `client` are its side, `serve` is the relay's, and `protocol` is what they say over the pipe.
//!
//! A relay does one job and keeps no state. It acknowledges to the source only what the client has. Both sides send
//! heartbeats, so each notices when the other is gone. The two must speak the same version of the protocol.

mod client;
mod process;
mod protocol;
mod serve;

pub use self::client::{RelayedRows, RelayedStream};
pub use self::process::RelayCommand;
#[cfg(feature = "fuzzing")]
pub use self::protocol::{Packet, Request, Response};
pub use self::serve::serve;
