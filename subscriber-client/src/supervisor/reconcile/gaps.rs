//! Whether the stream may have missed rows of a table, and what is done about it.

use rustc_hash::FxHashSet;

use super::{Notice, Rules};
use crate::model::error::{Error, Result};
use crate::model::fingerprint::{Fingerprint, Unlisted};
use crate::model::oid::SourceOid;
use crate::model::sql::TableName;
use crate::model::table::{Contents, Suspicion, TableRecord, TableState, may_differ};
use crate::tablesync::{Compared, Comparison};

/// Emptying a table is safe only if all its rows came from the source and should mirror it.
fn may_copy_again(old: &TableRecord, now: &Fingerprint, rules: Rules) -> bool {
    !rules.no_copy
        && old.state.copy_lsn().is_some()
        && now.publishes_all_actions()
        && old.source.publishes_all_actions()
}

/// A table that publishes only some actions differs on purpose, so a comparison cannot clear it.
pub(super) fn suspect(name: &TableName, source: &Fingerprint, suspicion: Suspicion) -> Contents {
    if source.publishes_all_actions() {
        Contents::ToCompare(suspicion)
    } else {
        Contents::MayDiffer(may_differ(name, suspicion))
    }
}

fn warn(
    old: &TableRecord,
    name: &TableName,
    note: String,
    notices: &mut Vec<Notice>,
) -> TableState {
    notices.push(Notice::Warning(format!("{name} {note}")));
    TableState::Streaming { copy_lsn: old.state.copy_lsn(), contents: Contents::MayDiffer(note) }
}

fn copy_again_or_warn(
    old: &TableRecord,
    now: &TableRecord,
    change: &str,
    rules: Rules,
    notices: &mut Vec<Notice>,
) -> TableState {
    if !may_copy_again(old, &now.source, rules) {
        return warn(old, &now.name, may_differ(&now.name, change), notices);
    }
    notices.push(Notice::Info(format!("{} {change}, so it is copied again", now.name)));
    TableState::Stale { previous_copy: old.state.copy_lsn() }
}

/// The state of a new table that has the name and the target table of `old`, which has left.
pub(super) fn after_replacement(
    old: &TableRecord,
    now: &TableRecord,
    rules: Rules,
    notices: &mut Vec<Notice>,
) -> TableState {
    match old.state {
        TableState::New => rules.first_state(),
        TableState::Copying { .. } | TableState::Stale { .. } => old.state.clone(),
        TableState::Streaming { .. } => copy_again_or_warn(
            old,
            now,
            "was replaced by another table of the same name",
            rules,
            notices,
        ),
    }
}

/// The state of a table that the stream has shown, now that the source's catalog does too.
pub(super) fn after_listing(
    old: &TableRecord,
    now: &TableRecord,
    rules: Rules,
    notices: &mut Vec<Notice>,
) -> TableState {
    let TableState::Streaming { copy_lsn: copy_lsn @ Some(_), .. } = old.state else {
        return old.state.clone();
    };
    let is_root = !now.source.partitions.is_empty();
    let has_all_rows = match old.source.unlisted {
        None | Some(Unlisted::Created) => true,
        Some(Unlisted::PerhapsPublishedLater) => now.source.is_published_with_all(),
        Some(Unlisted::HasOtherPartitions | Unlisted::Moved) => false,
    };
    if !has_all_rows && !rules.no_copy {
        notices.push(Notice::Info(format!(
            "{} may have had rows before it was published, so it is copied",
            now.name
        )));
        return TableState::Stale { previous_copy: copy_lsn };
    }
    // The TRUNCATE of a partition is not in the stream.
    let was_truncated = now.source.partitions.iter().any(|partition| {
        partition.filenode.is_some_and(|node| node != 0 && node != partition.oid.0)
    });
    if is_root && was_truncated {
        return TableState::Streaming {
            copy_lsn,
            contents: suspect(&now.name, &now.source, Suspicion::PartitionsChanged),
        };
    }
    old.state.clone()
}

/// The state of a partition of `root` that is now published on its own, under `--ddl`. Its rows came
/// through the root, and its changes since it was detached were passed over.
pub(super) fn after_detach(root: &TableRecord, now: &TableRecord, rules: Rules) -> TableState {
    if may_copy_again(root, &now.source, rules) || root.awaits_emptying() {
        TableState::Stale { previous_copy: root.state.copy_lsn() }
    } else {
        rules.first_state()
    }
}

