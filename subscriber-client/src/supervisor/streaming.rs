//! A session's last step: start the stream, apply it, and deal with each change to a table as it comes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pgmi_wire::Lsn;
use rustc_hash::FxHashSet;

use super::comparisons::{Attempts, Comparisons, check_all_compared};
use super::cutover::reverse;
use super::ddl::Listings;
use super::reconcile::after_comparison;
use super::resume::lost_slot;
use super::session::{Descriptions, Inspected, Session, SessionEnd};
use super::table_list::TableList;
use super::{Supervisor, check_no_loop};
use crate::apply::{ApplyOutcome, ApplyWorker, Captured, End, RelationMap, Setup};
use crate::model::ddl::Stage;
use crate::model::error::{Error, Result, ServerError, Side, SqlState};
use crate::model::interrupt::Every;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::{Plugin, StreamOption, Until};
use crate::model::sql::literal;
use crate::model::table::{CopyMethod, TableRecord, TableState};
use crate::relay::RelayedStream;

use crate::model::gap::{Gap, NeedsCopy};
use crate::source::capture::Lull;
use crate::source::{
    ChangeStream, HeldSnapshot, Listing, PublicationMonitor, ReplicationConnection, Route,
    SourceInfo, StreamRequest, Walsender,
};
use crate::store::{TargetSession, cutover, tables};
use crate::tablesync::{Compared, Comparison, Effort, TableSyncs};
use crate::target::read_names;

const MIN_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a running client waits for a migration that has reached one server to reach the other.
pub(super) const MIGRATION_WAIT: Duration = Duration::from_secs(5);
pub(super) const MIGRATION_POLL: Duration = Duration::from_millis(200);
/// DETACH CONCURRENTLY waits for the queries on the table, so a running client gives it this long.
const DETACH_WAIT: Duration = Duration::from_secs(60);
const BETWEEN_SEARCHES: Duration = Duration::from_secs(2);
const COMPARISONS_BEFORE_END: u32 = 3;
/// How far past the end of the WAL streaming stays off after a failure, whose transaction may still be open.
const UNSTREAMED_BYTES: u64 = 64 << 20;

/// A session whose stream has started.
pub(super) struct Streaming {
    pub worker: ApplyWorker,
    pub monitor: PublicationMonitor,
    /// Only under `--ddl`.
    pub listings: Option<Listings>,
    pub target_session: TargetSession,
    pub info: SourceInfo,
    pub source_major: i32,
    pub tables: TableList,
    inspected: Inspected,
    pub comparisons: Comparisons,
    /// Since when a partition has been half detached.
    detaching_since: Option<Instant>,
    /// Only on a way back.
    search_for_new_tables: Every,
    pub syncs: TableSyncs,
    pub have_syncs_failed: bool,
    /// The snapshot of a slot that this session made, until the first copies take it.
    pub held: Option<HeldSnapshot>,
    /// Whether the queue's table may have space to give back.
    pub may_have_queued: bool,
    /// The stage up to which the deferred DDL has run, since the last that was added.
    pub deferred_stage: Option<Stage>,
    /// No deferred DDL runs before the stream is here.
    pub schema_lsn: Lsn,
    /// Whether the source's plugin can send partitions through their parent on its own.
    can_route: bool,
    start_line: Option<String>,
}

/// What reading the table list again has found.
#[derive(PartialEq)]
pub(super) enum Update {
    /// Every change goes where it did.
    SameTargets,
    NewTargets,
}

