//! A session's first step: connect, check, make the slot and save the state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pgmi_wire::Lsn;

use super::cutover::reverse;
use super::head_start::describe_targets;
use super::map_check::check_map;
use crate::schema::replay::triggers;
use crate::store::cutover::Phase;

use super::resume::{Continuity, check_continuity, lost_slot};
use super::session::{Descriptions, Inspected, Session};
use super::table_list::{TableList, records_to_start_over};
use super::{Supervisor, check_no_loop, check_slot_owner};
use crate::model::captured::{CAPTURE_SCHEMA, LOG_TABLE};
use crate::model::error::{Error, ErrorKind, Result, Side};
use crate::model::gap::Gap;
use crate::model::interrupt::Task;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::{Plugin, StreamOption, SubscriptionOptions, Until};
use crate::model::sql::TableName;
use crate::model::table::TableRecord;
use crate::pg::{Connection, Query, Reply, Server, bind};
use crate::schema::find_pg_dump;
use crate::source::standby_refusal;
use crate::source::{
    Identity, PublishedTables, ReplicationConnection, Snapshot, SourceInfo, mark_queries, marked,
    slot,
};
use crate::store::access;
use crate::store::{
    FollowedSource, Origin, Subscription, SubscriptionLock, TargetSession, prepared, schema,
    table_sync, tables,
};
use crate::tablesync::mapping_for_copy;
use crate::target::{Catalog, Writer};
use crate::telemetry::failpoint::crash_point;

/// How long the walsender of a client that just ended gets to release the slot.
const SLOT_RELEASE: Duration = Duration::from_secs(2);
const SLOT_POLL: Duration = Duration::from_millis(20);

/// What the target had stored when the session began.
struct Saved {
    subscription: Subscription,
    records: Vec<TableRecord>,
}

impl Saved {
    fn load(control: &mut Connection, slot: &str) -> Result<Option<Self>> {
        let Some(subscription) = Subscription::load(control, slot)? else { return Ok(None) };
        subscription.check_may_run()?;
        prepared::settle(control, slot, &subscription.prepared)?;
        Ok(Some(Self { subscription, records: tables::load(control, slot)? }))
    }

    fn timeline(&self) -> Option<u32> {
        match &self.subscription.origin {
            Origin::Follows(followed) => Some(followed.timeline),
            Origin::StartsOver => None,
        }
    }

    fn starts_over(&self) -> bool {
        matches!(self.subscription.origin, Origin::StartsOver)
    }
}

