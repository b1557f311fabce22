//! Tables for which pgmi could not promise that each row arrives once and unaltered. `check` and `run` refuse the same.

use rustc_hash::FxHashMap;

use crate::model::error::{Error, Result, SqlState};
use crate::model::oid::SourceOid;
use crate::model::sql::{self, TableName, pretty};
use crate::pg::types::Types;
use crate::pg::{Connection, bind};
use crate::source::{SourceTable, keys_unique_per_partition};
use crate::target::{MemberKind, TargetTable, is_narrower};

/// A source table, and the target table that its rows go to.
#[derive(Clone, Copy)]
pub struct TablePair<'a> {
    pub source: &'a SourceTable,
    pub target: &'a TargetTable,
}

/// `tables` are those of `pairs`, and those that the target does not have yet.
pub fn find(
    (tables, pairs): (&[&SourceTable], &[TablePair]),
    types: &Types,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<(SourceOid, Error)>> {
    let mut refusals = Vec::new();
    for &TablePair { source: table, target: copy } in pairs {
        let generated = generated_columns(table, copy, source, target)?;
        let all =
            of_target(copy).into_iter().chain(generated).chain(narrower_types(table, types, copy));
        refusals.extend(all.map(|error| (table.oid(), error)));
    }
    let oids: FxHashMap<&TableName, SourceOid> =
        tables.iter().map(|table| (&table.name, table.oid())).collect();
    for (name, partitions) in keys_unique_per_partition(tables, source)? {
        let alters =
            partitions.iter().map(|name| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;"));
        let error = Error::stop(
            format!(
                "{name} is published through its root, and its partitions' keys do not include the partition key. \
                 An UPDATE or DELETE does not name its partition, so it could take another partition's row"
            ),
            format!("on the source, run: {}", sql::join(alters, " ")),
        );
        refusals.extend(oids.get(&name).map(|&oid| (oid, error)));
    }
    Ok(refusals)
}

/// What is wrong with a target table, whatever the source's is.
pub fn of_target(table: &TargetTable) -> Option<Error> {
    if let Some(first) = table.members_of_kind(MemberKind::Foreign).next() {
        return Some(Error::stop(
            format!(
                "the target's {} has foreign partitions, such as {}. Their servers commit apart from pgmi's \
                 position, so a failure during a commit could apply a transaction to them twice",
                table.name, first.name
            ),
            "replicate to each of those servers directly, with a publication and a slot for each",
        ));
    }
    let unlogged = table.members_of_kind(MemberKind::Ordinary).filter(|member| member.is_unlogged);
    let names: Vec<&str> = unlogged.map(|member| member.name.as_str()).collect();
    let alters = names.iter().map(|name| format!("ALTER TABLE {name} SET LOGGED;"));
    (!names.is_empty()).then(|| {
        Error::stop(
            format!(
                "the target has {} as UNLOGGED, so a crash there would lose replicated rows",
                sql::list(&names)
            ),
            format!("on the target, run: {}", sql::join(alters, " ")),
        )
    })
}

/// Domains and composite types that hide a smaller length or precision on the target. The stream does not describe
/// what is inside them, so their values are not checked as others' are.
fn narrower_types(table: &SourceTable, types: &Types, copy: &TargetTable) -> Vec<Error> {
    let narrower = table.columns.iter().filter_map(|column| {
        let (sent, twin) = (types.get(&column.type_oid)?, copy.column(&column.name)?);
        if column.type_name != twin.type_name || sent.parts != twin.type_info.parts {
            return None;
        }
        let mut parts = sent.modifiers.iter().zip(&twin.type_info.modifiers);
        let part = parts.find_map(|(there, here)| here.as_ref().filter(|here| is_narrower(there.as_deref().unwrap_or(""), here)))?;
        Some(Error::stop(
            format!(
                "{}.{} is of type {}, which has {part} in it on the target, and so could change the source's values",
                copy.name,
                pretty(&column.name),
                twin.type_name
            ),
            "on the target, give that type the source's definition",
        ))
    });
    narrower.collect()
}

/// Fails if a transaction that writes to one of the tables cannot be prepared.
pub fn check_apply_jobs(jobs: usize, pairs: &[TablePair]) -> Result<()> {
    match pairs.iter().find(|pair| jobs > 1 && pair.target.is_of_citus()) {
        None => Ok(()),
        Some(pair) => Err(Error::stop(
            format!(
                "--apply-jobs {jobs} cannot work: {} is a table of Citus, and a transaction that writes to one cannot be prepared",
                pair.target.name
            ),
            "leave out --apply-jobs",
        )),
    }
}

/// Columns that the source sends, and that the target computes in another way.
fn generated_columns(
    table: &SourceTable,
    copy: &TargetTable,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<Error>> {
    let mut refusals = Vec::new();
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
        refusals.push(Error::stop(
    format!("{first}.{shown} is a generated column on the target, so what it computes would replace the source's value"),
    format!("on the target, run: {statements}"),
));
    }
    Ok(refusals)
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
