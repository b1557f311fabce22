//! `pgmi resync` and `pgmi skip`.

use std::collections::BTreeMap;
use std::sync::Arc;

use pgmi_wire::Lsn;
use pgmi_wire::internal::parse_qualified_names;
use rustc_hash::FxHashMap;

use super::say;
use crate::model::error::{Error, Result};
use crate::model::gap::Gap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql::{self, TableName};
use crate::model::table::{CopyMethod, TableRecord};
use crate::pg::Endpoints;
use crate::source::SourceInfo;
use crate::store::{Holder, Subscription, SubscriptionLock, notes, queue, row_counts, tables};
use crate::supervisor::check_slot_owner;
use crate::supervisor::stand_in::Client;
use crate::tablesync::check_may_resync;
use crate::target::{Catalog, TargetTable};

pub fn resync(client: &mut Client, arguments: &[String], all: bool) -> Result<bool> {
    client.subscription.check_may_run()?;
    let (slot, mut source) = (client.endpoints.slot.clone(), client.endpoints.source.connect()?);
    let (published, records) = (client.published(&mut source)?, client.tables()?);
    let identity = client.subscription.identity.as_deref();
    check_slot_owner(&SourceInfo::read(&mut source, &slot)?, &slot, Some(identity))?;
    let target = &mut client.target;
    let starts_over = all && !SubscriptionLock::is_held_by_anyone(target, &slot)?;
    // A table that was replaced, or is on a new source, is known only by its name.
    let by_oid: FxHashMap<SourceOid, &TableRecord> =
        records.iter().map(|record| (record.oid(), record)).collect();
    let listed = published.by_oid();
    let mut by_name: Vec<&TableRecord> = records
        .iter()
        .filter(|record| starts_over || !listed.contains_key(&record.oid()))
        .collect();
    by_name.sort_by_key(|record| record.is_published);
    let by_name: FxHashMap<&TableName, &TableRecord> =
        by_name.into_iter().map(|record| (&record.name, record)).collect();
    let mut followed: BTreeMap<TableName, &TableRecord> = BTreeMap::new();
    for table in &published.tables {
        let record = by_oid.get(&table.oid()).filter(|_| !starts_over).or(by_name.get(&table.name));
        followed.extend(record.map(|&record| (table.name.clone(), record)));
    }
    if !all {
        let names: Vec<TableName> = followed.keys().cloned().collect();
        let wanted: Vec<TableName> =
            arguments.iter().map(|argument| find_table(argument, &names)).collect::<Result<_>>()?;
        followed.retain(|name, _| wanted.contains(name));
    }
    let mut catalog = Catalog::new(source.major_version());
    let named = catalog.find_named(target, followed.keys(), &client.subscription.options.map)?;
    catalog.load(target, followed.values().filter_map(|record| record.target))?;
    let target_of = |(name, record): (&TableName, &&TableRecord)| {
        record.target.and_then(|oid| catalog.get(oid)).or(named.get(name)).cloned()
    };
    let targets: Vec<Arc<TargetTable>> = followed.iter().filter_map(target_of).collect();
    check_may_resync(&targets, &slot, target)?;
    let mut target = target.begin()?;
    let oids: Vec<SourceOid> = followed.values().map(|record| record.oid()).collect();
    tables::mark_stale(&mut target, &slot, &oids, CopyMethod::Reload)?;
    row_counts::forget(
        &mut target,
        &slot,
        &targets.iter().map(|table| table.oid).collect::<Vec<TargetOid>>(),
    )?;
    if starts_over {
        Subscription::start_over(&mut target, &slot)?;
    }
    target.commit()?;
    client.drain(&mut source)?;
    followed.keys().for_each(|name| say(format!("copied {name} again")));
    Ok(true)
}

