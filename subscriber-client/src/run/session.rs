//! One session, from connecting to the end of the stream. Each starts from the target's state, so
//! a first run, a restart and a recovery are the same thing.

use std::time::{Duration, Instant};

use pgmi_wire::Lsn;

use super::{Runner, check_continuity, reconcile};
use crate::apply::{Applier, Routes, Setup};
use crate::copy::{Copier, check_empty, copy_schema, find_pg_dump, route_for_copy};
use crate::error::{Error, Result};
use crate::failpoint::crash_point;
use crate::load::{Catalog, Misfit, Writer};
use crate::pq::Connection;
use crate::settings::Until;
use crate::source::slot::{self, Snapshot, Survey};
use crate::source::{Identity, Listing, Receiver, StreamOptions, watch_source};
use crate::state::deferred::{self, Stage};
use crate::state::tables::{self, State, TableState};
use crate::state::{Fence, Lease, Subscription, prepared, schema};

/// How long the walsender of a client that just ended gets to release the slot.
const SLOT_RELEASE: Duration = Duration::from_secs(2);
const SLOT_POLL: Duration = Duration::from_millis(20);
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
const USUAL_PATIENCE: Duration = Duration::from_secs(60);

/// Fails unless the target can prepare as many transactions as `--apply-jobs` needs.
pub fn check_apply_jobs(target: &mut Connection, jobs: usize) -> Result<()> {
    let needed = jobs.saturating_sub(1);
    if needed == 0
        || target
            .holds(&format!("current_setting('max_prepared_transactions')::int >= {needed}"))?
    {
        return Ok(());
    }
    Err(Error::stop(
        format!(
            "--apply-jobs {jobs} needs max_prepared_transactions of at least {needed} on the target"
        ),
        format!(
            "on the target, run ALTER SYSTEM SET max_prepared_transactions = {jobs}; and restart it"
        ),
    ))
}

struct Session {
    fence: Fence,
    control: Connection,
    writer: Writer,
    replication: Connection,
    encoding: String,
    survey: Survey,
    listing: Listing,
    catalog: Catalog,
    tables: Vec<TableState>,
    start: Lsn,
}

impl Runner {
    pub(super) fn session(&mut self) -> Result<()> {
        let (mut session, snapshot) = self.open()?;
        self.metrics.healthy.set(1);
        self.copy(&mut session, snapshot)?;
        self.stream(session)
    }

    /// Checks all that it can before it changes anything, then makes the slot and saves the state.
    fn open(&mut self) -> Result<(Session, Option<Snapshot>)> {
        let lease = match self.lease.take().filter(|lease| !lease.is_lost()) {
            Some(lease) => lease,
            None => Lease::acquire(&self.pair.target, &self.pair.slot)?,
        };
        let opened = lease.open_session(&self.pair.target);
        // A lease that a new connection does not find is gone, whatever its own connection says.
        self.lease = Some(lease).filter(|_| opened.is_ok());
        let (fence, mut control) = opened?;
        let mut replication = self.pair.source.connect_for_replication()?;
        let encoding = replication.database_encoding();
        let writer = Writer::connect(&fence, &encoding)?;
        check_apply_jobs(&mut control, self.settings.apply_jobs)?;

        let saved = Subscription::load(&mut control, &fence.slot)?;
        let saved_tables = if let Some(saved) = &saved {
            prepared::settle(&mut control, &fence.slot, &saved.prepared)?;
            tables::load(&mut control, &fence.slot)?
        } else {
            if !schema::exists(&mut control)? {
                schema::check_may_create(&mut control)?;
            }
            Vec::new()
        };
        let survey = self.survey(&mut replication)?;
        survey.check_is_not(&mut control)?;
        let identity = Identity::read(&mut replication)?;
        let resumed = (saved.as_ref())
            .map(|saved| {
                check_continuity(saved, &saved_tables, &identity, &survey, &mut replication)
            })
            .transpose()?
            .flatten();
        let listing = Listing::read(&mut replication, &self.settings.remembered.publications)?;
        let tables = reconcile(&saved_tables, &listing, self.settings.remembered.no_copy)?;
        let mut catalog = Catalog::new(replication.major_version());
        catalog.load(&mut control, listing.names())?;
        let mut session = Session {
            fence,
            control,
            writer,
            replication,
            encoding,
            survey,
            listing,
            catalog,
            tables,
            start: Lsn(0),
        };
        self.check_tables(&mut session, saved.is_none())?;

        let snapshot = session.take_slot(resumed, saved.is_some())?;
        let mut settings = self.settings.remembered.clone();
        settings.publications = session.listing.arguments();
        let subscription = Subscription {
            slot: self.pair.slot.clone(),
            system_id: Some(identity.system_id),
            timeline: identity.timeline,
            from_standby: session.survey.is_standby,
            lsn: session.start,
            applied_lsn: saved
                .filter(|_| resumed.is_some())
                .map_or(Lsn(0), |saved| saved.applied_lsn),
            settings,
            ..Subscription::default()
        };
        if resumed.is_none() {
            session.tables.iter_mut().for_each(|table| table.copy_lsn = None);
        }
        session.control.execute("BEGIN")?;
        schema::create(&mut session.control)?;
        subscription.save(&mut session.control)?;
        tables::save(&mut session.control, &self.pair.slot, &saved_tables, &session.tables)?;
        Subscription::make_durable(&mut session.control, &self.pair.slot, session.start)?;
        session.control.execute("COMMIT")?;
        Ok((session, snapshot))
    }