impl Supervisor {
    pub(super) fn stream(
        &mut self,
        mut session: Session,
        held: Option<HeldSnapshot>,
    ) -> Result<SessionEnd> {
        let (published, start_lsn) = (session.tables.published.clone(), session.start_lsn);
        let timeout = Duration::from_millis(session.info.sender_timeout_ms);
        let timeout = if timeout.is_zero() { DEFAULT_TIMEOUT } else { timeout.max(MIN_TIMEOUT) };
        // A walsender that is only slow must not be cut off at the same place every time.
        let timeout = timeout * (1 + self.failures.min(16) / 2);
        let request =
            self.stream_request(session.info.plugin(), start_lsn, &published.publications);
        if !request.was_sent_ahead(&session.replication) {
            self.give_up_head_start(&mut session)?;
        }
        let source_major = session.source.major_version();
        let (monitor, _polling) = PublicationMonitor::start(
            session.source,
            &self.endpoints.slot,
            published.clone(),
            session.start_lsn,
            &self.metrics,
            self.endpoints.interrupt(),
        );
        let (stream, version) =
            self.start_stream(session.replication, &session.info, (&request, timeout), &monitor)?;
        let can_route = request.plugin == Plugin::PgmiOutput && version > 1;
        if !can_route {
            published.check_need_no_routing(request.plugin)?;
        }
        let start_line = Some(format!("streaming from {start_lsn} with slot {}", request.slot));
        let syncs = match self.syncs.take() {
            Some(syncs) => syncs,
            None => {
                self.new_syncs(&session.target_session, &session.encoding, &mut session.control)?
            }
        };
        // A lost slot must also end a wait for the target.
        let target_session = session.target_session.interrupted_by(&monitor.slot_loss);
        session.control.interrupt_by(&monitor.slot_loss);
        session.writer.connection()?.interrupt_by(&monitor.slot_loss);
        let setup = Setup {
            options: &self.options,
            target_session: &target_session,
            encoding: &session.encoding,
            spool_dir: &self.spool_dir,
            monitor: &monitor,
            metrics: &self.metrics,
            start_lsn: session.start_lsn,
        };
        let mut relations = RelationMap::new(
            session.control,
            session.catalog,
            &self.endpoints.source,
            &self.stream_options,
            &self.options.subscription,
        );
        relations.captured =
            session.log.map(|log| Captured { log, from: session.schema_lsn.unwrap_or_default() });
        relations.set_tables(session.tables.records(), &session.tables.names);
        let streaming = Streaming {
            worker: ApplyWorker::new(&setup, stream, relations, session.writer)?,
            monitor,
            listings: session.log.map(|_| Listings::default()),
            target_session,
            info: session.info,
            source_major,
            tables: session.tables,
            inspected: session.inspected,
            comparisons: self.comparisons(),
            detaching_since: None,
            search_for_new_tables: Every::new(BETWEEN_SEARCHES),
            syncs,
            have_syncs_failed: false,
            held,
            may_have_queued: false,
            deferred_stage: None,
            schema_lsn: session.schema_lsn.unwrap_or_default(),
            can_route,
            start_line,
        };
        self.run_to_end(streaming, &request)
    }

    /// Also returns the stream's format version.
    fn start_stream(
        &mut self,
        replication: ReplicationConnection,
        info: &SourceInfo,
        (request, timeout): (&StreamRequest, Duration),
        monitor: &PublicationMonitor,
    ) -> Result<(ChangeStream, u32)> {
        let Some(command) = &self.relay else {
            self.walsender = Some(replication.backend_pid());
            let how = (Route::ThisProcess, timeout);
            let feed =
                Walsender::start(replication, &self.endpoints.source, request, how, &self.metrics)?;
            let version = feed.version;
            return Ok((ChangeStream::spawn(feed, request.start, Some(monitor))?, version));
        };
        drop(replication);
        let feed =
            RelayedStream::start(command, info, request, timeout, self.endpoints.interrupt())?;
        self.walsender = Some(feed.backend_pid);
        let version = feed.version;
        Ok((ChangeStream::spawn(feed, request.start, Some(monitor))?, version))
    }

    /// A comparison has apply go up to a new snapshot, which may lie past `--until LSN`.
    fn comparisons(&self) -> Comparisons {
        match self.options.until {
            Some(Until::Lsn(_)) => Comparisons::new(Attempts::AtMost(1), Effort::SourceOnly),
            Some(Until::Now) => {
                Comparisons::new(Attempts::AtMost(COMPARISONS_BEFORE_END), Effort::Whole)
            }
            None => Comparisons::new(Attempts::Unlimited, Effort::Whole),
        }
    }

