//! A table has the columns key, unique and other. A change is its operation's letter and its cells as
//! the stream has them, with `_` for an unchanged one.

use OnConflict::*;
use pgmi_wire::{Cell, Operation, RowChanges};

use super::*;
use crate::model::options::OnConflict;
use crate::sql::{FindBy, OtherUnique, SetRules};

#[derive(Clone, Copy)]
enum ModelTable {
    KeyOnly,
    TwoUniques,
    /// As `TwoUniques`, and the target has no column of its own.
    SameColumns,
    /// The second index is on a type in which different bytes can be equal.
    Inexact,
    Exclusion,
    KeyWithNoIndex,
    Full,
}

fn rules(table: ModelTable) -> SetRules {
    let keys = if matches!(table, ModelTable::Full) { vec![0, 1, 2] } else { vec![0] };
    let unique = OtherUnique { index: 1, cells: vec![1], is_plain: true };
    SetRules {
        find_by: match table {
            ModelTable::Full => FindBy::WholeRow,
            ModelTable::KeyWithNoIndex => FindBy::OtherKey,
            _ => FindBy::UniqueKey,
        },
        width: 3,
        restores_rows: false,
        identifying: (0..keys.len()).collect(),
        keys,
        uniques: matches!(
            table,
            ModelTable::TwoUniques | ModelTable::SameColumns | ModelTable::Inexact
        )
        .then_some(unique)
        .into_iter()
        .collect(),
        ordered_by: matches!(table, ModelTable::Exclusion).then(|| vec![0, 1]),
        sends_whole_rows: matches!(table, ModelTable::SameColumns),
        collides_by_bytes: !matches!(table, ModelTable::Inexact),
    }
}

fn text<'a>(cells: impl Iterator<Item = Cell<'a>>) -> String {
    cells.map(|cell| if let Cell::Value([byte]) = cell { char::from(*byte) } else { '_' }).collect()
}

/// `stored` has the target's rows, if they are looked up.
fn describe(
    table: ModelTable,
    changes: &str,
    stored: Option<&str>,
    policy: Option<OnConflict>,
) -> String {
    let rules = rules(table);
    let mut rows = RowChanges::default();
    for change in changes.split(' ') {
        let operation = match &change[..1] {
            "I" => Operation::Insert,
            "U" => Operation::Update,
            _ => Operation::Delete,
        };
        let cells = change.as_bytes()[1..].chunks(1);
        rows.push_cells(
            operation,
            cells.map(|cell| if cell == b"_" { Cell::Unchanged } else { Cell::Value(cell) }),
        );
    }
    let Some(mut changes) = Changes::new(&rules, rows.iter()) else { return "not logged".into() };
    let value_of = |changes: &Changes, value: ValueId| {
        text(changes.new_cells(changes.first_uses[value].1)[1..2].iter().copied())
    };
    let found = stored.map(|stored| {
        let with = |from: usize, wanted: String| -> Vec<RowVersionId> {
            let rows = stored
                .split_whitespace()
                .enumerate()
                .filter(|(_, row)| row[from..].starts_with(&wanted));
            rows.map(|(at, _)| RowVersionId(at.to_string())).collect()
        };
        Found {
            by_key: (0..changes.key_count())
                .map(|key| with(0, text(changes.key_cells(key))))
                .collect(),
            by_value: (0..changes.first_uses.len())
                .map(|value| with(1, value_of(&changes, value)))
                .collect(),
        }
    });
    let plan = match plan(&mut changes, found.as_ref(), policy) {
        Ok(plan) => plan,
        Err(why) => return format!("{why:?}"),
    };
    let key = |key| text(changes.key_cells(key));
    let new = |change| text(changes.new_cells(change).iter().copied());
    let mut words: Vec<String> =
        plan.absent_keys.iter().map(|&id| format!("no-key:{}", key(id))).collect();
    words.extend(plan.free_values.iter().map(|free| {
        let check = if free.is_proved_in_order { "proved" } else { "no-value" };
        format!("{check}:{}", value_of(&changes, free.value))
    }));
    for (at, round) in plan.rounds.iter().enumerate() {
        words.extend((at > 0).then(|| "|".to_owned()));
        words.extend(round.deletes.iter().map(|&origin| match origin {
            RowOrigin::Key(id) => format!("D{}", key(id)),
            RowOrigin::Holder(id) => format!("D?{}", value_of(&changes, id)),
        }));
        words.extend(
            round
                .updates
                .iter()
                .map(|update| format!("U{}>{}", key(update.key), new(update.change))),
        );
        words.extend(round.inserts.iter().map(|&change| format!("I{}", new(change))));
    }
    words.extend(plan.findings.iter().map(|(change, finding)| format!("{change}:{finding:?}")));
    words.extend(
        (stored.is_none() && plan.rounds.len() == 1 && plan.as_changes(&changes).is_none())
            .then(|| "final".into()),
    );
    words.join(" ")
}

