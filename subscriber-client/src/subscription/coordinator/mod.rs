//! An attempt's second half: it runs apply, and between two of its commits deals with all else that has happened.
//!
//! It owns the registry. Each change to a table goes the same way: an event gives a transition, the transition's records
//! commit on the control connection, and only then do apply and the copies get the new `TableSet`.

mod copies;
mod listings;
mod replay;

use std::sync::Arc;
use std::time::{Duration, Instant};

use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, Remedy, Result};
use pgmi_core::model::options::{Plugin, StreamOption, Until};
use pgmi_core::tables::{Comparison, TableEvent, TableRegistry, TableSet, Transition};

use super::carryover::Carryover;
use super::comparisons::{Comparisons, check_all_compared};

use super::new_tables::publish_new_tables;
use super::schema_copy::{self, DeferredSchema};
use super::setup::Setup;
use super::start::Started;
use super::tracking::SchemaTracking;
use super::upkeep::{Need, Turn, Upkeep};
use super::{failures, stream};
use crate::apply::{Applier, ApplyOutcome, ApplySetup, DdlLog, Limits, RelationMap};
use crate::copy::{SyncSetup, TableSyncs};
use crate::pg::{Connection, Every};
use crate::preflight::Inspection;
use crate::source::{HeldSnapshot, PublicationMonitor, PublishedTables, SourceInfo, StreamRequest};
use crate::store::{TargetSession, cutover, table_sync, tables};
use crate::target::Prefetcher;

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
}
