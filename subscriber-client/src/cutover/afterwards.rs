//! What follows a cutover that has finished.

use std::time::Duration;

use pgmi_core::model::captured::CAPTURE_SCHEMA;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::{LeftBehind, StreamOptions};
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::TableRecord;
use pgmi_wire::internal::Compression;
use pgmi_wire::{Decoder, Lsn, Message};

use super::scope::{CutoverScope, WholeMove};
use crate::ddl::capture;
use crate::pg::{Connection, Endpoints, TICK};
use crate::source::fence::Fence;
use crate::source::leftovers::Leftovers;
use crate::source::own_publication::Publication;
use crate::source::{
    self, ChangeStream, Event, PublishedTables, ReplicationConnection, Route, SourceInfo,
    StreamRequest, Walsender, slot, slot_owner,
};
use crate::store::{SubscriptionRow, tables};
use crate::telemetry::Metrics;
use crate::unstreamed::are_large_objects_behind;

const STREAM_TIMEOUT: Duration = Duration::from_secs(60);

/// For the fences that the last transaction has lifted on the target.
pub fn end_read_only_sessions(target: &mut Connection) -> Result<()> {
    Fence::all(target)?.iter().try_for_each(|fence| fence.end_read_only_sessions(target))
}

/// Removes the fences that were lifted on the target. Behind a fence, it also frees the source's WAL. The cutover is
/// complete without this, so a failure is only a warning.
pub fn clean_up(scope: &CutoverScope, is_fenced: bool) {
    let of_parts =
        scope.parts.iter().map(|part| part.run(|endpoints| clean_up_one(endpoints, is_fenced)));
    for error in
        scope.whole.map(WholeMove::clean_up).into_iter().chain(of_parts).filter_map(Result::err)
    {
        log::warn!(
            "{}",
            error.context("could not clean up").with_hint("free the source's slot with pgmi drop")
        );
    }
}

fn clean_up_one(endpoints: &Endpoints, is_fenced: bool) -> Result<()> {
    let mut target = endpoints.target.connect()?;
    target.silence_event_triggers()?;
    end_read_only_sessions(&mut target)?;
    for fence in Fence::all(&mut target)? {
        fence.remove(&mut target)?;
    }
    if !is_fenced {
        return Ok(());
    }
    let mut source = endpoints.source.connect()?;
    if wait_for_slot(endpoints, &mut source)?.slot.is_some() {
        slot::drop_slot(&mut ReplicationConnection::open(&endpoints.source)?, &endpoints.slot)?;
    }
    slot_owner::remove(&mut source, &endpoints.slot)?;
    // A way back is known by its publication. That of a move would only change the tables that the way back creates.
    let saved = SubscriptionRow::load(&mut target, &endpoints.slot)?;
    if saved
        .is_some_and(|saved| saved.options.part_of.is_some() && saved.options.way_back.is_none())
    {
        Publication { name: endpoints.slot.clone() }.remove(&mut source)?;
    }
    Ok(())
}

