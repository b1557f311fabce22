//! `pgmi_output`: a logical decoding output plugin that sends changes in compressed columns.
//!
//! A change enters at `callbacks`. `session` finds its table in `cache`, reads its values through
//! `values`, and adds them to the buffers of `pgmi-wire`, which encode them.
//!
//! Batches go by table and not by statement, so any way of inserting fills them. The order across tables matters only
//! to replica triggers, so a client asks for it only around the tables that have one.
//!
//! Flushing a batch must not read the system catalogs. After a concurrent abort the server still calls the plugin to
//! end the block, with no snapshot, and the buffered rows may belong to a parent transaction that commits.

mod cache;
mod callbacks;
mod catalog;
mod compat;
mod export;
mod filter;
mod invalidation;
mod memory;
mod options;
mod output;
mod publication;
mod read_ahead;
mod session;
mod system_caches;
mod table;
mod tuple;
mod types;
mod values;

pgrx::pg_module_magic!();
// `cargo pgrx install` writes the script of the current version from this file.
pgrx::extension_sql_file!("../sql/pgmi_output--0.1.0.sql", name = "pgmi_export");
