use std::sync::LazyLock;

use pgmi_wire::Lsn;

use super::comparison::{Compared, Comparison};
use super::event::{CaughtUp, DdlEvent, TableEvent};
use super::gaps::after_comparison;
use super::published::{Published, Rules};
use super::reconcile::{Reconciled, match_by_name, reconcile};
use super::record::{
    Contents, CopyMethod, History, RecordFields, TableRecord, TableState, TargetNames,
};
use super::registry::TableRegistry;
use crate::model::fingerprint::{
    ColumnFacts, ColumnVersion, Fingerprint, Membership, Partition, RowFilter, Storage,
    TypeVersion, Unlisted,
};
use crate::model::gap::Gap;
use crate::model::name_map::NameMap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::SubscriptionOptions;
use crate::model::sql::TableName;

const COPY: Rules = Rules { no_copy: false, copy_schema: false, ddl: false };
const NO_COPY: Rules = Rules { no_copy: true, copy_schema: false, ddl: false };
const COPY_SCHEMA: Rules = Rules { no_copy: false, copy_schema: true, ddl: false };
const DDL: Rules = Rules { ddl: true, ..COPY_SCHEMA };

fn name(name: &str) -> TableName {
    TableName { schema: "s".into(), name: name.into() }
}

fn membership(row: &str) -> Membership {
    Membership {
        row: row.into(),
        attachments: "7".into(),
        version: "5".into(),
        actions: "iudt".into(),
        is_filtered: false,
        exception_count: None,
    }
}

fn column(number: i16, name: &str) -> ColumnVersion {
    ColumnVersion { number, name: name.into(), type_version: None }
}

fn listed<'a>(name: &'a TableName, source: &'a Fingerprint) -> Published<'a> {
    static NONE: LazyLock<ColumnFacts> = LazyLock::new(ColumnFacts::default);
    Published { name, source, columns: &NONE, is_detaching: false }
}

fn fingerprint(oid: u32) -> Fingerprint {
    Fingerprint {
        unlisted: None,
        oid: SourceOid(oid),
        memberships: vec![membership("all 1")],
        columns: Some(vec![column(1, "id"), column(2, "v")]),
        actions: "iudt".into(),
        row_filter: RowFilter::None,
        column_list: None,
        partitions: Vec::new(),
        storage: Storage {
            filenode: oid,
            toast_table: Some(50),
            tablespace: 0,
            is_from_truncate: false,
        },
    }
}

fn partition(oid: u32, called: &str, began_empty: bool) -> Partition {
    Partition {
        oid: SourceOid(oid),
        attached: "7".into(),
        began_empty,
        name: Some(name(called)),
        filenode: oid,
    }
}

fn streaming(contents: Contents) -> TableState {
    TableState::Streaming { copy_lsn: Some(Lsn(9)), contents }
}

/// A table that was copied, and is in step.
fn record(called: &str, oid: u32, target: Option<u32>) -> TableRecord {
    TableRecord::from(RecordFields {
        name: name(called),
        source: fingerprint(oid),
        is_published: true,
        target: target.map(TargetOid),
        common_name: name(called),
        state: streaming(Contents::InSync),
        history: History::default(),
    })
}

/// Reads "a=1 b=2" as names with their OIDs.
fn pairs(text: &str) -> Vec<(TableName, u32)> {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(called, oid)| (name(called), oid.parse().unwrap())).collect()
}

/// The target's tables from 90 on are empty.
fn target(text: &str) -> TargetNames {
    let mut names: TargetNames =
        pairs(text).into_iter().map(|(name, oid)| (TargetOid(oid), name)).collect();
    names.empty = (90..100).map(TargetOid).collect();
    names
}

fn word(state: &TableState) -> &'static str {
    match state {
        TableState::New => "new",
        TableState::Copying { .. } => "copying",
        TableState::Stale { method: CopyMethod::Reload, .. } => "reload",
        TableState::Stale { .. } => "stale",
        TableState::Streaming { contents: Contents::InSync, .. } => "streams",
        TableState::Streaming { contents: Contents::ToCompare(_), .. } => "compare",
    }
}

