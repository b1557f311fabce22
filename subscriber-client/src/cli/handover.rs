//! `pgmi cutover` and `pgmi rollback`: the last step of a migration, and the same step the other way.

use indicatif::MultiProgress;
use pgmi_core::model::error::{Error, Result};

use super::arguments::{CutoverArguments, Handover, Rollback};
use crate::cutover::undo::{self, Undone};
use crate::cutover::{
    CutoverOptions, CutoverRun, CutoverScope, Hooks, Rival, afterwards, finish_decided,
};
use crate::pg::Endpoints;
use crate::server::{Move, MoveDecision, fenced_databases};
use crate::store::{SubscriptionRow, reverse};
use crate::telemetry::{say, say_servers};
use pgmi_core::model::server_difference::Accepted;

const SIDES_OF_WAY_BACK: &str = "the way back runs from the new server to the old one, so here they are the source and the target";

pub fn cutover(
    endpoints: Endpoints,
    arguments: &CutoverArguments,
    terminal: &MultiProgress,
) -> Result<bool> {
    let handover = &arguments.handover;
    if handover.abort {
        return abort(&Subject::find_for_abort(endpoints)?, handover);
    }
    let options = CutoverOptions {
        is_fenced: !arguments.no_fence,
        reverse: arguments.reverse,
        ..options_of(handover)
    };
    let subject = Move::find(&endpoints)?
        .map_or(Subject::One(endpoints), |moved| Subject::Whole(moved.into()));
    hand_over("cutover", subject, options, handover, terminal)
}

/// What the connection strings and the slot name.
enum Subject {
    One(Endpoints),
    Whole(Box<Move>),
}

impl Subject {
    /// The undoing of one subscription explains a target that cannot be reached.
    fn find_for_abort(endpoints: Endpoints) -> Result<Self> {
        match Move::find(&endpoints) {
            Ok(Some(moved)) => Ok(Self::Whole(moved.into())),
            Err(error) if error.is_interrupted() => Err(error),
            Ok(None) | Err(_) => Ok(Self::One(endpoints)),
        }
    }

    /// The way back, if a rollback may have begun on it.
    fn rollback(&self) -> Option<Self> {
        let endpoints = match self {
            Self::Whole(moved) => {
                return moved.way_back().ok()?.map(|back| Self::Whole(back.into()));
            }
            Self::One(endpoints) => endpoints,
        };
        let saved =
            reverse::saved(&endpoints.slot, &mut endpoints.source.connect().ok()?).ok()??;
        (saved.is_in_cutover() || saved.is_finished())
            .then(|| Self::One(endpoints.swapped(reverse::name(&endpoints.slot))))
    }
}

fn hand_over(
    name: &'static str,
    subject: Subject,
    mut options: CutoverOptions,
    handover: &Handover,
    terminal: &MultiProgress,
) -> Result<bool> {
    let decision;
    let scope = match subject {
        Subject::One(endpoints) => CutoverScope::of_one(endpoints),
        Subject::Whole(moved) => {
            decision = MoveDecision::of_all(*moved)?;
            decision.complete(&mut options);
            decision.scope()?
        }
    };
    CutoverRun::new(name, scope, options, handover.hooks.hooks(), terminal)?.run()
}

pub fn rollback(
    endpoints: Endpoints,
    arguments: &Rollback,
    terminal: &MultiProgress,
) -> Result<bool> {
    let handover = &arguments.handover;
    let back = match Move::find(&endpoints)? {
        Some(moved) => way_back_of_move(&moved)?,
        None => way_back_of_one(&endpoints)?,
    };
    let back = back.ok_or_else(|| {
        Error::stop(
            format!("{} has no way back for slot {}", endpoints.source, endpoints.slot),
            "give the same --source, --target and --slot as to the cutover. If that had no --reverse, replicate into a new, empty database",
        )
    })?;
    say(SIDES_OF_WAY_BACK);
    if handover.abort {
        return abort(&back, handover);
    }
    hand_over("rollback", back, options_of(handover), handover, terminal)
}

fn way_back_of_move(moved: &Move) -> Result<Option<Subject>> {
    if moved.row.outcome.is_none() {
        return Err(nothing_to_roll_back(&moved.homes.slot, &moved.homes.source.host_and_port()));
    }
    MoveDecision::new(moved.clone()).finish_alone()?;
    Ok(moved.way_back()?.map(|back| Subject::Whole(back.into())))
}

fn way_back_of_one(endpoints: &Endpoints) -> Result<Option<Subject>> {
    let forward = SubscriptionRow::load(&mut endpoints.target.connect()?, &endpoints.slot)?;
    if let Some(forward) = forward.filter(|forward| !forward.is_finished()) {
        forward.check_not_in_cutover()?;
        return Err(nothing_to_roll_back(&endpoints.slot, &endpoints.source.to_string()));
    }
    let saved = reverse::saved(&endpoints.slot, &mut endpoints.source.connect()?)?;
    Ok(saved.map(|_| Subject::One(endpoints.swapped(reverse::name(&endpoints.slot)))))
}

fn nothing_to_roll_back(slot: &str, source: &str) -> Error {
    Error::stop(
        format!("no cutover has finished for slot {slot}, so {source} is still the primary"),
        "there is nothing to roll back",
    )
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
fn abort(subject: &Subject, handover: &Handover) -> Result<bool> {
    let mut hooks = handover.hooks.hooks();
    hooks.assume_paused();
    let mut undone = try_undoing(subject, &mut hooks);
    if matches!(undone, Ok((Undone::TooLate, _)))
        && let Some(back) = subject.rollback()
    {
        let of_rollback = try_undoing(&back, &mut hooks);
        if !matches!(of_rollback, Ok((Undone::Nothing, _))) {
            say("a rollback has followed the cutover, so here the new server is the source");
            undone = of_rollback;
        }
    }
    hooks.resume();
    let (undone, [source, target]) = undone?;
    say_servers(&source, &target);
    say(match undone {
        Undone::Nothing => "there is no cutover to undo".to_owned(),
        Undone::Preparations => {
            format!("the cutover is undone; writes on {source} were not blocked")
        }
        Undone::Fence => {
            format!("the cutover is undone; the fence is lifted, and {source} takes writes again")
        }
        Undone::TooLate => {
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

/// Also returns the names of the source and the target. If it is too late, it does what the command that has finished
/// the cutover may not have lived to do.
fn try_undoing(subject: &Subject, hooks: &mut Hooks) -> Result<(Undone, [String; 2])> {
    let decision;
    let scope = match subject {
        Subject::Whole(moved) => {
            decision = MoveDecision::new((**moved).clone());
            decision.scope()?
        }
        Subject::One(endpoints) => match fenced_databases(endpoints) {
            Ok(parts) if !parts.is_empty() => {
                CutoverScope { servers: endpoints.clone(), parts, whole: None }
            }
            _ => CutoverScope::of_one(endpoints.clone()),
        },
    };
    let undone = undo::abort(&scope, Rival::IsEnded, hooks)?;
    if undone == Undone::TooLate {
        finish_decided(&scope)?;
        for part in &scope.parts {
            part.run(|endpoints| {
                afterwards::end_read_only_sessions(&mut endpoints.target.connect()?)
            })?;
        }
    }
    Ok((undone, scope.names()))
}