/// The state of a table that was recorded as `old`, and is now published as `now`.
pub(super) fn next_state(
    old: &TableRecord,
    now: &TableRecord,
    rules: Rules,
    notices: &mut Vec<Notice>,
) -> Result<TableState> {
    let (copy_lsn, contents) = match &old.state {
        TableState::Streaming { copy_lsn, contents } => (copy_lsn, contents),
        // The queue lacks changes, or has others than the rows that were copied.
        &TableState::Copying { previous_copy }
            if !old.is_published || !now.source.is_published_as(&old.source) =>
        {
            notices.push(Notice::Info(format!(
                "the publications of {} changed during its copy, so it starts again",
                now.name
            )));
            return Ok(TableState::Stale { previous_copy });
        }
        state => return Ok(state.clone()),
    };
    let (name, source, before) = (&now.name, &now.source, &old.source);
    if old.is_published && !source.selects_as(before) {
        return Ok(copy_again_or_warn(
            old,
            now,
            "has another row filter or column list",
            rules,
            notices,
        ));
    }
    if !old.is_published || !source.stayed_published_since(before) {
        if !may_copy_again(old, source, rules) {
            return Err(Error::stop(
                format!(
                    "{name} left the publication and came back, so changes to it may be missing"
                ),
                format!("a resync is needed: {}", name.resync_command()),
            ));
        }
        return Ok(copy_again_or_warn(
            old,
            now,
            "left the publication and came back",
            rules,
            notices,
        ));
    }
    if source.actions != before.actions {
        return Ok(warn(
            old,
            name,
            may_differ(name, "publishes other actions than before"),
            notices,
        ));
    }
    // Under --ddl the target has followed each rewrite, and lost the same partitions.
    let mut kept = before.clone();
    if rules.ddl {
        let present: FxHashSet<SourceOid> = source.oids().collect();
        kept.partitions.retain(|partition| present.contains(&partition.oid));
    }
    let suspicion = if source.partitions_may_differ_since(&kept) {
        Suspicion::PartitionsChanged
    } else if source.may_be_rewritten_since(before) && !rules.ddl {
        Suspicion::Rewritten
    } else {
        return Ok(old.state.clone());
    };
    if *contents != Contents::InStep {
        return Ok(old.state.clone());
    }
    Ok(match suspect(name, source, suspicion) {
        Contents::MayDiffer(note) => warn(old, name, note, notices),
        contents => {
            notices.push(Notice::Info(format!(
                "{name} {suspicion}, so it is compared with the source"
            )));
            TableState::Streaming { copy_lsn: *copy_lsn, contents }
        }
    })
}

/// The state of a table after its comparison. `None` if it has changed since, so the result says nothing.
pub fn after_comparison(
    record: &TableRecord,
    compared: &Compared,
    rules: Rules,
    notices: &mut Vec<Notice>,
) -> Option<TableState> {
    let (name, suspicion) = (&record.name, record.state.suspicion()?);
    if record.target != Some(compared.target) || !record.source.is_unchanged_since(&compared.source)
    {
        return None;
    }
    let may_empty = may_copy_again(record, &record.source, rules)
        && compared.can_be_reloaded
        && !suspicion.concerns_target();
    Some(match &compared.comparison {
        Comparison::Equal => {
            notices.push(Notice::Info(format!("{name} is equal on both servers")));
            TableState::Streaming { copy_lsn: record.state.copy_lsn(), contents: Contents::InStep }
        }
        Comparison::Different { how } if may_empty => {
            notices.push(Notice::Warning(format!(
                "{name} {suspicion}, and now {how}, so it is copied again"
            )));
            TableState::Stale { previous_copy: record.state.copy_lsn() }
        }
        Comparison::Different { how } => {
            let note =
                format!("{suspicion}, and now {how}; to copy it again: {}", name.resync_command());
            warn(record, name, note, notices)
        }
        Comparison::NotComparable { why } => {
            notices.push(Notice::Warning(format!("cannot compare {name}: {why}")));
            warn(record, name, may_differ(name, suspicion), notices)
        }
    })
}