    /// Looks at the source until its slot is free.
    fn survey(&mut self, replication: &mut Connection) -> Result<Survey> {
        let (name, began) = (&self.pair.slot, Instant::now());
        loop {
            let marks = matches!(self.settings.until, Some(Until::Now)) && self.goal.is_none();
            let (survey, mark) = Survey::read_for_stream(replication, name, marks)?;
            self.goal = self.goal.or(mark);
            survey.check_wal_level()?;
            survey.slot.iter().try_for_each(|found| found.check_ours(name))?;
            let Some(pid) = survey.slot.as_ref().and_then(|found| found.active_pid) else {
                return Ok(survey);
            };
            if self.walsender.take() == Some(pid) {
                replication.execute(&format!("SELECT pg_terminate_backend({pid})"))?;
            } else if began.elapsed() > SLOT_RELEASE {
                return Err(Error::Unavailable(format!(
                    "slot {name} is active for process {pid} on the source"
                )));
            }
            self.pair.interrupt().sleep(SLOT_POLL)?;
        }
    }

    /// A table that is only streamed may misfit until a transaction needs it, so that all earlier
    /// ones are still applied.
    fn check_tables(&self, session: &mut Session, is_first: bool) -> Result<()> {
        let creates = self.settings.remembered.copy_schema;
        if creates && is_first {
            find_pg_dump(session.replication.major_version())?;
        }
        let mut new = Vec::new();
        for (table, state) in session.listing.tables.iter().zip(&session.tables) {
            match session.catalog.get(&table.name) {
                None if !creates && (is_first || state.awaits_copy()) => {
                    return Err(Misfit::missing_table(&table.relation(&session.listing.types)));
                }
                Some(target) if state.awaits_copy() || session.survey.slot.is_none() => {
                    route_for_copy(table, &session.listing.types, &session.catalog)?;
                    new.extend(Some(target).filter(|_| state.state == State::New));
                }
                _ => {}
            }
        }
        check_empty(&mut session.control, &new)
    }

    fn copy(&mut self, session: &mut Session, mut snapshot: Option<Snapshot>) -> Result<()> {
        let (source, slot) = (&self.pair.source, &self.pair.slot);
        let awaits_copy = session.tables.iter().any(TableState::awaits_copy);
        // The snapshot lasts, and its temporary slot too, as long as this connection.
        let mut _exporter = None;
        if awaits_copy && snapshot.is_none() {
            let exporter = _exporter.insert(source.connect_for_replication()?);
            let prefix = format!("pgmi_copy_{slot:.36}");
            slot::release_temporary(exporter, &prefix)?;
            snapshot = Some(slot::temporary_snapshot(exporter, &prefix)?);
        }
        let lacks_table =
            session.listing.tables.iter().any(|table| session.catalog.get(&table.name).is_none());
        let is_new = snapshot.is_some() && !awaits_copy
            || session.tables.iter().any(|t| t.awaits_copy() && t.state == State::New);
        if self.settings.remembered.copy_schema && (lacks_table || is_new) {
            copy_schema(source, &session.fence, &session.listing, snapshot.as_ref())?;
            session.catalog.load(&mut session.control, session.listing.names())?;
            self.check_tables(session, false)?;
        }
        if let Some(snapshot) = snapshot.as_ref().filter(|_| awaits_copy) {
            let copier = Copier {
                source,
                fence: &session.fence,
                settings: &self.settings,
                survey: &session.survey,
                listing: &session.listing,
                catalog: &session.catalog,
                snapshot,
                encoding: &session.encoding,
                metrics: &self.metrics,
            };
            copier.copy(&session.tables, &mut session.control, &mut session.writer)?;
            session.tables = tables::load(&mut session.control, slot)?;
            // The server would silently start from a slot that was moved during the copy.
            let found = Survey::read(&mut session.replication, slot)?.slot;
            if found.and_then(|found| found.confirmed).is_none_or(|lsn| lsn > session.start) {
                return Err(Error::Restart(format!("slot {slot} changed during the copy")));
            }
        }
        Ok(())
    }

