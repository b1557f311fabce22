//! Compares what is published now with what the target has recorded, and decides for each table
//! whether the stream still covers it.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::error::{Error, Result};
use crate::model::sql::pretty;
use crate::source::{PublishedTables, SourceTable};
use crate::store::tables::{State, TableState};

pub fn reconcile(
    saved: &[TableState],
    published: &PublishedTables,
    no_copy: bool,
) -> Result<Vec<TableState>> {
    let by_oid: FxHashMap<_, _> = saved.iter().map(|table| (table.source.oid, table)).collect();
    let by_name: FxHashMap<_, _> = saved.iter().map(|table| (&table.name, table)).collect();
    let mut tables = Vec::new();
    let mut matched = FxHashSet::default();
    for table in &published.tables {
        let (same_name, same_oid) = (by_name.get(&table.name), by_oid.get(&table.fingerprint.oid));
        matched.extend([same_name, same_oid].into_iter().flatten().map(|old| &old.name));
        let new = TableState {
            name: table.name.clone(),
            state: if no_copy { State::Ready } else { State::New },
            copy_lsn: None,
            source: table.fingerprint.clone(),
            note: None,
        };
        tables.push(match same_name.or(same_oid) {
            Some(old) => carry_over(old, new, table, no_copy)?,
            None => new,
        });
    }
    // A table that left keeps its row: its earlier changes may still be in the stream.
    for old in saved.iter().filter(|old| !matched.contains(&old.name)) {
        let mut left = old.clone();
        if !std::mem::take(&mut left.source.memberships).is_empty() {
            log::info!("{} is no longer published; its rows stay on the target", old.name);
        }
        tables.push(left);
    }
    Ok(tables)
}

fn carry_over(
    old: &TableState,
    new: TableState,
    table: &SourceTable,
    no_copy: bool,
) -> Result<TableState> {
    let (name, now, then) = (&table.name, &table.fingerprint, &old.source);
    let mut kept = TableState {
        state: old.state,
        copy_lsn: old.copy_lsn,
        note: old.note.clone(),
        ..new.clone()
    };
    match old.state {
        State::New => return Ok(new),
        State::Copying | State::Stale => return Ok(kept),
        State::Ready => {}
    }
    // Emptying a table is safe only if all its rows came from the source and should mirror it.
    let may_copy_again = !no_copy
        && old.copy_lsn.is_some()
        && now.publishes_all_actions()
        && then.publishes_all_actions();
    let has_new_terms = (&now.filter, &now.column_list) != (&then.filter, &then.column_list);
    let change = if now.oid != then.oid {
        "was replaced by another table of the same name"
    } else if has_new_terms && old.is_published() {
        "has another row filter or column list"
    } else if !now.continues(then) {
        if !may_copy_again {
            return Err(Error::stop(
                format!(
                    "{name} left the publication and came back, so changes to it may be missing"
                ),
                format!("a resync is needed: {}", name.resync_command()),
            ));
        }
        "left the publication and came back"
    } else if now.moved_partitions(then) {
        "gained or lost a partition that may hold rows"
    } else {
        if now.actions != then.actions {
            warn(&mut kept, "publishes other actions than before");
        }
        if let Some(column) = table.rewritten_column(then) {
            warn(
                &mut kept,
                &format!("was rewritten by an ALTER TABLE on column {}", pretty(column)),
            );
        }
        return Ok(kept);
    };
    if may_copy_again {
        log::info!("{name} {change}, so it is copied again");
        kept.state = State::Stale;
    } else {
        warn(&mut kept, change);
    }
    Ok(kept)
}

fn warn(table: &mut TableState, change: &str) {
    let note = format!(
        "{change}; the stream does not carry what that does to existing rows, so if they differ, \
         only a new copy can help: {}",
        table.name.resync_command()
    );
    log::warn!("{} {note}", table.name);
    table.note = Some(note);
}
