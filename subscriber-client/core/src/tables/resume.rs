//! Whether a copy that was stopped can go on at a new snapshot. Nothing here talks to a server.
//!
//! A row that no change has touched is still in its block. So the copied blocks need only the rows that
//! changed between the two snapshots, and the queue has their keys.

use crate::model::blocks::BlockRange;
use crate::model::fingerprint::Fingerprint;

/// Why a copy has to start again.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unresumable {
    #[error("its publications have changed")]
    PublishedOtherwise,
    #[error("its publications leave out some kinds of change, which may have moved rows")]
    ActionsLeftOut,
    #[error("it was rewritten on the source, as by VACUUM FULL, or its columns were altered")]
    Rewritten,
    #[error("a partition was attached, detached, dropped, truncated or rewritten")]
    PartitionsChanged,
    #[error("it cannot be read in the same ranges of blocks as before")]
    ReadOtherwise,
    #[error("it has changed since, and has no key that both servers store alike")]
    NoKey,
    #[error(
        "the blocks that were copied have {on_source} rows on the source, and the target has {on_target}"
    )]
    CountsDiffer { on_source: u64, on_target: u64 },
}

/// `is_read_alone` tells whether the new copy reads a range's relation by blocks.
pub fn check(
    (then, now): (&Fingerprint, &Fingerprint),
    copied: &[BlockRange],
    is_read_alone: impl Fn(&BlockRange) -> bool,
) -> Result<(), Unresumable> {
    if !now.is_published_as(then) {
        Err(Unresumable::PublishedOtherwise)
    } else if !now.publishes_all_actions() {
        Err(Unresumable::ActionsLeftOut)
    } else if now.storage.filenode != then.storage.filenode || !now.has_columns_of(then) {
        Err(Unresumable::Rewritten)
    } else if now.partitions_may_differ_since(then) {
        Err(Unresumable::PartitionsChanged)
    } else if !copied.iter().all(is_read_alone) {
        Err(Unresumable::ReadOtherwise)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use Unresumable::*;

    use super::*;
    use crate::model::fingerprint::{Membership, Partition, RowFilter, Storage};
    use crate::model::oid::SourceOid;

    fn partition(oid: u32, began_empty: bool) -> Partition {
        Partition {
            oid: SourceOid(oid),
            attached: "1".into(),
            began_empty,
            name: None,
            filenode: oid,
        }
    }

    #[test]
    fn a_copy_resumes_only_if_no_row_can_have_moved_unseen() {
        let table = Fingerprint {
            unlisted: None,
            oid: SourceOid(1),
            memberships: vec![Membership { row: "table 1".into(), ..Membership::default() }],
            columns: None,
            actions: "iudt".into(),
            row_filter: RowFilter::None,
            column_list: None,
            partitions: vec![partition(2, true)],
            storage: Storage::default(),
        };
        type Change = fn(&mut Fingerprint, &mut Fingerprint);
        let cases: [(Change, Option<Unresumable>); 9] = [
            (|_, _| {}, None),
            (|_, now| now.partitions.push(partition(3, true)), None),
            (|_, now| now.partitions.push(partition(3, false)), Some(PartitionsChanged)),
            (|_, now| now.partitions.clear(), Some(PartitionsChanged)),
            (|_, now| now.partitions[0].filenode = 9, Some(PartitionsChanged)),
            (|_, now| now.storage.filenode = 9, Some(Rewritten)),
            (|_, now| now.memberships[0].row = "table 2".into(), Some(PublishedOtherwise)),
            (|_, now| now.column_list = Some(vec![1]), Some(PublishedOtherwise)),
            (
                |then, now| (then.actions, now.actions) = ("iu".into(), "iu".into()),
                Some(ActionsLeftOut),
            ),
        ];
        let copied = [BlockRange { relation: SourceOid(2), first: 0, end: 1 }];
        for (change, expected) in cases {
            let mut then = table.clone();
            let mut now = table.clone();
            change(&mut then, &mut now);
            assert_eq!(check((&then, &now), &copied, |_| true).err(), expected);
        }
        assert_eq!(check((&table, &table), &copied, |_| false), Err(ReadOtherwise));
    }
}
