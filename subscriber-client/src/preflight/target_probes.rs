//! What only `check` tries on the target. A run finds these things out by doing them, or a cutover does.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::options::{Plugin, SubscriptionOptions};
use pgmi_core::model::server_difference::ServerPart;
use pgmi_core::model::sql::{self, pretty};
use pgmi_core::sql::{MemberKind, RelationMapping};
use rustc_hash::FxHashMap;

use super::facts::{CheckedSource, StartRequest, TargetFacts};
use super::findings::Findings;
use super::gaps::check_may_replace;
use super::listed_tables::ListedTables;
use super::reverse_checks;
use crate::ddl::capture;
use crate::pg::{Begin, Connection, Endpoints};
use crate::schema::refusals::TablePair;
use crate::schema::server::ServerComparison;
use crate::schema::{locale, mismatch};
use crate::source::HASHES_ENUM;
use crate::store::SubscriptionRow;
use crate::target::{Catalog, Writer};

pub(super) fn probe_server(
    target: &mut Connection,
    endpoints: &Endpoints,
    findings: &mut Findings,
) -> Result<()> {
    findings.record_as(
        "the role may apply changes as a replica",
        Writer::act_as_replica(&mut endpoints.target.connect()?),
    );
    super::dialect::check_cluster(target, findings)
}

/// Each of these is tried in a transaction that is rolled back.
pub(super) fn probe_both(
    source: &mut CheckedSource,
    target: &mut TargetFacts,
    request: &StartRequest,
    findings: &mut Findings,
) -> Result<()> {
    let StartRequest { endpoints, options, .. } = *request;
    findings.record(source.published.check_no_pending_detach());
    if !options.schema.is_way_back {
        match reverse_checks::check(
            endpoints,
            (&source.published, options),
            (&mut source.connection, &mut target.connection),
        ) {
            Ok(()) => findings.pass("cutover --reverse can set up a way back"),
            Err(error) if error.is_fatal() => findings.warn_of(error.context("for the cutover")),
            Err(error) => return Err(error),
        }
    }
    if options.ddl {
        let was_in_use = target.saved.as_ref().is_some_and(SubscriptionRow::relies_on_capture);
        let mut trial = source.connection.begin()?;
        if findings
            .record_as(
                "the source can capture its DDL",
                capture::install(&mut trial, &endpoints.slot, was_in_use),
            )
            .is_some()
        {
            findings.record(capture::check_language(&mut trial));
        }
    }
    Ok(())
}

pub(super) fn probe_pairs(
    mappings: &[RelationMapping],
    source: &mut CheckedSource,
    target: &mut Connection,
    options: &SubscriptionOptions,
    findings: &mut Findings,
) -> Result<()> {
    for mapping in mappings {
        findings.record(check_privileges(target, mapping));
        warn_of_differences(mapping, options.copy_schema, findings);
        super::dialect::check_table(mapping, &mut source.connection, findings)?;
        if source.plugin == Plugin::Pgoutput {
            super::plugin::warn_of_other_type(mapping, findings);
        }
    }
    Ok(())
}

pub(super) fn probe_tables(
    listed: ListedTables,
    source: &mut CheckedSource,
    catalog: &mut Catalog,
    target: &mut Connection,
    request: &StartRequest,
    findings: &mut Findings,
) -> Result<()> {
    findings.record(check_may_replace(listed.set, &request.endpoints.slot, catalog, target));
    for warning in locale::differences(&mut source.connection, target)? {
        findings.warn(&warning.what, &warning.fix);
    }
    let pairs: Vec<TablePair> = listed.pairs(catalog).collect();
    findings.record(check_enum_hashes(&pairs, source, target));
    Ok(())
}

/// A replica needs neither, so only a cutover refuses. Earlier findings have the statements that create the `missing_roles`.
pub(super) fn probe_roles_and_settings(
    missing_roles: &[String],
    source: &mut Connection,
    target: &mut Connection,
    options: &SubscriptionOptions,
    findings: &mut Findings,
) -> Result<()> {
    let found = ServerComparison::of(options, source, target)?;
    for difference in &found.differences {
        let is_printed = matches!(&difference.part, ServerPart::Role(name) if missing_roles.contains(name))
            && difference.fix.contains("CREATE ROLE");
        if !is_printed {
            findings.warn_of(difference.as_error("the cutover").context("for the cutover"));
        }
    }
    found.warnings.iter().for_each(|warning| findings.warn(&warning.what, &warning.fix));
    found.tuning.iter().for_each(|tuning| findings.pass(tuning));
    Ok(())
}

