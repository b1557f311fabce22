//! Connections to PostgreSQL, through libpq, so that pgmi connects wherever psql does.

mod connection;
mod conninfo;
mod endpoints;
#[allow(unsafe_code)]
mod raw;
mod refusal;
mod server;
pub mod settings;
mod stall;
pub mod types;

pub use connection::{Connection, CopyRead, Reply, as_json};
pub use conninfo::Conninfo;
pub use endpoints::Endpoints;
pub use server::Server;
