//! A session's last step: start the stream, apply it, and deal with each change to a table as it comes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pgmi_wire::Lsn;

use super::comparisons::{Attempts, Comparisons, warn_of_suspects};
use super::reconcile::after_comparison;
use super::session::{Descriptions, Inspected, Session, SessionEnd};
use super::table_list::TableList;
use super::{Role, Supervisor};
use crate::apply::{ApplyOutcome, ApplyWorker, RelationMap, Setup};
use crate::model::error::Result;
use crate::model::options::Until;
use crate::schema::copy_schema;
use crate::source::{PluginStream, PublicationMonitor};
use crate::store::deferred::{self, Stage};
use crate::store::{Subscription, TargetSession, tables};
use crate::tablesync::Compared;

const MIN_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a running client waits for a migration that has reached one server to reach the other.
const MIGRATION_WAIT: Duration = Duration::from_secs(5);
const MIGRATION_POLL: Duration = Duration::from_millis(200);
const COMPARISONS_BEFORE_END: u32 = 3;

/// A session whose stream has started.
struct Streaming {
    worker: ApplyWorker,
    monitor: PublicationMonitor,
    target_session: TargetSession,
    tables: TableList,
    inspected: Inspected,
    comparisons: Comparisons,
    /// The deferred DDL that may run now. Before `CaughtUp`, the session ends at that point.
    stage: Stage,
}

/// What reading the table list again has found.
#[derive(PartialEq)]
enum Update {
    /// Every change goes where it did.
    SameTargets,
    NewTargets,
    CopyNeeded,
}

impl Supervisor {
    pub(super) fn stream(&mut self, mut session: Session) -> Result<SessionEnd> {
        session.spare = None;
        // Until the stream passes this, the tables show different moments of the source.
        let consistent_lsn =
            session.tables.records().iter().filter_map(|record| record.state.copy_lsn()).max();
        let stage = session.run_deferred_ddl(consistent_lsn)?;
        let end_lsn = match stage {
            Stage::CaughtUp => {
                self.end_lsn.map(|end_lsn| end_lsn.max(consistent_lsn.unwrap_or(end_lsn)))
            }
            _ => consistent_lsn,
        };
        self.metrics.end_lsn.set(end_lsn.map_or(0, |end_lsn| end_lsn.0));

        let (published, start_lsn) = (session.tables.published.clone(), session.start_lsn);
        let timeout = Duration::from_millis(session.info.sender_timeout_ms);
        let timeout = if timeout.is_zero() { DEFAULT_TIMEOUT } else { timeout.max(MIN_TIMEOUT) };
        // A walsender that is only slow must not be cut off at the same place every time.
        let timeout = timeout * (1 + self.failures.min(16) / 2);
        if !self
            .stream_request(start_lsn, &published.publications)
            .was_sent_ahead(&session.replication)
        {
            self.give_up_head_start(&mut session)?;
        }
        let (monitor, _polling) = PublicationMonitor::start(
            session.source,
            published.clone(),
            session.start_lsn,
            &self.metrics,
            self.endpoints.interrupt(),
        );
        self.walsender = Some(session.replication.backend_pid());
        let request = self.stream_request(start_lsn, &published.publications);
        let stream =
            PluginStream::start(session.replication, &request, timeout, &monitor, &self.metrics)?;
        log::info!("streaming from {start_lsn} with slot {}", request.slot);
        let setup = Setup {
            options: &self.options,
            target_session: &session.target_session,
            encoding: &session.encoding,
            spool_dir: &self.spool_dir,
            monitor: &monitor,
            metrics: &self.metrics,
            start_lsn: session.start_lsn,
            end_lsn,
        };
        let mut relations = RelationMap::new(
            session.control,
            session.catalog,
            &self.endpoints.source,
            &self.stream_options,
            self.options.subscription.no_copy,
        );
        relations.set_tables(session.tables.records(), &session.tables.names);
        let streaming = Streaming {
            worker: ApplyWorker::new(&setup, Box::new(stream), relations, session.writer)?,
            monitor,
            target_session: session.target_session,
            tables: session.tables,
            inspected: session.inspected,
            comparisons: Comparisons::new(self.comparison_attempts(stage)),
            stage,
        };
        self.run_to_end(streaming)
    }

    /// A comparison has apply go up to a new snapshot, which may lie past `--until LSN`.
    fn comparison_attempts(&self, stage: Stage) -> Attempts {
        match self.options.until {
            _ if self.role != Role::Client || stage != Stage::CaughtUp => Attempts::AtMost(0),
            Some(Until::Lsn(_)) => Attempts::AtMost(0),
            Some(Until::Now) => Attempts::AtMost(COMPARISONS_BEFORE_END),
            None => Attempts::Unlimited,
        }
    }

    fn run_to_end(&mut self, mut streaming: Streaming) -> Result<SessionEnd> {
        let outcome = self.apply(&mut streaming);
        self.progress.has_done_work |= streaming.worker.has_applied_changes();
        match &outcome {
            Err(error) if error.is_interrupted() => streaming.worker.acknowledge_applied(),
            Err(error) if error.is_fatal() => warn_of_suspects(&streaming.tables),
            Err(_) => {}
            Ok(SessionEnd::Finished) => warn_of_suspects(&streaming.tables),
            Ok(_) => {
                let (published, catalog) =
                    (streaming.monitor.tables(), streaming.worker.relations.catalog);
                self.descriptions =
                    Some(Descriptions { published, catalog, inspected: streaming.inspected });
            }
        }
        outcome
    }

