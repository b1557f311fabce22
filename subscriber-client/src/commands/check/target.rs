//! The checks on the target, and on how it fits the source.

use super::Report;
use super::source::Source;
use crate::cli::Scope;
use crate::copy::{check_empty, route_for_copy};
use crate::error::{Error, Result};
use crate::load::{Catalog, Route, Writer};
use crate::pq::Connection;
use crate::run::{check_continuity, reconcile};
use crate::settings::Pair;
use crate::source::Identity;
use crate::sql::{self, pretty};
use crate::state::tables::{self, State};
use crate::state::{Subscription, prepared, schema};

pub(super) fn check(
    pair: &Pair,
    scope: &Scope,
    source: Option<&mut Source>,
    report: &mut Report,
) -> Result<()> {
    let Some(mut target) =
        report.check("the target takes a direct connection", pair.target.connect())
    else {
        return Ok(());
    };
    report.check(
        "the role may apply changes as a replica",
        Writer::act_as_replica(&mut pair.target.connect()?),
    );
    if !schema::exists(&mut target)? {
        report.check("the role may create pgmi's state", schema::check_may_create(&mut target));
    }
    report.require(prepared::check_room(&mut target, scope.apply_jobs.into()));
    let Some(source) = source else { return Ok(()) };
    report.require(source.survey.check_is_not(&mut target));

    let mut states = Vec::new();
    if let Some(saved) = Subscription::load(&mut target, &pair.slot)? {
        states = tables::load(&mut target, &pair.slot)?;
        if let Some(replication) = &mut source.replication {
            let identity = Identity::read(replication)?;
            let resumes = check_continuity(&saved, &states, &identity, &source.survey, replication);
            report.check("the source can continue where the target stopped", resumes);
        }
    }
    let states = reconcile(&states, &source.listing, scope.no_copy)?;
    let mut catalog = Catalog::new(source.connection.major_version());
    catalog.load(&mut target, source.listing.names())?;
    let failures = report.failures;
    for (table, state) in source.listing.tables.iter().zip(&states) {
        if scope.copy_schema && catalog.get(&table.name).is_none() {
            continue;
        }
        let Some(route) = report.require(route_for_copy(table, &source.listing.types, &catalog))
        else {
            continue;
        };
        if report.require(check_privileges(&mut target, &route)).is_some()
            && state.state == State::New
        {
            report.require(check_empty(&mut target, &[&route.table]));
        }
        warn_of_differences(&route, scope, report);
    }
    if report.failures == failures {
        let or_will = if scope.copy_schema { ", or will be created" } else { "" };
        report.check(&format!("the target's tables fit the source's{or_will}"), Ok(()));
    }
    if scope.copy_schema {
        check_schema_needs(&mut source.connection, &mut target, report)
    } else {
        Ok(())
    }
}

fn check_privileges(target: &mut Connection, route: &Route) -> Result<()> {
    const NEEDED: &str = "SELECT, INSERT, UPDATE, DELETE, TRUNCATE";
    let (oid, name, user) = (route.table.oid, &route.table.name, target.user());
    let reply = target.query(&format!(
        "SELECT (bool_and(has_table_privilege(oid, needed)) AND has_schema_privilege(min(relnamespace), 'USAGE'))::text, \
         bool_or(row_security_active(oid))::text FROM pg_class, string_to_table('{NEEDED}', ', ') AS needed WHERE oid = {oid}"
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

fn warn_of_differences(route: &Route, scope: &Scope, report: &mut Report) {
    let (name, sent) = (&route.table.name, &route.relation.columns);
    for column in &route.table.columns {
        let shown = pretty(&column.name);
        match sent.iter().find(|source| source.name == column.name) {
            None if column.needs_value && !route.table.has_triggers => report.fail(&Error::stop(
                format!("the target's {name} has the column {shown}, NOT NULL with no default, which the source does not send"),
                format!("on the target, run: ALTER TABLE {name} ALTER COLUMN {shown} DROP NOT NULL; or give it a default"),
            )),
            Some(source) if source.type_name != column.type_name => report.warn(
                &format!(
                    "{name}.{shown} is {} on the source and {} on the target, so its values are converted and may not fit",
                    source.type_name, column.type_name
                ),
                &format!("unless that is meant, run on the target: ALTER TABLE {name} ALTER COLUMN {shown} TYPE {};", source.type_name),
            ),
            _ => {}
        }
    }
    let is_key = |name: &str| route.relation.key_columns().any(|key| key.name == name);
    if !scope.copy_schema
        && !route.keys.is_empty()
        && !route.table.columns.iter().any(|c| c.is_indexed && is_key(&c.name))
    {
        let key = sql::list(route.relation.key_columns().map(|column| pretty(&column.name)));
        report.warn(
            &format!(
                "the target's {name} has no index on its key, so each UPDATE and DELETE scans it"
            ),
            &format!("on the target, run: CREATE UNIQUE INDEX ON {name} ({key});"),
        );
    }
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
        let (shown, role) = (pretty(&role), sql::literal(&role));
        if !target.holds(&format!("EXISTS (SELECT FROM pg_roles WHERE rolname = {role})"))? {
            let cause = format!("the source's schema names role {shown}, which the target lacks");
            report.fail(&Error::stop(cause, format!("on the target, run: CREATE ROLE {shown};")));
        } else if owns && !target.holds(&format!("pg_has_role({role}, 'MEMBER')"))? {
            let cause = format!("role {user} may not give objects to their owner {shown}");
            report
                .fail(&Error::stop(cause, format!("on the target, run: GRANT {shown} TO {user};")));
        }
    }
    let extensions: Vec<String> =
        source.column("SELECT extname FROM pg_extension WHERE extname <> 'pgmi_output'")?;
    let lacking: Vec<String> = target.column(&format!(
        "SELECT unnest({}) EXCEPT SELECT name FROM pg_available_extensions",
        sql::text_array(extensions)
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
