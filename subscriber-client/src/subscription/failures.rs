//! What to make of the error that has ended a stream.
//!
//! After an internal error of the source, streaming is off for the backlog and somewhat more. PostgreSQL 18.6 fails on some
//! streamed transactions that roll back DDL to a savepoint.

use pgmi_core::model::error::{Error, Result, ServerError, Side, SqlState};
use pgmi_core::model::options::StreamOption;
use pgmi_core::model::sql::literal;
use pgmi_core::tables::TableSet;
use pgmi_wire::Lsn;

use crate::pg::Endpoints;
use crate::preflight::lost_slot;
use crate::source::{PublicationMonitor, SourceInfo, StreamRequest};

/// PostgreSQL 18 can lose sight of a table while it streams a transaction that has rolled back DDL to a
/// savepoint. Most often it decodes the same transaction well at its commit.
fn failure_to_decode(error: &Error) -> Option<String> {
    let is_internal = |error: &&ServerError| {
        error.side == Side::Source && error.sqlstate == SqlState::INTERNAL_ERROR
    };
    error.server().filter(is_internal).map(|error| error.message.clone())
}

/// How far past the end of the WAL streaming stays off after a failure, whose transaction may still be open.
const UNSTREAMED_BYTES: u64 = 64 << 20;

/// Returns the option with which a new stream may get past the error. Otherwise it fails, with the fix if it knows one.
pub(super) fn option_or_fix(
    error: Error,
    endpoints: &Endpoints,
    request: &StreamRequest,
    monitor: &PublicationMonitor,
    tables: &TableSet,
) -> Result<StreamOption> {
    let undecoded = failure_to_decode(&error);
    if let Some(message) = undecoded.clone().filter(|_| request.is_streaming()) {
        let info = SourceInfo::read(&mut endpoints.source.connect()?, &request.slot)?;
        return Ok(StreamOption::WholeAfterFailure(
            Lsn(info.wal_end.0.saturating_add(UNSTREAMED_BYTES)),
            message,
        ));
    }
    if endpoints.interrupt().check().is_ok() && monitor.slot_loss().check().is_err() {
        return Err(lost_slot(&endpoints.slot));
    }
    // These messages are never translated. Before 16 they say filenode.
    if undecoded
        .is_some_and(|message| message.contains("filenumber") || message.contains("filenode"))
    {
        return Err(error
            .context("PostgreSQL cannot decode this WAL, which can follow DDL that was rolled back to a savepoint")
            .with_hint(format!("on the source, run: SELECT pg_drop_replication_slot({});", literal(&endpoints.slot)))
            .extend_hint("then run pgmi resync --all, since only a new slot and a new copy can help"));
    }
    if error.sqlstate() == Some(SqlState::DISK_FULL) && tables.awaits_copy() {
        return Err(error.extend_hint("the changes to tables that are being copied wait in pgmi.queue; pgmi status shows its size"));
    }
    Err(error)
}
