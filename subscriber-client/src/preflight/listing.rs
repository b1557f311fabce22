//! Reading what the registry needs to know of the target, and giving it that with the source's tables.

use std::borrow::Cow;
use std::sync::Arc;

use pgmi_core::model::error::Result;
use pgmi_core::model::sql::TableName;
use pgmi_core::sql::TargetTable;
use pgmi_core::tables::{Published, TableEvent, TableSet, TargetNames, Transition};

use crate::pg::Connection;
use crate::source::PublishedTables;
use crate::target::{Catalog, find_empty, read_names, read_old_rows_values};

/// The tables in the form in which an event carries them.
pub fn as_events(published: &PublishedTables) -> Vec<Published<'_>> {
    let tables = published.tables.iter();
    tables
        .map(|table| Published {
            name: &table.name,
            source: &table.fingerprint,
            columns: &table.column_facts,
            is_detaching: table.pending_detach.is_some(),
        })
        .collect()
}

/// Adds `TableEvent::Listed` to the transition. It changes nothing on the target.
pub fn read(
    transition: &mut Transition,
    published: &PublishedTables,
    catalog: &mut Catalog,
    target: &mut Connection,
) -> Result<()> {
    let listed = as_events(published);
    let mut names = read_target_names(transition.tables(), &listed, target)?;
    catalog.keep_if_named(&names);
    // The first decision says of which tables the second needs to know more.
    let mut first = transition.clone();
    first.then(TableEvent::Listed { published: &listed, names: names.clone() });
    let found = first.tables();
    if found.new_targets().is_empty() && found.widened().is_empty() {
        *transition = first;
        return Ok(());
    }
    names.old_rows_values = read_old_rows_values(target, found.widened())?;
    catalog.load(target, found.new_targets().iter().copied())?;
    let new_targets: Vec<Arc<TargetTable>> =
        found.new_targets().iter().filter_map(|&oid| catalog.get(oid).cloned()).collect();
    names.empty = find_empty(target, &new_targets)?;
    transition.then(TableEvent::Listed { published: &listed, names });
    Ok(())
}

/// Adds `TableEvent::TargetNamesRead` to the transition. It is for `--ddl`, under which no name is mapped.
pub fn read_target_only(transition: &mut Transition, target: &mut Connection) -> Result<()> {
    let tables = transition.tables();
    let unbound = tables.published().filter(|record| record.target.is_none());
    let names = read_names(target, unbound.map(|record| &record.name), &tables.targets())?;
    transition.then(TableEvent::TargetNamesRead(names));
    Ok(())
}

fn read_target_names(
    saved: &TableSet,
    listed: &[Published],
    target: &mut Connection,
) -> Result<TargetNames> {
    saved.map().check_distinct(listed.iter().map(|table| table.name))?;
    let mut wanted: Vec<&TableName> = listed.iter().map(|table| table.name).collect();
    wanted.extend(
        saved.records().iter().filter(|record| record.target.is_none()).map(|record| &record.name),
    );
    if saved.rules().copy_schema {
        let fingerprints = listed
            .iter()
            .map(|table| table.source)
            .chain(saved.records().iter().map(|record| &record.source));
        wanted.extend(
            fingerprints
                .flat_map(|table| &table.partitions)
                .filter_map(|partition| partition.name.as_ref()),
        );
    }
    let wanted: Vec<Cow<TableName>> =
        wanted.into_iter().map(|name| saved.map().apply(name)).collect();
    read_names(target, wanted.iter().map(Cow::as_ref), &saved.targets())
}
