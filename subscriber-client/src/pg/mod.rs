//! Connections to PostgreSQL, through libpq, so that pgmi connects wherever psql does.

pub mod citus;
mod connection;
mod conninfo;
pub mod default_privileges;
mod endpoints;
mod event_triggers;
mod query;
#[allow(unsafe_code)]
mod raw;
mod refusal;
mod reply;
pub mod restricted;
mod server;
pub mod settings;
mod stall;
mod transaction;
pub mod types;
mod waker;

pub use connection::{Connection, CopyRead};
pub use conninfo::Conninfo;
pub use endpoints::Endpoints;
pub(crate) use query::bind;
pub use query::{Json, Query, ToSql};
pub use raw::take_warning;
pub use reply::Reply;
pub use server::{SESSION_LOCK, Server, own_backend};
pub use transaction::Transaction;
pub use waker::Waker;
