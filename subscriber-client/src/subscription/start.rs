//! An attempt's first half: it reads both servers, has the preflight judge them, and carries out the plan.
//!
//! Nothing changes on either server until the preflight has passed. Then come the capture of DDL, the slot, the stored
//! state and the schema, in that order. A crash between any two leaves something that the next attempt can go on from.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::{Error, ErrorKind, Result};
use pgmi_core::model::gap::Gap;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::{Plugin, RunOptions, SubscriptionOptions, Until};
use pgmi_core::tables::{TableEvent, TableRegistry, Transition};
use pgmi_wire::Lsn;

use super::carryover::Carryover;
use super::late_publications::SlotBacklog;
use super::new_tables::publish_new_tables;
use super::schema_copy::{self, SchemaMoment};
use super::setup::Setup;
use super::{slot_choice, table_checks};
use crate::ddl::{capture, triggers};
use crate::pg::{Begin, Connection, Server, Task};
use crate::preflight::pairs::{self, PairScope};
use crate::preflight::{
    self, CheckedSource, ConnectedSource, Continuity, Facts, Inspection, ListedTables,
    SourceConnections, StartPlan, StartRequest, TargetFacts, TargetState, check_no_loop, listing,
};
use crate::schema::execute;
use crate::source::{
    DdlCounter, HeldSnapshot, Identity, PublishedTables, ReplicationConnection, Snapshot,
    SourceInfo, SourceTable, slot, slot_owner,
};
use crate::store::cutover::Phase;
use crate::store::{
    FollowedSource, Origin, SubscriptionRow, TargetSession, access, deferred, migration, prepared,
    schema, table_sync, tables,
};
use crate::target::{Catalog, Writer};

/// A subscription whose slot and state are there, and whose stream can begin.
pub(super) struct Started {
    pub session: TargetSession,
    pub control: Connection,
    /// These two are for apply.
    pub writer: Writer,
    pub catalog_reader: Connection,
    pub catalog: Catalog,
    pub source: Connection,
    pub replication: ReplicationConnection,
    pub info: SourceInfo,
    pub published: Arc<PublishedTables>,
    pub registry: TableRegistry,
    pub inspection: Inspection,
    pub start_lsn: Lsn,
    /// The table in which the source captures its DDL, under `--ddl`.
    pub ddl_log: Option<SourceOid>,
    /// As in `SubscriptionRow`.
    pub schema_lsn: Option<Lsn>,
    /// The snapshot of a slot that this attempt has made, for the first copies.
    pub held: Option<HeldSnapshot>,
}

/// What `save` stores beside the tables.
struct Continuation<'a> {
    saved: Option<&'a SubscriptionRow>,
    continuity: Continuity,
    identity: Identity,
    earlier_tables: Option<&'a [Arc<SourceTable>]>,
}

/// Returns `None` if a cutover has finished the subscription since the last attempt.
pub(super) fn start(setup: &Setup, carryover: &mut Carryover) -> Result<Option<Started>> {
    let endpoints = &setup.endpoints;
    let source = SourceConnections::open(&endpoints.source);
    let (session, control) =
        carryover.open_session(setup, endpoints.target.in_background(Server::connect))?;
    let mut target = TargetState::read(control, &endpoints.slot)?;
    if let Some(saved) = &target.saved {
        if saved.is_finished() && carryover.has_saved_state() {
            return Ok(None);
        }
        saved.check_may_run()?;
        prepared::settle(&mut target.connection, &saved.slot, &saved.prepared)?;
    }
    carryover.inherit(target.saved.as_ref())?;
    let ConnectedSource { catalog, replication } = source.wait();
    let source = catalog?;
    // Under Patroni, a primary that restarts is a standby first. What is wrong with it then may end with its promotion.
    let was_primary = |saved: &SubscriptionRow| matches!(&saved.origin, Origin::Follows(followed) if !followed.is_standby);
    let awaits_promotion = source.is_standby() && target.saved.as_ref().is_some_and(was_primary);
    let started = start_with(setup, carryover, session, (source, replication), target);
    started.map(Some).map_err(|error| match error.is_fatal() && awaits_promotion {
        true => error
            .into_kind(ErrorKind::Transient)
            .context("the source was a primary, and is in recovery"),
        false => error,
    })
}

fn start_with(
    setup: &Setup,
    carryover: &mut Carryover,
    session: TargetSession,
    (mut source, replication): (Connection, Task<ReplicationConnection>),
    mut target: TargetState,
) -> Result<Started> {
    let endpoints = &setup.endpoints;
    let writer = Writer::connect_in_background(&session, &source.database_encoding());
    let catalog_reader = session.connect_in_background();
    if let Some(relay) = &setup.relay {
        relay.connect_as(&source);
    }
    carryover.resolve_exclusions(&mut source)?;
    publish_new_tables(
        endpoints,
        &carryover.options().subscription,
        &mut source,
        &mut target.connection,
    )?;
    let facts =
        read_facts(setup, carryover, ConnectedSource { catalog: Ok(source), replication }, target)?;
    let connections = (writer.join()?, catalog_reader.join()?);
    let plan = make_plan(setup, carryover, facts)?;
    carry_out(plan, setup, carryover, session, connections)
}

