//! `pgmi resync`, `pgmi skip` and `pgmi drop`.

use std::time::{Duration, Instant};

use pgmi_wire::Lsn;
use pgmi_wire::internal::parse_qualified_names;

use super::client::Client;
use super::say;
use crate::error::{Error, Result, sqlstate};
use crate::settings::Pair;
use crate::source::{Identity, Survey, slot};
use crate::sql::{self, TableName};
use crate::state::deferred::{self, Stage};
use crate::state::{Lease, Subscription, prepared, schema, tables};

const SLOT_RELEASE: Duration = Duration::from_secs(5);
const SLOT_POLL: Duration = Duration::from_millis(50);

pub fn resync(client: &mut Client, arguments: &[String], all: bool) -> Result<bool> {
    let (slot, mut source) = (client.pair.slot.clone(), client.pair.source.connect()?);
    let listing = client.list(&mut source)?;
    let known = client.tables()?;
    let followed: Vec<TableName> = (known.into_iter().map(|table| table.name))
        .filter(|name| listing.tables.iter().any(|listed| listed.name == *name))
        .collect();
    let names = match all {
        true => followed,
        false => arguments
            .iter()
            .map(|argument| find_table(argument, &followed))
            .collect::<Result<_>>()?,
    };
    if let Some(name) = tables::shared(&mut client.target, &slot, &names)?.first() {
        return Err(Error::Stop(format!(
            "{name} cannot be emptied for a new copy: another subscription also fills it"
        )));
    }
    let starts_over = all && !Lease::is_held_by_anyone(&mut client.target, &slot)?;
    client.target.execute("BEGIN")?;
    tables::mark_stale(&mut client.target, &slot, &names)?;
    if starts_over {
        Subscription::set(&mut client.target, &slot, "system_id = NULL, skip_lsn = NULL")?;
    }
    client.target.execute("COMMIT")?;
    client.drain(&mut source)?;
    names.iter().for_each(|name| say(format!("copied {name} again")));
    Ok(true)
}

/// A name as in SQL, or exactly as it is stored. The schema may be left out if that is unambiguous.
fn find_table(argument: &str, followed: &[TableName]) -> Result<TableName> {
    let parsed = parse_qualified_names(argument).unwrap_or_default();
    let as_in_sql = |table: &&TableName| matches!(parsed.as_slice(), [(schema, name)] if *name == table.name && schema.as_ref().is_none_or(|s| *s == table.schema));
    let as_stored = |table: &&TableName| {
        argument == table.name || argument == format!("{}.{}", table.schema, table.name)
    };
    let mut found: Vec<&TableName> = followed.iter().filter(as_in_sql).collect();
    if found.is_empty() {
        found.extend(followed.iter().filter(as_stored));
    }
    match found.as_slice() {
        [table] => Ok((*table).clone()),
        [] => Err(Error::stop(
            format!("the subscription follows no table {argument}"),
            "pgmi status lists its tables",
        )),
        _ => Err(Error::stop(
            format!("{argument} could be any of {}", sql::list(found)),
            "name its schema too",
        )),
    }
}

pub fn skip(pair: &Pair, lsn: Lsn) -> Result<bool> {
    let mut target = pair.target.connect()?;
    let position = Subscription::require(&mut target, &pair.slot)?.lsn;
    if lsn < position {
        return Err(Error::stop(
            format!("the target is already past {lsn}, at {position}"),
            "give the commit LSN from the last error, which pgmi status shows",
        ));
    }
    Subscription::set(&mut target, &pair.slot, &format!("skip_lsn = '{lsn}'"))?;
    say(format!(
        "pgmi run will pass over the transaction at commit LSN {lsn}; none of its changes will reach the target"
    ));
    Ok(true)
}

pub fn drop_subscription(pair: &Pair) -> Result<bool> {
    let name = &pair.slot;
    let lease = Lease::try_acquire(&pair.target, name)?.ok_or_else(|| {
        Error::stop(format!("a client is still running for slot {name}"), "stop pgmi run first")
    })?;
    let (_, mut target) = lease.open_session(&pair.target)?;
    let saved = Subscription::load(&mut target, name)?;
    let mut source = pair.source.connect_for_replication()?;
    let system_id = Identity::read(&mut source)?.system_id;
    match Survey::read(&mut source, name)?.slot {
        Some(_)
            if saved
                .as_ref()
                .and_then(|saved| saved.system_id.as_ref())
                .is_some_and(|id| *id != system_id) =>
        {
            log::warn!(
                "this source is not the one that the target followed, so its slot {name} is left alone"
            );
        }
        Some(found) => {
            found.check_ours(name)?;
            let began = Instant::now();
            while let Err(error) = slot::drop_slot(&mut source, name) {
                if error.sqlstate() != sqlstate::OBJECT_IN_USE || began.elapsed() > SLOT_RELEASE {
                    return Err(error
                        .fix_for(sqlstate::OBJECT_IN_USE, "stop the client that reads the slot"));
                }
                pair.interrupt().sleep(SLOT_POLL)?;
            }
            say(format!("dropped slot {name} on the source"));
        }
        None => say(format!("the source has no slot {name}")),
    }
    let Some(saved) = saved else {
        say(format!("the target has no state for slot {name}"));
        return Ok(true);
    };
    prepared::settle(&mut target, name, &saved.prepared)?;
    for source_oid in deferred::lacking_indexes(&mut target, name)? {
        deferred::rebuild_indexes(&mut target, name, source_oid).map_err(|error| {
            error.fix_for(
                sqlstate::UNIQUE_VIOLATION,
                "empty that table, whose copy was not finished, and run pgmi drop again",
            )
        })?;
    }
    if !deferred::pending(&mut target, name, Stage::CaughtUp)?.is_empty() {
        log::warn!(
            "--copy-schema had not finished, so some indexes or constraints were never created"
        );
    }
    target.execute("RESET synchronous_commit")?;
    schema::remove(&mut target, name)?;
    say(format!("removed the target's state for slot {name}; the tables stay"));
    Ok(true)
}
