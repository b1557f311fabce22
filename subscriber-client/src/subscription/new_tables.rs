//! Keeping the publication of a move, or of a way back, up to date.

use pgmi_core::model::error::Result;
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::sql::TableName;

use crate::pg::{Begin, Connection, Endpoints};
use crate::source::own_publication::{self, LockTimeouts, Publication, UnpublishedTable};
use crate::store::tables;
use crate::target::read_names;

/// The server is the primary, so its writers must not queue behind a lock of pgmi's for long. Autovacuum gives way
/// after a second.
const BRIEFLY: LockTimeouts = LockTimeouts { to_publish: "2s", to_alter: "100ms" };

/// Returns those of the source's tables that the target has too, and the others.
pub fn split_by_presence(
    tables: Vec<UnpublishedTable>,
    options: &SubscriptionOptions,
    target: &mut Connection,
) -> Result<(Vec<UnpublishedTable>, Vec<UnpublishedTable>)> {
    let mapped: Vec<TableName> =
        tables.iter().map(|table| options.map.apply(&table.name).into_owned()).collect();
    let names = read_names(target, mapped.iter(), &[])?;
    Ok(tables.into_iter().partition(|table| names.named(&options.map.apply(&table.name)).is_some()))
}

/// The tables that the publication of this slot is to have, and lacks.
pub fn tables_to_publish(
    slot: &str,
    options: &SubscriptionOptions,
    source: &mut Connection,
) -> Result<Vec<UnpublishedTable>> {
    let mut new = Publication { name: slot.to_owned() }.unlisted(options, source)?;
    new.retain(|table| table.is_wanted && table.is_owned);
    Ok(new)
}

/// Adds those of the tables whose locks come soon, and returns them. A table that needs an identity gets a transaction
/// of its own. To hold its lock while waiting for another's could make the application the victim of a deadlock.
pub fn publish<'a>(
    slot: &str,
    tables: &'a [UnpublishedTable],
    source: &mut Connection,
) -> Result<Vec<&'a TableName>> {
    let publication = Publication { name: slot.to_owned() };
    let (alone, together): (Vec<&UnpublishedTable>, Vec<&UnpublishedTable>) =
        tables.iter().partition(|table| table.needs_identity);
    let mut added = Vec::new();
    for group in alone.chunks(1).chain([&together[..]]) {
        let names: Vec<String> = group.iter().map(|table| table.name.quoted()).collect();
        if unless_busy(publication.add(&names, BRIEFLY, source))? {
            added.extend(group.iter().map(|table| &table.name));
        }
    }
    Ok(added)
}

/// The table was dropped or is locked, or another command has added it. A cutover refuses if it stays out.
fn unless_busy(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.server().is_some_and(|error| !error.ends_session) => {
            log::debug!("pgmi's publication was not brought up to date: {error}");
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    }
}

/// If pgmi keeps this subscription's publication, publishes the tables that are new. Where pgmi does not keep the
/// schema, a table waits until the target has it too. So does one that is busy now.
pub fn publish_new_tables(
    endpoints: &Endpoints,
    options: &SubscriptionOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    if !options.keeps_publication() {
        return Ok(());
    }
    let slot = &endpoints.slot;
    let mut new = tables_to_publish(slot, options, source)?;
    if !options.keeps_schema() && !new.is_empty() {
        (new, _) = split_by_presence(new, options, target)?;
    }
    let what = if options.way_back.is_some() { "the way back" } else { "the move" };
    publish(slot, &new, source)?.iter().for_each(|name| log::info!("added {name} to {what}"));
    unless_busy(Publication { name: slot.clone() }.mend(BRIEFLY, source))?;
    if options.way_back.is_none() {
        return Ok(());
    }
    // The records also name the tables that the new server has dropped since, whose changes are still to come.
    let known = tables::load(target, slot)?;
    let all =
        known.iter().map(|record| &record.common_name).chain(new.iter().map(|table| &table.name));
    let all: Vec<String> = all.map(|name| options.map.apply(name).quoted()).collect();
    for statements in own_publication::allowing_updates(&all, target)? {
        let mut target = target.begin()?;
        own_publication::allow_updates(&statements, &mut target)?;
        target.commit()?;
    }
    Ok(())
}
