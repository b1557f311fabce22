//! The way back: a publication and a slot on the target, and a subscription to them on the source.
//!
//! A new slot waits for open transactions, so all three are made before the pause. Inside it, the subscription
//! only gets its position, which is past all that the forward one has written.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use crate::model::error::{Error, Result, SqlState};
use crate::model::fingerprint::RowFilter;
use crate::model::interrupt::Task;
use crate::model::name_map::NameMap;
use crate::model::oid::SourceOid;
use crate::model::options::{Plugin, SchemaOptions, SubscriptionOptions};
use crate::model::sql::{self, ident, literal};
use crate::pg::{Connection, Endpoints, bind};
use crate::source::slot::{self, Creation};
use crate::source::{
    Identity, PublishedTables, ReplicationConnection, SourceInfo, SourceTable, pgoutput_limits,
};
use crate::store::cutover::{self, Phase};
use crate::store::{FollowedSource, Subscription, schema};
use crate::supervisor::TableList;
use crate::target::{Catalog, TABLES_PER_STATEMENT, Writer};
use crate::telemetry::failpoint::crash_point;

const SUFFIX: &str = "_reverse";
const MAX_NAME: usize = 63;
/// It marks the publication as pgmi's, and with it the slot, which is made after it and dropped before it.
const COMMENT: &str = "The way back from a pgmi cutover. pgmi drop removes it.";

/// Of the slot and of the publication.
pub fn name(slot: &str) -> String {
    format!("{slot}{SUFFIX}")
}

pub fn has_publication(server: &mut Connection, name: &str) -> Result<bool> {
    let condition = "EXISTS (SELECT FROM pg_publication WHERE pubname = $1::text AND obj_description(oid, 'pg_publication') = $2)";
    server.holds(bind!(condition, name, COMMENT))
}

/// Returns whether pgmi had made one of this name.
pub fn drop_publication(server: &mut Connection, name: &str) -> Result<bool> {
    if !has_publication(server, name)? {
        return Ok(false);
    }
    server.execute(&format!("DROP PUBLICATION {}", ident(name))).map(|_| true)
}

/// The source's role needs no privilege on pgmi's schema there unless it has made a reverse subscription.
fn saved(slot: &str, source: &mut Connection) -> Result<Option<Subscription>> {
    match Subscription::load(source, &name(slot)) {
        Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => Ok(None),
        outcome => outcome,
    }
}

pub(super) fn is_live(slot: &str, source: &mut Connection) -> Result<bool> {
    Ok(saved(slot, source)?.is_some_and(|saved| saved.cutover != Some(Phase::Finished)))
}

fn is_unused(saved: &Subscription) -> bool {
    matches!(saved.cutover, Some(Phase::ReversePreparing | Phase::ReverseReady | Phase::Finished))
}

/// Fails unless the target can be a source, and the source a target.
pub(super) fn check(
    endpoints: &Endpoints,
    published: &PublishedTables,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    let name = name(&endpoints.slot);
    let refuse = |cause: String, fix: &str| {
        Err(Error::stop(cause, fix).context("--reverse is not possible"))
    };
    if name.len() > MAX_NAME {
        return refuse(format!("{name} is too long for a slot's name"), "leave out --reverse");
    }
    if target.has_citus()? && target.holds(bind!("EXISTS (SELECT FROM pgmi.table_state JOIN pg_dist_partition ON logicalrelid = target WHERE slot = $1)", endpoints.slot))? {
return refuse("the target's tables are in shards, whose changes the coordinator cannot publish".into(), "leave out --reverse");
}
    let info = SourceInfo::read(target, &name)?;
    if info.wal_level != "logical" {
        let fix = "on the target, run ALTER SYSTEM SET wal_level = logical; and restart it";
        return refuse(format!("the target has wal_level = {}", info.wal_level), fix);
    }
    let is_taken = info.slot.is_some()
        || target.holds(bind!("$1 IN (SELECT pubname FROM pg_publication)", name))?;
    if is_taken && !has_publication(target, &name)?
        || saved(&endpoints.slot, source)?.is_some_and(|saved| !is_unused(&saved))
    {
        let fix = format!(
            "remove it; for one of pgmi's, run pgmi drop --slot {name} with the servers swapped"
        );
        return refuse(
            format!("a slot, a publication or a subscription already has the name {name}"),
            &fix,
        );
    }
    ReplicationConnection::open(&endpoints.target)?;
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
    Writer::act_as_replica(&mut endpoints.source.connect()?)
        .map_err(|error| error.context("--reverse is not possible"))?;
    let oids: Vec<SourceOid> = published.tables.iter().map(|table| table.oid()).collect();
    let denied: Vec<String> = source.column(bind!(
        "SELECT id::regclass FROM unnest($1::oid[]) AS id WHERE row_security_active(id) OR NOT ( \
             SELECT bool_and(has_table_privilege(id, needed)) FROM unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) AS needed)",
        oids
    ))?;
    if !denied.is_empty() {
        let (tables, user) = (sql::list(&denied), source.user());
        let fix = format!(
            "on the source, run: GRANT SELECT, INSERT, UPDATE, DELETE, TRUNCATE ON {tables} TO {user};\n  \
             and, if one has row security: ALTER ROLE {user} BYPASSRLS;"
        );
        return refuse(format!("role {user} may not write to {} on the source", denied[0]), &fix);
    }
    Ok(())
}

