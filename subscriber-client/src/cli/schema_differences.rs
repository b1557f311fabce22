//! How the two schemas differ, for `verify` and `cutover`.

use crate::model::ddl::Stage;
use crate::model::error::Result;
use crate::model::options::SubscriptionOptions;
use crate::model::sql::TableName;
use crate::schema::compare::{self, Difference, Subject};
use crate::store::deferred;
use crate::supervisor::stand_in::Client;

/// DDL that is on its way to the target is no difference, so the schemas are read up to this often.
const READINGS: usize = 3;

/// Logs each difference. Returns those that make the target wrong: where pgmi keeps the schema, all but the objects
/// that only the target has. Any other target may differ on purpose.
pub fn check(client: &mut Client) -> Result<Vec<String>> {
    let is_kept = client.subscription.options.copy_schema || client.subscription.options.ddl;
    let counts = |difference: &&Difference| is_kept && !difference.is_only_on_target;
    let mut found = read(client);
    for _ in 1..READINGS {
        if !found.as_ref().is_ok_and(|found| found.iter().any(|difference| counts(&difference))) {
            break;
        }
        client.drain(&mut client.endpoints.source.connect()?)?;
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

/// Returns how many there are.
pub fn warn_of_each(client: &mut Client) -> Result<usize> {
    let differences = read(client)?;
    warn(&differences);
    Ok(differences.len())
}

fn warn(differences: &[Difference]) {
    for Difference { what, statements, .. } in differences {
        log::warn!("{what}\n  fix: on the target, run: {statements}");
    }
}

fn read(client: &mut Client) -> Result<Vec<Difference>> {
    let (endpoints, SubscriptionOptions { schema, map, .. }) =
        (&client.endpoints, &client.subscription.options);
    let (mut source, mut target) = (endpoints.source.connect()?, endpoints.target.connect()?);
    target.silence_event_triggers()?;
    // What waits for the cutover is as it should be, and mending it now would do harm.
    let bare = |sql: &str| sql.replace(|c: char| c.is_whitespace() || "'()".contains(c), "");
    let waiting = deferred::of_schema(&mut target, &endpoints.slot)?;
    let waiting: Vec<String> = waiting
        .iter()
        .filter(|row| row.is_of(Stage::Cutover))
        .map(|row| bare(&row.script.sql))
        .collect();
    let mut differences = Vec::new();
    if map.is_empty() {
        for subject in [Subject::Database, Subject::Objects] {
            differences.extend(compare::differences(subject, *schema, &mut source, &mut target)?);
        }
    } else {
        let published = client.published(&mut source)?;
        let tables: Vec<&TableName> = published.tables.iter().map(|table| &table.name).collect();
        differences = compare::differences_of_mapped(&tables, map, &mut source, &mut target)?;
    }
    differences.retain(|difference| {
        let statements = bare(&difference.statements);
        !waiting.iter().any(|script| script.contains(&statements))
    });
    Ok(differences)
}
