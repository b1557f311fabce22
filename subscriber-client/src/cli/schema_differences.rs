//! The warnings of `verify` and `cutover` about the two schemas. Targets may differ on purpose, so they
//! stop only a fenced cutover.

use crate::model::ddl::Stage;
use crate::model::error::Result;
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
    let (endpoints, options) = (&client.endpoints, client.subscription.options.schema);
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
    let mut count = 0;
    for subject in [Subject::Database, Subject::Objects] {
        for difference in compare::differences(subject, options, &mut source, &mut target)? {
            let statements = bare(&difference.statements);
            if !waiting.iter().any(|script| script.contains(&statements)) {
                log::warn!(
                    "{}\n  fix: on the target, run: {}",
                    difference.what,
                    difference.statements
                );
                count += 1;
            }
        }
    }
    Ok(count)
}
