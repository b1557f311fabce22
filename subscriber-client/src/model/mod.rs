//! Plain types with no I/O: names, table states, options and errors.

pub mod blocks;
pub mod captured;
pub mod ddl;
pub mod error;
pub mod fingerprint;
pub mod gap;
pub mod interrupt;
pub mod name_map;
pub mod oid;
pub mod options;
pub mod progress;
pub mod read_only;
pub mod replacement;
pub mod sql;
pub mod table;
pub mod tally;
