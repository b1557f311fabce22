//! Connections to PostgreSQL, through libpq, so that pgmi connects wherever psql does.

mod connection;
mod conninfo;
#[allow(unsafe_code)]
mod raw;
mod refusal;
mod server;
pub mod settings;
mod stall;

pub use connection::{Connection, CopyRead, Reply, as_json};
pub use conninfo::Conninfo;
pub use server::Server;
