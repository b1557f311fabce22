//! `pgmi resync` and `pgmi skip`.

use pgmi_wire::Lsn;
use pgmi_wire::internal::parse_qualified_names;

use super::say;
use crate::model::error::{Error, Result};
use crate::model::sql::{self, TableName};
use crate::pg::Endpoints;
use crate::store::{Subscription, SubscriptionLock, tables};
use crate::supervisor::stand_in::Client;
use crate::target::{Catalog, NotValid};

pub fn resync(client: &mut Client, arguments: &[String], all: bool) -> Result<bool> {
    let (slot, mut source) = (client.endpoints.slot.clone(), client.endpoints.source.connect()?);
    let published = client.list(&mut source)?;
    let known = client.tables()?;
    let followed: Vec<TableName> = (known.into_iter().map(|table| table.name))
        .filter(|name| published.tables.iter().any(|listed| listed.name == *name))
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
    let mut catalog = Catalog::new(source.major_version());
    catalog.load(&mut client.target, &names)?;
    for table in names.iter().filter_map(|name| catalog.get(name)) {
        NotValid::check_reloadable(table, &mut client.target)?;
    }
    let starts_over = all && !SubscriptionLock::is_held_by_anyone(&mut client.target, &slot)?;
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

pub fn skip(endpoints: &Endpoints, lsn: Lsn) -> Result<bool> {
    let mut target = endpoints.target.connect()?;
    let position = Subscription::require(&mut target, &endpoints.slot)?.lsn;
    if lsn < position {
        return Err(Error::stop(
            format!("the target is already past {lsn}, at {position}"),
            "give the commit LSN from the last error, which pgmi status shows",
        ));
    }
    Subscription::set(&mut target, &endpoints.slot, &format!("skip_lsn = '{lsn}'"))?;
    say(format!(
        "pgmi run will pass over the transaction at commit LSN {lsn}; none of its changes will reach the target"
    ));
    Ok(true)
}
