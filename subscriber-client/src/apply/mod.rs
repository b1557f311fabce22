//! Applying the stream: which transaction goes when, and by which path.
//!
//! Committed transactions join a `group`, and are applied optimistically (`merge`). On any failure
//! they are replayed one at a time (`careful`), which resolves conflicts or names the row. A large
//! transaction may be loaded before its commit (`bet`, chosen and settled by `bets`).

mod applier;
mod assembly;
mod bet;
mod bets;
mod careful;
mod group;
mod merge;
mod old_rows;
mod orders;
mod progress;
mod routes;
mod transaction;

pub use applier::{Applier, Setup};
pub use routes::{Lessons, Routes};
