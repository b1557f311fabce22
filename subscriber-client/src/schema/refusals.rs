//! Tables for which pgmi could not promise that each row arrives once and unaltered. `check` and `run` refuse the same.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql::{self, TableName, pretty};
use pgmi_core::model::types::Types;
use pgmi_core::sql::{MemberKind, TargetTable, is_narrower};
use rustc_hash::FxHashMap;

use crate::pg::Connection;
use crate::source::fence::Fence;
use crate::source::{Needs, SourceTable, keys_unique_per_partition};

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
        let code =
            copy.restriction(|name| table.columns.iter().any(|column| column.name == name)).err();
        let all = of_target(copy)
            .into_iter()
            .chain(code)
            .chain(generated)
            .chain(narrower_types(table, types, copy));
        refusals.extend(all.map(|error| (table.oid(), error)));
    }
    let oids: FxHashMap<&TableName, SourceOid> =
        tables.iter().map(|table| (&table.name, table.oid())).collect();
    for (name, partitions) in keys_unique_per_partition(tables, source)? {
        let publications: Vec<String> =
            source.column("SELECT quote_ident(pubname) FROM pg_publication WHERE pubviaroot")?;
        let names: Vec<String> = partitions.iter().map(ToString::to_string).collect();
        let fix = Needs::read(Some(&names), true, source)?.fix(&publications, "", source)?;
        let error = Error::stop(
            format!(
                "{name} is published through its root, and its partitions' keys do not include the partition key. \
                 An UPDATE or DELETE does not name its partition, so it could take another partition's row"
            ),
            fix,
        );
        refusals.extend(oids.get(&name).map(|&oid| (oid, error)));
    }
    refusals.extend(rows_hidden_only_on_source(pairs, source, target)?);
    if let Some(jobs) =
        tables.iter().find(|table| table.name.schema == "cron" && table.name.name == "job")
    {
        refusals.extend(running_cron_jobs(source, target)?.map(|error| (jobs.oid(), error)));
    }
    Ok(refusals)
}

/// Tables that have row security on the source, and that a role could read without it on the target.
fn rows_hidden_only_on_source(
    pairs: &[TablePair],
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<(SourceOid, Error)>> {
    if pairs.is_empty() {
        return Ok(Vec::new());
    }
    let secured: Vec<SourceOid> =
        source.column("SELECT oid::int8 FROM pg_class WHERE relrowsecurity")?;
    let mut refusals = Vec::new();
    for pair in pairs.iter().filter(|pair| secured.contains(&pair.source.oid())) {
        let readers: Vec<String> = target.column(bind!(
            "SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END FROM pg_class c, \
                 LATERAL (SELECT relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) AS own (acl), aclexplode(nullif(acl, '{}')) \
             WHERE c.oid = $1 AND NOT relrowsecurity AND privilege_type = 'SELECT' AND grantee NOT IN (relowner, (SELECT oid FROM pg_roles WHERE rolname = current_user)) \
                 AND NOT EXISTS (SELECT FROM pg_roles WHERE oid = grantee AND (rolsuper OR rolbypassrls))",
            pair.target.oid
        ))?;
        let name = &pair.target.name;
        let readers = sql::list(readers);
        refusals.extend((!readers.is_empty()).then(|| {
            let cause = format!("{name} has row security only on the source, so on the target {readers} could read the rows that it hides");
            let fix = format!("on the target, run: ALTER TABLE {name} ENABLE ROW LEVEL SECURITY;\n  and create the policies that it is to have there");
            (pair.source.oid(), Error::stop(cause, fix))
        }));
    }
    Ok(refusals)
}

/// A condition, that the server's pg_cron starts no job.
pub const HOLDS_CRON_JOBS: &str = "EXISTS (SELECT FROM pg_settings \
    WHERE (name, setting) IN (('cron.launch_active_jobs', 'off'), ('cron.max_running_jobs', '0')))";

/// pg_cron's jobs are rows, and both servers would run them. Behind a fence they can do nothing.
fn running_cron_jobs(source: &mut Connection, target: &mut Connection) -> Result<Option<Error>> {
    if !source.holds("EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_cron')")?
        || target.holds(HOLDS_CRON_JOBS)?
        || Fence::is_any_up(target)?
    {
        return Ok(None);
    }
    let fix = match target
        .holds("EXISTS (SELECT FROM pg_settings WHERE name = 'cron.launch_active_jobs')")?
    {
        true => "on the target, set cron.launch_active_jobs = off and reload",
        false => "on the target, set cron.max_running_jobs = 0 and restart it",
    };
    Ok(Some(Error::stop(
        "cron.job is published, so the target's pg_cron would run the source's jobs a second time",
        format!("{fix}. Undo that after the cutover"),
    )))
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
        let sent = types.get(&column.type_oid)?;
        let twin = copy.column(&column.name)?;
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
    match pairs
        .iter()
        .filter(|_| jobs > 1)
        .find_map(|pair| pair.target.dialect.obstacle_to_prepare(&pair.target.name))
    {
        None => Ok(()),
        Some(why) => Err(Error::stop(
            format!("--apply-jobs {jobs} cannot work: {why}"),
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