fn names_under(map: &NameMap, published: &PublishedTables) -> Vec<String> {
    published.tables.iter().map(|table| map.apply(&table.name).quoted()).collect()
}

/// Once a table is published, UPDATE and DELETE on it fail unless it has a replica identity.
fn check_identities(
    published: &PublishedTables,
    map: &NameMap,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    #[derive(Deserialize)]
    struct Table {
        /// The place of the published table that it belongs to.
        root: u32,
        name: String,
        has_identity: bool,
    }
    let query = |map: &NameMap| {
        bind!(
            "SELECT root, c.oid::regclass AS name, relreplident = 'f' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid \
             AND indimmediate AND indisvalid AND (indisreplident OR indisprimary AND relreplident = 'd')) AS has_identity \
         FROM unnest($1::text[]) WITH ORDINALITY AS t (wanted, root), \
         LATERAL (SELECT to_regclass(wanted) UNION SELECT relid FROM pg_partition_tree(to_regclass(wanted))) AS m (id), \
         LATERAL (SELECT * FROM pg_class WHERE oid = id AND relkind = 'r' OFFSET 0) AS c",
            names_under(map, published)
        )
    };
    let (on_source, on_target): (Vec<Table>, Vec<Table>) =
        (source.select(query(&NameMap::default()))?, target.select(query(map))?);
    let is_changed =
        |root: u32| on_source.iter().any(|table| table.root == root && table.has_identity);
    let lacking: Vec<&Table> =
        on_target.iter().filter(|table| !table.has_identity && is_changed(table.root)).collect();
    let Some(first) = lacking.first() else { return Ok(()) };
    let fixes =
        lacking.iter().map(|table| format!("ALTER TABLE {} REPLICA IDENTITY FULL;", table.name));
    Err(Error::stop(
        format!(
            "the target's {} has no replica identity, so --reverse would make UPDATE and DELETE on it fail",
            first.name
        ),
        format!("give it the source's key, or on the target, run: {}", sql::join(fixes, " ")),
    ))
}

pub(super) fn prepare(
    endpoints: &Endpoints,
    (forward, forward_options): (&PublishedTables, &SubscriptionOptions),
    (source, target): (&mut Connection, &mut Connection),
    max_wait: Duration,
) -> Result<()> {
    let name = name(&endpoints.slot);
    let map = &forward_options.map;
    check_identities(forward, map, source, target)?;
    create_publication(&name, forward, map, target)?;
    let options = SubscriptionOptions {
        publications: vec![name.clone()],
        no_copy: true,
        schema: SchemaOptions {
            is_way_back: !forward_options.schema.is_way_back,
            ..forward_options.schema
        },
        map: map.inverse(forward.tables.iter().map(|table| &table.name)),
        copy_jobs: forward_options.copy_jobs,
        plugin: forward_options.plugin.filter(|&plugin| plugin == Plugin::Pgoutput),
        ..SubscriptionOptions::default()
    };
    let published = Arc::new(PublishedTables::read(target, &options)?);
    let (plugin, identity) = create_slot(endpoints, &name, options.plugin, target, max_wait)?;
    crash_point("cutover-reverse-slot");
    if plugin == Plugin::Pgoutput
        && let Some(error) = pgoutput_limits::find(&published, target)?.into_iter().next()
    {
        return Err(error.context("--reverse is not possible, with the target as its source"));
    }
    let mut catalog = Catalog::new(target.major_version());
    let tables = TableList::read(&[], published, &options, &mut catalog, source)?;
    catalog.load(source, tables.records().iter().filter_map(|record| record.target))?;
    for pair in tables.pairs(&catalog) {
        if let Some(column) =
            pair.source.columns.iter().find(|column| pair.target.column(&column.name).is_none())
        {
            let column = sql::pretty(&column.name);
            return Err(Error::stop(
                format!(
                    "--reverse is not possible: only the target's {} has the column {column}",
                    pair.source.name
                ),
                "add it on the source",
            ));
        }
    }
    let followed = FollowedSource {
        system_id: identity.system_id,
        timeline: identity.timeline,
        is_standby: false,
    };
    let mut source = source.begin()?;
    schema::create_or_migrate(&mut source)?;
    Subscription::save(&mut source, &name, &followed, (identity.wal_end, None), &options)?;
    tables.save(&mut source, &name, &[])?;
    cutover::set(&mut source, &name, Some(Phase::ReversePreparing))?;
    source.commit()
}

