//! How the two schemas differ, for `verify` and `cutover`.

use std::collections::BTreeSet;

use pgmi_core::model::error::Result;
use pgmi_core::model::options::{SchemaOptions, SubscriptionOptions};
use pgmi_core::model::sql::TableName;

use super::handle::SubscriptionHandle;
use super::unexpected_differences::{between, correct, unexpected};
use crate::schema::compare::Difference;
use crate::schema::server::ServerComparison;
use crate::source::PublishedTables;

/// DDL that is on its way to the target is no difference, so the schemas are read up to this often.
const READINGS: usize = 3;

/// Logs each difference. Returns those that make the target wrong: where pgmi keeps the schema, nearly all but the objects
/// that only the target has. Any other target may differ on purpose.
pub fn check(client: &mut SubscriptionHandle) -> Result<Vec<String>> {
    let is_kept = client.saved().options.keeps_schema();
    let counts = |difference: &&Difference| is_kept && difference.makes_target_wrong();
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
pub fn count_for_cutover(
    client: &mut SubscriptionHandle,
    is_last: bool,
    is_dry_run: bool,
) -> Result<usize> {
    let options = &client.saved().options;
    let is_way_back = options.schema.is_way_back;
    let keeps_schema = options.keeps_schema();
    let mut found = Vec::new();
    for difference in read(client)? {
        let is_carried = keeps_schema
            && difference.is_cluster_mark()
            && (is_dry_run || correct(&difference, &mut client.endpoints().target.connect()?)?);
        found.extend((!is_carried).then_some(difference));
    }
    let (separate, others): (Vec<Difference>, Vec<Difference>) =
        found.into_iter().partition(|difference| is_way_back && difference.is_separate);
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
    let SubscriptionOptions { schema, map, exclusions, .. } = &client.saved().options;
    let names: Vec<TableName> =
        published.tables.iter().map(|table| map.apply(&table.name).into_owned()).collect();
    let map = map.inverse(published.tables.iter().map(|table| &table.name));
    let options = SchemaOptions { is_way_back: !schema.is_way_back, ..*schema };
    let mut old = client.endpoints().source.connect()?;
    let mut new = client.endpoints().target.connect()?;
    old.silence_event_triggers()?;
    let found = between((&mut new, &mut old), options, (&map, exclusions), &names)?;
    let of_servers = ServerComparison::of(&client.saved().options, &mut new, &mut old)?.differences;
    let of_servers = of_servers.into_iter().map(|difference| difference.what);
    Ok(found.into_iter().map(|difference| difference.what).chain(of_servers).collect())
}

fn warn(differences: &[Difference]) {
    for Difference { what, statements, is_only_on_target, .. } in differences {
        // pgmi cannot tell an object that the source has dropped from one that the user has made on the target.
        let choice = match is_only_on_target {
            true => {
                "if it is your own, keep it, and give a cutover --ignore-schema\n  or, if the source has dropped it, "
            }
            false => "",
        };
        log::warn!("{what}\n  fix: {choice}on the target, run: {statements}");
    }
}

fn read(client: &mut SubscriptionHandle) -> Result<Vec<Difference>> {
    let endpoints = client.endpoints();
    let options = &client.saved().options;
    let mut source = endpoints.source.connect()?;
    let mut tables = Vec::new();
    if !options.map.is_empty() {
        tables.extend(client.published(&mut source)?.tables.iter().map(|table| table.name.clone()));
    }
    unexpected((&mut source, &mut endpoints.target.connect()?), &endpoints.slot, options, &tables)
}