fn run(saved: &[TableRecord], source: &str, on_target: &str, rules: Rules) -> Reconciled {
    let tables: Vec<_> =
        pairs(source).into_iter().map(|(name, oid)| (name, fingerprint(oid))).collect();
    let published: Vec<_> = tables.iter().map(|(name, source)| listed(name, source)).collect();
    reconcile(saved, &published, (&target(on_target), &NameMap::default()), rules)
}

/// Each record as "source OID>target OID state", in brackets if it has left. Then what is to rename.
fn summary(out: &Reconciled) -> String {
    let record = |record: &TableRecord| {
        let state =
            if out.blocked.contains(&record.oid()) { "blocked" } else { word(&record.state) };
        let text = format!(
            "{}>{} {state}",
            record.oid(),
            record.target.map_or("-".into(), |oid| oid.to_string())
        );
        if record.is_published { text } else { format!("[{text}]") }
    };
    let renames =
        out.renames.iter().map(|rename| format!("rename {} {}", rename.from.name, rename.to.name));
    out.records.iter().map(record).chain(renames).collect::<Vec<_>>().join(", ")
}

#[test]
fn each_table_keeps_its_target_through_renames_on_either_side() {
    let saved = [record("a", 1, Some(11)), record("b", 2, Some(12))];
    for (what, source, target, rules, expected) in [
        ("nothing", "a=1 b=2", "a=11 b=12", COPY, "1>11 streams, 2>12 streams"),
        ("rename on both", "c=1 b=2", "c=11 b=12", COPY, "1>11 streams, 2>12 streams"),
        (
            "rename on the source",
            "c=1 b=2",
            "a=11 b=12",
            COPY,
            "1>11 streams, 2>12 streams, rename a c",
        ),
        (
            "rename onto a stranger",
            "c=1 b=2",
            "a=11 b=12 c=90",
            COPY,
            "1>11 streams, 2>12 streams, rename a c",
        ),
        (
            "rename on the target",
            "a=1 b=2",
            "c=11 b=12",
            COPY,
            "1>11 streams, 2>12 streams, rename c a",
        ),
        ("swap on both", "b=1 a=2", "b=11 a=12", COPY, "1>11 streams, 2>12 streams"),
        (
            "swap on the source",
            "b=1 a=2",
            "a=11 b=12",
            COPY,
            "1>11 streams, 2>12 streams, rename a b, rename b a",
        ),
        (
            "swap on the target",
            "a=1 b=2",
            "b=11 a=12",
            COPY,
            "1>11 streams, 2>12 streams, rename b a, rename a b",
        ),
        (
            "rotation on both",
            "a=3 b=2 c=1",
            "a=90 b=12 c=11",
            COPY,
            "3>90 new, 2>12 streams, 1>11 streams",
        ),
        (
            "rotation, no copy",
            "a=3 b=2 c=1",
            "a=90 b=12 c=11",
            NO_COPY,
            "3>90 streams, 2>12 streams, 1>11 streams",
        ),
        (
            "rotation on the source",
            "a=3 b=2 c=1",
            "a=11 b=12",
            COPY,
            "3>- blocked, 2>12 streams, 1>11 streams, rename a c",
        ),
        ("rotation on the target", "a=1 b=2", "a=90 b=12 c=11", COPY, "1>90 new, 2>12 streams"),
        ("the same, no copy", "a=1 b=2", "a=90 b=12 c=11", NO_COPY, "1>90 compare, 2>12 streams"),
        ("target replaced, with rows", "a=1 b=2", "a=13 b=12", COPY, "1>13 compare, 2>12 streams"),
        ("target dropped", "a=1 b=2", "b=12", COPY, "1>11 streams, 2>12 streams"),
        ("target dropped, to create", "a=1 b=2", "b=12", COPY_SCHEMA, "1>- new, 2>12 streams"),
        ("source dropped", "b=2", "a=11 b=12", COPY, "2>12 streams, [1>11 streams]"),
        ("source replaced", "a=3 b=2", "a=11 b=12", COPY, "3>11 stale, 2>12 streams, [1>- new]"),
        (
            "source replaced, no copy",
            "a=3 b=2",
            "a=11 b=12",
            NO_COPY,
            "3>11 stale, 2>12 streams, [1>11 streams]",
        ),
        ("both replaced", "a=3 b=2", "a=90 b=12", COPY, "3>90 new, 2>12 streams, [1>11 streams]"),
        ("b takes a's place", "a=2", "a=11 b=12", COPY, "2>12 streams, [1>11 streams], rename b a"),
        (
            "a's target is given to c",
            "b=2 c=3",
            "c=11 b=12",
            COPY,
            "2>12 streams, 3>11 new, [1>- new]",
        ),
    ] {
        let out = run(&saved, source, target, rules);
        assert_eq!(summary(&out), expected, "{what}");
        let again = run(&out.records, source, target, rules);
        assert_eq!(
            (again.records, again.notices),
            (out.records, Vec::new()),
            "{what}, a second time"
        );
    }
}