/// It has all tables if the forward one has, and the role may, so that a new table is not left out unseen.
fn create_publication(
    name: &str,
    forward: &PublishedTables,
    map: &NameMap,
    target: &mut Connection,
) -> Result<()> {
    let names = names_under(map, forward);
    let has_all = forward.tables.iter().all(|table| table.fingerprint.is_published_with_all())
        && target.holds(bind!(
            "current_setting('is_superuser')::bool AND NOT EXISTS (SELECT FROM pg_class c WHERE relkind = 'r' AND oid >= 16384 \
             AND relpersistence = 'p' AND relnamespace::regnamespace::text NOT IN ('pgmi', 'pgmi_ddl') \
             AND coalesce(pg_partition_root(oid), oid) NOT IN ( \
                 SELECT coalesce(pg_partition_root(id), id) FROM unnest($1::regclass[]) AS id))",
            names
        ))?;
    let via_root = forward.tables.iter().any(|table| table.is_partitioned);
    let (name, user) = (ident(name), target.user());
    let mut statements = vec![format!(
        "CREATE PUBLICATION {name} {} WITH (publish_via_partition_root = {via_root}); COMMENT ON PUBLICATION {name} IS {}",
        if has_all { "FOR ALL TABLES" } else { "" },
        literal(COMMENT)
    )];
    if !has_all {
        // A transaction has room for the locks of only so many tables.
        statements.extend(names.chunks(TABLES_PER_STATEMENT).map(|names| {
            format!(
                "ALTER PUBLICATION {name} ADD TABLE {}",
                sql::list(names.iter().map(|name| format!("ONLY {name}")))
            )
        }));
    }
    let fix = format!(
        "on the target, give role {user} CREATE on the database, and membership in the roles that own the tables"
    );
    statements.iter().try_for_each(|statement| target.execute(statement).map(drop)).map_err(
        |error| {
            error
                .context("cannot create the reverse publication")
                .hint_for(SqlState::INSUFFICIENT_PRIVILEGE, fix)
        },
    )
}

fn create_slot(
    endpoints: &Endpoints,
    name: &str,
    chosen: Option<Plugin>,
    target: &mut Connection,
    max_wait: Duration,
) -> Result<(Plugin, Identity)> {
    let (mut replication, info) =
        (ReplicationConnection::open(&endpoints.target)?, SourceInfo::read(target, name)?);
    let (mut creation, name) = (Creation::of(&replication, Some(max_wait)), name.to_owned());
    let creating = Task::spawn(endpoints.interrupt(), move |own| {
        replication.interrupt_by(&own);
        let mut plugin = chosen.unwrap_or(Plugin::PgmiOutput);
        match slot::create(&mut replication, &name, plugin, &info) {
            Err(error) if chosen.is_none() && slot::may_be_of_plugin(&error) => {
                plugin = Plugin::Pgoutput;
                slot::create(&mut replication, &name, plugin, &info)
            }
            outcome => outcome,
        }?;
        Ok((plugin, Identity::read(&mut replication)?))
    });
    while creation.watch(target, &creating)?.is_some() {}
    creating.join().map_err(|error| error.context("cannot create the reverse slot"))
}

/// Removes what `prepare` has made for a cutover that has not finished.
pub(super) fn remove(
    endpoints: &Endpoints,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    let name = name(&endpoints.slot);
    match saved(&endpoints.slot, source)? {
        Some(saved) if is_unused(&saved) => schema::remove(source, &name)?,
        Some(_) => return Ok(()),
        None => {}
    }
    if !has_publication(target, &name)? {
        return Ok(());
    }
    // The walsender of a command that was killed may still be creating it.
    let holder = bind!("SELECT active_pid FROM pg_replication_slots WHERE slot_name = $1", name);
    target.end_backends(holder, Duration::from_secs(5))?;
    if SourceInfo::read(target, &name)?.slot.is_some() {
        slot::drop_slot(&mut ReplicationConnection::open(&endpoints.target)?, &name)?;
    }
    drop_publication(target, &name).map(drop)
}
