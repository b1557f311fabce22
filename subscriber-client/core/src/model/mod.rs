//! Plain values that all of the client shares: names, OIDs, options, errors, and what a server can do.
//!
//! Four of them keep a kind of decision in one file. `Capabilities` alone compares versions of PostgreSQL.
//! `Dialect` alone knows how a table of Citus differs from a plain one. `Budget` has the limits on memory and connections.
//! `retry_policy` says which failures pass by themselves.
//!
//! An `Error` has a kind, which says whether trying again can help, and usually its fix. An outcome that is expected
//! is never an error. Users' names and values reach SQL only as the parameters of a `Query`, or through `sql`'s quoting.

pub mod activity;
pub mod blocks;
pub mod budget;
pub mod capabilities;
pub mod captured;
pub mod copy_order;
pub mod corrections;
pub mod ddl;
pub mod dialect;
pub mod error;
pub mod exclusions;
pub mod fact;
pub mod fingerprint;
pub mod forecast;
pub mod gap;
pub mod lexer;
pub mod name_map;
pub mod oid;
pub mod older_definitions;
mod older_sql;
pub mod options;
pub mod pattern;
pub mod progress;
pub mod query;
pub mod retry_policy;
pub mod role;
pub mod role_changes;
pub mod scan;
pub mod server_difference;
pub mod server_move;
pub mod server_settings;
pub mod settings;
pub mod spelling;
pub mod sql;
pub mod tally;
pub mod types;
