//! `pgmi cutover` and `pgmi rollback`: the last step of a migration, and the same step the other way.

use indicatif::MultiProgress;
use pgmi_core::model::error::{Error, Result};

use super::arguments::{CutoverArguments, Handover, Rollback};
use crate::cutover::undo::{self, Undone};
use crate::cutover::{CutoverOptions, CutoverRun, Rival, afterwards};
use crate::pg::Endpoints;
use crate::store::{SubscriptionRow, reverse};
use crate::telemetry::{say, say_servers};
use pgmi_core::model::server_difference::Accepted;

pub fn cutover(
    endpoints: Endpoints,
    arguments: &CutoverArguments,
    terminal: &MultiProgress,
) -> Result<bool> {
    let handover = &arguments.handover;
    if handover.abort {
        return abort(&endpoints, handover);
    }
    let options = CutoverOptions {
        is_fenced: !arguments.no_fence,
        reverse: arguments.reverse,
        ..options_of(handover)
    };
    CutoverRun::new("cutover", endpoints, options, handover.hooks.hooks(), terminal)?.run()
}

pub fn rollback(
    endpoints: Endpoints,
    arguments: &Rollback,
    terminal: &MultiProgress,
) -> Result<bool> {
    let handover = &arguments.handover;
    let back = endpoints.swapped(reverse::name(&endpoints.slot));
    let forward = SubscriptionRow::load(&mut endpoints.target.connect()?, &endpoints.slot)?;
    if let Some(forward) = forward.filter(|forward| !forward.is_finished()) {
        forward.check_not_in_cutover()?;
        return Err(Error::stop(
            format!(
                "no cutover has finished for slot {}, so {} is still the primary",
                endpoints.slot, endpoints.source
            ),
            "there is nothing to roll back",
        ));
    }
    if reverse::saved(&endpoints.slot, &mut endpoints.source.connect()?)?.is_none() {
        return Err(Error::stop(
            format!("{} has no way back for slot {}", endpoints.source, endpoints.slot),
            "give the same --source, --target and --slot as to the cutover. If that had no --reverse, replicate into a new, empty database",
        ));
    }
    say(
        "the way back runs from the new server to the old one, so here they are the source and the target",
    );
    if handover.abort {
        return abort(&back, handover);
    }
    CutoverRun::new("rollback", back, options_of(handover), handover.hooks.hooks(), terminal)?.run()
}

fn options_of(handover: &Handover) -> CutoverOptions {
    CutoverOptions {
        is_fenced: true,
        is_dry_run: handover.dry_run,
        reverse: false,
        no_verify: handover.no_verify,
        no_refresh: handover.no_refresh,
        ignore_schema: handover.ignore_schema,
        accepted: Accepted {
            roles: handover.ignore_role.clone(),
            settings: handover.ignore_setting.clone(),
        },
        jobs: handover.jobs.into(),
        max_pause: handover.max_pause,
        leave_behind: handover.leave_behind.clone(),
    }
}

/// After a cutover that has finished, it undoes a rollback that has not.
fn abort(endpoints: &Endpoints, handover: &Handover) -> Result<bool> {
    let mut hooks = handover.hooks.hooks();
    hooks.assume_paused();
    let mut undone = undo::abort(endpoints, Rival::IsEnded, &mut hooks)
        .map(|undone| (undone, endpoints.clone()));
    if matches!(undone, Ok((Undone::TooLate, _))) && has_rollback_begun(endpoints) {
        let back = endpoints.swapped(reverse::name(&endpoints.slot));
        say("a rollback has followed the cutover, so here the new server is the source");
        undone = undo::abort(&back, Rival::IsEnded, &mut hooks).map(|undone| (undone, back));
    }
    hooks.resume();
    let (undone, endpoints) = undone?;
    say_servers(&endpoints);
    let Endpoints { source, target, .. } = &endpoints;
    say(match undone {
        Undone::Nothing => "there is no cutover to undo".to_owned(),
        Undone::Preparations => {
            format!("the cutover is undone; writes on {source} were not blocked")
        }
        Undone::Fence => {
            format!("the cutover is undone; the fence is lifted, and {source} takes writes again")
        }
        Undone::TooLate => {
            // The command that finished it may have been killed before it had done this.
            afterwards::end_read_only_sessions(&mut target.connect()?)?;
            return Err(Error::stop(
                format!(
                    "it has finished, so {target} is the primary, and may hold writes that {source} lacks"
                ),
                "after cutover --reverse, go back with pgmi rollback;\n  \
                 or, to give those writes up, run pgmi drop --with-reverse, and then this command again",
            ));
        }
    });
    Ok(!hooks.has_failed())
}

fn has_rollback_begun(endpoints: &Endpoints) -> bool {
    let saved = endpoints
        .source
        .connect()
        .and_then(|mut source| reverse::saved(&endpoints.slot, &mut source));
    saved.is_ok_and(|saved| saved.is_some_and(|saved| saved.is_in_cutover() || saved.is_finished()))
}
