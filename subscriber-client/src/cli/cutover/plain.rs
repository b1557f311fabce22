//! A cutover after the DBA has stopped the writes. Replication goes on, so it can be a rehearsal.

use super::Completion;
use crate::cli::arguments::Cutover;
use crate::cli::{say, schema_differences, verify};
use crate::model::ddl::Stage;
use crate::model::error::Result;
use crate::schema::execute;
use crate::store::cutover;
use crate::supervisor::stand_in::Client;
use crate::supervisor::verify::Request;

pub fn cutover(client: &mut Client, arguments: &Cutover) -> Result<bool> {
    client.subscription.check_not_in_cutover()?;
    let (mut source, slot) = (client.endpoints.source.connect()?, client.endpoints.slot.clone());
    let drained = client.drain(&mut source)?;
    say(format!("drained: the target has all that the source committed before {drained}"));
    let mut completion = Completion::begin(client)?;
    say(format!("copied {} sequence(s)", completion.copy_sequences(&mut source)?));
    completion.refresh_views(&mut source)?;
    let request = Request { tables: None, repairs: false, jobs: arguments.jobs.into() };
    let is_equal = arguments.no_verify || verify::compare_rows(client, &request)?;
    let published = client.published(&mut source)?;
    completion.list_leftovers(&mut source, &published)?;

    client.drain(&mut source)?;
    let last_change = client.state()?.last_change_lsn;
    let failure = if let Some(last_change) = last_change.filter(|&lsn| lsn > drained) {
        Some(format!(
            "a published table changed on the source at {last_change}, after the drain point; \
             stop all writes there, then run pgmi cutover again"
        ))
    } else if !is_equal {
        Some("the tables differ".to_owned())
    } else if !completion.has_keys {
        Some(Completion::LACKS_KEY.to_owned())
    } else if !execute::run(&mut completion.target, &slot, Stage::Cutover)? {
        Some("a trigger or a constraint could not be put in place; correct the cause, and run pgmi cutover again".to_owned())
    } else {
        None
    };
    if !arguments.ignore_schema {
        schema_differences::check(client)?;
    }
    if let Some(failure) = failure {
        log::error!("cutover is not complete: {failure}");
        return Ok(false);
    }
    cutover::set_complete(&mut completion.target, &slot, drained)?;
    say(
        "cutover complete: point the application at the target, then free the source's slot with pgmi drop",
    );
    Ok(true)
}
