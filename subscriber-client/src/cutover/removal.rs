//! Removing a subscription, with or without a cutover before it.

use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::{Error, Result, Side, SqlState};
use pgmi_core::model::options::Plugin;
use pgmi_core::model::sql;

use super::afterwards::check_unchanged;
use crate::ddl::capture;
use crate::pg::{Connection, Endpoints, Server};
use crate::schema::execute;
use crate::source::fence::Fence;
use crate::source::own_publication::Publication;
use crate::source::{Identity, ReplicationConnection, SourceInfo, extension, slot, slot_owner};
use crate::store::cutover::Phase;
use crate::store::{
    Holder, Origin, SubscriptionLock, SubscriptionRow, deferred, prepared, queue, reverse, schema,
};
use crate::telemetry::say;

/// A subscription's two servers. One that is gone for good is `None`.
#[derive(Clone)]
pub struct Removal {
    pub source: Option<Server>,
    pub target: Option<Server>,
    pub slot: String,
    /// The slot that names it in commands. For one database of a move, that is the move's.
    pub named: String,
    /// Whether the user wants the way back removed too, if they have said.
    pub with_reverse: Option<bool>,
}

impl Removal {
    fn way_back(&self) -> Self {
        Self {
            source: self.target.as_ref().map(Server::as_other_side),
            target: self.source.as_ref().map(Server::as_other_side),
            slot: reverse::name(&self.slot),
            named: reverse::name(&self.named),
            with_reverse: self.with_reverse,
        }
    }

    /// What a rollback has used up is removed unasked. Returns whether there was a way back.
    fn remove_way_back(&self, server: &Server, target: &mut Connection) -> Result<bool> {
        if !reverse::publication(&self.slot).exists(target)? {
            return Ok(false);
        }
        let name = reverse::name(&self.slot);
        let is_live = reverse::retained_wal(&self.slot, target)?.is_some();
        match self.with_reverse {
            None if is_live => Err(Error::stop(
                format!("there is a way back, whose slot {name} keeps WAL on {server}"),
                "remove it too with --with-reverse, or keep it with --keep-reverse",
            )),
            Some(false) => {
                say(format!(
                    "the way back stays, and its slot {name} keeps WAL on {server} until pgmi drop --with-reverse"
                ));
                Ok(true)
            }
            _ => self.way_back().remove(),
        }
    }

    /// A name that neither server knows is most likely a mistake, after which the slot that was meant goes on keeping WAL.
    pub fn run(&self) -> Result<()> {
        if self.remove()? {
            return Ok(());
        }
        let mut others: Vec<String> = Vec::new();
        if let Some(source) = &self.source {
            others = source.connect()?.column(
                "SELECT slot_name FROM pg_replication_slots WHERE database = current_database() AND NOT temporary ORDER BY 1",
            )?;
        }
        let others = if others.is_empty() {
            String::new()
        } else {
            format!("; the source has {}", sql::list(others))
        };
        Err(Error::stop(
            format!("there is no slot or subscription {}, so nothing was removed", self.slot),
            format!("check --slot, --source and --target{others}"),
        ))
    }

    /// Returns whether it has found anything.
    pub fn remove(&self) -> Result<bool> {
        let name = &self.slot;
        let mut has_found = false;
        let Some(server) = &self.target else {
            if let Some(source) = &self.source {
                has_found = drop_slot(source, self, None)?;
                if self.with_reverse == Some(true)
                    && reverse::saved(name, &mut source.connect()?)?.is_some()
                {
                    has_found |= self.way_back().remove()?;
                }
            }
            say(format!(
                "the other server was left alone; if it still exists, its state for slot {name} stays until pgmi drop --target-only"
            ));
            return Ok(has_found);
        };
        let lock = SubscriptionLock::try_acquire(server, name, Holder::Other)
            .map_err(|error| if_gone(error, Side::Target))?
            .ok_or_else(|| {
                Error::stop(
                    format!("a client is still running for slot {name}, into {server}"),
                    "stop that client first",
                )
            })?;
        let (session, mut target) = lock.open_session(server, server.connect()?)?;
        session.end_sync_connections(&mut target)?;
        let saved = SubscriptionRow::load(&mut target, name)?;
        if let Some(source) = &self.source {
            saved.iter().try_for_each(SubscriptionRow::check_not_in_cutover)?;
            check_is_own(source, name, saved.as_ref())?;
            if let Some(saved) =
                saved.as_ref().filter(|saved| saved.cutover == Some(Phase::Complete))
            {
                let endpoints = Endpoints {
                    source: source.clone(),
                    target: server.clone(),
                    slot: name.clone(),
                    relay: None,
                };
                check_unchanged(&endpoints, saved, &mut target)?;
            }
        }
        has_found |= self.remove_way_back(server, &mut target)? || saved.is_some();
        let followed = match saved.as_ref().map(|saved| &saved.origin) {
            Some(Origin::Follows(followed)) => Some(followed.system_id.as_str()),
            _ => None,
        };
        match &self.source {
            Some(source) => has_found |= drop_slot(source, self, followed)?,
            None => say(format!(
                "the other server was left alone; if it still exists, its slot {name} keeps WAL until pgmi drop --source-only"
            )),
        }
        match saved {
            Some(saved) => {
                remove_state(&mut target, &saved)?;
                say(format!("removed the state for slot {name} on {server}; the tables stay"));
            }
            None => say(format!("{server} has no state for slot {name}")),
        }
        Ok(has_found)
    }
}