#[test]
fn a_table_that_is_replaced_again_and_again_leaves_one_record() {
    let mut records = vec![record("a", 1, Some(11))];
    for oid in 2..9 {
        records = run(&records, &format!("a={oid}"), "a=11", NO_COPY).records;
    }
    assert_eq!(records.iter().map(|record| record.oid().0).collect::<Vec<_>>(), [8, 7]);
}

#[test]
fn each_kind_of_gap_is_found() {
    use Gap::*;
    fn rewrite(table: &mut Fingerprint) {
        (table.storage.filenode, table.storage.toast_table) = (70, Some(71));
    }
    fn alter_publication(table: &mut Fingerprint) {
        table.memberships[0].version = "6".into();
    }
    fn set_columns(table: &mut Fingerprint, columns: &[(i16, &str)]) {
        table.columns = Some(columns.iter().map(|&(number, name)| column(number, name)).collect());
    }
    let compare = |gap| streaming(Contents::ToCompare(gap));
    let copy =
        |gap| TableState::Stale { previous_copy: Some(Lsn(9)), method: CopyMethod::InPlace(gap) };
    let none = || streaming(Contents::InSync);
    type Case = (&'static str, fn(&mut Fingerprint), TableState);
    let cases: [Case; 21] = [
        ("nothing", |_| {}, none()),
        ("one more publication", |t| t.memberships.push(membership("all 2")), none()),
        ("VACUUM FULL", |t| t.storage.filenode = 70, none()),
        (
            "TRUNCATE",
            |t| t.storage = Storage { filenode: 70, is_from_truncate: true, ..Storage::default() },
            none(),
        ),
        ("a rewrite", rewrite, compare(Rewritten)),
        ("a row filter", |t| t.row_filter = RowFilter::Digest("x".into()), copy(OtherFilter)),
        ("a column list", |t| t.column_list = Some(vec![1]), copy(OtherFilter)),
        (
            "fewer actions",
            |t| {
                t.actions = "iu".into();
                alter_publication(t)
            },
            none(),
        ),
        ("a rename, or what was undone", alter_publication, compare(PublicationChanged)),
        (
            "the same with a rewrite",
            |t| {
                alter_publication(t);
                rewrite(t)
            },
            compare(PublicationChanged),
        ),
        (
            "dropped and added",
            |t| t.memberships[0].row = "all 2".into(),
            compare(PublicationChanged),
        ),
        (
            "detached and attached",
            |t| t.memberships[0].attachments = "8".into(),
            compare(PublicationChanged),
        ),
        (
            "only a publication of inserts lasted",
            |t| {
                t.memberships[0].actions = "i".into();
                t.memberships.push(membership("all 2"))
            },
            compare(PublicationChanged),
        ),
        ("a partition created", |t| t.partitions.push(partition(3, "q", true)), none()),
        (
            "a partition attached",
            |t| t.partitions.push(partition(3, "q", false)),
            compare(PartitionsChanged),
        ),
        ("a partition dropped", |t| t.partitions.clear(), compare(PartitionsChanged)),
        ("a column added", |t| set_columns(t, &[(1, "id"), (2, "v"), (3, "w")]), none()),
        ("a column dropped", |t| set_columns(t, &[(1, "id")]), none()),
        ("a column replaced", |t| set_columns(t, &[(1, "id"), (3, "v")]), compare(ColumnsChanged)),
        (
            "two columns swapped",
            |t| set_columns(t, &[(1, "v"), (2, "id")]),
            compare(ColumnsChanged),
        ),
        (
            "a column added, and VACUUM FULL",
            |t| {
                set_columns(t, &[(1, "id"), (2, "v"), (3, "w")]);
                t.storage.filenode = 70
            },
            compare(ColumnsChanged),
        ),
    ];
    for (what, change, expected) in cases {
        let mut old = record("a", 1, Some(11));
        old.source.partitions = vec![partition(2, "p", true)];
        let mut source = old.source.clone();
        change(&mut source);
        assert_eq!(
            next(&old, listed(&old.name, &source), &target("a=11")).state,
            expected,
            "{what}"
        );
    }
}

fn next(old: &TableRecord, now: Published, names: &TargetNames) -> TableRecord {
    reconcile(std::slice::from_ref(old), &[now], (names, &NameMap::default()), COPY)
        .records
        .remove(0)
}

#[test]
fn a_new_column_is_compared_unless_the_old_rows_have_one_value_on_both_servers() {
    for (on_source, on_target, was_dropped_before, expected) in [
        (None, None, false, "streams"),
        (None, Some(None), false, "streams"),
        (Some("7"), Some(Some("7")), false, "streams"),
        (Some("7"), Some(Some("8")), false, "compare"),
        (Some("7"), None, false, "compare"),
        (None, Some(Some("8")), false, "compare"),
        (None, Some(None), true, "compare"),
    ] {
        let mut old = record("a", 1, Some(11));
        let mut names = target("a=11");
        let added = if was_dropped_before { "v" } else { "w" };
        let mut source = Fingerprint { columns: Some(vec![column(1, "id")]), ..old.source.clone() };
        old = next(&old, listed(&old.name, &source), &names);
        source.columns = Some(vec![column(1, "id"), column(3, added)]);
        let mut columns = ColumnFacts::default();
        columns.old_rows_values.extend(on_source.map(|value: &str| (added.into(), value.into())));
        names.old_rows_values.extend(
            on_target
                .map(|value: Option<&str>| ((TargetOid(11), added.into()), value.map(Into::into))),
        );
        let now = Published { columns: &columns, ..listed(&old.name, &source) };
        assert_eq!(word(&next(&old, now, &names).state), expected, "{on_source:?} {on_target:?}");
    }
}

#[test]
fn a_type_may_get_new_labels_and_no_other_change() {
    let version = TypeVersion::of(&[(0, 3), (20, 5), (22, 7)]).unwrap();
    for (members, holds) in [
        (&[(22, 7), (0, 3), (20, 5)][..], true),
        (&[(0, 3), (20, 5), (22, 7), (25, 1)], true),
        (&[(0, 3), (20, 6), (22, 7)], false),
        (&[(0, 4), (20, 5), (22, 7)], false),
        (&[], false),
    ] {
        assert_eq!(version.holds_for(members), holds, "{members:?}");
    }
}

#[test]
fn a_schema_copy_is_asked_for_a_new_partition_and_not_for_a_renamed_one() {
    let mut old = record("a", 1, Some(11));
    old.source.partitions = vec![partition(2, "p", true)];
    for (partitions, on_target, lacks_partition, renames) in [
        (vec![partition(2, "p", true)], "a=11", false, 0),
        (vec![partition(2, "p", true), partition(3, "q", true)], "a=11 p=12", true, 0),
        (vec![partition(2, "p", true), partition(3, "q", true)], "a=11 p=12 q=13", false, 0),
        (vec![partition(2, "q", true)], "a=11 p=12", false, 1),
    ] {
        let source = Fingerprint { partitions, ..old.source.clone() };
        let published = [listed(&old.name, &source)];
        let out = reconcile(
            std::slice::from_ref(&old),
            &published,
            (&target(on_target), &NameMap::default()),
            COPY_SCHEMA,
        );
        assert_eq!(
            (out.lacks_partition, out.renames.len()),
            (lacks_partition, renames),
            "{on_target}"
        );
    }
}

#[test]
fn a_comparison_counts_only_for_the_table_that_it_saw() {
    use Gap::{ColumnsChanged, Rewritten};
    for (gap, comparison, filenode, expected) in [
        (Rewritten, Comparison::Equal, 1, Some("streams")),
        (Rewritten, Comparison::Equal, 70, None),
        (Rewritten, Comparison::Vacuumed, 1, Some("streams")),
        (ColumnsChanged, Comparison::Vacuumed, 1, None),
        (Rewritten, Comparison::Different { how: String::new() }, 1, Some("stale")),
        (Rewritten, Comparison::NotComparable { why: String::new() }, 1, Some("stale")),
    ] {
        let mut record = TableRecord::from(RecordFields {
            state: streaming(Contents::ToCompare(gap)),
            ..(*record("a", 1, Some(11))).clone()
        });
        let compared =
            Compared { source: record.source.clone(), target: TargetOid(11), comparison };
        record.source.storage.filenode = filenode;
        assert_eq!(
            after_comparison(&record, &compared, &mut Vec::new()).as_ref().map(word),
            expected
        );
    }
}

#[test]
fn a_new_source_s_tables_are_matched_by_name_whatever_their_oids() {
    let saved = [record("a", 1, Some(11)), record("b", 2, Some(12)), record("gone", 3, Some(13))];
    let tables =
        [(name("a"), fingerprint(2)), (name("b"), fingerprint(1)), (name("c"), fingerprint(3))];
    let published: Vec<_> = tables.iter().map(|(name, source)| listed(name, source)).collect();
    let out =
        run(&match_by_name(&saved, &published), "a=2 b=1 c=3", "a=11 b=12 gone=13 c=14", COPY);
    assert_eq!(summary(&out), "2>11 reload, 1>12 reload, 3>14 new");
}

#[test]
fn a_table_that_ddl_created_is_copied_only_if_the_stream_may_lack_its_rows() {
    for (history, membership, rules, expected) in [
        (Unlisted::Created, "table 1", DDL, "streams"),
        (Unlisted::PerhapsPublishedLater, "all 1", DDL, "streams"),
        (Unlisted::PerhapsPublishedLater, "table 1", DDL, "stale"),
        (Unlisted::HasOtherPartitions, "all 1", DDL, "stale"),
        (Unlisted::Moved, "all 1", DDL, "stale"),
        (Unlisted::Moved, "all 1", Rules { no_copy: true, ..DDL }, "streams"),
    ] {
        let mut old = record("a", 1, Some(11));
        old.source.unlisted = Some(history);
        let mut source = fingerprint(1);
        source.memberships[0].row = membership.into();
        let published = [listed(&old.name, &source)];
        let out =
            reconcile(&[old.clone()], &published, (&target("a=11"), &NameMap::default()), rules);
        assert_eq!(summary(&out), format!("1>11 {expected}"), "{history:?} {membership}");
    }
}

#[test]
fn a_detached_partition_is_copied_as_its_root_would_be() {
    for (state, rules, expected) in [
        (streaming(Contents::InSync), DDL, "stale"),
        (streaming(Contents::InSync), COPY_SCHEMA, "stale"),
        (TableState::Copying { previous_copy: None, method: CopyMethod::Reload }, DDL, "reload"),
        (TableState::New, DDL, "new"),
        (streaming(Contents::InSync), NO_COPY, "streams"),
    ] {
        let mut root =
            TableRecord::from(RecordFields { state, ..(*record("root", 1, Some(11))).clone() });
        root.source.partitions.push(partition(2, "leaf", true));
        let out = run(&[root], "leaf=2 root=1", "root=11 leaf=12", rules);
        assert_eq!(word(&out.records[0].state), expected);
    }
}

fn registry(state: TableState) -> TableRegistry {
    TableRegistry::restore(
        vec![TableRecord::from(RecordFields { state, ..(*record("a", 1, Some(11))).clone() })],
        &SubscriptionOptions::default(),
    )
}

#[test]
fn each_event_leads_from_each_state_to_one_other() {
    const TABLE: &[SourceOid] = &[SourceOid(1)];
    let previous_copy = Some(Lsn(9));
    let stale = |method| TableState::Stale { previous_copy, method };
    let copying = |method| TableState::Copying { previous_copy, method };
    let request = |method| TableEvent::CopiesRequested { tables: TABLE, method };
    let in_sync = || streaming(Contents::InSync);
    let rewritten = || streaming(Contents::ToCompare(Gap::Rewritten));
    let reload = CopyMethod::Reload;
    let repair = CopyMethod::InPlace(Gap::RepairRequested);
    let caught_up = [CaughtUp { snapshot_lsn: Lsn(20), source: fingerprint(1), rows: 0 }];
    let cases = [
        (
            TableState::New,
            TableEvent::CopiesBegin,
            TableState::Copying { previous_copy: None, method: reload },
        ),
        (stale(repair), TableEvent::CopiesBegin, copying(repair)),
        (in_sync(), TableEvent::CopiesBegin, in_sync()),
        (copying(reload), TableEvent::CopiesCaughtUp(&caught_up), TableState::copied_at(Lsn(20))),
        (
            copying(repair),
            TableEvent::CopyGivenUp { table: TABLE[0], copy_lsn: Lsn(9) },
            streaming(Contents::ToCompare(Gap::RepairRequested)),
        ),
        (
            copying(reload),
            TableEvent::CopyGivenUp { table: TABLE[0], copy_lsn: Lsn(9) },
            copying(reload),
        ),
        (in_sync(), request(repair), stale(repair)),
        (stale(repair), request(reload), stale(reload)),
        (stale(reload), request(repair), stale(reload)),
        (in_sync(), TableEvent::RowMissing(TABLE[0]), stale(CopyMethod::InPlace(Gap::RowMissing))),
        (
            in_sync(),
            TableEvent::TargetsUnfit(TABLE),
            streaming(Contents::ToCompare(Gap::TargetWasUnfit)),
        ),
        (TableState::New, TableEvent::TargetsUnfit(TABLE), TableState::New),
        (rewritten(), TableEvent::GapAccepted(TABLE[0]), in_sync()),
        (
            copying(repair),
            TableEvent::GapAccepted(TABLE[0]),
            stale(CopyMethod::InPlace(Gap::ExtraRowsKept)),
        ),
        (
            in_sync(),
            TableEvent::PositionLost,
            TableState::Streaming { copy_lsn: None, contents: Contents::InSync },
        ),
        (in_sync(), TableEvent::Ddl(DdlEvent::DidNotFit(TABLE)), in_sync()),
        (
            in_sync(),
            TableEvent::Ddl(DdlEvent::SetUnlogged(TABLE)),
            stale(CopyMethod::InPlace(Gap::Republished)),
        ),
        (
            in_sync(),
            TableEvent::Ddl(DdlEvent::MayDiffer(&[TargetOid(11)], Gap::ComputedValues)),
            streaming(Contents::ToCompare(Gap::ComputedValues)),
        ),
    ];
    for (number, (before, event, after)) in cases.into_iter().enumerate() {
        let transition = registry(before.clone()).handle(event);
        assert_eq!(transition.tables().records()[0].state(), &after, "case {number}");
        assert_eq!(transition.changed().len(), usize::from(before != after), "case {number}");
    }
}

#[test]
fn nobody_sees_a_transition_before_its_commit() {
    let mut registry = registry(streaming(Contents::InSync));
    let earlier = registry.tables().clone();
    let transition = registry.handle(TableEvent::Ddl(DdlEvent::Dropped(&[SourceOid(1)])));
    assert_eq!(transition.gone(), [SourceOid(1)]);
    assert!(registry.tables().get(SourceOid(1)).is_some());
    registry.commit(transition);
    assert!(registry.tables().get(SourceOid(1)).is_none());
    assert!(earlier.get(SourceOid(1)).is_some());
}

#[test]
fn ddl_on_one_table_copies_no_record_of_another() {
    let registry = TableRegistry::restore(
        vec![record("a", 1, Some(11)), record("b", 2, Some(12))],
        &Default::default(),
    );
    let event = DdlEvent::MayDiffer(&[TargetOid(11)], Gap::ComputedValues);
    let transition = registry.handle(TableEvent::Ddl(event));
    let pairs = registry.tables().records().iter().zip(transition.tables().records());
    assert_eq!(
        pairs.map(|(old, new)| std::ptr::eq::<RecordFields>(&**old, &**new)).collect::<Vec<_>>(),
        [false, true]
    );
}
