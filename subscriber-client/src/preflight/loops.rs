//! Refusing a subscription whose changes another one would send back, so that each would echo without end.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql;
use pgmi_core::tables::TableRecord;
use rustc_hash::FxHashSet;

use crate::pg::Connection;
use crate::source::Identity;
use crate::source::subscriptions_writing_to;
use crate::store::cutover::Phase;
use crate::store::{Origin, SubscriptionLock, SubscriptionRow, tables};

/// Such a subscription has a slot on the target, and its state on the source.
pub fn check_no_loop(
    records: &[TableRecord],
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    let slots: Vec<String> = target
        .column("SELECT slot_name FROM pg_replication_slots WHERE database = current_database() AND NOT temporary")?;
    if slots.is_empty() {
        return Ok(());
    }
    // Each server's tables, by their bare OIDs, since the other subscription has the two roles swapped.
    let published = || records.iter().filter(|record| record.is_published);
    let on_source: FxHashSet<u32> =
        published().flat_map(|record| record.source.oids()).map(|oid| oid.0).collect();
    let on_target: FxHashSet<u32> =
        published().filter_map(|record| Some(record.target?.0)).collect();
    let sends_back = |other: &TableRecord| {
        other.is_published
            && (other.target.is_some_and(|oid| on_source.contains(&oid.0))
                || other.source.oids().any(|oid| on_target.contains(&oid.0)))
    };
    let system_id = Identity::system_id_of(target)?;
    for slot in &slots {
        let is_loop = match SubscriptionRow::load(source, slot) {
            Ok(Some(other)) if is_live(&other, &system_id) => {
                tables::load(source, slot)?.iter().any(sends_back)
            }
            Ok(_) => false,
            Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => {
                SubscriptionLock::is_held_by_anyone(source, slot)?
            }
            Err(error) => return Err(error),
        };
        if is_loop {
            return Err(refusal(
                &format!("pgmi's subscription for slot {slot}"),
                "for a way back, use pgmi cutover --fence --reverse on that subscription; otherwise remove one of the two with pgmi drop",
            ));
        }
    }
    let publications: Vec<String> = target.column("SELECT pubname FROM pg_publication")?;
    let native: Vec<String> = source.column(bind!(
        format!(
            "SELECT subname FROM {} AND subslotname = ANY ($1) AND subpublications && $2",
            subscriptions_writing_to("$3")
        ),
        slots,
        publications,
        on_source.into_iter().map(SourceOid).collect::<Vec<SourceOid>>()
    ))?;
    let Some(name) = native.first().map(|name| sql::pretty(name)) else { return Ok(()) };
    Err(refusal(
        &format!("subscription {name}"),
        &format!("on the source, run: ALTER SUBSCRIPTION {name} DISABLE;"),
    ))
}

fn is_live(other: &SubscriptionRow, target_system_id: &str) -> bool {
    matches!(&other.origin, Origin::Follows(followed) if followed.system_id == target_system_id)
        && !other.is_finished()
        && !matches!(other.cutover, Some(Phase::ReversePreparing | Phase::ReverseReady))
}

fn refusal(other: &str, fix: &str) -> Error {
    Error::stop(
        format!(
            "{other} replicates the same tables from the target to the source, so the two would form a loop"
        ),
        fix,
    )
}
