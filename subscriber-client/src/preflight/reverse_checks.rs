//! Whether `cutover --reverse` can set up a way back. `check` asks this days before the cutover does.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::fingerprint::RowFilter;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::sql;

use crate::ddl::capture;
use crate::pg::{Begin, Connection, Endpoints};
use crate::source::{
    PublishedTables, ReplicationConnection, SourceInfo, SourceTable, own_publication,
    standby_refusal,
};
use crate::store::{reverse, schema};
use crate::target::{Catalog, Writer};

const MAX_NAME: usize = 63;

/// The tables and the options of the subscription that is being cut over.
pub type Forward<'a> = (&'a PublishedTables, &'a SubscriptionOptions);

/// Its source and its target.
pub type BothConnections<'a> = (&'a mut Connection, &'a mut Connection);

/// The names that the published tables have on the target.
pub fn names_on_target((published, options): Forward) -> Vec<String> {
    published.tables.iter().map(|table| options.map.apply(&table.name).quoted()).collect()
}

/// Fails unless the target can be a source, and the source a target. It changes nothing, and passes over the tables
/// that the target does not have yet.
pub fn check(
    endpoints: &Endpoints,
    forward: Forward,
    (source, target): BothConnections,
) -> Result<()> {
    // No fix helps against an old version or against shards, so they come before the faults that have one.
    source
        .capabilities()
        .check_takes_way_back()
        .and_then(|()| check_not_sharded(forward, target))
        .and_then(|()| check_server(endpoints, source, target))
        .and_then(|()| check_target_tables(&endpoints.slot, forward, target))
        .and_then(|()| check_source_tables(endpoints, forward.0, source))
        .map_err(|error| error.context("--reverse is not possible"))
}

fn refuse(cause: String, fix: &str) -> Result<()> {
    Err(Error::stop(cause, fix))
}

fn check_not_sharded(forward: Forward, target: &mut Connection) -> Result<()> {
    if !super::dialect::has_sharded_tables(&names_on_target(forward), target)? {
        return Ok(());
    }
    let cause = "the target's tables are in shards, whose changes the coordinator cannot publish";
    refuse(cause.into(), "leave out --reverse")
}

fn check_server(
    endpoints: &Endpoints,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    let name = reverse::name(&endpoints.slot);
    if name.len() > MAX_NAME {
        return refuse(format!("{name} is too long for a slot's name"), "leave out --reverse");
    }
    let info = SourceInfo::read(target, &name)?;
    if info.wal_level != "logical" {
        let fix = "on the target, run ALTER SYSTEM SET wal_level = logical; and restart it";
        return refuse(format!("the target has wal_level = {}", info.wal_level), fix);
    }
    if info.takes_any_standby {
        return Err(standby_refusal(target.side()));
    }
    let is_taken = info.slot.is_some()
        || target.holds(bind!("$1 IN (SELECT pubname FROM pg_publication)", name))?;
    if is_taken && !reverse::publication(&endpoints.slot).exists(target)?
        || reverse::saved(&endpoints.slot, source)?.is_some_and(|saved| !reverse::is_unused(&saved))
    {
        let fix = format!(
            "if it is left from an earlier way back, run pgmi drop --slot {name} with the servers swapped\n  \
            or, if it is not pgmi's, cut over without --reverse"
        );
        return refuse(
            format!("a slot, a publication or a subscription already has the name {name}"),
            &fix,
        );
    }
    let has_room = "(SELECT count(*) FROM pg_replication_slots) < current_setting('max_replication_slots')::int";
    if info.slot.is_none() && !target.holds(has_room)? {
        let fix = "on the target, raise max_replication_slots and restart it";
        return refuse("the target has no free replication slot".into(), fix);
    }
    ReplicationConnection::open(&endpoints.target).map(drop)
}