/// For an error from connecting to this side.
fn if_gone(error: Error, side: Side) -> Error {
    if error.is_interrupted() {
        return error;
    }
    let rest = match side {
        Side::Source => "remove the target's state with: pgmi drop --target-only",
        Side::Target => "free the source's slot with: pgmi drop --source-only",
    };
    error.with_hint(format!("nothing was removed; if the {side} is gone for good, {rest}"))
}

/// Fails if the slot is another target's. Only the state can tell pgmi's slot of pgoutput from a native subscription's.
fn check_is_own(source: &Server, name: &str, saved: Option<&SubscriptionRow>) -> Result<()> {
    let mut connection = source.connect().map_err(|error| if_gone(error, Side::Source))?;
    let Some(found) = SourceInfo::read(&mut connection, name)?.slot else { return Ok(()) };
    found.check_owner(name, saved.map(|saved| saved.identity.as_str())).map_err(|error| {
        error.with_hint(
            "check --slot and --target. pgmi drop --target-only removes only this target's state, \
         and pgmi drop --source-only drops the slot whoever needs it",
        )
    })?;
    let has_publication = Publication { name: name.to_owned() }.exists(&mut connection)?;
    if saved.is_some() || has_publication || found.known_plugin() != Some(Plugin::Pgoutput) {
        return Ok(());
    }
    Err(Error::stop(
        format!(
            "the source's slot {name} uses the plugin pgoutput, and the target has no state for it, so it may be another subscriber's"
        ),
        "check --slot and --target; to drop it all the same, run pgmi drop --source-only",
    ))
}

/// `followed` is the system identifier that the target has recorded. Returns whether the source has anything of this name.
fn drop_slot(source: &Server, removal: &Removal, followed: Option<&str>) -> Result<bool> {
    let name = &removal.slot;
    let mut connection = source.connect().map_err(|error| if_gone(error, Side::Source))?;
    let info = SourceInfo::read(&mut connection, name)?;
    if info.slot.is_none() {
        say(format!("{source} has no slot {name}"));
        return remove_objects(source, &mut connection, removal);
    }
    let mut replication = ReplicationConnection::open(source)?;
    let system_id = Identity::read(&mut replication)?.system_id;
    if followed.is_some_and(|followed| followed != system_id) {
        log::warn!(
            "{source} is not the source that the target followed, so its slot {name} is left alone"
        );
        return Ok(true);
    }
    info.check_slot_is_ours(name, None)?;
    slot::wait_for_release(&mut connection, name, info, &source.interrupt)?;
    slot::drop_slot(&mut replication, name).map_err(|error| {
        error.hint_for(SqlState::OBJECT_IN_USE, "stop the client that reads the slot")
    })?;
    say(format!("dropped slot {name} on {source}"));
    remove_objects(source, &mut connection, removal).map(|_| true)
}

/// Returns whether there were any.
fn remove_objects(server: &Server, source: &mut Connection, removal: &Removal) -> Result<bool> {
    let Removal { slot: name, named, .. } = removal;
    let had_owner = slot_owner::remove(source, name)?;
    let had_publication = Publication { name: name.to_owned() }.remove(source)?;
    extension::remove(source)?;
    if had_publication {
        say(format!("dropped publication {name} on {server}"));
    }
    if Fence::of(name).is_up(source)? == Some(true) {
        let how = if reverse::is_name(named) {
            format!(" --slot {named}, with that server as --source and the other as --target,")
        } else {
            String::new()
        };
        say(format!(
            "{server} stays read-only, against forgotten writers; pgmi cutover --abort{how} lifts that fence"
        ));
    }
    match capture::remove(source, name) {
        Ok(true) => say(format!("removed the capture of DDL for slot {name} on {server}")),
        Ok(false) => return Ok(had_owner || had_publication),
        // Whoever installed it has to remove it, and the rest need not wait for that.
        Err(error) if error.is_fatal() => log::warn!("{error}"),
        Err(error) => return Err(error),
    }
    Ok(true)
}

fn remove_state(target: &mut Connection, saved: &SubscriptionRow) -> Result<()> {
    let name = &saved.slot;
    schema::migrate(target)?;
    prepared::settle(target, name, &saved.prepared)?;
    for source_oid in deferred::lacking_indexes(target, name)? {
        execute::run(target, name, Stage::DroppedIndex(source_oid)).map_err(|error| {
            error.hint_for(
                SqlState::UNIQUE_VIOLATION,
                "empty that table, whose copy was not finished, and run pgmi drop again",
            )
        })?;
    }
    // No more rows come, so triggers get the states that they have on the source, if the rest of the schema is there.
    let is_whole = deferred::pending(target, name, Stage::AllCopied)?.is_empty();
    let waiting = deferred::of_schema(target, name)?;
    let last: Vec<i64> =
        waiting.iter().filter(|row| row.is_of(Stage::Cutover)).map(|row| row.id).collect();
    if is_whole {
        execute::run_these(target, name, &last)?;
    }
    if !deferred::pending(target, name, Stage::Cutover)?.is_empty() {
        log::warn!(
            "--copy-schema had not finished, so some indexes or constraints were never created"
        );
    }
    target.execute("RESET synchronous_commit")?;
    schema::remove(target, name)?;
    // Other subscriptions keep the queue's table.
    if schema::version(target)?.is_some() {
        queue::truncate_if_empty(target)?;
        queue::vacuum(target)?;
    }

    Ok(())
}
