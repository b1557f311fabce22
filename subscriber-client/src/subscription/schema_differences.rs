//! How the two schemas differ, for `verify` and `cutover`.

use std::collections::BTreeSet;

use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::Result;
use pgmi_core::model::name_map::NameMap;
use pgmi_core::model::options::{SchemaOptions, SubscriptionOptions};
use pgmi_core::model::sql::TableName;

use super::handle::SubscriptionHandle;
use crate::pg::Connection;
use crate::schema::compare::{self, Difference, Subject};
use crate::source::PublishedTables;
use crate::store::deferred;

/// DDL that is on its way to the target is no difference, so the schemas are read up to this often.
const READINGS: usize = 3;

/// Logs each difference. Returns those that make the target wrong: where pgmi keeps the schema, all but the objects
/// that only the target has. Any other target may differ on purpose.
pub fn check(client: &mut SubscriptionHandle) -> Result<Vec<String>> {
    let is_kept = client.saved().options.copy_schema || client.saved().options.ddl;
    let counts = |difference: &&Difference| is_kept && !difference.is_only_on_target;
    let mut found = read(client);
    for _ in 1..READINGS {
        if !found.as_ref().is_ok_and(|found| found.iter().any(|difference| counts(&difference))) {
            break;
        }
        client.drain(&mut client.endpoints().source.connect()?)?;
        found = read(client);
    }
    let differences = match found {
        Ok(differences) => differences,
        Err(error) if error.is_interrupted() => return Err(error),
        Err(error) => {
            let what = format!("the schemas could not be compared: {error}");
            log::warn!("{what}");
            return Ok(is_kept.then_some(what).into_iter().collect());
        }
    };
    warn(&differences);
    match differences.len() {
        0 => log::info!("the schemas are equal"),
        count => log::warn!("the schemas differ in {count} place(s)"),
    }
    Ok(differences.iter().filter(counts).map(|difference| difference.what.clone()).collect())
}

/// Logs those that stop a cutover, and returns how many there are. On a way back, an object that only the new server
/// has stops nothing, and is named if `is_last`.
pub fn count_for_cutover(client: &mut SubscriptionHandle, is_last: bool) -> Result<usize> {
    let is_way_back = client.saved().options.schema.is_way_back;
    let (separate, others): (Vec<Difference>, Vec<Difference>) =
        read(client)?.into_iter().partition(|difference| is_way_back && difference.is_separate);
    if is_last || !others.is_empty() {
        warn(&separate);
    }
    warn(&others);
    if is_last && separate.is_empty() && others.is_empty() {
        log::info!("the schemas are equal");
    }
    Ok(others.len())
}

/// The differences that there are now, in the words in which a rollback would find them.
pub fn for_way_back(
    client: &SubscriptionHandle,
    published: &PublishedTables,
) -> Result<BTreeSet<String>> {
    let SubscriptionOptions { schema, map, .. } = &client.saved().options;
    let names: Vec<TableName> =
        published.tables.iter().map(|table| map.apply(&table.name).into_owned()).collect();
    let map = map.inverse(published.tables.iter().map(|table| &table.name));
    let options = SchemaOptions { is_way_back: !schema.is_way_back, ..*schema };
    let mut old = client.endpoints().source.connect()?;
    let mut new = client.endpoints().target.connect()?;
    old.silence_event_triggers()?;
    let found = between((&mut new, &mut old), options, &map, &names)?;
    Ok(found.into_iter().map(|difference| difference.what).collect())
}

/// `tables` are the published ones, which matter only under a map.
fn between(
    (source, target): (&mut Connection, &mut Connection),
    options: SchemaOptions,
    map: &NameMap,
    tables: &[TableName],
) -> Result<Vec<Difference>> {
    if !map.is_empty() {
        return compare::differences_of_mapped(&Vec::from_iter(tables), map, source, target);
    }
    let mut differences = compare::differences(Subject::Database, options, source, target)?;
    differences.extend(compare::differences(Subject::Objects, options, source, target)?);
    Ok(differences)
}

fn warn(differences: &[Difference]) {
    for Difference { what, statements, .. } in differences {
        log::warn!("{what}\n  fix: on the target, run: {statements}");
    }
}

fn read(client: &mut SubscriptionHandle) -> Result<Vec<Difference>> {
    let (endpoints, SubscriptionOptions { schema, map, way_back, .. }) =
        (client.endpoints(), &client.saved().options);
    let mut source = endpoints.source.connect()?;
    let mut target = endpoints.target.connect()?;
    target.silence_event_triggers()?;
    // What waits for the cutover is as it should be, and mending it now would do harm.
    let bare = |sql: &str| {
        sql.replace(" ONLY ", " ").replace(|c: char| c.is_whitespace() || "'()".contains(c), "")
    };
    let waiting = deferred::of_schema(&mut target, &endpoints.slot)?;
    let waiting: Vec<String> = waiting
        .iter()
        .filter(|row| row.is_of(Stage::Cutover))
        .map(|row| bare(&row.script.sql))
        .collect();
    let mut tables = Vec::new();
    if !map.is_empty() {
        tables.extend(client.published(&mut source)?.tables.iter().map(|table| table.name.clone()));
    }
    let mut differences = between((&mut source, &mut target), *schema, map, &tables)?;
    differences.retain(|difference| {
        let statements = bare(&difference.statements);
        !waiting.iter().any(|script| script.contains(&statements))
            && way_back
                .as_ref()
                .is_none_or(|way_back| !way_back.differences.contains(&difference.what))
    });
    Ok(differences)
}
