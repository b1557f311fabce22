//! `pgmi migrate`: moving a database or a whole server, as a layer over ordinary subscriptions.
//!
//! A `Move` is a row on the target that lists the databases. Each has a subscription with a publication that pgmi keeps.
//!
//! 1. `plan` looks for every obstacle, and changes nothing that lasts.
//! 2. `follow` stores the row, and runs each database's subscription on a thread, as a `Member`. In between it keeps the
//!    roles current, takes in new databases, and copies what no stream carries.
//! 3. `decision` gives a cutover the row as its one commit point.
//! 4. `removal` drops each subscription, and the row last.
//!
//! Whatever pgmi creates is recorded first or in the same transaction, so that a command which follows a kill finds it.
//!
//! A way back is a move with the servers swapped, whose row is on the old server. So a rollback is its cutover, and a
//! database or a role that is created on the new server joins it as any would.

mod databases;
mod decision;
mod follow;
mod found;
mod member;
pub mod plan;
pub mod removal;
mod roles;
mod survey;

pub use self::decision::MoveDecision;
pub use self::follow::{MigrateRequest, follow, start};
pub use self::found::{Move, fenced_databases};