fn check_target_tables(slot: &str, forward: Forward, target: &mut Connection) -> Result<()> {
    const TABLES: &str = "SELECT to_regclass(name) FROM unnest($1::text[]) AS name";
    let names = names_on_target(forward);

    if let Some(table) = own_publication::unpublishable(&names, target)?.first() {
        return refuse(
            format!(
                "the target's {table} has a virtual generated column and no key as its replica identity, so publishing it would fail its updates"
            ),
            "on the target, give it a primary key, and REPLICA IDENTITY DEFAULT",
        );
    }
    let grants: Vec<String> = target.column(bind!(
        format!(
            "SELECT DISTINCT format('GRANT %s TO %I;', relowner::regrole, current_user) FROM pg_class \
             WHERE oid IN ({TABLES}) AND NOT pg_has_role(relowner, 'USAGE') \
             UNION ALL SELECT format('GRANT CREATE ON DATABASE %I TO %I;', current_database(), current_user) \
             WHERE NOT has_database_privilege(current_database(), 'CREATE')"
        ),
        names
    ))?;
    if !grants.is_empty() {
        let cause = format!("role {} may not publish the target's tables", target.user());
        return refuse(cause, &format!("on the target, run: {}", grants.join(" ")));
    }
    let (published, options) = forward;
    let mut catalog = Catalog::new(target.capabilities());
    let found = catalog.find_named(
        target,
        published.tables.iter().map(|table| &table.name),
        &options.map,
    )?;
    for table in &published.tables {
        let is_sent = |name: &str| {
            table.leaves_out_columns
                || table.fingerprint.columns.iter().flatten().any(|column| column.name == name)
        };
        if let Some(column) = found.get(&table.name).and_then(|own| own.own_columns(is_sent).next())
        {
            let cause = format!(
                "only the target's {} has the column {}",
                table.name,
                sql::pretty(&column.name)
            );
            return refuse(cause, "add it on the source");
        }
    }
    if options.ddl {
        capture::install(&mut target.begin()?, &reverse::name(slot), false)?;
    }
    Ok(())
}

fn check_source_tables(
    endpoints: &Endpoints,
    published: &PublishedTables,
    source: &mut Connection,
) -> Result<()> {
    let is_partial = |table: &&Arc<SourceTable>| {
        let terms = &table.fingerprint;
        !terms.publishes_all_actions()
            || terms.row_filter != RowFilter::None
            || terms.column_list.is_some()
    };
    if let Some(table) = published.tables.iter().find(is_partial) {
        return refuse(
            format!("the publications leave out rows, columns or actions of {}", table.name),
            "leave out --reverse",
        );
    }
    schema::check_may_write(source)?;
    Writer::act_as_replica(&mut endpoints.source.connect()?)?;
    let oids: Vec<SourceOid> = published.tables.iter().map(|table| table.oid()).collect();
    let denied: Vec<String> = source.column(bind!(
        "SELECT id::regclass FROM unnest($1::oid[]) AS id WHERE row_security_active(id) OR NOT ( \
             SELECT bool_and(has_table_privilege(id, needed)) FROM unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) AS needed)",
        oids
    ))?;
    if !denied.is_empty() {
        let tables = sql::list(&denied);
        let user = source.user();
        let fix = format!(
            "on the source, run: GRANT SELECT, INSERT, UPDATE, DELETE, TRUNCATE ON {tables} TO {user};\n  \
             and, if one has row security: ALTER ROLE {user} BYPASSRLS;"
        );
        return refuse(format!("role {user} may not write to {} on the source", denied[0]), &fix);
    }
    // The way back suspends such triggers, or they would write again what it brings.
    let owners: Vec<String> = source.column(bind!(
        "SELECT DISTINCT relowner::regrole FROM pg_class WHERE oid IN (SELECT unnest($1::oid[])) AND NOT pg_has_role(relowner, 'USAGE') \
         AND oid IN (SELECT tgrelid FROM pg_trigger WHERE tgenabled IN ('A', 'R') UNION SELECT ev_class FROM pg_rewrite WHERE ev_enabled IN ('A', 'R'))",
        published.tables.iter().flat_map(|table| table.fingerprint.oids()).collect::<Vec<SourceOid>>()
    ))?;
    if owners.is_empty() {
        return Ok(());
    }
    let user = source.user();
    refuse(
        format!(
            "role {user} does not own a table on the source whose trigger or rule fires on a replica"
        ),
        &format!("on the source, run: GRANT {} TO {user};", sql::list(owners)),
    )
}
