//! The way back: a publication and a slot on the target, and a subscription to them on the source.
//!
//! A new slot waits for open transactions, so all three are made before the pause. Inside it, the subscription
//! only gets its position, which is past all that the forward one has written.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::model::error::{Error, Result, SqlState};
use crate::model::fingerprint::RowFilter;
use crate::model::interrupt::Task;
use crate::model::oid::SourceOid;
use crate::model::options::{Plugin, SchemaOptions, SubscriptionOptions, WayBack};
use crate::model::sql::{self, TableName};
use crate::model::table::TableState;
use crate::pg::{Connection, Endpoints, bind};
use crate::source::slot::{self, Creation};
use crate::source::standby_refusal;
use crate::source::way_back::{self, Publication, Unlisted};
use crate::source::{
    Identity, PublishedTables, ReplicationConnection, SourceInfo, SourceTable, capture,
    pgoutput_limits,
};
use crate::store::cutover::{self, Phase};
use crate::store::{FollowedSource, Subscription, access, schema, tables};
use crate::supervisor::TableList;
use crate::target::{Catalog, Writer, read_names};
use crate::telemetry::failpoint::crash_point;

const SUFFIX: &str = "_reverse";
const MAX_NAME: usize = 63;
/// The new server is the primary by then, so its writers must not queue behind a lock of pgmi's for longer.
const BRIEFLY: &str = "100ms";

/// The tables and the options of the subscription that is being cut over.
type Forward<'a> = (&'a PublishedTables, &'a SubscriptionOptions);
/// Its source and its target.
type Servers<'a> = (&'a mut Connection, &'a mut Connection);

/// The name of the way back's slot, which its publication has too.
pub fn name(slot: &str) -> String {
    format!("{slot}{SUFFIX}")
}

pub fn publication(slot: &str) -> Publication {
    Publication { name: name(slot) }
}

/// How many bytes of the target's WAL the way back keeps, if there is one.
pub fn retained_wal(slot: &str, target: &mut Connection) -> Result<Option<u64>> {
    if !publication(slot).exists(target)? {
        return Ok(None);
    }
    let info = SourceInfo::read(target, &name(slot))?;
    Ok(info
        .slot
        .map(|slot| slot.restart.map_or(0, |restart| info.wal_end.0.saturating_sub(restart.0))))
}

/// The source's role needs no privilege on pgmi's schema there unless it has made a reverse subscription.
pub fn saved(slot: &str, source: &mut Connection) -> Result<Option<Subscription>> {
    match Subscription::load(source, &name(slot)) {
        Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => Ok(None),
        outcome => outcome,
    }
}

pub(super) fn is_live(slot: &str, source: &mut Connection) -> Result<bool> {
    Ok(saved(slot, source)?.is_some_and(|saved| !saved.is_finished()))
}

fn is_unused(saved: &Subscription) -> bool {
    saved.is_finished()
        || matches!(saved.cutover, Some(Phase::ReversePreparing | Phase::ReverseReady))
}

/// The names that the published tables have on the target.
fn names_on_target((published, options): Forward) -> Vec<String> {
    published.tables.iter().map(|table| options.map.apply(&table.name).quoted()).collect()
}

/// Fails unless the target can be a source, and the source a target. It changes nothing, and passes over the tables
/// that the target does not have yet.
pub fn check(endpoints: &Endpoints, forward: Forward, (source, target): Servers) -> Result<()> {
    check_server(endpoints, source, target)
        .and_then(|()| check_target_tables(&endpoints.slot, forward, target))
        .and_then(|()| check_source_tables(endpoints, forward.0, source))
        .map_err(|error| error.context("--reverse is not possible"))
}

fn refuse(cause: String, fix: &str) -> Result<()> {
    Err(Error::stop(cause, fix))
}

fn check_server(
    endpoints: &Endpoints,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    let name = name(&endpoints.slot);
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
    if is_taken && !publication(&endpoints.slot).exists(target)?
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
    let has_room = "(SELECT count(*) FROM pg_replication_slots) < current_setting('max_replication_slots')::int";
    if info.slot.is_none() && !target.holds(has_room)? {
        let fix = "on the target, raise max_replication_slots and restart it, or free a slot that is not used";
        return refuse("the target has no free replication slot".into(), fix);
    }
    ReplicationConnection::open(&endpoints.target).map(drop)
}

