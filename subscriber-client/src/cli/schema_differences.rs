//! The warnings of `verify` and `cutover` about the two schemas. Targets may differ on purpose, so they
//! stop only a fenced cutover.

use crate::model::ddl::Stage;
use crate::model::error::Result;
use crate::model::options::SubscriptionOptions;
use crate::model::sql::TableName;
use crate::schema::compare::Difference;
use crate::schema::compare::{self, Subject};
use crate::store::deferred;
use crate::supervisor::stand_in::Client;

pub fn warn(client: &mut Client) -> Result<()> {
    match warn_of_each(client) {
        Ok(0) => log::info!("the schemas are equal"),
        Ok(count) => log::warn!("the schemas differ in {count} place(s)"),
        Err(error) if error.is_interrupted() => return Err(error),
        Err(error) => log::warn!("the schemas could not be compared: {error}"),
    }
    Ok(())
}

/// Returns how many there are.
pub fn warn_of_each(client: &mut Client) -> Result<usize> {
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
    for Difference { what, statements, .. } in &differences {
        log::warn!("{what}\n  fix: on the target, run: {statements}");
    }
    Ok(differences.len())
}
