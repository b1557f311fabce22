//! Handing the writes over to the target, going back, and removing a subscription.
//!
//! A cutover prepares, fences, drains and finishes. `checks` does the slow work while the application still writes, and
//! `steps` has the rest. The target's row says how far it has come:
//!
//! ```text
//! none --> Preparing --> Fenced --> Finished        with --fence
//!   ^          |           |
//!   +-- undo --+-----------+
//! none ---------------------------> Complete        with --no-fence
//! ```
//!
//! There is one commit point: the transaction on the target that finishes the subscription. Until then the source is the
//! primary, and all can be undone. From then on the target is, and the position cannot move. Only a connection that holds
//! the cutover's lock runs that transaction.
//!
//! An attempt lifts the fence only under a `Claim`. It gets that by marking the fence as its own, and then seeing, under
//! that lock, that the subscription has not finished. So it can lift the fence while the target is down. Any later attempt
//! marks the fence before it can finish, so an attempt that wakes late finds the fence another's, and leaves it.
//!
//! A move has a subscription for each database, and its own row is the commit point. Every subscription is fenced and
//! drained, and has its last transaction open, before that row changes. Whoever finds the row decided finishes the rest.
//!
//! The way back is an ordinary subscription with the servers swapped, and a rollback is its cutover. It needs no
//! replication origins, since it starts past all that the forward stream wrote.

pub mod afterwards;
mod attempt;
mod checks;
mod fencing;
mod hooks;
mod last_transaction;
mod lock;
mod pause;
mod removal;
mod reverse_setup;
mod scope;
mod steps;
pub mod undo;

pub use self::attempt::CutoverRun;
pub use self::hooks::Hooks;
pub use self::last_transaction::finish_decided;
pub use self::lock::lock_of_move;
pub use self::removal::Removal;
pub use self::scope::{CutoverOptions, CutoverScope, Decided, Part, Rival, WholeMove};