impl Supervisor {
    /// Checks all that it can before it changes anything, then makes the slot and saves the state.
    pub(super) fn open(&mut self) -> Result<(Session, Option<Snapshot>)> {
        let known = self.descriptions.take();
        let replication = ReplicationConnection::open_for_stream(&self.endpoints.source);
        let source = self.endpoints.source.in_background(Server::connect);
        let (target_session, mut control) = self.lock_subscription()?;
        let mut source = source.join()?;
        let encoding = source.database_encoding();
        self.relay.iter().for_each(|relay| relay.connect_as(&source));
        let writer = Writer::connect_in_background(&target_session, &encoding);
        prepared::check_room(&mut control, self.options.apply_jobs)?;

        let saved = Saved::load(&mut control, &target_session.slot)?;
        let records = saved.as_ref().map_or(&[][..], |saved| &saved.records);
        self.options
            .subscription
            .inherit(saved.as_ref().map(|saved| &saved.subscription.options))?;
        reverse::publish_new_tables(
            &self.endpoints,
            &self.options.subscription,
            &mut source,
            &mut control,
        )?;
        let SubscriptionOptions { no_copy, copy_schema, ddl, .. } = self.options.subscription;
        if ddl {
            self.stream_options.add(StreamOption::Ordered(TableName {
                schema: CAPTURE_SCHEMA.into(),
                name: LOG_TABLE.into(),
            }));
        }
        // Over a long link, connecting takes as many round trips as all that follows here.
        let expects_copy =
            saved.is_none() && !no_copy || records.iter().any(TableRecord::awaits_copy);
        let spare = (expects_copy && saved.is_none() && !ddl)
            .then(|| self.endpoints.source.in_background(Server::connect));
        // With nothing to do before the stream, the source decodes and both catalogs are read at once.
        let goes_straight_on = known.is_none() && !expects_copy && !copy_schema;
        let identifying = Task::spawn(self.endpoints.interrupt(), move |_| {
            let mut replication = replication.join()?;
            Ok((Identity::read(&mut replication)?, replication))
        });
        let options = &self.options.subscription;
        let lists_at_once = known.is_none() && !goes_straight_on;
        let guesses_tables = goes_straight_on && saved.is_none();
        let more = if lists_at_once {
            PublishedTables::request(source.major_version(), options)
        } else {
            guesses_tables.then(|| PublishedTables::likely_tables(options)).into_iter().collect()
        };
        let (mut info, replies) = self.read_source(&mut source, more, saved.as_ref())?;
        let likely = replies
            .last()
            .filter(|_| guesses_tables)
            .map(Reply::records::<TableName>)
            .transpose()?;
        let replies = lists_at_once.then_some(replies);
        let unowned = info.slot.as_ref().filter(|_| saved.is_none());
        let used_slot =
            unowned.filter(|_| no_copy).and_then(|slot| slot.warning_of_use(&self.endpoints.slot));
        // If this session then fails, the next would take such a slot for one that another target has read.
        let may_look_used = unowned.is_some_and(|slot| slot.may_be_advanced());
        let (source_major, listing) =
            (source.major_version(), self.list_tables(source, replies, known.as_ref(), records));
        info.check_is_not(&mut control)?;
        let (identity, mut replication) = identifying.join()?;
        replication.check_same_server(&info)?;
        let continuity = match &saved {
            Some(saved) => {
                check_continuity(&saved.subscription, records, &identity, &info, &mut replication)?
            }
            None => Continuity::Anew,
        };
        let follows_slot = saved.as_ref().is_some_and(|saved| !saved.starts_over());
        if self.has_saved_state && follows_slot && matches!(continuity, Continuity::Anew) {
            return Err(lost_slot(&self.endpoints.slot));
        }
        if goes_straight_on
            && info.plugin() == Plugin::PgmiOutput
            && self.relay.is_none()
            && !may_look_used
            && let Some(start) = adopt_slot(
                &mut info,
                source_major,
                continuity,
                &self.endpoints.slot,
                &mut replication,
            )?
        {
            self.take_head_start(&mut replication, start)?;
        }
        let (mut catalog, inspected) = match known {
            Some(known) => (known.catalog, known.inspected),
            None => (Catalog::new(source_major), Inspected::default()),
        };
        if goes_straight_on {
            let map = &self.options.subscription.map;
            let likely: Vec<TableName> =
                likely.iter().flatten().map(|name| map.apply(name).into_owned()).collect();
            describe_targets(&likely, records, &mut catalog, &mut control)?;
        }
        // An error in the publications comes only now, since a wrong source explains it better.
        let (mut source, published) = listing.join()?;
        source.interrupt_by(self.endpoints.interrupt());
        let adjusted = match (&saved, continuity) {
            (Some(saved), _) if saved.starts_over() => {
                Some(records_to_start_over(records, &published))
            }
            (Some(saved), Continuity::Resume(start)) => {
                let earlier = (&saved.subscription.options, records);
                self.switch_publications(earlier, (start, info.plugin()), &published, &mut source)?
            }
            _ => None,
        };
        let options = &self.options.subscription;
        check_map(
            &options.map,
            saved.as_ref().map(|saved| &saved.subscription),
            records,
            &published,
            &mut control,
        )?;
        // Under --ddl, the source's catalog says nothing of the place at which a slot's stream goes on.
        let goes_on =
            info.slot.is_some() && saved.is_none() || matches!(continuity, Continuity::Resume(_));
        let records = adjusted.as_deref().unwrap_or(records);
        let tables = match &saved {
            // No DDL has been captured yet, so what it has done until now is found as it is without --ddl.
            Some(saved) if ddl && goes_on && !saved.subscription.options.ddl => {
                let earlier = SubscriptionOptions { ddl: false, ..options.clone() };
                let mut listed = TableList::read(
                    records,
                    published.clone(),
                    &earlier,
                    &mut catalog,
                    &mut control,
                )?;
                listed.announce();
                TableList::unlisted(listed.records(), published, options, &mut control)?
            }
            _ if ddl && goes_on => TableList::unlisted(records, published, options, &mut control)?,
            _ => TableList::read(records, published, options, &mut catalog, &mut control)?,
        };
        let mut session = Session {
            target_session,
            control,
            writer: writer.join()?,
            replication,
            source,
            spare,
            encoding,
            info,
            tables,
            catalog,
            inspected,
            start_lsn: identity.wal_end,
            log: None,
            is_capture_new: false,
            // After a failover or with a new source, the WAL may never reach the stored position.
            schema_lsn: saved
                .as_ref()
                .and_then(|saved| saved.subscription.schema_lsn)
                .map(|lsn| lsn.min(identity.wal_end)),
        };
        self.check(&mut session, saved.as_ref())?;
        self.capture_ddl(&mut session, saved.as_ref().map(|saved| &saved.subscription))?;
        if ddl && saved.is_none() && !goes_on {
            // DDL may run before the slot is made.
            session.tables = TableList::unlisted(
                &[],
                session.tables.published.clone(),
                &self.options.subscription,
                &mut session.control,
            )?;
        }
        used_slot.into_iter().for_each(|warning| self.warn_once(warning));
        let snapshot = self.take_slot(&mut session, continuity, saved.as_ref())?;
        self.save(&mut session, identity, continuity, saved.as_ref())?;
        self.claim_slot(
            &mut session,
            saved.as_ref().map(|saved| &saved.subscription),
            snapshot.is_some(),
        )?;
        if saved.is_none() {
            // Of two that start at once, at least one sees the other now.
            check_no_loop(session.tables.records(), &mut session.source, &mut session.control)?;
        }
        Ok((session, snapshot))
    }

