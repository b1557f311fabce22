//! Whether pgmi may replace the rows of a table on the target. Every copy and every repair asks here.
//!
//! pgmi destroys only what it wrote, unless the user asks for more. A row does not say who wrote it, so
//! pgmi counts the rows that it has put into each table. A table that holds more has other writers' rows.

use std::fmt;

use indicatif::HumanCount;
use serde::Deserialize;

use super::record::{CopyMethod, TableRecord};
use crate::model::error::Error;
use crate::model::gap::Gap;
use crate::model::sql::{self, TableName};

/// What is known of a table. The default of each field is the one that forbids nothing, so a caller may
/// ask early with the facts that it has. The one that writes the rows has them all.
#[derive(Debug, Clone, Copy, Default)]
pub struct RowFacts {
    /// The subscription has `--no-copy`, or had it when the table came.
    pub is_only_streamed: bool,
    pub lacks_actions: bool,
    /// Another subscription fills it too.
    pub is_shared: bool,
    /// A replica trigger or rule can change or drop the rows that arrive.
    pub alters_rows: bool,
    pub has_own_columns: bool,
    /// How many rows pgmi has put there, if that is known. `pgmi resync` forgets it.
    pub written_rows: Option<u64>,
    pub held_rows: u64,
    pub difference: RowDifference,
}

