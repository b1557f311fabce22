//! Connections to PostgreSQL, through libpq, so that pgmi connects wherever psql does.
//!
//! `raw` wraps libpq, and has the client's only `unsafe`. A `Connection` belongs to one thread at a time. It learns
//! its server's `Capabilities` and dialect when it opens. A `Transaction` rolls back unless it is committed.
//!
//! Every wait looks at an `Interrupt`, at least once each `TICK`. Interrupts form a tree whose root is the process's
//! signal, and a `Task` is a thread with an interrupt of its own. Dropping a task ends the thread and waits for it.
//!
//! `retry` times the attempts after a failure that `retry_policy` has judged by its SQLSTATE. libpq gives no
//! SQLSTATE for a connection that has failed, so `refusal` tries once more to get it.

mod connection;
mod conninfo;
mod conninfo_errors;
pub mod default_privileges;
mod dialect;
mod dialer;
mod endpoints;
mod frontend;
mod give_way;
mod interrupt;
pub mod label;
#[allow(unsafe_code)]
mod raw;
pub mod read_only;
mod refusal;
mod reply;
pub mod restricted;
mod retry;
mod server;
mod spare_connections;
mod stall;
mod throttle;
mod transaction;
mod waits;
mod waker;
mod warnings;

pub use self::connection::{Connection, CopyRead};
pub use self::conninfo::Conninfo;
pub use self::dialect::{
    commit_everywhere, has_citus, set_everywhere, settle_workers, waits_for_worker,
};
pub use self::endpoints::Endpoints;
pub use self::frontend::Frontend;
pub use self::give_way::give_way;
pub use self::interrupt::{Every, Interrupt, TICK, Task, holds_within, joined, lock};
pub use self::raw::ignore_display_variables;
pub use self::reply::Reply;
pub use self::retry::{Backoff, Decision, MAX_DELAY, given_up, retrying};
pub use self::server::{SESSION_LOCK, Server, own_backend};
pub use self::spare_connections::free_connections;
pub use self::transaction::{Begin, Transaction};
pub use self::waits::Waits;
pub use self::waker::Waker;
pub use self::warnings::take_warnings;
