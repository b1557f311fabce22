//! The statements of a cutover's last transaction on the target.

use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::{Error, Result};

use super::lock::{connect_to_source, lock};
use super::scope::{CutoverScope, Decided, Rival, WholeMove};
use crate::pg::{Begin, Endpoints, Transaction};
use crate::schema::{execute, sequences};
use crate::source::fence::Fence;
use crate::store::{SubscriptionRow, cutover, tables};
use crate::subscription::of_database;
use crate::unstreamed::{self, Occasion};

/// If this is a move that is decided, finishes each subscription whose own last transaction has not committed. The
/// caller holds the move's lock.
pub fn finish_decided(scope: &CutoverScope) -> Result<()> {
    let Some(decided) = scope.whole.map(WholeMove::decision).transpose()?.flatten() else {
        return Ok(());
    };
    let finished = scope
        .parts
        .iter()
        .try_for_each(|part| part.run(|endpoints| finish_one(endpoints, &decided)));
    finished.map_err(|error| {
        error.context("the cutover is decided, but not finished").with_hint("run the command again")
    })
}

/// The source has not changed since, but a crash of the target has emptied its unlogged tables.
fn finish_one(endpoints: &Endpoints, decided: &Decided) -> Result<()> {
    let slot = &endpoints.slot;
    let mut target = lock(endpoints, Rival::IsEnded)?;
    let saved = SubscriptionRow::load(&mut target, slot)?;
    let Some(SubscriptionRow { mut options, applied_lsn, .. }) =
        saved.filter(|saved| !saved.is_finished())
    else {
        return Ok(());
    };
    log::info!("the cutover is decided, and was cut short, so this database is finished now");
    options.part_of.iter_mut().for_each(|part| part.leave_behind.extend(&decided.leave_behind));
    let mut source = connect_to_source(endpoints)?;
    unstreamed::wait_for_lock(&mut target, slot)?;
    unstreamed::bring_in_step((slot, &options), Occasion::Pause, &mut source, &mut target)?;
    sequences::Copier::new(&options, false).copy(&mut source, &mut target)?;
    let for_database = of_database(&options, &mut source, &mut target)?;
    let mut target = target.begin()?;
    open_target(&mut target, slot, &for_database)?;
    cutover::finish(
        &mut target,
        slot,
        (!decided.is_fenced).then_some(applied_lsn),
        &decided.leave_behind,
    )?;
    target.commit()
}

/// The statements of the last transaction that can fail. Returns whether the target has fences of an earlier cutover.
pub(super) fn open_target(
    target: &mut Transaction,
    slot: &str,
    for_database: &[String],
) -> Result<bool> {
    if !tables::all_stream(target, slot)? {
        return Err(tables_changed());
    }
    let fences = Fence::all(target)?;
    // The way back starts before this transaction, and must not replay its DDL.
    target.without_event_triggers(|target| {
        for fence in &fences {
            fence
                .lift_for_handover(target)
                .map_err(|error| error.context("cannot lift the fence on the target"))?;
        }
        for statement in for_database {
            target.execute(statement)?;
        }
        execute::run_within(target, slot, Stage::Cutover)
    })?;
    Ok(!fences.is_empty())
}

pub(super) fn tables_changed() -> Error {
    Error::stop(
        "a published table was added, removed or rewritten during the cutover, or is being copied",
        "run the command again once DDL has stopped",
    )
}
