//! An attempt's second half: it runs apply, and between two of its commits deals with all else that has happened.
//!
//! It owns the registry. Each change to a table goes the same way: an event gives a transition, the transition's records
//! commit on the control connection, and only then do apply and the copies get the new `TableSet`.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::HumanCount;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, Remedy, Result};
use pgmi_core::model::gap::Gap;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::{Plugin, StreamOption, Until};
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::{
    CaughtUp, Comparison, CopyMethod, DdlEvent, TableEvent, TableRecord, TableRegistry, TableSet,
    TableState, Transition,
};
use pgmi_wire::Lsn;

use super::carryover::Carryover;
use super::comparisons::{Comparisons, check_all_compared};

use super::new_tables::publish_new_tables;
use super::schema_copy::{self, DeferredSchema, SchemaMoment};
use super::setup::{Role, Setup};
use super::start::Started;
use super::tracking::{Reached, SchemaTracking};
use super::upkeep::{Need, Turn, Upkeep};
use super::{failures, stream, table_checks};
use crate::apply::{Applier, ApplyOutcome, ApplySetup, CatchUp, DdlLog, Limits, RelationMap};
use crate::copy::{SourceView, SyncSetup, TableSyncs};
use crate::ddl::{DdlReplay, DdlSetup, DdlTransaction, Prerequisite, Replayed};
use crate::pg::{Begin, Connection, Every};
use crate::preflight::{
    Inspection, ListedTables, check_may_replace, check_no_loop, listing, refusal_to_replace,
};
use crate::schema::{check_empty, execute};
use crate::source::{
    DdlCounter, HeldSnapshot, PublicationMonitor, PublishedTables, SourceInfo, StreamRequest,
    old_tables,
};
use crate::store::{
    SubscriptionRow, TargetSession, access, cutover, deferred, queue, table_sync, tables,
};
use crate::target::{Prefetcher, read_names};
use crate::telemetry::crash_point;

/// DETACH CONCURRENTLY waits for the queries on the table, so a running client gives it this long.
const DETACH_WAIT: Duration = Duration::from_secs(60);
const BETWEEN_SEARCHES: Duration = Duration::from_secs(2);

/// How an attempt ended, if not with an error.
pub(super) enum AttemptEnd {
    /// `--until` is reached.
    ReachedEnd,
    /// A cutover has finished the subscription.
    CutOver,
    /// Another attempt follows, whose stream has this option.
    NeedsOption(StreamOption),
}

/// What a new listing of the tables has found.
#[derive(PartialEq)]
enum TargetChange {
    /// Every change goes where it did.
    SameTargets,
    NewTargets,
}

pub(super) struct Coordinator<'a> {
    setup: &'a Setup,
    carryover: &'a mut Carryover,
    applier: Applier,
    session: TargetSession,
    control: Connection,
    monitor: PublicationMonitor,
    info: SourceInfo,
    source_capabilities: Capabilities,
    registry: TableRegistry,
    /// The reading of the source's catalog that the registry was last given.
    published: Arc<PublishedTables>,
    tracking: SchemaTracking,
    inspection: Inspection,
    deferred: DeferredSchema,
    comparisons: Comparisons,
    upkeep: Upkeep,
    syncs: TableSyncs,
    /// The snapshot of a slot that this attempt has made, until the first copies take it.
    held: Option<HeldSnapshot>,
    /// Whether the queue's table may have space to give back.
    may_have_queued: bool,
    /// Since when a partition has been half detached.
    detaching_since: Option<Instant>,
    /// Only a subscription that keeps its own publication searches.
    search_for_new_tables: Every,
}

