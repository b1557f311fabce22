//! The checks of `--copy-schema`. They run its statements on the target, and roll them back.

use std::collections::BTreeSet;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::SubscriptionOptions;

use super::findings::Findings;
use super::listed_tables::ListedTables;
use crate::pg::{Connection, Endpoints};
use crate::schema::server::roles;
use crate::schema::{SchemaCopy, try_plan};

/// Of the many tables that one cause may affect, this many are named.
const MAX_NAMED: usize = 5;

/// Returns the roles whose CREATE ROLE it has printed.
pub(super) fn check(
    endpoints: &Endpoints,
    options: &SubscriptionOptions,
    tables: ListedTables,
    findings: &mut Findings,
) -> Result<Vec<String>> {
    let mut catalog = endpoints.source.connect()?;
    let mut target = endpoints.target.connect()?;
    target.silence_event_triggers()?;
    let source = &endpoints.source;
    let slot = &endpoints.slot;
    let copy = SchemaCopy {
        source,
        slot,
        options: options.schema,
        exclusions: &options.exclusions,
        records: tables.set.records(),
        snapshot: None,
        ddl_counter: None,
    };
    let plan = copy.plan(&mut catalog, &mut target);
    let Some(plan) = findings.record_as("pg_dump can read the source", plan) else {
        return Ok(Vec::new());
    };
    plan.warnings.iter().for_each(|warning| findings.warn(&warning.what, &warning.fix));

    let new = tables.iter().filter(|(_, record)| tables.set.lacks_target(record));
    let new: Vec<String> = new.map(|(table, _)| table.name.quoted()).collect();
    let mut unwritable = BTreeSet::new();
    let failed = try_plan(&plan, &[], &mut target, |target| {
        find_unwritable(&new, target).map(|found| unwritable.extend(found))
    })?;
    let failures = findings.failures();
    let mut missing_roles = Vec::new();
    for finding in failed {
        missing_roles.extend(roles::missing(&finding.error).map(str::to_owned));
        let error = roles::with_attributes(finding.error, source);
        match finding.is_optional {
            true => findings.warn_of(error.context("run would go on without it")),
            false => findings.fail(&error),
        }
    }
    let unwritable = Vec::from_iter(unwritable);
    for same_fix in unwritable.chunk_by(|a, b| a.0 == b.0) {
        let names: Vec<&str> = same_fix.iter().map(|(_, name)| name.as_str()).collect();
        let more = if names.len() > MAX_NAMED { " and others" } else { "" };
        let user = target.user();
        let names = names[..names.len().min(MAX_NAMED)].join(", ");
        findings.fail(&Error::stop(
            format!(
                "once the schema is copied, role {user} could not write all rows of {names}{more}"
            ),
            format!("on the target, run: {}", same_fix[0].0),
        ));
    }
    if findings.failures() == failures {
        findings.pass("the target takes every statement of the schema");
    }
    Ok(missing_roles)
}

/// A fix and a name for each of these tables that exists, and that its owner or its policies keep from pgmi.
fn find_unwritable(names: &[String], target: &mut Connection) -> Result<Vec<(String, String)>> {
    const NEEDED: &str = "SELECT, INSERT, UPDATE, DELETE, TRUNCATE";
    target.column(bind!(
        "SELECT json_build_array(fix, name) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, \
         LATERAL (SELECT c.oid::regclass::text AS name) AS t, LATERAL ( \
             SELECT format('GRANT USAGE ON SCHEMA %I TO %I;', nspname, current_user) WHERE NOT has_schema_privilege(n.oid, 'USAGE') \
             UNION ALL SELECT format('GRANT %s TO %I;', relowner::regrole, current_user) \
             WHERE NOT pg_has_role(relowner, 'USAGE') AND (SELECT NOT bool_and(has_table_privilege(c.oid, needed)) FROM string_to_table($2, ', ') AS needed) \
             UNION ALL SELECT format('GRANT pg_read_all_data, pg_write_all_data TO %I;', current_user) \
             WHERE pg_has_role(relowner, 'USAGE') AND (SELECT NOT bool_and(has_table_privilege(c.oid, needed)) \
                 FROM string_to_table($2, ', ') AS needed WHERE needed <> 'TRUNCATE') \
             UNION ALL SELECT format('ALTER ROLE %I BYPASSRLS;', current_user) WHERE row_security_active(c.oid) \
         ) AS obstacle (fix) \
         WHERE c.oid >= 16384 AND relkind IN ('r', 'p') \
             AND format('\"%s\".\"%s\"', replace(nspname, '\"', '\"\"'), replace(relname, '\"', '\"\"')) IN (SELECT unnest($1::text[]))",
        names,
        NEEDED
    ))
}
