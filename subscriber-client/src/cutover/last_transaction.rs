//! The statements of a cutover's last transaction on the target.

use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::{Error, Result};

use pgmi_core::model::options::SubscriptionOptions;

use crate::pg::{Connection, Transaction};
use crate::schema::compare::{self, CopyStage, Subject};
use crate::schema::execute;
use crate::source::fence::Fence;
use crate::store::tables;

/// The statements that give the target's database those of the source's properties which have waited for the cutover.
pub(super) fn statements_for_database(
    options: &SubscriptionOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<String>> {
    if !options.keeps_schema() {
        return Ok(Vec::new());
    }
    let differences = compare::differences(Subject::Database, options.schema, source, target)?;
    let statements = differences.into_iter().filter_map(|difference| match difference.carry {
        CopyStage::AtCutover(statement) => Some(statement),
        _ => None,
    });
    Ok(statements.collect())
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