#[test]
fn each_row_gets_one_write_and_the_rest_is_left_for_the_target_to_check() {
    use ModelTable::*;
    for (table, changes, expected) in [
        (KeyOnly, "I1ax U1by1", "I1by"),
        (KeyOnly, "I1ax U1b_1", "I1bx"),
        (KeyOnly, "U1a_1 U1b_1", "U1>1b_"),
        (KeyOnly, "U1ax1 D1", "D1"),
        (KeyOnly, "D1 I1ax D1 I1by", "D1 I1by"),
        (KeyOnly, "I3cx U2bx2 D1", "D1 U2>2bx I3cx"),
        (KeyOnly, "I1ax D1", "no-key:1"),
        (KeyOnly, "I1ax U2ax1", "no-key:1 I2ax"),
        (KeyOnly, "U2ax1 U3ax2", "no-key:2 U1>3ax"),
        (KeyOnly, "U3ax1 U1bx2", "U1>3ax | U2>1bx"),
        (KeyOnly, "D1 U1bx2", "D1 U2>1bx"),
        (KeyOnly, "I1ax I1bx", "Conflict"),
        (KeyOnly, "D1 U1ax1", "Missing(1)"),
        (TwoUniques, "U1ax1 U1bx1 U1by1", "no-value:a proved:b U1>1by"),
        (TwoUniques, "D3 U1ax1 U2bx2 I4cx", "proved:a proved:b proved:c D3 U1>1ax U2>2bx I4cx"),
        (TwoUniques, "U1ax1 D3 U2bx2", "no-value:a proved:b D3 U1>1ax U2>2bx"),
        (TwoUniques, "U1ax1 U2bx2 D2", "no-value:a no-value:b D2 U1>1ax"),
        (TwoUniques, "I1ax U2bx2 I3cx", "no-value:a proved:b proved:c U2>2bx I1ax I3cx"),
        (TwoUniques, "U3ax1 U1bx2", "no-value:a no-value:b U1>3ax | U2>1bx"),
        (TwoUniques, "I1ax D1 I2ax", "no-key:1 no-value:a I2ax"),
        (TwoUniques, "I1ax I2ax D1", "Conflict"),
        (TwoUniques, "U1_x1", "not logged"),
        (SameColumns, "U3ax1 U1bx2", "no-value:a no-value:b D2 U1>3ax I1bx"),
        (SameColumns, "U3ax1 U1b_2", "no-value:a no-value:b U1>3ax | U2>1b_"),
        (Exclusion, "U1ax1 U1ay1 I2bx U2by2", "U1>1ay I2by"),
        (Exclusion, "U1ax1 U1bx1", "U1>1ax | U1>1bx"),
        (Exclusion, "I1ax U2bx2 D3", "I1ax | U2>2bx | D3"),
        (Exclusion, "I1ax D1", "I1ax | D1"),
        (Full, "D1ax D1ax", "D1ax D1ax"),
        (Full, "I1ax I1ax D1ax", "I1ax"),
        (Full, "U1b_1ax U1c_1bx", "U1ax>1c_"),
        (Full, "U1cx1bx U1bx1ax", "U1bx>1cx U1ax>1bx final"),
    ] {
        assert_eq!(describe(table, changes, None, Some(Overwrite)), expected, "{changes}");
    }
}

#[test]
fn after_a_lookup_conflicts_and_missing_rows_are_resolved_as_they_would_be_one_by_one() {
    use ModelTable::*;
    for (table, stored, policy, changes, expected) in [
        (TwoUniques, "1ax 2bx", None, "U1tx1 U2ax2 U1bx1", "U1>1tx | U2>2ax | U1>1bx"),
        (SameColumns, "1ax 2bx", None, "U1tx1 U2ax2 U1bx1", "D2 U1>1bx I2ax"),
        (SameColumns, "1ax 2bx", None, "U1tx1 U2ax2 U2a_2 U2cy2 D1", "D1 D2 I2cy"),
        (SameColumns, "1ax 2bx", None, "U1tx1 U2a_2 U1b_1", "U1>1tx | U2>2a_ | U1>1b_"),
        (TwoUniques, "1ax", None, "U1bx1 I2ax", "U1>1bx I2ax"),
        (TwoUniques, "1ax", None, "I2ax U1bx1", "Conflict"),
        (KeyOnly, "", None, "D1", "Missing(0)"),
        (KeyOnly, "1ax", Some(Stop), "I1bx D1", "Conflict"),
        (KeyOnly, "", Some(Stop), "U1ax1 U1bx1 D1", "0:Missing 1:Missing 2:Missing"),
        (KeyOnly, "1ax", Some(Skip), "I1bx I2bx U1c_1", "U1>1c_ I2bx 0:Skipped"),
        (KeyOnly, "1ax 2ax", Some(Skip), "U2bx1 D1", "D1 0:Skipped"),
        (TwoUniques, "9ax", Some(Skip), "I1ax U1bx1", "0:Skipped 1:Missing"),
        (TwoUniques, "1ax 9cx", Some(Skip), "U1bx1 U1cx1", "U1>1bx 1:Skipped"),
        (Inexact, "1ax 9cx", Some(Skip), "U1cx1 U1bx1", "U1>1bx 0:Skipped"),
        (Inexact, "1ax 9cx", Some(Skip), "U1bx1 U1cx1", "Ambiguous"),
        (KeyOnly, "1ax", Some(Overwrite), "I1bx", "U1>1bx 0:Overwrote"),
        (KeyOnly, "1ax 2ax", Some(Overwrite), "U2bx1", "D2 U1>2bx 0:Overwrote"),
        (KeyOnly, "", Some(Overwrite), "U1ax1 U1b_1 U2a_2", "I1bx 0:MissingAndInserted 2:Missing"),
        (TwoUniques, "1ax 9bx", Some(Overwrite), "I1bx", "D?b U1>1bx 0:Overwrote"),
        (KeyWithNoIndex, "1ax 1bx", Some(Stop), "D1", "Ambiguous"),
        (KeyWithNoIndex, "1ax", Some(Stop), "I1bx D1", "Ambiguous"),
        (KeyWithNoIndex, "1ax", Some(Stop), "D1 I1bx U1cx1", "D1 I1cx"),
        (Full, "1ax 1ax", Some(Stop), "D1ax D1ax D1ax", "D1ax D1ax 2:Missing"),
    ] {
        assert_eq!(
            describe(table, changes, Some(stored), policy),
            expected,
            "{changes} on {stored}"
        );
    }
}
