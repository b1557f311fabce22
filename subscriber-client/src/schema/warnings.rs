//! Tables for which pgmi cannot promise that each row arrives once and unaltered. `check` and `run`
//! print the same warnings.

use crate::model::error::{Error, Result, SqlState};
use crate::model::sql::{self, pretty};
use crate::pg::{Connection, bind};
use crate::source::{SourceInfo, SourceTable, keys_unique_per_partition, slot};
use crate::target::{MemberKind, TargetTable};

/// A source table, and the target table that its rows go to.
#[derive(Clone, Copy)]
pub struct TablePair<'a> {
    pub source: &'a SourceTable,
    pub target: &'a TargetTable,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Warning {
    pub what: String,
    pub fix: String,
}

pub fn find(
    pairs: &[TablePair],
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<Warning>> {
    let mut warnings = Vec::new();
    for &TablePair { source: table, target: copy } in pairs {
        warnings.extend(unlogged(table, copy));
        warnings.extend(foreign_partitions(copy));
        warnings.extend(generated_columns(table, copy, source, target)?);
    }
    let tables: Vec<&SourceTable> = pairs.iter().map(|pair| pair.source).collect();
    for (name, partitions) in keys_unique_per_partition(&tables, source)? {
        let alters =
            partitions.iter().map(|name| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;"));
        warnings.push(Warning {
            what: format!(
                "{name} is published through its root, and its partitions' keys do not include the partition key. \
                 An UPDATE or DELETE does not name its partition, so pgmi stops if its key matches several rows, \
                 and takes another partition's row if the target lacks the right one"
            ),
            fix: format!("on the source, run: {}", sql::join(alters, " ")),
        });
    }
    Ok(warnings)
}

fn unlogged(table: &SourceTable, copy: &TargetTable) -> Option<Warning> {
    let unlogged = copy.members_of_kind(MemberKind::Ordinary).filter(|member| member.is_unlogged);
    let names: Vec<&str> = unlogged.map(|member| member.name.as_str()).collect();
    if names.is_empty() {
        return None;
    }
    let alters = names.iter().map(|name| format!("ALTER TABLE {name} SET LOGGED;"));
    Some(Warning {
        what: format!(
            "the target has {} as UNLOGGED, so a crash there loses replicated rows, and only {} brings them back",
            sql::list(&names),
            table.name.resync_command()
        ),
        fix: format!("on the target, run: {}", sql::join(alters, " ")),
    })
}

/// Fails if a transaction that writes to one of the tables cannot be prepared.
pub fn check_apply_jobs(jobs: usize, pairs: &[TablePair]) -> Result<()> {
    for table in pairs.iter().map(|pair| pair.target).filter(|_| jobs > 1) {
        let why = match table.members_of_kind(MemberKind::Foreign).next() {
            Some(_) => "has foreign partitions, and a transaction that writes to one",
            None if table.is_of_citus() => {
                "is a table of Citus, and a transaction that writes to one"
            }
            None => continue,
        };
        return Err(Error::stop(
            format!("--apply-jobs {jobs} cannot work: {} {why} cannot be prepared", table.name),
            "leave out --apply-jobs",
        ));
    }
    Ok(())
}

fn foreign_partitions(table: &TargetTable) -> Option<Warning> {
    let first = table.members_of_kind(MemberKind::Foreign).next()?;
    Some(Warning {
        what: format!(
            "the target's {} has foreign partitions, such as {}. Their servers commit apart from pgmi's \
             position, so a failure during a commit can apply a transaction to them twice",
            table.name, first.name
        ),
        fix: "replicate to each of those servers directly, or run pgmi verify after every failure"
            .into(),
    })
}

/// Columns that the source sends, and that the target computes in another way.
fn generated_columns(
    table: &SourceTable,
    copy: &TargetTable,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<Warning>> {
    let mut warnings = Vec::new();
    for column in &table.columns {
        let computing = copy.family.iter().filter(|member| member.generated.contains(&column.name));
        let computing: Vec<&str> = computing.map(|member| member.name.as_str()).collect();
        let (Some(first), Some(twin)) = (computing.first(), copy.column(&column.name)) else {
            continue;
        };
        if column.is_generated() {
            let expressions = [
                generation(source, &table.name.quoted(), &column.name)?,
                generation(target, first, &column.name)?,
            ];
            if expressions.contains(&None) || expressions[0] == expressions[1] {
                continue;
            }
        }
        let shown = pretty(&column.name);
        let statements = if twin.is_virtual {
            format!(
                "ALTER TABLE {} DROP COLUMN {shown}, ADD COLUMN {shown} {};",
                copy.name_for_alter(),
                twin.type_name
            )
        } else {
            let tables = if twin.is_generated {
                vec![copy.name_for_alter()]
            } else {
                computing.iter().map(|&name| name.to_owned()).collect()
            };
            sql::join(
                tables.iter().map(|name| {
                    format!("ALTER TABLE {name} ALTER COLUMN {shown} DROP EXPRESSION;")
                }),
                " ",
            )
        };
        warnings.push(Warning {
            what: format!(
                "{first}.{shown} is a generated column on the target, so what it computes replaces the value that the source stores"
            ),
            fix: format!(
                "on the target, run: {statements}\n  then, if the table has been copied: {}",
                table.name.resync_command()
            ),
        });
    }
    Ok(warnings)
}

/// Printing the expression locks the table. `None` if that would wait.
fn generation(server: &mut Connection, table: &str, column: &str) -> Result<Option<String>> {
    let expression = bind!(
        "SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum \
         WHERE adrelid = to_regclass($1) AND attname = $2",
        table,
        column
    );
    match server.run_all(["SELECT set_config('lock_timeout', '100ms', true)".into(), expression]) {
        Ok(mut replies) => Ok(replies.pop().and_then(|reply| reply.get(0).ok())),
        Err(error) if error.sqlstate() == Some(SqlState::LOCK_NOT_AVAILABLE) => Ok(None),
        Err(error) => Err(error),
    }
}

/// For a new subscription with `--no-copy`, which takes an existing slot as it finds it.
pub fn of_used_slot(
    info: &SourceInfo,
    name: &str,
    source: &mut Connection,
) -> Result<Option<Warning>> {
    let Some(position) = info.slot.as_ref().and_then(|slot| slot.confirmed) else {
        return Ok(None);
    };
    Ok(slot::sign_of_use(source, name)?.map(|sign| Warning {
        what: format!(
            "slot {name} {sign}. It has only the changes after {position}; any earlier ones are gone, and with --no-copy they never reach the target"
        ),
        fix: "check with pgmi verify that the target has them, and if not, run pgmi resync --all".into(),
    }))
}