fn request_of<'a>(setup: &'a Setup, options: &'a RunOptions, is_restart: bool) -> StartRequest<'a> {
    StartRequest {
        endpoints: &setup.endpoints,
        options: &options.subscription,
        apply_jobs: options.budget.apply_jobs,
        promises_schema: setup.until.is_some(),
        is_restart,
    }
}

/// It also gives an earlier reader of the slot a moment to let go of it.
fn read_facts(
    setup: &Setup,
    carryover: &mut Carryover,
    source: ConnectedSource,
    target: TargetState,
) -> Result<Facts> {
    let endpoints = &setup.endpoints;
    let request = request_of(setup, carryover.options(), carryover.has_saved_state());
    let needs_mark = matches!(setup.until, Some(Until::Now)) && carryover.end_lsn().is_none();
    let mut facts = Facts::read(&request, source, Ok(target), needs_mark)?;
    if let Ok(source) = &mut facts.source {
        if let Some(mark) = source.mark {
            carryover.set_end_lsn(mark);
        }
        // The last attempt's walsender may not have noticed that its connection is gone.
        if let Some(pid) =
            carryover.take_walsender().filter(|&pid| source.info.slot_reader() == Some(pid))
        {
            source.connection.execute(bind!("SELECT pg_terminate_backend($1)", pid))?;
        }
        if source
            .info
            .check_slot_is_ours(&endpoints.slot, carryover.options().subscription.plugin)
            .is_ok()
        {
            source.info = slot::wait_for_release(
                &mut source.connection,
                &endpoints.slot,
                source.info.clone(),
                endpoints.interrupt(),
            )?;
        }
    }
    Ok(facts)
}

fn make_plan(setup: &Setup, carryover: &mut Carryover, facts: Facts) -> Result<StartPlan> {
    let options = carryover.options().clone();
    let request = request_of(setup, &options, carryover.has_saved_state());
    let plan = table_checks::run(&setup.endpoints, carryover, |findings| {
        preflight::evaluate(facts, &request, findings)
    })?;
    let mut plan = plan.ok_or_else(|| Error::unexpected("no plan"))?;
    setup.role.check_may_empty(plan.transition.tables().records())?;
    carryover.learn_from(&mut plan.inspection);
    carryover.set_former_publications(std::mem::take(&mut plan.former_publications));
    Ok(plan)
}

fn carry_out(
    plan: StartPlan,
    setup: &Setup,
    carryover: &mut Carryover,
    session: TargetSession,
    (writer, catalog_reader): (Writer, Connection),
) -> Result<Started> {
    let StartPlan {
        source,
        target,
        continuity,
        registry,
        mut transition,
        inspection,
        has_backlog,
        ..
    } = plan;
    let TargetFacts { connection: control, saved, catalog, earlier_tables, .. } = target;
    let CheckedSource { connection: source, info, published, replication, .. } = source;
    let (replication, identity) =
        replication.ok_or_else(|| Error::unexpected("no connection for replication"))?;
    let saved = saved.as_ref();
    // After a failover or with a new source, the WAL may never reach the stored position.
    let schema_lsn = saved.and_then(|saved| saved.schema_lsn).map(|lsn| lsn.min(identity.wal_end));
    let mut started = Started {
        session,
        control,
        writer,
        catalog_reader,
        catalog,
        source,
        replication,
        info,
        published,
        registry,
        inspection,
        start_lsn: identity.wal_end,
        ddl_log: None,
        schema_lsn,
        held: None,
    };

    let mut is_capture_new = false;
    if carryover.options().subscription.ddl {
        is_capture_new = install_capture(&mut started, saved)?;
        if saved.is_none() && !has_backlog {
            // DDL may run before the slot is made, so the tables are listed again within the stream.
            transition = started.registry.begin();
        }
    }
    let snapshot = take_slot(&mut started, setup, carryover, saved, continuity, is_capture_new)?;
    if transition.tables().lacks_partition() {
        // Once the new partitions are recorded, nothing says that the target lacks them.
        schema::migrate(&mut started.control)?;
        let tables = transition.tables();
        started.schema_lsn = Some(schema_copy::run(
            setup,
            carryover.options(),
            &started.published,
            tables,
            &started.session,
            SchemaMoment::Now,
        )?);
        started.catalog.forget_all();
        transition.then(TableEvent::PartitionsCreated);
    }
    let position =
        Continuation { saved, continuity, identity, earlier_tables: earlier_tables.as_deref() };
    save(&mut started, setup, carryover, &position, transition)?;
    claim_slot(&mut started, saved, snapshot.is_some())?;
    if saved.is_none() {
        // Of two that start at once, at least one sees the other now.
        check_no_loop(
            started.registry.tables().records(),
            &mut started.source,
            &mut started.control,
        )?;
    }
    setup.metrics.healthy.set(1);

    if create_schema(&mut started, setup, carryover.options(), snapshot.as_ref())? {
        take_in_schema(&mut started, setup, carryover)?;
    }
    if let Some(snapshot) =
        snapshot.filter(|_| started.registry.tables().awaits_copy() && started.ddl_log.is_none())
    {
        started.held = Some(HeldSnapshot::new(&snapshot, setup.endpoints.source.connect()?)?);
    }
    Ok(started)
}