/// A name as in SQL, or exactly as it is stored. The schema may be left out if that is unambiguous.
pub fn find_table(argument: &str, followed: &[TableName]) -> Result<TableName> {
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

pub fn skip(endpoints: &Endpoints, lsn: Lsn) -> Result<bool> {
    let mut target = endpoints.target.connect()?;
    let position = Subscription::require_current(&mut target, &endpoints.slot)?.applied_lsn;
    let is_queued = queue::spans(&mut target, &endpoints.slot, lsn)?;
    if lsn < position && !is_queued {
        return Err(Error::stop(
            format!("the target is already past {lsn}, at {position}"),
            "give the commit LSN from the last error, which pgmi status shows",
        ));
    }
    Subscription::request_skip(&mut target, &endpoints.slot, lsn)?;
    let changes = if lsn < position { "the changes that wait in the queue" } else { "its changes" };
    say(format!(
        "pgmi run will pass over the transaction at commit LSN {lsn}; none of {changes} will reach the target"
    ));
    Ok(true)
}

/// For tables at which the client has stopped, because it may not replace their rows unasked.
pub fn skip_gaps(endpoints: &Endpoints, arguments: &[String]) -> Result<bool> {
    let (slot, mut target) = (&endpoints.slot, endpoints.target.connect()?);
    Subscription::require_current(&mut target, slot)?;
    let _lock = SubscriptionLock::try_acquire(&endpoints.target, slot, Holder::Other)?.ok_or_else(
        || Error::stop(format!("a client is still running for slot {slot}"), "stop pgmi run first"),
    )?;
    let mut records = tables::load(&mut target, slot)?;
    records.retain(|record| record.is_published);
    let names: Vec<TableName> = records.iter().map(|record| record.name.clone()).collect();
    let wanted: Vec<TableName> =
        arguments.iter().map(|argument| find_table(argument, &names)).collect::<Result<_>>()?;
    let (mut target, mut lines) = (target.begin()?, Vec::new());
    for record in records.iter().filter(|record| wanted.contains(&record.name)) {
        let (name, oids) = (&record.name, &[record.oid()]);
        let gap = record
            .state
            .copy_method()
            .map_or(record.state.possible_gap(), CopyMethod::gap)
            .ok_or_else(|| {
            Error::stop(
                format!("{name} has no gap to pass over"),
                "name a table of the last error, which pgmi status shows",
            )
        })?;
        // Changes wait in the queue for a copy that has begun, so that copy has to end.
        if record.is_syncing()
            || matches!(gap, Gap::CopyRestarted | Gap::RepairRequested | Gap::ExtraRowsKept)
        {
            tables::mark_streaming(&mut target, slot, record.oid())?;
            tables::mark_stale(&mut target, slot, oids, CopyMethod::InPlace(Gap::ExtraRowsKept))?;
            lines.push(format!(
                "pgmi run will copy {name} again, and keep the rows that the source lacks"
            ));
        } else {
            tables::mark_streaming(&mut target, slot, record.oid())?;
            target.execute(notes::set(
                slot,
                oids,
                &format!("{gap}, and may lack changes from then"),
            ))?;
            lines.push(format!("pgmi run will go on with the rows of {name} as they are"));
        }
    }
    target.commit()?;
    lines.into_iter().for_each(say);
    Ok(true)
}

pub fn skip_statement(endpoints: &Endpoints, lsn: Lsn, number: u32) -> Result<bool> {
    let mut target = endpoints.target.connect()?;
    let saved = Subscription::require_current(&mut target, &endpoints.slot)?;
    if !saved.options.ddl || lsn < saved.applied_lsn {
        return Err(Error::stop(
            format!("no DDL statement waits at {lsn}; the target is at {}", saved.applied_lsn),
            "give the commit LSN and the number from the last error, which pgmi status shows",
        ));
    }
    Subscription::request_skip_of_statement(&mut target, &endpoints.slot, lsn, number)?;
    say(format!(
        "pgmi run will pass over DDL statement {number} at commit LSN {lsn}, and apply the rest of that transaction"
    ));
    Ok(true)
}
