//! What apply needs of a replication stream.

use std::time::Duration;

use pgmi_wire::Lsn;

use crate::model::error::Result;

pub enum Event {
    /// Bytes in pgmi's stream format, and the source's clock when it sent the last of them.
    Frames { bytes: Vec<u8>, sent_at: i64 },
    /// Every commit before this position has been sent.
    Position { lsn: Lsn, wants_reply: bool },
}

/// Dropping it sends the last acknowledgement and ends the stream.
pub trait ChangeStream {
    /// The next event, or `None` after `timeout`. The stream's error comes after its last event.
    fn next(&mut self, timeout: Duration) -> Result<Option<Event>>;

    /// Lets the source forget all before `lsn`, which must be durable on the target.
    fn acknowledge(&self, lsn: Lsn);

    /// While someone waits for a position, the source is asked for its own more often.
    fn set_eager(&self, is_eager: bool);
}