/// Returns whether the source lacked the capture.
fn install_capture(started: &mut Started, saved: Option<&SubscriptionRow>) -> Result<bool> {
    let mut source = started.source.begin()?;
    let (log, is_new) = capture::install(
        &mut source,
        &started.session.slot,
        saved.is_some_and(SubscriptionRow::relies_on_capture),
    )?;
    source.commit()?;
    if is_new {
        log::info!(
            "installed the capture of DDL on the source, in schema pgmi_ddl; pgmi drop removes it"
        );
    }
    started.ddl_log = Some(log);
    Ok(is_new)
}

/// Sets `start_lsn`. Returns a snapshot if it has made the slot.
fn take_slot(
    started: &mut Started,
    setup: &Setup,
    carryover: &mut Carryover,
    saved: Option<&SubscriptionRow>,
    continuity: Continuity,
    is_capture_new: bool,
) -> Result<Option<Snapshot>> {
    let Started { source, replication, info, published, .. } = started;
    let name = &setup.endpoints.slot;
    carryover.set_late_publications(Vec::new());
    let options = &carryover.options().subscription;
    let Some(start) =
        slot_choice::adopt(info, source.capabilities(), continuity, name, replication)?
    else {
        let chosen =
            options.plugin.or(slot_choice::drop_invalid(info, name, saved.is_some(), replication)?);
        let snapshot =
            slot_choice::create(chosen, &setup.endpoints, published, info, source, replication)?;
        started.start_lsn = snapshot.lsn;
        return Ok(Some(snapshot));
    };
    started.start_lsn = start;
    if info.plugin() == Plugin::Pgoutput {
        if saved.is_none() {
            slot_choice::check_suits_pgoutput(published, source)?;
        }
        let backlog = SlotBacklog {
            start,
            continuity,
            saved: saved.map(|saved| &saved.options),
            is_capture_new,
        };
        let (start, late) =
            backlog.place_publications(&setup.endpoints, options, published, source)?;
        started.start_lsn = start;
        carryover.set_late_publications(late);
    }
    Ok(None)
}

/// Stores the position, the options and the tables in one durable transaction.
fn save(
    started: &mut Started,
    setup: &Setup,
    carryover: &mut Carryover,
    position: &Continuation,
    mut transition: Transition,
) -> Result<()> {
    let Continuation { saved, continuity, ref identity, earlier_tables } = *position;
    let slot = &setup.endpoints.slot;
    let resumed = saved.filter(|_| matches!(continuity, Continuity::Resume(_)));
    if resumed.is_none() {
        transition.then(TableEvent::PositionLost);
    }
    let options = SubscriptionOptions {
        publications: started.published.arguments(),
        keeps_running: setup.keeps_running(),
        ..carryover.options().subscription.clone()
    };
    let source = FollowedSource {
        system_id: identity.system_id.clone(),
        timeline: identity.timeline,
        is_standby: started.info.is_standby,
    };
    let is_same_history = resumed.is_some_and(|saved| matches!(&saved.origin, Origin::Follows(followed) if followed.timeline == source.timeline));
    if !is_same_history && carryover.take_syncs().is_some() {
        started.session.end_sync_connections(&mut started.control)?;
    }

    let mut control = started.control.begin()?;
    schema::create_or_migrate(&mut control)?;
    if let Some(published) = earlier_tables {
        migration::complete(&mut control, slot, published)?;
    }
    // That has taken a lock, so of two that start at once the second sees the first.
    if options.ddl {
        SubscriptionRow::check_alone_with_ddl(&mut control, slot)?;
    }
    match continuity {
        _ if is_same_history || saved.is_none() => {}
        Continuity::Resume(lsn) => table_sync::forget_after(&mut control, slot, lsn)?,
        Continuity::Anew => {
            let unfinished = table_sync::tables(&mut control, slot)?;
            table_sync::discard(&mut control, slot, &unfinished)?;
            SubscriptionRow::forget_skipped(&mut control, slot)?;
        }
    }
    SubscriptionRow::save(
        &mut control,
        slot,
        &source,
        (started.start_lsn, resumed.and_then(|saved| saved.last_change_lsn)),
        &options,
    )?;
    if saved.is_some_and(|saved| saved.cutover == Some(Phase::ReverseReady)) {
        triggers::suspend_on(&transition.tables().targets(), slot, &mut control)?;
    }
    // The checked xid must stay where it is until the rewrites since then have been dealt with. Those of a table that is
    // being copied are found only when its copy ends.
    let has_rewrites =
        transition.tables().records().iter().any(|record| {
            record.state().possible_gap() == Some(Gap::Rewritten) || record.is_syncing()
        });
    if !has_rewrites || !is_same_history {
        SubscriptionRow::set_checked_xid(
            &mut control,
            slot,
            (!has_rewrites && !options.ddl).then_some(started.info.oldest_xid),
        )?;
    }
    tables::save(&mut control, slot, &transition)?;
    control.commit()?;
    access::adjust(&mut started.control)?;
    started.registry.commit(transition);
    carryover.note_saved_state();
    Ok(())
}