    fn lock_subscription(&mut self) -> Result<(TargetSession, Connection)> {
        let control = self.endpoints.target.in_background(Server::connect);
        let lock = match self.lock.take().filter(|lock| !lock.is_lost()) {
            Some(lock) => lock,
            None => {
                self.syncs = None;
                SubscriptionLock::acquire(
                    &self.endpoints.target,
                    &self.endpoints.slot,
                    self.role.holder(),
                )?
            }
        };
        // A lock that a new connection does not find is gone, whatever its own connection says.
        let mut control = control.join()?;
        control.interrupt_by(self.endpoints.interrupt());
        let (session, mut control) = lock.open_session(&self.endpoints.target, control)?;
        self.lock = Some(lock);
        if self.syncs.is_none() {
            session.end_sync_connections(&mut control)?;
        }
        Ok((session, control))
    }

    /// It runs `more` in the same round trip, and returns all replies.
    fn read_source(
        &mut self,
        source: &mut Connection,
        more: Vec<Query>,
        saved: Option<&Saved>,
    ) -> Result<(SourceInfo, Vec<Reply>)> {
        let needs_mark = matches!(self.options.until, Some(Until::Now)) && self.end_lsn.is_none();
        let mut queries = if needs_mark { mark_queries().to_vec() } else { Vec::new() };
        let info_at = queries.len();
        queries.push(SourceInfo::query(&self.endpoints.slot));
        queries.extend(more);
        let replies = source.run_all(queries)?;
        if needs_mark {
            self.end_lsn = Some(marked(&replies)?);
        }
        let info = SourceInfo::parse(
            replies.get(info_at).ok_or_else(|| Error::unexpected("too few results"))?,
        )?;
        if info.takes_any_standby {
            // Patroni sets this for as long as it has no standby, so a running client waits.
            let kind = if self.has_saved_state { ErrorKind::Transient } else { ErrorKind::Fatal };
            return Err(standby_refusal(Side::Source).into_kind(kind));
        }
        if !self.options.subscription.adopts_slot || self.has_saved_state {
            let name = &self.endpoints.slot;
            info.slot
                .iter()
                .try_for_each(|found| found.check_ours(name, self.options.subscription.plugin))?;
            check_slot_owner(
                &info,
                name,
                saved.map(|saved| saved.subscription.identity.as_deref()),
            )?;
        }
        Ok((self.wait_for_slot(source, info)?, replies))
    }

    /// It gives the connection back with the tables.
    fn list_tables(
        &self,
        mut source: Connection,
        replies: Option<Vec<Reply>>,
        known: Option<&Descriptions>,
        records: &[TableRecord],
    ) -> Task<(Connection, Arc<PublishedTables>)> {
        let options = self.options.subscription.clone();
        let known = known.map(|known| known.published.clone());
        let to_copy: Vec<SourceOid> =
            records.iter().filter(|record| record.awaits_copy()).map(TableRecord::oid).collect();
        Task::spawn(self.endpoints.interrupt(), move |own| {
            source.interrupt_by(&own);
            let published = match (known, replies) {
                (Some(known), _) => known.updated(&mut source, &to_copy)?.map_or(known, Arc::new),
                (None, Some(replies)) => {
                    PublishedTables::resolve(&mut source, &options, &replies)?.into()
                }
                (None, None) => PublishedTables::read(&mut source, &options)?.into(),
            };
            Ok((source, published))
        })
    }

