//! `pgmi skip`.

use indicatif::HumanCount;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql::{self, TableName};
use pgmi_core::tables::TableEvent;
use pgmi_wire::Lsn;

use crate::apply::failure_at;
use crate::pg::{Begin, Connection, Endpoints};
use crate::store::{Holder, SubscriptionLock, SubscriptionRow, notes, tables};
use crate::subscription::{Contents, TableContents, find_table};
use crate::telemetry::say;

pub fn skip(endpoints: &Endpoints, lsn: Lsn) -> Result<bool> {
    let mut target = endpoints.target.connect()?;
    let saved = SubscriptionRow::require_current(&mut target, &endpoints.slot)?;
    let position = saved.applied_lsn;
    check_is_commit(endpoints, &saved, lsn, &mut target)?;
    SubscriptionRow::request_skip(&mut target, &endpoints.slot, lsn)?;
    let changes = if lsn < position { "the changes that wait in the queue" } else { "its changes" };
    say(format!(
        "the client will pass over the transaction at commit LSN {lsn}; none of {changes} will reach the target"
    ));
    Ok(true)
}

/// The transaction at which the client has stopped is known to be one, and can be long to read again.
fn check_is_commit(
    endpoints: &Endpoints,
    saved: &SubscriptionRow,
    lsn: Lsn,
    target: &mut Connection,
) -> Result<()> {
    let stop = format!("{}:", failure_at(lsn));
    if lsn >= saved.applied_lsn
        && saved.last_error.as_ref().is_some_and(|error| error.contains(&stop))
    {
        return Ok(());
    }
    Contents::read(endpoints, saved, lsn, target).map(drop)
}

/// `--dry-run`.
pub fn show(endpoints: &Endpoints, lsn: Lsn) -> Result<bool> {
    let mut target = endpoints.target.connect()?;
    let saved = SubscriptionRow::require(&mut target, &endpoints.slot)?;
    let contents = Contents::read(endpoints, &saved, lsn, &mut target)?;
    let part = if lsn < saved.applied_lsn { "what the queue has of " } else { "" };
    say(format!("pgmi skip would pass over {part}the transaction at commit LSN {lsn}:"));
    for (name, TableContents { rows, is_truncated }) in &contents.tables {
        let counts =
            rows.iter().zip(["inserted", "updated", "deleted"]).filter(|(rows, _)| **rows > 0);
        let counts = counts.map(|(&rows, action)| format!("{} {action}", HumanCount(rows)));
        say(format!(
            "  {name}: {}",
            sql::list(is_truncated.then(|| "truncated".to_owned()).into_iter().chain(counts))
        ));
    }
    if contents.has_ddl {
        say("  one or more DDL statements");
    }
    say("nothing was changed");
    Ok(true)
}

/// For tables at which the client has stopped, because it may not replace their rows unasked.
pub fn skip_gaps(endpoints: &Endpoints, arguments: &[String]) -> Result<bool> {
    let slot = &endpoints.slot;
    let mut target = endpoints.target.connect()?;
    SubscriptionRow::require_current(&mut target, slot)?;
    let _lock = SubscriptionLock::try_acquire(&endpoints.target, slot, Holder::Other)?.ok_or_else(
        || {
            Error::stop(
                format!("a client is still running for slot {slot}"),
                "stop that client first",
            )
        },
    )?;
    let mut records = tables::load(&mut target, slot)?;
    records.retain(|record| record.is_published);
    let names: Vec<TableName> = records.iter().map(|record| record.name.clone()).collect();
    let wanted: Vec<TableName> =
        arguments.iter().map(|argument| find_table(argument, &names)).collect::<Result<_>>()?;
    let mut target = target.begin()?;
    let mut lines = Vec::new();
    for record in records.iter().filter(|record| wanted.contains(&record.name)) {
        let name = &record.name;
        let oids = &[record.oid()];
        let gap = record.state().gap().ok_or_else(|| {
            Error::stop(
                format!("{name} has no gap to pass over"),
                "name a table of the last error, which pgmi status shows",
            )
        })?;
        let transition =
            tables::handle_locked(&mut target, slot, oids, TableEvent::GapAccepted(record.oid()))?;
        if transition.tables().awaits_copy() {
            lines.push(format!(
                "the client will copy {name} again, and keep the rows that the source lacks"
            ));
        } else {
            target.execute(notes::set(
                slot,
                oids,
                &format!("{gap}, and may lack changes from then"),
            ))?;
            lines.push(format!("the client will go on with the rows of {name} as they are"));
        }
    }
    target.commit()?;
    lines.into_iter().for_each(say);
    Ok(true)
}

pub fn skip_statement(endpoints: &Endpoints, lsn: Lsn, number: u32) -> Result<bool> {
    let mut target = endpoints.target.connect()?;
    let saved = SubscriptionRow::require_current(&mut target, &endpoints.slot)?;
    if !saved.options.ddl || lsn < saved.applied_lsn {
        return Err(Error::stop(
            format!("no DDL statement waits at {lsn}; the target is at {}", saved.applied_lsn),
            "give the commit LSN and the number from the last error, which pgmi status shows",
        ));
    }
    check_is_commit(endpoints, &saved, lsn, &mut target)?;
    SubscriptionRow::request_skip_of_statement(&mut target, &endpoints.slot, lsn, number)?;
    say(format!(
        "the client will pass over DDL statement {number} at commit LSN {lsn}, and apply the rest of that transaction"
    ));
    Ok(true)
}
