//! A moment of the source.

use pgmi_wire::Lsn;

/// A place in the source's WAL, and its clock there in microseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    pub lsn: Lsn,
    pub time: i64,
}
