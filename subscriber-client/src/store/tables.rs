//! The rows of `pgmi.table_state`. Whatever is written here, the `TableRegistry` has decided.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::error::{ErrorKind, Result};
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::query::Json;
use pgmi_core::tables::{
    CopyMethod, StoredRecord, TableEvent, TableRecord, TableRegistry, Transition,
};
use pgmi_wire::Lsn;
use rustc_hash::FxHashSet;

use super::{cutover, migration, schema};
use crate::pg::{Begin, Connection, Transaction};
use crate::source::SourceTable;

/// `rest` follows the condition on the slot, and may use `$2` for the OIDs.
fn select(
    target: &mut Connection,
    slot: &str,
    tables: &[SourceOid],
    rest: &str,
) -> Result<Vec<TableRecord>> {
    let query = format!(
        "SELECT json_build_object('schema', schema_name, 'name', table_name) AS name, state, copy_lsn, source, \
         is_published, target::oid::int8, common_name, to_compare, history FROM pgmi.table_state \
         WHERE slot = $1 AND $2::oid[] IS NOT NULL {rest}"
    );
    Ok(target
        .select::<StoredRecord>(bind!(query, slot, tables))?
        .into_iter()
        .map(TableRecord::from)
        .collect())
}

pub fn load(target: &mut Connection, slot: &str) -> Result<Vec<TableRecord>> {
    schema::read(target, |target| {
        select(target, slot, &[], "ORDER BY schema_name, table_name, source_oid")
    })
}

/// The published tables of which another command, or a copy that has to start again, has asked a new copy.
pub fn stale(target: &mut Connection, slot: &str) -> Result<Vec<TableRecord>> {
    select(target, slot, &[], "AND state = 'stale' AND is_published")
}

/// Writes the records that the transition changes.
pub fn save(target: &mut Transaction, slot: &str, transition: &Transition) -> Result<()> {
    let gone = transition.gone();
    if !gone.is_empty() {
        target.execute(bind!(
            "DELETE FROM pgmi.table_state WHERE slot = $1 AND source_oid = ANY ($2)",
            slot,
            gone
        ))?;
    }
    let changed = transition.changed();
    if !changed.is_empty() {
        target.execute(bind!(
            include_str!("save_tables.sql"),
            slot,
            Json(changed),
            transition.requests_taken()
        ))?;
        // A client finds this out when it starts again, and then ends.
        if cutover::has_finished(target, slot)? {
            return Err(cutover::finished(slot).into_kind(ErrorKind::ConcurrentDdl));
        }
    }
    Ok(())
}

/// As `save`, in a transaction of its own, if there is anything to write.
pub fn save_alone(target: &mut Connection, slot: &str, transition: &Transition) -> Result<()> {
    if transition.gone().is_empty() && transition.changed().is_empty() {
        return Ok(());
    }
    let mut target = target.begin()?;
    save(&mut target, slot, transition)?;
    target.commit()
}

/// For a command that runs beside the client. It locks the records of these tables, and stores what the event makes of them.
pub fn handle_locked(
    target: &mut Transaction,
    slot: &str,
    tables: &[SourceOid],
    event: TableEvent,
) -> Result<Transition> {
    let records =
        select(target, slot, tables, "AND source_oid = ANY ($2) ORDER BY source_oid FOR UPDATE")?;
    let transition = TableRegistry::restore(records, &SubscriptionOptions::default()).handle(event);
    save(target, slot, &transition).map(|()| transition)
}

/// Asks the client for new copies of these tables.
pub fn request_copies(
    target: &mut Transaction,
    slot: &str,
    tables: &[SourceOid],
    method: CopyMethod,
) -> Result<()> {
    handle_locked(target, slot, tables, TableEvent::CopiesRequested { tables, method }).map(drop)
}

/// Whether the stream's commits apply to the table, from `lsn` on.
pub fn streams_at(target: &mut Connection, slot: &str, table: SourceOid, lsn: Lsn) -> Result<bool> {
    let records = select(target, slot, &[table], "AND source_oid = ANY ($2)")?;
    Ok(records.iter().any(|record| record.is_published && record.state().applies_at(lsn)))
}

/// Whether no table waits for a copy or a comparison. That holds until the transaction ends, and whoever then asks
/// for one sees whether it has finished the subscription.
pub fn all_stream(target: &mut Transaction, slot: &str) -> Result<bool> {
    target.execute("LOCK pgmi.table_state IN SHARE MODE")?;
    target.holds(bind!("NOT EXISTS (SELECT FROM pgmi.table_state WHERE slot = $1 AND is_published AND (state <> 'ready' OR to_compare IS NOT NULL))", slot))
}

/// Those of these target tables that another subscription also fills. One that has recorded no target yet will take the
/// table of its name.
pub fn shared(
    target: &mut Connection,
    slot: &str,
    tables: &[TargetOid],
) -> Result<FxHashSet<TargetOid>> {
    let query = "SELECT unnest($2::oid[])::int8 INTERSECT \
        SELECT coalesce(target, (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
            WHERE relname = table_name::name AND nspname = schema_name::name \
            AND slot NOT IN (SELECT slot FROM pgmi.subscription WHERE settings ? 'map')))::oid::int8 \
        FROM pgmi.table_state WHERE slot <> $1";
    Ok(schema::read(target, |target| target.column(bind!(query, slot, tables)))?
        .into_iter()
        .collect())
}

/// As `load`, with the facts that an earlier release did not record. `migration::complete` explains `published`.
pub fn load_completed(
    target: &mut Connection,
    slot: &str,
    published: &[Arc<SourceTable>],
) -> Result<Vec<TableRecord>> {
    let mut trial = schema::begin_trial(target)?;
    migration::complete(&mut trial, slot, published)?;
    load(&mut trial, slot)
}
