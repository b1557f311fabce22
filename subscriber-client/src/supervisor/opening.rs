//! A session's first step: connect, check, make the slot and save the state.

use std::time::{Duration, Instant};

use pgmi_wire::Lsn;

use super::session::Session;
use super::{Supervisor, check_continuity, reconcile};
use crate::model::error::{Error, Result};
use crate::model::interrupt::Task;
use crate::model::options::Until;
use crate::pg::{Connection, Reply, Server};
use crate::schema::find_pg_dump;
use crate::schema::warnings;
use crate::source::{Identity, PublishedTables, ReplicationConnection, Snapshot, SourceInfo, slot};
use crate::store::tables::{self, State, TableState};
use crate::store::{Subscription, SubscriptionLock, prepared, schema};
use crate::tablesync::{check_empty, mapping_for_copy};
use crate::target::{Catalog, SchemaMismatch, Writer};
use crate::telemetry::failpoint::crash_point;

/// How long the walsender of a client that just ended gets to release the slot.
const SLOT_RELEASE: Duration = Duration::from_secs(2);
const SLOT_POLL: Duration = Duration::from_millis(20);

impl Supervisor {
    /// Checks all that it can before it changes anything, then makes the slot and saves the state.
    pub(super) fn open(&mut self) -> Result<(Session, Option<Snapshot>)> {
        let replication = ReplicationConnection::open_for_stream(&self.endpoints.source);
        let source = self.endpoints.source.in_background(Server::connect);
        let lock = match self.lock.take().filter(|lock| !lock.is_lost()) {
            Some(lock) => lock,
            None => SubscriptionLock::acquire(
                &self.endpoints.target,
                &self.endpoints.slot,
                self.role.holder(),
            )?,
        };
        let opened = lock.open_session(&self.endpoints.target);
        // A lease that a new connection does not find is gone, whatever its own connection says.
        self.lock = Some(lock).filter(|_| opened.is_ok());
        let (target_session, mut control) = opened?;
        let mut source = source.join()?;
        let encoding = source.database_encoding();
        let writer = Writer::connect_in_background(&target_session, &encoding);
        prepared::check_room(&mut control, self.settings.apply_jobs)?;

        let saved = Subscription::load(&mut control, &target_session.slot)?;
        let saved_tables = if let Some(saved) = &saved {
            prepared::settle(&mut control, &target_session.slot, &saved.prepared)?;
            tables::load(&mut control, &target_session.slot)?
        } else {
            Vec::new()
        };
        // Over a long link, this takes as many round trips as all that follows here.
        let expects_copy = saved.is_none() && !self.settings.subscription.no_copy
            || saved_tables.iter().any(TableState::awaits_copy);
        let spare = expects_copy.then(|| self.endpoints.source.in_background(Server::connect));
        // The walsender's round trips go beside those of the survey.
        let identifying = Task::spawn(self.endpoints.interrupt(), move |_| {
            let mut replication = replication.join()?;
            Ok((Identity::read(&mut replication)?, replication))
        });
        let (info, listed) = self.info(&mut source)?;
        info.check_is_not(&mut control)?;
        let (identity, mut replication) = identifying.join()?;
        replication.check_same_server(&info)?;
        let resumed = (saved.as_ref())
            .map(|saved| check_continuity(saved, &saved_tables, &identity, &info, &mut replication))
            .transpose()?
            .flatten();
        let published = PublishedTables::resolve(
            &mut source,
            &self.settings.subscription.publications,
            &listed,
        )?;
        let tables = reconcile(&saved_tables, &published, self.settings.subscription.no_copy)?;
        self.role.check_may_empty(&tables)?;
        let mut catalog = Catalog::new(source.major_version());
        catalog.load(&mut control, published.names())?;
        let mut session = Session {
            target_session,
            control,
            writer: writer.join()?,
            replication,
            source,
            spare,
            encoding,
            info,
            published,
            catalog,
            tables,
            start: Lsn(0),
        };
        if saved.is_none() && !schema::exists(&mut session.control)? {
            schema::check_may_create(&mut session.control)?;
        }
        self.check_tables(&mut session, saved.is_none())?;
        if saved.is_none() && self.settings.subscription.no_copy {
            let used =
                warnings::of_used_slot(&session.info, &self.endpoints.slot, &mut session.source)?;
            used.into_iter().for_each(|warning| self.warn_once(warning));
        }

        let snapshot = session.take_slot(resumed, saved.is_some())?;
        if resumed.is_none() {
            session.tables.iter_mut().for_each(|table| table.copy_lsn = None);
        }
        let applied_lsn = resumed.and(saved).map_or(Lsn(0), |saved| saved.applied_lsn);
        self.save(&mut session, identity, applied_lsn, &saved_tables)?;
        self.has_saved_state = true;
        Ok((session, snapshot))
    }