    fn run_to_end(
        &mut self,
        mut streaming: Streaming,
        request: &StreamRequest,
    ) -> Result<SessionEnd> {
        let outcome =
            self.apply(&mut streaming).or_else(|error| match error.cause::<StreamOption>() {
                Some(option) => Ok(SessionEnd::StreamOptionNeeded(option.clone())),
                None if request.is_streaming()
                    && let Some(message) = failure_to_decode(&error) =>
                {
                    let info =
                        SourceInfo::read(&mut self.endpoints.source.connect()?, &request.slot)?;
                    let lsn = Lsn(info.wal_end.0.saturating_add(UNSTREAMED_BYTES));
                    Ok(SessionEnd::StreamOptionNeeded(StreamOption::WholeAfterFailure(
                        lsn, message,
                    )))
                }
                None => Err(self.explain(error, &streaming)),
            });
        self.progress.has_done_work |= streaming.worker.has_applied_changes();
        self.syncs = (!streaming.have_syncs_failed).then_some(streaming.syncs);
        match &outcome {
            Err(error) if error.is_interrupted() => streaming.worker.acknowledge_applied(),

            Err(_) => {}
            Ok(SessionEnd::Finished) => {
                // The exit need not wait until the descriptions of thousands of tables are freed.
                let mappings = streaming.worker.relations.take_mappings();
                let described = (mappings, streaming.worker.relations.catalog, streaming.tables);
                std::thread::spawn(move || drop(described));
            }
            Ok(SessionEnd::StreamOptionNeeded(_)) => {
                let (published, catalog) =
                    (streaming.monitor.tables(), streaming.worker.relations.catalog);
                self.descriptions =
                    Some(Descriptions { published, catalog, inspected: streaming.inspected });
            }
        }
        outcome
    }

    fn explain(&self, error: Error, streaming: &Streaming) -> Error {
        if self.endpoints.interrupt().check().is_ok()
            && streaming.monitor.slot_loss.check().is_err()
        {
            return lost_slot(&self.endpoints.slot);
        }
        // These messages are never translated. Before 16 they say filenode.
        let names_file =
            |message: String| message.contains("filenumber") || message.contains("filenode");
        if failure_to_decode(&error).is_some_and(names_file) {
            let slot = literal(&self.endpoints.slot);
            return error
                .context("PostgreSQL cannot decode this WAL, which can follow DDL that was rolled back to a savepoint")
                .with_hint(format!("on the source, run: SELECT pg_drop_replication_slot({slot});"))
                .extend_hint("then run pgmi resync --all, since only a new slot and a new copy can help");
        }
        if error.sqlstate() == Some(SqlState::DISK_FULL) && streaming.tables.awaits_copy() {
            return error.extend_hint(
                "the changes to tables that are being copied wait in pgmi.queue; pgmi status shows its size",
            );
        }
        error
    }

    fn apply(&mut self, streaming: &mut Streaming) -> Result<SessionEnd> {
        loop {
            self.follow_listing(streaming)?;
            self.sync_tables(streaming)?;
            streaming.run_deferred_ddl()?;
            if let Some(line) = streaming
                .start_line
                .take_if(|_| streaming.tables.is_listed && !streaming.tables.awaits_copy())
            {
                log::info!("{line}");
            }
            streaming.comparisons.start_if_due(&streaming.tables, &self.endpoints);
            streaming.worker.end = self.end(streaming);
            self.metrics.end_lsn.set(streaming.worker.end.lsn.unwrap_or_default().0);
            // The loop has just seen to a listing that the stream has reached before this transaction.
            if let Some(lsn) = streaming.worker.waiting_ddl() {
                match self.replay_ddl(streaming, lsn)? {
                    Some(option) => return Ok(SessionEnd::StreamOptionNeeded(option)),
                    None => continue,
                }
            }
            streaming.worker.wake_at = streaming.pending_listing();
            match streaming.worker.run(&|| streaming.syncs.has_group_ended())? {
                ApplyOutcome::ReachedEnd => {
                    self.follow_cutover(streaming)?;
                    streaming.run_deferred_ddl()?;
                    if streaming.monitor.tables().check_no_pending_detach().is_err() {
                        streaming.monitor.refresh()?.check_no_pending_detach()?;
                        self.update_tables(streaming)?;
                        continue;
                    }
                    return check_all_compared(&streaming.tables).map(|()| SessionEnd::Finished);
                }
                ApplyOutcome::NeedsOption(option) => {
                    return Ok(SessionEnd::StreamOptionNeeded(option));
                }
                ApplyOutcome::Yielded => self.housekeeping(streaming)?,
                ApplyOutcome::UnknownTable if streaming.listings.is_some() => {
                    streaming.take_unlisted()?
                }
                ApplyOutcome::UnknownTable => {
                    self.update_tables(streaming)?;
                }
                ApplyOutcome::Failed(error) if let Some(&NeedsCopy(table)) = error.cause() => {
                    if !streaming.copy_again(table)? {
                        return Err(error);
                    }
                }
                ApplyOutcome::Failed(error) => {
                    let has_new_targets = self.update_tables(streaming)? == Update::NewTargets;
                    if !self.note_resyncs(streaming)? && !has_new_targets {
                        return Err(error);
                    }
                }
            }
        }
    }