/// How the target's rows differ from the source's, by their keys.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
pub struct RowDifference {
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Permission {
    Empty,
    /// Only the rows that differ are written, in one transaction.
    InPlace {
        deletes_extra_rows: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Refusal {
    Shared,
    OnlyStreamed,
    LacksActions,
    AltersRows,
    MayBeIntended,
    UnknownWriter { rows: u64 },
    OwnValues { rows: u64 },
}

impl RowFacts {
    pub fn of(record: &TableRecord, no_copy: bool) -> Self {
        Self {
            is_only_streamed: no_copy || record.state.copy_lsn().is_none(),
            lacks_actions: !record.source.publishes_all_actions(),
            ..Self::default()
        }
    }
}

pub fn may_replace(method: CopyMethod, facts: &RowFacts) -> Result<Permission, Refusal> {
    let RowFacts { written_rows, held_rows, .. } = *facts;
    let RowDifference { missing, extra, different } = facts.difference;
    let in_place = |deletes_extra_rows: bool| Ok(Permission::InPlace { deletes_extra_rows });
    match method {
        CopyMethod::Reload => {
            return match written_rows {
                None if facts.is_shared => Err(Refusal::Shared),
                None => Ok(Permission::Empty),
                Some(written) if written == held_rows && !facts.has_own_columns => {
                    Ok(Permission::Empty)
                }
                Some(_) => in_place(false),
            };
        }
        CopyMethod::InPlace(Gap::RepairRequested) if facts.is_shared => {
            return Err(Refusal::Shared);
        }
        CopyMethod::InPlace(Gap::RepairRequested) => return in_place(true),
        CopyMethod::InPlace(Gap::ExtraRowsKept) => return in_place(false),
        // The copy itself was wanted, so only the rows are in question.
        CopyMethod::InPlace(Gap::CopyRestarted) => {}
        CopyMethod::InPlace(gap) if gap.may_be_intended() => return Err(Refusal::MayBeIntended),
        CopyMethod::InPlace(_) if facts.lacks_actions => return Err(Refusal::LacksActions),
        CopyMethod::InPlace(_) if facts.is_only_streamed => return Err(Refusal::OnlyStreamed),
        CopyMethod::InPlace(_) if facts.alters_rows => return Err(Refusal::AltersRows),
        CopyMethod::InPlace(_) => {}
    }
    match written_rows.and_then(|written| held_rows.checked_sub(written)) {
        Some(of_others) if of_others == extra => in_place(false),
        // A row that seems to be gone may only have another key now.
        Some(0) if facts.has_own_columns && missing > 0 => Err(Refusal::OwnValues { rows: extra }),
        Some(0) => in_place(true),
        Some(of_others) if extra + different > 0 => {
            Err(Refusal::UnknownWriter { rows: of_others.max(extra) })
        }
        None if extra > 0 => Err(Refusal::UnknownWriter { rows: extra }),
        _ => in_place(false),
    }
}

impl Refusal {
    /// The stop for tables that have this refusal. The gap is that of the first.
    pub fn stop(self, method: CopyMethod, tables: &[&TableName]) -> Error {
        let names = sql::list(tables);
        let Some(gap) = method.gap().filter(|_| self != Self::Shared) else {
            return Error::stop(
                format!("the rows of {names} cannot be replaced: {self}"),
                "remove this subscription with pgmi drop, delete its rows yourself, and start it again with --no-copy",
            );
        };
        let words = || tables.iter().map(sql::shell_word);
        let keep = match self {
            Self::UnknownWriter { .. } | Self::OwnValues { .. } => {
                "to copy it and keep the rows that the source lacks"
            }
            _ => "to go on with its rows as they are",
        };
        Error::stop(
            format!("{names} {gap}, and pgmi does not replace its rows unasked: {self}"),
            format!(
                "to empty it and copy it again: pgmi resync {}\n  or, {keep}: pgmi skip --table {}",
                sql::join(words(), " "),
                sql::join(words(), " --table ")
            ),
        )
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Shared => f.write_str("another subscription also fills it"),
            Self::OnlyStreamed => f.write_str("it is followed with --no-copy"),
            Self::LacksActions => f.write_str("its publications leave out some kinds of change"),
            Self::AltersRows => {
                f.write_str("a replica trigger or rule may have changed them on purpose")
            }
            Self::MayBeIntended => f.write_str("they may differ on purpose"),
            Self::UnknownWriter { rows } => {
                write!(f, "{} row(s) on the target may be another writer's", HumanCount(rows))
            }
            Self::OwnValues { rows } => write!(
                f,
                "the source lacks the keys of {} row(s), which would lose the values of the target's own columns",
                HumanCount(rows)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEEPS: Result<Permission, Refusal> =
        Ok(Permission::InPlace { deletes_extra_rows: false });
    const DELETES: Result<Permission, Refusal> =
        Ok(Permission::InPlace { deletes_extra_rows: true });
    const UNASKED: CopyMethod = CopyMethod::InPlace(Gap::Rewritten);

    #[test]
    fn a_row_that_the_source_lacks_is_deleted_only_if_the_count_shows_that_pgmi_wrote_it() {
        let unknown = |rows| Err(Refusal::UnknownWriter { rows });
        for (written_rows, held_rows, [missing, extra, different], has_own_columns, expected) in [
            (Some(10), 10, [0, 0, 10], true, KEEPS),
            (Some(10), 10, [0, 3, 0], true, DELETES),
            (Some(10), 10, [3, 3, 0], false, DELETES),
            (Some(10), 10, [3, 3, 0], true, Err(Refusal::OwnValues { rows: 3 })),
            (Some(10), 12, [1, 2, 10], true, KEEPS),
            (Some(10), 12, [0, 3, 0], false, unknown(3)),
            (Some(10), 12, [0, 0, 2], false, unknown(2)),
            (Some(10), 12, [1, 0, 0], false, KEEPS),
            (Some(10), 8, [3, 1, 0], false, unknown(1)),
            (Some(10), 8, [2, 0, 5], false, KEEPS),
            (None, 10, [0, 1, 0], false, unknown(1)),
            (None, 10, [1, 0, 1], false, KEEPS),
        ] {
            let difference = RowDifference { missing, extra, different };
            let facts = RowFacts {
                written_rows,
                held_rows,
                difference,
                has_own_columns,
                ..RowFacts::default()
            };
            assert_eq!(may_replace(UNASKED, &facts), expected, "{facts:?}");
            assert_eq!(may_replace(CopyMethod::InPlace(Gap::RepairRequested), &facts), DELETES);
            assert_eq!(may_replace(CopyMethod::InPlace(Gap::ExtraRowsKept), &facts), KEEPS);
        }
    }

    #[test]
    fn only_a_request_or_a_table_of_nothing_but_an_unfinished_copy_is_emptied() {
        for (written_rows, held_rows, has_own_columns, is_shared, expected) in [
            (None, 9, true, false, Ok(Permission::Empty)),
            (None, 9, false, true, Err(Refusal::Shared)),
            (Some(9), 9, false, false, Ok(Permission::Empty)),
            (Some(9), 9, true, false, KEEPS),
            (Some(8), 9, false, true, KEEPS),
            (Some(10), 9, false, false, KEEPS),
        ] {
            let facts = RowFacts {
                written_rows,
                held_rows,
                has_own_columns,
                is_shared,
                ..RowFacts::default()
            };
            assert_eq!(may_replace(CopyMethod::Reload, &facts), expected, "{facts:?}");
        }
    }

    #[test]
    fn a_table_that_may_differ_on_purpose_is_replaced_only_when_asked() {
        let plain = RowFacts::default();
        for (method, facts, refusal) in [
            (UNASKED, RowFacts { is_only_streamed: true, ..plain }, Refusal::OnlyStreamed),
            (UNASKED, RowFacts { lacks_actions: true, ..plain }, Refusal::LacksActions),
            (UNASKED, RowFacts { alters_rows: true, ..plain }, Refusal::AltersRows),
            (CopyMethod::InPlace(Gap::TargetReplaced), plain, Refusal::MayBeIntended),
            (CopyMethod::InPlace(Gap::ActionsAdded), plain, Refusal::MayBeIntended),
        ] {
            assert_eq!(may_replace(method, &facts), Err(refusal));
            assert_eq!(may_replace(CopyMethod::InPlace(Gap::RepairRequested), &facts), DELETES);
        }
    }
}
