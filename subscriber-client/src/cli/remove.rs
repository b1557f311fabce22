//! `pgmi drop`.

use std::time::{Duration, Instant};

use super::{say, signals};
use crate::cli::arguments::DropArguments;
use crate::model::ddl::Stage;
use crate::model::error::{Error, Result, Side, SqlState};
use crate::model::options::Plugin;
use crate::pg::{Connection, Server};
use crate::schema::execute;
use crate::source::fence::Fence;
use crate::source::{Identity, ReplicationConnection, SourceInfo, capture, slot, slot_owner};
use crate::store::deferred;
use crate::store::{Holder, Origin, Subscription, SubscriptionLock, prepared, queue, schema};
use crate::supervisor::cutover::reverse;

const SLOT_RELEASE: Duration = Duration::from_secs(5);
const SLOT_POLL: Duration = Duration::from_millis(50);

pub fn drop_subscription(arguments: &DropArguments) -> Result<bool> {
    let (name, interrupt) = (&arguments.slot, signals::interrupt()?);
    let server = |side: Side, conninfo: &Option<String>| {
        Server::new(side, conninfo.as_deref().unwrap_or_default(), &interrupt)
    };
    if arguments.source_only {
        drop_slot(&server(Side::Source, &arguments.source)?, name, None)?;
        say("the target was left alone; if it still exists, run pgmi drop --target-only");
        return Ok(true);
    }
    let target = server(Side::Target, &arguments.target)?;
    let lock = SubscriptionLock::try_acquire(&target, name, Holder::Other)
        .map_err(|error| if_gone(error, Side::Target))?
        .ok_or_else(|| {
            Error::stop(format!("a client is still running for slot {name}"), "stop pgmi run first")
        })?;
    let (session, mut target) = lock.open_session(&target, target.connect()?)?;
    session.end_sync_connections(&mut target)?;
    let saved = Subscription::load(&mut target, name)?;
    if arguments.target_only {
        say(
            "the source was left alone; if it still exists, its slot keeps WAL until pgmi drop --source-only",
        );
    } else {
        saved.iter().try_for_each(Subscription::check_not_in_cutover)?;
        let source = server(Side::Source, &arguments.source)?;
        let followed = match saved.as_ref().map(|saved| &saved.origin) {
            Some(Origin::Follows(followed)) => Some(followed.system_id.as_str()),
            _ => None,
        };
        check_is_own(&source, name, saved.as_ref())?;
        drop_slot(&source, name, followed)?;
    }
    match saved {
        Some(saved) => remove_state(&mut target, &saved)?,
        None => say(format!("the target has no state for slot {name}")),
    }
    Ok(true)
}

/// For an error from connecting to this side.
fn if_gone(error: Error, side: Side) -> Error {
    if error.is_interrupted() {
        return error;
    }
    let rest = match side {
        Side::Source => "remove the target's state with: pgmi drop --target-only",
        Side::Target => "free the source's slot with: pgmi drop --source-only",
    };
    error.with_hint(format!("nothing was removed; if the {side} is gone for good, {rest}"))
}

/// Fails if the slot is another target's. Only the state can tell pgmi's slot of pgoutput from a native subscription's.
fn check_is_own(source: &Server, name: &str, saved: Option<&Subscription>) -> Result<()> {
    let mut connection = source.connect().map_err(|error| if_gone(error, Side::Source))?;
    let Some(found) = SourceInfo::read(&mut connection, name)?.slot else { return Ok(()) };
    found.check_owner(name, saved.map(|saved| saved.identity.as_deref())).map_err(|error| {
        error.with_hint(
            "check --slot and --target. pgmi drop --target-only removes only this target's state, \
         and pgmi drop --source-only drops the slot whoever needs it",
        )
    })?;
    if saved.is_some() || found.known_plugin() != Some(Plugin::Pgoutput) {
        return Ok(());
    }
    Err(Error::stop(
        format!(
            "the source's slot {name} uses the plugin pgoutput, and the target has no state for it, so it may be another subscriber's"
        ),
        "check --slot and --target; to drop it all the same, run pgmi drop --source-only",
    ))
}

/// `followed` is the system identifier that the target has recorded.
fn drop_slot(source: &Server, name: &str, followed: Option<&str>) -> Result<()> {
    let mut connection = source.connect().map_err(|error| if_gone(error, Side::Source))?;
    let Some(found) = SourceInfo::read(&mut connection, name)?.slot else {
        say(format!("the source has no slot {name}"));
        return remove_objects(&mut connection, name);
    };
    let mut replication = ReplicationConnection::open(source)?;
    let system_id = Identity::read(&mut replication)?.system_id;
    if followed.is_some_and(|followed| followed != system_id) {
        log::warn!(
            "this source is not the one that the target followed, so its slot {name} is left alone"
        );
        return Ok(());
    }
    found.check_ours(name, None)?;
    let began = Instant::now();
    while let Err(error) = slot::drop_slot(&mut replication, name) {
        if error.sqlstate() != Some(SqlState::OBJECT_IN_USE) || began.elapsed() > SLOT_RELEASE {
            return Err(
                error.hint_for(SqlState::OBJECT_IN_USE, "stop the client that reads the slot")
            );
        }
        source.interrupt.sleep(SLOT_POLL)?;
    }
    say(format!("dropped slot {name} on the source"));
    remove_objects(&mut connection, name)
}

fn remove_objects(source: &mut Connection, name: &str) -> Result<()> {
    slot_owner::remove(source, name)?;
    if reverse::drop_publication(source, name)? {
        say(format!("dropped publication {name} on the source"));
    }
    if Fence::of(name).is_up(source)? == Some(true) {
        say(
            "the source stays read-only, against forgotten writers; pgmi cutover --abort lifts that fence",
        );
    }
    match capture::remove(source, name) {
        Ok(true) => say(format!("removed the capture of DDL for slot {name}")),
        Ok(false) => {}
        // Whoever installed it has to remove it, and the rest need not wait for that.
        Err(error) if error.is_fatal() => log::warn!("{error}"),
        Err(error) => return Err(error),
    }
    Ok(())
}

fn remove_state(target: &mut Connection, saved: &Subscription) -> Result<()> {
    let name = &saved.slot;
    prepared::settle(target, name, &saved.prepared)?;
    for source_oid in deferred::lacking_indexes(target, name)? {
        execute::run(target, name, Stage::DroppedIndex(source_oid)).map_err(|error| {
            error.hint_for(
                SqlState::UNIQUE_VIOLATION,
                "empty that table, whose copy was not finished, and run pgmi drop again",
            )
        })?;
    }
    // No more rows come, so triggers get their true state, if the rest of the schema is there.
    let is_whole = deferred::pending(target, name, Stage::AllCopied)?.is_empty();
    let waiting = deferred::of_schema(target, name)?;
    let last: Vec<i64> =
        waiting.iter().filter(|row| row.is_of(Stage::Cutover)).map(|row| row.id).collect();
    if is_whole {
        execute::run_these(target, name, &last)?;
    }
    if !deferred::pending(target, name, Stage::Cutover)?.is_empty() {
        log::warn!(
            "--copy-schema had not finished, so some indexes or constraints were never created"
        );
    }
    target.execute("RESET synchronous_commit")?;
    schema::remove(target, name)?;
    // Other subscriptions keep the queue's table.
    if schema::has_syncs(target)? {
        queue::truncate_if_empty(target)?;
        queue::vacuum(target)?;
    }
    say(format!("removed the target's state for slot {name}; the tables stay"));
    Ok(())
}
