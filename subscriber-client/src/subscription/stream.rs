//! Asking for an attempt's stream, directly or through the relay.

use std::time::Duration;

use pgmi_core::model::error::Result;
use pgmi_core::model::options::{Plugin, StreamOptions, SubscriptionOptions};
use pgmi_wire::Lsn;
use pgmi_wire::internal::Compression;

use super::carryover::Carryover;
use super::setup::Setup;
use crate::ddl::capture;
use crate::relay::RelayedStream;
use crate::source::{
    ChangeStream, PublicationMonitor, PublishedTables, ReplicationConnection, Route, SourceInfo,
    StreamRequest, Walsender,
};

const MIN_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// The publications to stream, including the one that carries the DDL log.
pub(super) fn publications_to_name(
    published: &PublishedTables,
    options: &SubscriptionOptions,
    slot: &str,
) -> Vec<String> {
    published
        .publications
        .iter()
        .cloned()
        .chain(options.ddl.then(|| capture::publication(slot)))
        .collect()
}

pub(super) fn request(
    slot: &str,
    (options, compression, stream_options): (&SubscriptionOptions, Compression, &StreamOptions),
    plugin: Plugin,
    start: Lsn,
    published: &PublishedTables,
) -> StreamRequest {
    let late = || options.late_publications.iter().filter(|late| late.lsn > start);
    let former = || options.former_publications.iter().filter(|former| former.lsn > start);
    let mut publications = publications_to_name(published, options, slot);
    publications.retain(|name| late().all(|late| late.name != *name));
    publications.extend(former().map(|former| former.name.clone()));
    StreamRequest {
        slot: slot.to_owned(),
        plugin,
        start,
        publications,
        compression,
        options: stream_options.clone(),
        read_ahead: !options.no_read_ahead,
        enum_hash_via_root: options.enum_hash_via_root,
        next_publication: late().chain(former()).map(|limit| limit.lsn).min(),
    }
}

/// How long the source may be silent. It grows with the `failures` in a row, since a walsender that is only slow must
/// not be cut off at the same place every time.
pub(super) fn timeout(info: &SourceInfo, failures: u32) -> Duration {
    let timeout = Duration::from_millis(info.sender_timeout_ms);
    let timeout = if timeout.is_zero() { DEFAULT_TIMEOUT } else { timeout.max(MIN_TIMEOUT) };
    timeout * (1 + failures.min(16) / 2)
}

pub(super) fn open(
    setup: &Setup,
    carryover: &mut Carryover,
    replication: ReplicationConnection,
    info: &SourceInfo,
    request: &StreamRequest,
    timeout: Duration,
    monitor: &PublicationMonitor,
) -> Result<ChangeStream> {
    let Some(command) = &setup.relay else {
        carryover.set_walsender(replication.backend_pid());
        let feed = Walsender::start(
            replication,
            &setup.endpoints.source,
            request,
            (Route::ThisProcess, timeout),
            &setup.metrics,
        )?;
        return ChangeStream::spawn(feed, request.start, Some(monitor));
    };
    drop(replication);
    let feed = RelayedStream::start(command, info, request, timeout, setup.endpoints.interrupt())?;
    carryover.set_walsender(feed.backend_pid());
    ChangeStream::spawn(feed, request.start, Some(monitor))
}