    /// Under `--until now`, the stream goes on during a copy, so that the source can free its WAL.
    fn end(&self, streaming: &Streaming) -> End {
        let is_until_lsn = matches!(self.options.until, Some(Until::Lsn(_)));
        let may_copy = streaming.tables.awaits_copy()
            || streaming.tables.records().is_empty() && !streaming.tables.rules.no_copy;
        let listing = streaming.pending_listing().filter(|_| may_copy || !is_until_lsn);
        let awaits_sync =
            !streaming.syncs.is_idle() && (listing.is_some() || streaming.tables.is_listed);
        let is_until_now = matches!(self.options.until, Some(Until::Now));
        let goes_on = awaits_sync && is_until_now;
        let mut needed = streaming.tables.consistent_lsn().max(streaming.syncs.latest_snapshot());
        if is_until_now {
            needed = needed.max(streaming.schema_lsn);
        }
        needed = needed.max(listing.unwrap_or_default());
        End {
            lsn: self.end_lsn.filter(|_| !goes_on).map(|end_lsn| end_lsn.max(needed)),
            awaits_sync: awaits_sync || listing.is_some(),
            awaits_comparison: streaming.comparisons.are_pending(&streaming.tables),
        }
    }

    fn housekeeping(&mut self, streaming: &mut Streaming) -> Result<()> {
        self.follow_cutover(streaming)?;
        self.note_resyncs(streaming)?;
        match streaming.monitor.tables().check_no_pending_detach() {
            Ok(()) => streaming.detaching_since = None,
            Err(error)
                if streaming.detaching_since.get_or_insert_with(Instant::now).elapsed()
                    > DETACH_WAIT =>
            {
                return Err(error);
            }
            Err(_) => {}
        }
        let results = streaming.comparisons.take_results()?;
        if results.is_empty()
            && Arc::ptr_eq(&streaming.monitor.tables(), &streaming.tables.published)
        {
            return Ok(());
        }
        // A result counts only for a table that has not changed since, so the list is read first.
        self.update_tables(streaming)?;
        streaming.record_results(results)
    }

    /// Ends the session after a cutover, and keeps the publication of a way back up to date.
    fn follow_cutover(&mut self, streaming: &mut Streaming) -> Result<()> {
        let (control, options) =
            (&mut streaming.worker.relations.control, &self.options.subscription);
        cutover::check_unfinished(control, &self.endpoints.slot)?;
        if options.way_back.is_some() && streaming.search_for_new_tables.is_due() {
            streaming.monitor.with_source(|source| {
                reverse::publish_new_tables(&self.endpoints, options, source, control)
            })?;
        }
        Ok(())
    }

    /// Returns whether another command, or a copy that has to start again, has asked for a new copy.
    fn note_resyncs(&mut self, streaming: &mut Streaming) -> Result<bool> {
        let stale = tables::stale(&mut streaming.worker.relations.control, &self.endpoints.slot)?;
        if stale.is_empty() {
            return Ok(false);
        }
        let mut has_new = false;
        for record in &mut streaming.tables.reconciled.records {
            let Some(&method) = stale.get(&record.oid()) else { continue };
            let state = TableState::Stale { previous_copy: record.state.copy_lsn(), method };
            has_new |= std::mem::replace(&mut record.state, state) != record.state;
        }
        if !has_new {
            return Ok(false);
        }
        self.update_tables(streaming).map(|_| true)
    }

