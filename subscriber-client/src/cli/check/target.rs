//! The checks on the target, and on how it matches the source.

use super::Report;
use super::source::Source;
use crate::cli::arguments::Scope;
use crate::model::error::{Error, Result};
use crate::model::sql::{self, pretty};
use crate::model::table::TableState;
use crate::pg::{Connection, Endpoints, bind};
use crate::schema::mismatch;
use crate::schema::warnings::{self, TablePair};
use crate::source::Identity;
use crate::store::{Origin, Subscription, prepared, schema, tables};
use crate::supervisor::{Notice, Rules, TableList, check_continuity, records_to_start_over};
use crate::tablesync::{check_empty, mapping_for_copy};
use crate::target::{Catalog, MemberKind, RelationMapping, Writer};

pub(super) fn check(
    endpoints: &Endpoints,
    scope: &Scope,
    source: Option<&mut Source>,
    report: &mut Report,
) -> Result<()> {
    let Some(mut target) =
        report.check("the target takes a direct connection", endpoints.target.connect())
    else {
        return Ok(());
    };
    report.check(
        "the role may apply changes as a replica",
        Writer::act_as_replica(&mut endpoints.target.connect()?),
    );
    if schema::version(&mut target)?.is_none() {
        report.check("the role may create pgmi's state", schema::check_may_write(&mut target));
    } else {
        report.require(schema::check_may_write(&mut target));
    }
    report.require(prepared::check_room(&mut target, scope.apply_jobs.into()));
    let Some(source) = source else { return Ok(()) };
    report.require(source.info.check_is_not(&mut target));

    let mut records = Vec::new();
    if let Some(saved) = Subscription::load(&mut target, &endpoints.slot)? {
        records = tables::load(&mut target, &endpoints.slot)?;
        if let Some(replication) = &mut source.replication {
            let identity = Identity::read(replication)?;
            let resumes = check_continuity(&saved, &records, &identity, &source.info, replication);
            report.check("the source can continue where the target stopped", resumes);
        }
        if let Origin::StartsOver = saved.origin {
            records = records_to_start_over(&records, &source.published);
        }
    } else if scope.no_copy
        && let Some(used) =
            warnings::of_used_slot(&source.info, &endpoints.slot, &mut source.connection)?
    {
        report.warn(&used.what, &used.fix);
    }
    let mut catalog = Catalog::new(source.connection.major_version());
    let rules = Rules { no_copy: scope.no_copy, copy_schema: scope.copy_schema };
    let tables =
        TableList::read(&records, source.published.clone(), rules, &mut catalog, &mut target)?;
    catalog.load(&mut target, tables.iter().filter_map(|(_, record)| record.target))?;
    let failures = report.failures;
    check_names(&tables, report);
    for (table, record) in tables.iter() {
        let types = &source.published.types;
        let mapping = match record.target.and_then(|oid| catalog.get(oid)) {
            Some(found) => mapping_for_copy(table, types, found),
            None if scope.copy_schema || tables.reconciled.blocked.contains(&table.oid()) => {
                continue;
            }
            None => Err(mismatch::missing_table(&table.relation(types), &mut target)),
        };
        let Some(mapping) = report.require(mapping) else { continue };
        if report.require(check_privileges(&mut target, &mapping)).is_some()
            && record.state == TableState::New
        {
            report.require(check_empty(&mut target, std::slice::from_ref(&mapping.table)));
        }
        warn_of_differences(&mapping, scope, report);
    }
    let pairs: Vec<TablePair> = tables.pairs(&catalog).collect();
    for warning in warnings::find(&pairs, &mut source.connection, &mut target)? {
        report.warn(&warning.what, &warning.fix);
    }
    report.require(warnings::check_apply_jobs(scope.apply_jobs.into(), &pairs));
    if report.failures == failures {
        let or_will = if scope.copy_schema { ", or will be created" } else { "" };
        report.check(&format!("the target's tables match the source's{or_will}"), Ok(()));
    }
    if scope.copy_schema {
        check_schema_needs(&mut source.connection, &mut target, report)
    } else {
        Ok(())
    }
}

fn check_names(tables: &TableList, report: &mut Report) {
    tables.reconciled.notices.iter().for_each(Notice::log);
    if report.require(tables.check_not_blocked()).is_none() {
        return;
    }
    if tables.rules.copy_schema {
        report.require(tables.check_names_match());
    } else if let Some(warning) = tables.rename_warning() {
        report.warn(&warning.what, &warning.fix);
    }
}

fn check_privileges(target: &mut Connection, mapping: &RelationMapping) -> Result<()> {
    const NEEDED: &str = "SELECT, INSERT, UPDATE, DELETE, TRUNCATE";
    let (oid, name, user) = (mapping.table.oid, &mapping.table.name, target.user());
    let reply = target.query(bind!(
        "SELECT (bool_and(has_table_privilege(oid, needed)) AND has_schema_privilege(min(relnamespace), 'USAGE'))::text, \
         bool_or(row_security_active(oid))::text FROM pg_class, string_to_table($1, ', ') AS needed WHERE oid = $2",
        NEEDED,
        oid
    ))?;
    if !reply.get::<bool>(0)? {
        let schema = pretty(&name.schema);
        return Err(Error::stop(
            format!("role {user} lacks a privilege on {name} on the target"),
            format!(
                "on the target, run: GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT {NEEDED} ON {name} TO {user};"
            ),
        ));
    }
    if reply.get(1)? {
        let cause = format!("row security on the target's {name} would refuse the rows");
        return Err(Error::stop(
            cause,
            format!("on the target, run: ALTER ROLE {user} BYPASSRLS;"),
        ));
    }
    Ok(())
}

