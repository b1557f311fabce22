//! A session's first step: connect, check, make the slot and save the state.

use std::time::{Duration, Instant};

use pgmi_wire::Lsn;

use super::session::Session;
use super::{Runner, check_continuity, reconcile};
use crate::copy::{check_empty, find_pg_dump, route_for_copy};
use crate::error::{Error, Result};
use crate::failpoint::crash_point;
use crate::interrupt::Task;
use crate::load::{Catalog, Misfit, Writer, warnings};
use crate::pq::{Connection, Reply, Server};
use crate::settings::Until;
use crate::source::{Identity, Listing, ReplicationConnection, Snapshot, Survey, slot};
use crate::state::tables::{self, State, TableState};
use crate::state::{Lease, Subscription, prepared, schema};

/// How long the walsender of a client that just ended gets to release the slot.
const SLOT_RELEASE: Duration = Duration::from_secs(2);
const SLOT_POLL: Duration = Duration::from_millis(20);

impl Runner {
    /// Checks all that it can before it changes anything, then makes the slot and saves the state.
    pub(super) fn open(&mut self) -> Result<(Session, Option<Snapshot>)> {
        let replication = ReplicationConnection::open_for_stream(&self.pair.source);
        let source = self.pair.source.in_background(Server::connect);
        let lease = match self.lease.take().filter(|lease| !lease.is_lost()) {
            Some(lease) => lease,
            None => Lease::acquire(&self.pair.target, &self.pair.slot, self.role.holder())?,
        };
        let opened = lease.open_session(&self.pair.target);
        // A lease that a new connection does not find is gone, whatever its own connection says.
        self.lease = Some(lease).filter(|_| opened.is_ok());
        let (fence, mut control) = opened?;
        let mut source = source.join()?;
        let encoding = source.database_encoding();
        let writer = Writer::connect_in_background(&fence, &encoding);
        prepared::check_room(&mut control, self.settings.apply_jobs)?;

        let saved = Subscription::load(&mut control, &fence.slot)?;
        let saved_tables = if let Some(saved) = &saved {
            prepared::settle(&mut control, &fence.slot, &saved.prepared)?;
            tables::load(&mut control, &fence.slot)?
        } else {
            Vec::new()
        };
        // Over a long link, this takes as many round trips as all that follows here.
        let expects_copy = saved.is_none() && !self.settings.remembered.no_copy
            || saved_tables.iter().any(TableState::awaits_copy);
        let spare = expects_copy.then(|| self.pair.source.in_background(Server::connect));
        // The walsender's round trips go beside those of the survey.
        let identifying = Task::spawn(self.pair.interrupt(), move |_| {
            let mut replication = replication.join()?;
            Ok((Identity::read(&mut replication)?, replication))
        });
        let (survey, listed) = self.survey(&mut source)?;
        survey.check_is_not(&mut control)?;
        let (identity, mut replication) = identifying.join()?;
        replication.check_same_server(&survey)?;
        let resumed = (saved.as_ref())
            .map(|saved| {
                check_continuity(saved, &saved_tables, &identity, &survey, &mut replication)
            })
            .transpose()?
            .flatten();
        let listing =
            Listing::resolve(&mut source, &self.settings.remembered.publications, &listed)?;
        let tables = reconcile(&saved_tables, &listing, self.settings.remembered.no_copy)?;
        self.role.check_may_empty(&tables)?;
        let mut catalog = Catalog::new(source.major_version());
        catalog.load(&mut control, listing.names())?;
        let mut session = Session {
            fence,
            control,
            writer: writer.join()?,
            replication,
            source,
            spare,
            encoding,
            survey,
            listing,
            catalog,
            tables,
            start: Lsn(0),
        };
        if saved.is_none() && !schema::exists(&mut session.control)? {
            schema::check_may_create(&mut session.control)?;
        }
        self.check_tables(&mut session, saved.is_none())?;
        if saved.is_none() && self.settings.remembered.no_copy {
            let used =
                warnings::of_used_slot(&session.survey, &self.pair.slot, &mut session.source)?;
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
        let mut settings = self.settings.remembered.clone();
        settings.publications = session.listing.arguments();
        settings.keeps_running = self.keeps_running();
        let subscription = Subscription {
            slot: self.pair.slot.clone(),
            system_id: Some(identity.system_id),
            timeline: identity.timeline,
            from_standby: session.survey.is_standby,
            lsn: session.start,
            applied_lsn,
            settings,
            ..Subscription::default()
        };
        let (control, slot) = (&mut session.control, &self.pair.slot);
        control.execute("BEGIN")?;
        schema::create(control)?;
        subscription.save(control)?;
        tables::save(control, slot, saved_tables, &session.tables)?;
        Subscription::make_durable(control, slot, session.start)?;
        control.execute("COMMIT").map(drop)
    }

    /// Looks at the source until its slot is free. The first look brings the listing's replies too.
    fn survey(&mut self, source: &mut Connection) -> Result<(Survey, Vec<Reply>)> {
        let (name, began) = (&self.pair.slot, Instant::now());
        let marks = matches!(self.settings.until, Some(Until::Now)) && self.goal.is_none();
        let request =
            Listing::request(source.major_version(), &self.settings.remembered.publications);
        let (mut survey, mark, listed) = Survey::read_with(source, name, marks, &request)?;
        self.goal = self.goal.or(mark);
        loop {
            survey.check_wal_level()?;
            survey.slot.iter().try_for_each(|found| found.check_ours(name))?;
            let Some(pid) = survey.slot.as_ref().and_then(|found| found.active_pid) else {
                return Ok((survey, listed));
            };
            if self.walsender.take() == Some(pid) {
                source.execute(&format!("SELECT pg_terminate_backend({pid})"))?;
            } else if began.elapsed() > SLOT_RELEASE {
                return Err(Error::Unavailable(format!(
                    "slot {name} is active for process {pid} on the source"
                )));
            }
            self.pair.interrupt().sleep(SLOT_POLL)?;
            survey = Survey::read(source, name)?;
        }
    }

    /// A table that is only streamed may misfit until a transaction needs it, so that all earlier
    /// ones are still applied.
    pub(super) fn check_tables(&self, session: &mut Session, is_first: bool) -> Result<()> {
        let creates = self.settings.remembered.copy_schema;
        if creates && is_first {
            find_pg_dump(session.source.major_version())?;
        }
        let mut new = Vec::new();
        for (table, state) in session.listing.tables.iter().zip(&session.tables) {
            match session.catalog.get(&table.name) {
                None if !creates && (is_first || state.awaits_copy()) => {
                    let relation = table.relation(&session.listing.types);
                    return Err(Misfit::missing_table(&relation, &mut session.control));
                }
                Some(target) if state.awaits_copy() || session.survey.slot.is_none() => {
                    route_for_copy(table, &session.listing.types, target)?;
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
        let (name, replication) = (&self.fence.slot, &mut self.replication);
        match &self.survey.slot {
            Some(found) if !found.is_invalid => {
                if self.source.major_version() >= 17 && !found.failover && !self.survey.is_standby {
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
