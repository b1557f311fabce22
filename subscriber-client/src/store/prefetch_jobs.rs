//! The connections that prefetch for a subscription. Each shares a lock, by which `status` counts them.

use pgmi_core::bind;
use pgmi_core::model::error::Result;

use super::locks::LockKind;
use crate::pg::Connection;

/// It is safe under any `search_path`.
pub fn join(connection: &mut Connection, slot: &str) -> Result<()> {
    let empty_path = "SELECT pg_catalog.set_config('search_path', '', true)".into();
    connection.run_all([empty_path, LockKind::Prefetch.lock_shared(slot)]).map(drop)
}

pub fn count(target: &mut Connection, slot: &str) -> Result<u64> {
    target.execute(bind!(LockKind::Prefetch.holders(), slot))
}