fn check_privileges(target: &mut Connection, mapping: &RelationMapping) -> Result<()> {
    const NEEDED: &str = "SELECT, INSERT, UPDATE, DELETE, TRUNCATE";
    let oid = mapping.table.oid;
    let name = &mapping.table.name;
    let user = target.user();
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

fn warn_of_differences(mapping: &RelationMapping, copy_schema: bool, findings: &mut Findings) {
    let name = &mapping.table.name;
    let sent = &mapping.relation.columns;
    for column in &mapping.table.columns {
        let shown = pretty(&column.name);
        match sent.iter().find(|source| source.name == column.name) {
            None if column.needs_value && mapping.table.triggers.is_none() => findings.fail(&Error::stop(
                format!("the target's {name} has the column {shown}, NOT NULL with no default, which the source does not send"),
                mismatch::allow_null(&mapping.table, column),
            )),
            Some(source) if source.type_name != column.type_name => findings.warn(
                &format!(
                    "{name}.{shown} is {} on the source and {} on the target, so its values are converted, and pgmi stops at one that does not fit",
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
    if !copy_schema {
        warn_if_unindexed(mapping, findings);
    }
}

fn warn_if_unindexed(mapping: &RelationMapping, findings: &mut Findings) {
    let table = &mapping.table;
    let name = &mapping.table.name;
    let keys = || mapping.relation.key_columns().filter_map(|key| table.column(&key.name));
    // A partition's own key serves as well.
    let lacks_index = table.members_of_kind(MemberKind::Ordinary).any(|member| {
        !table.is_partitioned
            || !keys().any(|key| member.identity_key.iter().flatten().any(|name| *name == key.name))
    });
    if keys().next().is_none() || keys().any(|key| table.is_indexed(&key.name)) || !lacks_index {
        return;
    }
    // A unique index on a partitioned table must hold the partition key.
    let unique = if table.is_partitioned { "" } else { "UNIQUE " };
    findings.warn(
        &format!("the target's {name} has no index on its key, so each UPDATE and DELETE scans it"),
        &format!(
            "on the target, run: CREATE {unique}INDEX ON {name} ({});",
            sql::list(keys().map(|key| pretty(&key.name)))
        ),
    );
}

/// A partition's rows arrive under its name, and must also hash to it on the target.
fn check_enum_hashes(
    pairs: &[TablePair],
    source: &mut CheckedSource,
    target: &mut Connection,
) -> Result<()> {
    if !source.connection.capabilities().publishes_partitioned_tables {
        return Ok(());
    }
    // Each partition below such a table, with the OIDs of the labels that it hashes.
    let query = format!(
        "SELECT json_build_array(leaf.relid::oid::int8, array_agg(e.oid ORDER BY enumlabel)::text) \
         FROM pg_class c, pg_partition_tree(c.oid) AS leaf, pg_attribute, pg_enum e \
         WHERE {HASHES_ENUM} AND leaf.relid <> c.oid AND attrelid = c.oid AND enumtypid = atttypid GROUP BY leaf.relid"
    );
    let there: FxHashMap<SourceOid, String> =
        source.connection.column(&query)?.into_iter().collect();
    let here: FxHashMap<TargetOid, String> = target.column(&query)?.into_iter().collect();
    let differs = |pair: &&TablePair| {
        here.get(&pair.target.oid)
            .is_some_and(|labels| there.get(&pair.source.oid()) != Some(labels))
    };
    let Some(pair) = pairs.iter().find(differs) else { return Ok(()) };
    Err(Error::stop(
        format!(
            "{} is a partition by the hash of an enum, whose labels have other OIDs on the target, so its rows belong in other partitions there",
            pair.source.name
        ),
        source.published.via_root_fix(),
    ))
}
