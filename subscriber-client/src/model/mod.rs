//! Plain types with no I/O: names, table states, options and errors.

pub mod error;
pub mod fingerprint;
pub mod interrupt;
pub mod oid;
pub mod options;
pub mod sql;
pub mod table;