fn warn_of_differences(mapping: &RelationMapping, scope: &Scope, report: &mut Report) {
    let (name, sent) = (&mapping.table.name, &mapping.relation.columns);
    for column in &mapping.table.columns {
        let shown = pretty(&column.name);
        match sent.iter().find(|source| source.name == column.name) {
            None if column.needs_value && !mapping.table.has_triggers => report.fail(&Error::stop(
                format!("the target's {name} has the column {shown}, NOT NULL with no default, which the source does not send"),
                mismatch::allow_null(&mapping.table, column),
            )),
            Some(source) if source.type_name != column.type_name => report.warn(
                &format!(
                    "{name}.{shown} is {} on the source and {} on the target, so its values are converted and may not fit",
                    source.type_name, column.type_name
                ),
                &if mapping.table.family.iter().flat_map(|member| &member.partition_key).flatten().any(|key| *key == column.name) {
                    "unless that is meant, create the table again with the source's type; a partition key cannot be altered".to_owned()
                } else {
                    format!("unless that is meant, on the target, run: {}", mismatch::change_type(&mapping.table, source))
                },
            ),
            _ => {}
        }
    }
    if !scope.copy_schema {
        warn_if_unindexed(mapping, report);
    }
}

fn warn_if_unindexed(mapping: &RelationMapping, report: &mut Report) {
    let (table, name) = (&mapping.table, &mapping.table.name);
    let keys = || mapping.relation.key_columns().filter_map(|key| table.column(&key.name));
    // An index cannot reach a foreign partition, and a partition's own key serves as well.
    let lacks_index = table.members_of_kind(MemberKind::Ordinary).any(|member| {
        !table.is_partitioned
            || !keys().any(|key| member.identity_key.iter().flatten().any(|name| *name == key.name))
    });
    if keys().next().is_none() || keys().any(|key| table.is_indexed(&key.name)) || !lacks_index {
        return;
    }
    // A unique index on a partitioned table must hold the partition key, and cannot have foreign partitions.
    let unique = if table.is_partitioned { "" } else { "UNIQUE " };
    report.warn(
        &format!("the target's {name} has no index on its key, so each UPDATE and DELETE scans it"),
        &format!(
            "on the target, run: CREATE {unique}INDEX ON {name} ({});",
            sql::list(keys().map(|key| pretty(&key.name)))
        ),
    );
}

/// What a schema dump takes for granted: the roles that it names, and its extensions.
fn check_schema_needs(
    source: &mut Connection,
    target: &mut Connection,
    report: &mut Report,
) -> Result<()> {
    // The bootstrap superuser owns objects without a row in pg_shdepend.
    let roles: Vec<(String, bool)> = source.column(
        "SELECT json_build_array(pg_get_userbyid(role), bool_or(owns)) FROM ( \
            SELECT refobjid, deptype = 'o' FROM pg_shdepend WHERE refclassid = 'pg_authid'::regclass \
            AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database()) \
            AND classid NOT IN ('pg_publication'::regclass, 'pg_extension'::regclass, 'pg_largeobject'::regclass) \
            UNION SELECT relowner, true FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't' \
         ) AS used (role, owns) GROUP BY role ORDER BY role",
    )?;
    let (user, failures) = (target.user(), report.failures);
    for (role, owns) in roles {
        let shown = pretty(&role);
        if !target.holds(bind!("EXISTS (SELECT FROM pg_roles WHERE rolname = $1)", role))? {
            let cause = format!("the source's schema names role {shown}, which the target lacks");
            report.fail(&Error::stop(cause, format!("on the target, run: CREATE ROLE {shown};")));
        } else if owns && !target.holds(bind!("pg_has_role($1::name, 'MEMBER')", role))? {
            let cause = format!("role {user} may not give objects to their owner {shown}");
            report
                .fail(&Error::stop(cause, format!("on the target, run: GRANT {shown} TO {user};")));
        }
    }
    let extensions: Vec<String> =
        source.column("SELECT extname FROM pg_extension WHERE extname <> 'pgmi_output'")?;
    let lacking: Vec<String> = target.column(bind!(
        "SELECT unnest($1::text[]) EXCEPT SELECT name FROM pg_available_extensions",
        extensions
    ))?;
    for extension in lacking {
        let cause =
            format!("the source uses extension {extension}, which the target cannot create");
        report.fail(&Error::stop(cause, "install its package on the target's host"));
    }
    if report.failures == failures {
        report.check("the target has the roles and extensions that the schema needs", Ok(()));
    }
    Ok(())
}
