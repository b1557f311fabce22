//! The way back: a publication and a slot on the target, and a subscription to them on the source.
//!
//! A new slot waits for open transactions, so all three are made before the pause. Inside it, the subscription
//! only gets its position, which is past all that the forward one has written.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::{PartOfMove, Plugin, SchemaOptions, SubscriptionOptions, WayBack};
use pgmi_core::tables::{TableEvent, TableRegistry};

use crate::ddl::capture;
use crate::pg::{Begin, Connection, Endpoints, Task};
use crate::preflight::listing;
use crate::preflight::reverse_checks::{BothConnections, Forward, names_on_target};
use crate::source::own_publication::{LockTimeouts, OF_WAY_BACK, Publication};
use crate::source::slot::{self, Creation, PluginTrial};
use crate::source::{
    Identity, PublishedTables, ReplicationConnection, SourceInfo, pgoutput_limits,
};
use crate::store::cutover::{self, Phase};
use crate::store::{FollowedSource, SubscriptionRow, access, reverse, schema, tables};
use crate::subscription::split_by_presence;
use crate::target::Catalog;
use crate::telemetry::crash_point;

/// Call it after `check`. `differences` are those between the schemas, with the target as their source. `home` is
/// the source's database that will have the row of a move's way back.
pub(super) fn prepare(
    endpoints: &Endpoints,
    (forward, forward_options): Forward,
    (source, target): BothConnections,
    (differences, home): (BTreeSet<String>, Option<&str>),
    max_wait: Duration,
) -> Result<()> {
    let name = reverse::name(&endpoints.slot);
    let publication = reverse::publication(&endpoints.slot);
    let map = &forward_options.map;
    let is_move = forward_options.part_of.is_some();
    publication.create(
        OF_WAY_BACK,
        is_move || forward.tables.iter().any(|table| table.is_partitioned),
        target,
    )?;
    let limit = &format!("{}ms", max_wait.as_millis());
    let timeouts = LockTimeouts { to_publish: limit, to_alter: limit };
    publication.add(&names_on_target((forward, forward_options)), timeouts, target)?;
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
        exclusions: forward_options.exclusions.clone(),
        part_of: part_of_way_back(forward_options, home),
        ..SubscriptionOptions::default()
    };
    let published = Arc::new(PublishedTables::read(target, &options)?);
    options.way_back = Some(WayBack {
        differences,
        left_behind: forward_options
            .part_of
            .iter()
            .flat_map(|part| part.leave_behind.clone())
            .collect(),
        ..other_tables(&publication, &published, &options, (source, target))?
    });
    publication.watch(&options, target)?;
    let (plugin, identity) = create_slot(endpoints, &name, options.plugin, target, max_wait)?;
    crash_point("cutover-reverse-slot");
    if plugin == Plugin::Pgoutput
        && let Some(error) = pgoutput_limits::find(&published, target)?.into_iter().next()
    {
        return Err(error.context("--reverse is not possible, with the target as its source"));
    }
    let mut catalog = Catalog::new(target.capabilities());
    let mut tables = TableRegistry::restore(Vec::new(), &options).begin();
    listing::read(&mut tables, &published, &mut catalog, source)?;
    tables.then(TableEvent::ProvedEqual(identity.wal_end));
    options.no_copy = false;
    let followed = FollowedSource {
        system_id: identity.system_id,
        timeline: identity.timeline,
        is_standby: false,
    };
    let mut transaction = source.begin()?;
    schema::create_or_migrate(&mut transaction)?;
    SubscriptionRow::save(&mut transaction, &name, &followed, (identity.wal_end, None), &options)?;
    tables::save(&mut transaction, &name, &tables)?;
    cutover::set(&mut transaction, &name, Some(Phase::ReversePreparing))?;
    transaction.commit()?;
    access::adjust(source)
}

fn part_of_way_back(forward: &SubscriptionOptions, home: Option<&str>) -> Option<PartOfMove> {
    let (part, home) = forward.part_of.as_ref().zip(home)?;
    Some(PartOfMove { slot: reverse::name(&part.slot), home: home.to_owned(), ..part.clone() })
}

/// Records the target's tables that are no part of the move. A partitioned table is a part if one of its partitions is.
fn other_tables(
    publication: &Publication,
    published: &PublishedTables,
    options: &SubscriptionOptions,
    (source, target): BothConnections,
) -> Result<WayBack> {
    let moved: Vec<SourceOid> = published.tables.iter().map(|table| table.oid()).collect();
    let above: Vec<SourceOid> = target.column(bind!(
        "SELECT DISTINCT relid::oid::int8 FROM unnest($1::oid[]) AS id, pg_partition_ancestors(id)",
        moved
    ))?;
    let mut others = publication.unlisted(options, target)?;
    others.retain(|table| !above.contains(&table.oid));
    let all = others.iter().map(|table| table.oid).collect();
    let (_, own) = split_by_presence(others, options, source)?;
    let own_tables: Vec<SourceOid> = own.iter().map(|table| table.oid).collect();
    // A move takes back all that the old server has, and an unlogged table may become one that can be published.
    let left_out = if options.part_of.is_some() { own_tables.clone() } else { all };
    Ok(WayBack { left_out, own_tables, ..WayBack::default() })
}

fn create_slot(
    endpoints: &Endpoints,
    name: &str,
    chosen: Option<Plugin>,
    target: &mut Connection,
    max_wait: Duration,
) -> Result<(Plugin, Identity)> {
    let mut replication = ReplicationConnection::open(&endpoints.target)?;
    let info = SourceInfo::read(target, name)?;
    let mut creation = Creation::of(&replication, Some(max_wait));
    let name = name.to_owned();
    let creating = Task::spawn(endpoints.interrupt(), move |own| {
        replication.interrupt_by(&own);
        let PluginTrial { plugin, outcome, .. } =
            slot::with_best_plugin(chosen, replication.capabilities(), |plugin| {
                slot::create(&mut replication, &name, plugin, &info)
            });
        outcome?;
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
    let name = reverse::name(&endpoints.slot);
    match reverse::saved(&endpoints.slot, source)? {
        Some(saved) if reverse::is_unused(&saved) => schema::remove(source, &name)?,
        Some(_) => return Ok(()),
        None => {}
    }
    let publication = reverse::publication(&endpoints.slot);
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
