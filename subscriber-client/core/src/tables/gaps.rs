//! Whether the stream may have missed rows of a table. Whether they may then be replaced is for `may_replace` to say.

use rustc_hash::FxHashSet;

use super::comparison::{Compared, Comparison};
use super::notice::Notice;
use super::published::{Published, Rules};
use super::record::{Contents, CopyMethod, TableRecord, TableState, TargetNames};
use crate::model::fingerprint::{ColumnVersion, Fingerprint, Partition, Unlisted};
use crate::model::gap::Gap;
use crate::model::oid::SourceOid;

/// The state of a new table that has the name and the target table of `old`, which has left.
pub(super) fn after_replacement(old: &TableRecord, rules: Rules) -> TableState {
    match old.state {
        TableState::New => rules.first_state(),
        _ => old.state.to_copy_again(Gap::SourceReplaced),
    }
}

/// The state of a table that the stream has shown, now that the source's catalog does too.
pub(super) fn after_listing(old: &TableRecord, now: &Fingerprint, rules: Rules) -> TableState {
    let TableState::Streaming { copy_lsn: Some(_), .. } = old.state else {
        return old.state.clone();
    };
    let has_all_rows = match old.source.unlisted {
        None | Some(Unlisted::Created) => true,
        Some(Unlisted::PerhapsPublishedLater) => now.is_published_with_all(),
        Some(Unlisted::HasOtherPartitions | Unlisted::Moved) => false,
    };
    if !has_all_rows && !rules.no_copy {
        return old.state.to_copy_again(Gap::PublishedLate);
    }
    // The TRUNCATE of a partition is not in the stream.
    let was_truncated = now
        .partitions
        .iter()
        .any(|partition| partition.filenode != 0 && partition.filenode != partition.oid.0);
    if was_truncated { old.state.to_compare(Gap::PartitionsChanged) } else { old.state.clone() }
}

/// The state of a partition of `root` that is now published on its own. Its rows came through the root, and its
/// changes since it was detached were passed over.
pub(super) fn after_detach(root: &TableRecord, rules: Rules) -> TableState {
    match root.state {
        _ if rules.no_copy => rules.first_state(),
        TableState::New => TableState::New,
        _ => root.state.to_copy_again(Gap::Detached),
    }
}

/// The state of a table that was recorded as `old`, and is published as `now`.
pub(super) fn next_state(
    old: &TableRecord,
    now: Published,
    names: &TargetNames,
    rules: Rules,
) -> TableState {
    let source = now.source;
    let before = &old.source;
    match old.state {
        TableState::Streaming { .. } => {}
        // The queue lacks changes, or has others than the rows that were copied.
        TableState::Copying { .. } if !old.is_published || !source.is_published_as(before) => {
            return old.state.to_copy_again(Gap::PublicationChanged);
        }
        _ => return old.state.clone(),
    }
    let has_more_actions = source.actions.chars().any(|action| !before.actions.contains(action));
    let state =
        if has_more_actions { old.state.to_compare(Gap::ActionsAdded) } else { old.state.clone() };
    if !old.is_published {
        return state.to_copy_again(Gap::Republished);
    }
    if !source.selects_as(before) {
        return state.to_copy_again(Gap::OtherFilter);
    }
    possible_gap(old, now, names, rules).map_or(state.clone(), |gap| state.to_compare(gap))
}

/// What may have happened to a table that is published on the same terms as before.
fn possible_gap(
    old: &TableRecord,
    now: Published,
    names: &TargetNames,
    rules: Rules,
) -> Option<Gap> {
    let source = now.source;
    let before = &old.source;
    let rows_of = |table: &Fingerprint| -> Vec<String> {
        table.memberships.iter().map(|own| own.row.clone()).collect()
    };
    // From here on such a table differs on purpose.
    let has_only_fewer_actions =
        source.actions.len() < before.actions.len() && rows_of(source) == rows_of(before);
    if !source.stayed_published_since(before) && !has_only_fewer_actions
        || source.may_have_been_excepted_since(before)
    {
        return Some(Gap::PublicationChanged);
    }
    // Under --ddl the target has lost the same partitions. One that gets no deletes is meant to keep their rows.
    let mut kept = before.clone();
    if rules.ddl || !source.actions.contains('d') {
        let present: FxHashSet<SourceOid> = source.oids().collect();
        kept.partitions.retain(|partition| present.contains(&partition.oid));
    }
    if source.partitions_may_differ_since(&kept) {
        return Some(Gap::PartitionsChanged);
    }
    // Under --ddl the target has followed each change to a column or a type, and each rewrite.
    if rules.ddl {
        return None;
    }
    let is_published = |column: &&ColumnVersion| {
        source.column_list.as_ref().is_none_or(|list| list.contains(&column.number))
    };
    let mut columns = source.columns.iter().flatten().filter(is_published);
    columns
        .find_map(|column| gap_of_column(old, now, column, names))
        .or(source.may_be_rewritten_since(before).then_some(Gap::Rewritten))
}

