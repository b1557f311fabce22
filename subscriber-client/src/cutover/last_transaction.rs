//! The statements of a cutover's last transaction on the target.

use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::{Error, Result};

use crate::pg::Transaction;
use crate::schema::execute;
use crate::source::fence::Fence;
use crate::store::tables;

/// The statements of the last transaction that can fail. Returns whether the target has fences of an earlier cutover.
pub(super) fn open_target(target: &mut Transaction, slot: &str) -> Result<bool> {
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