    fn stream(&mut self, mut session: Session) -> Result<()> {
        let slot = &self.pair.slot;
        // Until the stream passes this, the tables show different moments of the source.
        let consistent =
            session.tables.iter().filter_map(|table| table.copy_lsn).max().unwrap_or_default();
        let mut keys_wait =
            !deferred::pending(&mut session.control, slot, Stage::CaughtUp)?.is_empty();
        if keys_wait {
            keys_wait = session.start < consistent;
            let stage = if keys_wait { Stage::AllCopied } else { Stage::CaughtUp };
            deferred::run(&mut session.fence.connect()?, slot, stage)?;
            session.catalog.load(&mut session.control, session.listing.names())?;
        }
        for table in &session.listing.tables {
            if let Ok(route) = route_for_copy(table, &session.listing.types, &session.catalog) {
                self.lessons.ordered |= route.table.observes_order();
                self.lessons.text_relations.extend(route.relation.text.then(|| table.name.clone()));
            }
        }
        let goal =
            if keys_wait { Some(consistent) } else { self.goal.map(|goal| goal.max(consistent)) };
        self.metrics.goal.set(goal.map_or(0, |goal| goal.0));

        let timeout = Duration::from_millis(session.survey.sender_timeout_ms);
        let patience = if timeout.is_zero() { USUAL_PATIENCE } else { timeout.max(LEAST_PATIENCE) };
        let options = StreamOptions {
            slot,
            start: session.start,
            publications: &session.listing.publications,
            compression: self.settings.compression,
            ordered: self.lessons.ordered,
            text_relations: self.lessons.text_relations.iter().collect(),
            // A walsender that is only slow must not be cut off at the same place every time.
            patience: patience * (1 + self.failures.min(16) / 2),
        };
        let (lookout, _watcher) = watch_source(&self.pair.source, &session.listing, &self.metrics);
        self.walsender = Some(session.replication.backend_pid());
        let receiver = Receiver::start(session.replication, &options, &lookout, &self.metrics)?;
        log::info!("streaming from {} with slot {slot}", session.start);
        let setup = Setup {
            settings: &self.settings,
            fence: &session.fence,
            encoding: &session.encoding,
            spool_dir: &self.spool_dir,
            lookout: &lookout,
            metrics: &self.metrics,
            start: session.start,
            goal,
        };
        let routes = Routes::new(
            &mut session.control,
            &mut self.lessons,
            session.catalog,
            &self.pair.source,
            session.tables,
            self.settings.remembered.no_copy,
        );
        Applier::new(&setup, receiver, routes, session.writer)?.run()?;
        if keys_wait {
            Err(Error::Restart("the tables are consistent, so foreign keys can follow".into()))
        } else {
            Ok(())
        }
    }
}

impl Session {
    /// Sets `start`. Returns a snapshot if it made the slot.
    fn take_slot(&mut self, resumed: Option<Lsn>, may_replace: bool) -> Result<Option<Snapshot>> {
        let (name, replication) = (&self.fence.slot, &mut self.replication);
        match &self.survey.slot {
            Some(found) if !found.is_invalid => {
                if replication.major_version() >= 17 && !found.failover && !self.survey.is_standby {
                    slot::enable_failover(replication, name)?;
                }
                let unfinished =
                    || Error::Unavailable(format!("slot {name} is still being created"));
                self.start = resumed.or(found.confirmed).ok_or_else(unfinished)?;
                return Ok(None);
            }
            Some(_) if may_replace => slot::drop_slot(replication, name)?,
            Some(_) => {
                return Err(Error::stop(
                    format!("the source invalidated slot {name}, so it cannot be read"),
                    "remove it with pgmi drop, then run again",
                ));
            }
            None => {}
        }
        let snapshot = slot::create(replication, name, &self.survey)?;
        log::info!(
            "created slot {name} at {}; it keeps WAL on the source until pgmi drop",
            snapshot.lsn
        );
        crash_point("after-create-slot");
        self.start = snapshot.lsn;
        Ok(Some(snapshot))
    }
}