    pub(super) fn wait_for_slot(
        &mut self,
        source: &mut Connection,
        mut info: SourceInfo,
    ) -> Result<SourceInfo> {
        let (name, began) = (&self.endpoints.slot, Instant::now());
        loop {
            info.check_wal_level()?;
            info.slot
                .iter()
                .try_for_each(|found| found.check_ours(name, self.options.subscription.plugin))?;
            let Some(pid) = info.slot.as_ref().and_then(|found| found.active_pid) else {
                return Ok(info);
            };
            if self.walsender.take() == Some(pid) {
                source.execute(bind!("SELECT pg_terminate_backend($1)", pid))?;
            } else if began.elapsed() > SLOT_RELEASE {
                return Err(Error::transient(format!(
                    "slot {name} is active for process {pid} on the source"
                )));
            }
            self.endpoints.interrupt().sleep(SLOT_POLL)?;
            info = SourceInfo::read(source, name)?;
        }
    }

    /// Fails if the target's names keep a table from getting its rows.
    pub(super) fn check_names(&self, tables: &TableList) -> Result<()> {
        tables.check_not_blocked(&self.endpoints.source)?;
        // A run that ends promises a target with the source's schema.
        let promises_schema = tables.rules.copy_schema && self.options.until.is_some();
        if promises_schema || tables.needs_schema() { tables.check_names_match() } else { Ok(()) }
    }

    fn check(&mut self, session: &mut Session, saved: Option<&Saved>) -> Result<()> {
        let (tables, control) = (&session.tables, &mut session.control);
        self.check_names(tables)?;
        tables.check_detached(control)?;
        if tables.rules.ddl {
            Subscription::check_alone_with_ddl(control, &self.endpoints.slot)?;
        }
        self.role.check_may_empty(tables.records())?;
        check_no_loop(tables.records(), &mut session.source, control)?;
        schema::check_may_write(control)?;
        if tables.rules.copy_schema && saved.is_none() {
            find_pg_dump(session.source.major_version())?;
        }
        // A table that is only streamed may be missing until a transaction needs it, so that all
        // earlier ones are still applied.
        let is_needed = |record: &TableRecord| {
            !tables.rules.copy_schema && (saved.is_none() || record.awaits_copy())
        };
        tables.check_have_targets(is_needed, &self.endpoints.source, control)?;
        session.check_copies(&self.endpoints.source)?;
        self.inspect(
            &session.tables,
            &mut session.inspected,
            &mut session.catalog,
            &mut session.source,
            &mut session.control,
        )?;
        session.tables.rename_warning().into_iter().for_each(|warning| self.warn_once(warning));
        Ok(())
    }

    /// Sets the session's `start_lsn`. Returns a snapshot if it made the slot.
    fn take_slot(
        &mut self,
        session: &mut Session,
        continuity: Continuity,
        saved: Option<&Saved>,
    ) -> Result<Option<Snapshot>> {
        let (name, replication) = (&self.endpoints.slot.clone(), &mut session.replication);
        self.options.subscription.late_publications.clear();
        if let Some(start) = adopt_slot(
            &mut session.info,
            session.source.major_version(),
            continuity,
            name,
            replication,
        )? {
            session.start_lsn = start;
            if session.info.plugin() == Plugin::Pgoutput {
                if saved.is_none() {
                    session.check_suits_pgoutput()?;
                }
                self.place_publications(
                    session,
                    continuity,
                    saved.map(|saved| &saved.subscription.options),
                )?;
            }
            return Ok(None);
        }
        let plugin_of_lost = session.info.slot.as_ref().and_then(|lost| lost.known_plugin());
        match &session.info.slot {
            Some(_) if saved.is_some() => slot::drop_slot(replication, name)?,
            Some(_) => {
                return Err(Error::stop(
                    format!("the source invalidated slot {name}, so it cannot be read"),
                    "remove it with pgmi drop, then run again",
                ));
            }
            None => {}
        }
        let snapshot = session.create_slot(
            self.options.subscription.plugin.or(plugin_of_lost),
            self.relay.is_some(),
        )?;
        log::info!(
            "created slot {name} at {}; it keeps WAL on the source until pgmi drop",
            snapshot.lsn
        );
        crash_point("after-create-slot");
        session.start_lsn = snapshot.lsn;
        Ok(Some(snapshot))
    }

