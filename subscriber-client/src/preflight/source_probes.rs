//! What only `check` tries on the source. A run finds these things out by doing them.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::{Plugin, SubscriptionOptions};
use serde::Deserialize;

use super::facts::{CheckedSource, StartRequest};
use super::findings::Findings;
use super::plugin;
use crate::pg::Connection;
use crate::source::leftovers::{self, Leftovers};
use crate::source::{
    Identity, Needs, PublishedTables, ReplicationConnection, SourceInfo, exclusions,
};

pub(super) struct ProbedServer {
    pub replication: Option<(ReplicationConnection, Identity)>,
    pub plugin: Plugin,
}

pub(super) fn probe_server(
    source: &mut Connection,
    info: &SourceInfo,
    replication: Result<(ReplicationConnection, Identity)>,
    request: &StartRequest,
    findings: &mut Findings,
) -> Result<ProbedServer> {
    let StartRequest { endpoints, options, .. } = *request;
    let own_sender = replication.as_ref().ok().map(|(own, _)| own.backend_pid());
    let (has_slot, has_sender) = check_room(source, info, own_sender, findings)?;
    check_slot_limits(source, findings)?;
    let mut replication =
        if has_sender { findings.record_as("the role may replicate", replication) } else { None };
    let may_make_slot = replication
        .as_mut()
        .map(|(own, _)| own)
        .filter(|_| info.check_wal_level().is_ok() && has_slot);
    let plugin = plugin::check_loads(may_make_slot, info, (options.plugin, endpoints), findings);
    plugin::check_relay(endpoints, source, info, findings);
    if info.export_schema.is_none()
        && !options.no_copy
        && plugin == Plugin::PgmiOutput
        && endpoints.relay.is_none()
    {
        findings.warn(
            "the source has no pgmi_output extension, so the first copy would cross uncompressed",
            "on the source, run: CREATE EXTENSION pgmi_output;",
        );
    }
    if !info.is_standby {
        findings.record(plugin::check_marker(source));
    }
    Ok(ProbedServer { replication, plugin })
}

pub(super) fn probe_tables(
    source: &mut CheckedSource,
    options: &SubscriptionOptions,
    findings: &mut Findings,
) {
    if source.plugin == Plugin::Pgoutput {
        let outcome = plugin::check_pgoutput(&source.published, &mut source.connection, findings);
        findings.record(outcome);
    }
    let outcome = check_tables(&mut source.connection, &source.published, options, findings);
    findings.record(outcome);
}

/// Returns whether a slot and a WAL sender are free. `own_sender` serves this check, and so counts as free.
fn check_room(
    source: &mut Connection,
    info: &SourceInfo,
    own_sender: Option<i32>,
    findings: &mut Findings,
) -> Result<(bool, bool)> {
    let reply = source.query(bind!(
        "SELECT current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots), \
             current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication WHERE pid IS DISTINCT FROM $1)",
        own_sender
    ))?;
    let found = info.slot.as_ref();
    let (slots, senders): (i64, i64) = (reply.get(0)?, reply.get(1)?);
    for (what, setting, free, needed) in [
        ("replication slot", "max_replication_slots", slots, found.is_none()),
        (
            "WAL sender",
            "max_wal_senders",
            senders,
            found.is_none_or(|slot| slot.active_pid.is_none()),
        ),
    ] {
        let fix = format!("on the source, raise {setting} and restart it");
        match free - i64::from(needed) {
            ..0 => findings.fail(&Error::stop(format!("the source has no free {what}"), fix)),
            0 => findings.warn(
                &format!("verify, resync and new tables need a second {what}, and none is free"),
                &fix,
            ),
            _ => findings.pass(&format!("the source has a free {what}, and one to spare")),
        }
    }
    Ok((slots > 0, senders > 0))
}