/// After a cutover with no fence: says how the source has changed since, if it has and its slot is still there. It
/// reads the slot without using it up.
pub fn change_since_cutover(
    endpoints: &Endpoints,
    saved: &SubscriptionRow,
    target: &mut Connection,
) -> Result<Option<String>> {
    let mut source = endpoints.source.connect()?;
    let info = wait_for_slot(endpoints, &mut source)?;
    if info.slot.is_none() {
        return Ok(None);
    }
    let options = &saved.options;
    let end = source::mark(&mut source)?;
    let published = PublishedTables::read(&mut source, options)?;
    if let Some(accepted) = &options.left_behind {
        let mut found = Leftovers::find(&mut source, &published, options)?.data.into_iter();
        if let Some(leftover) = found.find(|leftover| !accepted.contains(&leftover.kind)) {
            return Ok(Some(format!("only the source has {}", leftover.what)));
        }
    }
    let is_left =
        options.left_behind.iter().flatten().any(|&kind| kind == LeftBehind::LargeObjects);
    if options.moves(LeftBehind::LargeObjects)
        && !is_left
        && are_large_objects_behind(&saved.slot, &mut source, target)?
    {
        return Ok(Some("a large object was written to".into()));
    }
    let records = match saved.has_partial_records {
        true => tables::load_completed(target, &saved.slot, &published.tables)?,
        false => tables::load(target, &saved.slot)?,
    };
    let now = published.by_oid();
    let is_altered = |record: &&TableRecord| {
        now.get(&record.oid()).is_some_and(|table| {
            !table.fingerprint.has_terms_of(&record.source)
                || !table.fingerprint.has_columns_of(&record.source)
        })
    };
    if let Some(record) = records.iter().filter(|record| record.is_published).find(is_altered) {
        return Ok(Some(format!(
            "the columns, partitions or publications of {} have changed",
            record.name
        )));
    }
    let of_log = options.ddl.then(|| capture::publication(&endpoints.slot));
    let request = StreamRequest {
        slot: endpoints.slot.clone(),
        plugin: info.plugin(),
        start: saved.applied_lsn,
        publications: published.publications.iter().cloned().chain(of_log).collect(),
        compression: Compression::default(),
        // With streaming off, every change that comes has committed.
        options: StreamOptions {
            is_all_text: true,
            whole_until: Some(Lsn(u64::MAX)),
            ..StreamOptions::default()
        },
        read_ahead: !options.no_read_ahead,
        enum_hash_via_root: options.enum_hash_via_root,
        next_publication: None,
    };
    first_change(endpoints, &request, end)
}

fn first_change(
    endpoints: &Endpoints,
    request: &StreamRequest,
    end: Lsn,
) -> Result<Option<String>> {
    let replication = ReplicationConnection::open_for_stream(&endpoints.source).join()?;
    let how = (Route::ThisProcess, STREAM_TIMEOUT);
    let feed = Walsender::start(replication, &endpoints.source, request, how, &Metrics::default())?;
    let mut stream = ChangeStream::spawn(feed, request.start, None)?;
    stream.feedback().set_eager(true);
    let mut decoder = Decoder::new();
    let mut table = String::from("a published table");
    loop {
        endpoints.interrupt().check()?;
        match stream.next(TICK)? {
            Some(Event::Position { lsn, .. }) if lsn >= end => return Ok(None),
            Some(Event::Frames { bytes, .. }) => decoder.push(&bytes),
            Some(Event::NeedsOption(option)) => return Err(Error::fatal(option.to_string())),
            _ => {}
        }
        while let Some(message) = decoder.next_message()? {
            match message {
                Message::Relation(relation) => table = TableName::of(&relation).to_string(),
                Message::Change(_) if table.starts_with(&format!("{CAPTURE_SCHEMA}.")) => {
                    return Ok(Some("DDL has run".into()));
                }
                Message::Change(_) => return Ok(Some(format!("{table} was written to"))),
                _ => {}
            }
        }
    }
}

/// After a cutover with no fence, the slot is the only trace of a write that came too late.
pub fn check_unchanged(
    endpoints: &Endpoints,
    saved: &SubscriptionRow,
    target: &mut Connection,
) -> Result<()> {
    const GIVE_UP: &str = "run pgmi drop --source-only, and then pgmi drop --target-only";
    let Endpoints { source, target: target_name, .. } = endpoints;
    let change = change_since_cutover(endpoints, saved, target).map_err(|error| {
        error
            .context(format!("cannot tell whether {source} has changed since the cutover"))
            .extend_hint(format!("To drop all the same, {GIVE_UP}"))
    })?;
    let Some(change) = change else { return Ok(()) };
    Err(Error::stop(
        format!("{source} has changed since the cutover, and {target_name} lacks that: {change}"),
        format!(
            "stop whatever writes there, and carry its changes over by hand. Then, or to give them up, {GIVE_UP}"
        ),
    ))
}

/// Waits until nobody reads the slot.
fn wait_for_slot(endpoints: &Endpoints, source: &mut Connection) -> Result<SourceInfo> {
    let name = &endpoints.slot;
    let info = SourceInfo::read(source, name)?;
    info.check_slot_is_ours(name, None)?;
    let info = slot::wait_for_release(source, name, info, endpoints.interrupt())?;
    match info.slot_reader() {
        None => Ok(info),
        Some(pid) => Err(Error::fatal(format!("process {pid} is still reading slot {name}"))),
    }
}
