//! The checks on the source.

use std::sync::Arc;

use serde::Deserialize;

use super::{Report, plugin};
use crate::model::error::{Error, Result, Side};
use crate::model::oid::SourceOid;
use crate::model::options::{Plugin, SubscriptionOptions};
use crate::pg::{Connection, Endpoints, bind};
use crate::source::leftovers::{self, Leftovers};
use crate::source::publishing::Needs;
use crate::source::standby_refusal;
use crate::source::{PublishedTables, ReplicationConnection, SourceInfo, slot};

/// What the target's checks need to know of the source.
pub struct Source {
    pub connection: Connection,
    pub replication: Option<ReplicationConnection>,
    pub info: SourceInfo,
    pub plugin: Plugin,
    pub published: Arc<PublishedTables>,
}

pub(super) fn check(
    endpoints: &Endpoints,
    options: &SubscriptionOptions,
    report: &mut Report,
) -> Option<Source> {
    let mut connection =
        report.check("the source takes a direct connection", endpoints.source.connect())?;
    let info = report.require(SourceInfo::read(&mut connection, &endpoints.slot))?;
    let is_logical = report.check("wal_level is logical", info.check_wal_level()).is_some();
    report.require(
        info.slot.iter().try_for_each(|found| found.check_ours(&endpoints.slot, options.plugin)),
    );
    if info.takes_any_standby {
        report.fail(&standby_refusal(Side::Source));
    }
    let room = check_room(&mut connection, &info, report);
    let (has_slot, has_sender) = report.require(room)?;
    let limits = check_slot_limits(&mut connection, report);
    report.require(limits);
    let mut replication = None;
    if has_sender {
        replication =
            report.check("the role may replicate", ReplicationConnection::open(&endpoints.source));
    }
    let may_make_slot = replication.as_mut().filter(|_| is_logical && has_slot);
    let chosen = plugin::check_loads(may_make_slot, &info, (options.plugin, endpoints), report);
    plugin::check_relay(endpoints, &connection, &info, report);
    if info.export_schema.is_none()
        && !options.no_copy
        && chosen == Plugin::PgmiOutput
        && endpoints.relay.is_none()
    {
        report.warn(
            "the source has no pgmi_output extension, so the first copy would cross uncompressed",
            "on the source, run: CREATE EXTENSION pgmi_output;",
        );
    }
    if !info.is_standby {
        report.require(plugin::check_marker(&mut connection));
    }
    let published = report.require(PublishedTables::read(&mut connection, options))?;
    report.check(
        &format!("the publications exist, with {} table(s)", published.tables.len()),
        Ok(()),
    );
    if chosen == Plugin::Pgoutput {
        let outcome = plugin::check_pgoutput(&published, &mut connection, report);
        report.require(outcome);
    } else if let Err(error) = published.check_need_no_routing(chosen)
        && endpoints.source.connect().is_ok_and(|mut own| slot::lacks_enum_hash_option(&mut own))
    {
        report.fail(&error);
    }
    let tables = check_tables(&mut connection, &published, options, report);
    report.require(tables);
    Some(Source { connection, replication, info, plugin: chosen, published: Arc::new(published) })
}

/// Returns whether a slot and a WAL sender are free.
fn check_room(
    source: &mut Connection,
    info: &SourceInfo,
    report: &mut Report,
) -> Result<(bool, bool)> {
    let reply = source.query(
        "SELECT current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots), \
         current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication)",
    )?;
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
        let fix =
            format!("on the source, raise {setting} and restart it, or free one that is not used");
        match free - i64::from(needed) {
            ..0 => report.fail(&Error::stop(format!("the source has no free {what}"), fix)),
            0 => report.warn(
                &format!("verify, resync and new tables need a second {what}, and none is free"),
                &fix,
            ),
            _ => drop(
                report.check(&format!("the source has a free {what}, and one to spare"), Ok(())),
            ),
        }
    }
    Ok((slots > 0, senders > 0))
}

/// Warns of the settings under which the source would invalidate the slot, or fill its disk for it.
fn check_slot_limits(source: &mut Connection, report: &mut Report) -> Result<()> {
    let reply = source.query(
        "SELECT current_setting('max_slot_wal_keep_size'), \
         (pg_size_bytes(current_setting('max_slot_wal_keep_size')) <= greatest( \
             pg_size_bytes(current_setting('max_wal_size')), pg_size_bytes('1GB')))::text, \
         coalesce(current_setting('idle_replication_slot_timeout', true), '0'), \
         (pg_is_in_recovery() AND NOT current_setting('hot_standby_feedback')::bool)::text",
    )?;
    let set = |setting: &str| {
        format!("on the source, run: ALTER SYSTEM SET {setting}; SELECT pg_reload_conf();")
    };
    let keep_more =
        set("max_slot_wal_keep_size = '100GB'") + "\n  with a size that its disk can spare";
    let (kept, idle): (String, String) = (reply.get(0)?, reply.get(2)?);
    if kept == "-1" {
        report.warn(
            "max_slot_wal_keep_size is unlimited, so a stopped client could fill the source's disk",
            &keep_more,
        );
    } else if reply.get(1)? {
        report.warn(
            &format!("max_slot_wal_keep_size is only {kept}, so one large transaction or a short stop could end the slot"),
            &keep_more,
        );
    }
    if idle != "0" {
        report.warn(
            &format!("idle_replication_slot_timeout is {idle}, so the slot ends if no client reads it for that long"),
            &set("idle_replication_slot_timeout = 0"),
        );
    }
    if reply.get(3)? {
        report.warn(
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
    report: &mut Report,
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
    let tables: Vec<Table> = source.select(bind!(
        "SELECT oid::regclass AS name, relnamespace::regnamespace AS schema, \
         NOT (is_published AND $2 OR $3 AND relnamespace::regnamespace::text NOT IN ('pgmi', 'pgmi_ddl')) \
             OR has_schema_privilege(relnamespace, 'USAGE') AND has_any_column_privilege(oid, 'SELECT') AS may_read, \
         is_published AND $2 AND row_security_active(oid) AS hides_rows \
         FROM pg_class c, LATERAL (SELECT oid IN (SELECT unnest($1::oid[]))) AS p (is_published) \
         WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND oid >= 16384 ORDER BY oid::regclass::text",
        oids,
        !options.no_copy,
        options.copy_schema,
    ))?;
    let (user, failures) = (source.user(), report.failures);
    for Table { name, schema, may_read, hides_rows } in &tables {
        if !may_read {
            report.fail(&Error::stop(
                format!("role {user} may not read {name} on the source"),
                format!("on the source, run: GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT SELECT ON {name} TO {user};"),
            ));
        }
        if *hides_rows {
            report.fail(&Error::stop(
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
            report.warn(
                &format!("{name} {why}, so UPDATE and DELETE on it fail while it is published"),
                &needs.fix(&publications, "", source)?,
            );
        }
    }
    if report.failures == failures && !options.no_copy {
        report.check("the role may read every published table", Ok(()));
    }
    for leftover in Leftovers::find(source, published, options)?.data {
        let fix =
            format!("{}\n  or give the cutover --leave-behind {}", leftover.fix, leftover.kind);
        report
            .warn(&format!("{} would stay behind, so a cutover would refuse", leftover.what), &fix);
    }
    for other in leftovers::replication_objects(source, published)? {
        report.warn(&format!("{} would stay behind", other.what), &other.fix);
    }
    Ok(())
}