impl<'a> Coordinator<'a> {
    /// `failures` counts the attempts that have failed in a row before this one.
    pub fn run(
        setup: &'a Setup,
        carryover: &'a mut Carryover,
        started: Started,
        failures: u32,
    ) -> Result<AttemptEnd> {
        let Started { mut control, info, published, registry, start_lsn, .. } = started;
        let Setup { endpoints, metrics, spool_dir, .. } = setup;
        let asked = (
            &carryover.options().subscription,
            carryover.options().compression,
            carryover.stream_options(),
        );
        let request = stream::request(&endpoints.slot, asked, info.plugin(), start_lsn, &published);
        if request.plugin == Plugin::Pgoutput {
            published.check_need_no_routing()?;
        }
        let encoding = started.source.database_encoding();
        let source_capabilities = started.source.capabilities();
        let (monitor, _polling) = PublicationMonitor::start(
            started.source,
            &endpoints.slot,
            published.clone(),
            start_lsn,
            metrics,
            endpoints.interrupt(),
        );
        let stream = stream::open(
            setup,
            carryover,
            started.replication,
            &info,
            &request,
            stream::timeout(&info, failures),
            &monitor,
        )?;

        // A lost slot must also end a wait for the target.
        let session = started.session.interrupted_by(monitor.slot_loss());
        control.report_waits_to(&metrics.observations.waits);
        let mut writer = started.writer;
        let mut catalog_reader = started.catalog_reader;
        for connection in [&mut control, &mut catalog_reader, writer.connection()?] {
            connection.interrupt_by(monitor.slot_loss());
        }
        let schema_lsn = started.schema_lsn.unwrap_or_default();
        let ddl_log = started.ddl_log.map(|log| DdlLog { log, from: schema_lsn });
        let mut relations = RelationMap::new(catalog_reader, started.catalog, &endpoints.source)
            .for_stream(
                carryover.stream_options(),
                ddl_log,
                &carryover.options().subscription.exclusions,
            );
        relations.set_tables(registry.tables());
        let options = carryover.options().clone();
        let syncs = match carryover.take_syncs() {
            Some(syncs) => syncs,
            None => {
                let for_syncs = SyncSetup {
                    source: endpoints.source.clone(),
                    relay: setup.relay.clone(),
                    target_session: started.session.for_syncs(),
                    prefetcher: Prefetcher::start(
                        &started.session,
                        &encoding,
                        &options.budget,
                        metrics,
                    ),
                    options: options.clone(),
                    encoding: encoding.clone(),
                    spool_dir: spool_dir.clone(),
                    metrics: metrics.clone(),
                };
                TableSyncs::new(for_syncs, table_sync::tables(&mut control, &endpoints.slot)?)
            }
        };
        let for_apply = ApplySetup {
            options: &options,
            target_session: &session,
            encoding: &encoding,
            spool_dir,
            monitor: &monitor,
            metrics,
            prefetcher: syncs.prefetcher(),
            start_lsn,
        };
        let applier = Applier::new(&for_apply, stream, relations, writer)?;
        let coordinator = Self {
            setup,
            carryover,
            applier,
            session,
            control,
            monitor,
            info,
            source_capabilities,
            registry,
            published,
            tracking: SchemaTracking::new(started.ddl_log),
            inspection: started.inspection,
            deferred: DeferredSchema::new(schema_lsn),
            comparisons: Comparisons::new(setup.until),
            upkeep: Upkeep::new(&options, source_capabilities),
            syncs,
            held: started.held,
            may_have_queued: false,
            detaching_since: None,
            search_for_new_tables: Every::new(BETWEEN_SEARCHES * options.budget.rest_factor),
        };
        coordinator.run_to_end(&request)
    }

    fn run_to_end(mut self, request: &StreamRequest) -> Result<AttemptEnd> {
        let outcome = self.take_turns(request).or_else(|error| {
            // A cutover's last transaction fails the next store of the position, which is no cause for a retry.
            if error.remedy() == Some(Remedy::ReadSubscription)
                && cutover::has_finished(&mut self.control, &self.session.slot)?
            {
                return Ok(AttemptEnd::CutOver);
            }
            let error = schema_copy::create_if_named(error, &self.session);
            failures::option_or_fix(
                error,
                &self.setup.endpoints,
                request,
                &self.monitor,
                self.registry.tables(),
            )
            .map(AttemptEnd::NeedsOption)
        });
        if self.applier.has_applied_changes() {
            self.carryover.note_work();
        }
        if outcome.as_ref().is_err_and(Error::is_interrupted) {
            self.applier.acknowledge_applied();
        }
        if !self.syncs.has_failed() {
            self.carryover.keep_syncs(self.syncs);
        }
        outcome
    }