fn check_target_tables(slot: &str, forward: Forward, target: &mut Connection) -> Result<()> {
    const TABLES: &str = "SELECT to_regclass(name) FROM unnest($1::text[]) AS name";
    let names = names_on_target(forward);
    if target.has_citus()?
        && target.holds(bind!(
            format!("EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid IN ({TABLES}))"),
            names
        ))?
    {
        let cause =
            "the target's tables are in shards, whose changes the coordinator cannot publish";
        return refuse(cause.into(), "leave out --reverse");
    }
    if let Some(table) = way_back::unpublishable(&names, target)?.first() {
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
    let mut catalog = Catalog::new(target.major_version());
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
        capture::install(&mut target.begin()?, &name(slot), false)?;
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
        let (tables, user) = (sql::list(&denied), source.user());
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

/// Call it after `check`. `differences` are those between the schemas, with the target as their source.
pub(super) fn prepare(
    endpoints: &Endpoints,
    (forward, forward_options): Forward,
    (source, target): Servers,
    differences: BTreeSet<String>,
    max_wait: Duration,
) -> Result<()> {
    let (name, publication) = (name(&endpoints.slot), publication(&endpoints.slot));
    let map = &forward_options.map;
    publication.create(forward.tables.iter().any(|table| table.is_partitioned), target)?;
    let lock_timeout = format!("{}ms", max_wait.as_millis());
    publication.add(&names_on_target((forward, forward_options)), &lock_timeout, target)?;
    if forward_options.ddl {
        let mut target = target.begin()?;
        capture::install(&mut target, &name, false)?;
        target.commit()?;
    }
    let mut options = SubscriptionOptions {
        ddl: forward_options.ddl,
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
    options.way_back = Some(WayBack {
        differences,
        ..other_tables(&publication, &published, &options, (source, target))?
    });
    let (plugin, identity) = create_slot(endpoints, &name, options.plugin, target, max_wait)?;
    crash_point("cutover-reverse-slot");
    if plugin == Plugin::Pgoutput
        && let Some(error) = pgoutput_limits::find(&published, target)?.into_iter().next()
    {
        return Err(error.context("--reverse is not possible, with the target as its source"));
    }
    let mut catalog = Catalog::new(target.major_version());
    let mut tables = TableList::read(&[], published, &options, &mut catalog, source)?;
    // The cutover has made the two servers equal, which is as good as a copy.
    for record in &mut tables.reconciled.records {
        record.state = TableState::copied_at(identity.wal_end);
    }
    options.no_copy = false;
    let followed = FollowedSource {
        system_id: identity.system_id,
        timeline: identity.timeline,
        is_standby: false,
    };
    let mut transaction = source.begin()?;
    schema::create_or_migrate(&mut transaction)?;
    Subscription::save(&mut transaction, &name, &followed, (identity.wal_end, None), &options)?;
    tables.save(&mut transaction, &name, &[])?;
    cutover::set(&mut transaction, &name, Some(Phase::ReversePreparing))?;
    transaction.commit()?;
    access::adjust(source)
}

/// Records the target's tables that are no part of the move. A partitioned table is a part if one of its partitions is.
fn other_tables(
    publication: &Publication,
    published: &PublishedTables,
    options: &SubscriptionOptions,
    (source, target): Servers,
) -> Result<WayBack> {
    let moved: Vec<SourceOid> = published.tables.iter().map(|table| table.oid()).collect();
    let above: Vec<SourceOid> = target.column(bind!(
        "SELECT DISTINCT relid::oid::int8 FROM unnest($1::oid[]) AS id, pg_partition_ancestors(id)",
        moved
    ))?;
    let mut others = publication.unlisted(target)?;
    others.retain(|table| !above.contains(&table.oid));
    let left_out = others.iter().map(|table| table.oid).collect();
    let (_, own) = split_by_presence(others, options, source)?;
    Ok(WayBack {
        left_out,
        own_tables: own.iter().map(|table| table.oid).collect(),
        ..WayBack::default()
    })
}

/// Returns those of the new server's tables that the old server has too, and the others.
fn split_by_presence(
    tables: Vec<Unlisted>,
    options: &SubscriptionOptions,
    old: &mut Connection,
) -> Result<(Vec<Unlisted>, Vec<Unlisted>)> {
    let mapped: Vec<TableName> =
        tables.iter().map(|table| options.map.apply(&table.name).into_owned()).collect();
    let names = read_names(old, mapped.iter(), &[])?;
    Ok(tables.into_iter().partition(|table| names.named(&options.map.apply(&table.name)).is_some()))
}

/// If this subscription is a way back, publishes the tables that were made since the cutover. Without `--ddl`, a table
/// waits until the old server has it too. So does one that is busy now.
pub fn publish_new_tables(
    endpoints: &Endpoints,
    options: &SubscriptionOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    let Some(way_back) = &options.way_back else { return Ok(()) };
    let publication = Publication { name: endpoints.slot.clone() };
    let mut new = publication.unlisted(source)?;
    new.retain(|table| {
        table.can_be_added && table.lineage.iter().all(|oid| !way_back.left_out.contains(oid))
    });
    if !options.ddl && !new.is_empty() {
        (new, _) = split_by_presence(new, options, target)?;
    }
    let names: Vec<String> = new.iter().map(|table| table.name.quoted()).collect();
    match publication.add(&names, BRIEFLY, source) {
        Ok(()) => new.iter().for_each(|table| log::info!("added {} to the way back", table.name)),
        // The table was dropped or is locked, or another command has added it. A rollback refuses if it stays out.
        Err(error) if error.server().is_some_and(|error| !error.ends_session) => {
            log::debug!("the way back's publication was not brought up to date: {error}");
        }
        Err(error) => return Err(error),
    }
    // The records also name the tables that the new server has dropped since, whose changes are still to come.
    let known = tables::load(target, &endpoints.slot)?;
    let all =
        known.iter().map(|record| &record.common_name).chain(new.iter().map(|table| &table.name));
    let all: Vec<String> = all.map(|name| options.map.apply(name).quoted()).collect();
    way_back::allow_updates(&all, target)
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
    let publication = publication(&endpoints.slot);
    if !publication.exists(target)? {
        return Ok(());
    }
    // The walsender of a command that was killed may still be creating it.
    let holder = bind!("SELECT active_pid FROM pg_replication_slots WHERE slot_name = $1", name);
    target.end_backends(holder, Duration::from_secs(5))?;
    // Only this connection holds the cutover's lock, so an attempt that has lost it cannot drop a later one's slot.
    target.execute(bind!(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1",
        name
    ))?;
    // A capture that a superuser has installed by hand stays for the next attempt.
    match capture::remove(target, &name) {
        Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => {}
        outcome => drop(outcome?),
    }
    publication.remove(target).map(drop)
}
