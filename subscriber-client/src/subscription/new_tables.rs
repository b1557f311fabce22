//! Keeping the publication of a way back up to date.

use pgmi_core::model::error::Result;
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::sql::TableName;

use crate::pg::{Connection, Endpoints};
use crate::source::way_back::{self, Publication, UnpublishedTable};
use crate::store::tables;
use crate::target::read_names;

/// The new server is the primary by then, so its writers must not queue behind a lock of pgmi's for longer.
const BRIEFLY: &str = "100ms";

/// Returns those of the new server's tables that the old server has too, and the others.
pub fn split_by_presence(
    tables: Vec<UnpublishedTable>,
    options: &SubscriptionOptions,
    old: &mut Connection,
) -> Result<(Vec<UnpublishedTable>, Vec<UnpublishedTable>)> {
    let mapped: Vec<TableName> =
        tables.iter().map(|table| options.map.apply(&table.name).into_owned()).collect();
    let names = read_names(old, mapped.iter(), &[])?;
    Ok(tables.into_iter().partition(|table| names.named(&options.map.apply(&table.name)).is_some()))
}

/// If this subscription is a way back, publishes the tables that were made since the cutover. Without `--ddl`, a table
/// waits until the old server has it too. So does one that is busy now.
pub fn publish_new_tables(
    endpoints: &Endpoints,
    options: &SubscriptionOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    let Some(way_back) = &options.way_back else { return Ok(()) };
    let publication = Publication { name: endpoints.slot.clone() };
    let mut new = publication.unlisted(source)?;
    new.retain(|table| {
        table.can_be_added && table.lineage.iter().all(|oid| !way_back.left_out.contains(oid))
    });
    if !options.ddl && !new.is_empty() {
        (new, _) = split_by_presence(new, options, target)?;
    }
    let names: Vec<String> = new.iter().map(|table| table.name.quoted()).collect();
    match publication.add(&names, BRIEFLY, source) {
        Ok(()) => new.iter().for_each(|table| log::info!("added {} to the way back", table.name)),
        // The table was dropped or is locked, or another command has added it. A rollback refuses if it stays out.
        Err(error) if error.server().is_some_and(|error| !error.ends_session) => {
            log::debug!("the way back's publication was not brought up to date: {error}");
        }
        Err(error) => return Err(error),
    }
    // The records also name the tables that the new server has dropped since, whose changes are still to come.
    let known = tables::load(target, &endpoints.slot)?;
    let all =
        known.iter().map(|record| &record.common_name).chain(new.iter().map(|table| &table.name));
    let all: Vec<String> = all.map(|name| options.map.apply(name).quoted()).collect();
    way_back::allow_updates(&all, target)
}
