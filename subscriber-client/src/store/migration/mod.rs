//! Bringing the state of an earlier release up to date. No other code knows an earlier form.
//!
//! `tables` needs only the target. It runs one script for each version, and splits the deferred scripts. An earlier
//! release also recorded fewer facts about each source table. The scripts mark those as unknown, and `facts` fills
//! them in from the source when the subscription next starts.

mod facts;
mod tables;

pub use self::facts::{IS_PARTIAL, complete};
pub use self::tables::{NEWEST_VERSION, migrate};