    pub(super) fn update_tables(&mut self, streaming: &mut Streaming) -> Result<Update> {
        if streaming.listings.is_some() {
            // `follow_listing` does it, at the right place in the stream.
            streaming.worker.set_tables(streaming.tables.records(), &streaming.tables.names);
            return Ok(Update::SameTargets);
        }
        let tables = self.read_after_migration(streaming)?;
        self.take_tables(streaming, tables, None)
    }

    pub(super) fn take_listing(
        &mut self,
        streaming: &mut Streaming,
        listing: &Listing,
    ) -> Result<()> {
        let (saved, RelationMap { catalog, control, .. }) =
            (&streaming.tables, &mut streaming.worker.relations);
        let tables = TableList::read(
            saved.records(),
            listing.tables.clone(),
            &self.options.subscription,
            catalog,
            control,
        )?;
        self.check_names(&tables)?;
        if tables.needs_schema() && listing.lull.is_none() {
            return Err(Error::concurrent_ddl(
                "the target lacks a table, and DDL is running on the source".into(),
            ));
        }
        self.take_tables(streaming, tables, listing.lull).map(drop)
    }

    fn take_tables(
        &mut self,
        streaming: &mut Streaming,
        mut tables: TableList,
        lull: Option<Lull>,
    ) -> Result<Update> {
        if !streaming.can_route {
            tables.published.check_need_no_routing(streaming.info.plugin())?;
        }
        let needs_schema = tables.needs_schema();
        if needs_schema {
            streaming.worker.prepare_for_ddl();
            streaming.schema_lsn =
                self.copy_schema(&tables, &streaming.target_session, None, lull)?;
            streaming.deferred_stage = None;
            let (saved, relations) = (streaming.tables.records(), &mut streaming.worker.relations);
            tables = TableList::read(
                saved,
                tables.published,
                &self.options.subscription,
                &mut relations.catalog,
                &mut relations.control,
            )?;
        }
        let RelationMap { catalog, control, .. } = &mut streaming.worker.relations;
        tables.check_have_targets(TableRecord::awaits_copy, &self.endpoints.source, control)?;
        tables.check_new_are_empty(catalog, control)?;
        let has_new_pairs = tables.iter().any(|(table, record)| {
            streaming.inspected.get(&table.oid()) != Some(&(record.target, table.digest))
        });
        let mut source = has_new_pairs.then(|| self.endpoints.source.connect()).transpose()?;
        if let Some(source) = &mut source {
            check_no_loop(tables.records(), source, control)?;
        }
        tables.commit(control, &self.endpoints.slot, streaming.tables.records())?;
        if let Some(source) = &mut source {
            self.inspect(&tables, &mut streaming.inspected, catalog, source, control)?;
        }
        streaming.worker.set_tables(tables.records(), &tables.names);
        tables.rename_warning().into_iter().for_each(|warning| self.warn_once(warning));
        let has_new_copies =
            tables.records().iter().any(|record| record.awaits_copy() && !record.is_syncing());
        let has_new_targets =
            needs_schema || has_new_copies || tables.names != streaming.tables.names;
        streaming.tables = tables;
        Ok(if has_new_targets { Update::NewTargets } else { Update::SameTargets })
    }

    /// Reads the table list. If only one server seems to have had a migration, it waits for the other.
    fn read_after_migration(&self, streaming: &mut Streaming) -> Result<TableList> {
        let (began, relations) = (Instant::now(), &mut streaming.worker.relations);
        loop {
            let (saved, published) = (&streaming.tables, streaming.monitor.refresh()?);
            let tables = TableList::read(
                saved.records(),
                published,
                &self.options.subscription,
                &mut relations.catalog,
                &mut relations.control,
            )?;
            let checked = self
                .check_names(&tables)
                .and_then(|()| tables.check_detached(&mut relations.control));
            let lacks_table = !tables.rules.copy_schema
                && tables.iter().any(|(_, r)| r.awaits_copy() && tables.lacks_target(r));
            let is_unfinished =
                checked.is_err() || lacks_table || !tables.reconciled.new_targets.is_empty();
            if !is_unfinished || !self.keeps_running() || began.elapsed() > MIGRATION_WAIT {
                return checked.map(|()| tables);
            }
            self.endpoints.interrupt().sleep(MIGRATION_POLL)?;
        }
    }
}

