//! The checks on the target, and on how it matches the source.

use rustc_hash::FxHashMap;

use super::Report;
use super::source::Source;
use crate::model::error::{Error, Result};
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::Plugin;
use crate::model::options::SubscriptionOptions;
use crate::model::sql::{self, pretty};
use crate::model::table::TableState;
use crate::pg::{Connection, Endpoints, Server, bind};

use crate::schema::refusals::{self, TablePair};
use crate::schema::{locale, mismatch};
use crate::source::{HASHES_ENUM, Identity};
use crate::store::{Origin, Subscription, prepared, schema, tables};
use crate::supervisor::cutover::reverse;
use crate::supervisor::{
    Notice, TableList, check_continuity, check_map, check_no_loop, check_slot_owner,
    records_to_start_over,
};
use crate::tablesync::{check_empty, mapping_for_copy};
use crate::target::{Catalog, MemberKind, RelationMapping, Writer};

pub(super) fn check(
    endpoints: &Endpoints,
    (apply_jobs, options): (usize, &SubscriptionOptions),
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
    report.require(prepared::check_room(&mut target, apply_jobs));
    if target.has_citus()? {
        super::citus::check_cluster(&mut target, report)?;
    }
    let Some(source) = source else { return Ok(()) };
    report.require(source.info.check_is_not(&mut target));

    let mut records = Vec::new();
    let saved = Subscription::load(&mut target, &endpoints.slot)?;
    if !options.adopts_slot {
        let identity = saved.as_ref().map(|saved| saved.identity.as_deref());
        report.require(check_slot_owner(&source.info, &endpoints.slot, identity));
    }
    report.require(source.published.check_no_pending_detach());
    if !options.schema.is_way_back {
        match reverse::check(
            endpoints,
            (&source.published, options),
            (&mut source.connection, &mut target),
        ) {
            Ok(()) => drop(report.check("cutover --reverse can set up a way back", Ok(()))),
            Err(error) if error.is_fatal() => report.warn_of(error.context("for the cutover")),
            Err(error) => return Err(error),
        }
    }
    if options.ddl {
        let was_in_use = saved.as_ref().is_some_and(Subscription::relies_on_capture);
        super::ddl::check(
            &endpoints.slot,
            was_in_use,
            &mut source.connection,
            &mut target,
            report,
        )?;
    }
    if let Some(saved) = &saved {
        saved.check_may_run()?;
        records = tables::load(&mut target, &endpoints.slot)?;
        if let Some(replication) = &mut source.replication {
            let identity = Identity::read(replication)?;
            let resumes = check_continuity(saved, &records, &identity, &source.info, replication);
            report.check("the source can continue where the target stopped", resumes);
        }
        if let Origin::StartsOver = saved.origin {
            records = records_to_start_over(&records, &source.published);
        } else if options.ddl && saved.options.ddl {
            // The target lacks whatever DDL is still in the stream, and pgmi verify compares the rest.
            let mut catalog = Catalog::new(source.connection.major_version());
            let tables =
                TableList::unlisted(&records, source.published.clone(), options, &mut target)?;
            let found = tables.find_refusals(
                &mut catalog,
                &mut source.connection,
                &mut target,
                |_, _| true,
            )?;
            found.iter().for_each(|(_, error)| report.fail(error));
            return Ok(());
        }
    } else if options.no_copy
        && let Some(used) =
            source.info.slot.as_ref().and_then(|slot| slot.warning_of_use(&endpoints.slot))
    {
        report.warn(&used.what, &used.fix);
    }
    let mut catalog = Catalog::new(source.connection.major_version());
    check_map(&options.map, saved.as_ref(), &records, &source.published, &mut target)?;
    let tables =
        TableList::read(&records, source.published.clone(), options, &mut catalog, &mut target)?;
    catalog.load(&mut target, tables.iter().filter_map(|(_, record)| record.target))?;
    let failures = report.failures;
    report.require(check_no_loop(tables.records(), &mut source.connection, &mut target));
    check_names(&tables, &endpoints.source, report);
    for (table, record) in tables.iter() {
        let types = &source.published.types;
        let mapping = match record.target.and_then(|oid| catalog.get(oid)) {
            Some(found) => mapping_for_copy(table, types, found, &endpoints.source),
            None if options.copy_schema || tables.reconciled.blocked.contains(&table.oid()) => {
                continue;
            }
            None => Err(mismatch::missing_table(
                &table.relation(types),
                &options.map,
                &endpoints.source,
                &mut target,
            )),
        };
        let Some(mapping) = report.require(mapping) else { continue };
        if report.require(check_privileges(&mut target, &mapping)).is_some()
            && record.state == TableState::New
        {
            report.require(check_empty(&mut target, std::slice::from_ref(&mapping.table)));
        }
        warn_of_differences(&mapping, options.copy_schema, report);
        super::citus::check_table(&mapping, &mut source.connection, report)?;
        if source.plugin == Plugin::Pgoutput {
            super::plugin::warn_of_other_type(&mapping, report);
        }
    }
    let found =
        tables.find_refusals(&mut catalog, &mut source.connection, &mut target, |_, _| true)?;
    found.iter().for_each(|(_, error)| report.fail(error));
    report.require(tables.check_detached(&mut target));
    report.require(tables.check_may_replace(&endpoints.slot, &mut catalog, &mut target));
    let pairs: Vec<TablePair> = tables.pairs(&catalog).collect();

    for warning in locale::differences(&mut source.connection, &mut target)? {
        report.warn(&warning.what, &warning.fix);
    }
    report.require(check_enum_hashes(&pairs, source, &mut target));
    report.require(refusals::check_apply_jobs(apply_jobs, &pairs));
    if report.failures == failures {
        let or_will = if options.copy_schema { ", or will be created" } else { "" };
        report.check(&format!("the target's tables match the source's{or_will}"), Ok(()));
    }
    if options.copy_schema && tables.check_names_match().is_ok() {
        super::schema::check(endpoints, options.schema, &tables, report)?;
    }
    Ok(())
}

fn check_names(tables: &TableList, source: &Server, report: &mut Report) {
    tables.reconciled.notices.iter().for_each(Notice::log);
    if report.require(tables.check_not_blocked(source)).is_none() {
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

fn warn_of_differences(mapping: &RelationMapping, copy_schema: bool, report: &mut Report) {
    let (name, sent) = (&mapping.table.name, &mapping.relation.columns);
    for column in &mapping.table.columns {
        let shown = pretty(&column.name);
        match sent.iter().find(|source| source.name == column.name) {
            None if column.needs_value && mapping.table.triggers.is_none() => report.fail(&Error::stop(
                format!("the target's {name} has the column {shown}, NOT NULL with no default, which the source does not send"),
                mismatch::allow_null(&mapping.table, column),
            )),
            Some(source) if source.type_name != column.type_name => report.warn(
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
        warn_if_unindexed(mapping, report);
    }
}

fn warn_if_unindexed(mapping: &RelationMapping, report: &mut Report) {
    let (table, name) = (&mapping.table, &mapping.table.name);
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
    report.warn(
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
    source: &mut Source,
    target: &mut Connection,
) -> Result<()> {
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