fn gap_of_column(
    old: &TableRecord,
    now: Published,
    column: &ColumnVersion,
    names: &TargetNames,
) -> Option<Gap> {
    let before = old.source.columns.as_ref()?;
    let name = &column.name;
    if let Some(then) = before.iter().find(|then| then.number == column.number) {
        let members = now.columns.type_members.get(name).map_or(&[][..], Vec::as_slice);
        return match then.type_version {
            _ if then.name != *name => Some(Gap::ColumnsChanged),
            Some(version) if !version.holds_for(members) => Some(Gap::TypeChanged),
            _ => None,
        };
    }
    // The target may have the values of an earlier column of this name, and a rewrite hides what the old rows got.
    let had_name =
        before.iter().any(|then| then.name == *name) || old.history.former_columns.contains(name);
    let on_target =
        old.target.and_then(|target| names.old_rows_values.get(&(target, name.clone())));
    let has_same_values =
        now.columns.old_rows_values.get(name) == on_target.and_then(Option::as_ref);
    (had_name || now.source.storage.filenode != old.source.storage.filenode || !has_same_values)
        .then_some(Gap::ColumnsChanged)
}

/// What to say of a table whose state has changed.
pub(super) fn notice(before: Option<&TableState>, record: &TableRecord) -> Option<Notice> {
    let name = &record.name;
    match record.state {
        _ if before == Some(&record.state) => None,
        TableState::Streaming { contents: Contents::ToCompare(gap), .. } => {
            Some(format!("{name} {gap}, so it is compared with the source"))
        }
        TableState::Stale { .. } if matches!(before, Some(TableState::Copying { .. })) => {
            Some(format!("the publications of {name} changed during its copy, so it starts again"))
        }
        TableState::Stale { method: CopyMethod::InPlace(gap), .. } => {
            Some(format!("{name} {gap}, so it has to be copied again"))
        }
        _ => None,
    }
    .map(Notice::Info)
}

/// The state of a table after its comparison. `None` if it has changed since, so the result says nothing.
pub fn after_comparison(
    record: &TableRecord,
    compared: &Compared,
    notices: &mut Vec<Notice>,
) -> Option<TableState> {
    let name = &record.name;
    let gap = record.state.possible_gap()?;
    if record.target != Some(compared.target) || !record.source.is_unchanged_since(&compared.source)
    {
        return None;
    }
    let in_step =
        TableState::Streaming { copy_lsn: record.state.copy_lsn(), contents: Contents::InSync };
    let again = record.state.to_copy_again(gap);
    let (notice, state) = match &compared.comparison {
        Comparison::Equal => (format!("{name} is equal on both servers"), in_step),
        Comparison::Vacuumed if gap == Gap::Rewritten => {
            (format!("{name} was only vacuumed, which changes no row"), in_step)
        }
        Comparison::Vacuumed | Comparison::Blocked(_) => return None,
        Comparison::Different { how } => {
            (format!("{name} {gap}, and now {how}, so it has to be copied again"), again)
        }
        Comparison::NotComparable { why } => (format!("cannot compare {name}: {why}"), again),
    };
    notices.push(Notice::Info(notice));
    Some(state)
}

/// Whether the table has changed in a way of which the stream may not carry all rows.
pub fn may_hide_rows(now: &Fingerprint, before: &Fingerprint) -> bool {
    let is_as_before = |partition: &Partition| before.partitions.contains(partition);
    let is_new_and_empty = |partition: &Partition| {
        partition.began_empty && !before.oids().any(|oid| oid == partition.oid)
    };
    now.may_be_rewritten_since(before)
        || !now.has_terms_of(before)
        || !now.has_columns_of(before)
        || !now
            .partitions
            .iter()
            .all(|partition| is_as_before(partition) || is_new_and_empty(partition))
        || !before.oids().all(|oid| now.oids().any(|own| own == oid))
}