/// Warns of the settings under which the source would invalidate the slot, or fill its disk for it.
fn check_slot_limits(source: &mut Connection, findings: &mut Findings) -> Result<()> {
    let reply = source.query(
        "SELECT coalesce(kept, ''), (pg_size_bytes(coalesce(kept, '0')) <= greatest( \
             pg_size_bytes(current_setting('max_wal_size')), pg_size_bytes('1GB')))::text, \
         coalesce(current_setting('idle_replication_slot_timeout', true), '0'), \
         (pg_is_in_recovery() AND NOT current_setting('hot_standby_feedback')::bool)::text \
         FROM current_setting('max_slot_wal_keep_size', true) AS kept",
    )?;
    let set = |setting: &str| {
        format!("on the source, run: ALTER SYSTEM SET {setting}; SELECT pg_reload_conf();")
    };
    let keep_more =
        set("max_slot_wal_keep_size = '100GB'") + "\n  with a size that its disk can spare";
    let (kept, idle): (String, String) = (reply.get(0)?, reply.get(2)?);
    if kept.is_empty() {
        findings.warn(
            "a source before PostgreSQL 13 cannot limit the WAL that a slot keeps, so a stopped client could fill its disk",
            "watch the WAL that pgmi status shows, and run pgmi drop if the disk gets full",
        );
    } else if kept == "-1" {
        findings.warn(
            "max_slot_wal_keep_size is unlimited, so a stopped client could fill the source's disk",
            &keep_more,
        );
    } else if reply.get(1)? {
        findings.warn(
            &format!("max_slot_wal_keep_size is only {kept}, so one large transaction or a short stop could end the slot"),
            &keep_more,
        );
    }
    if idle != "0" {
        findings.warn(
            &format!("idle_replication_slot_timeout is {idle}, so the slot ends if no client reads it for that long"),
            &set("idle_replication_slot_timeout = 0"),
        );
    }
    if reply.get(3)? {
        findings.warn(
            "hot_standby_feedback is off, so a VACUUM on the primary can end the slot",
            &set("hot_standby_feedback = on"),
        );
    }
    Ok(())
}

fn check_tables(
    source: &mut Connection,
    published: &PublishedTables,
    options: &SubscriptionOptions,
    findings: &mut Findings,
) -> Result<()> {
    #[derive(Deserialize)]
    struct Table {
        name: String,
        schema: String,
        may_read: bool,
        hides_rows: bool,
    }
    let fingerprints = || published.tables.iter().map(|table| &table.fingerprint);
    let oids: Vec<SourceOid> = fingerprints().map(|table| table.oid).collect();
    // pg_dump locks every table, which takes the privilege to read it.
    let query = format!(
        "SELECT oid::regclass AS name, relnamespace::regnamespace AS schema, \
         NOT (is_published AND $2 OR $3 AND relnamespace::regnamespace::text NOT IN ('pgmi', 'pgmi_ddl')) \
             OR has_schema_privilege(relnamespace, 'USAGE') AND has_any_column_privilege(oid, 'SELECT') AS may_read, \
         is_published AND $2 AND row_security_active(oid) AS hides_rows \
         FROM pg_class c, LATERAL (SELECT oid IN (SELECT unnest($1::oid[]))) AS p (is_published) \
         WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND oid >= 16384 AND NOT {} ORDER BY oid::regclass::text",
        options.exclusions.has_relation("c.oid")
    );
    let tables: Vec<Table> =
        source.select(bind!(query, oids, !options.no_copy, options.copy_schema,))?;
    let user = source.user();
    let failures = findings.failures();
    for Table { name, schema, may_read, hides_rows } in &tables {
        if !may_read {
            findings.fail(&Error::stop(
                format!("role {user} may not read {name} on the source"),
                format!("on the source, run: GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT SELECT ON {name} TO {user};"),
            ));
        }
        if *hides_rows {
            findings.fail(&Error::stop(
                format!("row security would hide rows of {name} from the copy"),
                format!("on the source, run: ALTER ROLE {user} BYPASSRLS;"),
            ));
        }
    }
    let changing =
        published.tables.iter().filter(|table| table.fingerprint.actions.contains(['u', 'd']));
    let publications = published.arguments();
    for (name, needs) in Needs::of(changing.map(|table| &table.name), source)?.each() {
        if !needs.are_met_by(&publications, source)? {
            let why = if needs.lacks_identity() {
                "has no replica identity"
            } else {
                "has a generated column in its replica identity that is not published"
            };
            findings.warn(
                &format!("{name} {why}, so UPDATE and DELETE on it fail while it is published"),
                &needs.fix(&publications, "", source)?,
            );
        }
    }
    if findings.failures() == failures && !options.no_copy {
        findings.pass("the role may read every published table");
    }
    if !options.exclusions.is_empty() {
        let left_out = exclusions::describe(&options.exclusions, source)?;
        left_out.iter().for_each(|what| findings.pass(&format!("left out: {what}")));
    }
    for flag in exclusions::unmatched(&options.excluded_patterns, source)? {
        findings.warn(&format!("{flag} matches nothing yet"), exclusions::HOW_TO_MATCH);
    }
    for leftover in Leftovers::find(source, published, options)?.data {
        let fix =
            format!("{}\n  or give the cutover --leave-behind {}", leftover.fix, leftover.kind);
        findings
            .warn(&format!("{} would stay behind, so a cutover would refuse", leftover.what), &fix);
    }
    for other in leftovers::replication_objects(source, &published.publications)? {
        findings.warn(&format!("{} would stay behind", other.what), &other.fix);
    }
    Ok(())
}
