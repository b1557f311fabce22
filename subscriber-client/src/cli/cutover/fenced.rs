//! `pgmi cutover --fence`: the slow work first, and then a short pause of the writes.

use super::Completion;
use crate::cli::arguments::Cutover;
use crate::cli::{say, schema_differences, verify};
use crate::model::error::{Error, Result};
use crate::model::interrupt::Interrupt;
use crate::pg::Endpoints;
use crate::source::fence::Fence;
use crate::store::Subscription;
use crate::store::cutover::Phase;
use crate::supervisor::cutover::{self, FencedCutover, Options, Undone, reverse};
use crate::supervisor::stand_in::Client;
use crate::supervisor::verify::Request;

pub fn cutover(client: &mut Client, arguments: &Cutover) -> Result<bool> {
    let options = Options { reverse: arguments.reverse, max_pause: arguments.max_pause };
    let mut cutover = FencedCutover::begin(client, options)?;
    let handover = prepare(client, &mut cutover, arguments).and_then(|()| cutover.hand_over());
    let handover = match handover {
        Ok(handover) => handover,
        Err(error) => return undo(client, cutover, error, arguments),
    };
    say(format!(
        "drained: the target has all that the source committed before {}",
        handover.drained
    ));
    say(format!("copied {} sequence(s)", handover.sequences.count));
    say(format!("writes were paused for {:.3} s", handover.pause.as_secs_f64()));
    conclude(&client.endpoints, arguments.reverse)
}

fn prepare(client: &mut Client, cutover: &mut FencedCutover, arguments: &Cutover) -> Result<()> {
    if cutover.is_resumed {
        log::info!("an earlier cutover has left the fence up, so this one goes on from there");
        return cutover.prepare(client);
    }
    let mut source = client.endpoints.source.connect()?;
    client.drain(&mut source)?;
    let mut completion = Completion::begin(client)?;
    if !completion.has_keys {
        return Err(Error::fatal(Completion::LACKS_KEY));
    }
    // The schemas are compared on both sides of the slow work: to fail early, and since DDL may run meanwhile.
    check_schemas(client, arguments)?;
    completion.copy_sequences(&mut source)?;
    let mut request = Request { tables: None, repairs: false, jobs: arguments.jobs.into() };
    if !arguments.no_verify {
        check_rows(client, &request)?;
    }
    completion.refresh_views(&mut source)?;
    let doubtful = cutover.relist(client, !arguments.no_verify)?;
    if !doubtful.is_empty() {
        log::info!(
            "the stream may not have carried all rows of {} table(s), so those are compared",
            doubtful.len()
        );
        request.tables = Some(doubtful);
        check_rows(client, &request)?;
    }
    check_schemas(client, arguments)?;
    completion.list_leftovers(&mut source, &cutover.published)?;
    cutover.prepare(client)
}

fn check_rows(client: &mut Client, request: &Request) -> Result<()> {
    if verify::compare_rows(client, request)? {
        Ok(())
    } else {
        Err(Error::fatal("the tables differ"))
    }
}

fn check_schemas(client: &mut Client, arguments: &Cutover) -> Result<()> {
    if arguments.ignore_schema {
        return Ok(());
    }
    match schema_differences::warn_of_each(client)? {
        0 => Ok(()),
        count => Err(Error::stop(
            format!("the schemas differ in {count} place(s)"),
            "run the statements above, or accept the differences with --ignore-schema",
        )),
    }
}

fn undo(
    client: &mut Client,
    cutover: FencedCutover,
    error: Error,
    arguments: &Cutover,
) -> Result<bool> {
    let outcome = match cutover.undo() {
        Ok(Undone::Fence) => "the fence is lifted, and the source takes writes again".to_owned(),
        Ok(_) => "writes on the source were not blocked".to_owned(),
        // Only the answer to its last transaction was lost.
        Err(_) if has_finished(&client.endpoints) => {
            return conclude(&client.endpoints, arguments.reverse);
        }
        Err(failure) => {
            log::error!("{failure}");
            "the fence may still be up; run the command again, or pgmi cutover --abort".to_owned()
        }
    };
    log::error!("{error}");
    log::error!("cutover is not complete: {outcome}");
    Ok(false)
}

fn has_finished(endpoints: &Endpoints) -> bool {
    let target = endpoints.target.interrupted_by(&Interrupt::default()).connect();
    let saved = target.and_then(|mut target| Subscription::require(&mut target, &endpoints.slot));
    saved.is_ok_and(|saved| saved.cutover == Some(Phase::Finished))
}

/// For a cutover that has already finished.
pub fn repeat(client: &mut Client, arguments: &Cutover) -> Result<bool> {
    let has_reverse =
        reverse::has_publication(&mut client.target, &reverse::name(&client.endpoints.slot))?;
    if arguments.reverse && !has_reverse {
        return Err(Error::stop(
            "the cutover has already finished, and the target's writes since then were not kept for a way back",
            "to go back, replicate from the target into a new, empty database",
        ));
    }
    if Fence::is_any_up(&mut client.target)? {
        return Err(Error::stop(
            "a later cutover has moved the application off the target again",
            "remove this subscription with pgmi drop",
        ));
    }
    conclude(&client.endpoints, has_reverse)
}

fn conclude(endpoints: &Endpoints, has_reverse: bool) -> Result<bool> {
    say("cutover complete: point the application at the target; the source stays read-only");
    if has_reverse {
        let name = reverse::name(&endpoints.slot);
        say(format!(
            "slot {name} keeps WAL on the target until it is read; with --source and --target swapped:"
        ));
        say(format!(
            "  to keep the old server in step: pgmi run --slot {name} --publication {name} --no-copy"
        ));
        say(format!("  to roll back:                   pgmi cutover --fence --slot {name}"));
    }
    if let Err(error) = cutover::clean_up(endpoints) {
        log::warn!(
            "{}",
            error.context("could not clean up").with_hint("free the source's slot with pgmi drop")
        );
    }
    Ok(true)
}