    fn save(
        &self,
        session: &mut Session,
        identity: Identity,
        applied_lsn: Lsn,
        saved_tables: &[TableState],
    ) -> Result<()> {
        let mut settings = self.settings.subscription.clone();
        settings.publications = session.published.arguments();
        settings.keeps_running = self.keeps_running();
        let subscription = Subscription {
            slot: self.endpoints.slot.clone(),
            system_id: Some(identity.system_id),
            timeline: identity.timeline,
            from_standby: session.info.is_standby,
            lsn: session.start,
            applied_lsn,
            settings,
            ..Subscription::default()
        };
        let (control, slot) = (&mut session.control, &self.endpoints.slot);
        control.execute("BEGIN")?;
        schema::create(control)?;
        subscription.save(control)?;
        tables::save(control, slot, saved_tables, &session.tables)?;
        Subscription::make_durable(control, slot, session.start)?;
        control.execute("COMMIT").map(drop)
    }

    /// Looks at the source until its slot is free. The first look brings the listing's replies too.
    fn info(&mut self, source: &mut Connection) -> Result<(SourceInfo, Vec<Reply>)> {
        let (name, began) = (&self.endpoints.slot, Instant::now());
        let marks = matches!(self.settings.until, Some(Until::Now)) && self.end_lsn.is_none();
        let request = PublishedTables::request(
            source.major_version(),
            &self.settings.subscription.publications,
        );
        let (mut info, mark, listed) = SourceInfo::read_with(source, name, marks, &request)?;
        self.end_lsn = self.end_lsn.or(mark);
        loop {
            info.check_wal_level()?;
            info.slot.iter().try_for_each(|found| found.check_ours(name))?;
            let Some(pid) = info.slot.as_ref().and_then(|found| found.active_pid) else {
                return Ok((info, listed));
            };
            if self.walsender.take() == Some(pid) {
                source.execute(&format!("SELECT pg_terminate_backend({pid})"))?;
            } else if began.elapsed() > SLOT_RELEASE {
                return Err(Error::Unavailable(format!(
                    "slot {name} is active for process {pid} on the source"
                )));
            }
            self.endpoints.interrupt().sleep(SLOT_POLL)?;
            info = SourceInfo::read(source, name)?;
        }
    }

    /// A table that is only streamed may misfit until a transaction needs it, so that all earlier
    /// ones are still applied.
    pub(super) fn check_tables(&self, session: &mut Session, is_first: bool) -> Result<()> {
        let creates = self.settings.subscription.copy_schema;
        if creates && is_first {
            find_pg_dump(session.source.major_version())?;
        }
        let mut new = Vec::new();
        for (table, state) in session.published.tables.iter().zip(&session.tables) {
            match session.catalog.get(&table.name) {
                None if !creates && (is_first || state.awaits_copy()) => {
                    let relation = table.relation(&session.published.types);
                    return Err(SchemaMismatch::missing_table(&relation, &mut session.control));
                }
                Some(target) if state.awaits_copy() || session.info.slot.is_none() => {
                    mapping_for_copy(table, &session.published.types, target)?;
                    new.extend(Some(target).filter(|_| state.state == State::New));
                }
                _ => {}
            }
        }
        check_empty(&mut session.control, &new)
    }
}

impl Session {
    /// Sets `start`. Returns a snapshot if it made the slot.
    fn take_slot(&mut self, resumed: Option<Lsn>, may_replace: bool) -> Result<Option<Snapshot>> {
        let (name, replication) = (&self.target_session.slot, &mut self.replication);
        match &self.info.slot {
            Some(found) if !found.is_invalid => {
                if self.source.major_version() >= 17 && !found.failover && !self.info.is_standby {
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
        let snapshot = slot::create(replication, name, &self.info)?;
        log::info!(
            "created slot {name} at {}; it keeps WAL on the source until pgmi drop",
            snapshot.lsn
        );
        crash_point("after-create-slot");
        self.start = snapshot.lsn;
        Ok(Some(snapshot))
    }
}
