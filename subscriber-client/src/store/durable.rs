//! Statements whose commit waits for the disk.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::query::Query;
use pgmi_core::model::settings::{Scope, durable_commits};

use crate::pg::Connection;

/// Makes the transaction's commit wait for the disk, and for standbys if the server's would. The
/// first statement is for connections that have the user's `search_path`.
fn durably<'a>(statement: Query<'a>) -> [Query<'a>; 3] {
    let wait = bind!(format!("SELECT {}", durable_commits(Scope::Transaction)));
    ["SELECT pg_catalog.set_config('search_path', '', true)".into(), wait, statement]
}

/// Returns the statement's row count.
pub(super) fn run_durably(target: &mut Connection, statement: Query) -> Result<u64> {
    Ok(target.run_all(durably(statement))?.pop().unwrap_or_default().rows)
}