    fn apply(&mut self, streaming: &mut Streaming) -> Result<SessionEnd> {
        loop {
            if streaming.tables.awaits_copy() {
                return Ok(SessionEnd::CopyNeeded);
            }
            streaming.comparisons.start_if_due(&streaming.tables, &self.endpoints);
            streaming.worker.awaits_comparison =
                streaming.comparisons.are_pending(&streaming.tables);
            let update = match streaming.worker.run()? {
                ApplyOutcome::ReachedEnd if streaming.stage == Stage::CaughtUp => {
                    return Ok(SessionEnd::Finished);
                }
                ApplyOutcome::ReachedEnd => return Ok(SessionEnd::TablesConsistent),
                ApplyOutcome::NeedsOption(option) => {
                    return Ok(SessionEnd::StreamOptionNeeded(option));
                }
                ApplyOutcome::Yielded => self.housekeeping(streaming)?,
                ApplyOutcome::UnknownTable => self.update_tables(streaming)?,
                ApplyOutcome::Failed(error) => match self.update_tables(streaming) {
                    Ok(Update::SameTargets) => return Err(error),
                    update => update?,
                },
            };
            if update == Update::CopyNeeded {
                return Ok(SessionEnd::CopyNeeded);
            }
        }
    }

    fn housekeeping(&mut self, streaming: &mut Streaming) -> Result<Update> {
        if tables::is_any_stale(&mut streaming.worker.relations.control, &self.endpoints.slot)? {
            return Ok(Update::CopyNeeded);
        }
        let results = streaming.comparisons.take_results()?;
        if results.is_empty()
            && Arc::ptr_eq(&streaming.monitor.tables(), &streaming.tables.published)
        {
            return Ok(Update::SameTargets);
        }
        // A result counts only for a table that has not changed since, so the list is read first.
        let update = self.update_tables(streaming)?;
        if update != Update::CopyNeeded {
            streaming.record_results(&results)?;
        }
        Ok(update)
    }

    /// If a copy is needed, nothing is saved, because the next session decides the same.
    fn update_tables(&mut self, streaming: &mut Streaming) -> Result<Update> {
        let mut tables = self.read_after_migration(streaming)?;
        if tables.awaits_copy() {
            return Ok(Update::CopyNeeded);
        }
        let needs_schema = tables.needs_schema();
        if needs_schema {
            streaming.worker.prepare_for_ddl();
            let session = &streaming.target_session;
            copy_schema(&self.endpoints.source, session, &tables.published, None)?;
            deferred::run(&mut session.connect()?, &session.slot, streaming.stage)?;
            let (saved, relations) = (streaming.tables.records(), &mut streaming.worker.relations);
            tables = TableList::read(
                saved,
                tables.published,
                tables.rules,
                &mut relations.catalog,
                &mut relations.control,
            )?;
        }
        let relations = &mut streaming.worker.relations;
        tables.commit(&mut relations.control, &self.endpoints.slot, streaming.tables.records())?;
        relations.set_tables(tables.records(), &tables.names);
        if tables.iter().any(|(_, record)| {
            record
                .target
                .is_some_and(|target| !streaming.inspected.contains(&(record.oid(), target)))
        }) {
            let mut source = self.endpoints.source.connect()?;
            self.inspect(
                &tables,
                &mut streaming.inspected,
                &mut relations.catalog,
                &mut source,
                &mut relations.control,
            )?;
        }
        tables.rename_warning().into_iter().for_each(|warning| self.warn_once(warning));
        let has_new_targets = needs_schema || tables.names != streaming.tables.names;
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
                saved.rules,
                &mut relations.catalog,
                &mut relations.control,
            )?;
            let checked = self.check_names(&tables);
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

impl Streaming {
    fn record_results(&mut self, results: &[Compared]) -> Result<()> {
        let (saved, rules) = (self.tables.records().to_vec(), self.tables.rules);
        let reconciled = &mut self.tables.reconciled;
        for compared in results {
            if let Some(record) =
                reconciled.records.iter_mut().find(|record| record.oid() == compared.source.oid)
                && let Some(state) =
                    after_comparison(record, compared, rules, &mut reconciled.notices)
            {
                record.state = state;
            }
        }
        self.tables.commit(&mut self.worker.relations.control, &self.target_session.slot, &saved)
    }
}

impl Session {
    /// Runs as much of it as may run now, and returns that stage.
    fn run_deferred_ddl(&mut self, consistent_lsn: Option<Lsn>) -> Result<Stage> {
        let slot = &self.target_session.slot;
        if deferred::pending(&mut self.control, slot, Stage::CaughtUp)?.is_empty() {
            return Ok(Stage::CaughtUp);
        }
        let stage =
            if Some(self.start_lsn) < consistent_lsn { Stage::AllCopied } else { Stage::CaughtUp };
        deferred::run(&mut self.target_session.connect()?, slot, stage)?;
        Subscription::make_durable(&mut self.control, slot, self.start_lsn)?;
        self.catalog.forget_all();
        let is_done = deferred::pending(&mut self.control, slot, Stage::CaughtUp)?.is_empty();
        Ok(if is_done { Stage::CaughtUp } else { stage })
    }
}