/// Records on the source whose slot it is. Call it once the state is saved, and before any position is acknowledged.
fn claim_slot(started: &mut Started, saved: Option<&SubscriptionRow>, is_new: bool) -> Result<()> {
    let slot = started.info.slot.as_ref().filter(|_| !is_new);
    if !started.info.may_create
        || slot.zip(saved).is_some_and(|(slot, saved)| slot.is_recorded_for(&saved.identity))
    {
        return Ok(());
    }
    let (identity, database) =
        SubscriptionRow::describe(&mut started.control, &started.session.slot)?;
    slot_owner::record(&mut started.source, &started.session.slot, &identity, &database)
}

/// Returns whether `--copy-schema` had anything to create. `snapshot` is that of a slot which this attempt has made.
fn create_schema(
    started: &mut Started,
    setup: &Setup,
    options: &RunOptions,
    snapshot: Option<&Snapshot>,
) -> Result<bool> {
    let Started { session, control, catalog, source, published, registry, .. } = started;
    let tables = registry.tables();
    let is_due = options.subscription.copy_schema
        && (started.schema_lsn.is_none()
            || tables.needs_schema()
            || snapshot.is_some() && !tables.awaits_copy()
            || !deferred::pending(control, &session.slot, Stage::BeforeRows)?.is_empty());
    if !is_due {
        return Ok(false);
    }
    started.schema_lsn = Some(match (started.ddl_log, started.schema_lsn) {
        (None, _) => schema_copy::run(
            setup,
            options,
            published,
            tables,
            session,
            snapshot.map_or(SchemaMoment::Now, SchemaMoment::At),
        )?,
        // The stream brings all DDL since the stored plan, so that is finished as it is.
        (Some(_), Some(lsn)) if !tables.is_listed() => {
            execute::run(&mut session.connect()?, &session.slot, Stage::BeforeRows).map(|_| lsn)?
        }
        (Some(_), _) => {
            let moment = SchemaMoment::WithoutDdlSince(DdlCounter::wait(
                source,
                setup.endpoints.interrupt(),
            )?);
            let mut listed = registry.begin();
            listing::read(&mut listed, published, catalog, control)?;
            schema_copy::run(setup, options, published, listed.tables(), session, moment)?
        }
    });
    Ok(true)
}

/// Finds and checks the tables that a copy of the schema has made.
fn take_in_schema(started: &mut Started, setup: &Setup, carryover: &mut Carryover) -> Result<()> {
    let Started { session, control, catalog, source, published, registry, inspection, .. } =
        started;
    let endpoints = &setup.endpoints;
    // The database may have other settings now, which the tables' code expects.
    let writer = Writer::connect_in_background(session, &source.database_encoding());
    let catalog_reader = session.connect_in_background();
    *control = session.connect()?;
    started.writer = writer.join()?;
    started.catalog_reader = catalog_reader.join()?;
    catalog.forget_all();
    if registry.tables().is_listed() {
        let mut transition = registry.begin();
        listing::read(&mut transition, published, catalog, control)?;
        ListedTables { published, set: transition.tables() }
            .check_not_blocked(&endpoints.source)?;
        tables::save_alone(control, &endpoints.slot, &transition)?;
        registry.commit(transition);
    }
    let scope = PairScope { needs_all_targets: false, maps_all: started.info.slot.is_none() };
    table_checks::run(endpoints, carryover, |findings| {
        if let Some(listed) = ListedTables::of(published, registry.tables()) {
            pairs::check(listed, scope, &endpoints.source, catalog, control, findings)?;
        }
        inspection.check(published, registry.tables(), catalog, source, control, findings)
    })?;
    carryover.learn_from(inspection);
    access::adjust(control)
}