    fn tables(&self) -> &Arc<TableSet> {
        self.registry.tables()
    }

    fn slot(&self) -> &'a str {
        &self.setup.endpoints.slot
    }

    /// Stores the transition's records, and then has everyone use them.
    fn store(&mut self, transition: Transition) -> Result<()> {
        tables::save_alone(&mut self.control, &self.session.slot, &transition)?;
        self.take_stored(transition);
        Ok(())
    }

    fn take_stored(&mut self, transition: Transition) {
        self.registry.commit(transition);
        self.applier.set_tables(self.registry.tables());
    }

    /// For an event that changes nothing which is stored.
    fn note(&mut self, event: TableEvent) {
        let transition = self.registry.handle(event);
        self.registry.commit(transition);
    }

    fn take_turns(&mut self, request: &StreamRequest) -> Result<AttemptEnd> {
        self.syncs.note_new_stream();
        let mut start_line =
            Some(format!("streaming from {} with slot {}", request.start, request.slot));
        loop {
            self.follow_snapshots()?;
            self.sync_tables()?;
            self.run_deferred_schema()?;
            if let Some(line) =
                start_line.take_if(|_| self.tables().is_listed() && !self.tables().awaits_copy())
            {
                log::info!("{line}");
                self.setup.metrics.has_copied.set(1);
            }
            self.comparisons.start_if_due(
                self.registry.tables(),
                &self.published,
                &self.setup.endpoints,
            );
            let limits = self.limits();
            self.setup.metrics.end_lsn.set(limits.lsn.unwrap_or_default().0);
            self.applier.set_limits(limits);
            // The loop has just seen to a snapshot that the stream has reached before this transaction.
            let end = match self.applier.waiting_ddl().zip(self.tracking.ddl_log()) {
                Some((lsn, log)) => self.replay_ddl(lsn, log)?.map(AttemptEnd::NeedsOption),
                None => {
                    let outcome = self.applier.run(&|| self.syncs.has_group_ended())?;
                    self.on_outcome(outcome)?
                }
            };
            if let Some(end) = end {
                return Ok(end);
            }
        }
    }

    fn on_outcome(&mut self, outcome: ApplyOutcome) -> Result<Option<AttemptEnd>> {
        match outcome {
            ApplyOutcome::ReachedEnd | ApplyOutcome::Yielded if self.follow_cutover()? => {
                return Ok(Some(AttemptEnd::CutOver));
            }
            ApplyOutcome::ReachedEnd => {
                self.run_deferred_schema()?;
                if self.monitor.tables().check_no_pending_detach().is_ok() {
                    check_all_compared(self.tables())?;
                    let is_done = self.do_upkeep(Upkeep::finish)? == Need::Nothing;
                    return Ok(is_done.then_some(AttemptEnd::ReachedEnd));
                }
                self.monitor.refresh()?.check_no_pending_detach()?;
                self.update_tables()?;
            }
            ApplyOutcome::Yielded => self.housekeeping()?,
            ApplyOutcome::NeedsOption(option) => return Ok(Some(AttemptEnd::NeedsOption(option))),
            ApplyOutcome::UnknownTable if self.tracking.is_captured() => self.take_unlisted()?,
            ApplyOutcome::UnknownTable => self.update_tables().map(drop)?,
            ApplyOutcome::Failed(error) => {
                let may_pass_now = match error.remedy() {
                    Some(Remedy::CopyAgain(table)) => self.copy_again(table)?,
                    _ => {
                        let doubted = self.count_doubted();
                        let has_new_targets = self.update_tables()? == TargetChange::NewTargets;
                        // The change may have met a row that the source has lost without telling.
                        self.take_copy_requests()?
                            || has_new_targets
                            || self.count_doubted() > doubted
                    }
                };
                if !may_pass_now {
                    return Err(error);
                }
            }
        }
        Ok(None)
    }

    /// How many tables may have missed changes.
    fn count_doubted(&self) -> usize {
        self.tables()
            .records()
            .iter()
            .filter(|record| record.state().possible_gap().is_some())
            .count()
    }

    /// Under `--until now`, the stream goes on during a copy, so that the source can free its WAL.
    fn limits(&self) -> Limits {
        let tables = self.tables();
        let is_until_lsn = matches!(self.setup.until, Some(Until::Lsn(_)));
        let is_until_now = matches!(self.setup.until, Some(Until::Now));
        let may_copy =
            tables.awaits_copy() || tables.records().is_empty() && !tables.rules().no_copy;
        let snapshot = self.tracking.pending_lsn().filter(|_| may_copy || !is_until_lsn);
        let awaits_sync = !self.syncs.is_idle() && (snapshot.is_some() || tables.is_listed());
        let mut needed = tables
            .consistent_lsn()
            .max(self.syncs.latest_snapshot())
            .max(snapshot.unwrap_or_default());
        if is_until_now {
            needed = needed.max(self.deferred.schema_lsn());
        }
        Limits {
            lsn: self
                .carryover
                .end_lsn()
                .filter(|_| !(awaits_sync && is_until_now))
                .map(|end_lsn| end_lsn.max(needed)),
            wake_at: self.tracking.pending_lsn(),
            awaits_sync: awaits_sync || snapshot.is_some(),
            awaits_comparison: self.comparisons.are_pending(tables),
            needs_new_stream: self.syncs.needs_new_stream(),
        }
    }

    fn run_deferred_schema(&mut self) -> Result<()> {
        self.deferred.run_due(
            self.registry.tables(),
            &mut self.applier,
            &self.session,
            &mut self.control,
        )
    }

    fn do_upkeep(&mut self, work: fn(&mut Upkeep, Turn) -> Result<Need>) -> Result<Need> {
        let tables = self.registry.tables();
        let turn = Turn {
            setup: self.setup,
            options: &self.carryover.options().subscription,
            tracking: &self.tracking,
            monitor: &self.monitor,
            session: &self.session,
            control: &mut self.control,
            applier: &mut self.applier,
            is_copied: self.deferred.is_complete() && tables.is_listed() && !tables.awaits_copy(),
        };
        let need = work(&mut self.upkeep, turn)?;
        if need == Need::NewListing {
            self.note(TableEvent::ListingOutdated);
        }
        Ok(need)
    }

    fn housekeeping(&mut self) -> Result<()> {
        self.do_upkeep(Upkeep::take_turn)?;
        self.take_copy_requests()?;
        match self.monitor.tables().check_no_pending_detach() {
            Ok(()) => self.detaching_since = None,
            Err(error)
                if self.detaching_since.get_or_insert_with(Instant::now).elapsed()
                    > DETACH_WAIT =>
            {
                return Err(error);
            }
            Err(_) => {}
        }
        let results = self.comparisons.take_results()?;
        if results.is_empty() && Arc::ptr_eq(&self.monitor.tables(), &self.published) {
            return Ok(());
        }
        // A result counts only for a table that has not changed since, so the tables are listed first.
        self.update_tables()?;
        if !results.is_empty() {
            self.store(self.registry.handle(TableEvent::Compared(&results)))?;
        }
        results.into_iter().try_for_each(|compared| match compared.comparison {
            Comparison::Blocked(error) => Err(error),
            _ => Ok(()),
        })
    }

    /// Returns whether a cutover has finished the subscription. It also keeps pgmi's own publication up to date.
    fn follow_cutover(&mut self) -> Result<bool> {
        if cutover::has_finished(&mut self.control, &self.session.slot)? {
            return Ok(true);
        }
        let options = &self.carryover.options().subscription;
        if options.keeps_publication() && self.search_for_new_tables.is_due() {
            self.monitor.with_source(|source| {
                publish_new_tables(&self.setup.endpoints, options, source, &mut self.control)
            })?;
        }
        Ok(false)
    }

    /// Returns whether another command, or a copy that has to start again, has asked for a new copy.
    fn take_copy_requests(&mut self) -> Result<bool> {
        let requested = tables::stale(&mut self.control, &self.session.slot)?;
        if requested.is_empty() {
            return Ok(false);
        }
        let transition = self.registry.handle(TableEvent::RequestsFound(&requested));
        if transition.changed().is_empty() {
            return Ok(false);
        }
        self.registry.commit(transition);
        self.update_tables().map(|_| true)
    }

    /// Lists the tables again. If only one server seems to have had a migration, it waits for the other.
    fn update_tables(&mut self) -> Result<TargetChange> {
        if self.tracking.is_captured() {
            // `follow_snapshots` lists them, at the right place in the stream.
            self.applier.set_tables(self.registry.tables());
            return Ok(TargetChange::SameTargets);
        }
        let mut last = Err(Error::interrupted());
        self.setup.wait_for_migration(|| {
            let published = self.monitor.refresh()?;
            let transition = self.list(&published)?;
            let listed = ListedTables { published: &published, set: transition.tables() };
            let checked =
                self.check_names(listed).and_then(|()| listed.check_detached(&mut self.control));
            let lacks_table = !listed.set.rules().copy_schema
                && listed
                    .iter()
                    .any(|(_, record)| record.awaits_copy() && listed.set.lacks_target(record));
            let is_settled = checked.is_ok() && !lacks_table && listed.set.new_targets().is_empty();
            last = checked.map(|()| (published, transition));
            Ok(is_settled)
        })?;
        let (published, transition) = last?;
        self.take_listing(published, transition, SchemaMoment::Now)
    }

    fn list(&mut self, published: &PublishedTables) -> Result<Transition> {
        let mut transition = self.registry.begin();
        listing::read(&mut transition, published, self.applier.catalog(), &mut self.control)
            .map(|()| transition)
    }

    fn check_names(&self, listed: ListedTables) -> Result<()> {
        listed.check_names(self.setup.until.is_some(), &self.setup.endpoints.source)
    }

    /// Under `--ddl`, asks for a snapshot of the catalog if the tables are out of date, and lists them once the stream is there.
    fn follow_snapshots(&mut self) -> Result<()> {
        let snapshot = loop {
            let is_current =
                self.tables().is_listed() && Arc::ptr_eq(&self.monitor.tables(), &self.published);
            match self.tracking.advance(&self.monitor, is_current, self.applier.applied_lsn())? {
                Reached::Nothing => return Ok(()),
                Reached::OutdatedSnapshot => self.note(TableEvent::ListingOutdated),
                Reached::Snapshot(snapshot) => break snapshot,
            }
        };
        let began = Instant::now();
        let transition = self.list(&snapshot.tables)?;
        if self.setup.keeps_running() {
            self.tracking.rest_after_listing(began.elapsed());
        }
        self.check_names(ListedTables { published: &snapshot.tables, set: transition.tables() })?;
        if transition.tables().needs_schema() && snapshot.ddl_counter.is_none() {
            return Err(Error::concurrent_ddl(
                "the target lacks a table, and DDL is running on the source".into(),
            ));
        }

        let moment = snapshot.ddl_counter.map_or(SchemaMoment::Now, SchemaMoment::WithoutDdlSince);
        self.take_listing(snapshot.tables, transition, moment).map(drop)
    }

    /// Gives new tables their schema, checks them, and stores the listing.
    fn take_listing(
        &mut self,
        published: Arc<PublishedTables>,
        mut transition: Transition,
        moment: SchemaMoment,
    ) -> Result<TargetChange> {
        let endpoints = &self.setup.endpoints;
        if self.info.plugin() == Plugin::Pgoutput {
            published.check_need_no_routing()?;
            let errors =
                self.monitor.with_source(|source| old_tables::find(&published.oids(), source))?;
            errors.into_iter().next().map_or(Ok(()), Err)?;
        }
        let needs_schema = transition.tables().needs_schema();
        if needs_schema {
            self.applier.prepare_for_ddl();
            let schema_lsn = schema_copy::run(
                self.setup,
                self.carryover.options(),
                &published,
                transition.tables(),
                &self.session,
                moment,
            )?;
            self.deferred = DeferredSchema::new(schema_lsn);
            self.upkeep.note_schema_copy();
            transition = self.list(&published)?;
        }
        let tables = transition.tables().clone();
        let listed = ListedTables { published: &published, set: &tables };
        if let Some((table, _)) =
            listed.iter().find(|(_, record)| record.awaits_copy() && tables.lacks_target(record))
        {
            return Err(listed.missing_target(table, &endpoints.source, &mut self.control));
        }
        let new_targets = listed.new_targets(self.applier.catalog(), &mut self.control)?;
        check_empty(&mut self.control, &new_targets)?;
        let mut source = self
            .inspection
            .has_new_pairs(listed)
            .then(|| endpoints.source.connect())
            .transpose()?;
        if let Some(source) = &mut source {
            check_no_loop(tables.records(), source, &mut self.control)?;
        }

        let has_new_targets = needs_schema
            || tables.copies_to_begin().next().is_some()
            || tables.names() != self.tables().names();
        self.store(transition)?;
        if let Some(source) = &mut source {
            let catalog = self.applier.catalog();
            table_checks::run(endpoints, self.carryover, |findings| {
                self.inspection.check(
                    &published,
                    &tables,
                    catalog,
                    source,
                    &mut self.control,
                    findings,
                )
            })?;
            self.carryover.learn_from(&mut self.inspection);
            access::adjust(&mut self.control)?;
        }
        if let Some(warning) = listed.rename_warning() {
            self.carryover.warn_once(warning);
        }
        self.published = published;
        Ok(if has_new_targets { TargetChange::NewTargets } else { TargetChange::SameTargets })
    }

    /// Under `--ddl`, for tables that are published and not listed yet. With `--no-copy` their changes go to the tables of
    /// their names, and otherwise their copies will have them.
    fn take_unlisted(&mut self) -> Result<()> {
        let mut unknown = self.applier.unknown_tables();
        unknown.retain(|_| self.tables().rules().no_copy);
        let names = read_names(&mut self.control, unknown.iter().map(|(_, name)| name), &[])?;
        let mut transition = self.registry.begin();
        for (table, name) in &unknown {
            if let Some(target) = names.named(name) {
                transition.then(TableEvent::Ddl(DdlEvent::TableSeen {
                    table: *table,
                    name,
                    target,
                    created_at: None,
                }));
            }
        }
        if !transition.changed().is_empty() {
            transition.then(TableEvent::ListingOutdated);
        }
        self.store(transition)
    }

    /// For a table that a change does not fit. Returns false if pgmi may not replace its rows.
    fn copy_again(&mut self, table: SourceOid) -> Result<bool> {
        let tables = self.tables().clone();
        let transition = self.registry.handle(TableEvent::RowMissing(table));
        let method = transition.tables().get(table).and_then(|record| record.state().copy_method());
        let (Some(record), Some(method @ CopyMethod::InPlace(_))) = (tables.get(table), method)
        else {
            return Ok(false);
        };
        if refusal_to_replace(
            record,
            method,
            tables.rules(),
            self.slot(),
            self.applier.catalog(),
            &mut self.control,
        )?
        .is_some()
        {
            return Ok(false);
        }
        self.store(transition).map(|()| true)
    }

    /// Starts and ends copies. It runs before each commit of the stream that follows a change to the tables.
    fn sync_tables(&mut self) -> Result<()> {
        if self.syncs.collect()? {
            self.update_tables()?;
            // The source prints a value as its type is now, and the stream may not have brought that DDL yet.
            let counter = self.tracking.counter();
            if self.tracking.is_captured()
                && (counter.is_none() || self.monitor.with_source(DdlCounter::read)? != counter)
            {
                self.syncs.blame_ddl();
                self.note(TableEvent::ListingOutdated);
            }
        }
        loop {
            self.begin_copies()?;
            // Under --ddl, a copy reads the source as it is now, and waits until the stream is there.
            let published = if self.tables().is_listed() {
                self.published.clone()
            } else {
                self.monitor.tables()
            };
            let source = SourceView {
                info: self.info.clone(),
                capabilities: self.source_capabilities,
                published,
            };
            let caught_up = self.syncs.update(self.registry.tables(), &source, self.held.take())?;
            if caught_up.is_empty() {
                break;
            }
            self.take_over(caught_up)?;
        }
        if !self.syncs.is_idle() {
            self.may_have_queued = true;
        } else if self.may_have_queued {
            self.may_have_queued = !queue::truncate_if_empty(&mut self.control)?;
        }
        Ok(())
    }

    /// From here on, the changes to each table that awaits a copy go to the queue.
    fn begin_copies(&mut self) -> Result<()> {
        let waiting: Vec<TableRecord> = self.tables().copies_to_begin().cloned().collect();
        if waiting.is_empty() || !self.tables().is_listed() {
            return Ok(());
        }
        let slot = self.slot();
        self.setup.role.check_may_empty(&waiting)?;
        check_may_replace(self.registry.tables(), slot, self.applier.catalog(), &mut self.control)?;
        for record in &waiting {
            self.syncs.start_over(record.oid(), *record.state() == TableState::New);
        }
        let transition = self.registry.handle(TableEvent::CopiesBegin);
        let mut control = self.control.begin()?;
        tables::save(&mut control, slot, &transition)?;
        // The copies begin anew, whatever an earlier one had reached.
        table_sync::forget(&mut control, slot, transition.requests_taken())?;
        control.commit()?;
        crash_point("after-mark-copying");
        self.take_stored(transition);
        Ok(())
    }

    /// Applies all that the queue has for a table. Returns false if that does not fit its rows.
    fn drain_queue(&mut self, table: SourceOid) -> Result<bool> {
        let Setup { spool_dir, metrics, .. } = self.setup;
        self.applier.drain_queue(CatchUp::new(
            self.slot(),
            table,
            self.carryover.options(),
            spool_dir,
            metrics,
        ))
    }

    /// Applies the rest of each table's queue, and has it stream. No commit of the stream comes in between.
    fn take_over(&mut self, mut caught_up: Vec<CaughtUp>) -> Result<()> {
        let slot = self.slot();
        let oids = |copies: &[CaughtUp]| -> Vec<SourceOid> {
            copies.iter().map(|copy| copy.source.oid).collect()
        };
        self.applier
            .set_tables(self.registry.handle(TableEvent::CopiesCaughtUp(&caught_up)).tables());
        // Their indexes may be new.
        for table in oids(&caught_up) {
            self.applier.forget_target_of(table);
        }
        for table in queue::tables_in(&mut self.control, slot, &oids(&caught_up))? {
            // If the queue does not fit, the table's next attempt meets that too.
            if !self.drain_queue(table)? {
                caught_up.retain(|copy| copy.source.oid != table);
            }
        }
        let before = self.tables().clone();
        let transition = self.registry.handle(TableEvent::CopiesCaughtUp(&caught_up));
        let mut control = self.control.begin()?;
        tables::save(&mut control, slot, &transition)?;
        table_sync::forget(&mut control, slot, &oids(&caught_up))?;
        SubscriptionRow::make_durable(&mut control, slot, self.applier.applied_lsn())?;
        crash_point("before-take-over");
        control.commit()?;
        crash_point("after-take-over");
        self.take_stored(transition);
        // These tables have run their own DDL, but the rest has to wait for their snapshots.
        self.deferred.reopen();
        self.carryover.note_work();

        let mut copied: Vec<(&TableRecord, &CaughtUp)> = caught_up
            .iter()
            .filter_map(|copy| Some((before.get(copy.source.oid)?, copy)))
            .collect();
        copied.sort_by_key(|(record, _)| &record.name);
        for (record, copy) in &copied {
            self.setup.metrics.copied_tables.inc();
            log::info!("copied {}: {} rows", record.name, HumanCount(copy.rows));
        }
        // What has happened to a table since its snapshot is found as for any table that streams.
        if copied.iter().all(|(record, copy)| record.source == copy.source) {
            return Ok(());
        }
        if self.tracking.is_captured() {
            self.note(TableEvent::ListingOutdated);
        }
        self.update_tables().map(drop)
    }

    /// For a copy that was stopped because DDL is next. That DDL may rely on the changes in the queue, as SET NOT NULL
    /// does on an UPDATE. So they are applied to the table's old rows, which are then compared again.
    fn give_up_copy_in_place(&mut self, table: SourceOid) -> Result<()> {
        let state = self.tables().get(table).map(TableRecord::state);
        let Some(&TableState::Copying {
            previous_copy: Some(previous_copy),
            method: CopyMethod::InPlace(gap),
        }) = state
        else {
            return Ok(());
        };
        if gap == Gap::CopyRestarted {
            return Ok(());
        }
        let sync =
            table_sync::load(&mut self.control, &self.session.slot, &[table])?.remove(&table);
        let copy_lsn = sync
            .filter(|sync| sync.blocks.is_empty())
            .map_or(previous_copy, |sync| sync.snapshot_lsn);
        let transition = self.registry.handle(TableEvent::CopyGivenUp { table, copy_lsn });
        self.applier.set_tables(transition.tables());
        if self.drain_queue(table)? {
            return self.store(transition);
        }
        self.applier.set_tables(self.registry.tables());
        Ok(())
    }

    /// Applies the next transaction, which has DDL. Returns the option that it needs of the stream, if any.
    fn replay_ddl(&mut self, lsn: Lsn, log: SourceOid) -> Result<Option<StreamOption>> {
        let slot = self.slot();
        let setup = self.setup;
        let options = self.carryover.options().subscription.clone();
        let monitor = self.monitor.clone();
        // A migration that is still running may publish the table next.
        let find_unpublished = |name: &TableName| {
            let mut found = None;
            setup.wait_for_migration(|| {
                found = monitor.find_unpublished(name)?;
                Ok(found.is_none())
            })?;
            Ok(found)
        };
        self.applier.prepare_for_ddl();
        let skipped = SubscriptionRow::skipped_statements(&mut self.control, slot, lsn)?;
        let mut has_whole_schema =
            deferred::pending_named(&mut self.control, slot)?.is_empty() && self.syncs.is_idle();
        let mut stopped_copies = Vec::new();
        let mut unfit = Vec::new();
        loop {
            let known = DdlSetup {
                slot,
                options: &options,
                stopped_copies: &stopped_copies,
                has_whole_schema,
                may_empty: setup.role != Role::StandInForVerify,
                skipped: &skipped,
                unfit: &unfit,
                find_unpublished: &find_unpublished,
                observations: &setup.metrics.observations,
            };
            let mut replay = DdlReplay::new(&known, &self.registry, lsn);
            let outcome = self.applier.apply_alone(|transaction, relations, writer, reports| {
                DdlTransaction {
                    transaction,
                    log,
                    policy: options.on_conflict,
                    replay: &mut replay,
                    relations,
                    writer,
                    reports,
                }
                .write()
            })?;
            let replayed = replay.finish();
            match outcome {
                ControlFlow::Continue(()) => {
                    self.take_replayed(replayed);
                    return Ok(None);
                }
                ControlFlow::Break(Prerequisite::StreamOption(option)) => return Ok(Some(option)),
                ControlFlow::Break(Prerequisite::StoppedCopies(tables)) => {
                    self.syncs.stop(&tables)?;
                    tables.iter().try_for_each(|&table| self.give_up_copy_in_place(table))?;
                    stopped_copies.extend(tables);
                }
                ControlFlow::Break(Prerequisite::Copy(table)) => {
                    unfit.push(table);
                    if self
                        .tables()
                        .get(table)
                        .is_some_and(|record| record.state().possible_gap().is_none())
                    {
                        self.copy_again(table)?;
                    }
                }
                ControlFlow::Break(Prerequisite::WholeSchema) => {
                    execute::run_ahead(&mut self.session.connect()?, slot)?;
                    has_whole_schema = true;
                }
            }
        }
    }

    fn take_replayed(&mut self, Replayed { mut transition, xid, has_suspects }: Replayed) {
        if has_suspects {
            self.comparisons.cancel();
        }
        if let Some(xid) = xid {
            transition.then(TableEvent::ListingOutdated);
            self.tracking.note_replayed(xid);
            self.upkeep.note_ddl();
            self.deferred.reopen();
        }
        self.take_stored(transition);
    }
}