    fn save(
        &mut self,
        session: &mut Session,
        identity: Identity,
        continuity: Continuity,
        saved: Option<&Saved>,
    ) -> Result<()> {
        let (control, slot, tables) =
            (&mut session.control, &self.endpoints.slot, &mut session.tables);
        // Once the new partitions are recorded, nothing says that the target lacks them.
        if std::mem::take(&mut tables.reconciled.lacks_partition) {
            schema::migrate(control)?;
            session.schema_lsn =
                Some(self.copy_schema(tables, &session.target_session, None, None)?);
            session.catalog.forget_all();
        }
        let last_change_lsn = match continuity {
            Continuity::Resume(_) => saved.and_then(|saved| saved.subscription.last_change_lsn),
            Continuity::Anew => {
                tables.reconciled.records.iter_mut().for_each(|record| record.state.forget_copy());
                None
            }
        };
        let options = SubscriptionOptions {
            publications: tables.published.arguments(),
            keeps_running: self.keeps_running(),
            ..self.options.subscription.clone()
        };
        let source = FollowedSource {
            system_id: identity.system_id,
            timeline: identity.timeline,
            is_standby: session.info.is_standby,
        };
        let is_same_history = matches!(continuity, Continuity::Resume(_))
            && saved.is_some_and(|saved| saved.timeline() == Some(source.timeline));
        if !is_same_history && self.syncs.take().is_some() {
            session.target_session.end_sync_connections(control)?;
        }
        let mut control = control.begin()?;
        schema::create_or_migrate(&mut control)?;
        // That has taken a lock, so of two that start at once the second sees the first.
        if options.ddl {
            Subscription::check_alone_with_ddl(&mut control, slot)?;
        }
        match continuity {
            _ if is_same_history || saved.is_none() => {}
            Continuity::Resume(lsn) => table_sync::forget_after(&mut control, slot, lsn)?,
            Continuity::Anew => {
                let unfinished = table_sync::tables(&mut control, slot)?;
                table_sync::discard(&mut control, slot, &unfinished)?;
                Subscription::forget_skipped(&mut control, slot)?;
            }
        }
        Subscription::save(
            &mut control,
            slot,
            &source,
            (session.start_lsn, last_change_lsn),
            &options,
        )?;
        if saved.is_some_and(|saved| saved.subscription.cutover == Some(Phase::ReverseReady)) {
            let targets: Vec<TargetOid> =
                tables.records().iter().filter_map(|record| record.target).collect();
            triggers::suspend_on(&targets, slot, &mut control)?;
        }
        // It must stay where it is until the rewrites since then have been dealt with. Those of a table that is being
        // copied are found only when its copy ends.
        let has_rewrites = tables.records().iter().any(|record| {
            record.state.possible_gap() == Some(Gap::Rewritten) || record.is_syncing()
        });
        if !has_rewrites || !is_same_history {
            let xid = (!has_rewrites && !options.ddl).then_some(session.info.oldest_xid);
            Subscription::set_checked_xid(&mut control, slot, xid)?;
        }
        match saved {
            // The old records may have the OIDs of other tables.
            Some(saved) if saved.starts_over() => {
                tables::save(&mut control, slot, &saved.records, &[])?;
                tables.save(&mut control, slot, &[])?;
            }
            _ => tables.save(&mut control, slot, saved.map_or(&[], |saved| &saved.records))?,
        }
        control.commit()?;
        access::adjust(&mut session.control)?;
        tables.announce();
        self.has_saved_state = true;
        Ok(())
    }
}

impl Session {
    /// Fails unless each table that is to be copied can be. Before the slot is made, all must match.
    pub(super) fn check_copies(&mut self, source: &Server) -> Result<()> {
        let is_checked = |record: &TableRecord| record.awaits_copy() || self.info.slot.is_none();
        let checked = || self.tables.iter().filter(|(_, record)| is_checked(record));
        let targets: Vec<TargetOid> = checked().filter_map(|(_, record)| record.target).collect();
        targets.iter().for_each(|&target| self.catalog.forget(target));
        self.catalog.load(&mut self.control, targets)?;
        for (table, record) in checked() {
            let Some(target) = record.target.and_then(|target| self.catalog.get(target)) else {
                continue;
            };
            mapping_for_copy(table, &self.tables.published.types, target, source)?;
        }
        self.tables.check_new_are_empty(&mut self.catalog, &mut self.control)
    }
}

/// If the source has a valid slot of this name, returns where its stream starts.
fn adopt_slot(
    info: &mut SourceInfo,
    source_major: i32,
    continuity: Continuity,
    name: &str,
    replication: &mut ReplicationConnection,
) -> Result<Option<Lsn>> {
    let Some(found) = info.slot.as_mut().filter(|found| !found.is_invalid) else { return Ok(None) };
    if source_major >= 17 && !found.failover && !info.is_standby {
        slot::enable_failover(replication, name)?;
        found.failover = true;
    }
    let start = match continuity {
        Continuity::Resume(lsn) => Some(lsn),
        Continuity::Anew => found.confirmed,
    };
    start.map(Some).ok_or_else(|| Error::transient(format!("slot {name} is still being created")))
}