/// PostgreSQL 18 can lose sight of a table while it streams a transaction that has rolled back DDL to a
/// savepoint. Most often it decodes the same transaction well at its commit.
fn failure_to_decode(error: &Error) -> Option<String> {
    let is_internal = |error: &&ServerError| {
        error.side == Side::Source && error.sqlstate == SqlState::INTERNAL_ERROR
    };
    error.server().filter(is_internal).map(|error| error.message.clone())
}

impl Streaming {
    /// Where the stream has to be for the listing that was asked for.
    pub(super) fn pending_listing(&self) -> Option<Lsn> {
        self.listings.as_ref()?.pending.as_ref().map(|listing| listing.lsn)
    }

    /// Under `--ddl`, for tables that are published and not listed yet. With `--no-copy` their changes go
    /// to the tables of their names, and otherwise their copies will have them.
    fn take_unlisted(&mut self) -> Result<()> {
        let (saved, relations) = (self.tables.records().to_vec(), &mut self.worker.relations);
        let mut unknown = relations.unknown_tables();
        unknown.retain(|_| self.tables.rules.no_copy);
        let names = read_names(&mut relations.control, unknown.iter().map(|(_, name)| name), &[])?;
        let taken: FxHashSet<TargetOid> = saved
            .iter()
            .filter(|record| record.is_published)
            .filter_map(|record| record.target)
            .collect();
        for (oid, name) in unknown {
            if let Some(target) = names.named(&name).filter(|target| !taken.contains(target)) {
                self.tables.names.insert(target, name.clone());
                self.tables.reconciled.records.push(TableRecord::unlisted(oid, name, target, None));
                self.tables.is_listed = false;
            }
        }
        self.tables.commit(&mut relations.control, &self.target_session.slot, &saved)?;
        self.worker.set_tables(self.tables.records(), &self.tables.names);
        Ok(())
    }

    /// For a table that a change does not fit. Returns false if pgmi may not replace its rows.
    pub(super) fn copy_again(&mut self, table: SourceOid) -> Result<bool> {
        let (saved, slot) = (self.tables.records().to_vec(), &self.target_session.slot);
        let RelationMap { catalog, control, .. } = &mut self.worker.relations;
        let Some(at) = saved.iter().position(|record| record.oid() == table) else {
            return Ok(false);
        };
        let state = saved[at].state.to_copy_again(Gap::RowMissing);
        let Some(method @ CopyMethod::InPlace(gap)) = state.copy_method() else { return Ok(false) };
        if self.tables.may_replace(&saved[at], method, slot, catalog, control)?.is_err() {
            return Ok(false);
        }
        self.tables.reconciled.records[at].state = state;
        self.tables.commit(control, slot, &saved)?;
        log::info!("{} {gap}, so it has to be copied again", saved[at].name);
        self.worker.set_tables(self.tables.records(), &self.tables.names);
        Ok(true)
    }

    fn record_results(&mut self, results: Vec<Compared>) -> Result<()> {
        let (saved, reconciled) = (self.tables.records().to_vec(), &mut self.tables.reconciled);
        for compared in &results {
            if let Some(record) =
                reconciled.records.iter_mut().find(|record| record.oid() == compared.source.oid)
                && let Some(state) = after_comparison(record, compared, &mut reconciled.notices)
            {
                record.state = state;
            }
        }
        self.tables.commit(
            &mut self.worker.relations.control,
            &self.target_session.slot,
            &saved,
        )?;
        self.worker.set_tables(self.tables.records(), &self.tables.names);
        results.into_iter().try_for_each(|compared| match compared.comparison {
            Comparison::Blocked(error) => Err(error),
            _ => Ok(()),
        })
    }
}
