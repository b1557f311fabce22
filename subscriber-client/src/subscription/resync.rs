//! Having tables emptied and copied again, as `pgmi resync` asks.

use std::collections::BTreeMap;
use std::sync::Arc;

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::sql::TableName;
use pgmi_core::sql::TargetTable;
use pgmi_core::tables::{CopyMethod, TableRecord};
use rustc_hash::FxHashMap;

use super::handle::SubscriptionHandle;
use super::table_names::find_table;
use crate::copy::check_may_resync;
use crate::pg::Begin;
use crate::preflight::check_slot_owner;
use crate::source::SourceInfo;
use crate::store::{SubscriptionLock, SubscriptionRow, row_counts, tables};
use crate::target::Catalog;
use crate::telemetry::say;

pub fn resync(client: &mut SubscriptionHandle, arguments: &[String], all: bool) -> Result<bool> {
    client.saved().check_may_run()?;
    let slot = client.endpoints().slot.clone();
    let mut source = client.endpoints().source.connect()?;
    let published = client.published(&mut source)?;
    let records = client.tables()?;
    let identity = client.saved().identity.as_str();
    check_slot_owner(&SourceInfo::read(&mut source, &slot)?, &slot, Some(identity))?;
    let map = client.saved().options.map.clone();
    let target = client.target();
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
    let mut catalog = Catalog::new(source.capabilities());
    let named = catalog.find_named(target, followed.keys(), &map)?;
    catalog.load(target, followed.values().filter_map(|record| record.target))?;
    let target_of = |(name, record): (&TableName, &&TableRecord)| {
        record.target.and_then(|oid| catalog.get(oid)).or(named.get(name)).cloned()
    };
    let targets: Vec<Arc<TargetTable>> = followed.iter().filter_map(target_of).collect();
    check_may_resync(&targets, &slot, target)?;
    let mut target = target.begin()?;
    let oids: Vec<SourceOid> = followed.values().map(|record| record.oid()).collect();
    tables::request_copies(&mut target, &slot, &oids, CopyMethod::Reload)?;
    row_counts::forget(
        &mut target,
        &slot,
        &targets.iter().map(|table| table.oid).collect::<Vec<TargetOid>>(),
    )?;
    if starts_over {
        SubscriptionRow::start_over(&mut target, &slot)?;
    }
    target.commit()?;
    client.drain(&mut source)?;
    followed.keys().for_each(|name| say(format!("copied {name} again")));
    Ok(true)
}
